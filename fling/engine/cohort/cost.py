"""Chooses between the loop and the cohort engine by counting what a step consists of, without timing anything."""

import math

from torch import nn

from fling.engine.backends import cpu
from fling.engine.backends.cpu.narrow import convolve, convolve_and_pool
from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.engine import kind_of, stack_width
from fling.engine.cohort.probe import why_nothing_stacks
from fling.engine.cohort.program import Program
from fling.engine.cohort.work import flops_of, shared_flops_of, tiled_flops_of, volume_flops_of
from fling.engine.job import Job
from fling.engine.modules import frozen_tensors
from fling.engine.plan import Plan, Unsupported
from fling.engine.trees import job_columns
from fling.utils.errors import ConfigError

_HEAVY_STEP_FLOPS = 2e9
"""On a CPU, a step this large spends its time on arithmetic, and stacking it saves nothing."""
_HEAVY_TILED_FLOPS = 3e8
"""Nor with this much in convolutions that the loop engine computes with fewer multiplications."""
_HEAVY_VOLUME_FLOPS = 5e7
"""Nor with this much in convolutions along three axes, which are slower when stacked."""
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


def choose(job: Job, requested: str) -> Plan:
    """The engine for jobs like ``job``, which is left as it was. ``requested`` is auto or cohort."""
    on_cpu, filters = job.loader.device.type == 'cpu', [job.weights[name] for name in job.trainable]
    if requested == 'auto' and on_cpu and sum(each.nbytes for each in filters if each.dim() > 2) > _MAX_FILTER_BYTES:
        return Plan('loop', 'the convolutions have too many weights to gain from stacking', 1)
    try:
        kind_of(job, {})
        programs = ProgramCache([job])
    except Unsupported as refusal:
        if requested != 'cohort':
            return Plan('loop', f'the cohort engine cannot run this: {refusal}', 1)
        if reason := why_nothing_stacks(job.loader.device):  # No change to the user's step would help.
            return Plan('loop', f"in this process not even torch's own layers can be stacked: {reason}", 1)
        raise ConfigError(f"learn.engine: 'cohort' cannot run this: {refusal}; use 'auto' or 'loop'") from refusal
    nodes, flops = programs.first.graph.nodes, flops_of(programs.first)
    repeated = programs.prefix.rest if programs.prefix and programs.prefix.lasting else programs.first
    size = f'steps of {flops_of(repeated) / 1e6:,.1f} MFLOP' + ' after a frozen body' * (repeated is not programs.first)
    if requested == 'auto':
        if _recurs_faster_alone(job):
            return Plan('loop', 'the recurrent layers gain nothing from stacking', 1)
        if on_cpu and _is_heavy(repeated, job):
            return Plan('loop', f'{size} are too large to gain from stacking', 1)
        if repeated.peak_bytes > (_MAX_STEP_BYTES if on_cpu else _MAX_DEVICE_STEP_BYTES):
            return Plan('loop', 'a step takes too much memory to gain from stacking', 1)
    steps, stack = len(job.loader) * job.passes, stack_width(programs, job, job_columns([job]))
    worthwhile = math.ceil(_CHUNK_FLOPS / max(1, steps * (flops + len(nodes) * _OPERATOR_FLOPS)))
    wanted = max(worthwhile, min(stack, _GOOD_WIDTH)) if on_cpu else stack
    width = min(wanted, _MAX_STACKS_A_CHUNK * stack, _MAX_CHUNK_CLIENTS, 1 + _CHUNK_BYTES // job.weights.nbytes)
    reason = "learn.engine is 'cohort'" if requested == 'cohort' else f'stacking pays for {size}'
    alone = repeated is not programs.first or any(node.op in (convolve, convolve_and_pool) for node in nodes)
    return Plan('cohort', reason, width, scores_alone=alone)


def _recurs_faster_alone(job: Job) -> bool:
    """cuDNN has a kernel for a whole sequence, and so has the loop engine for a large LSTM or GRU."""
    layers = [x for x in job.model.modules() if isinstance(x, nn.RNNBase)]
    if job.loader.device.type != 'cpu':
        return bool(layers)
    gated = [weight for x in layers if not isinstance(x, nn.RNN) for weight in x.parameters()]
    return cpu.suits(gated, job.loader.batch_size)


def _is_heavy(step: Program, job: Job) -> bool:
    own = flops_of(step) - shared_flops_of(step, frozen_tensors(job.model))
    return (
        own > _HEAVY_STEP_FLOPS
        or tiled_flops_of(step) > _HEAVY_TILED_FLOPS
        or volume_flops_of(step) > _HEAVY_VOLUME_FLOPS
    )
