"""Spreading the loading of a dataset over a few cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

Item = TypeVar('Item')
Result = TypeVar('Result')

_MAX_THREADS = 4
_BYTES_AT_ONCE = 2**23


def map_threaded(function: Callable[[Item], Result], items: Iterable[Item], worthwhile: bool) -> list[Result]:
    """``function`` of each item, on several threads if ``worthwhile``. The first item's error comes first."""
    if not worthwhile:
        return list(map(function, items))
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(function, items))


def contiguous(array: np.ndarray) -> np.ndarray:
    """``np.ascontiguousarray``. Reordering a large array's axes takes as long as reading it, so threads share that."""
    if array.flags.c_contiguous:
        return array
    copy, count = np.empty(array.shape, array.dtype), 1 + array.nbytes // _BYTES_AT_ONCE
    parts = zip(np.array_split(copy, count), np.array_split(array, count), strict=True)
    map_threaded(lambda pair: np.copyto(*pair), parts, count > 1)
    return copy
