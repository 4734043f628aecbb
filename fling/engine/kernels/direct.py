"""Pixels-first convolution as sums of matrix products: one for each pair of pixels that a tap of the kernel joins."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fling.engine.kernels.products import Sums, products, with_contiguous_rows

Pair = tuple[int, int]
_FEW_CHANNELS = 12
"""With no more inputs than this, a weight's gradient fills its vectors with the outputs."""
_BLOCK_BYTES = 2**18
"""Every tap reads all pixels for its gradient, so they are taken in blocks that stay in the cache."""


class _Joins(NamedTuple):
    """The flat indices of the output pixel, the input pixel and the tap in each product. Padding takes part in none."""

    sides: Pair
    outputs: np.ndarray
    inputs: np.ndarray
    taps: np.ndarray


@dataclass(frozen=True)
class Direct:
    """Its methods take and return contiguous ``[H, W, batch, C]``."""

    image: Pair
    kernel: Pair
    stride: Pair
    padding: Pair

    @functools.cached_property
    def _joins(self) -> _Joins:
        axes = zip(self.image, self.kernel, self.stride, self.padding, strict=True)
        height, width = ((side + 2 * padding - size) // stride + 1 for side, size, stride, padding in axes)
        row, column, down, right = np.indices((height, width, *self.kernel)).reshape(4, -1)
        y, x = row * self.stride[0] + down - self.padding[0], column * self.stride[1] + right - self.padding[1]
        inside = (y >= 0) & (y < self.image[0]) & (x >= 0) & (x < self.image[1])
        flat = row * width + column, y * self.image[1] + x, down * self.kernel[1] + right
        return _Joins((height, width), *(each[inside] for each in flat))

    @functools.cached_property
    def _used(self) -> slice:
        """On a tiny map, the taps outside this range meet only padding."""
        return slice(int(self._joins.taps.min()), int(self._joins.taps.max()) + 1)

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

    def filters(self, weight: Tensor) -> Tensor:
        return taps_of(weight)

    def packed(self, weight: Tensor, x: Tensor) -> Tensor:
        """The filters as ``forward`` reads them, which spares it a copy."""
        return with_contiguous_rows(self.filters(weight).mT).mT

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        y = products(x.flatten(0, 1), filters[self._used].mT, self._to_output, start=bias)
        return y.view(*self._joins.sides, *y.shape[1:])

    def backward(
        self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the input and of the weight, as far as they are needed."""
        grad = grad.flatten(0, 1)
        to_x = products(grad, filters, self._to_input).view(x.shape) if needs[0] else None
        return to_x, self._weight_gradient(grad, x.flatten(0, 1)) if needs[1] else None

    def _weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        narrow, pixel_bytes = x.shape[2] <= _FEW_CHANNELS, max(grad.stride(0), x.stride(0)) * x.element_size()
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


def pairs(*values: Any) -> list[Pair] | None:
    """Sizes as a layer takes them, for both axes. With ``None``, torch is to convert or refuse one of them."""
    sizes = [value if isinstance(value, tuple | list) else (value,) for value in values]
    usual = all(len(each) in (1, 2) and type(each[0]) is type(each[-1]) is int for each in sizes)
    return [(each[0], each[-1]) for each in sizes] if usual else None


def taps_of(weight: Tensor) -> Tensor:
    """``[O, I, H, W]`` as ``[H * W, O, I]`` with contiguous rows, which is a view if it is channels-last."""
    return weight.permute(0, 2, 3, 1).contiguous().flatten(1, 2).transpose(0, 1)


def new_weight(like: Tensor, outputs: int, inputs: int, kernel: Pair) -> tuple[Tensor, Tensor]:
    """An empty channels-last weight, and its taps."""
    weight = like.new_empty(outputs, *kernel, inputs).permute(0, 3, 1, 2)
    return weight, taps_of(weight)
