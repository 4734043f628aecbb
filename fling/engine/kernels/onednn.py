"""Pixels-first convolution by oneDNN, for bfloat16.

oneDNN multiplies one row of an image at a time by the weights, and skips the rows of the kernel that meet only padding.
The rows of a small map are too short to pay for reading the weights. So the batch is taken as one volume
``[1, C, H, W, batch]``, under a kernel one entry deep: its rows are a batch long, and all padding is skipped.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.kernels.direct import Pair
from fling.engine.kernels.layouts import CHANNELS_LAST, PIXELS_FIRST
from fling.jit import Pairs, dummy, verify
from fling.utils.torch_internals import (
    missing,
    onednn_convolution,
    onednn_reorder_weight,
    onednn_transposed_convolution,
)

_SHORT_ROW = 2
_AVAILABLE = torch.backends.mkldnn.is_available()


def uses_onednn() -> bool:
    """Whether torch has oneDNN, and the user has not turned it off."""
    return _AVAILABLE and bool(torch.backends.mkldnn.enabled) and not missing()


@dataclass(frozen=True)
class OneDNN:
    """Its methods take and return contiguous ``[H, W, batch, C]``."""

    stride: Pair
    padding: Pair

    @property
    def _geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
        return (*self.padding, 0), (*self.stride, 1), (1, 1, 1), 1

    def filters(self, weight: Tensor) -> Tensor:
        """``[O, I, H, W]`` to channels-last ``[O, I, H, W, 1]``."""
        outputs, inputs, height, width = weight.shape
        return weight.permute(CHANNELS_LAST).contiguous().view(outputs, height, width, 1, inputs).permute(0, 4, 1, 2, 3)

    def packed(self, weight: Tensor, x: Tensor) -> Tensor:
        """The filters in oneDNN's own layout, which spares ``forward`` a copy of them."""
        return onednn_reorder_weight(self.filters(weight), *self._geometry, _volume(x).shape)

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        y = onednn_convolution(_volume(x), filters, bias, *self._geometry, 'none', [], '')
        return _pixels(y)

    def backward(
        self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the input and of the weight, as far as they are needed."""
        to_x = self._input_gradient(grad, x, filters) if needs[0] else None
        return to_x, self._weight_gradient(grad, x, filters) if needs[1] else None

    def _input_gradient(self, grad: Tensor, x: Tensor, filters: Tensor) -> Tensor:
        padding, stride, *rest = self._geometry
        unread = [x.shape[i] + 2 * padding[i] - filters.shape[2 + i] - (grad.shape[i] - 1) * stride[i] for i in (0, 1)]
        transposed = onednn_transposed_convolution
        return _pixels(transposed(_volume(grad), filters, None, padding, (*unread, 0), stride, *rest, 'none', [], ''))

    def _weight_gradient(self, grad: Tensor, x: Tensor, filters: Tensor) -> Tensor:
        """torch gives no single small volume to oneDNN for this. It is one product with all patches, or from images."""
        kernel, (top, left) = filters.shape[2:4], self.padding
        if grad.shape[1] <= _SHORT_ROW * self.stride[1] and kernel != (1, 1):
            patches = F.pad(x, (0, 0, 0, 0, left, left, top, top))
            patches = patches.unfold(0, kernel[0], self.stride[0]).unfold(1, kernel[1], self.stride[1])
            to_weight = grad.flatten(0, 2).T @ patches.movedim(3, 5).flatten(3).flatten(0, 2)
            return to_weight.view(len(filters), *kernel, -1).permute(0, 3, 1, 2)
        grad, x = (t.permute(PIXELS_FIRST).contiguous(memory_format=torch.channels_last) for t in (grad, x))
        return native_backward(grad, x, filters.squeeze(4), self.stride, self.padding, (False, True))[1]


def tested_onednn(stride: Pair, padding: Pair) -> OneDNN:
    """The method, once a small case has shown that torch's private operators still mean what it takes them to."""
    _test()
    return OneDNN(stride, padding)


@functools.cache
def _test() -> None:
    def test() -> Pairs:
        like, method = torch.empty(0, dtype=torch.float32), OneDNN((2, 1), (1, 0))
        x, weight, bias, grad = (dummy(like, *x) for x in ((4, 3, 2, 5), (6, 5, 3, 2), (6,), (2, 2, 2, 6)))
        images, slopes = (each.permute(PIXELS_FIRST).double() for each in (x, grad))
        y = F.conv2d(images, weight.double(), bias.double(), method.stride, method.padding)
        to_x = native_backward(slopes, images, weight.double(), method.stride, method.padding, (True, False))[0]
        yield method.forward(x, method.packed(weight, x), bias), y.permute(PIXELS_FIRST)
        yield method.backward(grad, x, method.filters(weight), (True, False))[0], to_x.permute(PIXELS_FIRST)

    verify("oneDNN's convolution", test)


def native_backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Pair, padding: Pair, needs: tuple[bool, bool]
) -> tuple[Tensor, Tensor]:
    """torch's own gradients of the images and of the weight, as far as they are needed."""
    geometry = (stride, padding, (1, 1), False, (0, 0), 1)
    return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *geometry, (*needs, False))[:2]


def _volume(pixels: Tensor) -> Tensor:
    height, width, batch, channels = pixels.shape
    pixel = batch * channels
    return pixels.as_strided(
        (1, channels, height, width, batch), (height * width * pixel, 1, width * pixel, pixel, channels)
    )


def _pixels(volume: Tensor) -> Tensor:
    return volume.squeeze(0).permute(1, 2, 3, 0).contiguous()
