"""Runs one client's step on a copy of its model, with the recorder listening and the tracer following its Python."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fling import jit
from fling.engine.cohort.calls import ValueGuard
from fling.engine.cohort.graph import Graph
from fling.engine.cohort.recorder import Recorder
from fling.engine.frozen import Frozen
from fling.engine.job import Job
from fling.engine.modules import all_tensors, frozen_tensors, instantiate
from fling.engine.plain import prepared
from fling.engine.plan import Unsupported
from fling.engine.process import in_autocast, thread_state
from fling.engine.python.reach import Spent
from fling.engine.python.snapshot import Attributes, ClassAttributes, Items, Snapshot
from fling.engine.python.tracer import Impure, Tracer
from fling.engine.step import Gradients, PureStep
from fling.engine.trees import Path, form_of, leaves_of, replace_leaves, teachers_of
from fling.task.statistics import Statistic, statistic_of
from fling.utils import torch_internals
from fling.utils.streams import seeded
from fling.utils.torch_internals import storage_id

TRIAL_SAMPLES = 2
"""A step whose Python runs each time is admitted for all sizes of batch by a recording of so many samples."""


@dataclasses.dataclass
class Recording:
    """A step's operators, or the reason why it cannot be recorded. The first three fields are part of its cache key."""

    guards: Snapshot
    """The objects outside the client that the step can read. The recording is valid while they are unchanged."""
    read: dict[str, Hashable]
    """A fingerprint of each attribute of the client that it reads."""
    rate: float | None = None
    """The learning rate, if it reads that."""
    refusal: str | None = None
    graph: Graph = dataclasses.field(default_factory=Graph)
    in_place: frozenset[Path] = frozenset()
    """The tensors of the context that it writes into."""
    scratch: tuple[tuple[str, int], ...] = ()
    """Where it leaves tensors on the model that no later step reads."""
    depends_on_layout: str | None = None
    """Why it could not run on tensors in other layouts than torch's."""


class _Step(PureStep):
    tracer: Tracer
    recorder: Recorder
    reads_rate = python_in_backward = False

    @property
    def lr(self) -> float:  # type: ignore[override]
        self.reads_rate = True
        return self.job.rate

    @lr.setter
    def lr(self, _: float) -> None:
        pass

    def differentiate(self, loss: Tensor) -> Sequence[Tensor | None]:
        calls = self.tracer.calls
        gradients = super().differentiate(loss)
        self.python_in_backward |= self.tracer.calls > calls
        return gradients

    def moving_with_model(self, value: Any) -> dict[Path, Tensor]:
        with self.recorder.aside():
            return super().moving_with_model(value)


@contextlib.contextmanager
def _portable_operators() -> Iterator[None]:
    """Have torch choose operators that are the same on every device and stack well, and keep to this thread."""
    fast_attention, cudnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch_internals.set_cudnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.autograd.set_multithreading_enabled(False), jit.turned_off():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        torch_internals.set_cudnn_enabled(cudnn)


NoteMetrics = Callable[[Recorder, dict[str, Any], dict[Path, Tensor]], None]
"""Makes outputs of the graph from a step's metrics, or raises ``Unsupported``. It also gets the step's inputs."""


def _note_statistics(recorder: Recorder, metrics: dict[str, Any], inputs: dict[Path, Tensor]) -> None:
    for name, metric in metrics.items():
        if not (metric.numel() == 1 if isinstance(metric, Tensor) else isinstance(metric, int | float | Statistic)):
            raise Unsupported(f'the metric {name} is not a single number')
        statistic = statistic_of(metric, recorder.device)
        for place, tensor in enumerate(statistic.tensors):
            recorder.graph.outputs['metric', name, statistic.kind, place] = recorder.value_of(tensor)


def record(job: Job, batches: dict[str, Any], confirm: bool = True, note: NoteMetrics = _note_statistics) -> Recording:
    """``batches`` has one client's ``batch`` and ``second``. Nothing that the step touches is left changed.

    With ``confirm``, a second step on other values must give the same operators. If the step raises an error, which
    may be down to this batch, that is ``Unsupported``; any other refusal is part of the result.
    """
    if in_autocast():
        raise Unsupported("torch.autocast is on around the step; learn.precision='bfloat16' does the same")
    trial = _Trial(job, batches, note)
    with seeded(0), _portable_operators(), prepared(trial.model, job):
        first = trial.take(disturbed=False)
        if first.refusal is None and (confirm or first.scratch):
            second = trial.take(disturbed=True)
            same = first.graph.same_as(second.graph) and (first.scratch, first.read) == (second.scratch, second.read)
            first.refusal = second.refusal or (None if same else trial.changing(first, second))
    trial.watch_torchs_layers(first.guards)
    if first.refusal:
        first.graph = Graph()
    return first


def record_for_admission(job: Job, batches: dict[str, Any], note: NoteMetrics = _note_statistics) -> Recording:
    """For a step that is not replayed from its graph, which therefore need not hold on to its constants."""
    recording = record(job, batches, False, note)
    recording.graph.constants.clear()
    return recording


class _Trial:
    """Copies of a job's model and teachers, on which steps are recorded one after another."""

    def __init__(self, job: Job, batches: dict[str, Any], note_metrics: NoteMetrics) -> None:
        self.job, self._note_metrics, self.model = job, note_metrics, instantiate(job.model, job.weights)
        self._trees = {'weights': {**job.weights, **frozen_tensors(job.model)}, 'context': job.context, **batches}
        teachers = teachers_of(job.context, ('context',))
        self._templates = [job.model, *(teacher.model for teacher in teachers.values())]
        self._modules: dict[Path, nn.Module] = {('weights',): self.model}
        self._modules |= {path: instantiate(x.model, x.weights).eval() for path, x in teachers.items()}
        self._tensors = {(*path, name): x for path, m in self._modules.items() for name, x in all_tensors(m).items()}

    def watch_torchs_layers(self, guards: Snapshot) -> None:
        """Their code is not traced, but a client may patch it for a while."""
        guards.add(Attributes('F', vars(nn.functional)))
        for kind in {base for model in self._templates for layer in model.modules() for base in type(layer).__mro__}:
            if kind is not nn.Module and kind.__module__.startswith('torch.nn.modules'):
                guards.add(ClassAttributes(kind))

    def changing(self, first: Recording, second: Recording) -> str:
        label = next((label for label, _ in set(first.scratch) ^ set(second.scratch)), None)
        if label:
            return f'the step changes {label}{self._tracer.places.of(label)}'
        return 'the operators or constants of the step change from one call to the next'

    def take(self, disturbed: bool) -> Recording:
        recorder = Recorder(self.job.loader.device)
        self._tracer = tracer = Tracer(self.job.hooks, recorder)
        result = Recording(tracer.outside.snapshot, tracer.read)
        inputs = {
            path: recorder.add_input(path, _disturb(leaf) if disturbed else leaf)
            for path, leaf in leaves_of(self._trees, ()).items()
        }
        for path, tensor in self._tensors.items():
            tensor.data = inputs[path]
        trees = replace_leaves(self._trees, (), inputs, lambda path, x: Frozen(x.model, x.weights, self._modules[path]))
        job = dataclasses.replace(self.job, hooks=tracer.twin, context=trees['context'])
        step, form = _Step(job, self.model, trees['batch'], trees['second'], job.rate), form_of(job.context)
        step.tracer, step.recorder = tracer, recorder
        try:
            gradients = self._run(step, recorder, inputs)
            after = self._state_after(step, form)
            result.in_place = self._note_state(recorder, inputs, after, step)
            self._note_gradients(recorder, step, gradients)
            self._note_metrics(recorder, step.metrics, inputs)
            result.scratch = _set_aside(tracer, self._modules.values())
        except Impure:
            result.refusal = tracer.refusal
        except Unsupported as refusal:
            if refusal.__cause__:
                raise
            result.refusal = str(refusal)
        result.graph, result.rate = recorder.graph, job.rate if step.reads_rate else None
        if step.python_in_backward:
            result.depends_on_layout = 'the step runs code of yours in its backward pass'
        elif recorder.draws_in_memory_order and self._may_convolve(recorder.graph):
            result.depends_on_layout = 'the step draws random numbers in the order of memory'
        return result

    def _may_convolve(self, graph: Graph) -> bool:
        """The loop engine's convolutions, of any rank, give their results other layouts than torch's."""
        has_filters = any(x.dim() == 4 for x in self._tensors.values())
        return has_filters or any(node.op is torch.ops.aten.convolution.default for node in graph.nodes)

    def _run(self, step: _Step, recorder: Recorder, inputs: dict[Path, Tensor]) -> Gradients:
        tracer, before, failure = self._tracer, thread_state(), None
        try:
            self._show_roots(step, inputs)
            with recorder, ValueGuard(recorder), tracer.tracing():
                self.model.train(self.job.train)  # again, since a model may have a method of its own for this
                gradients = step.take()
            recorder.check_rng()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error
        finally:
            tracer.undo()
        if tracer.refusal:
            raise Impure
        if recorder.refusal and recorder.refusal.__traceback__:
            raise Unsupported(f'{recorder.refusal}{tracer.place_of(traceback.walk_tb(recorder.refusal.__traceback__))}')
        failure = failure or recorder.refusal  # an operator's error, which the step has caught
        if failure:
            place = tracer.place_of(traceback.walk_tb(failure.__traceback__))
            if isinstance(failure, Unsupported) and failure is not recorder.refusal:
                raise Unsupported(f'{failure}{place}')
            raise Unsupported(f'the step raised {type(failure).__name__}: {failure}{place}') from failure
        if thread_state() != before:
            raise Unsupported("the step changes one of torch's settings or global hooks")
        return gradients

    def _show_roots(self, step: _Step, inputs: dict[Path, Tensor]) -> None:
        """Whatever reaches the step other than by a name in its code."""
        tracer, job = self._tracer, self.job
        for path, tensor in self._tensors.items():
            if torch_internals.tensor_hooks(tensor):
                tracer.refuse(f'{path[-1]} has a hook')
        tracer.add_client()
        tracer.templates = self._templates
        tracer.outside.inputs.update(id(x) for each in self._templates for x in all_tensors(each).values())
        tracer.modules.inputs.update(map(id, self._tensors.values()))
        tracer.given.inputs.update(map(id, inputs.values()))
        tracer.given.seen |= {id(x): x for x in teachers_of(step.context, ()).values()}
        hooks = [state for name, state in torch_internals.ambient_hooks() if name == 'a global module hook']
        for thing in (*self._templates, job.objective, job.gradient, *hooks):
            tracer.outside.add('the model' if isinstance(thing, nn.Module) else 'a hook', thing)
        for module in self._modules.values():
            tracer.modules.add('the model', module)
        for key, value in step.context.items():
            tracer.given.add(f'context[{key!r}]', value)

    def _state_after(self, step: _Step, form: Hashable) -> dict[Path, Tensor]:
        """The tensors that the next step would start from. The modules get their own back."""
        if form_of(step.context) != form:
            raise Unsupported(
                "the step changes its context's keys, shapes or plain numbers; a counter must be a tensor"
            )
        after = leaves_of(step.context, ('context',))
        for path, module in self._modules.items():
            for name, tensor in all_tensors(module).items():
                own = self._tensors.get((*path, name))
                if own is None or (tensor is not own and isinstance(own, nn.Parameter)):
                    raise Unsupported(f'the step replaces {name}')
                after[*path, name] = tensor
                if tensor is not own:
                    owner, _, key = name.rpartition('.')
                    setattr(module.get_submodule(owner), key, own)
        return after

    def _note_state(
        self, recorder: Recorder, inputs: dict[Path, Tensor], after: dict[Path, Tensor], step: _Step
    ) -> frozenset[Path]:
        """Make outputs of the tensors that have changed; returns those of the context that were written into."""
        graph = recorder.graph
        written = {path for path in after if recorder.value_of(inputs[path]) != graph.inputs[path]}
        moving = {storage_id(inputs[path]) for path in (*written, *(('weights', name) for name in step.parameters))}
        for path, leaf in after.items():
            value, name = recorder.value_of(leaf), path[-1] if path[0] == 'weights' else f'context{list(path[1:])}'
            if value == graph.inputs[path] and path not in written:
                continue
            fixed = path[0] == 'context' or path[1] in step.parameters or path[1] not in self.job.weights
            if path in self._tensors and fixed:
                raise Unsupported(f'the step itself changes {name}{self._tracer.places.of(str(name))}')
            if value[1:] != graph.inputs[path][1:] or leaf.requires_grad:
                raise Unsupported(f'the step changes the shape or type of {name}, or does not detach it')
            if storage_id(leaf) != storage_id(inputs[path]) and (path in written or storage_id(leaf) in moving):
                raise Unsupported(f'the step makes {name} share its memory with a tensor that changes')
            graph.outputs[path] = value
        return frozenset(path for path in written if path[0] == 'context')

    def _note_gradients(self, recorder: Recorder, step: _Step, gradients: Gradients) -> None:
        graph = recorder.graph
        for name, gradient in gradients.items():
            if gradient is not None:
                if (gradient.shape, gradient.dtype) != (step.weights[name].shape, step.weights[name].dtype):
                    raise Unsupported(f'the gradient of {name} does not have its shape and type')
                unused = name in (step.unreached or ())
                if not unused or recorder.varies(gradient) or gradient.is_meta or gradient.any():
                    graph.outputs['unreached' if unused else 'gradient', name] = recorder.value_of(gradient)


def _disturb(tensor: Tensor) -> Tensor:
    """Other values that are valid wherever these are."""
    return tensor * 0.75 if tensor.is_floating_point() else tensor.roll(1)


class _Spent(Spent):
    refused_as = 'a tensor that the step before it left on the model; make it a buffer'

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unsupported(f'the step uses {cls.refused_as}')


def _set_aside(tracer: Tracer, models: Iterable[nn.Module]) -> tuple[tuple[str, int], ...]:
    """Each container on the models that the step has put tensors in, and its length. Any other change is refused.

    Such tensors, like the features that a forward pass keeps, are harmless if no later step reads them. To find out,
    each is replaced by one that cannot be used.
    """
    modules = [module for model in models for module in model.modules()]
    tables = {id(table(x)) for x in modules for table in (torch_internals.own_parameters, torch_internals.own_buffers)}
    found = []
    for copy in tracer.modules.snapshot.changes():
        label = copy.describe()
        held: Any = copy.container if isinstance(copy, Items) else None
        if not isinstance(held, dict | list) or id(held) in tables or id(held) in tracer.outside.seen:
            raise Unsupported(f'the step changes {label}{tracer.places.of(label)}')
        assert isinstance(copy, Items)
        before = copy.pairs_before() if isinstance(held, dict) else dict(enumerate(copy.before))
        now = dict(held if isinstance(held, dict) else enumerate(held))
        changed = [key for key in now if key not in before or now[key] is not before[key]]
        if not before.keys() <= now.keys() or not all(_is_tensors(now[key]) for key in changed):
            raise Unsupported(f'the step changes {label}{tracer.places.of(label)}')
        for key in changed:
            held[key] = _spent(now[key])
        found += [(label, len(held))] + [(label, len(now[key])) for key in changed if isinstance(now[key], list | dict)]
    return tuple(sorted(found))


def _is_tensors(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return bool(value) and all(map(_is_tensors, value.values() if type(value) is dict else value))
    return isinstance(value, Tensor)


def _spent(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(0).as_subclass(_Spent)
    return {key: _spent(x) for key, x in value.items()} if type(value) is dict else type(value)(map(_spent, value))
