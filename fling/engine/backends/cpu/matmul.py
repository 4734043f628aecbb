"""Chooses who computes a matrix product: a kernel of our own, oneDNN, or torch's BLAS.

Many small products, and thin ones, go to the kernels. A large one goes to oneDNN, which on some processors is twice as
fast as torch's BLAS.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.products import beats_onednn, products
from fling.jit.compiler import CAPABILITY, Pairs, dummy, verify
from fling.utils.torch_internals import in_functorch_transform, missing, needs_torchs_backward, onednn_linear

_MIN_KERNEL_WORK = 2**17
"""Multiply-adds below which a kernel of our own is not worth compiling."""
_MIN_WORK = 2**20
"""Multiply-adds below which oneDNN's set-up costs more than it saves."""
_MIN_LAYER_WORK, _MIN_LOW_RANK_WORK = 2**21, 2**19
"""And below which the detour through Python does."""
_MIN_ROWS = 16
_MIN_THIN_WORK = 2**16
_AVAILABLE = torch.backends.mkldnn.is_available() and CAPABILITY != 'NEON'  # On ARM, torch itself chooses oneDNN.


def _suits_kernel(left: Tensor, right: Tensor) -> bool:
    """It is about twice as fast as torch's batched product."""
    return left.numel() * right.shape[2] >= _MIN_KERNEL_WORK and jit.supports(left.dtype, left.device)


def each_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.bmm``, plus a row for each client."""
    start = None if bias is None else bias.unsqueeze(1)
    if _suits_kernel(left, right):
        return products(left, right, start=start)
    return torch.bmm(left, right) if start is None else torch.bmm(left, right).add_(start)


def add_each_matmul(total: Tensor, left: Tensor, right: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """``total.baddbmm_``."""
    if _suits_kernel(left, right) and total.stride(2) == 1:
        return products(left, right, out=total, start=total, alpha=alpha, beta=beta)
    return total.baddbmm_(left, right, beta=beta, alpha=alpha)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, for two matrices and a row. It has no gradient."""
    if _is_thin(left, left.shape[0], *right.shape):
        return products(left[None], right[None], start=bias)[0]
    if _suits_onednn(left, left.shape[0], right.numel(), _MIN_WORK):
        if beats_onednn(left, right):
            return products(left[None], right[None], start=bias)[0]
        _test_onednn()
        stored = right.mT if right.is_contiguous() else right.mT.contiguous()
        bias = None if bias is None else bias.contiguous()
        return onednn_linear(left, stored, bias, 'none', [], '')
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _is_thin(x: Tensor, *sizes: int) -> bool:
    """As from a small batch or a low rank. oneDNN and torch's BLAS would first copy the large matrix."""
    return 1 < min(sizes) < _MIN_ROWS and math.prod(sizes) >= _MIN_THIN_WORK and jit.supports(x.dtype, x.device)


@functools.cache
def _test_onednn() -> None:
    """The operator is private, so its arguments may come to mean something else."""

    def test() -> Pairs:
        like = torch.empty(0, dtype=torch.float32)
        x, weight, bias = dummy(like, _MIN_ROWS, 16), dummy(like, 16, 16 + 1)[:, 1:].contiguous(), dummy(like, 16)
        return [(onednn_linear(x, weight, bias, 'none', [], ''), x.double() @ weight.double().T + bias)]

    verify("oneDNN's linear", test)


def _suits_onednn(x: Tensor, rows: int, entries: int, least: int) -> bool:
    large = rows >= _MIN_ROWS and rows * entries >= least
    usable = large and x.is_cpu and x.dtype is torch.float32
    return usable and _AVAILABLE and bool(torch.backends.mkldnn.enabled) and not missing()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``F.linear``."""
    large = weight.dim() == 2 and input.shape[-1:] == weight.shape[1:] and weight.numel() > 0
    rows = input.numel() // weight.shape[1] if large else 0
    worthwhile = rows * weight.numel() >= (_MIN_LAYER_WORK if rows < _MIN_ROWS else _MIN_LOW_RANK_WORK)
    thin = worthwhile and _is_thin(weight, rows, *weight.shape)
    large = thin or _suits_onednn(weight, rows, weight.numel(), _MIN_LAYER_WORK)
    if large and (bias is None or bias.shape == weight.shape[:1]) and are_ordinary(input, weight, bias):
        # torch also keeps a view, which `weight.data = ...` leaves as it is
        return _Linear.apply(input, weight.view_as(weight), bias)
    return F.linear(input, weight, bias)


def addmm(*args: Any, **kwargs: Any) -> Tensor:
    """As ``torch.addmm``. GPT-2's layers call it with a bias, and keep their weights transposed."""
    if kwargs or not all(isinstance(x, Tensor) for x in args) or [x.dim() for x in args] != [1, 2, 2]:
        return torch.addmm(*args, **kwargs)
    return linear(args[1], args[2].T, args[0])


def are_ordinary(x: Tensor, *others: Tensor | None) -> bool:
    """Whether an ``autograd.Function`` of ours may take the place of torch's operator for this input."""
    tensors = [each for each in (x, *others) if each is not None]
    dense = all(each.is_cpu and each.dtype is torch.float32 and each.layout is torch.strided for each in tensors)
    plain = type(x) is Tensor and not x.is_nested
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
        multiply: Any = torch.mm if needs_torchs_backward(grad) else matmul
        grad = grad.reshape(-1, grad.shape[-1])
        grad_x, grad_weight = multiply(grad, weight).view(x.shape) if needs[0] else None, None
        if needs[1]:  # in the weight's own layout, as torch's is
            rows = x.reshape(-1, x.shape[-1])
            grad_weight = multiply(grad.mT, rows) if weight.stride(0) > 1 else multiply(rows.mT, grad).mT
        return grad_x, grad_weight, grad.sum(0) if needs[2] else None
