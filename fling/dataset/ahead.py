"""An epoch of a user's samples, read as they are needed or, if that is slow, ahead of training in other processes.

A block's samples are read in order from a seed of its own, so they are the same wherever and whenever that happens.
A clock therefore decides only who reads. Whatever goes wrong in a loader process, this one reads on in its place.
"""

import contextlib
import functools
import math
import os
import pickle
import sys
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from fling.dataset.forked import Forked
from fling.dataset.samples import GENERATORS, content, needs_gradient, outline, parts_of
from fling.dataset.transforms.chain import random_transforms
from fling.utils.console import notice
from fling.utils.streams import generators_kept, get_generators, seed_everything, set_generators

_TRIAL_SAMPLES = 8
_SLOW_SECONDS = 1e-4
"""A sample that is read faster than this is hardly cheaper to receive from a loader."""
_SECONDS_A_LOADER = 0.05
"""The reading that pays for a fork. The pages that training then has to copy cost as much as a second one."""
_LARGE_PROCESS_BYTES = 2**31
"""Beyond this size, a fork's cost grows with the process."""
_MAX_LOADERS = 8
_VALUES_AHEAD, _MAX_STEPS_AHEAD = 2**23, 32
"""What one loader may hold ready; two steps if those are larger."""
_PATIENCE_SECONDS = 10

_refused: weakref.WeakSet[type] = weakref.WeakSet()


class Block:
    """Rows of a dataset that are read in order, from one seeding of the global generators, which it does not keep."""

    def __init__(self, dataset: Any, rows: np.ndarray, seed: int, augment: bool) -> None:
        self.dataset, self.rows, self.seed, self.augment = dataset, rows, seed, augment
        self.items: list[Any] = []
        self._paused: tuple[Any, ...] | None = None

    def read(self, stop: int) -> None:
        """Have the first ``stop`` samples. ``pause`` must follow if anything else draws before the rest are read."""
        if not self.items:
            seed_everything(self.seed)
        elif self._paused:
            set_generators(self._paused)
            self._paused = None
        with random_transforms(self.augment):
            self.items += [self.dataset[row] for row in self.rows[len(self.items) : stop].tolist()]

    def pause(self) -> None:
        self._paused = get_generators()

    def take(self, start: int, stop: int) -> list[Any]:
        """A batch's samples. After its last batch, the block holds none."""
        items = self.items[start:stop]
        if stop == len(self.rows):
            self.items, self._paused = [], None
        return items


Step = Sequence[tuple[Block, int, int]]
"""The batches that are needed at once: each one's block, and where in that it starts and stops."""


class _Trial(NamedTuple):
    """What reading a few samples has shown."""

    seconds: float
    """Of the quickest one, since a busy machine only ever adds time."""
    busy: float
    """The share of that time for which it needed a processor."""
    from_disk: bool


def read_steps(steps: Sequence[Step]) -> Iterator[list[list[Any]]]:
    """For each step, the samples of each of its batches."""
    first, done = steps[0][0][0], 0
    with generators_kept():
        trial = _try(first) if _may_read_ahead(steps) else None
        count = _loaders_for(steps, trial) if trial else 0
        if not count:
            first.read(len(first.rows))
        else:
            first.pause()
    if trial and count:
        done, objection = yield from _read_ahead(steps, trial, count)
        if objection:
            yield _read_here(steps[done])  # An error of the dataset itself comes up here, with its own traceback.
            done += 1
            _refused.add(type(first.dataset))
            notice(f'{type(first.dataset).__name__} is not read ahead of training, because {objection}.')
    yield from map(_read_here, steps[done:])


def _read_here(step: Step) -> list[list[Any]]:
    if unread := [block for block, _, _ in step if len(block.items) < len(block.rows)]:
        with generators_kept():
            for block in unread:
                block.read(len(block.rows))
    return [block.take(start, stop) for block, start, stop in step]


def _wish(dataset: Any) -> bool | None:
    return getattr(dataset, 'read_ahead', None)


def _may_read_ahead(steps: Sequence[Step]) -> bool:
    """A trial vouches for one dataset only, so a cohort whose clients each have their own is read in place."""
    dataset = steps[0][0][0].dataset
    return (
        sys.platform == 'linux'
        and _wish(dataset) is not False
        and type(dataset) not in _refused
        and len(steps) + len(steps[0]) > 2
        and all(block.dataset is dataset for block, _, _ in steps[0])
    )


def _try(block: Block) -> _Trial | None:
    """Read and time the block's first samples; ``None`` as soon as one is quick."""
    seconds, busy, disk = [], [], _blocks_from_disk()
    for stop in range(1, min(_TRIAL_SAMPLES, len(block.rows)) + 1):
        start, used = time.perf_counter(), time.thread_time()
        block.read(stop)
        busy.append(time.thread_time() - used)
        seconds.append(time.perf_counter() - start)
        if seconds[-1] < _SLOW_SECONDS and not _wish(block.dataset):
            return None
    return _Trial(min(seconds), min(busy) / min(seconds), _blocks_from_disk() > disk)


def _blocks_from_disk() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


@functools.cache
def _usable_cores() -> int:
    import loky

    return loky.cpu_count()


def _idle_cores() -> int:
    running = int(Path('/proc/loadavg').read_text().split()[3].partition('/')[0])
    return max(0, min(_usable_cores() - 1, (os.cpu_count() or 1) - running))


def _loaders_for(steps: Sequence[Step], trial: _Trial) -> int:
    """Reading that computes gets a loader for each idle core. Reading that waits gets enough to fill this core too.

    With n loaders the epoch takes about reading / n + price * n, which is least at the root of reading / price.
    """
    blocks = {block for step in steps for block, _, _ in step}
    price = _SECONDS_A_LOADER * max(1, psutil.Process().memory_info().rss / _LARGE_PROCESS_BYTES)
    paid_for = int(trial.seconds * sum(len(block.rows) for block in blocks) / price)
    useful = 0
    if paid_for > 1:
        useful = _idle_cores() if trial.busy > 0.75 else math.ceil((_idle_cores() + 1) / max(trial.busy, 0.01))
    best = max(2, math.isqrt(paid_for))
    return max(min(best, useful, len(blocks), _MAX_LOADERS), bool(_wish(steps[0][0][0].dataset)))


def _read_ahead(
    steps: Sequence[Step], trial: _Trial, count: int
) -> Generator[list[list[Any]], None, tuple[int, str | None]]:
    """As ``read_steps``, from loaders that take the blocks in turn. Returns the steps done, and why not all."""
    first, done = steps[0][0][0], 0
    blocks = dict.fromkeys(block for step in steps for block, _, _ in step)
    owners = {block: place % count for place, block in enumerate(blocks)}
    samples = sum(stop - start for _, start, stop in steps[0])
    ahead = min(max(2, _VALUES_AHEAD * count // (samples * outline(first.dataset)[0])), _MAX_STEPS_AHEAD)
    patience = _PATIENCE_SECONDS + 20 * trial.seconds * max(samples, _TRIAL_SAMPLES)

    checker = min(1, count - 1)  # All loaders are alike, and training waits for the first one's samples soonest.

    def share(owner: int) -> Iterator[Any]:
        if owner == checker:
            yield _objection(first, trial)
        for step in steps:
            if parts := [part for part in step if owners[part[0]] == owner]:
                yield [_read_part(*part) for part in parts]

    with contextlib.ExitStack() as stack:
        try:
            loaders = [stack.enter_context(contextlib.closing(Forked(share(each), ahead))) for each in range(count)]
            objection = loaders[checker].receive(patience)
            for step in () if objection else steps:
                shares = {each: iter(loaders[each].receive(patience)) for each in {owners[part[0]] for part in step}}
                yield [next(shares[owners[block]]) for block, _, _ in step]
                done += 1
        except Exception:
            objection = 'it failed or got stuck in a loader process'
    return done, objection


def _read_part(block: Block, start: int, stop: int) -> list[Any]:
    if stop > len(block.items):
        block.read(stop)
        block.pause()
    return block.take(start, stop)


def _objection(tried: Block, trial: _Trial) -> str | None:
    """In a loader, read the trial's samples again: why it may not stand in for its parent, if it may not.

    A generator of the dataset's own that is seldom heeded would pass unnoticed, so their states are compared too.
    """
    expected, generators = content(tried.items), parts_of(tried.dataset, GENERATORS)
    again, states = (
        Block(tried.dataset, tried.rows[: len(tried.items)], tried.seed, tried.augment),
        pickle.dumps(generators),
    )
    with generators_kept():
        second = _try(again)
        again.read(len(again.rows))
    if pickle.dumps(generators) != states or content(again.items) != expected:
        return 'its samples depend on what it has read before, or on a random generator of its own'
    if needs_gradient(again.items):
        return 'its samples take gradients'
    quicker = not second or 4 * second.seconds < trial.seconds
    return 'it caches what it reads' if quicker and not trial.from_disk and not _wish(tried.dataset) else None
