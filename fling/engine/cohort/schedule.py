"""An epoch's steps for a stack of clients, which come largest first.

A step is taken by a run of neighbours whose batches have one size, so it works on slices of the stack. Nothing is
padded, and a client that has finished its epoch is not touched.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.dataset.base import reads_in_blocks
from fling.dataset.batches import Feed, stacked_batches
from fling.dataset.draws import permutations
from fling.engine.oversight import Unsupported
from fling.engine.trees import Path

Batches = dict[Path, Tensor]
"""``x`` and ``y`` of the ``batch``, and of the ``second`` if there is one, with a first axis of clients."""


def batches_of(data: Mapping[str, Any], second: Mapping[str, Any] | None) -> Batches:
    batches = {('batch', 'x'): data['input'], ('batch', 'y'): data['class_id']}
    if second is not None:
        batches |= {('second', 'x'): second['input'], ('second', 'y'): second['class_id']}
    if not all(isinstance(tensor, Tensor) for tensor in batches.values()):
        raise Unsupported("a sample's input or target is not a tensor")
    return batches


def equal_runs(values: Iterable[Any]) -> Iterator[tuple[slice, Any]]:
    start = 0
    for value, alike in itertools.groupby(values):
        yield slice(start, start := start + len(list(alike))), value


def streamed(feeds: Sequence[Feed], second_feeds: Sequence[Feed], epoch: int) -> Iterator[tuple[slice, Batches]]:
    """``epoch`` counts from the one that the feeds would serve next."""

    def groups(of: Sequence[Feed]) -> Iterator[Any]:
        return itertools.chain.from_iterable(stacked_batches(of, of[0].next_epoch + epoch))

    seconds = groups(second_feeds) if second_feeds else None
    for rows, data in groups(feeds):
        batches = batches_of(data, next(seconds)[1] if seconds else None)
        for run, offset in equal_runs(row - index for index, row in enumerate(rows)):
            part = batches if run == slice(0, len(rows)) else {path: x[run] for path, x in batches.items()}
            yield slice(run.start + offset, run.stop + offset), part


def repeats_its_samples(feed: Feed) -> bool:
    """Whether every epoch has the very same samples. A user's dataset may be random, so it is never assumed to."""
    return reads_in_blocks(feed.root) and not (feed.augments and feed.root.transform.draws)


class Resident:
    """All the samples of feeds that repeat them, one client's after another's; it knows which of them a batch holds."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds, self.sizes = feeds, [len(feed.dataset) for feed in feeds]
        self._starts = np.cumsum([0, *self.sizes])
        whole = [Feed(x.dataset, len(x.dataset), 0, train=False, device=x.device, dtype=x.dtype) for x in feeds]
        groups = [data for _, data in next(stacked_batches(whole, 0))]
        self.inputs, self._targets = (_end_to_end([data[key] for data in groups]) for key in ('input', 'class_id'))
        self.positions = self.places = torch.empty(0)
        """The latest batches: ``[clients, batch]`` positions among the client's samples, and rows of ``inputs``."""

    def runs(self, among: slice = slice(0, None)) -> Iterator[tuple[slice, int, slice]]:
        """The clients of each size, counted within ``among``; that size; and their rows of ``inputs``."""
        starts = self._starts[among.start :]
        for rows, size in equal_runs(self.sizes[among]):
            yield rows, size, slice(int(starts[rows.start]), int(starts[rows.stop]))

    def steps(self, epoch: int) -> Iterator[tuple[slice, Batches]]:
        """As ``streamed``."""
        order = np.zeros((len(self.sizes), max(self.sizes)), np.int64)
        for rows, size, _ in self.runs():
            keys = np.array([feed.order_key(feed.next_epoch + epoch) for feed in self._feeds[rows]], np.uint64)
            order[rows, :size] = permutations(keys, size) if self._feeds[0].shuffle else np.arange(size)
        both = torch.from_numpy(np.stack([order, order + self._starts[:-1, None]]))
        positions, places = both.to(self.inputs.device, non_blocking=True)
        for step, sizes in enumerate(itertools.zip_longest(*(feed.sizes for feed in self._feeds), fillvalue=0)):
            start = step * self._feeds[0].batch_size
            for rows, size in equal_runs(sizes):
                if size:
                    self.positions = positions[rows, start : start + size]
                    self.places = places[rows, start : start + size].flatten()
                    x, y = (
                        all_.index_select(0, self.places).unflatten(0, (-1, size))
                        for all_ in (self.inputs, self._targets)
                    )
                    yield rows, {('batch', 'x'): x, ('batch', 'y'): y}


def _end_to_end(stacks: list[Tensor]) -> Tensor:
    return stacks[0].flatten(0, 1) if len(stacks) == 1 else torch.cat([stack.flatten(0, 1) for stack in stacks])
