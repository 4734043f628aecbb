"""Which engine a run uses, and how a round's clients are cut into chunks.

Both affect the last bits of a result, so both follow from the job and the sample counts alone: never from a clock or
from the number of workers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fling.engine.job import Job
from fling.engine.oversight import Unsupported
from fling.utils.errors import ConfigError

if TYPE_CHECKING:
    from fling.engine.cohort.cost import Cost

_HEAVY_STEP_FLOPS = 2e9
"""On a CPU, a step this large spends its time on arithmetic, and stacking it saves nothing."""
_HEAVY_TILED_FLOPS = 3e8
"""Nor with this much in convolutions that the loop engine computes with fewer multiplications."""
_MAX_FILTER_BYTES = 3 * 2**20
"""Nor if each client's convolutions have so many weights that few clients' fit in the cache."""
_MAX_STEP_BYTES = 2**26
_MAX_DEVICE_STEP_BYTES = 2**29
_OPERATOR_FLOPS = 5e4
"""What an operator costs one client of a stack apart from its arithmetic."""
_CHUNK_FLOPS = 6e9
"""Work enough to pay for a chunk's recording and for the sum that it sends back."""
_GOOD_WIDTH = 12
"""Clients enough to share the fixed cost of a stacked step."""
_MAX_STACKS_A_CHUNK = 8
_MAX_CHUNK_CLIENTS = 256
_CHUNK_BYTES = 2**28
"""An algorithm may ask for the weights of a chunk's clients all at once."""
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


def choose(job: Job, requested: str) -> Plan:
    """The engine for jobs like ``job``, which is left as it was. ``requested`` is auto or cohort."""
    on_cpu, filters = job.feed.device.type == 'cpu', [job.weights[name] for name in job.trainable]
    if requested == 'auto' and on_cpu and sum(each.nbytes for each in filters if each.dim() > 2) > _MAX_FILTER_BYTES:
        return Plan('loop', 'the convolutions have too many weights to gain from stacking', 1)
    from fling.engine.cohort.cost import cost_of

    try:
        cost = cost_of(job)
    except Unsupported as refusal:
        if requested == 'cohort':
            raise ConfigError(f"learn.engine: 'cohort' cannot run this: {refusal}; use 'auto' or 'loop'") from refusal
        return Plan('loop', f'the cohort engine cannot run this: {refusal}', 1)
    steps = len(job.feed) * (job.epochs if job.train else 1)
    if requested == 'auto' and (objection := _objection(cost, on_cpu)):
        return Plan('loop', objection, 1)
    worthwhile = math.ceil(_CHUNK_FLOPS / max(1, steps * (cost.flops + cost.operators * _OPERATOR_FLOPS)))
    wanted = max(worthwhile, min(cost.width, _GOOD_WIDTH)) if on_cpu else cost.width
    width = min(wanted, _MAX_STACKS_A_CHUNK * cost.width, _MAX_CHUNK_CLIENTS, 1 + _CHUNK_BYTES // job.weights.nbytes)
    reason = "learn.engine is 'cohort'" if requested == 'cohort' else f'stacking pays for steps of {_size(cost)}'
    return Plan('cohort', reason, width, cost.pooled)


def _objection(cost: 'Cost', on_cpu: bool) -> str | None:
    """Why stacking would not be faster, if it would not."""
    if cost.recurrent:
        return 'recurrent layers gain nothing from stacking'
    if on_cpu and (cost.flops > _HEAVY_STEP_FLOPS or cost.tiled_flops > _HEAVY_TILED_FLOPS):
        return f'steps of {_size(cost)} are too large to gain from stacking'
    if cost.peak_bytes > (_MAX_STEP_BYTES if on_cpu else _MAX_DEVICE_STEP_BYTES):
        return 'a step takes too much memory to gain from stacking'
    return None


def _size(cost: 'Cost') -> str:
    return f'{cost.flops / 1e6:,.1f} MFLOP'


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
