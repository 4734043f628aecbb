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
from fling.dataset.batches import Loader, epoch_keys
from fling.dataset.stacking import stacked_batches
from fling.engine.job import as_batch
from fling.engine.plan import Unsupported
from fling.engine.trees import Path
from fling.utils.streams import permutations

Batches = dict[Path, Tensor]
"""The tensors of the ``batch``, and of the ``second`` if there is one, with a first axis of clients.

A key whose values are no tensors has a path that ends in ``None``, and the targets in their place.
"""


class _NotStacked:
    """Stands for such a key while a step is recorded. Using it in any way ends the recording."""

    def refuse(self, *_: Any) -> Any:
        raise Unsupported('the step reads a key of the batch whose values are not tensors')

    __len__ = __iter__ = __getitem__ = __eq__ = __bool__ = __repr__ = refuse


def batches_of(data: Mapping[str, Any], second: Mapping[str, Any] | None) -> Batches:
    batches: Batches = {}
    for which, each in (('batch', data), ('second', second))[: 1 if second is None else 2]:
        for key, value in as_batch(each or {}).items():
            if isinstance(value, Tensor):
                batches[which, key] = value
            elif key != 'y' and type(value) is dict and all(isinstance(x, Tensor) for x in value.values()):
                batches |= {(which, key, name): x for name, x in value.items()}
            elif key in ('x', 'y'):
                raise Unsupported("a sample's input or target is not a tensor")
            else:
                batches[which, key, None] = batches[which, 'y']
    return batches


def one_client(batches: Batches, place: int, samples: int | None = None) -> dict[str, Any]:
    """A client's ``batch`` and ``second`` as the hooks get them, or just their first ``samples``."""
    trees: dict[str, Any] = {'batch': {}, 'second': {}}
    for (which, key, *inner), stacked in batches.items():
        tensor = stacked[place, :samples]
        if inner == [None]:
            trees[which][key] = _NotStacked()
        else:
            trees[which][key] = trees[which].get(key, {}) | {inner[0]: tensor} if inner else tensor
    return trees | {'second': trees['second'] or None}


def equal_runs(values: Iterable[Any]) -> Iterator[tuple[slice, Any]]:
    start = 0
    for value, alike in itertools.groupby(values):
        yield slice(start, start := start + len(list(alike))), value


def streamed(
    loaders: Sequence[Loader], second_loaders: Sequence[Loader], epoch: int
) -> Iterator[tuple[slice, Batches]]:
    """``epoch`` counts from the one that the loaders would serve next."""

    def groups(of: Sequence[Loader]) -> Iterator[Any]:
        return itertools.chain.from_iterable(stacked_batches(of, of[0].next_epoch + epoch))

    seconds = groups(second_loaders) if second_loaders else None
    for rows, data in groups(loaders):
        second_rows, second = next(seconds, ([], None)) if seconds else (rows, None)
        if second_rows != rows:
            raise Unsupported('the second batches differ in shape from the first')
        batches = batches_of(data, second)
        if rows[-1] - rows[0] < len(rows):  # They ascend, so there is no gap.
            yield slice(rows[0], rows[-1] + 1), batches
            continue
        for run, offset in equal_runs(row - index for index, row in enumerate(rows)):
            yield slice(run.start + offset, run.stop + offset), {path: x[run] for path, x in batches.items()}


def repeats_its_samples(loader: Loader) -> bool:
    """Whether every epoch has the very same samples. A user's dataset may be random, so it is never assumed to."""
    return reads_in_blocks(loader.root) and not (loader.alter or (loader.augments and loader.root.transform.draws))


def orders(loaders: Sequence[Loader], epoch: int) -> np.ndarray:
    """A row for each loader, of its samples' positions in the order in which that epoch serves them."""
    sizes = [len(loader.dataset) for loader in loaders]
    order = np.zeros((len(sizes), max(sizes, default=0)), np.int64)
    for rows, size in equal_runs(sizes):
        keys = epoch_keys(loaders[rows], loaders[0].next_epoch + epoch)[:, 0]
        order[rows, :size] = permutations(keys, size) if loaders[0].shuffle else np.arange(size)
    return order


class StackedSamples:
    """All the samples of loaders that repeat them, client after client. It knows which of them a batch holds."""

    def __init__(self, loaders: Sequence[Loader]) -> None:
        self._loaders, self.sizes = loaders, [len(loader.dataset) for loader in loaders]
        self._starts = np.cumsum([0, *self.sizes])
        whole = [Loader(x.dataset, len(x.dataset), 0, train=False, device=x.device, dtype=x.dtype) for x in loaders]
        groups = [data for _, data in next(stacked_batches(whole, 0))]
        self.inputs, self._targets = (_end_to_end([data[key] for data in groups]) for key in ('input', 'class_id'))
        self.positions = self.places = torch.empty(0)
        """The latest batches: ``[clients, batch]`` positions among the client's samples, and rows of ``inputs``."""

    def runs(self, among: slice = slice(0, None)) -> Iterator[tuple[slice, int, slice]]:
        """The clients of each size, counted within ``among``; that size; and their rows of ``inputs``."""
        starts = self._starts[among.start :]
        for rows, size in equal_runs(self.sizes[among]):
            yield rows, size, slice(int(starts[rows.start]), int(starts[rows.stop]))

    def steps(self, epoch: int, unread: Mapping[int, bool]) -> Iterator[tuple[slice, Batches]]:
        """As ``streamed``. Where ``unread`` is true of a batch size, the inputs are not gathered, and are NaN."""
        order = orders(self._loaders, epoch)
        both = torch.from_numpy(np.stack([order, order + self._starts[:-1, None]]))
        positions, places = both.to(self.inputs.device, non_blocking=True)
        for step, sizes in enumerate(itertools.zip_longest(*(loader.sizes for loader in self._loaders), fillvalue=0)):
            start = step * self._loaders[0].batch_size
            for rows, size in equal_runs(sizes):
                if size:
                    self.positions = positions[rows, start : start + size]
                    self.places = places[rows, start : start + size].flatten()
                    y = self._targets.index_select(0, self.places).unflatten(0, (-1, size))
                    if unread.get(size):
                        x = self.inputs.new_full((), torch.nan).expand(*y.shape[:2], *self.inputs.shape[1:])
                    else:
                        x = self.inputs.index_select(0, self.places).unflatten(0, (-1, size))
                    yield rows, {('batch', 'x'): x, ('batch', 'y'): y}


def _end_to_end(stacks: list[Tensor]) -> Tensor:
    return stacks[0].flatten(0, 1) if len(stacks) == 1 else torch.cat([stack.flatten(0, 1) for stack in stacks])
