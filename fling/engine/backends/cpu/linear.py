"""Large matrix products by oneDNN, which on some processors is twice as fast as torch's BLAS."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.jit.compiler import Pairs, dummy, verify
from fling.utils.torch_internals import in_functorch_transform, missing, onednn_linear

_MIN_WORK = 2**20
"""Multiply-adds below which oneDNN's set-up costs more than it saves."""
_MIN_LAYER_WORK = 2**22
"""And below which the detour through Python does."""
_MIN_ROWS = 16
_AVAILABLE = torch.backends.mkldnn.is_available()


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, for two matrices and a row. It has no gradient."""
    if _suits(left, left.shape[0], right.numel(), _MIN_WORK):
        _test_onednn()
        stored = right.mT if right.is_contiguous() else right.mT.contiguous()
        bias = None if bias is None else bias.contiguous()
        return onednn_linear(left, stored, bias, 'none', [], '')
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


@functools.cache
def _test_onednn() -> None:
    """The operator is private, so its arguments may come to mean something else."""

    def test() -> Pairs:
        like = torch.empty(0, dtype=torch.float32)
        x, weight, bias = dummy(like, _MIN_ROWS, 16), dummy(like, 16, 16 + 1)[:, 1:].contiguous(), dummy(like, 16)
        return [(onednn_linear(x, weight, bias, 'none', [], ''), x.double() @ weight.double().T + bias)]

    verify("oneDNN's linear", test)


def _suits(x: Tensor, rows: int, entries: int, least: int) -> bool:
    large = rows >= _MIN_ROWS and rows * entries >= least
    usable = large and x.is_cpu and x.dtype is torch.float32
    return usable and _AVAILABLE and bool(torch.backends.mkldnn.enabled) and not missing()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``F.linear``."""
    large = weight.dim() == 2 and input.shape[-1:] == weight.shape[1:] and weight.numel() > 0
    large = large and _suits(weight, input.numel() // weight.shape[1], weight.numel(), _MIN_LAYER_WORK)
    return (_Linear.apply if large and _ordinary(input, weight, bias) else F.linear)(input, weight, bias)


def _ordinary(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    dense = all(each.is_cpu and each.dtype is torch.float32 and each.layout is torch.strided for each in tensors)
    plain = type(x) is Tensor and not x.is_nested and (bias is None or bias.shape == weight.shape[:1])
    return dense and plain and not torch.is_autocast_enabled('cpu') and not in_functorch_transform()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        ctx.save_for_backward(x, weight)
        return matmul(rows, weight.mT, bias).view(*x.shape[:-1], -1).detach()  # A view could not be written to.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        multiply: Any = torch.mm if torch.is_grad_enabled() else matmul  # A second derivative will be taken.
        grad = grad.reshape(-1, grad.shape[-1])
        return (
            multiply(grad, weight).view(x.shape) if needs[0] else None,
            multiply(grad.mT, x.reshape(-1, x.shape[-1])) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )
