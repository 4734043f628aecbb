"""Batch normalisation. Its sums add fixed blocks of rows in order, so none depends on the number of threads."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.backends.cpu.norms import SIDE_BY_SIDE, Strip, zeros
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Index, Number, Variable, loop, minimum, multiply_add, shared_loop, strips, where

_BLOCK = 128


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, running: Sequence[Tensor], momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For ``[positions, C]``: the result, the mean and the inverse deviation. ``running`` statistics are updated."""
    _require_fitting([x], [weight, bias, *running])
    blocks, y, (mean, inverse) = _new_blocks(x), torch.empty_like(x), x.new_empty(2, x.shape[1])
    _moments(None, x, blocks)
    _statistics(None, blocks, x.shape[0], mean, inverse, *(running or (None, None)), float(momentum), float(eps))
    _normalize(None, x, mean, inverse, weight, bias, y)
    return y, mean, inverse


def normalize(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """The result in evaluation mode."""
    _require_fitting([x], [weight, bias, mean, variance])
    _normalize(None, x, mean, (variance + eps).rsqrt_(), weight, bias, y := torch.empty_like(x))
    return y


class Clamp(NamedTuple):
    """A ReLU or its kin after the norm, which lets a gradient through only between its bounds. NaN is no bound."""

    affine: Tensor
    """``[2, C]``: the weight and the bias, as the forward pass had them."""
    low: float
    high: float


def batch_norm_backward(
    g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse: Tensor, clamp: Clamp | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    _require_fitting([x, g], [weight, mean, inverse, *(clamp.affine if clamp else ())])
    blocks, dx, bounds = _new_blocks(x), torch.empty_like(x), clamp or (None, 0.0, 0.0)
    _gradient_sums(None, g, x, mean, inverse, blocks, *bounds)
    db, dw = blocks.sum(0)
    _input_gradient(None, g, x, mean, inverse, weight, dw, db, dx, *bounds)
    return dx, dw, db


def _require_fitting(matrices: list[Tensor], vectors: list[Tensor]) -> None:
    """Matrices of one shape, vectors as long as their rows, and all rows contiguous."""
    shape = matrices[0].shape
    fitting = all(x.shape == shape for x in matrices) and all(x.shape == shape[1:] for x in vectors)
    require(fitting and (shape[1] <= 1 or all(x.stride(-1) == 1 for x in matrices + vectors)), 'batch norm')


def _new_blocks(x: Tensor) -> Tensor:
    return x.new_empty(-(-x.shape[0] // _BLOCK), 2, x.shape[1])


class _Patch(Strip):
    """A strip of one block of rows."""

    def __init__(self, x: Array, block: Number, column: Number, count: Index) -> None:
        super().__init__(x.lanes, column, count, SIDE_BY_SIDE)
        self.block, self._stop = block, minimum(block * _BLOCK + _BLOCK, x.shape[0])
        self.length = self._stop - block * _BLOCK

    def rows(self) -> Iterator[Number]:
        return loop(self._stop, self.block * _BLOCK)


def _patches(x: Array) -> Iterator[_Patch]:
    for block in shared_loop((x.shape[0] + _BLOCK - 1) // _BLOCK):
        for column, count in strips(x.shape[1], SIDE_BY_SIDE * x.lanes):
            yield _Patch(x, block, column, count)


@kernel
def _moments(_: None, x: Array, blocks: Array) -> None:
    """Each block's mean, and its sum of squares about that."""
    for patch in _patches(x):
        sums, squares = zeros(x), zeros(x)
        for row in patch.rows():
            for total, value in zip(sums, patch.read(x[row]), strict=True):
                total.set(total + value)
        means = [total / patch.length for total in sums]
        for row in patch.rows():
            for total, value, mean in zip(squares, patch.read(x[row]), means, strict=True):
                total.set(multiply_add(value - mean, value - mean, total))
        patch.write(blocks[patch.block, 0], means)
        patch.write(blocks[patch.block, 1], [*squares])


@kernel
def _statistics(
    _: None,
    blocks: Array,
    rows: Index,
    means: Array,
    inverses: Array,
    running_mean: Array | None,
    running_variance: Array,
    momentum: Number,
    eps: Number,
) -> None:
    """The blocks are merged by the rule of Chan, Golub and LeVeque, which subtracts no large sums."""
    lanes, columns = blocks.lanes, blocks.shape[2]
    for turn in shared_loop((columns + lanes - 1) // lanes):
        column, count = turn * lanes, columns - turn * lanes
        mean, squares = Variable(blocks.repeat(0)), Variable(blocks.repeat(0))
        for block in loop(blocks.shape[0]):
            before, length = block * _BLOCK, minimum(rows - block * _BLOCK, _BLOCK)
            gap = blocks[block, 0, column].vector(count) - mean
            move = gap * length / (before + length)
            mean.set(mean + move)
            squares.set(squares + multiply_add(gap * before, move, blocks[block, 1, column].vector(count)))
        means[column].store(mean, count)
        inverses[column].store(blocks.repeat(1) / (squares / rows + eps).sqrt(), count)
        if running_mean:
            for running, value in ((running_mean[column], mean), (running_variance[column], squares / (rows - 1))):
                running.store(value * momentum + running.vector(count) * (1 - momentum), count)


@kernel
def _normalize(_: None, x: Array, mean: Array, inverse: Array, weight: Array, bias: Array, y: Array) -> None:
    for patch in _patches(x):
        means, inverses, weights, biases = map(patch.read, (mean, inverse, weight, bias))
        scales = [each * factor for each, factor in zip(inverses, weights, strict=True)]
        for row in patch.rows():
            patch.prefetch(y, row)
            terms = zip(patch.read(x[row]), means, scales, biases, strict=True)
            patch.write(y[row], [multiply_add(value - centre, scale, shift) for value, centre, scale, shift in terms])


def _grads(patch: _Patch, g: Array, x: Array, mean: Array, inverse: Array, *clamp: Any) -> Iterator[Any]:
    """Each row, with the vectors of its gradient before the ``Clamp``, and of ``x - mean``."""
    (affine, low, high), means = clamp, patch.read(mean)
    if affine:
        scales = [each * factor for each, factor in zip(patch.read(inverse), patch.read(affine[0]), strict=True)]
        shifts, low, high = patch.read(affine[1]), x.repeat(low), x.repeat(high)
    for row in patch.rows():
        patch.prefetch(x, row)
        grads = patch.read(g[row])
        centred = [value - centre for value, centre in zip(patch.read(x[row]), means, strict=True)]
        for index, y in enumerate(map(multiply_add, centred, scales, shifts) if affine else ()):
            grads[index] = where(low.at_least(y) | y.at_least(high), 0, grads[index])
        yield row, grads, centred


@kernel
def _gradient_sums(_: None, g: Array, x: Array, mean: Array, inverse: Array, blocks: Array, *clamp: Any) -> None:
    """Each block's sum of ``g``, and of ``g * (x - mean) * inverse``."""
    for patch in _patches(x):
        sums, dots = zeros(x), zeros(x)
        for _row, grads, centred in _grads(patch, g, x, mean, inverse, *clamp):
            for total, dot, grad, value in zip(sums, dots, grads, centred, strict=True):
                total.set(total + grad)
                dot.set(multiply_add(grad, value, dot))
        patch.write(blocks[patch.block, 0], [*sums])
        patch.write(blocks[patch.block, 1], [dot * each for dot, each in zip(dots, patch.read(inverse), strict=True)])


@kernel
def _input_gradient(
    _: None,
    g: Array,
    x: Array,
    mean: Array,
    inverse: Array,
    weight: Array,
    dw: Array,
    db: Array,
    dx: Array,
    *clamp: Any,
) -> None:
    """``(g - (db + dw * (x - mean) * inverse) / rows) * inverse * weight``."""
    rows = x.shape[0]
    for patch in _patches(x):
        columns = zip(*map(patch.read, (inverse, weight, dw, db)), strict=True)
        constants = [(grad_w * each / rows, grad_b / rows, each * w) for each, w, grad_w, grad_b in columns]
        for row, grads, centred in _grads(patch, g, x, mean, inverse, *clamp):
            terms = zip(grads, centred, constants, strict=True)
            patch.write(dx[row], [(grad - multiply_add(value, a, b)) * s for grad, value, (a, b, s) in terms])


_ROWS, _COLUMNS = _BLOCK + 5, 83
"""Of the tests' matrices: a whole block and strip, and a part of each."""


def _examples(*likes: Tensor) -> list[Tensor]:
    """Small matrices and vectors in place of these, no two alike."""
    return [dummy(x, index + 1, *(_ROWS, _COLUMNS)[-x.dim() :])[-1] for index, x in enumerate(likes)]


def _moments_of_blocks(x: Tensor) -> Tensor:
    blocks = x.double().split(_BLOCK)
    return torch.stack([torch.stack([each.mean(0), (each - each.mean(0)).square().sum(0)]) for each in blocks])


@self_test(_moments)
def _test_moments(run: Run, _: None, x: Tensor, blocks: Tensor) -> Pairs:
    (x,) = _examples(x)
    run(x, blocks := _new_blocks(x))
    return zip(blocks.unbind(1), _moments_of_blocks(x).unbind(1), strict=True)


@self_test(_statistics)
def _test_statistics(run: Run, _: None, blocks: Tensor, rows: int, *others: Any) -> Pairs:
    x, results = dummy(blocks, _ROWS, _COLUMNS).double(), _examples(*(v for v in others[:4] if v is not None))
    expected = [x.mean(0), (x.var(0, correction=0) + 0.5).rsqrt()]
    expected += [old.double().lerp(new, 0.25) for old, new in zip(results[2:], (x.mean(0), x.var(0)), strict=False)]
    run(_moments_of_blocks(x).to(blocks.dtype), _ROWS, *[*results, None, None][:4], 0.25, 0.5)
    return zip(results, expected, strict=True)


@self_test(_normalize)
def _test_normalize(run: Run, _: None, *args: Tensor) -> Pairs:
    x, mean, inverse, weight, bias, y = _examples(*args)
    run(x, mean, inverse, weight, bias, y)
    return [(y, (x - mean) * inverse * weight + bias)]


def _example_clamp(affine: Tensor | None, g: Tensor, normalized: Tensor) -> tuple[tuple[Any, ...], Tensor]:
    """A kernel's last arguments, and the gradient that they let through."""
    if affine is None:
        return (None, 0.0, 0.0), g
    weight, bias = affine = dummy(affine, 2, _COLUMNS)
    y = normalized * weight + bias
    return (affine, -2.0, 6.0), g * ((y > -2) & (y < 6))


@self_test(_gradient_sums)
def _test_gradient_sums(run: Run, _: None, *args: Any) -> Pairs:
    g, x, mean, inverse = _examples(*args[:4])
    clamp, grad = _example_clamp(args[5], g, (x - mean) * inverse)
    run(g, x, mean, inverse, blocks := _new_blocks(x), *clamp)
    terms = torch.stack([grad, grad * (x - mean) * inverse], 1)
    return [(blocks, torch.stack([each.sum(0) for each in terms.split(_BLOCK)]))]


@self_test(_input_gradient)
def _test_input_gradient(run: Run, _: None, *args: Any) -> Pairs:
    g, x, mean, inverse, weight, dw, db, dx = _examples(*args[:8])
    clamp, grad = _example_clamp(args[8], g, (x - mean) * inverse)
    run(g, x, mean, inverse, weight, dw, db, dx, *clamp)
    return [(dx, (grad - (db + dw * (x - mean) * inverse).double() / _ROWS) * inverse * weight)]
