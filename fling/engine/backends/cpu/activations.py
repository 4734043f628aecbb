"""GELU for large tensors. torch's takes more than twice as long, and its backward pass too."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.matmul import are_ordinary
from fling.engine.backends.cpu.planes.formula import Formula, Operand, Slot
from fling.jit.compiler import Pairs, Run, dummy, kernel, self_test
from fling.jit.language import Array, minimum, shared_runs, strips
from fling.utils.torch_internals import needs_torchs_backward

_MIN_ENTRIES = 2**16


def gelu(input: Tensor, *, approximate: str = 'none') -> Tensor:
    """As ``F.gelu``."""
    large = are_ordinary(input) and input.numel() >= _MIN_ENTRIES and input.is_contiguous()
    if large and approximate in ('none', 'tanh') and jit.supports(input.dtype, input.device):
        return _Gelu.apply(input, approximate)
    return F.gelu(input, approximate=approximate)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.approximate = approximate
        return _apply('gelu', approximate, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if needs_torchs_backward(grad):
            return torch.ops.aten.gelu_backward(grad, *ctx.saved_tensors, approximate=ctx.approximate), None
        return _apply('gelu_backward', ctx.approximate, grad, *ctx.saved_tensors), None


def _apply(name: str, option: str, *operands: Tensor) -> Tensor:
    y = torch.empty_like(operands[-1])
    _map(_formula(name, option, len(operands)), y.view(-1), *(x.contiguous().view(y.numel()) for x in operands))
    return y


@functools.cache
def _formula(name: str, option: str, count: int) -> Formula:
    return Formula((), (Operand(),) * count, ((name, (*map(Slot, range(count)), option)),))


@kernel
def _map(formula: Formula, y: Array, *operands: Array) -> None:
    for start, stop in shared_runs((y.shape[0] + y.lanes - 1) // y.lanes):
        for place, rest in strips(minimum(stop * y.lanes, y.shape[0]) - start * y.lanes, y.lanes):
            at = start * y.lanes + place
            y.strided(1)[at].store(formula.of([x.strided(1)[at].vector(rest) for x in operands]), rest)


@self_test(_map)
def _test_map(run: Run, formula: Formula, *likes: Tensor) -> Pairs:
    y, *operands = (dummy(like, index + 1, 83)[-1] for index, like in enumerate(likes))
    run(y, *operands)
    return [(y, formula.by_torch([x.double() for x in operands]))]
