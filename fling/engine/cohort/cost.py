"""What a job's step consists of, for choosing an engine without timing anything."""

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
from fling.engine.trees import job_columns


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
