"""Max-pooling of ``[batch, H, W, C]`` with contiguous channels. Winners are torch's flat indices, in 32 bits."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.layouts import Pair, pairs
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Number, loop, minimum, shared_loop, strips, where

_MAX_AREA = 16


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair

    @classmethod
    def of(
        cls,
        image: Sequence[int],
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> 'Window | None':
        """From the sides of an image and the arguments of ``F.max_pool2d``; ``None`` if that is a job for torch."""
        unset = stride is None or isinstance(stride, tuple | list) and not stride
        sizes = pairs(kernel_size, kernel_size if unset else stride, padding, dilation)
        if not sizes or sizes[3] != (1, 1) or ceil_mode or return_indices:
            return None
        window = cls(*sizes[:3])
        small = window.kernel[0] * window.kernel[1] <= _MAX_AREA
        return window if small and pooled_sides(window, *image) else None


@functools.lru_cache(maxsize=1024)
def pooled_sides(window: Window, *image: int) -> tuple[int, ...]:
    """The sides of the result, or nothing if the kernels cannot pool such an image."""
    axes = list(zip(image, *window, strict=True))
    fits = all(n > 0 and s > 0 and 0 <= 2 * p <= k and 0 < k <= n + 2 * p for n, k, s, p in axes)
    return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in axes) if fits and math.prod(image) < 2**31 else ()


def _has_contiguous_channels(x: Tensor) -> bool:
    return x.stride(3) == 1 or x.shape[3] == 1 or not x.numel()


def max_pool(window: Window, x: Tensor, with_winners: bool) -> tuple[Tensor, Any]:
    sides = pooled_sides(window, *x.shape[1:3])
    require(sides and _has_contiguous_channels(x), 'max-pool')
    y = x.new_empty(len(x), *sides, x.shape[3])
    winners = torch.empty_like(y, dtype=torch.int32) if with_winners else None
    _pool(window, x, y, winners)
    return y, winners


def max_pool_backward(window: Window, g: Tensor, winners: Tensor, image: Sequence[int]) -> Tensor:
    fitting = g.shape == winners.shape and g.shape[1:3] == pooled_sides(window, *image)
    require(fitting and _has_contiguous_channels(g) and _has_contiguous_channels(winners), 'max-pool')
    dx = g.new_empty(len(g), *image, g.shape[3])
    _unpool(window, g, winners, dx)
    return dx


def best_of(candidates: Sequence[tuple[Number, Number]]) -> tuple[Number, Number]:
    """Of values and their indices, as torch chooses: the first maximum, or the last NaN."""
    (best, winner), *others = candidates
    for value, index in others:
        better = (value > best) | value.differs(value)
        best, winner = where(better, value, best), where(better, index, winner)
    return best, winner


def _pixels(images: Array) -> Iterator[tuple[Number, Number, Number]]:
    batch, height, width, _ = images.shape
    for turn in shared_loop(batch * height):
        for column in loop(width):
            yield turn // height, turn % height, column


@kernel
def _pool(window: Window, x: Array, y: Array, winners: Array | None) -> None:
    """A place in the padding stands for the nearest pixel, which is in the window anyway."""
    for image, *cell in _pixels(y):
        spans = []
        for at, side, size, stride, padding in zip(cell, x.shape[1:3], *window, strict=True):
            places = [at * stride + (offset - padding) for offset in range(size)]
            spans.append([where(place < 0, 0, minimum(place, side - 1)) for place in places])
        sources = [(x[image, i, j].strided(1), i * x.shape[2] + j) for i, j in itertools.product(*spans)]
        for channel, count in strips(y.shape[3], y.lanes):
            candidates = [(each[channel].vector(count), (winners or y).repeat(index)) for each, index in sources]
            for target, value in zip((y, winners), best_of(candidates), strict=True):
                if target:
                    target[image, *cell].strided(1)[channel].store(value, count)


@kernel
def _unpool(window: Window, g: Array, winners: Array, dx: Array) -> None:
    """Each pixel asks the cells whose windows may hold it, so nothing is written twice."""
    for image, *pixel in _pixels(dx):
        spans = []
        for at, side, size, stride, padding in zip(pixel, g.shape[1:3], *window, strict=True):
            cells = [(at + padding) // stride - back for back in range(-(-size // stride))]
            spans.append([(cell, (cell > -1) & (cell < side)) for cell in cells])
        sources = []
        for (i, down), (j, across) in itertools.product(*spans):
            cell = image, where(down, i, 0), where(across, j, 0)
            own = winners.repeat(where(down & across, pixel[0] * dx.shape[2] + pixel[1], -1))
            sources.append((g[cell].strided(1), winners[cell].strided(1), own))
        for channel, count in strips(dx.shape[3], dx.lanes):
            shares = [
                where(winner[channel].vector(count).differs(own), 0, grad[channel].vector(count))
                for grad, winner, own in sources
            ]
            dx[image, *pixel].strided(1)[channel].store(sum(shares[1:], shares[0]), count)


def _example(window: Window, like: Tensor) -> list[Tensor]:
    """Images, and their pooled values and winners by torch."""
    sides = [size + 2 * min(stride, _MAX_AREA) + 1 for size, stride in zip(*window[:2], strict=True)]
    x = dummy(like, 2, *sides, 19)
    pooled = F.max_pool2d(x.movedim(-1, 1).double(), *window, return_indices=True)
    return [x, *(each.movedim(1, -1).contiguous() for each in pooled)]


@self_test(_pool)
def _test_pool(run: Run, window: Window, x: Tensor, *results: Tensor | None) -> Pairs:
    x, *expected = _example(window, x)
    ours = [None if each is None else dummy(each, *expected[0].shape) for each in results]
    run(x, *ours)
    return zip(ours, expected, strict=True)


@self_test(_unpool)
def _test_unpool(run: Run, window: Window, g: Tensor, winners: Tensor, _: Tensor) -> Pairs:
    dx, y, places = _example(window, g)
    g, expected = dummy(g, *y.shape), torch.zeros_like(dx)
    run(g, places.to(winners.dtype), dx)
    expected.flatten(1, 2).scatter_add_(1, places.flatten(1, 2), g.flatten(1, 2))
    return [(dx, expected)]
