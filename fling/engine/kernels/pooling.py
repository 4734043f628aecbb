"""Max-pooling of ``[batch, H, W, C]`` with contiguous channels. Winners are torch's flat indices, in 32 bits."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.kernels.direct import Pair, pairs
from fling.jit import Array, Number, kernel, loop, minimum, shared_loop, strips, where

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
        fits = all(s > 0 and 0 <= 2 * p <= k and 0 < k <= n + 2 * p for n, k, s, p in zip(image, *window, strict=True))
        return window if fits and window.kernel[0] * window.kernel[1] <= _MAX_AREA else None


def max_pool(window: Window, x: Tensor, with_winners: bool) -> tuple[Tensor, Any]:
    sides = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(x.shape[1:3], *window, strict=True)]
    y = x.new_empty(len(x), *sides, x.shape[3])
    winners = torch.empty_like(y, dtype=torch.int32) if with_winners else None
    _pool(window, x, y, winners)
    return y, winners


def max_pool_backward(window: Window, g: Tensor, winners: Tensor, image: Sequence[int]) -> Tensor:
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
                where(winner[channel].vector(count).differs(own), 0, slope[channel].vector(count))
                for slope, winner, own in sources
            ]
            dx[image, *pixel].strided(1)[channel].store(sum(shares[1:], shares[0]), count)
