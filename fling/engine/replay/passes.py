"""A recorded call of a small model, as one node of autograd's graph with a program for each direction."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.engine.backends import cuda
from fling.engine.backends.cpu.narrow.layer import Layer
from fling.engine.backends.cpu.tape import called_by_tapes
from fling.engine.backends.cpu.taping import Tapes
from fling.engine.cohort.graph import Graph, Node, is_random, values_in
from fling.engine.cohort.program import ClientRng, Program, Routine
from fling.engine.cohort.recorder import Recorder
from fling.engine.plan import Unsupported
from fling.engine.replay.node import Backward, GiveUp, attached, in_own_memory
from fling.engine.replay.objective import rebuilt
from fling.engine.trees import Path
from fling.utils.streams import global_generator
from fling.utils.torch_internals import foreach_copy_, storage_id

NO_GAIN = 'a recording would be no faster'
_PATIENCE = 8
_MAX_GRAPH_BYTES = 2**28
"""A call whose values take more keeps a GPU busy even if its kernels are launched one by one."""


def note_results(recorder: Recorder, metrics: dict[Any, Any], inputs: dict[Path, Tensor]) -> None:
    """For a recording of ``call_as_step``. The results become outputs of its graph, and their gradients inputs."""
    graph, held = recorder.graph, set(map(storage_id, inputs.values()))
    for path, tensor in inputs.items():
        written = recorder.value_of(tensor) != graph.inputs[path]
        if written != (path in graph.outputs):
            raise Unsupported('the model writes into its input' if written else f'the model assigns to {path[-1]}')
    _check_backward_pass(graph, {recorder.value_of(x) for x in metrics['grad_outputs'].values()})
    for key, tensor in metrics['grad_outputs'].items():
        drawn = recorder.value_of(tensor)
        seed = next(node for node in reversed(graph.nodes) if drawn in values_in(node.args))  # the loss's 1, times that
        graph.inputs['grad_output', key] = seed.outs[0]  # type: ignore[assignment]
        graph.nodes = [node for node in graph.nodes if node is not seed and node.outs != (drawn,)]
    for key, tensor in metrics['results'].items():
        if storage_id(tensor) in held or not (recorder.varies(tensor) and tensor.is_contiguous()):
            raise Unsupported("the model's output shares its memory with another tensor, or is not contiguous")
        graph.outputs['result', metrics['kind'], key] = recorder.value_of(tensor)
        held.add(storage_id(tensor))


def _check_backward_pass(graph: Graph, grad_outputs: set[Any]) -> None:
    """A replay makes all draws and writes in its forward pass. What follows those gradients is the backward pass."""
    written = {value for path, value in graph.outputs.items() if path[0] == 'weights'}
    for node in itertools.dropwhile(lambda node: grad_outputs.isdisjoint(node.outs), graph.nodes):
        if grad_outputs.isdisjoint(node.outs) and (is_random(node.op) or not written.isdisjoint(node.outs)):
            raise Unsupported("the model's backward pass draws random numbers or writes to a buffer")


def _needed(graph: Graph, outputs: dict[Path, Any]) -> Graph:
    part = dataclasses.replace(graph, outputs=outputs)
    part.prune()
    return part


def _read_by(nodes: Sequence[Node], outputs: dict[Path, Any]) -> set[Any]:
    return {value for node in nodes for value in values_in(node.args)} | set(outputs.values())


def _check_gain(program: Program, else_kernels: bool) -> None:
    """On a CPU the gain is in the kernels for small convolutions, and on a GPU in the CUDA graph."""
    if program.device.type != 'cuda':
        left_to_torch = any(node.op is torch.ops.aten.convolution.default for node in program.graph.nodes)
        if (else_kernels and left_to_torch) or not any(isinstance(node.args[0], Layer) for node in program.graph.nodes):
            raise Unsupported(NO_GAIN)
    elif program.peak_bytes > _MAX_GRAPH_BYTES:
        raise Unsupported(NO_GAIN)
    elif reason := cuda.why_not_capturable(program.graph):
        raise Unsupported(reason)


class Passes:
    """Raises ``Unsupported`` unless the call can be replayed, and gains from it.

    ``else_kernels`` says that the call would otherwise run on the loop engine's kernels.
    """

    def __init__(self, recorded: Graph, else_kernels: bool) -> None:
        program = Program(recorded, split=False)
        _check_gain(program, else_kernels)
        graph, self.device = program.graph, program.device
        grad_outputs = {path: value for path, value in graph.inputs.items() if path[0] == 'grad_output'}
        if len(grad_outputs) > 1:  # one may follow from another, which a single node would hide from autograd
            raise Unsupported('the model has several outputs that take gradients')
        gradients = {path: value for path, value in graph.outputs.items() if path[0] == 'gradient'}
        forward = _needed(graph, {path: value for path, value in graph.outputs.items() if path not in gradients})
        if not _read_by(forward.nodes, forward.outputs).isdisjoint(grad_outputs.values()):
            raise Unsupported("the model's backward pass cannot be taken apart from its forward pass")
        done = set(map(id, forward.nodes))
        rest = [node for node in graph.nodes if id(node) not in done]
        known = {value for node in forward.nodes for value in node.outs} | set(graph.inputs.values())
        self.results = [path for path in forward.outputs if path[0] == 'result']
        self.written = [path for path in forward.outputs if path[0] == 'weights']
        read = _read_by(rest, gradients) & known - set(grad_outputs.values())
        kept = {path: x for path, x in graph.inputs.items() if x in read and path not in self.written}
        saved = {('saved', x.id): x for x in sorted(read.difference(kept.values()))}
        self.saved, self.kept, self.grad_output = list(saved), list(kept), next(iter(grad_outputs), None)
        self.forward = Routine(dataclasses.replace(forward, outputs=forward.outputs | saved))
        self.backward = Routine(
            dataclasses.replace(graph, inputs=saved | kept | grad_outputs, nodes=rest, outputs=gradients)
        )
        self.reached = [('weights', name) for _, name in gradients]
        """The parameters that get a gradient. Given any other, autograd would call its hooks with ``None``."""
        self._on_cpu = self.device.type == 'cpu'
        self._constants = list(graph.constants.values())
        self._reads = list(dict.fromkeys(self.written + self.forward.reads))
        self._tapes = Tapes(_PATIENCE, range(len(self.written))), Tapes(_PATIENCE)

    def __call__(self, tensors: dict[Path, Tensor], give_up: GiveUp) -> Any:
        """The model's output, from its tensors and the call's. Buffers and torch's generator move on."""
        with torch.no_grad():
            outputs, saved = self.run_forward(tensors)
        results = {path[2]: x for path, x in zip(self.results, outputs, strict=True)}
        if self.grad_output:
            key, inputs = self.grad_output[1], map(tensors.__getitem__, self.reached)
            results[key] = attached(results[key], inputs, Backward(self.run_backward, saved), tensors.values(), give_up)
        return rebuilt(self.results[0][1], results)

    def run_forward(self, tensors: dict[Path, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Without gradients. Returns the results, and what the backward pass needs."""
        inputs, count = [tensors[path] for path in self._reads], len(self.written)
        inputs[:count] = [x.data for x in inputs[:count]]  # torch's batch norm does not count its writes either
        results, saved = self._tapes[0](self._forward, inputs) if self._on_cpu else self._forward(*inputs)
        return results, saved + [tensors[path] for path in self.kept]

    def run_backward(self, *tensors: Tensor) -> list[Tensor]:
        """The gradients of ``reached``, from what the forward pass has saved and then the result's gradient."""
        inputs = *tensors[:-1], tensors[-1].contiguous()
        return self._tapes[1](self._backward, inputs) if self._on_cpu else self._backward(*inputs)

    def _forward(self, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        inputs = {path: x.unsqueeze(0) for path, x in zip(self._reads, tensors, strict=True)}
        written, rng = [inputs[path] for path in self.written], ClientRng(0, self.device)
        inputs.update(zip(self.written, map(torch.clone, written), strict=True))
        if self.forward.draws:
            _borrow_generator(rng)
        outputs = cuda.run(self.forward, inputs, [rng])
        if self.forward.draws:
            _return_generator(rng)
        if written:
            foreach_copy_(written, [outputs[path] for path in self.written])
        saved, others = [outputs[path] for path in self.saved], [outputs[path] for path in self.written]
        return self._unstacked([outputs[path] for path in self.results], [*tensors, *saved, *others]), saved

    def _backward(self, *tensors: Tensor) -> list[Tensor]:
        assert self.grad_output
        stacked = [*tensors[: len(self.saved)], *(x.unsqueeze(0) for x in tensors[len(self.saved) :])]
        inputs = dict(zip([*self.saved, *self.kept, self.grad_output], stacked, strict=True))
        return self._unstacked(cuda.run(self.backward, inputs, ()).values(), tensors)

    def _unstacked(self, outputs: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
        return in_own_memory([x[0] for x in outputs], [*self._constants, *others])


@called_by_tapes
def _borrow_generator(rng: ClientRng) -> None:
    rng.state = global_generator(rng.device).get_state()


@called_by_tapes
def _return_generator(rng: ClientRng) -> None:
    global_generator(rng.device).set_state(rng.state)
