"""Attention over short sequences: products of all heads in one call, and one kernel for all that lies between them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu import masks
from fling.engine.backends.cpu.matmul import are_ordinary
from fling.engine.backends.cpu.products import products_by_head
from fling.jit.compiler import Pairs, Run, dummy, kernel, self_test
from fling.jit.functions import exp
from fling.jit.language import Array, Variable, loop, multiply_add, shared_loop, strips, where
from fling.utils.torch_internals import needs_torchs_backward

_MIN_WORK = 2**20
_MAX_LENGTH, _MAX_LENGTH_WITH_DROPOUT = 128, 2048
"""The weights are kept for the backward pass. torch keeps them only with dropout."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As ``F.scaled_dot_product_attention``, with its draws and its layout."""
    usual = type(dropout_p) in (int, float) and 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None)
    if not (usual and _suits(query, key, value, attn_mask, dropout_p > 0)):
        options: dict[str, Any] = {'scale': scale, 'enable_gqa': enable_gqa}
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if is_causal:
        attn_mask = query.new_full((query.shape[2], key.shape[2]), -math.inf).triu_(1)
    elif attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = query.new_full((), 0).where(attn_mask, -math.inf)
    return _Attention.apply(query, key, value, attn_mask, dropout_p, query.shape[3] ** -0.5 if scale is None else scale)


def _suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool) -> bool:
    tensors = query, key, value
    if not all(are_ordinary(x) and x.dim() == 4 and x.stride(3) == 1 and 0 not in x.stride() for x in tensors):
        return False
    (batch, heads, rows, width), columns = query.shape, key.shape[2]
    shape = batch, heads, rows, columns
    if not key.shape == value.shape == (batch, heads, columns, width) or not (mask is None or _suits_mask(mask, shape)):
        return False
    short = max(rows, columns, width) <= (_MAX_LENGTH_WITH_DROPOUT if drops else _MAX_LENGTH)
    allowed = torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()  # for the CPU too
    usable = masks.suits(math.prod(shape), query) if drops else jit.supports(query.dtype, query.device)
    return short and math.prod(shape) * width >= _MIN_WORK and allowed and usable


def _suits_mask(mask: Tensor, shape: tuple[int, ...]) -> bool:
    plain = type(mask) is Tensor and mask.is_cpu and mask.layout is torch.strided and not mask.is_nested
    if not (plain and mask.dim() in (2, 4) and mask.dtype in (torch.bool, torch.float32)) or mask.requires_grad:
        return False
    fitting = all(size in (1, whole) for size, whole in zip(mask.shape, shape[-mask.dim() :], strict=True))
    return fitting and mask.shape[-1] == shape[3]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, scale: float
    ) -> Any:
        weights = products_by_head(query, key.mT, query.new_empty(*query.shape[:3], key.shape[2]), scale)
        kept, added = masks.scaled_mask(weights, p) if p else None, mask
        if mask is not None:
            added = (mask if mask.stride(-1) == 1 else mask.contiguous()).expand(weights.shape)
        _softmax(None, weights, added, kept, dropped := torch.empty_like(weights) if p else None)
        ctx.save_for_backward(query, key, value, mask, weights, kept, dropped)
        ctx.scale = scale
        y = query.new_empty(query.shape) if p else torch.empty_like(query)
        return products_by_head(weights if dropped is None else dropped, value, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, mask, weights, kept, dropped), needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs_torchs_backward(grad):
            with torch.enable_grad():
                inputs = [x.view_as(x) for x in (query, key, value)]  # one tensor may be all three
                again = _softmax_by_torch(inputs[0] @ inputs[1].mT * ctx.scale, mask)
                y = (again if kept is None else again * kept) @ inputs[2]
            variables = [x for x, need in zip(inputs, needs, strict=False) if need]
            found = iter(torch.autograd.grad(y, variables, grad, create_graph=torch.is_grad_enabled()))
            return tuple(next(found) if need else None for need in needs)
        grad, results = grad if grad.stride(3) == 1 else grad.contiguous(), list[Tensor | None]([None] * len(needs))
        if needs[2]:
            results[2] = products_by_head((weights if kept is None else dropped).mT, grad, torch.empty_like(value))
        if needs[0] or needs[1]:
            _softmax_backward(None, grads := products_by_head(grad, value.mT, torch.empty_like(weights)), weights, kept)
            results[0] = products_by_head(grads, key, torch.empty_like(query), ctx.scale) if needs[0] else None
            results[1] = products_by_head(grads.mT, query, torch.empty_like(key), ctx.scale) if needs[1] else None
        return tuple(results)


def _softmax_by_torch(scores: Tensor, mask: Tensor | None) -> Tensor:
    """A row that is masked throughout gives zeros."""
    scores = scores if mask is None else scores + mask
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


@kernel
def _softmax(_: None, scores: Array, mask: Array | None, kept: Array | None, dropped: Array) -> None:
    """In place. The products with dropout's mask, which is ``kept``, go to ``dropped``."""
    (batch, heads, rows, columns), lanes = scores.shape, scores.lanes
    line = scores.scratch(_MAX_LENGTH_WITH_DROPOUT)
    for turn in shared_loop(batch * heads):
        for row in loop(rows):
            place, best, total = (
                (turn // heads, turn % heads, row),
                *(Variable(scores.repeat(x)) for x in (-math.inf, 0)),
            )
            for column, rest in strips(columns, lanes):
                score = scores[place].strided(1)[column].vector(rest)
                score = score + mask[place].strided(1)[column].vector(rest) if mask else score
                line[column].store(score := score if rest is None else where(scores.first(rest), score, -math.inf))
                best.set(where(score > best, score, best))
            top = best.largest()
            shift = where(top > -math.inf, top, 0)
            for column in loop(columns, step=lanes):
                line[column].store(power := exp(line[column].vector() - shift))
                total.set(total + power)
            whole = total.total()
            factor = where(whole.differs(0), 1 / whole, 0)
            for column, rest in strips(columns, lanes):
                scores[place].strided(1)[column].store(weight := line[column].vector() * factor, rest)
                if kept:
                    dropped[place].strided(1)[column].store(weight * kept[place].strided(1)[column].vector(rest), rest)


@kernel
def _softmax_backward(_: None, grads: Array, weights: Array, kept: Array | None) -> None:
    """In place, from the gradient of the dropped weights to that of the scores."""
    (batch, heads, rows, columns), lanes = grads.shape, grads.lanes
    line = grads.scratch(_MAX_LENGTH_WITH_DROPOUT)
    for turn in shared_loop(batch * heads):
        for row in loop(rows):
            place, dot = (turn // heads, turn % heads, row), Variable(grads.repeat(0))
            own, factors = grads[place].strided(1), weights[place].strided(1)
            for column, rest in strips(columns, lanes):
                grad = own[column].vector(rest)
                line[column].store(grad := grad * kept[place].strided(1)[column].vector(rest) if kept else grad)
                dot.set(multiply_add(grad, factors[column].vector(rest), dot))
            whole = dot.total()
            for column, rest in strips(columns, lanes):
                own[column].store((line[column].vector() - whole) * factors[column].vector(rest), rest)


def _examples(like: Tensor, *wanted: Tensor | None) -> list[Any]:
    return [None if each is None else dummy(like, index + 1, 2, 2, 3, 37)[-1] for index, each in enumerate(wanted)]


@self_test(_softmax)
def _test_softmax(run: Run, _: None, *args: Any) -> Pairs:
    scores, mask, kept, dropped = _examples(args[0], *args)
    scores[0, 1, 2] = scores[1, 0, 1, 30:] = -math.inf
    expected = _softmax_by_torch(scores.double(), mask)
    run(scores, mask, kept, dropped)
    return [(scores, expected), (dropped, None if kept is None else expected * kept)]


@self_test(_softmax_backward)
def _test_softmax_backward(run: Run, _: None, *args: Any) -> Pairs:
    grads, weights, kept = _examples(args[0], *args)
    terms = grads.double() * weights * (1 if kept is None else kept)
    run(grads, weights, kept)
    return [(grads, terms - weights * terms.sum(-1, keepdim=True))]
