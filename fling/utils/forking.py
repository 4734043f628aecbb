"""Forks of this process, on Linux. One is ready in milliseconds, where a new interpreter takes seconds."""

import contextlib
import contextvars
import gc
import os
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator

import torch


def can_fork() -> bool:
    """Another thread could hold a lock for ever in the fork, and beside a GPU autograd refuses to run in one."""
    return sys.platform == 'linux' and threading.active_count() == 1 and not torch.accelerator.is_available()


def leave_parent(kept: Collection[int] = ()) -> None:
    """In a fork: give each open file a position of its own, for reading only, and make sockets fail when used.

    The standard streams and the descriptors in ``kept`` stay as they are.
    """
    gc.freeze()  # The parent's garbage is not this process's to finalize.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    unusable = os.open(os.devnull, os.O_PATH)
    for descriptor in _descriptors() - {0, 1, 2, *kept}:
        with contextlib.suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISREG(mode) or stat.S_ISSOCK(mode):
                own = unusable
                with contextlib.suppress(OSError):
                    place = os.lseek(descriptor, 0, os.SEEK_CUR)
                    own = os.open(f'/proc/self/fd/{descriptor}', os.O_RDONLY)
                    os.lseek(own, place, os.SEEK_SET)
                os.dup2(own, descriptor)
                if own != unusable:
                    os.close(own)


def _descriptors() -> set[int]:
    return set(map(int, os.listdir('/proc/self/fd')))


def _logs() -> Iterator[int]:
    """The files that are open for writing alone, in which processes can share a position."""
    import fcntl

    for descriptor in _descriptors():
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                yield descriptor


def _leave_pipes() -> None:
    """Whoever waits for the parent to close a pipe would wait for this process too. Only its output stays."""
    os.dup2(null := os.open(os.devnull, os.O_RDWR), 0)
    for descriptor in _descriptors():
        with contextlib.suppress(OSError):
            is_output = any(os.path.sameopenfile(descriptor, stream) for stream in (1, 2))
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode) and not is_output:
                os.dup2(null, descriptor)


class Fork:
    """Runs ``main`` in a process group of its own, with that many of torch's threads. It is ended as a ``Popen`` is."""

    def __init__(self, main: Callable[[], None], threads: int, kept: Collection[int]) -> None:
        self._status: int | None = None
        for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            with contextlib.suppress(AttributeError, ValueError):  # A script may have replaced or closed it.
                stream.flush()
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # or a fork could unwind as the parent
        try:
            with warnings.catch_warnings(action='ignore'):  # about the idle threads of OpenMP and BLAS
                self.pid = os.fork()
            if not self.pid:
                os.setpgid(0, 0)
                leave_parent([*kept, *_logs()])
                _leave_pipes()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                with contextlib.redirect_stdout(sys.__stdout__), contextlib.redirect_stderr(sys.__stderr__):
                    _run(main, threads)
        finally:
            if os.getpid() != parent:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            self._status = 0
            with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
                self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


def _run(main: Callable[[], None], threads: int) -> None:
    """OpenMP would wait for the team that this thread had in the parent. A new thread gets a new one."""
    torch.set_num_threads(threads)
    if threads == 1:
        return contextvars.Context().run(main)
    (thread := threading.Thread(target=main)).start()
    thread.join()
