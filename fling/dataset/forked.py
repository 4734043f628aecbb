"""Running a generator ahead in a forked copy of this process, on Linux.

A copy has global generators and an interpreter lock of its own, which a thread has not, and unlike a new interpreter
it starts in milliseconds and needs nothing to be pickled for it.
"""

import contextlib
import contextvars
import gc
import mmap
import os
import pickle
import signal
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from fling.utils.pickling import ALIGNMENT, Codec

_LENGTH_BYTES = 8


class Forked:
    """A process that goes through ``values``, at most ``ahead`` of them before they are asked for."""

    def __init__(self, values: Iterable[Any], ahead: int) -> None:
        self._channel, theirs = socket.socketpair()
        sys.stdout.flush()
        with theirs, warnings.catch_warnings():
            # Python warns that a lock of another thread may stop the copy; `receive` has a time limit for that.
            warnings.simplefilter('ignore', DeprecationWarning)
            self._pid = os.fork()
            if not self._pid:
                _serve(theirs, values, ahead)

    def receive(self, seconds: float) -> Any:
        """The next value. It raises ``OSError`` if the process has failed, or sends nothing for that long."""
        self._channel.settimeout(seconds)
        _, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not descriptors:
            raise ChildProcessError
        with open(descriptors[0], 'rb') as file:
            view = memoryview(mmap.mmap(file.fileno(), 0))
        with contextlib.suppress(ConnectionError):  # It has sent its last value.
            self._channel.send(b'.', socket.MSG_NOSIGNAL)
        data, places = pickle.loads(view[int.from_bytes(view[-_LENGTH_BYTES:]) :])
        return Codec().loads(data, [view[start : start + size] for start, size in places])

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._channel.close()


def _serve(channel: socket.socket, values: Iterable[Any], ahead: int) -> NoReturn:
    """The copy's whole life. Each byte from the parent makes room for one more value, and it ends with the parent."""
    try:
        gc.freeze()  # The parent's garbage is not this process's to finalize.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _stop_sharing_files(but=channel.fileno())
        channel.settimeout(None)
        room = threading.Semaphore(ahead)
        # OpenMP's threads are not copied, and the forking thread would wait for them. A new one starts its own.
        work = (_produce, channel, values, room, torch.is_grad_enabled())
        threading.Thread(target=contextvars.copy_context().run, args=work).start()
        while channel.recv(1):
            room.release()
    finally:
        os._exit(0)


def _stop_sharing_files(but: int) -> None:
    """Give each open file a position of its own, for reading only, and make sockets and pipes fail when used."""
    unusable = os.open(os.devnull, os.O_PATH)
    for descriptor in set(map(int, os.listdir('/proc/self/fd'))) - {0, 1, 2, but, unusable}:
        path = f'/proc/self/fd/{descriptor}'
        try:
            mode = os.stat(path).st_mode
            if stat.S_ISREG(mode):
                own = os.open(path, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISCHR(mode):
                continue
        except OSError:
            pass
        os.dup2(unusable, descriptor)


def _produce(channel: socket.socket, values: Iterable[Any], room: threading.Semaphore, grad_enabled: bool) -> NoReturn:
    try:
        torch.set_grad_enabled(grad_enabled)
        torch.init_num_threads()
        room.acquire()
        for value in values:
            _send(channel, value)
            room.acquire()
    finally:
        os._exit(0)


def _send(channel: socket.socket, value: Any) -> None:
    """A value travels as a file in memory, which the parent maps: its arrays, its pickle, and where that starts."""
    buffers: list[pickle.PickleBuffer] = []
    data, places = Codec().dumps(value, buffers.append), []
    with open(os.memfd_create('fling-samples'), 'wb') as file:
        end = 0
        for buffer in buffers:
            end += file.write(bytes(-end % ALIGNMENT))
            places.append((end, file.write(buffer.raw())))
            end += places[-1][1]
        file.write(pickle.dumps((data, places)) + end.to_bytes(_LENGTH_BYTES))
        file.flush()
        socket.send_fds(channel, [b'.'], [file.fileno()])
