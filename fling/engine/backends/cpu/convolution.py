"""Convolutions for the CPU. The way to compute one follows from the shapes alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.direct import ByRows, Depthwise, Direct, spans
from fling.engine.backends.cpu.layouts import (
    PIXELS_FIRST,
    Pair,
    laid_out,
    pairs,
    pixels_of,
)
from fling.engine.backends.cpu.winograd import TILE, Winograd
from fling.utils.torch_internals import in_functorch_transform, needs_torchs_backward

_MIN_BATCH = 2
_MIN_CHANNELS = 32
_MAX_PIXELS = 256 * 256
"""Beyond these, torch's channels-last convolution is as fast."""
_MIN_BESIDE = 16
"""Depthwise and 1x1 layers need fewer channels, since leaving them to torch would change the layout twice."""
_MAX_JOINS = 2**21
"""The tables of ``Direct`` take about 80 bytes for each tap at each pixel of the result."""
_MIN_WINOGRAD_TILES = 16
_MAX_WINOGRAD_FILTERS = 256 * 256
"""With fewer tiles in a batch, or more filters, the transforms cost more than they save."""
_MAX_ROW_CHANNELS = 4


Method = Direct | ByRows | Winograd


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
    options = stride, padding, dilation, groups
    if method := method_for(input, weight, bias, *options):
        return _Convolution.apply(_with_contiguous_gradient(input), weight, bias, method)
    return _channels_last(F.conv2d, torch.channels_last, input, weight, bias, *options)


def conv3d(input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
    """As ``F.conv3d``, with a result that is channels-last."""
    return _channels_last(F.conv3d, torch.channels_last_3d, input, weight, bias, *args, **kwargs)


def method_for(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Method | None:
    """For the arguments of ``F.conv2d``. With ``None``, torch is to compute it, or to refuse it."""
    usual = _ordinary(x, weight, bias, 4) and jit.supports(x.dtype, x.device) and type(groups) is int
    sizes = pairs(stride, 0 if padding in ('same', 'valid') else padding, dilation)
    if not (usual and sizes) or torch.is_autocast_enabled('cpu'):
        return None
    if padding == 'same':
        down, across = spans(weight.shape[2:], sizes[2])
        if sizes[0] != (1, 1) or not down * across % 2:
            return None
        sizes[1] = down // 2, across // 2
    return _choose(x.shape, weight.shape, *sizes, groups, x.requires_grad)


def _channels_last(
    convolve: Callable[..., Tensor],
    layout: torch.memory_format,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if not _ordinary(x, weight, bias, 4 if layout == torch.channels_last else 5):
        return convolve(x, weight, bias, *args, **kwargs)
    x = _with_contiguous_gradient(x.to(torch.get_autocast_dtype('cpu')) if torch.is_autocast_enabled('cpu') else x)
    y = convolve(x.to(memory_format=layout), weight, bias, *args, **kwargs)
    if y.grad_fn and weight.requires_grad and weight.is_contiguous():
        y.grad_fn.register_hook(_with_contiguous_weight)
    return y


def _with_contiguous_gradient(x: Tensor) -> Tensor:
    """If it is contiguous itself, its owner may ``view`` its gradient. The same goes for a weight."""
    return x.view(-1).view(x.shape) if x.requires_grad and x.is_contiguous() else x


def _with_contiguous_weight(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    grad_x, grad_weight, *others = gradients
    return grad_x, None if grad_weight is None else grad_weight.contiguous(), *others


def _ordinary(x: Tensor, weight: Tensor, bias: Tensor | None, axes: int) -> bool:
    """Whether this is a batch of images and float32 weights in memory, outside ``vmap`` and its kin."""
    if type(x) is not Tensor or not x.is_cpu or not x.dim() == weight.dim() == axes or weight.dtype != torch.float32:
        return False
    fitting = bias is None or (bias.is_cpu and bias.dtype == weight.dtype and bias.shape == weight.shape[:1])
    typed = x.dtype == torch.float32 or (torch.is_autocast_enabled('cpu') and x.dtype == torch.bfloat16)
    return weight.is_cpu and fitting and typed and not in_functorch_transform()


@functools.lru_cache(maxsize=1024)
def _choose(
    images: torch.Size,
    filters: torch.Size,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    takes_gradient: bool,
) -> Method | None:
    """``None`` leaves it to torch, and that includes shapes that do not fit."""
    (batch, channels, height, width), (outputs, inputs, rows, columns) = images, filters
    axes = zip((height, width), spans((rows, columns), dilation), stride, padding, dilation, strict=True)
    if channels != inputs * groups or not all(s > 0 < d <= n and 0 <= p < k <= n + 2 * p for n, k, s, p, d in axes):
        return None
    if batch < _MIN_BATCH or not 0 < height * width <= _MAX_PIXELS:
        return None
    small = height * width * rows * columns <= _MAX_JOINS * math.prod(stride)
    geometry = (height, width), (rows, columns), stride, padding
    if groups != 1:
        return (
            _method(Depthwise, *geometry, dilation) if small and groups == channels == outputs >= _MIN_BESIDE else None
        )
    if not inputs or outputs < (_MIN_BESIDE if rows == columns == 1 else _MIN_CHANNELS):
        return None
    tiled = (
        suits_winograd(filters, stride)
        and padding == dilation == (1, 1)
        and (min(height, width) > 2 or height == width == 2)
    )
    tiles = batch * math.ceil(height / TILE) * math.ceil(width / TILE)
    if tiled and tiles >= _MIN_WINOGRAD_TILES and inputs * outputs <= _MAX_WINOGRAD_FILTERS:
        return _method(Winograd, (height, width))
    if small and inputs <= _MAX_ROW_CHANNELS and columns > 1 and dilation == (1, 1) and not takes_gradient:
        return _method(ByRows, *geometry)
    return _method(Direct, *geometry, dilation) if small else None


def suits_winograd(filters: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether such a layer takes fewer multiplications in tiles, given images enough."""
    return tuple(filters[2:]) == (3, 3) and set(stride) == {1} and min(filters[:2]) >= _MIN_CHANNELS


@functools.lru_cache(maxsize=128)
def _method(kind: type[Method], *geometry: Any) -> Method:
    """Batches of all sizes share a method's tables."""
    return kind(*geometry)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, method: Method) -> Tensor:
        ctx.method, pixels, taps = method, method.inputs(x), laid_out(torch.channels_last, weight)
        ctx.save_for_backward(x, weight)
        y = method.forward(pixels, method.filters(taps), bias, taps)
        return y.permute(PIXELS_FIRST).detach()  # A view could not be written to.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), method = ctx.saved_tensors, ctx.method
        needs = ctx.needs_input_grad[:2]
        grad_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        if needs_torchs_backward(grad):
            groups = x.shape[1] // weight.shape[1]
            options = method.stride, method.padding, method.dilation, False, (0, 0), groups, (*needs, False)
            return *torch.ops.aten.convolution_backward.default(grad, x, weight, None, *options)[:2], grad_bias, None
        pixels, filters = method.inputs(x), method.filters(weight)  # anew, as torch would see a write to ``.data``
        grad_x, grad_weight = method.backward(pixels_of(grad), pixels, filters, needs)
        if grad_weight is not None and weight.is_contiguous():
            grad_weight = laid_out(torch.contiguous_format, grad_weight)
        if grad_x is not None:
            grad_x = grad_x.permute(PIXELS_FIRST)
            if x.is_contiguous(memory_format=torch.channels_last):  # The layer before is slow on any other layout.
                grad_x = grad_x.contiguous(memory_format=torch.channels_last)
        return grad_x, grad_weight, grad_bias, None
