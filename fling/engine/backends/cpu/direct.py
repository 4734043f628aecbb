"""Pixels-first convolutions as sums of products, with as many multiplications as the textbook has."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fling.engine.backends.cpu import depthwise
from fling.engine.backends.cpu.layouts import (
    CHANNELS_LAST,
    Pair,
    new_weight,
    pixels_of,
    taps_of,
)
from fling.engine.backends.cpu.products import Sums, products

_FEW_CHANNELS = 12
"""With no more inputs than this, a weight's gradient fills its vectors with the outputs."""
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


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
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
        axes = zip(self.image, spans(self.kernel, self.dilation), self.stride, self.padding, strict=True)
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
