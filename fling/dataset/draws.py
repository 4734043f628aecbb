"""Counter-based random numbers (SplitMix64): a draw is a hash of its key, so any set of draws costs one array pass.

That lets one client's epoch and a whole cohort's be computed apart or together, with the same result.
"""

import numpy as np

_MASK = 2**64 - 1
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_U = np.uint64
_STEP64, _FIRST64, _SECOND64, _30, _27, _31 = _U(_STEP), _U(_FIRST), _U(_SECOND), _U(30), _U(27), _U(31)


def child(key: int, index: int) -> int:
    """The ``index``-th output of the generator whose state is ``key``; itself a key."""
    z = (int(key) + (int(index) + 1) * _STEP) & _MASK
    z = (z ^ z >> 30) * _FIRST & _MASK
    z = (z ^ z >> 27) * _SECOND & _MASK
    return z ^ z >> 31


def children(keys: np.ndarray | int, count: int) -> np.ndarray:
    """``child(key, 0..count-1)`` for every key: uint64 ``[*keys.shape, count]``."""
    z = np.asarray(keys, _U)[..., None] + np.arange(1, count + 1, dtype=_U) * _STEP64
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
