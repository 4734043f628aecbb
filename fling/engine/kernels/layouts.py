"""Orders in which the axes of a batch of images can lie in memory.

The kernels keep images *pixels-first*: ``[batch, C, H, W]`` lies in memory as ``[H, W, batch, C]``. Each pixel is then
one matrix for the whole batch, so a small map makes products as large as a big one does, and padding costs nothing.
"""

from typing import Any

import torch
from torch import Tensor

from fling.utils.torch_internals import in_functorch_transform

PIXELS_FIRST = (2, 3, 0, 1)
"""A permutation that is its own inverse."""
CHANNELS_LAST = (0, 2, 3, 1)


def pixels_of(images: Tensor) -> Tensor:
    """``[batch, C, H, W]`` to contiguous ``[H, W, batch, C]``; a copy only if need be."""
    if images.is_contiguous():  # A matrix is transposed several times faster than the same numbers on four axes.
        batch, channels, height, width = images.shape
        return images.view(-1, height * width).T.contiguous().view(height, width, batch, channels)
    return images.permute(PIXELS_FIRST).contiguous()


def is_pixels_first(x: Any) -> bool:
    if type(x) is not Tensor or x.dim() != 4 or x.layout != torch.strided or in_functorch_transform():
        return False
    batch, channels, _, width = x.shape
    return x.stride() == (channels, 1, width * batch * channels, batch * channels)
