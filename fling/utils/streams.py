"""Random streams, each derived from the run's seed and a purpose, so that none depends on what ran before it."""

import contextlib
import contextvars
import hashlib
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

_SPARE = contextvars.ContextVar('spare generators', default=False)
_MASK = 2**64 - 1
_mps_in_use = False
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_U = np.uint64
_STEP64, _FIRST64, _SECOND64, _30, _27, _31 = _U(_STEP), _U(_FIRST), _U(_SECOND), _U(30), _U(27), _U(31)


def derive(seed: int, *keys: int | str) -> int:
    """A 63-bit seed for the stream that ``keys`` name, such as ``('batches', client, round)``."""
    text = '/'.join(map(str, (seed, *keys)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), 'little') >> 1


def batch_seed(seed: int, client: int, round: int, repeat: int = 0, stream: int | str = 0) -> int:
    """The seed of a client's batches. ``repeat`` counts its trainings in the round, ``stream`` its feeds in one."""
    return derive(seed, 'batches', client, round, repeat, stream)


def numpy_stream(seed: int, *keys: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive(seed, *keys)))


def torch_stream(seed: int, *keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, *keys))


def global_generator(device: torch.device) -> torch.Generator:
    if device.type != 'cuda':
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def use_mps() -> None:
    """From now on, the generator of mps is one of the global ones. Runs on a Mac's CPU need not wake its GPU."""
    global _mps_in_use
    _mps_in_use = True


def uses_mps() -> bool:
    return _mps_in_use


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, and those of the GPUs."""
    seed_started(seed)
    torch.cuda.manual_seed_all(seed)


def seed_started(seed: int) -> None:
    """As ``seed_everything``, but the GPUs only if CUDA has started: torch is slow to queue a seed."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if _mps_in_use:
        torch.mps.manual_seed(seed)


def get_generators() -> tuple[Any, ...]:
    """The state of the global generators."""
    name, key, *rest = np.random.get_state()
    numpy = name, np.asarray(key).tolist(), *rest  # NumPy takes a list back many times faster than its own array.
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), numpy, torch.get_rng_state(), cuda, *([torch.mps.get_rng_state()] if _mps_in_use else [])


def set_generators(state: tuple[Any, ...]) -> None:
    python, numpy, cpu, cuda, *mps = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    torch.cuda.set_rng_state_all(cuda)
    if mps and _mps_in_use:
        torch.mps.set_rng_state(mps[0])


@contextlib.contextmanager
def generators_kept(spare: bool = False) -> Iterator[None]:
    """Run a block, then put the global generators back as they were.

    ``spare`` says that the block itself draws nothing, so the blocks directly inside it have nothing to put back.
    """
    state, token = None if _SPARE.get() else get_generators(), _SPARE.set(spare)
    try:
        yield
    finally:
        _SPARE.reset(token)
        if state is not None:
            set_generators(state)


@contextlib.contextmanager
def seeded(seed: int, *keys: int | str) -> Iterator[None]:
    """Run a block on freshly seeded global generators, then put the caller's back as they were."""
    with generators_kept():
        seed_started(derive(seed, *keys))
        yield


def cohort_size(population: int, rate: float) -> int:
    """floor(rate * population), unharmed by rounding (0.29 of 100 is 29), and at least one."""
    return max(1, math.floor(round(rate * population, 6)))


def client_sampling(client_ids: Iterable[int], sample_rate: float, rng: np.random.Generator | None = None) -> list[int]:
    """A uniform sample without replacement, in ascending order. Without ``rng``, NumPy's global generator decides."""
    ids = client_ids if isinstance(client_ids, Sequence) else list(client_ids)
    rng = rng or np.random.default_rng(np.random.randint(2**31))
    return sorted(ids[position] for position in rng.choice(len(ids), cohort_size(len(ids), sample_rate), replace=False))


def child(key: int, index: int) -> int:
    """The ``index``-th output of a SplitMix64 generator whose state is ``key``; itself a key.

    A draw is a hash of its key, so one client's epoch and a whole cohort's can be computed apart or together.
    """
    z = (int(key) + (int(index) + 1) * _STEP) & _MASK
    z = (z ^ z >> 30) * _FIRST & _MASK
    z = (z ^ z >> 27) * _SECOND & _MASK
    return z ^ z >> 31


def children(keys: np.ndarray | int, count: int, first: int = 0) -> np.ndarray:
    """``child(key, index)`` for every key, and ``count`` indices from ``first`` on: uint64 ``[*keys.shape, count]``."""
    z = np.asarray(keys, _U)[..., None] + np.arange(first + 1, first + count + 1, dtype=_U) * _STEP64
    z ^= z >> _30
    z *= _FIRST64
    z ^= z >> _27
    z *= _SECOND64
    z ^= z >> _31
    return z


def uniforms(keys: np.ndarray | int, count: int) -> np.ndarray:
    """``count`` float64 draws from [0, 1) for every key."""
    return (children(keys, count) >> _U(11)) * 2.0**-53


def shuffled_groups(key: int, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The samples sorted by group and shuffled within each, and each one's place in its group, in that order.

    A group's order depends on its own size alone.
    """
    order = np.argsort(groups, kind='stable')
    ranked = groups[order]
    places = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return order[np.lexsort((children(key, int(places.max(initial=0)) + 1)[places], ranked))], places


def permutations(keys: np.ndarray | int, length: int) -> np.ndarray:
    """A random order of ``range(length)`` for every key. One key's children never tie, so any sort gives the same."""
    return children(keys, length).argsort()
