"""A call of a large model on the loop engine's kernels, from tapes: one forward, and one backward for each result.

Each result that takes a gradient is a node of autograd's graph. Logits that follow from features have those as an
input, as in torch's own graph.
"""

import functools
import graphlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.backends import cpu
from fling.engine.backends.cpu.tape import write_tapes
from fling.engine.backends.cpu.taping import check_same_bits
from fling.engine.interception import call_alone, intercepted
from fling.engine.job import Job
from fling.engine.modules import all_tensors, instantiate
from fling.engine.plain import prepared
from fling.engine.plan import Unsupported, supervisor
from fling.engine.replay.node import Backward, GiveUp, attached, in_own_memory
from fling.engine.replay.objective import called, rebuilt, results_of
from fling.engine.trees import Path
from fling.utils.errors import first_line
from fling.utils.streams import seeded

_COMPARED_CALLS = 2
Reached = dict[Any, list[Path]]
"""For the key of each result that takes a gradient: the parameters and the other results that it passes that on to."""


class TapedCall:
    """For an admitted call of the job's model with these tensors. Raises ``Unsupported`` if it can have no tapes."""

    def __init__(self, job: Job, arguments: dict[Any, Tensor]) -> None:
        call = _Call(job, arguments)
        try:
            with prepared(call.model, job), intercepted(nn.Module, call_alone), torch.no_grad():
                expected = [call.outcome(call, trial) for trial in range(_COMPARED_CALLS)]
                with seeded(0):
                    self._tape = write_tapes(call, call.inputs(0), call.grad_outputs())
                for trial, each in enumerate(expected):
                    check_same_bits(call.outcome(self._tape, trial), each)
        except (RuntimeError, IndexError, AssertionError) as error:  # If it is the call's own, it comes up again.
            raise Unsupported(first_line(error)) from error
        except ValueError as error:
            supervisor().note(f'Some calls of the model run without a tape: {first_line(error)}')
            raise Unsupported(first_line(error)) from error
        self._reads, self._kind, self._reached = list(call.examples), call.kind, call.reached

    def __call__(self, tensors: dict[Path, Tensor], give_up: GiveUp) -> Any:
        """The model's output, from its tensors and the call's. Buffers and torch's generator move on."""
        inputs = [tensors[path] for path in self._reads]
        with torch.no_grad():
            results, followers = self._tape(*inputs)
        for (key, paths), (function, saved) in zip(self._reached.items(), followers, strict=True):
            given = [results[path[1]] if path[0] == 'result' else tensors[path] for path in paths]
            backward = Backward(functools.partial(_on_a_copy, function), saved)
            results[key] = attached(results[key], given, backward, inputs, give_up)
        return rebuilt(self._kind, results)


def _on_a_copy(function: Any, *tensors: Tensor) -> Sequence[Tensor]:
    """A tape takes a gradient only in the very strides that it was written for."""
    return function(*tensors[:-1], tensors[-1].new_empty(tensors[-1].shape).copy_(tensors[-1]))


class _Call:
    """The Python that the tapes stand for, on a module of its own. The public fields are set by the first call."""

    kind: type
    reached: Reached

    def __init__(self, job: Job, arguments: dict[Any, Tensor]) -> None:
        self._job, self.model = job, instantiate(job.model, job.weights)
        self._held: dict[Path, Tensor] = {('weights', name): x for name, x in all_tensors(self.model).items()}
        self.examples = {path: x.detach() for path, x in self._held.items()}
        self.examples |= {('batch', 'x', key): x for key, x in arguments.items()}
        self._forms: list[tuple[torch.Size, torch.dtype]] = []

    def inputs(self, trial: int) -> list[Tensor]:
        """Copies of all but the parameters. Later trials have other values in the arguments."""
        parameters = {path for path, x in self._held.items() if isinstance(x, nn.Parameter)}
        inputs = {path: x if path in parameters else x.clone() for path, x in self.examples.items()}
        for path in inputs.keys() - self._held.keys():
            inputs[path].copy_(inputs[path].roll(trial))
        return list(inputs.values())

    def grad_outputs(self) -> list[Tensor]:
        return [torch.randn(shape, dtype=dtype) for shape, dtype in self._forms]

    def outcome(self, function: Any, trial: int) -> Any:
        """All that comes of this call, or of its tape."""
        with seeded(trial):
            results, followers = function(*(inputs := self.inputs(trial)))
            pairs = zip(followers, self.grad_outputs(), strict=True)
            return results, [each(*saved, grad) for (each, saved), grad in pairs], inputs, torch.get_rng_state()

    def __call__(self, *tensors: Tensor) -> tuple[dict[Any, Tensor], list[Backward]]:
        given = dict(zip(self.examples, tensors, strict=True))
        for path, tensor in self._held.items():
            tensor.data = given[path]
        arguments = {path[2]: x for path, x in given.items() if path[0] == 'batch'}
        with torch.set_grad_enabled(self._job.train), cpu.FastKernels():
            output = called(self.model, arguments, self._job.context)
        results = results_of(output)
        sources = self._held | {('result', key): x for key, x in results.items()}
        self.kind, self.reached = type(output), _reached(results, self._held)
        self._forms = [(results[key].shape, results[key].dtype) for key in self.reached]

        def backward(key: Any, grad: Tensor) -> list[Tensor]:
            gradients = torch.autograd.grad(results[key], [sources[path] for path in self.reached[key]], grad)
            return in_own_memory(gradients, [grad])

        copies = dict(zip(results, in_own_memory(results.values(), tensors), strict=True))
        return copies, [Backward(functools.partial(backward, key), ()) for key in self.reached]


def _reached(results: dict[Any, Tensor], held: dict[Path, Tensor]) -> Reached:
    """A result comes after those that it follows from. No two may share any of their backward passes."""
    edges = {key: torch.autograd.graph.get_gradient_edge(x) for key, x in results.items() if x.requires_grad}
    ends = {edge.node: ('result', key) for key, edge in edges.items()}
    leaves, owners, found = {id(x): path for path, x in held.items()}, dict[Any, Any](), Reached()
    for key, edge in edges.items():
        found[key], waiting = [], [edge.node]
        while waiting:
            for node, place in waiting.pop().next_functions:
                if node is None or (node in owners and owners[node] == key and node not in ends):
                    continue
                if owners.get(node, key) != key or (node in ends and place != edges[ends[node][1]].output_nr):
                    raise Unsupported("the model's outputs share a part of their backward passes")
                path = ends.get(node) or leaves.get(id(getattr(node, 'variable', None)))
                found[key] += [path] if path and node not in owners else []
                waiting += [] if path else [node]
                owners[node] = key
    if len(ends) < len(edges):
        raise Unsupported("the model's outputs come from one operator")
    order = graphlib.TopologicalSorter({key: [x[1] for x in paths if x[0] == 'result'] for key, paths in found.items()})
    return {key: found[key] for key in order.static_order()}
