"""Quick ways with arrays of labels and indices."""

import numpy as np


def narrowed(values: np.ndarray) -> np.ndarray:
    """Counts in the smallest type that holds them, since NumPy sorts up to 16 bits by radix; other values as given."""
    counts = values.dtype.kind in 'iu' and values.min(initial=0) >= 0
    return values.astype(np.min_scalar_type(values.max(initial=0)), copy=False) if counts else values


def distinct(values: np.ndarray) -> np.ndarray:
    """``np.unique``, which takes several times as long to hash numbers as this does to count them."""
    if values.dtype.kind == 'i' and values.min(initial=0) >= 0 and values.max(initial=0) < len(values):
        return np.flatnonzero(np.bincount(values))
    return np.unique(values)


def runs(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """``arange(start, start + size)`` for each start and size, end to end."""
    places = (starts + sizes - sizes.cumsum()).repeat(sizes)
    places += np.arange(len(places))
    return places
