"""A narrow layer by torch's operators, for the kernels' tests of themselves."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.narrow.layer import Layer
from fling.jit.compiler import dummy

CLIENTS = BATCH = 2


def images(like: Tensor, channels: int, sides: tuple[int, ...], order: str = 'planes') -> Tensor:
    """``[clients, batch, C, H, W]`` in a layout that suits a kernel for that ``order_of`` its images."""
    if order == 'pixels':
        return dummy(like, CLIENTS, BATCH, *sides, channels).movedim(-1, 2)
    return dummy(like, CLIENTS, BATCH, channels, *sides)


def filters(like: Tensor, layer: Layer) -> Tensor:
    return dummy(like, CLIENTS, layer.groups * layer.outputs, layer.inputs, *layer.kernel)


def blank_gradients(like: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """Of the channels-last filters, and of the bias."""
    outputs = layer.groups * layer.outputs
    return dummy(like, CLIENTS, outputs, *layer.kernel, layer.inputs), dummy(like, CLIENTS, outputs)


def convolve(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pairs = zip(x.double(), weight.double(), strict=True)
    y = torch.stack([F.conv2d(own, taps, None, layer.stride, layer.padding, 1, layer.groups) for own, taps in pairs])
    return y if bias is None else y + bias[:, None, :, None, None]


def pool(y: Tensor, relu: bool) -> list[Tensor]:
    """The maxima of 2x2 cells and their winners; with ``relu``, as ``rectified`` gives them."""
    best, winners = (each.unflatten(0, y.shape[:2]) for each in F.max_pool2d(y.flatten(0, 1), 2, return_indices=True))
    return [best.relu(), winners.where(best > 0, -1)] if relu else [best, winners]


def unpool(layer: Layer, g: Tensor, winners: Tensor) -> Tensor:
    whole = g.new_zeros(*g.shape[:3], math.prod(layer.result))
    whole.scatter_add_(3, winners.flatten(3).clamp(min=0).long(), g.where(winners >= 0, 0).flatten(3))
    return whole.unflatten(3, layer.result)


def gradients(layer: Layer, g: Tensor, x: Tensor, weight: Tensor, of_input: bool = False) -> list[Any]:
    """Of the input, if it is wanted, of the channels-last filters, and of the bias."""
    options = None, layer.stride, layer.padding, (1, 1), False, (0, 0), layer.groups, (of_input, True, False)
    clients = zip(*(each.double().contiguous() for each in (g, x, weight)), strict=True)
    dx, dw, _ = zip(*(torch.ops.aten.convolution_backward(*own, *options) for own in clients), strict=True)
    return [torch.stack(dx) if of_input else None, torch.stack(dw).movedim(2, -1), g.sum((1, 3, 4))]
