"""Changes to a recorded step that keep its mathematics and make it cheaper, or fit, to stack.

Each says what must hold of every reader of a value that it changes. Where that does not hold, it leaves the step alone.
"""

import collections
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.cohort.graph import Graph, Node, Value, substitute, values_in
from fling.engine.cohort.linear import product
from fling.engine.cohort.rules import aten, is_pointwise, one_by_one
from fling.engine.trees import Path

POOL, UNPOOL = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default


class Terms(NamedTuple):
    """A matrix's gradient as a sum, so that SGD can apply it without forming it. Paths name a step's outputs."""

    products: list[tuple[float, Path, Path]]
    """``(c, left, right)`` stands for ``c * left.T @ right``, with one row of each per sample."""
    own: float
    """The multiple of the matrix itself."""
    others: list[tuple[float, Path]]


class Editor:
    """A graph that knows where each value comes from and goes to."""

    def __init__(self, graph: Graph) -> None:
        graph.prune()
        self.graph = graph
        self.sources = {value: node for node in graph.nodes for value in node.outs if value}
        self.users: dict[Value, list[Node | None]] = collections.defaultdict(list)
        """``None`` stands for an output."""
        for node in graph.nodes:
            for value in values_in(node.args):
                self.users[value].append(node)
        for value in graph.outputs.values():
            self.users[value].append(None)

    def source(self, value: Any, op: Any) -> Node | None:
        node = self.sources.get(value) if isinstance(value, Value) else None
        return node if node is not None and node.op is op else None

    def like(self, value: Value, **changes: Any) -> Value:
        return self.graph.new_value(*value._replace(**changes)[1:])

    def without_transposes(self, value: Value) -> tuple[Value, bool]:
        transposed = False
        while node := self.source(value, aten.t.default):
            value, transposed = node.args[0], not transposed
        return value, transposed


def find_products(graph: Graph) -> None:
    """Make every matrix product a ``product`` that names its right side as that is stored.

    No value changes. ``addmm`` is taken only if it adds one whole row, and neither side has a factor.
    """
    editor = Editor(graph)
    for index, node in enumerate(graph.nodes):
        if node.op is aten.mm.default:
            bias, left, right = None, *node.args
        elif node.op is aten.addmm.default and node.args[3:] == (1, 1) and node.args[0].shape == node.args[2].shape[1:]:
            bias, left, right = node.args[:3]
        else:
            continue
        graph.nodes[index] = Node(product, (left, *editor.without_transposes(right), bias), node.outs)


def pool_before_relu(graph: Graph, after: Any = None) -> None:
    """max_pool(relu(x)) is relu(max_pool(x)), which leaves the ReLU and its gradient a fraction of the entries.

    The indices change in windows without a positive entry, and the gradient between the two layers is no longer formed.
    So the only reader of the indices may be the pool's backward pass, and the only reader of that pass the ReLU's,
    which gives such windows no gradient. Nothing but these three may read the ReLU's result.

    With an operator, this is done only ``after`` that one.
    """
    editor = Editor(graph)
    changes: dict[int, list[Node]] = {}
    for pool in graph.nodes:
        relu = pool.op is POOL and editor.source(pool.args[0], aten.relu.default)
        if not relu or (after and not editor.source(relu.args[0], after)):
            continue
        x, rectified, (pooled, places) = relu.args[0], pool.args[0], pool.outs
        assert pooled is not None and places is not None
        others: list[Any] = [node for node in editor.users[rectified] if node is not pool]
        if others:
            if [node and node.op for node in others] != [UNPOOL, aten.threshold_backward.default]:
                continue
            unpool, mask = others
            between = unpool.outs[0]
            if unpool.args[1:] != (*pool.args, places) or mask.args != (between, rectified, 0):
                continue
            if editor.users[places] != [unpool] or editor.users[between] != [mask]:
                continue
            masked = editor.like(pooled)
            changes[id(mask)] = [
                Node(mask.op, (unpool.args[0], pooled, 0), (masked,)),
                Node(unpool.op, (masked, x, *unpool.args[2:]), mask.outs),
            ]
        elif editor.users[places]:
            continue
        raw = editor.like(pooled)
        changes[id(pool)] = [Node(pool.op, (x, *pool.args[1:]), (raw, places)), Node(relu.op, (raw,), (pooled,))]
    graph.nodes = [new for node in graph.nodes for new in changes.get(id(node), [node])]


def widen_indices(graph: Graph) -> None:
    """Our max-pools give 32-bit indices, and our backward passes trust that each index lies in its window.

    So the two are paired only if a pool's indices have no reader but its own backward pass. Any other reader gets
    64 bits, and a backward pass with the indices of anything else is left to torch.
    """
    editor, nodes = Editor(graph), []

    def undoes_its_pool(node: Node | None) -> bool:
        pool = node and node.op is UNPOOL and editor.source(node.args[-1], POOL)
        if not (node and pool):
            return False
        return node.args[2:] == (*pool.args[1:], pool.outs[1]) and node.args[1].shape == pool.args[0].shape

    for node in graph.nodes:
        foreign = node.op is UNPOOL and not undoes_its_pool(node)
        nodes.append(node._replace(op=functools.partial(one_by_one, node)) if foreign else node)
        places = node.outs[1] if node.op is POOL else None
        if places and not all(map(undoes_its_pool, editor.users[places])):
            narrow = editor.like(places)
            nodes[-1:] = node._replace(outs=(node.outs[0], narrow)), Node(Tensor.long, (narrow,), (places,))
    graph.nodes = nodes


def split_gradients(graph: Graph) -> dict[str, Terms]:
    """Replace each gradient that is a sum with matrix products in it by the terms of that sum.

    A partial sum is taken apart only if it has no other reader, and its parts have its shape and type. The optimizer
    reads the terms while it updates one weight after another, and after the step's writes. So a term names an input
    only if neither changes that input. Any other is an output, which the caller copies if it is a view of one.
    """
    editor, found = Editor(graph), {}
    changing = {('weights', path[1]) if path[0] == 'gradient' else path for path in graph.outputs}
    inputs = {value: path for path, value in graph.inputs.items() if path not in changing}

    def as_output(value: Value) -> Path:
        path = inputs.get(value, ('term', value.id))
        if path[0] == 'term':
            graph.outputs[path] = value
        return path

    for path, gradient in list(graph.outputs.items()):
        if path[0] != 'gradient' or len(gradient.shape) != 2:
            continue
        weight = graph.inputs['weights', path[1]]
        products, others = _expand(editor, gradient, 1.0)
        if products and weight.dtype == gradient.dtype:
            del graph.outputs[path]
            found[path[1]] = Terms(
                [(scale, as_output(left), as_output(right)) for scale, left, right in products],
                sum(scale for scale, value in others if value == weight),
                [(scale, as_output(value)) for scale, value in others if value != weight],
            )
    return found


def _expand(editor: Editor, value: Value, scale: float) -> tuple[list[Any], list[tuple[float, Value]]]:
    """``scale * value`` as products and other terms. What is needed elsewhere anyway stays whole."""
    node = editor.sources.get(value)
    if node is None or len(editor.users[value]) > 1:
        return [], [(scale, value)]
    if node.op is product and not node.args[2] and node.args[3] is None:
        left, transposed = editor.without_transposes(node.args[0])
        if transposed:
            return [(scale, left, node.args[1])], []
    if node.op is aten.t.default:
        products, others = _expand(editor, node.args[0], scale)
        if not others:
            return [(each, right, left) for each, left, right in products], []
        if (inner := editor.source(node.args[0], aten.t.default)) and len(editor.users[node.args[0]]) == 1:
            return _expand(editor, inner.args[0], scale)
    parts = _linear_parts(node)
    if not parts or not all(_is_term(part, value, scale * factor) for factor, part in parts):
        return [], [(scale, value)]
    expanded = [_expand(editor, part, scale * factor) for factor, part in parts]
    return [term for terms, _ in expanded for term in terms], [term for _, terms in expanded for term in terms]


def _is_term(part: Any, whole: Value, factor: float) -> bool:
    return isinstance(part, Value) and part[1:] == whole[1:] and math.isfinite(factor)


def _linear_parts(node: Node) -> list[tuple[float, Any]]:
    if node.op in (aten.add.Tensor, aten.sub.Tensor):
        return [(1.0, node.args[0]), (node.args[2] if node.op is aten.add.Tensor else -node.args[2], node.args[1])]
    if node.op in (aten.mul.Tensor, aten.mul.Scalar) and isinstance(node.args[1], int | float):
        return [(node.args[1], node.args[0])]
    return [(-1.0, node.args[0])] if node.op is aten.neg.default else []


def count_multiplications(graph: Graph, names: list[str]) -> dict[str, int]:
    """Those of the weights that serve as the right side of products and as nothing else, and how often they do.

    Only these can be held in a low-rank form. A weight that is an output, or a term of a gradient, has another reader.
    """
    editor, counts = Editor(graph), {}
    for name in names:
        weight = graph.inputs['weights', name]
        users = editor.users[weight]
        if all(node and node.op is product and weight not in (node.args[0], node.args[3]) for node in users):
            counts[name] = len(users)
    return counts


def find_sample_readers(graph: Graph, terms: dict[str, Terms]) -> set[str]:
    """Those of the weights in ``terms`` that multiply the batch's inputs as they are, one row for each sample."""
    editor, batch = Editor(graph), graph.inputs.get(('batch', 'x'))
    values = graph.inputs | graph.outputs

    def is_samples(value: Value) -> bool:
        rows = value.shape[0]
        while node := editor.source(value, aten.view.default):
            value = node.args[0]
        return value == batch and rows == value.shape[0]

    return {
        name
        for name, gradient in terms.items()
        if all(is_samples(values[right]) for _, _, right in gradient.products)
        and all(node and node.args[2] and is_samples(node.args[0]) for node in editor.users[values['weights', name]])
    }


def align_pointwise(graph: Graph) -> None:
    """Spell out broadcasting and type promotion, which an axis of clients would change: no tensor is 0-d any more.

    A 0-d tensor counts for less in promotion, so operands of several types are converted to the one that torch
    computes in: the result's, or for a comparison that of the two together. Booleans promote alike at any rank.
    """
    editor, nodes = Editor(graph), []

    def aligned(value: Value, dtype: torch.dtype | None, result: Value) -> Value:
        shape = (1,) * (len(result.shape) - len(value.shape)) + value.shape
        dtype = value.dtype if dtype is None or value.dtype is torch.bool else dtype
        if value[1:] == (shape, dtype, result.device):
            return value
        converted = graph.new_value(shape, dtype, result.device)
        if value in graph.constants:
            graph.constants[converted] = graph.constants[value].to(result.device, dtype).view(shape)
        else:
            nodes.append(Node(_align, (value, shape, result.device, dtype), (converted,)))
        return converted

    for node in editor.graph.nodes:
        if is_pointwise(node.op):
            result = node.outs[0]
            assert result is not None
            numeric = [value for value in values_in(node.args) if value.dtype is not torch.bool]
            dtype = None
            if len({value.dtype for value in numeric}) > 1:
                examples = [torch.empty((1,) * len(value.shape), dtype=value.dtype) for value in numeric]
                dtype = torch.result_type(*examples[:2]) if result.dtype is torch.bool else result.dtype
            node = node._replace(
                args=substitute(node.args, Value, functools.partial(aligned, dtype=dtype, result=result))
            )
        nodes.append(node)
    graph.nodes = nodes


def _align(x: Tensor, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return x.view(x.shape[0], *shape).to(device, dtype)
