"""A client's part of a dataset: the shard, its labels and its validation split."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fling.dataset.base import Source, reads_in_blocks
from fling.dataset.collate import column, unusable
from fling.dataset.samples import format_of, own_copy, peek, remember, spread
from fling.dataset.stores import Exposing
from fling.dataset.transforms.chain import random_transforms
from fling.utils.errors import ConfigError
from fling.utils.losses import IGNORED
from fling.utils.registry_utils import is_builtin
from fling.utils.streams import derive, numpy_stream, uniforms

_SPOT_CHECKS = 32
_REPEATS = '_fling_repeats'


class Shard(Dataset):
    """A client's part of a dataset. It is a map-style dataset itself, whose samples are copies.

    Args:
        dataset: The whole dataset.
        indices: int64 ``[n]``, the rows of ``dataset`` that it holds.
        train: If false, random transforms never touch its samples.
    """

    indices: np.ndarray
    train: bool
    dataset = Exposing()
    """The whole dataset, which all clients share. Once a user's code has it, every row is checked for writes."""

    def __init__(self, dataset: Any, indices: np.ndarray, train: bool = True) -> None:
        vars(self).update(dataset=dataset, indices=indices, train=train)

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
    """The samples at ``positions`` of a shard or of any map-style dataset.

    Args:
        dataset: A shard or a dataset.
        positions: ``[n]`` indices into it.
        train: ``False`` turns random transforms off. By default a shard keeps its setting.

    Returns:
        A shard that shares the data.

    Example:
        >>> subset([(0.1, 0), (0.2, 1), (0.3, 2)], [2, 0]).targets.tolist()
        [2, 0]
    """
    if isinstance(dataset, Shard):
        return dataset.subset(positions, train)
    return Shard(dataset, np.asarray(positions, dtype=np.int64), train is not False)


def labels_of(dataset: Any) -> np.ndarray:
    """Every sample's target.

    A user's dataset is read through once, unless it has a ``targets`` attribute that agrees with its samples.

    Args:
        dataset: A shard, or any map-style dataset.

    Returns:
        ``[n, ...]``, int64 or floating. Targets that differ in shape are padded with -100.

    Example:
        >>> labels_of([(0.5, [1, 2]), (0.7, [3])]).tolist()
        [[1, 2], [3, -100]]
    """
    if isinstance(dataset, Shard):
        return labels_of(dataset.dataset)[dataset.indices]
    if reads_in_blocks(dataset):
        return dataset.targets
    return remember(dataset, 'labels', lambda: _find_labels(dataset))


def some_targets(dataset: Any, count: int = 256) -> np.ndarray:
    """As ``labels_of``, but of at most ``count`` evenly spread samples, and no others are read."""
    rows = spread(len(dataset), count)
    if isinstance(dataset, Shard):
        dataset, rows = dataset.dataset, dataset.indices[rows]
    return dataset.targets[rows] if reads_in_blocks(dataset) else _read_labels(dataset, rows)


def largest_class(dataset: Any) -> int:
    """The largest of the integer targets. Masks and sequences are not all held at once for that."""
    if reads_in_blocks(dataset) or some_targets(dataset, 1).size == 1:
        return int(labels_of(dataset).max(initial=-1))
    rows = range(len(dataset))
    return remember(dataset, 'largest', lambda: int(max(peek(dataset, rows, lambda x: _target(x).max(initial=0)))))


def _find_labels(dataset: Any) -> np.ndarray:
    count = len(dataset)
    if isinstance(dataset, Source) and is_builtin(type(dataset)) and not format_of(dataset).causal:
        return dataset.targets
    # An in-memory built-in whose __getitem__ was overridden may relabel just a few samples, and is quick to read.
    declared = None if isinstance(dataset, Source) and not dataset.streams else getattr(dataset, 'targets', None)
    if declared is not None and count and len(declared) == count:
        with contextlib.suppress(ValueError):  # They differ in shape.
            declared, rows = np.asarray(declared), spread(count, _SPOT_CHECKS)
            if np.array_equal(declared[rows], _read_labels(dataset, rows)):
                return declared if declared.dtype.kind == 'f' else declared.astype(np.int64)
    return _read_labels(dataset, range(count))


def _target(sample: Mapping[str, Any]) -> np.ndarray:
    target = column('class_id', [sample['class_id']], None)
    if not isinstance(target, Tensor):
        raise unusable('class_id', sample['class_id'])
    return (target.float() if target.dtype is torch.bfloat16 else target).numpy(force=True)[0]


def _read_labels(dataset: Any, rows: Iterable[int]) -> np.ndarray:
    labels = peek(dataset, rows, _target)
    stacked = column('class_id', labels, IGNORED).numpy() if labels else np.empty(0, np.int64)
    return stacked if stacked.dtype.kind == 'f' else stacked.astype(np.int64)


def note_repeats(dataset: Any, repeats: bool) -> None:
    """Tell ``hold_out`` whether the shards just made of ``dataset`` share samples. The note travels to the workers."""
    getattr(dataset, '__dict__', {})[_REPEATS] = repeats


def hold_out(dataset: Any, args: Any, client_id: int) -> tuple[Any, Any]:
    """The training part and the validation part. No client trains on a sample that any client validates on.

    Where shards are disjoint, each part gets at least one sample, if there are two. Where they share samples, a draw
    for each sample decides for all who hold it, so a client's share is ``val_frac`` only on average.
    """
    fraction, size = args.client.val_frac, len(dataset)
    if not fraction:
        return dataset, None
    root = dataset.dataset if isinstance(dataset, Shard) else None
    if getattr(root, _REPEATS, False) or getattr(getattr(root, 'root', None), _REPEATS, False):  # under client.faults
        held = uniforms(dataset.indices + derive(args.seed, 'validation') // 2, 1)[:, 0] < fraction
        if held.all():
            raise ConfigError(
                f"client.val_frac: all of client {client_id}'s {size} samples are held out for validation; "
                'lower it, or raise data.sample_method.train_num'
            )
        return subset(dataset, np.flatnonzero(~held)), subset(dataset, np.flatnonzero(held), train=False)
    count = min(max(1, round(size * fraction)), max(size - 1, 0))
    order = numpy_stream(args.seed, 'validation', client_id).permutation(size)
    return subset(dataset, order[count:]), subset(dataset, order[:count], train=False)
