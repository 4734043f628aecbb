"""Turns the sequences of a step with ``Conv1d`` layers into images of one row, which the stacked kernels are for."""

from typing import Any

from fling.engine.cohort.graph import Graph, Node, Value, substitute, values_in
from fling.engine.cohort.rules import aten, is_pointwise

_GEOMETRY = {aten.convolution.default: 3, aten.convolution_backward.default: 4}
"""The place of the stride, after which come the padding, the dilation, a flag and the output's padding."""
_NORMS = {
    *(aten.native_batch_norm.default, aten.native_batch_norm_backward.default),
    *(aten.native_group_norm.default, aten.native_group_norm_backward.default),
}
_RESHAPES = {aten.view.default, aten.unsqueeze.default, aten.squeeze.dim}


def as_images(graph: Graph) -> None:
    """For convolutions on a CPU, and for the norms and pointwise operators that their results pass through.

    No value changes: each sequence becomes a view of its image, and is pruned if only such operators read it. torch
    pools a sequence as an image anyway.
    """
    images: dict[Value, Value] = {}
    renamed: dict[Value, Value] = {}
    nodes: list[Node] = []

    def new_image(sequence: Value) -> Value:
        return graph.new_value(_image_shape(sequence), sequence.dtype, sequence.device)

    def image_of(x: Value) -> Value:
        if len(x.shape) == 3 and x not in images:
            images[x] = new_image(x)
            nodes.append(Node(aten.view.default, (x, images[x].shape), (images[x],)))
        return images.get(x, x)

    if not any(map(_convolves_sequences, graph.nodes)):
        return
    for node in graph.nodes:
        node = node._replace(args=substitute(node.args, Value, lambda x: renamed.get(x, x)))
        if _convolves_sequences(node) or _follows(node, images):
            outs = tuple(new_image(x) if x and len(x.shape) == 3 else x for x in node.outs)
            nodes.append(Node(node.op, _with_two_axes(node.op, substitute(node.args, Value, image_of)), outs))
            for sequence, image in zip(node.outs, outs, strict=True):
                if sequence and image and image is not sequence:
                    images[sequence] = image
                    nodes.append(Node(aten.view.default, (image, sequence.shape), (sequence,)))
            continue
        nodes.append(node)
        if node.op in _RESHAPES and (result := node.outs[0]):
            if (source := node.args[0]) in images and result.shape == images[source].shape:
                renamed[result] = images[source]
            elif len(result.shape) == 3 and source.shape == _image_shape(result):
                images[result] = source
    graph.nodes = nodes


def _image_shape(sequence: Value) -> tuple[int, ...]:
    return *sequence.shape[:2], 1, sequence.shape[2]


def _convolves_sequences(node: Node) -> bool:
    return node.op in _GEOMETRY and len(node.args[0].shape) == 3 and node.args[0].device.type == 'cpu'


def _follows(node: Node, images: dict[Value, Value]) -> bool:
    """A matrix would be broadcast along other axes of an image than of a sequence."""
    if not any(x in images for x in values_in(node.args)):
        return False
    if node.op in _NORMS:
        return len(node.args[0].shape) == 3
    return is_pointwise(node.op) and all(len(x.shape) in (0, 1, 3) for x in values_in(node.args))


def _with_two_axes(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    given = list(args)
    for place, down in ((0, 1), (1, 0), (2, 1), (4, 0)) if op in _GEOMETRY else ():
        given[_GEOMETRY[op] + place] = down, *given[_GEOMETRY[op] + place]
    return tuple(given)
