"""Orders in which the axes of a batch of images can lie in memory.

The kernels keep images *pixels-first*: ``[batch, C, H, W]`` lies in memory as ``[H, W, batch, C]``. Each pixel is then
one matrix for the whole batch, so a small map makes products as large as a big one does, and padding costs nothing.
"""

from typing import Any

import torch
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.products import copy_transposed
from fling.utils.torch_internals import in_functorch_transform

Pair = tuple[int, int]
PIXELS_FIRST = (2, 3, 0, 1)
"""A permutation that is its own inverse."""
CHANNELS_LAST = (0, 2, 3, 1)
_MIN_TRANSPOSED = 2**15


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


def pairs(*values: Any) -> list[Pair] | None:
    """Sizes as a layer takes them, for both axes. With ``None``, torch is to convert or refuse one of them."""
    sizes = [value if isinstance(value, tuple | list) else (value,) for value in values]
    usual = all(len(each) in (1, 2) and type(each[0]) is type(each[-1]) is int for each in sizes)
    return [(each[0], each[-1]) for each in sizes] if usual else None


def taps_of(weight: Tensor) -> Tensor:
    """``[O, I, H, W]`` as ``[H * W, O, I]`` with contiguous rows, which is a view if it is channels-last."""
    return laid_out(torch.channels_last, weight).permute(CHANNELS_LAST).flatten(1, 2).transpose(0, 1)


def new_weight(like: Tensor, outputs: int, inputs: int, kernel: Pair) -> tuple[Tensor, Tensor]:
    """An empty channels-last weight, and its taps."""
    weight = like.new_empty(outputs, *kernel, inputs).permute(0, 3, 1, 2)
    return weight, taps_of(weight)


def laid_out(layout: torch.memory_format, x: Tensor, copy: bool = False) -> Tensor:
    """A weight, without gradients; in that layout if it is a convolution's. torch takes twice as long to change it."""
    if x.dim() != 4 or x.is_contiguous(memory_format=layout):
        return x.clone() if copy else x
    other = torch.channels_last if layout == torch.contiguous_format else torch.contiguous_format
    if x.numel() < _MIN_TRANSPOSED or not (jit.supports(x.dtype, x.device) and x.is_contiguous(memory_format=other)):
        return x.contiguous(memory_format=layout)
    y = torch.empty_like(x, memory_format=layout)
    copy_transposed(*(each.flatten(2).mT if layout == torch.channels_last else each.flatten(2) for each in (x, y)))
    return y
