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
from fling.jit.language import Array, Number, Variable, gathered, loop, minimum, shared_loop, when, where
from fling.utils.torch_internals import in_functorch_transform

_WORDS, _TAP = 624, 397
_LEFT, _NEXT, _STATE = 2, 4, 6
"""Places in a generator's state, read as 32-bit numbers. Each word of the twister is followed by a zero there."""
_SIGN = 0x80000000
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
    require(states.is_contiguous() and states.shape[1] >= 4 * (_STATE + 2 * _WORDS), 'bernoulli')
    masks = like.new_empty(len(states), like.numel())
    _bernoulli(None, states.view(torch.int32), masks, math.ceil(p * 2**53), float(value))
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
    return input.mul_(scaled_mask(input, p)) if inplace else input * scaled_mask(input, p)


@called_by_tapes
def scaled_mask(like: Tensor, p: float) -> Tensor:
    """What dropout multiplies such a tensor by, from the global generator."""
    state = torch.get_rng_state()
    mask = bernoulli(state[None], like, 1 - p, float(like.new_ones(()) / (1 - p)))[0]
    torch.set_rng_state(state)
    return mask


@kernel
def _bernoulli(_: None, states: Array, masks: Array, bound: Number, value: Number) -> None:
    """An entry is kept if the low 53 bits of its two words are below ``bound``. A pair may straddle two twists."""
    lanes, count = states.lanes, masks.shape[1]
    block = states.scratch(2 * (_WORDS + lanes))
    block.clear()
    words = block[lanes].strided(1)
    for row in shared_loop(states.shape[0]):
        state, left = states[row, _STATE].strided(1), states[row, _LEFT].scalar()
        for index in loop(_WORDS, step=lanes):
            words[index].store(_every_other(state[2 * index], 0))
        place, done = Variable(_WORDS + 1 - left), Variable(0)
        for turn in loop((2 * count + _WORDS - left) // _WORDS + 1):
            with when(turn > 0):
                words[-1].store(words[_WORDS - 1].scalar())
                place.set(place - _WORDS)
                _twist(words)
            first, pairs = Number(done.value), minimum((_WORDS - place) // 2, count - done)
            for pair in loop(pairs, step=lanes):
                kept = _are_below(words[place + 2 * pair], bound)
                masks[row, first + pair].store(where(kept, masks.repeat(value), 0), pairs - pair)
            place.set(place + 2 * pairs)
            done.set(done + pairs)
        for index in loop(_WORDS, step=lanes // 2):
            places = [None if lane % 2 else lane // 2 for lane in range(lanes)]
            state[2 * index].store(gathered([words[index].vector()], places))
        states[row, _LEFT].store(_WORDS + 1 - place)
        states[row, _NEXT].store(place)


def _every_other(words: Array, first: int) -> Number:
    return gathered(words.vectors(2 * words.lanes), range(first, 2 * words.lanes, 2))


def _are_below(pairs: Array, bound: Number) -> Number:
    """The second word of a pair counts only if the first ties with the bound's, about once in two million."""
    high = _tempered(_every_other(pairs, 0)) & 0x1FFFFF
    below = Variable(high < bound >> 32)
    with when((tied := ~high.differs(bound >> 32)).any()):
        below.set(below | tied & (_tempered(_every_other(pairs, 1)) ^ _SIGN < bound ^ _SIGN))
    return below


def _twist(words: Array) -> None:
    """The next words are made behind the present ones, and then take their place."""
    for index in loop(_WORDS, step=words.lanes):
        mixed = words[index].vector() & _SIGN | words[index + 1].vector() & _SIGN - 1
        word = words[index + _TAP].vector() ^ mixed >> 1 ^ where((mixed & 1) > 0, words.repeat(0x9908B0DF), 0)
        words[index + _WORDS].store(word)
        words[index].store(word)


def _tempered(word: Number) -> Number:
    word = word ^ word >> 11
    word = word ^ word << 7 & 0x9D2C5680
    word = word ^ word << 15 & 0xEFC60000
    return word ^ word >> 18
