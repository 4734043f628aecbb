"""A run's plan: its engine, the chunks that clients are cut into, and the errors that call for a slower one.

The engine and the chunks affect the last bits of a result, so they follow from the job and the sample counts alone:
never from a clock or from the number of workers.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fling.utils.errors import FlingError

_MAX_LOOP_CHUNKS = 64
_LOOP_CHUNK_SAMPLES = 500


@dataclass(frozen=True)
class Plan:
    engine: str
    """``'plain'``, ``'loop'`` or ``'cohort'``."""
    reason: str
    width: int
    """A full chunk of the cohort engine has from this many to twice as many clients; 1 for the loop engine."""
    scores_alone: bool = False
    """Whether the cohort engine is the faster one even for scoring one model."""
    local: bool = False
    """Whether all clients must run in the driver's process."""
    in_order: bool = False
    """Whether they pass state to each other. No work can then be done twice, so nothing is left that needs an audit."""
    replays: bool = True
    """Whether the loop engine may speed up the calls of the model in steps that may be any Python."""


def cut(sizes: Sequence[int], plan: Plan, training: bool = True) -> list[list[int]]:
    """The positions in ``sizes`` for each chunk, ascending; the heaviest chunk comes first.

    Clients of like size share a chunk, since they stay in step for longest. The plain engine keeps the given order.
    """
    if not len(sizes):
        return []
    samples = np.maximum(np.asarray(sizes, dtype=np.int64), 1)
    if not training and samples.sum() < 2 * _LOOP_CHUNK_SAMPLES and len(sizes) <= plan.width:
        count = 1  # Scoring so few small clients takes less time than handing half of them to a worker.
    elif plan.engine == 'cohort':
        wanted = len(sizes) / plan.width
        count = 2 * math.ceil(wanted / 2) if wanted > 16 else max(2, 2 ** math.floor(math.log2(wanted)))
    else:
        count = min(_MAX_LOOP_CHUNKS, 2 * math.ceil(samples.sum() / _LOOP_CHUNK_SAMPLES / 2))
    if plan.engine == 'plain' or plan.in_order:
        return [chunk.tolist() for chunk in np.split(np.arange(len(sizes)), _bounds(samples, min(count, len(sizes))))]
    order = np.argsort(-samples, kind='stable')
    chunks = np.split(order, _bounds(samples[order], min(count, len(sizes))))
    if plan.engine == 'cohort':  # many small clients beside a few large ones still have to fit in memory
        chunks = [part for chunk in chunks for part in np.array_split(chunk, math.ceil(len(chunk) / (4 * plan.width)))]
    return [sorted(chunk.tolist()) for chunk in sorted(chunks, key=lambda chunk: -samples[chunk].sum())]


def _bounds(loads: np.ndarray, count: int) -> list[int]:
    """Where to cut ``loads`` into ``count`` runs, each with about its share of what the earlier ones left."""
    totals, bounds, start = np.concatenate([[0], np.cumsum(loads)]), [], 0
    for left in range(count, 1, -1):
        goal = totals[start] + (totals[-1] - totals[start]) / left
        stop = int(np.searchsorted(totals, goal))
        stop -= bool(goal - totals[stop - 1] < totals[stop] - goal)
        start = min(max(stop, start + 1), len(loads) - left + 1)
        bounds.append(start)
    return bounds


class Unsupported(Exception):
    """A fast path cannot take a job, which is left as it was. The text says why."""


class Demotion(FlingError):
    """The work must be done again on a slower engine, and the run must stay there. The text says why."""

    engine = 'plain'
    in_order = False


class OutOfTurn(Demotion):
    """Clients cannot be taken through their work together: each must finish before the next starts."""

    engine = 'loop'


class NotReplayable(Demotion):
    """A step's code has used a call of the model in a way that only torch's own call allows."""

    engine = 'loop'


class SharedStateError(OutOfTurn):
    """Clients pass state to each other, so they must run in the order of their ids, in one process."""

    in_order = True


@dataclass
class Supervisor:
    """What the run asks of the engines during one chunk of clients, and what they report back."""

    plain: bool = False
    must_stack: bool = False
    """Whether every training job is to be stacked, even where that is slower."""
    audit: bool = False
    template: Any = None
    """The run's model, if calls of its copies may be replayed."""
    reads_module: bool = True
    """Whether the clients' code may look at ``self.model``."""
    check: Callable[[], None] = lambda: None
    """Raises ``OutOfTurn`` if code that ran out of its turn has changed what other clients can see."""
    unchecked: bool = False
    """Whether a client's own code has run since the last ``check``."""
    notes: dict[str, None] = field(default_factory=dict)
    audited: set[Hashable] = field(default_factory=set)
    """The kinds of job that have been audited."""
    admitted: dict[Hashable, Any] = field(default_factory=dict)
    """What has come of admitting each form of call of the model."""
    secret: Any = None
    """Under ``learn.privacy``, what the clients' noise comes from."""

    def note(self, text: str) -> None:
        """Have the run's log say that a fast path was not taken."""
        self.notes[text] = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: contextvars.ContextVar[Supervisor] = contextvars.ContextVar('supervisor')


def supervisor() -> Supervisor:
    return _CURRENT.get(None) or Supervisor()
