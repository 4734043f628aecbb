"""Chooses between the loop and the cohort engine by counting what a step consists of, without timing anything."""

import math
from typing import NamedTuple

from fling.engine.backends.cpu.convolution import suits_winograd
from fling.engine.backends.cpu.narrow import convolve, convolve_and_pool
from fling.engine.backends.cpu.narrow.layer import Layer
from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.engine import kind_of, stack_width
from fling.engine.cohort.graph import Node
from fling.engine.cohort.linear import product
from fling.engine.cohort.rules import aten
from fling.engine.job import Job
from fling.engine.plan import Plan, Unsupported
from fling.engine.trees import job_columns
from fling.utils.errors import ConfigError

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


class Cost(NamedTuple):
    flops: int
    """Of the products and convolutions in one client's step."""
    operators: int
    recurrent: bool
    """Whether the step has a fused recurrent layer, which is run client by client."""
    width: int
    """How many clients would step together."""
    tiled_flops: int
    """The part of ``flops`` that the loop engine would reduce by Winograd's method."""
    peak_bytes: int
    pooled: bool
    """Whether a convolution runs fused with its max-pool."""


def choose(job: Job, requested: str) -> Plan:
    """The engine for jobs like ``job``, which is left as it was. ``requested`` is auto or cohort."""
    on_cpu, filters = job.loader.device.type == 'cpu', [job.weights[name] for name in job.trainable]
    if requested == 'auto' and on_cpu and sum(each.nbytes for each in filters if each.dim() > 2) > _MAX_FILTER_BYTES:
        return Plan('loop', 'the convolutions have too many weights to gain from stacking', 1)
    try:
        cost = cost_of(job)
    except Unsupported as refusal:
        if requested == 'cohort':
            raise ConfigError(f"learn.engine: 'cohort' cannot run this: {refusal}; use 'auto' or 'loop'") from refusal
        return Plan('loop', f'the cohort engine cannot run this: {refusal}', 1)
    steps = len(job.loader) * (job.epochs if job.train else 1)
    if requested == 'auto' and (objection := _objection(cost, on_cpu)):
        return Plan('loop', objection, 1)
    worthwhile = math.ceil(_CHUNK_FLOPS / max(1, steps * (cost.flops + cost.operators * _OPERATOR_FLOPS)))
    wanted = max(worthwhile, min(cost.width, _GOOD_WIDTH)) if on_cpu else cost.width
    width = min(wanted, _MAX_STACKS_A_CHUNK * cost.width, _MAX_CHUNK_CLIENTS, 1 + _CHUNK_BYTES // job.weights.nbytes)
    reason = "learn.engine is 'cohort'" if requested == 'cohort' else f'stacking pays for steps of {_size(cost)}'
    return Plan('cohort', reason, width, cost.pooled)


def _objection(cost: Cost, on_cpu: bool) -> str | None:
    """Why stacking would not be faster, if it would not."""
    if cost.recurrent:
        return 'recurrent layers gain nothing from stacking'
    if on_cpu and (cost.flops > _HEAVY_STEP_FLOPS or cost.tiled_flops > _HEAVY_TILED_FLOPS):
        return f'steps of {_size(cost)} are too large to gain from stacking'
    if cost.peak_bytes > (_MAX_STEP_BYTES if on_cpu else _MAX_DEVICE_STEP_BYTES):
        return 'a step takes too much memory to gain from stacking'
    return None


def _size(cost: Cost) -> str:
    return f'{cost.flops / 1e6:,.1f} MFLOP'


def cost_of(job: Job) -> Cost:
    """Raises ``Unsupported`` if the cohort engine cannot run ``job``."""
    kind_of(job, {})
    programs = ProgramCache([job])
    graph = programs.first.graph
    values = graph.inputs | graph.outputs
    updates = [pair for terms in programs.first.terms.values() for _, *pair in terms.products]
    work = sum(map(_multiply_adds, graph.nodes))
    work += sum(math.prod(values[left].shape) * values[right].shape[1] for left, right in updates)
    recurrent = any(word in str(node.op) for node in graph.nodes for word in ('_rnn', '_lstm', '_gru'))
    width = stack_width(programs, job, job_columns([job]))
    tiled = sum(map(_multiply_adds, filter(_tiled, graph.nodes)))
    pooled = any(node.op is convolve_and_pool for node in graph.nodes)
    return Cost(2 * work, len(graph.nodes), recurrent, width, 2 * tiled, programs.first.peak_bytes, pooled)


def _tiled(node: Node) -> bool:
    if node.op not in (aten.convolution.default, aten.convolution_backward.default):
        return False
    weight, _, stride = node.args[1:4] if node.op is aten.convolution.default else node.args[2:5]
    return suits_winograd(weight.shape, stride)


def _multiply_adds(node: Node) -> int:
    result = node.outs[0]
    if result and (node.op is product or node.op is aten.bmm.default):
        return math.prod(result.shape) * node.args[0].shape[-1]
    if result and node.op is aten.convolution.default:
        return math.prod(result.shape) * math.prod(node.args[1].shape[1:])
    if node.op is aten.convolution_backward.default:
        return math.prod(node.args[0].shape) * math.prod(node.args[2].shape[1:]) * sum(node.args[-1][:2])
    if isinstance(node.args[0], Layer):
        layer, image = node.args[:2]
        passes = 1 if node.op in (convolve, convolve_and_pool) else sum(node.args[-1][:2])
        return passes * image.shape[0] * layer.inputs * layer.outputs * math.prod((*layer.kernel, *layer.result))
    return 0
