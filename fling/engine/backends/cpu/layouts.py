"""Orders in which the axes of a batch of images can lie in memory.

The kernels keep images *pixels-first*: ``[batch, C, H, W]`` lies in memory as ``[H, W, batch, C]``. Each pixel is then
one matrix for the whole batch, so a small map makes products as large as a big one does, and padding costs nothing.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling import jit
from fling.jit.compiler import Pairs, Run, dummy, kernel, lanes_of, self_test
from fling.jit.language import Array, loop, picked, shared_loop
from fling.utils.torch_internals import in_functorch_transform

Pair = tuple[int, int]
PIXELS_FIRST = (2, 3, 0, 1)
"""A permutation that is its own inverse."""
CHANNELS_LAST = (0, 2, 3, 1)
_MIN_SHUFFLED, _MAX_TAPS = 2**15, 25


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


def new_weight(like: Tensor, outputs: int, inputs: int, sides: Pair) -> tuple[Tensor, Tensor]:
    """An empty channels-last weight, and its taps."""
    weight = like.new_empty(outputs, *sides, inputs).permute(0, 3, 1, 2)
    return weight, taps_of(weight)


def laid_out(layout: torch.memory_format, x: Tensor, copy: bool = False) -> Tensor:
    """A weight, without gradients; in that layout if it is a convolution's. torch is three times slower at it."""
    if x.dim() != 4 or x.is_contiguous(memory_format=layout):
        return x.clone() if copy else x
    to_last, taps = layout == torch.channels_last, x.shape[2] * x.shape[3]
    usual = jit.supports(x.dtype, x.device) and x.shape[1] % lanes_of(x.dtype) == 0 and taps <= _MAX_TAPS
    dense = x.is_contiguous(memory_format=torch.contiguous_format if to_last else torch.channels_last)
    if not (usual and dense and x.numel() >= _MIN_SHUFFLED):
        return x.contiguous(memory_format=layout)
    _shuffle((taps, to_last), x, y := torch.empty_like(x, memory_format=layout))
    return y


@kernel
def _shuffle(how: tuple[int, bool], x: Array, y: Array) -> None:
    """All taps of a vector of channels at once. Each vector of the result takes its lanes from the others in turn."""
    (taps, to_last), lanes, channels = how, x.lanes, x.shape[1]
    sources = np.arange(taps * lanes).reshape((lanes, taps) if to_last else (taps, lanes)).T.reshape(taps, lanes)
    for output in shared_loop(x.shape[0]):
        for first in loop(channels, step=lanes):
            by_channel = [first * taps + index * lanes for index in range(taps)]
            by_tap = [tap * channels + first for tap in range(taps)]
            for place in by_channel:  # The processor does not foresee the taps' many short runs.
                (y if to_last else x)[output + 1].strided(1)[place].prefetch(0)
            vectors = [x[output].strided(1)[place].vector() for place in (by_channel if to_last else by_tap)]
            for place, wanted in zip(by_tap if to_last else by_channel, sources.tolist(), strict=True):
                result = vectors[0]
                for index in {each // lanes for each in wanted}:
                    places = [
                        lanes + each % lanes if each // lanes == index else lane for lane, each in enumerate(wanted)
                    ]
                    result = picked(result, vectors[index], places)
                y[output].strided(1)[place].store(result)


@self_test(_shuffle)
def _test_shuffle(run: Run, how: tuple[int, bool], like: Tensor, _: Tensor) -> Pairs:
    x = dummy(like, 2, 2 * lanes_of(like.dtype), 1, how[0])
    last = x.contiguous(memory_format=torch.channels_last)
    run(x if how[1] else last, y := torch.zeros_like(last if how[1] else x))
    return [(y, x)]
