"""Convolutions and pools along one axis, computed as those of images with a single row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.convolution import conv2d, method_for
from fling.engine.backends.cpu.image_layers import LAYERS, viewed
from fling.engine.backends.cpu.layouts import is_pixels_first
from fling.utils.recipes import is_dense

Size = int | Sequence[int]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """As ``F.conv1d``, with a result that may be pixels-first."""
    if type(input) is Tensor and input.dim() == weight.dim() == 3:
        args = input.unsqueeze(2), weight.unsqueeze(2), bias, _pair(1, stride), _pair(0, padding), _pair(1, dilation)
        if method_for(*args, groups):
            return _as_sequences(conv2d(*args, groups))
    return F.conv1d(input, weight, bias, stride, padding, dilation, groups)


def max_pool1d(
    input: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0, dilation: Size = 1, **options: Any
) -> Tensor:
    sizes = _pair(1, kernel_size), _pair(1, stride or kernel_size), _pair(0, padding), _pair(1, dilation)
    return _as_image(F.max_pool2d, input, *sizes, **options)


def avg_pool1d(
    input: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0, *args: Any, **options: Any
) -> Tensor:
    sizes = _pair(1, kernel_size), _pair(1, stride or kernel_size), _pair(0, padding)
    return _as_image(F.avg_pool2d, input, *sizes, *args, **options)


POOLS: dict[Any, Callable[..., Tensor]] = {F.max_pool1d: max_pool1d, F.avg_pool1d: avg_pool1d}
"""Each takes the place of torch's for sequences that ``are_pixels_first``."""


def are_pixels_first(x: Any) -> bool:
    return type(x) is Tensor and is_dense(x) and x.dim() == 3 and is_pixels_first(x.unsqueeze(2))


def _pair(down: int, along: Any) -> Any:
    return along if isinstance(along, str) else (down, *(along if isinstance(along, tuple | list) else [along]))


def _as_image(layer: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _as_sequences(LAYERS[layer](layer, x.unsqueeze(2), *args, **kwargs))


def _as_sequences(images: Tensor) -> Tensor:
    return viewed(images, lambda y: y.squeeze(2), lambda grad: grad.unsqueeze(2))
