"""Decides how each call of a copy of the run's model is computed. The Python around the call runs as it is.

A call is admitted as a step would be. That of a small model is then replayed from its recording, and that of a large
one on a CPU runs on the loop engine's kernels. Any other is left to torch.
"""

import contextlib
import dataclasses
import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fling import jit
from fling.dataset.batches import Loader
from fling.engine.audit import Audit
from fling.engine.backends import cpu
from fling.engine.cohort.cache import CacheKey, Entry, admitted, entry_of
from fling.engine.cohort.recording import TRIAL_SAMPLES, Recording, record, record_for_admission
from fling.engine.interception import Failures, call_alone, current_handler, intercepted
from fling.engine.job import Job
from fling.engine.kernel_steps import room_for
from fling.engine.modules import instantiate, is_sealed, weights_of
from fling.engine.plain import prepared
from fling.engine.plan import NotReplayable, Unsupported, supervisor
from fling.engine.process import in_autocast
from fling.engine.python.reach import MODULE_TABLES
from fling.engine.python.snapshot import Snapshot
from fling.engine.replay.copies import Copied
from fling.engine.replay.objective import call_as_step, call_for_audit, rebuilt, results_of
from fling.engine.replay.passes import NO_GAIN, Passes, note_results
from fling.engine.replay.taped import TapedCall
from fling.engine.step import PureStep
from fling.engine.trees import Path
from fling.model.classifier import Classifier
from fling.utils.errors import first_line
from fling.utils.recipes import is_dense
from fling.utils.streams import generators_kept
from fling.utils.torch_internals import ambient_hooks

_PLAIN_ARGUMENTS = (type(None), bool, int, float, str)
_FORM, _STRIDE = operator.attrgetter('shape', 'dtype', 'device', 'requires_grad'), Tensor.stride
_MAX_MODULES = 16
_MAX_FORMS = 8
"""Each form of call costs a recording, so a client whose inputs all differ in shape gets no more than this."""
_MAX_FILTERS = 2**17
"""With more weights in its convolutions, a model is faster on the kernels than in a replay."""
_MAX_GPU_WEIGHT_BYTES, _MAX_GPU_INPUT_ENTRIES = 2**26, 2**19
"""Larger calls keep a GPU busy anyway, and a recording holds all of their intermediate values at once."""
_GUARDS_OF_COPIES = weakref.WeakKeyDictionary[Snapshot, Snapshot | None]()

Arguments = dict[int | str, Any]
"""By their place or keyword."""


class _Admitted(NamedTuple):
    entry: Entry
    guards: Snapshot
    """What must stay as it is for further calls of a copy that is unchanged."""


@contextlib.contextmanager
def replaying(template: nn.Module, weights: Sequence[Tensor], heavy: bool, batch_size: int) -> Iterator[None]:
    """``heavy`` says whether the loop engine's kernels suit the model, which has such weights.

    They get the calls that are not replayed. Those of a built-in model need no admission for that.
    """
    filters = sum(x.numel() for x in weights if x.dim() in (3, 4) and len(x) > 1 and jit.supports(x.dtype, x.device))
    small = filters > 0 and (filters <= _MAX_FILTERS or not heavy)
    small |= bool(weights) and weights[0].is_cuda and sum(x.nbytes for x in weights) <= _MAX_GPU_WEIGHT_BYTES
    on_kernels = heavy and not (isinstance(template, Classifier) and is_sealed(template))
    with contextlib.ExitStack() as stack:
        failures = stack.enter_context(Failures())

        def intercept(kind: Callable[..., _Calls], else_kernels: bool) -> None:
            calls = kind(template, else_kernels, weights[0].device, failures)
            stack.enter_context(intercepted(type(template), failures.watching(calls)))

        if on_kernels:
            intercept(_OnKernels, else_kernels=False)
        if heavy and filters:  # The later handler is asked first.
            intercept(functools.partial(_Taped, batch_size), else_kernels=True)
        if small:
            intercept(_Replayed, else_kernels=heavy)
        yield


class _Calls(ABC):
    """Admits each call, and passes on those that it cannot take. ``else_kernels`` says that these go to the kernels."""

    def __init__(self, template: nn.Module, else_kernels: bool, device: torch.device, failures: Failures) -> None:
        self._template, self._device, self._failures = template, device, failures
        self._else_kernels, self._otherwise = else_kernels, current_handler(type(template))
        self._children = _child_names(template)
        self._copies: dict[int, Copied] = {}
        self._forms: set[Hashable] = set()
        self._decided: dict[Hashable, Any] = supervisor().admitted.setdefault((type(self), else_kernels), {})
        """For all clients of a chunk, by the form of a call: with that of the model, or alone if none can help."""
        self._seen_once: set[Hashable] = set()

    @abstractmethod
    def _shape_of(self, argument: Tensor) -> Hashable:
        """Arguments that agree in this share a recording."""

    @abstractmethod
    def _record(self, job: Job, tensors: Arguments) -> Recording: ...

    @abstractmethod
    def _program(self, recording: Recording, job: Job, tensors: Arguments) -> Any:
        """What ``_compute`` needs of an admitted recording. Raises ``Unsupported`` if it cannot take the call."""

    def _compute(self, entry: Entry, copied: Copied, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return entry.program(copied.tensors | _inputs(_arguments(args, kwargs)), self.give_up)

    def give_up(self, reason: str) -> NoReturn:
        raise self._failures.noted(NotReplayable(f"calls of the model are torch's own, since {reason}"))

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _arguments(args, kwargs)
        call = self._form_of(arguments) if self._is_usual(arguments) else None
        copied = self._copied(module) if call and call not in self._decided else None
        entry = copied and self._admission(copied, arguments, call)
        if not (copied and entry):
            return self._otherwise(module, *args, **kwargs)
        try:
            return self._compute(entry, copied, args, kwargs)
        except (RuntimeError, IndexError, AssertionError, Unsupported) as error:  # the step's own comes up again
            self.give_up(f'one raised {first_line(error)}')

    def _is_usual(self, arguments: Arguments) -> bool:
        if ambient_hooks() or in_autocast() or torch.is_inference_mode_enabled() or jit.is_turned_off():
            return False
        return all(type(x) in _PLAIN_ARGUMENTS or _is_plain_tensor(x, self._device) for x in arguments.values())

    def _copied(self, module: nn.Module) -> Copied | None:
        copied = self._copies.get(id(module))
        if copied is None or not copied.is_unchanged():
            if _child_names(module) != self._children:  # such as the blocks inside an ``nn.Sequential``
                return None
            if len(self._copies) >= _MAX_MODULES:
                self._copies.clear()
            copied = self._copies[id(module)] = Copied(module, self._template)
        return copied if copied.is_faithful else None

    def _form_of(self, arguments: Arguments) -> Hashable:
        given = [(key, (self._shape_of(x), x.dtype) if type(x) is Tensor else repr(x)) for key, x in arguments.items()]
        return torch.is_grad_enabled(), torch.get_default_dtype(), *given

    def _admission(self, copied: Copied, arguments: Arguments, call: Hashable) -> Entry | None:
        tensors = copied.tensors.values()
        form = call, *map(_FORM, tensors), *map(_STRIDE, tensors)
        found = copied.admitted.get(form)
        if not found or found.guards.changes():
            found = copied.admitted[form] = self._look_up(copied, arguments, call, (copied.modes, form))
        return found and found.entry

    def _look_up(self, copied: Copied, arguments: Arguments, call: Hashable, form: Hashable) -> _Admitted | None:
        if form not in self._forms:
            if form not in self._seen_once and any(type(x) in (int, float) for x in arguments.values()):
                self._seen_once.add(form)  # A number that follows a schedule would cost a recording at each step.
                return None
            if len(self._forms) >= _MAX_FORMS:
                return None
            self._forms.add(form)
        decided = self._decided
        earlier = filter(None, copied.admitted.values())
        stale = decided.get(form, True) and any(each.entry.recording.guards.changes() for each in earlier)
        if stale and not Copied(copied.module, self._template).is_faithful:  # The template may be what has changed.
            return None
        if form not in decided or (decided[form] and decided[form].entry.recording.guards.changes()):
            try:
                entry = self._admit(copied, arguments, call, form)
                if (guards := entry.recording.guards) not in _GUARDS_OF_COPIES:
                    _GUARDS_OF_COPIES[guards] = _without_template(guards, self._template)
                decided[form] = _Admitted(entry, _GUARDS_OF_COPIES[guards] or guards)
            except (Unsupported, torch.OutOfMemoryError) as refusal:
                decided[form] = None
                if str(refusal) != NO_GAIN and not self._else_kernels:  # else there is nothing for the user to mend
                    supervisor().note(f"Some calls of the model are torch's own: {refusal}")
        return decided[form]

    def _admit(self, copied: Copied, arguments: Arguments, call: Hashable, form: Hashable) -> Entry:
        job, purpose = self._job(copied, arguments), (type(self), form)
        tensors = {key: x for key, x in arguments.items() if type(x) is Tensor}
        with torch.enable_grad():
            entry = entry_of(job, (purpose, self._else_kernels), CacheKey(), lambda: self._record(job, tensors))
        try:
            recording = admitted(entry.recording, job)
            entry.program = entry.program or self._program(recording, job, tensors)
        except Unsupported as refusal:  # It would be in vain to compare each further client's module with the template.
            entry.recording.refusal, self._decided[call] = str(refusal), None
            raise
        if supervisor().audit and purpose not in supervisor().audited:
            supervisor().audited.add(purpose)
            self._audit(dataclasses.replace(job, objective=call_for_audit), {'x': tensors}, entry)
        return entry

    def _job(self, copied: Copied, arguments: Arguments) -> Job:
        template, tensors = self._template, {path[1]: x for path, x in copied.tensors.items()}
        trained = tuple(name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
        flags = dict(template.named_parameters())
        if not all(name in flags and flags[name].requires_grad for name in trained):
            raise Unsupported('the client trains a tensor that the model does not')
        if torch.is_grad_enabled() and not trained:  # It would be recorded under ``no_grad``, which its code can tell.
            raise Unsupported('a frozen model is called outside torch.no_grad()')
        if not all(x.device == self._device and x.is_contiguous() for x in tensors.values()):
            raise Unsupported("the model's tensors are not all contiguous and on the run's device")
        if any(type(layer).train is not nn.Module.train for layer in template.modules()):
            raise Unsupported('a layer has a train method of its own')
        context = {
            'modes': copied.modes,
            'frozen': tuple(name for name, x in flags.items() if x.requires_grad and not tensors[name].requires_grad),
            'arguments': {k: None if type(x) is Tensor else x for k, x in arguments.items()},
        }
        dtype = next(x.dtype for x in tensors.values() if x.is_floating_point())
        loader = Loader([], 1, 0, device=self._device, dtype=dtype)
        job = Job(template, weights_of(copied.module), loader, None, call_as_step, context, 0, bool(trained))
        job.trainable, job.module_is_seen = trained, True
        return job

    def _audit(self, job: Job, batch: dict[str, Any], entry: Entry) -> None:
        """On a copy of the module, which takes one step each way."""
        audit, model = Audit(job), instantiate(job.model, job.weights)
        audit.start(job.weights, job.context, batch, None)
        copied = Copied(model, job.model)

        def fast(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._compute(entry, copied, args, kwargs)

        with generators_kept(), prepared(model, job), intercepted(type(model), fast):
            step = PureStep(job, model, batch, None, 0.0)
            try:
                gradients = step.take()
            except (RuntimeError, IndexError, AssertionError, Unsupported) as error:
                self.give_up(f'one raised {first_line(error)}')
        audit.finish(gradients, step.metrics, weights_of(model), job.context)


class _Replayed(_Calls):
    def _shape_of(self, argument: Tensor) -> Hashable:
        return argument.shape

    def _record(self, job: Job, tensors: Arguments) -> Recording:
        return record(job, {'batch': {'x': tensors}, 'second': None}, True, note_results)

    def _program(self, recording: Recording, job: Job, tensors: Arguments) -> Passes:
        return Passes(recording.graph, self._else_kernels)


class _Taped(_Calls):
    """Tapes take some seconds to make, so they are only for a client's full batches of one shape.

    Which calls those are must not depend on what a process has seen before, since they refuse second derivatives.
    """

    def __init__(self, batch_size: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._batch_size = batch_size
        self._shapes: list[torch.Size] = []

    def _is_usual(self, arguments: Arguments) -> bool:
        if not super()._is_usual(arguments):
            return False
        shapes = [x.shape for x in arguments.values() if type(x) is Tensor]
        if not self._shapes and {shape[:1] for shape in shapes} in ({(self._batch_size,)}, {(2 * self._batch_size,)}):
            self._shapes = shapes
        return bool(shapes) and shapes == self._shapes

    def _shape_of(self, argument: Tensor) -> Hashable:
        return argument.shape, argument.stride(), torch.backends.mkldnn.enabled  # which decides some results' strides

    def _record(self, job: Job, tensors: Arguments) -> Recording:
        trial = _admission_of(job, {key: x[:TRIAL_SAMPLES] for key, x in tensors.items()})
        if not trial.refusal and room_for(trial.graph) * TRIAL_SAMPLES < self._shapes[0][0]:
            trial.refusal = NO_GAIN
        return trial if trial.refusal else _admission_of(job, tensors)

    def _program(self, recording: Recording, job: Job, tensors: Arguments) -> TapedCall:
        _check_layouts(recording)
        return TapedCall(job, tensors)


class _OnKernels(_Calls):
    """The model's Python runs at each call, so one recording of a few samples admits inputs of all sizes."""

    def _shape_of(self, argument: Tensor) -> Hashable:
        return argument.dim()

    def _record(self, job: Job, tensors: Arguments) -> Recording:
        if len({x.shape[:1] or None for x in tensors.values()} - {None}) == 1:
            tensors = {key: x[:TRIAL_SAMPLES] if x.dim() else x for key, x in tensors.items()}
        return _admission_of(job, tensors)

    def _program(self, recording: Recording, job: Job, tensors: Arguments) -> None:
        _check_layouts(recording)

    def _compute(self, entry: Entry, copied: Copied, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with cpu.FastKernels():
            output = call_alone(copied.module, *args, **kwargs)
        return _in_torchs_layout(output)


def _admission_of(job: Job, tensors: Arguments) -> Recording:
    return record_for_admission(job, {'batch': {'x': tensors}, 'second': None}, note_results)


def _check_layouts(recording: Recording) -> None:
    if recording.depends_on_layout:
        raise Unsupported(recording.depends_on_layout)


def _without_template(guards: Snapshot, template: nn.Module) -> Snapshot | None:
    """A copy has layers and tensors of its own, so the template's matter only if its code has another way to them."""
    parts = [*template.modules(), *template.parameters(), *template.buffers()]
    tables = [vars(layer)[name] for layer in template.modules() for name in MODULE_TABLES & vars(layer).keys()]
    own = {*map(id, parts), *map(id, map(vars, parts)), *(id(x) for x in tables if isinstance(x, dict | set))}
    return guards.apart_from(own) if own.isdisjoint(guards.reached_again) else None


def _arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def _child_names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_children()]


def _is_plain_tensor(x: Any, device: torch.device) -> bool:
    plain = type(x) is Tensor and is_dense(x) and x.device == device and x.is_contiguous() and not x.requires_grad
    return plain and (x.is_cpu or x.numel() <= _MAX_GPU_INPUT_ENTRIES)


def _inputs(arguments: Arguments) -> dict[Path, Tensor]:
    return {('batch', 'x', key): x for key, x in arguments.items() if type(x) is Tensor}


def _in_torchs_layout(output: Any) -> Any:
    """A copy of one of several results would not be what the others were computed from."""
    results = results_of(output)
    if sum(x.requires_grad for x in results.values()) > 1 and not all(x.is_contiguous() for x in results.values()):
        raise Unsupported('several outputs in another layout')
    return rebuilt(type(output), {key: x.contiguous() for key, x in results.items()})
