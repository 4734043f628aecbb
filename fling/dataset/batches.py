"""``Loader``: one client's batches.

An epoch's order and each sample's random transforms are functions of (seed, epoch, position) alone, so the result
does not depend on how the samples are cut into blocks or on which other clients are read at the same time.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from fling.dataset.base import Source, reads_in_blocks
from fling.dataset.blocks import Block, read_blocks
from fling.dataset.collate import Collator, outline
from fling.dataset.samples import Batch, recall
from fling.dataset.shard import Shard
from fling.dataset.stores import self_write, watched
from fling.utils.devices import sent_to
from fling.utils.streams import child, children, derive, permutations, seeded

_BLOCK_VALUES = 2**18
"""The numbers in a block of samples: enough to pay for the calls, few enough to stay in the processor's cache."""
_DEVICE_BLOCK_VALUES = 2**24
_BLOCKS_AHEAD = 4


class Loader:
    """A data loader: the batches of one dataset or shard. Each pass over it is the next epoch.

    A batch is a dict of ``input`` (a tensor, or a dict of tensors), ``class_id`` (the targets) and the samples' other
    keys, each with a first axis of samples.

    Args:
        dataset: A shard, or any map-style dataset.
        batch_size: The most samples in a batch, but for ``merge_single``.
        seed: With the epoch's number, it fixes the order of the samples and their random transforms.
        train: ``False`` turns random transforms off. A batch whose inputs differ in shape and have no mask is then
            split by shape instead of being padded.
        shuffle: By default the same as ``train``.
        device: Where the batches are put.
        dtype: The type of floating inputs and targets.
        merge_single: Join a last batch of one sample to the batch before it, as batch normalisation needs.

    Attributes:
        next_epoch: The number of the epoch that iterating gives next.

    Example:
        >>> samples = [(torch.ones(3), label) for label in range(5)]
        >>> [batch['class_id'].tolist() for batch in Loader(samples, 3, seed=0, train=False)]
        [[0, 1, 2], [3, 4]]
    """

    alter: Callable[[Batch], Batch] | None = None
    """Changes each batch, as a faulty client does. It is called with the global generators seeded."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int,
        *,
        train: bool = True,
        shuffle: bool | None = None,
        device: str | torch.device = 'cpu',
        dtype: torch.dtype = torch.float32,
        merge_single: bool = False,
    ) -> None:
        self.dataset, self.batch_size, self.seed, self.train = dataset, batch_size, seed, train
        self.shuffle = train if shuffle is None else shuffle
        self.device, self.dtype, self.merge_single = torch.device(device), dtype, merge_single
        self.next_epoch = 0

    @property
    def sizes(self) -> list[int]:
        """The sizes of one epoch's batches, before any is split by shape."""
        full, rest = divmod(len(self.dataset), self.batch_size)
        if rest == 1 and full and self.merge_single:
            return [self.batch_size] * (full - 1) + [self.batch_size + 1]
        return [self.batch_size] * full + [rest] * (rest > 0)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        self.next_epoch += 1
        return self.epoch(self.next_epoch - 1)

    @property
    def root(self) -> Any:
        """The whole dataset behind the shard."""
        return vars(self.dataset)['dataset'] if type(self.dataset) is Shard else self.dataset

    @property
    def augments(self) -> bool:
        """Whether random transforms are on."""
        return self.train and (type(self.dataset) is not Shard or self.dataset.train)

    def indices(self) -> np.ndarray:
        """The rows of ``root`` that are read."""
        return self.dataset.indices if type(self.dataset) is Shard else np.arange(len(self.dataset))

    def _key(self, epoch: int, purpose: int) -> int:
        """One entry of ``epoch_keys``."""
        return child(child(self.seed, 0), 2 * epoch + purpose)

    def _rows(self, epoch: int) -> np.ndarray:
        rows = self.indices()
        return rows[permutations(self._key(epoch, 0), len(rows))] if self.shuffle else rows

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """The batches of that epoch, which are the same whenever they are asked for."""
        batches = self._unaltered(epoch)
        return batches if self.alter is None else (self.altered(x, epoch, step) for step, x in enumerate(batches))

    def altered(self, batch: Batch, *place: int) -> Batch:
        """The batch after ``alter``, whose random numbers are seeded by ``place``."""
        if self.alter is None:
            return batch
        with seeded(self.seed, 'alter', *place):
            return self.alter(batch)

    def _unaltered(self, epoch: int) -> Iterator[Batch]:
        root, sizes = self.root, self.sizes
        if not sizes:
            return iter(())
        if not reads_in_blocks(root):
            return self._collated(epoch)
        keys = children(self._key(epoch, 1), sum(sizes)) if self.augments and root.transform.draws else None
        return read_batches(root, self._rows(epoch), keys, sizes, self.device, self.dtype)

    def first_batch(self) -> Batch:
        """The first batch of epoch 0. It reads no other samples of a user's dataset, and starts no worker."""
        if reads_in_blocks(self.root):
            return next(self.epoch(0))
        return self.altered(self.collator()(*self.blocks(0)[0].first().read())[0], 0, 0)

    def collator(self) -> Collator:
        """What makes a batch of a user's samples."""
        return Collator(self.root, self.device, self.dtype, self.train)

    def blocks(self, epoch: int) -> list[Block]:
        """An epoch of a user's dataset, in the parts that are each read from one seed."""
        root, rows, blocks = self.root, self._rows(epoch).tolist(), []
        for start, _, sizes in _spans(self.sizes, _BLOCK_VALUES // outline(root)[0]) if rows else ():
            batches = [rows[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=start))]
            blocks.append(Block(root, batches, derive(self.seed, 'samples', epoch, start), self.augments))
        return blocks

    def _collated(self, epoch: int) -> Iterator[Batch]:
        collate = self.collator()
        whole = recall(self.dataset, 'caches') is not None  # The server's. Clients' shards have a guard of their own.
        with watched(self.root, None, lambda _: self_write(self.root)) if whole else contextlib.nullcontext():
            for samples in itertools.chain.from_iterable(read_blocks(self.blocks(epoch))):
                yield from collate(samples)


Feed = Loader  # The name that the manual of 0.3.0 gives it.


def epoch_keys(loaders: Sequence[Loader], epoch: int) -> np.ndarray:
    """``[loaders, 2]``: the RNG keys of that epoch's shuffle, and of its random transforms."""
    return children(children(np.array([int(x.seed) % 2**64 for x in loaders], np.uint64), 1)[:, 0], 2, 2 * epoch)


def _spans(sizes: list[int], limit: int) -> Iterator[tuple[int, int, list[int]]]:
    """Runs of whole batches of about ``limit`` samples: where each starts and stops, and its batches' sizes."""
    start = stop = first = 0
    for last, size in enumerate(sizes, 1):
        stop += size
        if stop - start >= limit or last == len(sizes):
            yield start, stop, sizes[first:last]
            start, first = stop, last


def _ahead(
    load: Callable[..., Iterable[Batch]], blocks: Iterable[tuple[Any, ...]], threads: int
) -> Iterator[Iterable[Batch]]:
    """``load`` of each block, in order, computed on other threads a few blocks before it is needed."""
    pool = ThreadPoolExecutor(threads, 'fling-decode')
    pending: collections.deque[Future[Iterable[Batch]]] = collections.deque()
    try:
        for block in blocks:
            pending.append(pool.submit(load, *block))
            if len(pending) > _BLOCKS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_batches(
    root: Source, rows: np.ndarray, keys: np.ndarray | None, sizes: list[int], device: torch.device, dtype: torch.dtype
) -> Iterator[Batch]:
    """``rows`` of a built-in dataset, in consecutive batches of the given sizes."""
    where = torch.device('cpu') if root.streams else device

    def load(start: int, stop: int, inner: list[int]) -> Iterable[Batch]:
        inputs = root.block(rows[start:stop], None if keys is None else keys[start:stop], where, dtype)
        targets = torch.from_numpy(root.targets[rows[start:stop]])
        if targets.is_floating_point():
            targets = targets.to(dtype)
        if device.type != 'cpu':
            inputs, targets = sent_to(inputs, device), sent_to(targets, device)
        pairs = zip(inputs.split_with_sizes(inner), targets.split_with_sizes(inner), strict=True)
        return [{'input': x, 'class_id': y} for x, y in pairs]

    values = _BLOCK_VALUES if where.type == 'cpu' else _DEVICE_BLOCK_VALUES
    blocks = _spans(sizes, values // root.sample_size)
    loaded = _ahead(load, blocks, root.threads) if root.streams else itertools.starmap(load, blocks)
    return itertools.chain.from_iterable(loaded)
