"""Checksums of arrays and of whatever else a dataset keeps. They find accidents, not forgeries."""

import collections
import functools
import pickle
import sys
import types
from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fling.utils.origin import is_installed


def array_checksum(array: np.ndarray | Tensor) -> int:
    """A checksum of the array's shape, type and values, whatever its layout in memory."""
    start = isal_zlib.crc32(f'{tuple(array.shape)}{array.dtype}'.encode())
    if isinstance(array, Tensor):
        if array.layout is not torch.strided or array.is_meta or array.is_quantized or array.is_nested:
            return start
        if array.dtype.is_floating_point and array.itemsize < 4:  # NumPy lacks some of these, such as bfloat16.
            array = array.detach().view(torch.int16 if array.itemsize == 2 else torch.int8)
        array = array.numpy(force=True)
    return isal_zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)


@functools.lru_cache(maxsize=1024)
def is_transparent(kind: type) -> bool:
    """Whether the attributes of such an object are data. Those of a library's file, logger or tokenizer are not."""
    module = kind.__module__
    if issubclass(kind, Dataset | types.SimpleNamespace) or module.startswith(('torchvision.', 'fling.dataset.')):
        return True
    if any(base.__module__.startswith('fling.') for base in kind.__mro__):  # such as a client that a wrapper refers to
        return False
    file = getattr(sys.modules.get(module), '__file__', None) or ''
    return not (is_installed(file) or issubclass(kind, type) or module.partition('.')[0] in sys.stdlib_module_names)


def is_frame(value: Any) -> bool:
    """Whether it is a pandas table or column."""
    return hasattr(type(value), 'iloc')


def attributes(owner: Any) -> dict[str, Any]:
    """An object's attributes, without what fling has noted on it."""
    found = getattr(owner, '__dict__', {})
    return {name: value for name, value in found.items() if not name.startswith(('_fling_', '_on_device'))}


class _Walker(pickle.Pickler):
    """pickle walks nested lists and dicts at C's speed. What it writes here is summed, and never loaded."""

    def __init__(self, portable: bool) -> None:
        super().__init__(types.SimpleNamespace(write=self._add), protocol=5)
        self.sum, self.fast = 0, portable

    def _add(self, written: bytes) -> None:
        self.sum = isal_zlib.crc32(written, self.sum)

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is dict else (dict, (), self._state(value))

    def _state(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return value.tolist()
        if isinstance(value, np.ndarray | Tensor):
            return array_checksum(value)
        if isinstance(value, np.generic):
            return value.tobytes()
        if isinstance(value, Image.Image):  # One that has not been decoded yet is left so.
            return value.size if getattr(value, 'tile', None) else isal_zlib.crc32(value.tobytes())
        if is_frame(value):
            return [column.to_numpy() for _, column in value.items()] if value.ndim == 2 else [value.to_numpy()]
        if isinstance(value, dict | collections.UserDict):
            return list(value.items())
        if isinstance(value, list | tuple | collections.deque):
            return list(value)
        if is_transparent(value.__class__):
            return attributes(value)
        return 0 if self.fast else (id(value), _arrays_in(value, type(value).__module__.partition('.')[0]))


def _arrays_in(value: Any, library: str, depth: int = 4) -> list[np.ndarray | Tensor]:
    """The arrays in a library's object, such as a sparse matrix or a graph. Its other attributes are not data."""
    if isinstance(value, np.ndarray | Tensor):
        return [value]
    if library == 'fling' or library in sys.stdlib_module_names or not depth:
        return []
    own = type(value).__module__.partition('.')[0] == library
    parts = value.values() if type(value) is dict else attributes(value).values() if own else ()
    return [array for part in parts for array in _arrays_in(part, library, depth - 1)]


def checksum(value: Any, portable: bool = False) -> int:
    """A checksum of the arrays, images, numbers and texts in ``value``, at any depth.

    Other objects count by their identity, or not at all if the sum is to be ``portable`` to another process.
    """
    walker = _Walker(portable)
    walker.dump(value)
    return walker.sum
