"""Reading a user's dataset in blocks of batches: in place or, if that is slow, in a ``DataLoader``'s worker processes.

Each block is read from a seed of its own, so its samples are the same wherever and whenever that happens. A clock
therefore decides only who reads. Whatever goes wrong in a worker, this process reads on in its place.
"""

import contextlib
import contextvars
import math
import os
import subprocess
import sys
import time
import warnings
import weakref
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from fling.dataset.samples import Format, as_sample, content, format_of, map_values, recall
from fling.dataset.stores import GENERATORS, parts_of
from fling.dataset.transforms.chain import random_transforms
from fling.utils.console import notice
from fling.utils.forking import leave_parent
from fling.utils.pickling import Codec
from fling.utils.streams import generators_kept, seed_started

_SLOW_SECONDS = 1e-4
"""A sample that is read faster than this is hardly cheaper to receive from a worker."""
_SECONDS_A_WORKER = 0.1
"""The reading that pays for starting a process."""
_MAX_WORKERS = 8
_PATIENCE_SECONDS = 10

_refused: weakref.WeakSet[type] = weakref.WeakSet()


class Block(NamedTuple):
    """Consecutive batches, which are read in order from one seeding of the global generators."""

    dataset: Any
    batches: list[list[int]]
    """The rows of each."""
    seed: int
    augment: bool

    def read(self, form: Format | None = None) -> list[Any]:
        """Each batch as a list of samples, or as the dict that the dataset's own ``collate`` makes of them."""
        dataset, form = self.dataset, form or format_of(self.dataset)
        with generators_kept(), random_transforms(self.augment):
            seed_started(self.seed)
            if form.collate:
                return [as_sample(form.collate([dataset[row] for row in rows]), form) for rows in self.batches]
            bare = form.input_key is None and form.target_key is None  # then most samples need no call
            return [
                [x if bare and type(x) is dict and 'input' in x and 'class_id' in x else as_sample(x, form) for x in xs]
                for xs in ((dataset[row] for row in rows) for rows in self.batches)
            ]

    def first(self) -> 'Block':
        """Its first batch alone."""
        return self._replace(batches=self.batches[:1])

    @property
    def size(self) -> int:
        return sum(map(len, self.batches))


def read_blocks(blocks: Sequence[Block]) -> Iterator[list[Any]]:
    """What each block's ``read`` gives, in order. The first is read in place, and timed."""
    start, busy = _own_clock(), time.thread_time()
    first = blocks[0].read()
    seconds, busy, done = _own_clock() - start, time.thread_time() - busy, 1
    workers = _workers_for(blocks, seconds / blocks[0].size, busy / max(seconds, 1e-9))
    expected = content(first[:1]) if workers else None
    yield first
    if workers:
        done, objection = yield from _read_ahead(blocks, workers, expected, _PATIENCE_SECONDS + 20 * seconds)
        if objection:
            yield from map(Block.read, blocks[done : done + 1])  # An error of the dataset's own comes up here.
            done += 1
            _refused.add(type(blocks[0].dataset))
            notice(f'{type(blocks[0].dataset).__name__} is not read ahead of training, because {objection}.')
    dataset, form = blocks[0].dataset, format_of(blocks[0].dataset)
    yield from (block.read(form if block.dataset is dataset else None) for block in blocks[done:])


def _own_clock() -> float:
    """Seconds, not counting this thread's waits for a core: on a busy machine, more readers would not help."""
    with contextlib.suppress(OSError):
        return time.perf_counter() - int(Path('/proc/thread-self/schedstat').read_bytes().split()[1]) / 1e9
    return time.perf_counter()


def _workers_for(blocks: Sequence[Block], seconds: float, busy: float) -> int:
    """Reading that computes gets a worker for each idle core. Reading that waits gets enough to fill this core too.

    ``seconds`` is what a sample took, and ``busy`` the share of that for which it needed a processor.
    """
    dataset = blocks[0].dataset
    wish = getattr(dataset, 'read_ahead', None)
    if wish is False or len(blocks) < 2 or sys.platform != 'linux' or type(dataset) in _refused:
        return 0
    paid_for = int(seconds * sum(block.size for block in blocks[1:]) / _SECONDS_A_WORKER)
    if not wish and (seconds < _SLOW_SECONDS or paid_for < 2 or recall(dataset, 'caches')):
        return 0
    unshareable = (*GENERATORS, subprocess.Popen, Connection)
    if any(block.dataset is not dataset for block in blocks) or parts_of(dataset, unshareable):
        return 0
    running = int(Path('/proc/loadavg').read_bytes().split()[3].partition(b'/')[0])
    idle = max(0, min(len(os.sched_getaffinity(0)) - 1, (os.cpu_count() or 1) - running))
    useful = idle if busy > 0.75 else math.ceil((idle + 1) / max(busy, 0.01))
    return max(min(max(2, math.isqrt(paid_for)), useful, len(blocks) - 1, _MAX_WORKERS), bool(wish))


def _read_ahead(
    blocks: Sequence[Block], workers: int, expected: Any, patience: float
) -> Generator[list[Any], None, tuple[int, str | None]]:
    """Yields all blocks but the first, whose first batch a worker has to repeat. Returns how many are done, and why."""
    threads, context, done = torch.get_num_threads(), contextvars.copy_context(), 1

    def read(block: Block) -> bytes:
        """Read with the parent's thread count, for the same rounding. After a fork, that needs a new thread."""
        pool = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
        with pool, contextlib.suppress(Exception):
            batches = pool.submit(context.run, block.read).result()
            map_values(_refuse_gradient, batches)
            return Codec().dumps(batches)  # As tensors, each sample would travel in a file of its own.
        return b''  # This fails to load. An error that the DataLoader raised would keep its workers alive.

    try:
        with warnings.catch_warnings():  # about more workers than cores, and about forking a process with threads
            warnings.simplefilter('ignore')
            options: dict[str, Any] = {'collate_fn': read, 'timeout': patience}
            options |= {'worker_init_fn': lambda _: leave_parent()}
            options |= {'num_workers': workers, 'multiprocessing_context': 'fork', 'generator': torch.Generator()}
            todo: Any = [blocks[0].first(), *blocks[1:]]
            results = map(Codec().loads, DataLoader(todo, batch_size=None, **options))
        if content(next(results)) != expected:
            return done, 'its samples depend on what it has read before, or on a random generator of its own'
        for batches in results:
            yield batches
            done += 1
    except Exception:
        return done, 'it failed or got stuck in a worker process'
    return done, None


def _refuse_gradient(value: Any) -> None:
    if getattr(value, 'requires_grad', False):
        raise ValueError('a gradient cannot flow back from another process')
