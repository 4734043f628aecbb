"""The arrays in which a user's dataset keeps its samples, and checksums that tell whether somebody wrote into them."""

from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor

from fling.dataset.samples import remember
from fling.utils.streams import seeded

_BYTES_AT_ONCE = 2**20
_TRIAL_ROWS = 65
"""Twice as dense as the spot checks of labels, which have filled part of a cache that is loaded block by block."""
_COMPARABLE = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double}
)


def checksums(dataset: Any, rows: np.ndarray) -> dict[str, int]:
    """Of those rows, by the names of the attributes. A cache, which reading the dataset fills, is left out."""
    stores = _stores(dataset)

    def steady() -> list[str]:
        trial = np.unique(np.linspace(0, len(dataset) - 1, _TRIAL_ROWS).astype(np.int64))
        before = {name: _checksum(store, trial) for name, store in stores.items()}
        with seeded(0, 'stores'):
            for row in trial.tolist():
                dataset[row]
        return [name for name, store in stores.items() if _checksum(store, trial) == before[name]]

    names = remember(dataset, 'steady stores', steady) if stores and len(rows) else ()
    return {name: _checksum(stores[name], rows) for name in names if name in stores}


def _stores(dataset: Any) -> dict[str, np.ndarray]:
    """Attributes with a row of numbers for each sample. ``TensorDataset`` holds its own in a tuple."""
    stores = {}
    for name, value in getattr(dataset, '__dict__', {}).items():
        parts = {f'{name}[{i}]': x for i, x in enumerate(value[:8])} if type(value) is tuple else {name: value}
        for key, part in parts.items():
            if type(part) is Tensor and part.is_cpu and part.layout is torch.strided and part.dtype in _COMPARABLE:
                part = part.numpy(force=True)
            if (
                type(part) is np.ndarray
                and part.size
                and part.shape[:1] == (len(dataset),)
                and part.dtype.kind in 'biuf'
            ):
                stores[key] = part
    return stores


def _checksum(store: np.ndarray, rows: np.ndarray) -> int:
    value, step = 0, 1 + _BYTES_AT_ONCE // store[:1].nbytes
    for start in range(0, len(rows), step):
        value = isal_zlib.crc32(np.ascontiguousarray(store[rows[start : start + step]]).data, value)
    return value
