"""Finds the values of a recorded step in which each sample has entries of its own, which no other sample affects.

Such a value's *run* is the number of neighbouring entries, in the order of ``flatten``, that belong to one sample. The
samples take turns in runs of that length. Only the operators listed here are known to keep the samples apart.
"""

import math
from collections.abc import Collection
from typing import Any

from fling.engine.cohort.graph import Graph, Node, Value, is_aten, is_random, schema_of, values_in
from fling.engine.cohort.rules import aten, is_pointwise, name_of

_RESHAPING = {'view', '_unsafe_view', 'unsqueeze', 'squeeze', 'squeeze.dim', 'squeeze.dims'}
_ON_IMAGES = {
    *('convolution', 'native_group_norm', 'native_batch_norm'),
    *('max_pool2d_with_indices', 'avg_pool2d', '_adaptive_avg_pool2d', 'adaptive_max_pool2d'),
}
_ALONG_AXES = {
    *('select.int', 'slice.Tensor', 'split.Tensor', 'split_with_sizes', 'unbind.int', 'cat'),
    *('_softmax', '_safe_softmax', '_log_softmax', 'sum.dim_IntList', 'mean.dim', 'amax', 'linalg_vector_norm'),
}


def runs_of(graph: Graph, x: Value, fixed: Collection[Value]) -> dict[Value, int]:
    """For the values that follow from the batch's inputs ``x``, the ``fixed`` inputs and the constants alone."""
    analysis = _Analysis(graph, x, fixed)
    for node in graph.nodes:
        analysis.add(node)
    return analysis.runs


class _Analysis:
    def __init__(self, graph: Graph, x: Value, fixed: Collection[Value]) -> None:
        self._samples, self.runs = x.shape[0], {x: math.prod(x.shape[1:])}
        self._fixed: set[Value | None] = {*fixed, *graph.constants}
        self._expanded: dict[Value | None, Value] = {}

    def add(self, node: Node) -> None:
        values = list(values_in(node.args))
        if not is_aten(node.op) or is_random(node.op) or not all(x in self.runs or x in self._fixed for x in values):
            return
        if not (varying := [x for x in values if x in self.runs]):
            self._fixed.update(node.outs)
            self._expanded |= {node.outs[0]: values[0]} if node.op is aten.expand.default else {}
        elif not (result := node.outs[0]) or any(0 in x.shape for x in (*varying, result)):
            return
        elif name_of(node.op) in _RESHAPING:
            self.runs[result] = self.runs[varying[0]]
        elif len(places := {self._place(x) for x in varying}) == 1 and (place := places.pop()):
            axis, size = self._axis_after(node, varying, place[0]), varying[0].shape[place[0]]
            for out in node.outs if node.op.is_view else [result]:
                if axis is not None and out and 0 not in out.shape and out.shape[axis] == size:
                    self.runs[out] = place[1] * math.prod(out.shape[axis + 1 :])

    def _place(self, x: Value) -> tuple[int, int] | None:
        """The axis along which the samples take turns, and the length of a turn there."""
        for axis, size in enumerate(x.shape):
            turn, rest = divmod(self.runs[x], math.prod(x.shape[axis + 1 :]))
            if not rest and not size % (turn * self._samples):
                return axis, turn
        return None

    def _is_constant_along(self, x: Value, axis: int, rank: int) -> bool:
        """Whether a fixed value is the same all along that axis of a result."""
        while x in self._expanded:
            x = self._expanded[x]
        return axis < rank - len(x.shape) or x.shape[axis - rank] == 1

    def _axis_after(self, node: Node, varying: list[Value], axis: int) -> int | None:
        """Where the samples' axis is in the result; ``None`` unless the operator treats its places apart and alike."""
        name, given, x = name_of(node.op), dict(zip(schema_of(node.op).names, node.args, strict=True)), varying[0]
        rank, result = len(x.shape), node.outs[0]
        assert result
        gained, alone = len(result.shape) - rank, varying == [x]
        if name == 'bmm' and axis:
            return axis if axis == 1 and alone and node.args[0] == x else None
        if is_pointwise(node.op) or name in ('_to_copy', 'expand', 'cat', 'bmm'):
            alike = all(len(each.shape) == rank and each.shape[axis] == x.shape[axis] for each in varying)
            fixed = [each for each in values_in(node.args) if each not in self.runs]
            if gained or not alike or not all(self._is_constant_along(each, axis, rank) for each in fixed):
                return None
            if name != 'cat':
                return axis
        if name in _ALONG_AXES:
            dims: Any = (given['dim'],) if isinstance(given['dim'], int) else given['dim'] or range(rank)
            dims = [dim % rank for dim in dims]
            return None if axis in dims else axis - sum(dim < axis for dim in dims) * (gained < 0)
        if name in _ON_IMAGES:
            usual = alone and node.args[0] == x and rank > 1 + ('norm' not in name) and not given.get('training')
            return 0 if usual and axis == 0 and given.get('N', x.shape[0]) == x.shape[0] else None
        if name in ('mm', 'addmm'):
            left, bias = (node.args[0], None) if name == 'mm' else (node.args[1], node.args[0])
            return (
                0
                if alone and left == x and axis == 0 and (bias is None or self._is_constant_along(bias, 0, 2))
                else None
            )
        if name == 'native_layer_norm':
            return axis if alone and node.args[0] == x and axis < rank - len(given['normalized_shape']) else None
        if name == 'embedding':
            return axis if alone and given['indices'] == x else None
        if name in ('t', 'transpose.int'):
            first, second = (dim % rank for dim in node.args[1:] or (0, -1))
            return {first: second, second: first}.get(axis, axis)
        return [dim % rank for dim in given['dims']].index(axis) if name == 'permute' else None
