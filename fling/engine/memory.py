"""Has glibc reuse the memory of large tensors, which it would give back and fault in again at each step.

glibc cannot tell its settings, and stops adjusting its thresholds once one has been set. So afterwards they are put
where the environment has them, or else where its own adjustment ends, as in any process that has freed a 32 MB tensor.
"""

import contextlib
import ctypes
import functools
import os
import platform
import threading
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_LARGEST_THRESHOLD = 32 << 20
_NAMES = {_TRIM_THRESHOLD: 'trim_threshold', _MMAP_THRESHOLD: 'mmap_threshold', _MMAP_MAX: 'mmap_max'}
_SLACK = 256 << 20


def _usual_settings() -> dict[int, int]:
    """With any of them in the environment, glibc never adjusts its thresholds."""
    tunables = dict(each.partition('=')[::2] for each in os.environ.get('GLIBC_TUNABLES', '').split(':'))
    given = {}
    for option, name in _NAMES.items():
        with contextlib.suppress(ValueError):
            text = tunables.get(f'glibc.malloc.{name}') or os.environ.get(f'MALLOC_{name.upper()}_', '')
            given[option] = min(int(text, 0), 2**31 - 1)
    trim, threshold = (128 << 10, 128 << 10) if given else (2 * _LARGEST_THRESHOLD, _LARGEST_THRESHOLD)
    return {_TRIM_THRESHOLD: trim, _MMAP_THRESHOLD: threshold, _MMAP_MAX: 65536} | given


class _Heap:
    def __init__(self) -> None:
        self.glibc = ctypes.CDLL(None)
        self.glibc.sbrk.restype = ctypes.c_size_t
        self.usual = _usual_settings()
        self._lock = threading.RLock()
        self._tasks = self._runs = 0
        self._start = self._trimmed_at = self._end()

    def _end(self) -> int:
        return self.glibc.sbrk(ctypes.c_ssize_t(0))

    def _trim_if_above(self, mark: int) -> None:
        if (end := self._end()) > mark + _SLACK:
            self.glibc.malloc_trim(0)
            self._trimmed_at = end

    def give_back(self) -> None:
        self._trim_if_above(self._start)

    def count(self, runs: int, tasks: int) -> None:
        """Set glibc for the runs and tasks that are under way, once their numbers have changed by these."""
        with self._lock:
            self._runs, self._tasks = self._runs + runs, self._tasks + tasks
            busy = {_TRIM_THRESHOLD: -1, _MMAP_THRESHOLD: _LARGEST_THRESHOLD} if self._runs or self._tasks else {}
            for option, value in (self.usual | busy | ({_MMAP_MAX: 0} if self._tasks else {})).items():
                self.glibc.mallopt(option, value)
            if tasks < 0 and not self._tasks:  # A heap that keeps growing has holes that nothing fits into.
                self._trim_if_above(self._trimmed_at)


@functools.cache
def _heap() -> _Heap | None:
    return _Heap() if platform.libc_ver()[0] == 'glibc' else None


@contextlib.contextmanager
def _counted(runs: int, tasks: int) -> Iterator[None]:
    if heap := _heap():
        heap.count(runs, tasks)
    try:
        yield
    finally:
        if heap:
            heap.count(-runs, -tasks)


def reusing_memory() -> contextlib.AbstractContextManager[None]:
    """Around a task, for tensors of any size. A round of a model with 500 MB of weights takes a quarter of the time."""
    return _counted(0, 1)


@contextlib.contextmanager
def keeping_memory() -> Iterator[None]:
    """Around a run: what one task frees is kept for the next, and goes back at the end."""
    try:
        with _counted(1, 0):
            yield
    finally:
        give_back_memory()


def give_back_memory() -> None:
    """So that a notebook is not left with a run's peak."""
    if heap := _heap():
        heap.give_back()


def keep_freed_memory(any_amount: bool = False) -> None:
    """For tensors of up to 32 MB. Only for a process of fling's own, since the limit on arenas cannot be taken back."""
    if heap := _heap():
        heap.glibc.mallopt(_ARENA_MAX, 1)  # or each thread would keep memory of its own
        heap.usual |= {_TRIM_THRESHOLD: -1 if any_amount else _SLACK, _MMAP_THRESHOLD: _LARGEST_THRESHOLD}
        heap.count(0, 0)
