"""``F.conv2d`` for the CPU. The way to compute it follows from the shapes alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fling import jit
from fling.engine.kernels.direct import Direct, Pair, pairs
from fling.engine.kernels.layouts import PIXELS_FIRST, pixels_of
from fling.engine.kernels.onednn import OneDNN, native_backward, tested_onednn, uses_onednn
from fling.engine.kernels.winograd import TILE, Winograd
from fling.utils.torch_internals import in_functorch_transform, onednn_has_bfloat16, version_of

Method = Direct | Winograd | OneDNN

_MIN_BATCH = 2
_MIN_CHANNELS = 32
_MIN_INPUTS = 3
_MAX_PIXELS = 256 * 256
"""Beyond these, torch's channels-last convolution is as fast."""
_MAX_JOINS = 2**21
"""The tables of ``Direct`` take about 80 bytes for each tap at each pixel of the result."""
_MIN_WINOGRAD_TILES = 16
_MAX_WINOGRAD_FILTERS = 256 * 256
"""With fewer tiles in a batch, or more filters, the transforms cost more than they save."""
_MIN_BFLOAT16_BATCH = 8
_MAX_BFLOAT16_WIDTH = 16
_COPIES = 'packed_copies'


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """As ``F.conv2d``, with a result that is pixels-first or channels-last."""
    autocast = torch.is_autocast_enabled('cpu')
    if not _ordinary(input, weight, bias, autocast):
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    x, method = input.to(torch.get_autocast_dtype('cpu')) if autocast else input, None
    constant = hasattr(weight, _COPIES) and not torch.is_grad_enabled()
    available = jit.supports(x.dtype, x.device) if x.dtype is torch.float32 else uses_onednn()
    if available and groups == 1 and (sizes := pairs(stride, padding, dilation)) and sizes[2] == (1, 1):
        method = _choose(x.shape, weight.shape, sizes[0], sizes[1], x.dtype)
    if method and constant:
        return _constant(x, weight, bias, method)
    if torch.is_grad_enabled():  # Whichever came contiguous gets a contiguous gradient, which its owner may ``view``.
        x, weight = (t.view(-1).view(t.shape) if t.requires_grad and t.is_contiguous() else t for t in (x, weight))
    if method is None:
        return F.conv2d(x.to(memory_format=torch.channels_last), weight, bias, stride, padding, dilation, groups)
    return _Convolution.apply(x, _as(weight, x), _as(bias, x), method)


def hold_constant(model: nn.Module) -> nn.Module:
    """Let ``conv2d`` keep prepared copies of the model's weights. It is for a private model that is not trained."""
    for module in model.modules():
        if type(module) is nn.Conv2d:
            vars(module.weight)[_COPIES] = {}
    return model


def _ordinary(x: Tensor, weight: Tensor, bias: Tensor | None, autocast: bool) -> bool:
    """Whether this is a batch of images and float32 weights in memory, outside ``vmap`` and its kin."""
    if type(x) is not Tensor or not x.is_cpu or x.dim() != 4 or weight.dim() != 4 or weight.dtype != torch.float32:
        return False
    if not weight.is_cpu or not (bias is None or _is_bias_of(weight, bias)):
        return False
    typed = x.dtype == torch.float32 or (autocast and x.dtype == torch.bfloat16)
    return typed and not in_functorch_transform()


def _is_bias_of(weight: Tensor, bias: Tensor) -> bool:
    return bias.is_cpu and bias.dtype == weight.dtype and bias.shape == weight.shape[:1]


@functools.lru_cache(maxsize=1024)
def _choose(images: torch.Size, filters: torch.Size, stride: Pair, padding: Pair, dtype: torch.dtype) -> Method | None:
    """``None`` leaves it to torch, and that includes shapes that do not fit."""
    (batch, channels, height, width), (outputs, inputs, rows, columns) = images, filters
    axes = zip((height, width), (rows, columns), stride, padding, strict=True)
    if channels != inputs or not all(s > 0 and 0 <= p < k <= n + 2 * p for n, k, s, p in axes):
        return None
    if dtype == torch.bfloat16:
        short = (width + 2 * padding[1] - columns) // stride[1] < _MAX_BFLOAT16_WIDTH
        supported = onednn_has_bfloat16()
        return tested_onednn(stride, padding) if short and batch >= _MIN_BFLOAT16_BATCH and supported else None
    if dtype != torch.float32:  # such as float16 under autocast
        return None
    if batch < _MIN_BATCH or inputs < _MIN_INPUTS or outputs < _MIN_CHANNELS or not 0 < height * width <= _MAX_PIXELS:
        return None
    tiled = suits_winograd(filters, stride) and padding == (1, 1) and (min(height, width) > 2 or height == width == 2)
    tiles = batch * math.ceil(height / TILE) * math.ceil(width / TILE)
    if tiled and tiles >= _MIN_WINOGRAD_TILES and inputs * outputs <= _MAX_WINOGRAD_FILTERS:
        return _method(Winograd, (height, width))
    small = height * width * rows * columns <= _MAX_JOINS * math.prod(stride)
    return _method(Direct, (height, width), (rows, columns), stride, padding) if small else None


def suits_winograd(filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether such a layer takes fewer multiplications in tiles, given images enough."""
    return tuple(filters[2:]) == (3, 3) and set(stride) == {1} and min(filters[:2]) >= _MIN_CHANNELS


@functools.lru_cache(maxsize=128)
def _method(kind: type[Method], *geometry: Any) -> Method:
    """Batches of all sizes share a method's tables."""
    return kind(*geometry)


def _as(tensor: Tensor | None, x: Tensor) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype == x.dtype else tensor.to(x.dtype)


def _constant(x: Tensor, weight: Tensor, bias: Tensor | None, method: Method) -> Tensor:
    pixels, copies = pixels_of(x), vars(weight)[_COPIES]
    shape = x.shape if isinstance(method, OneDNN) else None  # Only its layout depends on the batch.
    key = (method, shape, x.dtype, version_of(weight), weight.data_ptr())
    if key not in copies:
        if len(copies) == 2:  # Full batches and the last one; inputs of ever new sizes must not fill the memory.
            copies.popitem()
        taps = _taps(method, weight.detach())
        copies[key] = method.packed((taps[0] if taps else weight).to(x.dtype), pixels), *taps
    filters, *taps = copies[key]
    return method.forward(pixels, filters, _as(bias, x), *taps).permute(PIXELS_FIRST)


def _taps(method: Method, weight: Tensor) -> list[Any]:
    """``Winograd`` also reads the weight itself, channels-last."""
    return [weight.contiguous(memory_format=torch.channels_last)] if isinstance(method, Winograd) else []


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, method: Method) -> Tensor:
        ctx.method, pixels, taps = method, pixels_of(x), _taps(method, weight)
        filters = method.filters(taps[0] if taps else weight)
        ctx.save_for_backward(x, weight, pixels, filters)
        y = method.forward(pixels, filters, bias, *taps)
        return y.permute(PIXELS_FIRST).detach()  # A view could not be written to.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, pixels, filters), method = ctx.saved_tensors, ctx.method
        needs = ctx.needs_input_grad[:2]
        to_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled():  # A second derivative will be taken.
            return *native_backward(grad, x, weight, method.stride, method.padding, needs), to_bias, None
        to_x, to_weight = method.backward(pixels_of(grad), pixels, filters, needs)
        if to_x is not None:
            to_x = to_x.permute(PIXELS_FIRST)
            if x.is_contiguous(memory_format=torch.channels_last):  # The layer before is slow on any other layout.
                to_x = to_x.contiguous(memory_format=torch.channels_last)
        return to_x, to_weight, to_bias, None
