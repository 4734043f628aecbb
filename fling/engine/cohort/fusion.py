"""Finds the runs of operators in a recorded step that one compiled kernel can take the place of."""

import math

import torch

from fling import jit
from fling.engine.backends.cpu import narrow, scores
from fling.engine.backends.cpu.narrow import planar
from fling.engine.backends.cpu.narrow.layer import THROUGH_POOL
from fling.engine.backends.cpu.pooling import Window
from fling.engine.cohort.graph import Graph, Node, Value
from fling.engine.cohort.images import window_of
from fling.engine.cohort.rewrite import POOL, UNPOOL, Editor
from fling.engine.cohort.rules import MEAN, aten
from fling.utils.torch_internals import aten_op

_HALVING = Window((2, 2), (2, 2), (0, 0))
_SOFTMAX, _SOFTMAX_BACKWARD = aten_op('_log_softmax.default'), aten_op('_log_softmax_backward_data.default')
_Changes = dict[int, Node | None]
"""What takes the place of the node of each ``id``, if anything."""


def use_narrow_kernels(graph: Graph) -> None:
    """Give small convolutions to the kernels for them, together with the max-pool and the ReLU after them.

    A convolution is fused with a 2x2 pool, and its backward pass with any pool's, only if the tensor between the two
    has no other reader. ``widen_indices`` must have run, so that all indices left are those of the pool itself.
    """
    editor = Editor(graph)
    graph.nodes = [_narrow(editor, node) or node for node in graph.nodes]
    editor = Editor(graph)
    for index, node in enumerate(graph.nodes):
        conv = node.op is POOL and editor.source(node.args[0], narrow.convolve)
        if conv and conv.args[0].is_ordinary and len(editor.users[node.args[0]]) == 1 and window_of(node) == _HALVING:
            graph.nodes[index] = Node(narrow.convolve_and_pool, conv.args, node.outs)
    editor, changes = Editor(graph), _Changes()
    for node in graph.nodes:
        changes |= _with_relu(editor, node) if node.op is narrow.convolve_and_pool else {}
    _replace(graph, changes)


def _replace(graph: Graph, changes: _Changes) -> None:
    graph.nodes = [new for node in graph.nodes if (new := changes.get(id(node), node))]


def _narrow(editor: Editor, node: Node) -> Node | None:
    if node.op is aten.convolution.default:
        return _forward(node)
    return _backward(editor, node) if node.op is aten.convolution_backward.default else None


def _forward(conv: Node) -> Node | None:
    x, weight, bias, *options = conv.args
    layer = narrow.Layer.of(x, weight, options)
    return layer and Node(narrow.convolve, (layer, x, weight, bias), conv.outs)


def _backward(editor: Editor, node: Node) -> Node | None:
    g, x, weight, _, *options, wanted = node.args
    small, unpool = narrow.Layer.of(x, weight, options), editor.source(g, UNPOOL)
    layer = narrow.Layer.of(x, weight, options, THROUGH_POOL)
    if unpool and len(editor.users[g]) == 1 and layer and layer.is_ordinary:
        grads, winners = unpool.args[0], unpool.args[-1]
        if small and not wanted[0] and window_of(unpool) == _HALVING and planar.suits(layer, x.dtype):
            return Node(planar.filter_gradient, (layer, grads, winners, x, wanted), node.outs)
        if 3 * math.prod(grads.shape) <= math.prod(g.shape) and layer.fits_in_strips(x.dtype):
            return Node(narrow.unpool_and_convolve, (layer, grads, winners, x, weight, wanted), node.outs)
    return small and Node(narrow.convolve_backward, (small, g, x, weight, wanted), node.outs)


def _with_relu(editor: Editor, pool: Node) -> _Changes:
    """The winners then tell which cells the ReLU has zeroed, so all their readers must be kernels that know this.

    Each must also get its gradient through that same ReLU, and the pool's result may have no reader but the ReLU.
    """
    raw, winners = pool.outs
    relu, *others = editor.users[raw] or [None]  # type: ignore[index]
    if others or not relu or relu.op is not aten.relu.default:
        return {}
    changes = {id(pool): Node(pool.op, (*pool.args, True), (relu.outs[0], winners)), id(relu): None}
    for back in editor.users[winners]:  # type: ignore[index]
        if not back or back.op not in (narrow.unpool_and_convolve, planar.filter_gradient):
            return {}
        mask = editor.source(back.args[1], aten.threshold_backward.default)
        if not mask or mask.args[1:] != (relu.outs[0], 0):
            return {}
        changes[id(back)] = back._replace(args=(back.args[0], mask.args[0], *back.args[2:]))
    return changes


def use_scoring_kernels(graph: Graph) -> None:
    """For a mean cross-entropy and an accuracy over few classes."""
    editor, changes = Editor(graph), _Changes()
    for node in graph.nodes:
        changes |= _cross_entropy(editor, node) if node.op is aten.nll_loss_forward.default else {}
        changes |= _accuracy(editor, node) if node.op is aten.div.Tensor else {}
    _replace(graph, changes)


def _are_few_classes(logits: Value, dim: int | None, targets: Value) -> bool:
    one_target_each = (targets.shape, targets.dtype) == (logits.shape[:1], torch.int64)
    if len(logits.shape) != 2 or dim not in (1, -1) or not one_target_each:
        return False
    return logits.shape[0] > 0 < logits.shape[1] <= scores.MAX_CLASSES and jit.supports(logits.dtype, logits.device)


def _cross_entropy(editor: Editor, loss: Node) -> _Changes:
    """The gradient is computed along with the loss, so the factor that comes back to the loss must be a constant.

    The count of targets may have no reader but the loss's backward pass, and that none but the softmax's. The
    log-probabilities stay for whoever else reads them.
    """
    logs, targets, weight, reduction, ignored = loss.args
    softmax = editor.source(logs, _SOFTMAX)
    plain_mean = weight is None and reduction == MEAN
    if not (softmax and plain_mean and _are_few_classes(softmax.args[0], softmax.args[1], targets)):
        return {}
    readers = editor.users[loss.outs[1]]  # type: ignore[index]
    if not readers:
        return {id(loss): Node(scores.cross_entropy, (softmax.args[0], targets, ignored, None), (loss.outs[0], None))}
    back, *others = readers
    if others or not back or back.op is not aten.nll_loss_backward.default:
        return {}
    if back.args[0] not in editor.graph.constants or back.args[1:] != (*loss.args, loss.outs[1]):
        return {}
    last, *others = editor.users[back.outs[0]]  # type: ignore[index]
    if others or not last or last.op is not _SOFTMAX_BACKWARD or last.args[:3] != (back.outs[0], logs, softmax.args[1]):
        return {}
    args = softmax.args[0], targets, ignored, float(editor.graph.constants[back.args[0]])
    return {id(loss): Node(scores.cross_entropy, args, (loss.outs[0], last.outs[0])), id(back): None, id(last): None}


def _accuracy(editor: Editor, share: Node) -> _Changes:
    """For ``(logits.argmax(1) == targets).sum(dtype=float64) / (targets != ignored).sum()``.

    The kernel breaks ties as ``argmax`` does. It also gives the count, in the place of the node that did, so the
    logits must have been computed by then. The targets must not be broadcast.
    """
    hits, count = (editor.source(x, aten.sum.default) for x in share.args)
    equal = hits and hits.args[1] is torch.float64 and editor.source(hits.args[0], aten.eq.Tensor)
    counted = count and count.args[1] is None and editor.source(count.args[0], aten.ne.Scalar)
    best = equal and editor.source(equal.args[0], aten.argmax.default)
    if not (equal and count and counted and best) or best.args[2] or equal.args[1] != counted.args[0]:
        return {}
    logits, (targets, ignored), order = best.args[0], counted.args, [id(node) for node in editor.graph.nodes]
    late = logits in editor.sources and order.index(id(editor.sources[logits])) > order.index(id(count))
    readers = [node for node in editor.users[share.args[1]] if node and node.op is aten.div.Tensor]
    usable = type(ignored) is int and _are_few_classes(logits, best.args[1], targets)
    if late or readers[0] is not share or not usable:
        return {}
    return {id(count): Node(scores.accuracy, (logits, targets, ignored), (*share.outs, *count.outs)), id(share): None}
