"""Group normalisation. One thread does all of a sample, so no sum depends on the number of threads."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.norms import SIDE_BY_SIDE, Strip, strips_of, suits, zeros
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Number, Variable, loop, minimum, multiply_add, shared_loop
from fling.utils.torch_internals import in_functorch_transform, needs_torchs_backward

_BLOCK = 32
"""The rows that are summed about one pivot. If that is an outlier, their sum of squares loses up to five bits."""


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As ``F.group_norm``, and as accurate as that is on contiguous tensors, whatever the layout of ``input``.

    The kernel's result is pixels-first if ``input`` is, and else channels-last. Without the kernel it is contiguous.
    """
    usual = not in_functorch_transform() and suits(input, weight, bias) and max(input.shape[2:]) > 1
    if usual and num_groups > 0 and not input.shape[1] % num_groups:
        return _GroupNorm.apply(input, num_groups, weight, bias, eps)
    return F.group_norm(input.contiguous(), num_groups, weight, bias, eps)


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
    y, work = torch.empty_like(rows), rows.new_zeros(len(x), 3, x.shape[1])
    mean, inverse = rows.new_empty(2, len(x), groups)
    run(rows, weight, bias, float(eps), work, y, mean, inverse)
    return _images(y, x), mean, inverse


def _run_backward(
    run: Run, g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None
) -> tuple[Tensor, ...]:
    rows = _rows(x)
    dx, work = torch.empty_like(rows), rows.new_zeros(len(x), 6, x.shape[1])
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
        if needs_torchs_backward(grad):
            variables = [each for each, place in ((x, 0), (weight, 2), (bias, 3)) if needed[place]]
            with torch.enable_grad():
                y = F.group_norm(x.contiguous(), groups, weight, bias, eps)
            found = iter(torch.autograd.grad(y, variables, grad, create_graph=torch.is_grad_enabled()))
            return tuple(next(found) if need else None for need in needed)
        dx, dw, db = group_norm_backward(grad, x, mean, inverse, weight)
        return tuple(each if need else None for each, need in zip((dx, None, dw, db, None), needed, strict=True))


def _blocks(rows: Array) -> Iterator[tuple[Number, Number, Strip]]:
    for start in loop(rows.shape[0], step=_BLOCK):
        for strip in strips_of(rows, SIDE_BY_SIDE):
            yield start, minimum(start + _BLOCK, rows.shape[0]), strip


def _channels(group: Number, size: Number) -> Iterator[Number]:
    return loop(group * size + size, group * size)


def _entry(vector: Array | None, channel: Number, otherwise: Number) -> Number:
    return vector[channel].scalar() if vector else otherwise


def _group_moments(rows: Array, means: Array, squares: Array) -> None:
    """Each channel's mean less its first value, and its sum of squares about the mean.

    The blocks are merged by the rule of Chan, Golub and LeVeque.
    """
    for start, stop, strip in _blocks(rows):
        pivots, sums, powers = strip.read(rows[start]), zeros(rows), zeros(rows)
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
            for strip in strips_of(rows, 1):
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
        grads, rows = g[sample], x[sample]
        dots, sums, centres, of_grad, of_value, shifts = (work[sample, index] for index in range(6))
        for group in loop(groups):
            for channel in _channels(group, size):
                centres[channel].store(means[sample, group].scalar())
        for start, stop, strip in _blocks(rows):
            middles, products, totals = strip.read(centres), zeros(x), zeros(x)
            for row in loop(stop, start):
                terms = zip(products, totals, strip.read(grads[row]), strip.read(rows[row]), middles, strict=True)
                for product, total, grad, value, centre in terms:
                    product.set(multiply_add(grad, value - centre, product))
                    total.set(total + grad)
            for home, parts in ((dots, products), (sums, totals)):
                strip.write(home, [old + part for old, part in zip(strip.read(home), parts, strict=True)])
        for group in loop(groups):
            inverse, dot, total = inverses[sample, group].scalar(), Variable(cast(0)), Variable(cast(0))
            for channel in _channels(group, size):
                factor = _entry(weight, channel, cast(1))
                dots[channel].store(dw := dots[channel].scalar() * inverse)
                dot.set(multiply_add(dw, factor, dot))
                total.set(multiply_add(sums[channel].scalar(), factor, total))
                of_grad[channel].store(factor * inverse)
            share = inverse / (positions * size)
            for channel in _channels(group, size):
                of_value[channel].store(dot * inverse * share)
                shifts[channel].store(total * share)
        for row in loop(positions):
            for strip in strips_of(rows, 1):
                sources = grads[row], rows[row], centres, of_grad, of_value, shifts
                grad, value, centre, a, b, shift = (strip.read(each)[0] for each in sources)
                strip.write(dx[sample, row], [grad * a - multiply_add(value - centre, b, shift)])


_IMAGES, _GROUPS = (2, 81, _BLOCK + 5), 3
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
