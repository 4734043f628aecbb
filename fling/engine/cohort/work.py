"""Counts the arithmetic of a program."""

import math
from collections.abc import Collection

from fling.engine.backends.cpu.convolution import suits_winograd
from fling.engine.backends.cpu.narrow import convolve, convolve_and_pool, convolve_backward
from fling.engine.backends.cpu.narrow.layer import Layer
from fling.engine.cohort.graph import Node
from fling.engine.cohort.linear import product
from fling.engine.cohort.program import Program
from fling.engine.cohort.rules import aten

_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
_FEW_ROWS = 128
"""With no more, much of a product's time goes to reading the weights from memory."""


def flops_of(program: Program) -> int:
    """Of the products and convolutions in one client's step."""
    values = program.graph.inputs | program.graph.outputs
    updates = [pair for terms in program.terms.values() for _, *pair in terms.products]
    work = sum(math.prod(values[left].shape) * values[right].shape[1] for left, right in updates)
    return 2 * (work + sum(map(_multiply_adds, program.graph.nodes)))


def shared_flops_of(program: Program, frozen: Collection[str]) -> int:
    """Of the products with frozen weights in which a client has few rows. A stack joins all its clients' in one."""
    weights = {value for path, value in program.graph.inputs.items() if path[0] == 'weights' and path[1] in frozen}
    shared = (node for node in program.graph.nodes if node.op is product and node.args[1] in weights)
    return 2 * sum(_multiply_adds(node) for node in shared if node.args[0].shape[0] <= _FEW_ROWS)


def volume_flops_of(program: Program) -> int:
    """Of the convolutions along three axes."""
    return 2 * sum(_multiply_adds(x) for x in program.graph.nodes if x.op in _CONVOLUTIONS and len(x.args[0].shape) > 4)


def tiled_flops_of(program: Program) -> int:
    return 2 * sum(map(_multiply_adds, filter(_tiled, program.graph.nodes)))


def _tiled(node: Node) -> bool:
    """Whether the loop engine would compute it by Winograd's method."""
    if node.op in (convolve, convolve_backward):
        layer = node.args[0]
        return suits_winograd((layer.outputs, layer.inputs, *layer.kernel), layer.stride)
    if node.op not in _CONVOLUTIONS:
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
        weights = layer.groups * layer.outputs * layer.inputs * math.prod(layer.kernel)
        return passes * image.shape[0] * weights * math.prod(layer.result)
    return 0
