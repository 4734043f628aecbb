"""Tunes glibc's allocator and Python's collector during a run, so that steps reuse memory and seldom search it."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import sys
import threading
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_LARGEST_THRESHOLD = 32 << 20
_MALLOC_NAMES = {_TRIM_THRESHOLD: 'trim_threshold', _MMAP_THRESHOLD: 'mmap_threshold', _MMAP_MAX: 'mmap_max'}
_SLACK = 256 << 20
_MOST_KEPT_OF_LARGE = 2 << 20


def _usual_malloc_options() -> dict[int, int]:
    """With any of them in the environment, glibc never adjusts its thresholds."""
    tunables = dict(each.partition('=')[::2] for each in os.environ.get('GLIBC_TUNABLES', '').split(':'))
    given = {}
    for option, name in _MALLOC_NAMES.items():
        with contextlib.suppress(ValueError):
            text = tunables.get(f'glibc.malloc.{name}') or os.environ.get(f'MALLOC_{name.upper()}_', '')
            given[option] = min(int(text, 0), 2**31 - 1)
    trim, threshold = (128 << 10, 128 << 10) if given else (2 * _LARGEST_THRESHOLD, _LARGEST_THRESHOLD)
    return {_TRIM_THRESHOLD: trim, _MMAP_THRESHOLD: threshold, _MMAP_MAX: 65536} | given


class _Heap:
    """Makes glibc reuse the memory of large tensors, which it would give back and fault in again at each step.

    glibc cannot tell its settings, and stops adjusting its thresholds once one has been set. So afterwards they are
    put where the environment has them, or else where its own adjustment ends once a 32 MB tensor has been freed.
    """

    def __init__(self) -> None:
        self.glibc = ctypes.CDLL(None)
        self.glibc.sbrk.restype = ctypes.c_size_t
        self.usual = _usual_malloc_options()
        self._lock, self._is_finalizing = threading.RLock(), sys.is_finalizing
        self._tasks = self._runs = 0
        self.most_kept: int | None = None
        """If set, larger blocks go back to the system as soon as they are freed."""
        self._start = self._trimmed_at = self._end()

    def _end(self) -> int:
        return self.glibc.sbrk(ctypes.c_ssize_t(0))

    def _trim_if_above(self, mark: int) -> None:
        if (end := self._end()) > mark + _SLACK:
            self.glibc.malloc_trim(0)
            self._trimmed_at = end

    def count(self, runs: int, tasks: int) -> None:
        """Set glibc for the runs and tasks that are under way, once their numbers have changed by these."""
        if self._is_finalizing():  # a run was left open, and this module's globals may be gone
            return
        with self._lock:
            self._runs, self._tasks = self._runs + runs, self._tasks + tasks
            busy = {_TRIM_THRESHOLD: -1, _MMAP_THRESHOLD: _LARGEST_THRESHOLD} if self._runs or self._tasks else {}
            if busy and self.most_kept:
                busy[_MMAP_THRESHOLD] = self.most_kept
            elif self._tasks:
                busy[_MMAP_MAX] = 0
            for option, value in (self.usual | busy).items():
                self.glibc.mallopt(option, value)
            # A heap that keeps growing has holes that nothing fits into, and a notebook should not keep a run's peak.
            if runs < 0 or (tasks < 0 and not self._tasks):
                self._trim_if_above(self._start if runs < 0 else self._trimmed_at)


@functools.cache
def _heap() -> _Heap | None:
    return _Heap() if platform.libc_ver()[0] == 'glibc' else None


@contextlib.contextmanager
def keeping_memory(task: bool = False) -> Iterator[None]:
    """Around a run, what one task frees is kept for the next. Around a ``task``, so are tensors of any size."""
    with contextlib.ExitStack() as stack:
        if heap := _heap():
            heap.count(not task, task)
            stack.callback(heap.count, -(not task), -task)
        yield


@contextlib.contextmanager
def returning_large_tensors() -> Iterator[None]:
    """Around a run of a large model, whose holes in the heap would add up to two more copies of it."""
    with contextlib.ExitStack() as stack:
        if heap := _heap():
            stack.callback(setattr, heap, 'most_kept', heap.most_kept)
            heap.most_kept = _MOST_KEPT_OF_LARGE
            heap.count(0, 0)
        yield


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Around work that holds many small objects at once and leaves no cycles, in which a collection finds nothing."""
    usual = gc.get_threshold()
    gc.set_threshold(min(100 * usual[0], 2**30))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def keep_freed_memory(any_amount: bool = False) -> None:
    """For tensors of up to 32 MB. Only for a process of fling's own, since the limit on arenas cannot be taken back."""
    _heap.cache_clear()  # A fork has none of its parent's runs and tasks.
    if heap := _heap():
        heap.glibc.mallopt(_ARENA_MAX, 1)  # or each thread would keep memory of its own
        heap.usual |= {_TRIM_THRESHOLD: -1 if any_amount else _SLACK, _MMAP_THRESHOLD: _LARGEST_THRESHOLD}
        heap.count(0, 0)
