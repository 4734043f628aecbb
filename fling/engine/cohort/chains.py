"""Fuses the norms, activations and pools between two convolutions into one kernel for each direction.

A value that only such operators read is never stored: each of its readers computes it again. So the backward pass
starts from a convolution's result, and the forward pass keeps nothing else of that size.
"""

import math
from typing import Any

from fling import jit
from fling.engine.backends.cpu import narrow
from fling.engine.backends.cpu.narrow import planar
from fling.engine.backends.cpu.narrow.layer import MAX_WIDTH
from fling.engine.backends.cpu.planes import fused, moments
from fling.engine.backends.cpu.planes.formula import Formula, Operand, Slot, takes
from fling.engine.backends.cpu.planes.moments import Norm
from fling.engine.backends.cpu.planes.pools import Pool
from fling.engine.backends.cpu.pooling import Window
from fling.engine.cohort.graph import Graph, Node, Value, is_aten, values_in
from fling.engine.cohort.rewrite import POOL, UNPOOL, Editor
from fling.engine.cohort.rules import aten, name_of
from fling.utils.torch_internals import aten_op

_MIN_PIXELS = 16
_MAX_STEPS = 8
"""Of a value that is not stored."""
_ADAPTIVE, _UNDO_ADAPTIVE = aten_op('_adaptive_avg_pool2d.default'), aten_op('_adaptive_avg_pool2d_backward.default')
_POOLS = POOL, aten.avg_pool2d.default, _ADAPTIVE
_UNPOOLS = UNPOOL, aten.avg_pool2d_backward.default, _UNDO_ADAPTIVE

_STEP, _UNPOOL, _POOL, _NORM_BACKWARD = _LINKS = 'step', 'unpool', 'pool', 'norm backward'
"""The operators of the nodes that chains are made of, while this rewrite lasts. A chain ends at the last two."""


def fuse(graph: Graph) -> None:
    """For the images that come from ``narrow.convolve``, in whose layout the kernels work.

    ``align_pointwise`` and ``widen_indices`` must have run. Every value that is left has the meaning that it had.
    """
    editor, in_planes, nodes = Editor(graph), set[Value | None](), list[Node]()
    for node in graph.nodes:
        reads_planes = not in_planes.isdisjoint(values_in(node.args))
        nodes += (reads_planes and _as_links(editor, node)) or [node]
        if _leaves_planes(node, reads_planes):
            in_planes.update(value for value in node.outs if value and len(value.shape) == 4)
    graph.nodes = nodes
    chains = _Chains(Editor(graph))
    graph.nodes = [new for node in graph.nodes if (new := chains.fused(node) if node.op in _LINKS else node)]


def _leaves_planes(node: Node, reads_planes: bool) -> bool:
    if node.op is narrow.convolve_and_pool:
        return planar.suits(node.args[0], node.args[1].dtype)
    return node.op is narrow.convolve or (reads_planes and 'convol' not in getattr(node.op, '__name__', ''))


def _suits(image: Value | None, *others: Any) -> bool:
    """Whether the kernels take such images, beside these arguments."""
    if not image or len(image.shape) != 4 or 0 in image.shape or not jit.supports(image.dtype, image.device):
        return False
    alike = all(each[2:] == image[2:] for each in values_in(others))
    return alike and math.prod(image.shape[2:]) >= _MIN_PIXELS and image.shape[3] <= MAX_WIDTH


def _as_links(editor: Editor, node: Node) -> list[Node] | None:
    if node.op in (aten.native_batch_norm.default, aten.native_group_norm.default):
        return _norm(editor, node)
    if node.op in (aten.native_batch_norm_backward.default, aten.native_group_norm_backward.default):
        return _norm_backward(node)
    if node.op in _POOLS and (pool := _pool(node.op, node.args[0], node.outs[0], node.args[1:])):
        return [Node(_POOL, (node.args[0], pool), node.outs)]
    if node.op in _UNPOOLS:
        (g, x, *options), winners = node.args[: -1 if node.op is UNPOOL else None], node.args[-1:] * (node.op is UNPOOL)
        pool = _pool(_POOLS[_UNPOOLS.index(node.op)], x, g, options)
        return pool and [Node(_UNPOOL, (pool, g, *winners), node.outs)]
    return _step(editor, node) if is_aten(node.op) else None


def _step(editor: Editor, node: Node) -> list[Node] | None:
    name, result = name_of(node.op), node.outs[0]
    if not takes(name, [None if type(arg) is Value else arg for arg in node.args]) or not _suits(result, node.args):
        return None
    assert result
    usable, args = (result.shape[2:], (1, 1)), []
    for arg in node.args:
        expansion = editor.source(arg, aten.expand.default)
        small = expansion and expansion.args[0]
        args.append(small if small and len(small.shape) == 4 and small.shape[2:] in usable else arg)
    fitting = all(value.shape[2:] in usable for value in values_in(tuple(args)))
    return [Node(_STEP, (name, *args), node.outs)] if fitting else None


def _pool(op: Any, x: Value, y: Any, options: Any) -> Pool | None:
    if not _suits(x, y):
        return None
    if op is _ADAPTIVE:
        axes = [divmod(side, cells or side + 1) for side, cells in zip(x.shape[2:], y.shape[2:], strict=True)]
        window = None if any(rest for _, rest in axes) else Window.of(x.shape[2:], [size for size, _ in axes])
    elif op is POOL:
        window = Window.of(x.shape[2:], *options)
    else:
        *sizes, ceil_mode, counts_padding, divisor = options
        window = None if ceil_mode or divisor is not None else Window.of(x.shape[2:], *sizes)
        window = window if window and (counts_padding or not any(window.padding)) else None
    pool = window and Pool(window, x.shape[2:], op is POOL)
    return pool if pool and y.shape == (*x.shape[:2], *pool.result) else None


def _norm(editor: Editor, node: Node) -> list[Node] | None:
    """A norm becomes ``(x - centre) * factor + shift``. In evaluation mode, nothing may read its empty statistics."""
    (x, weight, bias, *options), (y, *statistics) = node.args, node.outs
    if not (y and _suits(x, node.args, node.outs)):
        return None
    grouped = node.op is aten.native_group_norm.default
    tables = [editor.like(x, shape=(x.shape[0] if grouped else 1, x.shape[1], 1, 1)) for _ in range(3)]
    if grouped:
        if options[:2] != [*x.shape[:2]]:
            return None
        norm = Norm(x.shape[2:], x.shape[1] // options[3])
        first = Node(moments.moments, (norm, x, weight, bias, None, None, 0, options[4]), (*tables, *statistics))
    else:
        mean, variance, training, momentum, eps = options
        if (mean is None) != (variance is None) or (not training and any(editor.users[each] for each in statistics)):  # type: ignore[index]
            return None
        args = Norm(x.shape[2:], None), x, weight, bias, mean, variance, momentum, eps
        first = Node(moments.moments, args, (*tables, *statistics))
        first = first if training else Node(moments.fixed, (mean, variance, weight, bias, eps), tuple(tables))
    gap, (centre, factor, shift) = editor.like(y), tables
    return [
        first,
        Node(_STEP, ('sub.Tensor', x, centre, 1), (gap,)),
        Node(_STEP, ('addcmul', shift, gap, factor, 1), (y,)),
    ]


def _norm_backward(node: Node) -> list[Node] | None:
    if node.op is aten.native_group_norm_backward.default:
        g, x, mean, inverse, weight, batch, channels, _, groups, _ = node.args
        usual, size = x.shape[:2] == (batch, channels) and mean.shape == (batch, groups), channels // groups
    else:
        (g, x, weight, _, _, mean, inverse, usual, *_), size = node.args, None
    if not (usual and mean and inverse and g.shape == x.shape and _suits(x, node.args)):
        return None
    return [Node(_NORM_BACKWARD, (g, Norm(x.shape[2:], size), x, mean, inverse, weight), node.outs)]


class _Chains:
    """Takes the links in their order, and makes a kernel's node of each whose result has to be stored."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._unstored: dict[Value, Node] = {}

    def fused(self, link: Node) -> Node | None:
        if link.op is _POOL:
            x, pool = link.args
            formula, tensors = self._formula(x)
            return Node(fused.compute_and_pool, (formula, x.shape[:2], pool, *tensors), link.outs)
        if link.op is _NORM_BACKWARD:
            formula, tensors = self._formula(link.args[0])
            return Node(fused.norm_backward, (formula, *link.args[1:], *tensors), link.outs)
        result = link.outs[0]
        assert result
        self._unstored[result] = link
        formula, tensors = self._formula(result)
        if self._need_not_be_stored(result, formula):
            return None
        del self._unstored[result]
        return Node(fused.compute, (formula, result.shape[:2], *tensors), link.outs)

    def _need_not_be_stored(self, value: Value, formula: Formula) -> bool:
        """Several readers compute it again only if they would then read no more than if it were stored."""
        readers = self._editor.users[value]

        def can_compute_it(reader: Node | None) -> bool:
            if reader and reader.op is _STEP:
                return reader.outs[0].shape == value.shape  # type: ignore[union-attr]
            return reader is not None and reader.op in (_POOL, _NORM_BACKWARD) and value not in reader.args[1:]

        cheap = len(set(map(id, readers))) == 1 or sum(not each.uniform for each in formula.operands) <= 1
        return cheap and len(formula.steps) <= _MAX_STEPS and all(map(can_compute_it, readers))

    def _formula(self, result: Value) -> tuple[Formula, list[Value]]:
        """Also the tensors that it takes."""
        operands: dict[Value, tuple[Operand, tuple[Value, ...]]] = {}
        steps: dict[Value, Node] = {}

        def visit(value: Value) -> None:
            link = self._unstored.get(value)
            if link is None:
                operands[value] = Operand(uniform=value.shape[2:] == (1, 1)), (value,)
            elif link.op is _UNPOOL:
                operands[value] = Operand(pool=link.args[0]), link.args[1:]
            elif value not in steps:
                for arg in values_in(link.args):
                    visit(arg)
                steps[value] = link

        visit(result)
        slots = {value: Slot(place) for place, value in enumerate([*operands, *steps])}
        calls = [(name, tuple(slots.get(arg, arg) for arg in args)) for _, (name, *args), *_ in steps.values()]
        formula = Formula(result.shape[2:], tuple(operand for operand, _ in operands.values()), tuple(calls))
        return formula, [tensor for _, tensors in operands.values() for tensor in tensors]
