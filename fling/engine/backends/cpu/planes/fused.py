"""Kernels that compute a formula and store it, pool it, or take it back through a norm, with no tensor in between."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.engine.backends.cpu.narrow.layer import in_planes
from fling.engine.backends.cpu.planes.formula import Formula
from fling.engine.backends.cpu.planes.moments import Norm, only_first
from fling.engine.backends.cpu.planes.pools import Pool
from fling.engine.trees import clients_in, spread_each
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Index, Number, Variable, loop, minimum, multiply_add, shared_loop, strips

_TOLERANCE = 2**11
"""Of the tests, in rounding errors. A formula may amplify them, torch's as well as ours."""


def compute(formula: Formula, size: tuple[int, ...], *operands: Tensor) -> Tensor:
    """``size`` is the result's batch and channels."""
    y = operands[0].new_empty(clients_in(*operands), *size, *formula.sides)
    _forward((formula, None), y, None, *_checked(formula, y, operands))
    return y


def compute_and_pool(formula: Formula, size: tuple[int, ...], pool: Pool, *operands: Tensor) -> tuple[Any, ...]:
    """With the winners, if it is a max-pool."""
    require(pool.image == formula.sides, 'fused')
    y = operands[0].new_empty(clients_in(*operands), *size, *pool.result)
    winners = torch.empty_like(y, dtype=torch.int32) if pool.is_max else None
    _forward((formula, pool), y, winners, *_checked(formula, y, operands))
    return (y, winners) if pool.is_max else (y,)


def norm_backward(
    formula: Formula, norm: Norm, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *operands: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the norm's input, weight and bias. The formula gives that of its result."""
    saved = mean.shape[1:] == inverse.shape[1:] == norm.statistics_shape(x) and norm.sides == formula.sides
    require(saved and norm.fits(x) and (weight is None or weight.shape[1:] == x.shape[2:3]), 'fused')
    clients = clients_in(x, mean, inverse, weight, *operands)
    dx, sums = x.new_empty(clients, *x.shape[1:]), x.new_empty(2, clients, x.shape[2])
    inputs = spread_each(clients, in_planes(x), mean, inverse, weight)
    _norm_backward((formula, norm), dx, sums, *inputs, *_checked(formula, dx, operands))
    return dx, *sums.unbind()


@functools.cache
def _layout(formula: Formula) -> tuple[tuple[tuple[int, ...], bool], ...]:
    """The sides of each tensor that a formula takes, and whether it holds winners."""
    tensors = []
    for uniform, pool in formula.operands:
        sides = (1, 1) if uniform else pool.result if pool else formula.sides
        tensors += [(sides, False), (sides, True)] if pool and pool.is_max else [(sides, False)]
    return tuple(tensors)


def _checked(formula: Formula, result: Tensor, operands: Sequence[Tensor]) -> Iterator[Tensor]:
    """The kernels clamp their indices into the first three axes, so those need only be there."""
    for x, (sides, winners) in zip(operands, _layout(formula), strict=True):
        require(x.shape[3:] == sides and x.numel() and (winners or x.dtype is result.dtype), 'fused')
        yield in_planes(x.int() if winners else x)


class _Values:
    """A formula's results."""

    def __init__(self, formula: Formula, arrays: Sequence[Array]) -> None:
        self._formula, self._arrays, self._pixels = formula, arrays, math.prod(formula.sides)
        self._spread = [arrays[0].scratch(self._pixels) if each.pool else None for each in formula.operands]

    def of(self, *plane: Index) -> Iterator[tuple[Index, int | None, Number]]:
        """Each vector's first pixel, its length if that is short, and the vector itself."""
        arrays = (
            each[tuple(map(minimum, plane, [size - 1 for size in each.shape]))].strided(1) for each in self._arrays
        )
        sources: list[Array | Number] = []
        for (uniform, pool), spread in zip(self._formula.operands, self._spread, strict=True):
            source = next(arrays)
            if pool and spread:
                pool.backward(source, next(arrays) if pool.is_max else None, spread)
            sources.append(source.repeat(source.scalar()) if uniform else spread or source)
        for pixel, rest in strips(self._pixels, self._arrays[0].lanes):
            vectors = [each[pixel].vector(rest) if isinstance(each, Array) else each for each in sources]
            yield pixel, rest, self._formula.of(vectors)


@kernel
def _forward(constants: tuple[Formula, Pool | None], y: Array, winners: Array | None, *operands: Array) -> None:
    formula, pool = constants
    values, whole = _Values(formula, operands), y.scratch(math.prod(formula.sides))
    for turn in shared_loop(y.shape[0] * y.shape[1]):
        for channel in loop(y.shape[2]):
            plane = turn // y.shape[1], turn % y.shape[1], channel
            for pixel, rest, value in values.of(*plane):
                (whole if pool else y[plane].strided(1))[pixel].store(value, None if pool else rest)
            if pool:
                pool.forward(whole, y[plane].strided(1), winners and winners[plane].strided(1))


@kernel
def _norm_backward(
    constants: tuple[Formula, Norm],
    dx: Array,
    sums: Array,
    x: Array,
    means: Array,
    inverses: Array,
    weight: Array | None,
    *operands: Array,
) -> None:
    """The gradients wait in ``dx`` until the sums over all planes that share a mean are known."""
    formula, norm = constants
    values = _Values(formula, operands)
    for client, group in norm.groups(dx):
        for channel in norm.channels(group):
            for index in range(2):
                sums[index, client, channel].store(x.number(0))
        for place, planes, count in norm.sets(dx, group):
            mean, inverse = means[client, *place].scalar(), inverses[client, *place].scalar()
            weighted = [Variable(x.number(0)) for _ in range(2)]
            for sample, channel in planes():
                source, target = (each[client, sample, channel].strided(1) for each in (x, dx))
                dot, total = Variable(x.repeat(0)), Variable(x.repeat(0))
                for pixel, rest, grad in values.of(client, sample, channel):
                    target[pixel].store(grad, rest)
                    dot.set(dot + only_first(grad * (source[pixel].vector(rest) - mean), rest))
                    total.set(total + only_first(grad, rest))
                for index, share in enumerate((dot.total() * inverse, total.total())):
                    sums[index, client, channel].store(sums[index, client, channel].scalar() + share)
                    weighted[index].set(weighted[index] + share * (weight[client, channel].scalar() if weight else 1))
            of_value, shift = weighted[0] * inverse * inverse / count, weighted[1] * inverse / count
            for sample, channel in planes():
                source, target = (each[client, sample, channel].strided(1) for each in (x, dx))
                of_grad = inverse * (weight[client, channel].scalar() if weight else 1)
                for pixel, rest in strips(math.prod(norm.sides), x.lanes):
                    taken = multiply_add(source[pixel].vector(rest) - mean, of_value, shift)
                    target[pixel].store(target[pixel].vector(rest) * of_grad - taken, rest)


def _example(formula: Formula, like: Tensor, size: tuple[int, ...]) -> tuple[list[Tensor], Tensor]:
    """A formula's tensors, and its result. That is computed in their own type, so that it rounds at the same kinks."""
    tensors, operands = [], []
    for index, (uniform, pool) in enumerate(formula.operands):
        operands.append(x := dummy(like, index + 1, *size, *((1, 1) if uniform else formula.sides))[-1])
        if pool:
            y, winners = pool.by_torch(x)
            g = dummy(like, index + 1, *y.shape)[-1] * math.prod(pool.window.kernel)
            operands[-1] = pool.backward_by_torch(g, winners)
        tensors += [x] if not pool else [g] if winners is None else [g, winners.int()]
    return tensors, formula.by_torch(operands).double().expand(*size, *formula.sides)


@self_test(_forward, _TOLERANCE)
def _test_forward(run: Run, constants: tuple[Formula, Pool | None], like: Tensor, *_: Any) -> Pairs:
    """Rounding may break a tie, so a winner is judged by its value."""
    formula, pool = constants
    operands, whole = _example(formula, like, (2, 2, 3))
    expected, winners = pool.by_torch(whole) if pool else (whole, None)
    y, winners = like.new_zeros(expected.shape), None if winners is None else torch.zeros_like(winners).int()
    run(y, winners, *operands)
    won = None if winners is None else whole.flatten(3).gather(3, winners.flatten(3).long()).view(y.shape).to(y.dtype)
    return [(y, expected), (won, expected)]


@self_test(_norm_backward, _TOLERANCE)
def _test_norm_backward(run: Run, constants: tuple[Formula, Norm], like: Tensor, *args: Any) -> Pairs:
    """All results are compared as one, since a small sum of large gradients has their rounding error."""
    (formula, norm), size = constants, (2, 3, 2 * (constants[1].size or 1))
    (operands, g), x = _example(formula, like, size), dummy(like, 9, *size, *norm.sides)[-1]
    weight, (mean, variance) = None if args[4] is None else dummy(like, 2, size[2]) + 4, norm.by_torch(x)
    inverse, dx, sums = (variance + 0.5).rsqrt(), torch.zeros_like(x), x.new_zeros(2, 2, size[2])
    run(dx, sums, x, mean.to(x.dtype), inverse.to(x.dtype), weight, *operands)
    scale = norm.for_each_plane(inverse)
    normed, grads = (
        (x - norm.for_each_plane(mean)) * scale,
        g if weight is None else g * weight[:, None, :, None, None],
    )
    along, level = (norm.for_each_plane(norm.by_torch(each)[0]) for each in (grads * normed, grads))
    expected = (grads - level - normed * along) * scale, torch.stack([g * normed, g]).mean((2, 4, 5))
    ours = dx, sums / (size[1] * math.prod(norm.sides))
    return [(torch.cat([each.flatten() for each in ours]), torch.cat([each.flatten() for each in expected]))]
