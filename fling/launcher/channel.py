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

OBJECTS, CALL, LOGGERS, TASK, RECORD, REPLY = b'p', b'c', b'g', b't', b'l', b'r'
_HEADER = struct.Struct('<cQ')


def send(channel: Any, kind: bytes, message: Serialized) -> None:
    """A part that cannot be written to has a negative size in the header, and arrives as ``bytes``."""
    parts = [memoryview(part) for part in (message.data, *message.buffers)]
    sizes = struct.pack(f'<{len(parts)}q', *(-len(part) if part.readonly else len(part) for part in parts))
    write = channel.send_bytes if sys.platform == 'win32' else channel.sendall
    for part in (_HEADER.pack(kind, len(parts)), sizes, *filter(len, parts)):
        write(part)


def receive(channel: Any) -> tuple[bytes, Serialized]:
    kind, count = _HEADER.unpack(_read_bytes(channel, _HEADER.size))
    sizes = struct.unpack(f'<{count}q', _read_bytes(channel, 8 * count))
    data, *buffers = (_read_array(channel, size) if size >= 0 else _read_bytes(channel, -size) for size in sizes)
    return kind, Serialized(data, buffers)


def _read_bytes(channel: Any, size: int) -> bytes:
    data = channel.recv_bytes() if sys.platform == 'win32' else channel.recv(size, socket.MSG_WAITALL)
    return data if len(data) == size else data + _read_array(channel, size - len(data))


def _read_array(channel: Any, size: int) -> memoryview:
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
        end.settimeout(None)  # whatever a script has given to `socket.setdefaulttimeout`
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
    return ends


def inherited_end(number: int) -> Any:
    """In the worker: the end that had this ``fileno()`` in the driver."""
    if sys.platform == 'win32':
        return multiprocessing.connection.PipeConnection(number)
    (end := socket.socket(fileno=number)).settimeout(None)
    return end
