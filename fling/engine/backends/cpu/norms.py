"""Batch and group normalisation in training mode, of images whose channels are last in memory.

torch's kernels for that layout take the variance as ``mean(x ** 2) - mean(x) ** 2``, which cancels when the mean is
large beside the spread. Here every square is of a difference from a nearby value. No sum depends on the number of
threads: batch norm adds fixed blocks of rows in order, and in group norm one thread does all of a sample.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Index, Number, Variable, loop, minimum, multiply_add, shared_loop, strips
from fling.utils.torch_internals import in_functorch_transform

_BLOCK = 128
_GROUP_BLOCK = 32
"""The rows that are summed about one pivot. If that is an outlier, their sum of squares loses up to five bits."""
_SIDE_BY_SIDE = 4
"""The vectors of a row that are handled together."""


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


def batch_norm_backward(
    g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    _require_fitting([x, g], [weight, mean, inverse])
    blocks, dx = _new_blocks(x), torch.empty_like(x)
    _gradient_sums(None, g, x, mean, blocks)
    db, dw = blocks.sum(0)
    dw = dw * inverse
    _input_gradient(None, g, x, mean, inverse, weight, dw, db, dx)
    return dx, dw, db


def _require_fitting(matrices: list[Tensor], vectors: list[Tensor]) -> None:
    """Matrices of one shape, vectors as long as their rows, and all rows contiguous."""
    shape = matrices[0].shape
    fitting = all(x.shape == shape for x in matrices) and all(x.shape == shape[1:] for x in vectors)
    require(fitting and (shape[1] <= 1 or all(x.stride(-1) == 1 for x in matrices + vectors)), 'batch norm')


def _new_blocks(x: Tensor) -> Tensor:
    return x.new_empty(-(-x.shape[0] // _BLOCK), 2, x.shape[1])


class _Strip:
    """A few neighbouring vectors of every row."""

    def __init__(self, lanes: int, column: Index, count: Index, vectors: int) -> None:
        self._places = [(column + i * lanes, None if count is None else count - i * lanes) for i in range(vectors)]

    def read(self, row: Array) -> list[Number]:
        return [row.strided(1)[column].vector(count) for column, count in self._places]

    def write(self, row: Array, vectors: list[Number]) -> None:
        for (column, count), vector in zip(self._places, vectors, strict=True):
            row.strided(1)[column].store(vector, count)


def _strips(rows: Array, vectors: int) -> Iterator[_Strip]:
    for column, count in strips(rows.shape[1], vectors * rows.lanes):
        yield _Strip(rows.lanes, column, count, vectors)


def _zeros(like: Array) -> list[Variable]:
    return [Variable(like.repeat(0)) for _ in range(_SIDE_BY_SIDE)]


class _Patch(_Strip):
    """A strip of one block of rows."""

    def __init__(self, x: Array, block: Number, column: Number, count: Index) -> None:
        super().__init__(x.lanes, column, count, _SIDE_BY_SIDE)
        self.block, self._stop = block, minimum(block * _BLOCK + _BLOCK, x.shape[0])
        self.length = self._stop - block * _BLOCK

    def rows(self) -> Iterator[Number]:
        return loop(self._stop, self.block * _BLOCK)


def _patches(x: Array) -> Iterator[_Patch]:
    for block in shared_loop((x.shape[0] + _BLOCK - 1) // _BLOCK):
        for column, count in strips(x.shape[1], _SIDE_BY_SIDE * x.lanes):
            yield _Patch(x, block, column, count)


@kernel
def _moments(_: None, x: Array, blocks: Array) -> None:
    """Each block's mean, and its sum of squares about that."""
    for patch in _patches(x):
        sums, squares = _zeros(x), _zeros(x)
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
            terms = zip(patch.read(x[row]), means, scales, biases, strict=True)
            patch.write(y[row], [multiply_add(value - centre, scale, shift) for value, centre, scale, shift in terms])


@kernel
def _gradient_sums(_: None, g: Array, x: Array, mean: Array, blocks: Array) -> None:
    """Each block's sum of ``g``, and of ``g * (x - mean)``."""
    for patch in _patches(x):
        sums, dots, means = _zeros(x), _zeros(x), patch.read(mean)
        for row in patch.rows():
            terms = zip(sums, dots, patch.read(g[row]), patch.read(x[row]), means, strict=True)
            for total, dot, slope, value, centre in terms:
                total.set(total + slope)
                dot.set(multiply_add(slope, value - centre, dot))
        patch.write(blocks[patch.block, 0], [*sums])
        patch.write(blocks[patch.block, 1], [*dots])


@kernel
def _input_gradient(
    _: None, g: Array, x: Array, mean: Array, inverse: Array, weight: Array, dw: Array, db: Array, dx: Array
) -> None:
    """``(g - (db + dw * (x - mean) * inverse) / rows) * inverse * weight``."""
    rows = x.shape[0]
    for patch in _patches(x):
        columns = zip(*map(patch.read, (mean, inverse, weight, dw, db)), strict=True)
        constants = [(centre, to_w * each / rows, to_b / rows, each * w) for centre, each, w, to_w, to_b in columns]
        for row in patch.rows():
            terms = zip(patch.read(g[row]), patch.read(x[row]), constants, strict=True)
            patch.write(dx[row], [(slope - multiply_add(value - c, a, b)) * s for slope, value, (c, a, b, s) in terms])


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


@self_test(_gradient_sums)
def _test_gradient_sums(run: Run, _: None, *args: Tensor) -> Pairs:
    g, x, mean = _examples(*args[:3])
    run(g, x, mean, blocks := _new_blocks(x))
    return [(blocks, torch.stack([each.sum(0) for each in torch.stack([g, g * (x - mean)], 1).split(_BLOCK)]))]


@self_test(_input_gradient)
def _test_input_gradient(run: Run, _: None, *args: Tensor) -> Pairs:
    g, x, mean, inverse, weight, dw, db, dx = _examples(*args)
    run(g, x, mean, inverse, weight, dw, db, dx)
    return [(dx, (g - (db + dw * (x - mean) * inverse).double() / _ROWS) * inverse * weight)]


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As ``F.group_norm``, and as accurate as that is on contiguous tensors, whatever the layout of ``input``.

    The result is channels-last if the kernel can be used, and contiguous otherwise.
    """
    usual = not in_functorch_transform() and suits(input, weight, bias) and max(input.shape[2:]) > 1
    if usual and num_groups > 0 and not input.shape[1] % num_groups:
        return _GroupNorm.apply(input, num_groups, weight, bias, eps)
    return F.group_norm(input.contiguous(), num_groups, weight, bias, eps)


def suits(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether the kernels can take these images, and these vectors with a number for each channel."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.dim() < 3 or not jit.supports(x.dtype, x.device):
        return False
    wanted = x.shape[1:2], x.dtype, x.device
    return x.numel() > 0 and all(each is None or (each.shape, each.dtype, each.device) == wanted for each in vectors)


def group_norm_forward(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """As ``native_group_norm``: the result, and each group's mean and inverse standard deviation."""
    require(suits(x, weight, bias) and groups > 0 and not x.shape[1] % groups, 'group norm')
    return _run_forward(functools.partial(_group_forward, None), x, groups, weight, bias, eps)


def group_norm_backward(
    g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of the input, the weight and the bias."""
    saved = mean.shape == inverse.shape and mean.shape[:-1] == x.shape[:1] and not x.shape[1] % mean.shape[1]
    require(suits(x, weight) and g.shape == x.shape and saved and g.dtype == mean.dtype == x.dtype, 'group norm')
    return _run_backward(functools.partial(_group_backward, None), g, x, mean, inverse, weight)


def _run_forward(
    run: Run, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    rows = _rows(x)
    y, work = rows.new_empty(rows.shape), rows.new_zeros(len(x), 3, x.shape[1])
    mean, inverse = rows.new_empty(2, len(x), groups)
    run(rows, weight, bias, float(eps), work, y, mean, inverse)
    return _images(y, x), mean, inverse


def _run_backward(
    run: Run, g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None
) -> tuple[Tensor, ...]:
    rows = _rows(x)
    dx, work = rows.new_empty(rows.shape), rows.new_zeros(len(x), 6, x.shape[1])
    run(_rows(g), rows, mean, inverse, weight, work, dx)
    return _images(dx, x), *work[:, :2].sum(0)


def _rows(images: Tensor) -> Tensor:
    """``[batch, positions, C]``, with contiguous channels."""
    rows = images.movedim(1, -1).flatten(1, -2)
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _images(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(len(like), *like.shape[2:], like.shape[1]).movedim(-1, 1)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        y, mean, inverse = group_norm_forward(x, groups, weight, bias, eps)
        ctx.save_for_backward(x, weight, bias, mean, inverse)
        ctx.options = groups, eps
        return y.detach()  # A view could not be written to.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, mean, inverse), (groups, eps) = ctx.saved_tensors, ctx.options
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():  # A second derivative will be taken.
            variables = [each for each, place in ((x, 0), (weight, 2), (bias, 3)) if needed[place]]
            y = F.group_norm(x.contiguous(), groups, weight, bias, eps)
            found = iter(torch.autograd.grad(y, variables, grad, create_graph=True))
            return tuple(next(found) if need else None for need in needed)
        dx, dw, db = group_norm_backward(grad, x, mean, inverse, weight)
        return tuple(each if need else None for each, need in zip((dx, None, dw, db, None), needed, strict=True))


def _blocks(rows: Array) -> Iterator[tuple[Number, Number, _Strip]]:
    for start in loop(rows.shape[0], step=_GROUP_BLOCK):
        for strip in _strips(rows, _SIDE_BY_SIDE):
            yield start, minimum(start + _GROUP_BLOCK, rows.shape[0]), strip


def _channels(group: Number, size: Number) -> Iterator[Number]:
    return loop(group * size + size, group * size)


def _entry(vector: Array | None, channel: Number, otherwise: Number) -> Number:
    return vector[channel].scalar() if vector else otherwise


def _group_moments(rows: Array, means: Array, squares: Array) -> None:
    """Each channel's mean less its first value, and its sum of squares about the mean.

    The blocks are merged by the rule of Chan, Golub and LeVeque.
    """
    for start, stop, strip in _blocks(rows):
        pivots, sums, powers = strip.read(rows[start]), _zeros(rows), _zeros(rows)
        for row in loop(stop, start + 1):
            for total, power, value, pivot in zip(sums, powers, strip.read(rows[row]), pivots, strict=True):
                total.set(total + (gap := value - pivot))
                power.set(multiply_add(gap, gap, power))
        each, share = rows.number(1) / (stop - start), rows.number(stop - start) / stop
        merged = []
        before = zip(strip.read(rows[0]), strip.read(means), strip.read(squares), strict=True)
        for total, power, pivot, (first, mean, square) in zip(sums, powers, pivots, before, strict=True):
            gap = (pivot - first) + total * each - mean
            merged.append((mean + gap * share, square + (power - total * total * each) + gap * gap * (share * start)))
        strip.write(means, [mean for mean, _ in merged])
        strip.write(squares, [square for _, square in merged])


@kernel
def _group_forward(
    _: None,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: Number,
    work: Array,
    y: Array,
    means: Array,
    inverses: Array,
) -> None:
    (_, positions, channels), groups, cast = x.shape, means.shape[1], x.number
    size = channels // groups
    for sample in shared_loop(x.shape[0]):
        rows, (centres, scales, shifts) = x[sample], (work[sample, index] for index in range(3))
        _group_moments(rows, centres, scales)
        for group in loop(groups):
            origin, total, squares = rows[0, group * size].scalar(), Variable(cast(0)), Variable(cast(0))
            for channel in _channels(group, size):
                centres[channel].store(centre := centres[channel].scalar() + (rows[0, channel].scalar() - origin))
                total.set(total + centre)
            offset = total / size
            for channel in _channels(group, size):
                gap = centres[channel].scalar() - offset
                squares.set(squares + multiply_add(gap * positions, gap, scales[channel].scalar()))
            mean, inverse = origin + offset, cast(1) / (squares / (positions * size) + eps).sqrt()
            means[sample, group].store(mean)
            inverses[sample, group].store(inverse)
            for channel in _channels(group, size):
                centres[channel].store(mean)
                scales[channel].store(inverse * _entry(weight, channel, cast(1)))
                shifts[channel].store(_entry(bias, channel, cast(0)))
        for row in loop(positions):
            for strip in _strips(rows, 1):
                value, centre, scale, shift = (strip.read(each)[0] for each in (rows[row], centres, scales, shifts))
                strip.write(y[sample, row], [multiply_add(value - centre, scale, shift)])


@kernel
def _group_backward(
    _: None, g: Array, x: Array, means: Array, inverses: Array, weight: Array | None, work: Array, dx: Array
) -> None:
    """Leaves each sample's share of the weight's and the bias's gradient in the first two rows of its ``work``."""
    (_, positions, channels), groups, cast = x.shape, means.shape[1], x.number
    size = channels // groups
    for sample in shared_loop(x.shape[0]):
        slopes, rows = g[sample], x[sample]
        dots, sums, centres, of_slope, of_value, shifts = (work[sample, index] for index in range(6))
        for group in loop(groups):
            for channel in _channels(group, size):
                centres[channel].store(means[sample, group].scalar())
        for start, stop, strip in _blocks(rows):
            middles, products, totals = strip.read(centres), _zeros(x), _zeros(x)
            for row in loop(stop, start):
                terms = zip(products, totals, strip.read(slopes[row]), strip.read(rows[row]), middles, strict=True)
                for product, total, slope, value, centre in terms:
                    product.set(multiply_add(slope, value - centre, product))
                    total.set(total + slope)
            for home, parts in ((dots, products), (sums, totals)):
                strip.write(home, [old + part for old, part in zip(strip.read(home), parts, strict=True)])
        for group in loop(groups):
            inverse, dot, total = inverses[sample, group].scalar(), Variable(cast(0)), Variable(cast(0))
            for channel in _channels(group, size):
                factor = _entry(weight, channel, cast(1))
                dots[channel].store(dw := dots[channel].scalar() * inverse)
                dot.set(multiply_add(dw, factor, dot))
                total.set(multiply_add(sums[channel].scalar(), factor, total))
                of_slope[channel].store(factor * inverse)
            share = inverse / (positions * size)
            for channel in _channels(group, size):
                of_value[channel].store(dot * inverse * share)
                shifts[channel].store(total * share)
        for row in loop(positions):
            for strip in _strips(rows, 1):
                sources = slopes[row], rows[row], centres, of_slope, of_value, shifts
                slope, value, centre, a, b, shift = (strip.read(each)[0] for each in sources)
                strip.write(dx[sample, row], [slope * a - multiply_add(value - centre, b, shift)])


_IMAGES, _GROUPS = (2, 81, _GROUP_BLOCK + 5), 3
"""Of the tests: a whole strip and block, and a part of each."""


def _in_float64(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
    vectors = (None if each is None else each.double() for each in (weight, bias))
    return torch.ops.aten.native_group_norm(x.double(), *vectors, *_IMAGES, _GROUPS, 0.5)


def _vectors(*likes: Tensor | None) -> list[Tensor | None]:
    return [None if like is None else dummy(like, index + 1, _IMAGES[1])[-1] for index, like in enumerate(likes)]


@self_test(_group_forward)
def _test_group_forward(run: Run, _: None, x: Tensor, weight: Tensor | None, bias: Tensor | None, *__: Any) -> Pairs:
    x, (weight, bias) = dummy(x, *_IMAGES) + 2, _vectors(weight, bias)
    return zip(_run_forward(run, x, _GROUPS, weight, bias, 0.5), _in_float64(x, weight, bias), strict=True)


@self_test(_group_backward)
def _test_group_backward(run: Run, _: None, g: Tensor, x: Tensor, *others: Any) -> Pairs:
    g, x, (weight,) = dummy(g, 2, *_IMAGES)[1], dummy(x, *_IMAGES) + 2, _vectors(others[2])
    mean, inverse = _in_float64(x, None, None)[1:]
    factors = mean.new_ones(_IMAGES[1]) if weight is None else weight.double()
    saved = g.double(), x.double(), mean, inverse, factors
    expected = torch.ops.aten.native_group_norm_backward(*saved, *_IMAGES, _GROUPS, [True] * 3)
    return zip(_run_backward(run, g, x, mean.to(x.dtype), inverse.to(x.dtype), weight), expected, strict=True)
