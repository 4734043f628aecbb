"""A narrow layer's sizes, and the way of its images between a stack and a kernel's scratch memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling import jit
from fling.jit.compiler import lanes_of, require
from fling.jit.language import Array, Number, loop, transposed, where


class Limits(NamedTuple):
    """The most entries of a layer's filters, and of one image before or after it, at which a kernel beats oneDNN."""

    weights: int
    image: int


DENSE = Limits(2**16, 2**16)
"""Both are to stay in the second-level cache."""
THROUGH_POOL = Limits(2**18, 2**16)
"""For a backward pass that visits only the max-pool's winners."""
_MAX_CHANNELS = 512
_MAX_STRIP_BYTES = 2**19
"""The strips of an image are to stay in the second-level cache."""
_MIN_ROW_VECTORS = 5
_MIN_PIXELS = 16
"""A smaller result does not pay for arranging the filters."""
_MAX_KERNEL, _MAX_KERNEL_OF_ROW = 7, 16
_MAX_STRIDE = 4
MAX_WIDTH = 256
"""Of an image. The code for a row is unrolled."""
_MAX_FOLD = 4
_MAX_TRANSPOSED = 32
"""Channels or columns. The code for transposing a row of pixels is unrolled."""


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


class Layer(NamedTuple):
    """A convolution. Its channels are those of one group."""

    inputs: int
    outputs: int
    image: tuple[int, ...]
    kernel: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    groups: int = 1

    @classmethod
    def of(cls, x: Any, weight: Any, options: Sequence[Any], limits: Limits = DENSE) -> 'Layer | None':
        """From a recorded convolution's arguments; ``None`` unless the kernels can take it, and it is small enough."""
        stride, padding, dilation, transposed, _, groups = options
        ordinary = len(x.shape) == 4 and not transposed and {*dilation} == {1} and max(stride) <= _MAX_STRIDE
        if not (ordinary and jit.supports(x.dtype, x.device)):
            return None
        sizes = x.shape[2:], weight.shape[2:], (*padding, *padding)[:2], (*stride, *stride)[:2]
        layer = cls(weight.shape[1], weight.shape[0] // groups, *sizes, groups)
        longest = _MAX_KERNEL_OF_ROW if layer.padded[0] == 1 else _MAX_KERNEL
        usual = all(0 <= pad < size <= longest for pad, size in zip(layer.padding, layer.kernel, strict=True))
        channels = max(layer.inputs, layer.outputs)
        small = channels <= _MAX_CHANNELS and channels * math.prod(layer.padded) <= limits.image
        small = small and 0 < math.prod(weight.shape) <= limits.weights and layer.image[1] <= MAX_WIDTH
        return layer if usual and small and math.prod(layer.result) >= _MIN_PIXELS else None

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(side + 2 * padding for side, padding in zip(self.image, self.padding, strict=True))

    @property
    def result(self) -> tuple[int, ...]:
        axes = zip(self.padded, self.kernel, self.stride, strict=True)
        return tuple((side - size) // step + 1 for side, size, step in axes)

    @property
    def is_ordinary(self) -> bool:
        """Only a layer without strides and groups is fused with a pool."""
        return {*self.stride, self.groups} == {1}

    @property
    def pooled(self) -> tuple[int, ...]:
        """The whole 2x2 cells in the result."""
        return tuple(side // 2 for side in self.result)

    def needs_strips(self, lanes: int) -> bool:
        """Not if each row of a patch is several whole vectors of the image itself."""
        return self.inputs % lanes > 0 or self.kernel[1] * self.inputs < _MIN_ROW_VECTORS * lanes

    def fits_in_strips(self, dtype: torch.dtype) -> bool:
        """Whether ``unpool_and_convolve`` has room for its copies of an image."""
        lanes = lanes_of(dtype)
        pitch = round_up(self.kernel[1] * self.inputs, lanes)
        return not self.needs_strips(lanes) or math.prod(self.padded) * pitch * dtype.itemsize <= _MAX_STRIP_BYTES

    def require_operands(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        """The kernels take their sizes from the layer, so the tensors must have them."""
        require(
            x.shape[2:] == (self.groups * self.inputs, *self.image)
            and (weight is None or weight.shape[1:] == (self.groups * self.outputs, self.inputs, *self.kernel))
            and (bias is None or bias.shape[1:] == (self.groups * self.outputs,)),
            'narrow convolution',
        )

    def require_gradient(self, x: Tensor, sides: Sequence[int], g: Tensor, winners: Tensor | None = None) -> None:
        """That of a result with these sides, and its winners."""
        shape = x.shape[1], self.groups * self.outputs, *sides
        require(g.shape[1:] == shape and (winners is None or winners.shape[1:] == shape), 'narrow convolution')

    def folding(self, lanes: int) -> tuple[int, int]:
        """How many neighbouring pixels of the result share a vector, and the lanes that each one has."""
        fold = min(_MAX_FOLD, 1 << max(1, lanes // self.outputs).bit_length() - 1)
        return fold, round_up(self.outputs, lanes // fold)


def rectified(best: Number, winner: Number) -> tuple[Number, Number]:
    """A pool's result after a ReLU. Where that lets no gradient through, the winner becomes -1."""
    alive = (best > 0) | best.differs(best)
    return where(alive, best, 0), where(alive, winner, -1)


def new_images(like: Tensor, clients: int, channels: int, sides: Sequence[int], joined: bool) -> Tensor:
    """``[clients, batch, C, H, W]``, channels-last. Norms and grouped convolutions want the clients ``joined`` to C."""
    if joined:
        return like.new_empty(like.shape[1], *sides, clients, channels).permute(3, 0, 4, 1, 2)
    return like.new_empty(clients, like.shape[1], *sides, channels).permute(0, 1, 4, 2, 3)


def in_planes(images: Tensor) -> Tensor:
    """The same images, copied unless each channel of each is contiguous."""
    (height, width), (down, across) = images.shape[3:], images.stride()[3:]
    return images if (across == 1 or width == 1) and (down == width or height == 1) else images.contiguous()


def order_of(images: Tensor) -> str:
    """What can be copied as vectors between such images and a channels-last one."""
    if images.shape[2] == 1 and images.stride(4) == 1:
        return 'rows'
    if images.stride(2) == 1:
        return 'pixels'
    return 'planes' if images.stride(4) == 1 and max(images.shape[2], images.shape[4]) <= _MAX_TRANSPOSED else 'numbers'


def copy_image(order: str, shape: Sequence[int], planes: Array, pixels: Array, outwards: bool = False) -> None:
    """From ``planes``, which is ``[C, H, W]`` in a stack, to the scratch ``pixels``, ``[H, W, C]``; or ``outwards``."""
    (channels, height, width), lanes = shape, planes.lanes

    def copy(far: Array, near: Array, count: int | None) -> None:
        source, target = (near, far) if outwards else (far, near)
        target.store(source.vector(count) if count else source.scalar(), count)

    for row in loop(height):
        if order == 'rows' and pixels.strides[1] == 1:
            for left in range(0, width, lanes):
                copy(planes[0, row, left], pixels[row, left], width - left)
            continue
        if order == 'planes':
            for first, left in itertools.product(range(0, channels, lanes), range(0, width, lanes)):
                far = [planes[channel, row, left] for channel in range(first, min(first + lanes, channels))]
                near = [pixels[row, column, first] for column in range(left, min(left + lanes, width))]
                _transpose(*((near, far) if outwards else (far, near)))
            continue
        for column in loop(width):
            for channel in range(0, channels, lanes if order == 'pixels' else 1):
                count = channels - channel if order == 'pixels' else None
                copy(planes[channel, row, column], pixels[row, column, channel], count)


def _transpose(sources: list[Array], targets: list[Array]) -> None:
    rows = [source.vector(len(targets)) for source in sources]
    for target, column in zip(targets, transposed((rows * targets[0].lanes)[: targets[0].lanes]), strict=False):
        target.store(column, len(sources))


def inside(layer: Layer, padded: Array) -> Array:
    """The part of a padded ``[H, W, C]`` that is the image."""
    return padded[layer.padding].strided(*padded.strides)
