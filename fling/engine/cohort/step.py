"""Runs one client's step by its own model and hooks, with the recorder listening."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fling.engine.cohort.calls import ValueGuard
from fling.engine.cohort.graph import Graph, Path, Unsupported
from fling.engine.cohort.guards import Watch, only_torch_draws, stand_in
from fling.engine.cohort.recorder import Recorder
from fling.engine.cohort.trees import form_of, is_number, leaves_of, replace_leaves
from fling.engine.frozen import Frozen
from fling.engine.job import Batch, Context, Job, Step
from fling.engine.modules import live_tensors
from fling.utils.weights import Weights

Slot = tuple[dict[str, Any], str, str]
"""A module's dict of parameters or buffers, a key in it, and the name of that tensor in the weights."""

_SLOTS: weakref.WeakKeyDictionary[nn.Module, list[Slot]] = weakref.WeakKeyDictionary()


def _slots_of(model: nn.Module) -> list[Slot]:
    if model not in _SLOTS:
        names = {id(tensor): name for name, tensor in live_tensors(model).items()}
        homes: list[Any] = [home for module in model.modules() for home in (module._parameters, module._buffers)]
        _SLOTS[model] = [(home, key, names[id(x)]) for home in homes for key, x in home.items() if id(x) in names]
    return _SLOTS[model]


@contextlib.contextmanager
def _lent(model: nn.Module, tensors: dict[str, Tensor], training: bool) -> Iterator[None]:
    """Let ``model`` hold ``tensors`` for a while. Those that it replaces meanwhile are replaced in the dict."""
    slots = _slots_of(model)
    homes: list[Any] = [home for module in model.modules() for home in (module._parameters, module._buffers)]
    originals = [dict(home) for home in homes]
    modes = [(vars(module), module.training) for module in model.modules()]
    try:
        for home, key, name in slots:
            home[key] = tensors[name]
        held = [dict(home) for home in homes]
        model.train(training)
        flags = [attributes['training'] for attributes, _ in modes]
        yield
        if flags != [attributes['training'] for attributes, _ in modes]:
            raise Unsupported('the step leaves a module in another mode than it found it in')
        tensors.update({name: home[key] for home, key, name in slots if home[key] is not tensors[name]})
        in_weights = {(id(home), key) for home, key, _ in slots}
        for home, before in zip(homes, held, strict=True):
            if any(home[key] is not before.get(key) and (id(home), key) not in in_weights for key in home):
                raise Unsupported('the model replaces a buffer that is not in its state dict')
    finally:
        for home, original in zip(homes, originals, strict=True):
            home.clear()
            home.update(original)
        for attributes, mode in modes:
            attributes['training'] = mode


class _RecordedFrozen(Frozen):
    """A teacher that keeps nothing between calls, so that all it computes is recorded."""

    def __init__(self, watch: Watch, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        super().__init__(model, weights)
        watch.add('a teacher', model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _lent(self.model, dict(self.weights), training=False):
            return self._run(self.model, args, kwargs)


class _RecordedStep(Step):
    def __init__(self, job: Job, hooks: Any, inputs: dict[str, Any], seen: dict[str, Any]) -> None:
        self.job, self.hooks, self._seen = job, hooks, seen
        self.tensors: dict[str, Tensor] = inputs['weights']
        self.batch, self.second_batch, self.context = inputs['batch'], inputs['second'], inputs['context']
        self.weights = Weights((name, x) for name, x in self.tensors.items() if job.train and name in job.trainable)
        self.metrics: dict[str, Any] = {}

    @property
    def lr(self) -> float:  # type: ignore[override]
        self._seen['step.lr'] = rate = (self.job.optimizer or {})['lr']
        return rate

    def grad(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> Weights:
        reached = self.reached_gradients(weights, batch, track)
        return Weights(
            (name, reached[name] if name in reached else torch.zeros_like(x)) for name, x in self.weights.items()
        )

    def log(self, **metrics: Tensor) -> None:
        self.metrics |= metrics

    def reached_gradients(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> dict[str, Tensor]:
        """The gradients of the parameters that the loss depends on. Optimizers pass over the others."""
        at = self.weights if weights is None else weights
        variables = {name: at[name].detach().requires_grad_() for name in self.weights}
        others = {name: x if track else x.clone() for name, x in self.tensors.items() if name not in variables}
        tensors = others | variables
        # The backward pass may read the model too: activation checkpointing runs its layers again.
        with torch.enable_grad(), _lent(self.job.model, tensors, self.job.train):
            loss, metrics = self.objective(batch or self.batch, self.context if track else dict(self.context))
            gradients = torch.autograd.grad(loss, list(variables.values()), allow_unused=True)
        if track:
            self.tensors.update({name: tensors[name] for name in (tensors if weights is None else others)})
            self.log(**metrics)
        return {name: gradient for name, gradient in zip(variables, gradients, strict=True) if gradient is not None}

    def objective(self, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        job, device = self.job, torch.device(self.job.feed.device).type
        precision = (
            torch.autocast(device, job.autocast, cache_enabled=False) if job.autocast else contextlib.nullcontext()
        )
        with precision:
            return job.objective(self.hooks, job.model, batch, context)

    def take(self) -> Mapping[str, Tensor]:
        """Do the step up to the optimizer, and return what that gets."""
        with torch.no_grad():
            if not self.job.train:
                with _lent(self.job.model, self.tensors, False):
                    self.log(**self.objective(self.batch, self.context)[1])
                return {}
            if self.job.gradient is None:
                return self.reached_gradients()
            gradients = self.job.gradient(self.hooks, self)
            return {name: gradients[name] for name in self.weights if gradients[name] is not None}


@contextlib.contextmanager
def _portable_operators() -> Iterator[None]:
    """Have torch choose operators that are the same on every device and stack well, rather than its fused ones."""
    fast_attention, cudnn = torch.backends.mha.get_fastpath_enabled(), torch._C._get_cudnn_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        torch._C._set_cudnn_enabled(cudnn)


class Recording:
    """Records the step that ``jobs`` have in common. On leaving the block, no trace of that is left anywhere.

    ``numbers`` are the places in the context whose numbers become inputs, as 0-d float64 tensors.
    """

    def __init__(self, jobs: Sequence[Job], numbers: frozenset[Path]) -> None:
        self.job, self.clients, self.numbers = jobs[0], [job.hooks for job in jobs], numbers
        self.seen: dict[str, Any] = {}
        """The plain values outside the context that the step has read."""
        self._watch = Watch()

    def __enter__(self) -> 'Recording':
        for thing in (self.job.model, self.job.objective, self.job.gradient):
            self._watch.add('the model', thing)
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        changed = self._watch.undo()
        if changed and kind is None:
            raise Unsupported(f'the step changes {changed[0]}, a Python object')

    def confirm(self, graph: Graph, batches: dict[str, Any]) -> None:
        """Check that a further step, on other values, is computed by the same operators."""
        if not graph.same_as(self.record(batches, disturbed=True)):
            raise Unsupported('the operators or constants of the step change from one call to the next')

    def record(self, batches: dict[str, Any], disturbed: bool = False) -> Graph:
        """``batches`` has one client's ``batch`` and ``second``."""
        job, recorder = self.job, Recorder(self.job.feed.device)
        trees = {'weights': dict(job.weights), 'context': job.context, **batches}
        tensors = {}
        for path, leaf in leaves_of(trees, ()).items():
            if path in self.numbers:
                leaf = torch.full((), leaf, dtype=torch.float64, device=job.feed.device)
            if isinstance(leaf, Tensor):
                tensors[path] = recorder.add_input(path, _disturb(leaf) if disturbed else leaf)
        inputs = replace_leaves(trees, (), tensors, functools.partial(_RecordedFrozen, self._watch))
        form, before = form_of(inputs['context']), leaves_of(inputs['context'], ('context',))
        step = _RecordedStep(job, stand_in(self.clients, self._watch, recorder.refuse, self.seen), inputs, self.seen)
        try:
            with only_torch_draws(recorder.refuse), _portable_operators():
                with recorder, ValueGuard(recorder):
                    gradients = step.take()
                recorder.check_chance()
        except (Unsupported, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise recorder.refusal or Unsupported(f'the step raised {type(error).__name__}: {error}') from error
        if recorder.refusal:
            raise recorder.refusal
        if form_of(step.context) != form:
            raise Unsupported('the step changes the keys, shapes or types of its context')
        after = leaves_of({'weights': step.tensors, 'context': step.context}, ())
        if any(is_number(leaf) and leaf != after[path] for path, leaf in before.items()):
            raise Unsupported('the step changes a plain number in its context; make it a 0-d tensor')
        return self._with_outputs(recorder, step, gradients, after)

    def _with_outputs(
        self, recorder: Recorder, step: _RecordedStep, gradients: Mapping[str, Tensor], after: dict[Path, Any]
    ) -> Graph:
        graph = recorder.graph
        for path, leaf in after.items():
            if isinstance(leaf, Tensor) and (value := recorder.value_of(leaf)) != graph.inputs[path]:
                if path in self.numbers or path[0] == 'weights' and path[1] in step.weights:
                    raise Unsupported(f'the step itself changes {path[1]}')
                if value[1:] != graph.inputs[path][1:]:
                    raise Unsupported(f'the step changes the shape or type of {path[1]}')
                graph.outputs[path] = value
        for name, gradient in gradients.items():
            if gradient.shape != step.weights[name].shape:
                raise Unsupported(f'the gradient of {name} does not have its shape')
            graph.outputs['gradient', name] = recorder.value_of(gradient)
        for name, metric in step.metrics.items():
            if is_number(metric):
                metric = torch.full((), metric, dtype=torch.float64, device=self.job.feed.device)
            if not isinstance(metric, Tensor) or metric.numel() != 1:
                raise Unsupported(f'the metric {name} is not a single number')
            graph.outputs['metric', name] = recorder.value_of(metric)
        return graph


def _disturb(tensor: Tensor) -> Tensor:
    """Other values that are valid wherever these are."""
    return tensor * 0.75 if tensor.is_floating_point() else tensor.roll(1)
