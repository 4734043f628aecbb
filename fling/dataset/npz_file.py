"""Reading an ``.npz`` file straight into its arrays. ``numpy.load`` goes through a buffer and a slower checksum."""

import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from isal import isal_zlib

_ENTRY_HEADER = struct.Struct('<26x2H')
"""What precedes a file in a zip archive. It ends with the lengths of the name and the extra field, which follow."""
_LARGE_BYTES = 2**16


def array_names(path: Path | str) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix('.npy') for name in archive.namelist()]


def read_npz(path: Path, wanted: Callable[[str], object] = bool) -> dict[str, np.ndarray]:
    """The arrays whose names are ``wanted``. Those of Python objects are refused."""
    with path.open('rb') as file, zipfile.ZipFile(file) as archive:
        entries = {entry.filename.removesuffix('.npy'): entry for entry in archive.infolist()}
        return {name: _array(file, archive, entry) for name, entry in entries.items() if wanted(name)}


def _array(file: IO[bytes], archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as stream:
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size < _LARGE_BYTES:
            return np.lib.format.read_array(stream)
    file.seek(entry.header_offset)
    start = file.seek(sum(_ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))), 1)
    array = np.lib.format.read_array(file)
    file.seek(start)
    header = file.read(max(0, entry.file_size - array.nbytes))
    if isal_zlib.crc32(array.ravel('K').view(np.uint8), isal_zlib.crc32(header)) != entry.CRC:
        raise ValueError(f'{entry.filename} is damaged')
    return array
