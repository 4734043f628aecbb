"""Dropout's masks with the very bits of ``bernoulli_``, from torch's Mersenne Twister run a vector at a time.

torch draws two words for each entry, one call at a time, which takes longer than many a layer before it.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.tape import called_by_tapes
from fling.jit.compiler import kernel, require
from fling.jit.language import Array, Number, Variable, loop, minimum, picked, shared_loop, when, where
from fling.utils.torch_internals import in_functorch_transform

_WORDS, _TAP = 624, 397
_LEFT, _NEXT, _STATE = 1, 2, 3
"""Places in a generator's state, read as 64-bit numbers. The upper half of ``_LEFT`` is a flag."""
_MIN_ENTRIES = 2**13


def suits(entries: int, like: Tensor) -> bool:
    return entries >= _MIN_ENTRIES and jit.supports(like.dtype, like.device) and _draws_as_torch()


@functools.cache
def _draws_as_torch() -> bool:
    """Some builds hand ``bernoulli_`` to MKL, which has a generator of its own."""
    generator = torch.Generator().manual_seed(0)
    state, like = generator.get_state()[None], torch.empty(_WORDS, dtype=torch.float32, device='cpu')
    ours = bernoulli(state, like, 0.5)[0]
    return torch.equal(ours, like.bernoulli_(0.5, generator=generator)) and torch.equal(state[0], generator.get_state())


def bernoulli(states: Tensor, like: Tensor, p: float, value: float = 1.0) -> Tensor:
    """``value * empty_like(like).bernoulli_(p)`` for each of the generators' ``states``, which move on."""
    require(states.is_contiguous() and states.shape[1] >= 8 * (_STATE + _WORDS), 'bernoulli')
    masks = like.new_empty(len(states), like.numel())
    _bernoulli(None, states.view(torch.int64), masks, math.ceil(p * 2**53), float(value))
    return masks.as_strided((len(states), *like.shape), (like.numel(), *torch.empty_like(like).stride()))


def dropout(
    usual: Callable[..., Tensor], in_order: bool, input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    """As ``F.dropout``, which is the ``usual`` one. ``in_order`` draws the mask as for a contiguous input."""
    if in_order and training and not input.is_contiguous():
        mask = torch.empty_like(input).copy_(dropout(usual, False, input.new_ones(input.shape), p, True, True))
        return input.mul_(mask) if inplace else input * mask
    plain = type(input) is Tensor and input.layout is torch.strided and not input.is_nested
    plain = plain and not in_functorch_transform()
    if not (training and plain and isinstance(p, float) and 0 < p < 1 and suits(input.numel(), input)):
        return usual(input, p, training, inplace)
    return input.mul_(_scaled_mask(input, p)) if inplace else input * _scaled_mask(input, p)


@called_by_tapes
def _scaled_mask(like: Tensor, p: float) -> Tensor:
    state = torch.get_rng_state()
    mask = bernoulli(state[None], like, 1 - p, float(like.new_ones(()) / (1 - p)))[0]
    torch.set_rng_state(state)
    return mask


@kernel
def _bernoulli(_: None, states: Array, masks: Array, bound: Number, value: Number) -> None:
    """An entry is kept if the low 53 bits of its two words are below ``bound``. A pair may straddle two twists."""
    lanes, count = states.lanes, masks.shape[1]
    raw, words = states.scratch(2 * _WORDS), states.scratch(1 + _WORDS + 2 * lanes)
    words.clear()
    for row in shared_loop(states.shape[0]):
        state, left = states[row, _STATE].strided(1), states[row, _LEFT].scalar() & 0xFFFFFFFF
        place, done = Variable(_WORDS + 2 - left), Variable(0)
        for turn in loop((2 * count + _WORDS - left) // _WORDS + 1):
            with when(turn > 0):
                words[0].store(words[_WORDS].scalar())
                place.set(place - _WORDS)
                _twist(state, raw)
            for index in loop(_WORDS, step=lanes):
                words[1 + index].store(_tempered(state[index].vector()))
            first, pairs = Number(done.value), minimum((_WORDS + 1 - place) // 2, count - done)
            for pair in loop(pairs, step=lanes):
                both = [words[place + 2 * pair + half].vector() for half in (0, lanes)]
                high, low = (picked(both[0], both[1], range(side, 2 * lanes, 2)) for side in (0, 1))
                kept = ((high & 0x1FFFFF) << 32 | low) < bound
                masks[row, first + pair].store(where(kept, masks.repeat(value), 0), pairs - pair)
            place.set(place + 2 * pairs)
            done.set(done + pairs)
        states[row, _LEFT].store(states[row, _LEFT].scalar() - left + (_WORDS + 2 - place))
        states[row, _NEXT].store(place - 1)


def _twist(state: Array, raw: Array) -> None:
    for index in loop(_WORDS, step=state.lanes):
        raw[index].store(state[index].vector())
    for index in loop(_WORDS, step=state.lanes):
        mixed = raw[index].vector() & 0x80000000 | raw[index + 1].vector() & 0x7FFFFFFF
        word = raw[index + _TAP].vector() ^ mixed >> 1 ^ where((mixed & 1) > 0, state.repeat(0x9908B0DF), 0)
        raw[index + _WORDS].store(word)
        state[index].store(word)


def _tempered(word: Number) -> Number:
    word = word ^ word >> 11
    word = word ^ word << 7 & 0x9D2C5680
    word = word ^ word << 15 & 0xEFC60000
    return word ^ word >> 18
