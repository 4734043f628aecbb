"""ND4J's array format, as ``Nd4j.write`` produces it, for row vectors of floats.

An array is a shape buffer and then a data buffer, big-endian. A buffer is a mode string, an element count, a type
string and the elements; a string is a uint16 length and ASCII. The mode tells the dialects apart.
"""

import struct
from typing import NamedTuple

import numpy as np

from fling.utils.errors import DataError

COUNT_FORMATS = {
    'JAVACPP': '>i',  # 0.8.0, like the next two
    'DIRECT': '>i',
    'HEAP': '>i',
    'LONG_SHAPE': '>q',  # 1.0.0-beta3
    'MIXED_DATA_TYPES': '>q',  # later releases
}
_SHAPE_TYPES = {'INT': '>i4', 'LONG': '>i8'}
_DATA_TYPES = {'FLOAT': '>f4', 'DOUBLE': '>f8'}


class Vector(NamedTuple):
    header: bytes
    """Everything before the first value."""
    values: np.ndarray
    """``[N]``, big-endian: a view of the bytes that were read."""

    def with_values(self, values: np.ndarray) -> bytes:
        """The bytes of an array of the same dialect, type and length."""
        return self.header + values.astype(self.values.dtype, copy=False).tobytes()


class _Reader:
    """Hands out views of the input, so a false count can never cause an allocation."""

    def __init__(self, data: bytes) -> None:
        self.data = memoryview(data)
        self.position = 0

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data) - self.position:
            raise DataError(f'the ND4J array is cut short: it has {len(self.data)} bytes')
        self.position += size
        return self.data[self.position - size : self.position]

    def choice(self, what: str, choices: dict[str, str]) -> str:
        size = int.from_bytes(self.take(2), 'big')
        found = bytes(self.take(size)).decode('latin-1') if size <= 32 else ''
        if found not in choices:
            raise DataError(f'not an ND4J array of floats: its {what} is {found!a}, not one of {", ".join(choices)}')
        return choices[found]

    def buffer(self, what: str, types: dict[str, str]) -> np.ndarray:
        count_format = self.choice('mode', COUNT_FORMATS)
        (count,) = struct.unpack(count_format, self.take(struct.calcsize(count_format)))
        dtype = np.dtype(self.choice(what, types))
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)


def read_vector(data: bytes) -> Vector:
    """Parse an array of shape ``[N]`` or ``[1, N]``. Strides and order mean nothing for a vector and are ignored."""
    reader = _Reader(data)
    shape_buffer = reader.buffer('shape type', _SHAPE_TYPES)
    rank = int(shape_buffer[0]) if len(shape_buffer) else 0
    if rank not in (1, 2) or len(shape_buffer) != 2 * rank + 4:
        raise DataError(f'the ND4J array is not a vector: rank {rank}, with {len(shape_buffer)} shape entries')
    shape = shape_buffer[1 : 1 + rank].tolist()
    values = reader.buffer('data type', _DATA_TYPES)
    if shape not in ([len(values)], [1, len(values)]):
        raise DataError(f'the ND4J array has shape {shape} and {len(values)} values; expected [1, N] and N values')
    if reader.position != len(data):
        raise DataError(f'the ND4J array is followed by {len(data) - reader.position} stray bytes')
    return Vector(bytes(data[: len(data) - values.nbytes]), values)


def write_vector(values: np.ndarray, mode: str = 'JAVACPP') -> bytes:
    """``values`` as a ``[1, N]`` array: ``DOUBLE`` if they are float64, otherwise ``FLOAT``."""

    def text(word: str) -> bytes:
        return struct.pack('>H', len(word)) + word.encode()

    def buffer(elements: np.ndarray, kind: str) -> bytes:
        body = elements.astype((_SHAPE_TYPES | _DATA_TYPES)[kind]).tobytes()
        return text(mode) + struct.pack(COUNT_FORMATS[mode], elements.size) + text(kind) + body

    shape = np.array([2, 1, values.size, 1, 1, 0, 1, ord('c')])
    shape_type = 'INT' if COUNT_FORMATS[mode] == '>i' else 'LONG'
    return buffer(shape, shape_type) + buffer(values, 'DOUBLE' if values.dtype.itemsize == 8 else 'FLOAT')
