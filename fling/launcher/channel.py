"""Messages between the driver and a local worker: a kind, a pickle, and the pickle's large arrays.

A channel is a socket, so an array goes from the sender's memory straight into that which the receiver keeps. On
Windows, where a process cannot be sure to inherit a socket, it is a pipe of ``multiprocessing``.
"""

import multiprocessing.connection
import socket
import struct
import sys
from typing import Any

import numpy as np

from fling.utils.pickling import ALIGNMENT, Serialized

OBJECTS, CALL, TASK, REPLY = b'p', b'c', b't', b'r'
_HEADER = struct.Struct('<cQ')


def send(channel: Any, kind: bytes, message: Serialized) -> None:
    parts = [message.data, *message.buffers]
    sizes = struct.pack(f'<{len(parts)}Q', *map(len, parts))
    write = channel.send_bytes if sys.platform == 'win32' else channel.sendall
    for part in filter(len, (_HEADER.pack(kind, len(parts)), sizes, *parts)):
        write(part)


def receive(channel: Any) -> tuple[bytes, Serialized]:
    kind, count = _HEADER.unpack(_read(channel, _HEADER.size))
    data, *buffers = (_read(channel, size) for size in struct.unpack(f'<{count}Q', _read(channel, 8 * count)))
    return kind, Serialized(data, buffers)


def _read(channel: Any, size: int) -> memoryview:
    """Into memory that is aligned for a tensor."""
    room = np.empty(size + ALIGNMENT, np.uint8)
    rest = data = room[-room.ctypes.data % ALIGNMENT :][:size].data
    while rest:
        if sys.platform == 'win32':
            count = channel.recv_bytes_into(rest)
        else:
            count = channel.recv_into(rest, len(rest), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


def channel_ends() -> tuple[Any, Any]:
    if sys.platform == 'win32':
        return multiprocessing.connection.Pipe()
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
    return ends


def inherited_end(number: int) -> Any:
    """In the worker: the end that had this ``fileno()`` in the driver."""
    if sys.platform == 'win32':
        return multiprocessing.connection.PipeConnection(number)
    return socket.socket(fileno=number)
