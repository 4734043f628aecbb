"""Convolutions for the CPU. The way to compute one follows from the shapes alone."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu import depthwise
from fling.engine.backends.cpu.layouts import (
    CHANNELS_LAST,
    PIXELS_FIRST,
    Pair,
    laid_out,
    new_weight,
    pairs,
    pixels_of,
    taps_of,
)
from fling.engine.backends.cpu.products import Sums, products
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
_FEW_CHANNELS = 12
"""With no more inputs than this, a weight's gradient fills its vectors with the outputs."""
_MAX_ROW_CHANNELS = 4
_MAX_LINEAR_ROWS = 512
"""With so few, transposing the filters apart from the product would take about as long as that."""
_BLOCK_BYTES = 2**18
"""Every tap reads all pixels for its gradient, so they are taken in blocks that stay in the cache."""


class _Joins(NamedTuple):
    """The flat indices of the output pixel, the input pixel and the tap in each product. Padding takes part in none."""

    sides: Pair
    outputs: np.ndarray
    inputs: np.ndarray
    taps: np.ndarray


def _spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """From a kernel's first tap to its last."""
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]


@dataclass(frozen=True)
class Direct:
    """A convolution as sums of matrix products: one for each pair of pixels that a tap of the kernel joins.

    Its methods take and return contiguous ``[H, W, batch, C]``.
    """

    image: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)
    gap: int = 0
    """Unused pixels between the rows of the input."""

    @functools.cached_property
    def _joins(self) -> _Joins:
        axes = zip(self.image, _spans(self.kernel, self.dilation), self.stride, self.padding, strict=True)
        height, width = ((side + 2 * padding - span) // stride + 1 for side, span, stride, padding in axes)
        row, column, down, right = np.indices((height, width, *self.kernel)).reshape(4, -1)
        y = row * self.stride[0] + down * self.dilation[0] - self.padding[0]
        x = column * self.stride[1] + right * self.dilation[1] - self.padding[1]
        inside = (y >= 0) & (y < self.image[0]) & (x >= 0) & (x < self.image[1])
        flat = row * width + column, y * (self.image[1] + self.gap) + x, down * self.kernel[1] + right
        return _Joins((height, width), *(each[inside] for each in flat))

    @functools.cached_property
    def _used(self) -> slice:
        """On a tiny map, the taps outside this range meet only padding."""
        return slice(int(self._joins.taps.min()), int(self._joins.taps.max()) + 1)

    @functools.cached_property
    def _is_linear(self) -> bool:
        """Whether one tap joins each pixel to itself, as in a 1x1 convolution or on a map of one pixel."""
        return self._used.stop - self._used.start == 1 and self._joins.sides == self.image and not self.gap

    @functools.cached_property
    def _to_output(self) -> Sums:
        (height, width), outputs, inputs, taps = self._joins
        return Sums.of(height * width, outputs, inputs, taps - self._used.start)

    @functools.cached_property
    def _to_input(self) -> Sums:
        _, outputs, inputs, taps = self._joins
        return Sums.of(self.image[0] * self.image[1], inputs, outputs, taps)

    @functools.cached_property
    def _to_taps(self) -> dict[tuple[int, bool], list[Sums]]:
        """By the output pixels in a block, and by whether the input is the left side."""
        return {}

    inputs = staticmethod(pixels_of)
    filters = staticmethod(taps_of)

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        if self._is_linear and x.numel() <= _MAX_LINEAR_ROWS * x.shape[3]:
            y = products(x.flatten(0, 2)[None], filters[self._used].mT, start=bias)
        else:
            y = products(x.flatten(0, 1), filters[self._used].mT, self._to_output, start=bias)
        return y.view(*self._joins.sides, x.shape[2], -1)

    def backward(
        self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the input and of the weight, as far as they are needed."""
        grad = grad.flatten(0, 1)
        grad_x = products(grad, filters, self._to_input).view(x.shape) if needs[0] else None
        return grad_x, self._weight_gradient(grad, x.flatten(0, 1)) if needs[1] else None

    def _weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        narrow = x.shape[2] <= _FEW_CHANNELS or self.gap > 0
        pixel_bytes = max(grad.stride(0), x.stride(0)) * x.element_size()
        key = block, _ = 1 << (_BLOCK_BYTES // pixel_bytes).bit_length(), narrow
        if key not in self._to_taps:
            _, outputs, inputs, taps = self._joins
            columns = np.stack([taps, inputs, outputs] if narrow else [taps, outputs, inputs])
            blocks = np.split(columns, np.searchsorted(outputs, range(block, len(grad), block)), axis=1)
            self._to_taps[key] = [Sums.of(self.kernel[0] * self.kernel[1], *each) for each in blocks]
        weight, by_tap = new_weight(x, grad.shape[2], x.shape[2], self.kernel)
        left, right = (x.mT, grad) if narrow else (grad.mT, x)
        out = x.new_empty(by_tap.mT.shape) if narrow else by_tap
        for index, sums in enumerate(self._to_taps[key]):
            products(left, right, sums, out=out, start=out if index else None)
        if narrow:
            by_tap.copy_(out.mT)
        return weight


class Depthwise(Direct):
    """With a group for each channel."""

    @functools.cached_property
    def _by_tap(self) -> Sums:
        _, outputs, inputs, taps = self._joins
        return Sums.of(math.prod(self.kernel), taps, outputs, inputs)

    @staticmethod
    def filters(weight: Tensor) -> Tensor:
        return weight.flatten(1).T.contiguous()

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        y = depthwise.scaled_sums(x.flatten(0, 1), filters[self._used], self._to_output)
        return (y if bias is None else y.add_(bias)).view(*self._joins.sides, *y.shape[1:])

    def backward(
        self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        grad = grad.flatten(0, 1)
        grad_x = depthwise.scaled_sums(grad, filters, self._to_input).view(x.shape) if needs[0] else None
        grad_taps = depthwise.dots(grad, x.flatten(0, 1), self._by_tap) if needs[1] else None
        return grad_x, None if grad_taps is None else grad_taps.T.contiguous().view(-1, 1, *self.kernel)


class ByRows:
    """For a first layer, whose few channels make short products: each row of the kernel counts as one tap.

    The input is channels-last and padded at the sides, so the pixels under such a row are neighbours in memory. It
    takes no gradient.
    """

    dilation = 1, 1

    def __init__(self, image: Pair, kernel: Pair, stride: Pair, padding: Pair) -> None:
        self.stride, self.padding, self._width = stride, padding, kernel[1]
        starts = image[0], image[1] + 2 * padding[1] - kernel[1] + 1
        self._rows = Direct(starts, (kernel[0], 1), stride, (padding[0], 0), gap=kernel[1] - 1)

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        return self._rows.forward(x, filters, bias, weight)

    def inputs(self, images: Tensor) -> Tensor:
        """``[1, places, batch, kernel width * C]``, in which neighbouring places overlap."""
        (batch, channels, height, width), side = images.shape, self.padding[1]
        padded = images.new_zeros(batch, height, width + 2 * side, channels)
        for channel in range(channels):  # torch's copy is slow if its innermost axis is short
            padded[:, :, side : side + width, channel] = images[:, channel]
        return padded.view(batch, -1).unfold(1, self._width * channels, channels).transpose(0, 1)[None]

    def filters(self, weight: Tensor) -> Tensor:
        return weight.permute(CHANNELS_LAST).contiguous().flatten(2).transpose(0, 1)

    def backward(self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]) -> tuple[None, Any]:
        rows = self._rows.backward(grad, x, filters, needs)[1]
        return None, None if rows is None else rows[..., 0].mT.unflatten(2, (self._width, -1)).permute(0, 3, 1, 2)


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
        down, across = _spans(weight.shape[2:], sizes[2])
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
    axes = zip((height, width), _spans((rows, columns), dilation), stride, padding, dilation, strict=True)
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
