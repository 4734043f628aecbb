"""A recorded step, made ready to run on stacked tensors without autograd."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.backends.cpu import masks
from fling.engine.backends.cpu.tape import called_by_tapes
from fling.engine.cohort import chains, fusion, images, lstm, rewrite, sequences  # noqa: F401 (two add their rules)
from fling.engine.cohort.graph import Graph, Node, OnCopies, Value, is_random, values_in
from fling.engine.cohort.linear import product
from fling.engine.cohort.memory import fills_memory
from fling.engine.cohort.rules import aten, client_by_client, stacked_form
from fling.engine.trees import Path
from fling.utils.streams import global_generator
from fling.utils.torch_internals import foreach_copy_

_TURN = 2**11
"""A client's turn at the global generator takes as long as this many draws."""


class ClientRng:
    """The state that torch's global generator would have if this client had seeded it and were its only user."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device

    @functools.cached_property
    def state(self) -> Tensor:
        return torch.Generator(global_generator(self.device).device).manual_seed(self.seed).get_state()

    @staticmethod
    def turns(rngs: Sequence['ClientRng']) -> Generator[int, None, None]:
        """Each client's place, while the global generator is on its stream."""
        generator = global_generator(rngs[0].device)
        outer = generator.get_state()
        try:
            for client, rng in enumerate(rngs):
                generator.set_state(rng.state)
                yield client
                rng.state = generator.get_state()
        finally:
            generator.set_state(outer)


@called_by_tapes
def _draw(node: Node, rngs: Sequence[ClientRng], *args: Any) -> Any:
    """Random operators fill memory in order, so they get tensors with the strides that they were recorded with."""
    if node.op == OnCopies(aten.bernoulli_.float) and masks.suits(len(rngs) * (args[0][0].numel() + _TURN), args[0]):
        like = args[0].new_empty_strided(args[0].shape[1:], node.strides[0])
        if fills_memory(like):
            states = torch.stack([rng.state for rng in rngs])
            drawn = masks.bernoulli(states, like, args[1])
            foreach_copy_([rng.state for rng in rngs], states.unbind())
            return drawn
    with contextlib.closing(rngs[0].turns(rngs)) as turns:
        return client_by_client(node, args, len(rngs), turns)


_RNGS = -1
"""The slot that holds the clients' random generators."""


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]
    outs: tuple[int | None, ...]
    spent: list[int]
    """The slots that nothing reads after this."""


class Routine:
    """Runs a graph as it is."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        used = {value for node in graph.nodes for value in values_in(node.args)} | set(graph.outputs.values())
        self._inputs = [(path, value.id) for path, value in graph.inputs.items() if value in used]
        self.reads = [path for path, _ in self._inputs]
        """The inputs that it needs."""
        self.device = next((value.device for value in used if value.device.type != 'cpu'), torch.device('cpu'))
        self.draws = any(is_random(node.op) for node in graph.nodes)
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

    def _add(self, node: Node) -> None:
        slots = [self._slot_of(arg) for arg in node.args]
        outs = tuple(value and value.id for value in node.outs)
        if is_random(node.op):
            self._append(functools.partial(_draw, node), [_RNGS, *slots], outs)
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

    def __call__(self, inputs: Mapping[Path, Any], rngs: Sequence[ClientRng]) -> dict[Path, Tensor]:
        """The step's outputs. The inputs are left unchanged.

        An output may be a view of an input. The caller must copy such a one before it, or the optimizer, writes there.
        """
        slots = self._slots.copy()
        slots[_RNGS] = rngs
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


class Program(Routine):
    """A recorded step, rewritten for speed. ``split`` asks for gradients as ``Terms`` where they have that form."""

    def __init__(self, recorded: Graph, split: bool) -> None:
        graph = dataclasses.replace(
            recorded, nodes=list(recorded.nodes), constants=dict(recorded.constants), outputs=dict(recorded.outputs)
        )
        sequences.as_images(graph)
        rewrite.find_products(graph)
        rewrite.pool_before_relu(graph, after=aten.convolution.default)
        rewrite.widen_indices(graph)
        fusion.use_narrow_kernels(graph)
        fusion.use_scoring_kernels(graph)
        self.terms = rewrite.split_gradients(graph) if split else {}
        self.multiplications = rewrite.count_multiplications(graph, list(self.terms))
        self.reading_samples = rewrite.find_sample_readers(graph, {x: self.terms[x] for x in self.multiplications})
        rewrite.align_pointwise(graph)
        chains.fuse(graph)
        rewrite.pool_before_relu(graph)
        graph.prune()
        super().__init__(graph)
        self.written = [path for path in graph.outputs if path in graph.inputs]
        self.gradients = [path[1] for path in graph.outputs if path[0] == 'gradient']
        paths = [path for path in graph.outputs if path[0] == 'metric']
        self.metrics = [(a[1], a[2], a, b) for a, b in zip(paths[::2], paths[1::2], strict=True)]
        """For each ``Statistic``: its name, its kind, and the paths of its two tensors."""

    def only_multiplies_inputs(self, names: Collection[str]) -> bool:
        """Whether the batch's inputs serve only in products with these weights, and in the terms of their gradients."""
        inputs, weights = {self.graph.inputs['batch', 'x']}, {self.graph.inputs['weights', name] for name in names}
        for node in self.graph.nodes:
            is_product = node.op is product and node.args[1] in weights
            if not inputs.isdisjoint(values_in(node.args[1:] if is_product else node.args)):
                if node.op is not aten.view.default:
                    return False
                inputs.update(filter(None, node.outs))
        read = [path for path in self.graph.outputs if path[0] != 'term']
        for name, terms in self.terms.items():
            read += [path for _, *sides in terms.products for path in (sides[:1] if name in names else sides)]
            read += [path for _, path in terms.others]
        return inputs.isdisjoint(map((self.graph.inputs | self.graph.outputs).get, read))

    def products_per_sample(self, name: str) -> float:
        """How many outer products each sample adds to a weight's gradient."""
        values = self.graph.inputs | self.graph.outputs
        return sum(values[left].shape[0] for _, left, _ in self.terms[name].products) / values['batch', 'y'].shape[0]
