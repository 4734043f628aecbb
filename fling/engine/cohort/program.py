"""A recorded step, made ready to run on stacked tensors without autograd."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fling.engine.cohort import fusion, images, rewrite  # noqa: F401 (images adds its rules)
from fling.engine.cohort.chance import Stream, draw
from fling.engine.cohort.graph import Graph, Node, Value, is_random, values_in
from fling.engine.cohort.rules import stacked_form
from fling.engine.trees import Path

_STREAMS = -1
"""The slot that holds the clients' random streams."""


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]
    outs: tuple[int | None, ...]
    spent: list[int]
    """The slots that nothing reads after this."""


class Program:
    """``split`` asks for gradients as ``Terms`` where they have that form."""

    def __init__(self, recorded: Graph, split: bool) -> None:
        graph = dataclasses.replace(
            recorded, nodes=list(recorded.nodes), constants=dict(recorded.constants), outputs=dict(recorded.outputs)
        )
        rewrite.find_products(graph)
        rewrite.pool_before_relu(graph)
        rewrite.widen_indices(graph)
        fusion.use_narrow_kernels(graph)
        fusion.use_scoring_kernels(graph)
        self.terms = rewrite.split_gradients(graph) if split else {}
        self.multiplications = rewrite.count_multiplications(graph, list(self.terms))
        self.reading_samples = rewrite.find_sample_readers(graph, {x: self.terms[x] for x in self.multiplications})
        rewrite.align_pointwise(graph)
        graph.prune()
        self.graph = graph
        self.written = [path for path in graph.outputs if path in graph.inputs]
        self.gradients = [path[1] for path in graph.outputs if path[0] == 'gradient']
        paths = [path for path in graph.outputs if path[0] == 'metric']
        self.metrics = [
            (first[1], first[2], first, second) for first, second in zip(paths[::2], paths[1::2], strict=True)
        ]
        """For each ``Statistic``: its name, its kind, and the paths of its two tensors."""
        used = {value for node in graph.nodes for value in values_in(node.args)} | set(graph.outputs.values())
        self._inputs = [(path, value.id) for path, value in graph.inputs.items() if value in used]
        self._outputs = [(path, value.id) for path, value in graph.outputs.items()]
        self._slots: list[Any] = [None] * graph.count
        for value, tensor in graph.constants.items():
            self._slots[value.id] = tensor[None]
        self._instructions: list[_Instruction] = []
        for node in graph.nodes:
            self._add(node)
        self._slots.append(None)
        self.peak_bytes = self._plan_memory()
        """Roughly what one client's intermediate values take at the most."""

    def products_per_sample(self, name: str) -> float:
        """How many outer products each sample adds to a weight's gradient."""
        values = self.graph.inputs | self.graph.outputs
        return sum(values[left].shape[0] for _, left, _ in self.terms[name].products) / values['batch', 'y'].shape[0]

    def _add(self, node: Node) -> None:
        slots = [self._slot_of(arg) for arg in node.args]
        outs = tuple(value and value.id for value in node.outs)
        if is_random(node.op):
            self._append(functools.partial(draw, node), [_STREAMS, *slots], outs)
        else:
            self._append(stacked_form(node), slots, outs)

    def _append(self, function: Callable[..., Any], slots: list[int], outs: tuple[int | None, ...]) -> None:
        fetch = operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(slice(slots[0], slots[0] + 1))
        self._instructions.append(_Instruction(function, fetch, outs, slots))

    def _slot_of(self, arg: Any) -> int:
        if type(arg) is Value:
            return arg.id
        listed = type(arg) is tuple and any(True for _ in values_in(arg))
        members = [self._slot_of(member) for member in arg] if listed else []
        self._slots.append(None if listed else arg)
        if listed:
            self._append(lambda *items: (items,), members, (len(self._slots) - 1,))
        return len(self._slots) - 1

    def _plan_memory(self) -> int:
        """Have each slot emptied after its last reader, so that the next value gets memory that is still in cache."""
        temporary = {slot for instruction in self._instructions for slot in instruction.outs}
        temporary -= {None, *(slot for _, slot in self._outputs)}
        for instruction in reversed(self._instructions):
            instruction.spent[:] = temporary.intersection((*instruction.spent, *instruction.outs))  # type: ignore[arg-type]
            temporary.difference_update(instruction.spent)
        sizes = {
            value.id: math.prod(value.shape) * value.dtype.itemsize
            for node in self.graph.nodes
            for value in node.outs
            if value and not getattr(node.op, 'is_view', False)
        }
        held = peak = 0
        for instruction in self._instructions:
            held += sum(sizes.get(slot, 0) for slot in instruction.outs if slot is not None)
            peak = max(peak, held)
            held -= sum(sizes.get(slot, 0) for slot in instruction.spent)
        return peak

    def __call__(self, inputs: Mapping[Path, Any], streams: Sequence[Stream]) -> dict[Path, Tensor]:
        """The step's outputs. The inputs are left unchanged.

        An output may be a view of an input. The caller must copy such a one before it, or the optimizer, writes there.
        """
        slots = self._slots.copy()
        slots[_STREAMS] = streams
        for path, slot in self._inputs:
            slots[slot] = inputs[path]
        for function, fetch, outs, spent in self._instructions:
            result = function(*fetch(slots))
            if isinstance(result, Tensor):
                slots[outs[0]] = result  # type: ignore[index]
            else:
                for out, tensor in zip(outs, result, strict=True):
                    if out is not None:
                        slots[out] = tensor
            for slot in spent:
                slots[slot] = None
        return {path: slots[slot] for path, slot in self._outputs}
