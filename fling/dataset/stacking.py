"""Several clients' batches, stacked along a new first axis for the cohort engine."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.dataset.base import reads_in_blocks
from fling.dataset.batches import Loader, epoch_keys, read_batches
from fling.dataset.blocks import read_blocks
from fling.dataset.collate import Ragged, shapes
from fling.dataset.samples import Batch
from fling.utils.streams import children, permutations

Group = tuple[list[int], Batch]
"""The positions of some loaders in their list, and their batches along a new first axis."""
_Step = list[tuple[int, list[int]]]


def stacked_batches(loaders: Sequence[Loader], epoch: int) -> Iterator[list[Group]]:
    """For each step of the epoch, the batches of the loaders that still have one, stacked where their shapes agree.

    A step is a list of ``(positions, {'input': [n, batch, ...], 'class_id': [n, batch, ...]})``, the largest batch size
    first. ``positions`` ascend and index ``loaders``. The values are those of each loader's own ``epoch(epoch)``; one
    that splits a batch by shape is in several groups of that step. The loaders share a device and a dtype.
    """
    columns = itertools.zip_longest(*[loader.sizes for loader in loaders], fillvalue=0)
    steps = [step for column, same in itertools.groupby(columns) for step in [_by_size(column)] * len(list(same))]
    roots = {id(root := loader.root): root for loader in loaders}.values()
    if not steps:
        return iter(())
    altered = any(loader.alter for loader in loaders)
    if not (altered or any(map(reads_in_blocks, roots))):
        return _stack_samples(loaders, epoch, steps)
    if not altered and len(roots) == 1 and len({(loader.augments, loader.shuffle) for loader in loaders}) == 1:
        return _gather(loaders, epoch, steps)
    epochs = [loader.epoch(epoch) for loader in loaders]
    return map(_by_shape, _zipped(epochs))


def _zipped(epochs: list[Iterator[Batch]]) -> Iterator[list[tuple[int, Batch]]]:
    for step in itertools.zip_longest(*epochs):
        present = [(position, batch) for position, batch in enumerate(step) if batch is not None]
        yield sorted(present, key=lambda pair: -len(pair[1]['class_id']))


def _unflatten(batch: Mapping[str, Any], clients: int, size: int) -> Batch:
    return {
        name: value.view(clients, size, *value.shape[1:])
        if isinstance(value, Tensor)
        else _unflatten(value, clients, size)
        for name, value in batch.items()
    }


def _only_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, dict) and all(map(_only_tensors, value.values())))


def _stack_samples(loaders: Sequence[Loader], epoch: int, steps: list[_Step]) -> Iterator[list[Group]]:
    """Users' datasets. Samples of one shape go straight into one tensor for all clients."""
    schedule = {}
    for position, loader in enumerate(loaders):
        blocks = loader.blocks(epoch)
        starts = itertools.accumulate((len(block.batches) for block in blocks), initial=0)
        schedule.update({(start, position): block for start, block in zip(starts, blocks, strict=False)})
    order = sorted(schedule, reverse=True)
    read, ready = read_blocks([schedule[key] for key in reversed(order)]), {}
    first = loaders[order[-1][1]].collator()
    for number, step in enumerate(steps):
        while order and order[-1][0] == number:
            ready[order.pop()[1]] = next(read)[::-1]
        groups: list[Group] = []
        for size, positions in step:
            batches, flat = [ready[each].pop() for each in positions], None
            if all(isinstance(samples, list) for samples in batches):
                with contextlib.suppress(Ragged):
                    flat = first.stack(list(itertools.chain.from_iterable(batches)), None, pad_others=False)
            if flat and _only_tensors(flat):
                groups.append((positions, _unflatten(flat, len(positions), size)))
            else:
                pairs = zip(positions, batches, strict=True)
                groups += _by_shape((each, x) for each, samples in pairs for x in loaders[each].collator()(samples))
        yield groups
    next(read, None)


def _gather(loaders: Sequence[Loader], epoch: int, steps: list[_Step]) -> Iterator[list[Group]]:
    """One built-in dataset: the rows are read in the order of the steps, so that a group is a view of a block."""
    first, root = loaders[0], loaders[0].root
    rows, keys, cursors = _cohort_order(loaders, epoch, first.augments and root.transform.draws > 0)
    picks = []
    for size, positions in itertools.chain.from_iterable(steps):
        chosen = np.array(positions)
        picks.append((cursors[chosen, None] + np.arange(size)).ravel())
        cursors[chosen] += size
    order, lengths = np.concatenate(picks), [len(pick) for pick in picks]
    flat = read_batches(root, rows[order], None if keys is None else keys[order], lengths, first.device, first.dtype)
    for step in steps:
        yield [(positions, _unflatten(next(flat), len(positions), size)) for size, positions in step]


def _by_size(sizes: Iterable[int]) -> _Step:
    """The positions that have each size other than 0, the largest size first."""
    groups = collections.defaultdict(list)
    for position, size in enumerate(sizes):
        if size:
            groups[size].append(position)
    return sorted(groups.items(), reverse=True)


def _cohort_order(
    loaders: Sequence[Loader], epoch: int, random: bool
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """All the loaders' rows in the epoch's order, end to end; their transform keys; and where each one's begin."""
    indices = [loader.indices() for loader in loaders]
    lengths = [len(own) for own in indices]
    starts = np.cumsum([0, *lengths[:-1]])
    rows, seeds = np.concatenate(indices), epoch_keys(loaders, epoch)
    keys = np.empty(len(rows), np.uint64) if random else None
    for length, positions in _by_size(lengths):
        begin = starts[positions][:, None]
        places = begin + np.arange(length)
        if loaders[0].shuffle:
            rows[places] = rows[begin + permutations(seeds[positions, 0], length)]
        if keys is not None:
            keys[places] = children(seeds[positions, 1], length)
    return rows, keys, starts


def _by_shape(batches: Iterable[tuple[int, Batch]]) -> list[Group]:
    groups = collections.defaultdict(list)
    for position, batch in batches:
        groups[tuple(batch), shapes(batch)].append((position, batch))
    return [([position for position, _ in group], _stack([batch for _, batch in group])) for group in groups.values()]


def _stack(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {name: _stack([value[name] for value in values]) for name in values[0]}
    return torch.stack(values) if isinstance(values[0], Tensor) else values
