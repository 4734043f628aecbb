"""Has glibc reuse the memory of large tensors, which it would give back and fault in again at each step."""

import contextlib
import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_USUAL_MMAP_MAX = 65536
_SLACK = 256 << 20


class _Heap:
    def __init__(self) -> None:
        self.glibc = ctypes.CDLL(None)
        self.glibc.sbrk.restype = ctypes.c_size_t
        self.glibc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # its maximum
        self.glibc.mallopt(_M_TRIM_THRESHOLD, _SLACK)
        self.glibc.mallopt(_M_ARENA_MAX, 1)  # or each thread that tends a worker would keep memory of its own
        self._users = 0
        self._start = self._trimmed_at = self._end()

    def _end(self) -> int:
        return self.glibc.sbrk(ctypes.c_ssize_t(0))

    def _trim_if_above(self, mark: int) -> None:
        if (end := self._end()) > mark + _SLACK:
            self.glibc.malloc_trim(0)
            self._trimmed_at = end

    def give_back(self) -> None:
        self._trim_if_above(self._start)
        if not self._users:
            self.glibc.mallopt(_M_TRIM_THRESHOLD, _SLACK)

    def __enter__(self) -> None:
        self._users += 1
        self.glibc.mallopt(_M_MMAP_MAX, 0)
        self.glibc.mallopt(_M_TRIM_THRESHOLD, -1)

    def __exit__(self, *_: object) -> None:
        """A heap that keeps growing has holes that nothing fits into. Trimming gives their pages back."""
        self._users -= 1
        if not self._users:
            self.glibc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
            self._trim_if_above(self._trimmed_at)


@functools.cache
def keep_freed_memory() -> _Heap | None:
    """For the rest of the process, and for tensors of up to 32 MB."""
    return _Heap() if platform.libc_ver()[0] == 'glibc' else None


def reusing_memory() -> contextlib.AbstractContextManager[None]:
    """For tensors of any size. A round of a model with 500 MB of weights then takes a quarter of the time."""
    return keep_freed_memory() or contextlib.nullcontext()


def give_back_memory() -> None:
    """After a run, so that a notebook is left neither with its peak nor with whatever it frees later."""
    if heap := keep_freed_memory():
        heap.give_back()
