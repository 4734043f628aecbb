"""A client's part of a dataset."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from fling.dataset.base import Source, reads_in_blocks
from fling.dataset.samples import own_copy, peek, remember
from fling.dataset.stores import expose
from fling.dataset.transforms.chain import random_transforms
from fling.utils.errors import DataError

_SPOT_CHECKS = 32


class Shard(Dataset):
    """The samples ``indices`` of ``dataset``. Random transforms never touch one whose ``train`` is false."""

    def __init__(self, dataset: Any, indices: np.ndarray, train: bool = True) -> None:
        self.dataset, self.indices, self.train = dataset, indices, train

    @property
    def dataset(self) -> Any:
        """The whole dataset, which all clients share. Once other code has fetched it, all of it is watched."""
        dataset = self.__dict__['dataset']
        if not sys._getframe(1).f_globals.get('__name__', '').startswith('fling.'):
            expose(dataset)
        return dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self.__dict__['dataset'] = dataset

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        """The sample is the caller's to write into: the dataset, which all clients share, stays as it is."""
        with random_transforms(self.train):
            item = self.dataset[int(self.indices[position])]
        return item if reads_in_blocks(self.dataset) else own_copy(item)

    @property
    def targets(self) -> np.ndarray:
        """A read-only copy, since a write to it would change no sample."""
        targets = labels_of(self)
        targets.flags.writeable = False
        return targets

    def subset(self, positions: Sequence[int] | np.ndarray, train: bool | None = None) -> 'Shard':
        """The samples at ``positions`` of this shard; ``train=None`` keeps this shard's setting."""
        indices = self.indices[np.asarray(positions, dtype=np.int64)]
        return Shard(self.dataset, indices, self.train if train is None else train)


def subset(dataset: Any, positions: Sequence[int] | np.ndarray, train: bool | None = None) -> Shard:
    """The samples at ``positions`` of a shard or of any map-style dataset."""
    if isinstance(dataset, Shard):
        return dataset.subset(positions, train)
    return Shard(dataset, np.asarray(positions, dtype=np.int64), train is not False)


def labels_of(dataset: Any) -> np.ndarray:
    """Every sample's ``class_id``.

    A user's dataset is read through once, unless it has a ``targets`` attribute that agrees with its samples.
    """
    if isinstance(dataset, Shard):
        return labels_of(dataset.dataset)[dataset.indices]
    if reads_in_blocks(dataset):
        return dataset.targets
    return remember(dataset, 'labels', lambda: _find_labels(dataset))


def _find_labels(dataset: Any) -> np.ndarray:
    count = len(dataset)
    # An in-memory built-in whose __getitem__ was overridden may relabel just a few samples, and is quick to read.
    declared = None if isinstance(dataset, Source) and not dataset.streams else getattr(dataset, 'targets', None)
    if declared is not None and count and len(declared) == count:
        rows = np.unique(np.linspace(0, count - 1, _SPOT_CHECKS).astype(np.int64))
        declared = np.asarray(declared)
        if np.array_equal(declared[rows], _read_labels(dataset, rows)):
            return declared if declared.dtype.kind == 'f' else declared.astype(np.int64)
    return _read_labels(dataset, range(count))


def _read_labels(dataset: Any, rows: Iterable[int]) -> np.ndarray:
    labels = peek(dataset, rows, lambda sample: np.array(np.asarray(sample['class_id'])))
    if len({label.shape for label in labels}) > 1 or any(label.dtype.kind not in 'biuf' for label in labels):
        raise DataError(f"data.dataset: every 'class_id' should be numeric and of one shape; the first is {labels[0]}")
    stacked = np.array(labels)
    return stacked if labels and stacked.dtype.kind == 'f' else stacked.astype(np.int64)
