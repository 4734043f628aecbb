"""A job's admitted steps on the loop engine's kernels: by their Python at first, and then from a tape."""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.backends import cpu
from fling.engine.backends.cpu.taping import Tapes
from fling.engine.cohort.cache import CacheKey, admitted, entry_of, first_batches
from fling.engine.cohort.graph import Graph
from fling.engine.cohort.recording import TRIAL_SAMPLES, Recording, record_for_admission
from fling.engine.cohort.schedule import Batches, batches_of, one_client
from fling.engine.frozen import Frozen
from fling.engine.job import Job
from fling.engine.modules import all_tensors, instantiate
from fling.engine.plan import Unsupported
from fling.engine.step import Gradients, PureStep, swapped
from fling.engine.trees import Path, leaves_of, replace_leaves, teachers_of
from fling.task.statistics import Statistic, statistic_of
from fling.utils.torch_internals import own_buffers, own_parameters

_PATIENCE = 8
"""The steps with one shape of batch before they get a tape. It doubles with each tape, which bounds wasted ones."""
_MAX_ACTIVATION_BYTES = 2**28
"""With more, a step spends little of its time in Python, and recording it would take much memory."""
_TAPES_MADE = weakref.WeakKeyDictionary[nn.Module, int]()


class KernelSteps:
    """Raises ``Unsupported`` unless the job's step may run on copies in the layouts of the kernels."""

    def __init__(self, job: Job) -> None:
        if job.alone:
            raise Unsupported(job.alone)
        entry = entry_of(job, 'kernels', CacheKey(), lambda: _record(job, first_batches(job), TRIAL_SAMPLES))
        recording = _fit_for_kernels(entry.recording, job)
        entry.program = entry.program or (_largest_batch(recording), collections.Counter[Hashable]())
        self._job, (self._largest_batch, self._steps_taken) = job, entry.program
        self._tapes: dict[Hashable, Tapes | None] = {}
        self._places: dict[Path, tuple[Any, str]] = {}
        """Where the module keeps each of its tensors. A step may put a new buffer there."""

    def take(self, step: PureStep, data: Any, second: Any) -> Gradients:
        """As ``step.take()``. All steps are on one module. ``data`` and ``second`` are as the loaders gave them."""
        batches = batches_of(data, second) if len(step.batch['y']) <= self._largest_batch else None
        if not (batches and (tapes := self._tapes_for(batches, step.model))):
            with cpu.FastKernels():
                return step.take()
        inputs = batches | self._tensors() | leaves_of(step.context, ('context',))
        with torch.no_grad():
            usual, prepare = lambda *_: _results(step), functools.partial(self._as_function, step, inputs)
            gradients, metrics, step.unreached = tapes(usual, list(inputs.values()), prepare)
        step.metrics = {name: Statistic(*parts) for name, parts in metrics.items()}
        return gradients

    def _tensors(self) -> dict[Path, Tensor]:
        return {path: table[key] for path, (table, key) in self._places.items()}

    def _tapes_for(self, batches: Batches, model: nn.Module) -> Tapes | None:
        job, shapes = self._job, tuple([(path, x.shape, x.dtype) for path, x in batches.items()])
        if shapes not in self._tapes:
            self._steps_taken[shapes] += 1
            if self._steps_taken[shapes] <= _PATIENCE << _TAPES_MADE.get(job.model, 0):
                return None
            self._steps_taken[shapes] = math.inf
            try:
                self._tapes[shapes] = self._admit(shapes, batches, model)
            except Unsupported:
                self._tapes[shapes] = None
        return self._tapes[shapes]

    def _admit(self, shapes: Hashable, batches: Batches, model: nn.Module) -> Tapes | None:
        """A tape skips the step's Python, which must therefore be admitted for these very shapes."""
        job = self._job

        def trial() -> Recording:
            _TAPES_MADE[job.model] = _TAPES_MADE.get(job.model, 0) + 1
            return _record(job, {path: x[None] for path, x in batches.items()})

        entry = entry_of(job, ('tape', shapes), CacheKey(), trial)
        self._places = self._places or _places_in(model)
        first_inputs = (batches | self._tensors()).values()
        entry.program = entry.program or Tapes(
            0, [i for i, x in enumerate(first_inputs) if type(x) is not nn.Parameter]
        )
        return entry.program if _largest_batch(_fit_for_kernels(entry.recording, job)) else None

    def _as_function(self, step: PureStep, inputs: dict[Path, Tensor]) -> Callable[..., Any]:
        """The step that has just been taken, as a function of other tensors in place of ``inputs``."""
        held = self._tensors()
        if any(x is not inputs[path] for path, x in held.items()):
            raise Unsupported('the step puts new buffers on the model')
        modules = {
            at: instantiate(x.model, x.weights).eval() for at, x in teachers_of(step.context, ('context',)).items()
        }
        held |= {(*path, name): x for path, module in modules.items() for name, x in all_tensors(module).items()}

        def function(*tensors: Tensor) -> Any:
            given, trees = dict(zip(inputs, tensors, strict=True)), {'batch': step.batch, 'second': step.second_batch}
            trees = replace_leaves(
                trees | {'context': step.context}, (), given, lambda path, x: Frozen(x.model, x.weights, modules[path])
            )
            with swapped([(x, given[path]) for path, x in held.items()]):
                job = dataclasses.replace(step.job, context=trees['context'])
                return _results(PureStep(job, step.model, trees['batch'], trees['second'], step.lr))

        return function


def _record(job: Job, batches: Batches, samples: int | None = None) -> Recording:
    return record_for_admission(job, one_client(batches, 0, samples))


def _fit_for_kernels(recording: Recording, job: Job) -> Recording:
    if admitted(recording, job).depends_on_layout or recording.in_place:
        raise Unsupported(recording.depends_on_layout or 'the step writes into a tensor of its context')
    return recording


def _largest_batch(recording: Recording) -> float:
    """The most samples in a batch that gets a tape: 0 if the step reads the learning rate or changes its context."""
    graph = recording.graph
    if recording.rate is not None or any(path[0] == 'context' for path in graph.outputs):
        return 0
    return room_for(graph) * graph.inputs['batch', 'y'].shape[0]


def room_for(graph: Graph) -> float:
    """How many times the activations of that recording a tape may have."""
    weights = {math.prod(value.shape) for path, value in graph.inputs.items() if path[0] == 'weights'}
    made = [x for node in graph.nodes if not getattr(node.op, 'is_view', False) for x in node.outs if x]
    size = sum(count * x.dtype.itemsize for x in made if (count := math.prod(x.shape)) not in weights)
    return _MAX_ACTIVATION_BYTES / max(size, 1)


def _places_in(model: nn.Module) -> dict[Path, tuple[Any, str]]:
    tables = [table(layer) for layer in model.modules() for table in (own_parameters, own_buffers)]
    places, tensors = {id(x): (table, key) for table in tables for key, x in table.items()}, all_tensors(model)
    if not all(id(x) in places for x in tensors.values()):
        raise Unsupported('the model has extra state')
    return {('weights', name): places[id(x)] for name, x in tensors.items()}


def _results(step: PureStep) -> Any:
    """All that comes of taking a step, in containers that a tape can build."""
    with cpu.FastKernels():
        gradients = step.take()
    statistics = {name: statistic_of(x, step.job.loader.device) for name, x in step.metrics.items()}
    return gradients, {name: (x.kind, x.tensors) for name, x in statistics.items()}, step.unreached
