"""Workers that a command forks right after its imports. They stand in for fresh ones without importing torch again."""

import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable

from fling.launcher.channel import CALL, channel_ends, receive, send

_SPARES: list[tuple['Fork', socket.socket]] = []


class Fork:
    """What is used of ``Popen``, for a forked child."""

    def __init__(self, pid: int) -> None:
        self.pid, self._reaped = pid, False

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            if not self._reaped:
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        self._reaped = True
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def fork_spares(count: int, serve: Callable[..., None]) -> None:
    """Only for a process that has done nothing but import: no threads, no GPU, no code of the user's.

    Spares that are never needed end with this process.
    """
    for _ in range(count if sys.platform == 'linux' else 0):
        ours, theirs = channel_ends()
        if pid := os.fork():
            theirs.close()
            _SPARES.append((Fork(pid), ours))
            continue
        try:
            ours.close()
            while _SPARES:
                _SPARES.pop()[1].close()
            _stand_by(theirs, serve)
        finally:
            os._exit(1)


def take_spare(shelf: int, loaded: str) -> tuple[Fork, socket.socket] | None:
    """One that now serves on the CPU, if any is left. Its death shows when it is first listened to."""
    try:
        process, channel = _SPARES.pop()
    except IndexError:
        return None
    with contextlib.suppress(ConnectionError):
        socket.send_fds(channel, [b'.'], [shelf])
        send(channel, CALL, pickle.dumps((loaded, sys.path, os.getcwd(), dict(os.environ))))
    return process, channel


def _stand_by(channel: socket.socket, serve: Callable[..., None]) -> None:
    """Wait to be needed, and then become what a worker started at that moment would be."""
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    (shelf,) = socket.recv_fds(channel, 1, 1)[1]
    loaded, sys.path[:], folder, environment = pickle.loads(receive(channel)[1])
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    serve(str(channel.detach()), str(shelf), 'cpu', loaded)
