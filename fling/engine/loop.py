"""The loop engine: one client at a time, on an ordinary module. It runs anything."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine import kernels
from fling.engine.job import Batch, Job, Outcome, Step
from fling.engine.modules import instantiate, set_mode, weights_of
from fling.engine.optimizers import local_optimizer
from fling.engine.readings import Tally, mean_of
from fling.utils.monitor import VariableMonitor
from fling.utils.streams import seeded
from fling.utils.weights import Weights

TakeStep = Callable[[Any, Any, Tally, Any], None]
"""``(data, second data or None, tally, optimizer or None)``: do whatever one batch calls for."""
Scope = Callable[[], contextlib.AbstractContextManager[Any]]
"""What the step hooks run within."""
Named = Sequence[tuple[str, Tensor]]


class ModuleStep(Step):
    """A step on a live module."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        batch: Batch,
        second_batch: Batch | None,
        lr: float,
        named: Named = (),
    ) -> None:
        self.job, self.model, self.batch, self.second_batch, self.lr = job, model, batch, second_batch, lr
        self.context = job.context
        self.parameters = {name: tensor for name, tensor in named or model.named_parameters() if tensor.requires_grad}
        self.metrics: dict[str, Tensor] = {}

    @functools.cached_property
    def weights(self) -> Weights:  # type: ignore[override]
        return Weights((name, tensor.detach()) for name, tensor in self.parameters.items())

    def grad(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> Weights:
        return Weights(
            (name, torch.zeros_like(self.weights[name]) if gradient is None else gradient)
            for name, gradient in self.sparse_grad(weights, batch, track).items()
        )

    def sparse_grad(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> dict[str, Tensor | None]:
        """Like ``grad``, but a parameter that the loss does not reach gets ``None``, which optimizers pass over."""
        swaps: list[tuple[Tensor, Tensor]] = []
        swaps += [] if weights is None else [(tensor, weights[name]) for name, tensor in self.parameters.items()]
        swaps += [] if track else [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with _swapped(swaps), torch.enable_grad():
            context = self.context if track else dict(self.context)
            loss, metrics = call_objective(self.job, self.model, batch or self.batch, context)
            gradients = torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)
        if track:
            self.log(**metrics)
        return dict(zip(self.parameters, gradients, strict=True))

    def log(self, **metrics: Tensor) -> None:
        self.metrics |= metrics


@contextlib.contextmanager
def _swapped(swaps: list[tuple[Any, Tensor]]) -> Iterator[None]:
    originals = [tensor.data for tensor, _ in swaps]
    for tensor, value in swaps:
        tensor.data = value
    try:
        yield
    finally:
        for (tensor, _), original in zip(swaps, originals, strict=True):
            tensor.data = original


def call_objective(job: Job, model: nn.Module, batch: Batch, context: dict) -> tuple[Tensor, dict[str, Tensor]]:
    device = torch.device(job.feed.device).type if job.autocast else 'cpu'
    with torch.autocast(device, job.autocast) if job.autocast else contextlib.nullcontext():
        return job.objective(job.hooks, model, batch, context)


def train_on(
    job: Job,
    model: nn.Module,
    batch: Batch,
    second_batch: Batch | None,
    monitor: VariableMonitor,
    optimizer: Any,
    scope: Scope = contextlib.nullcontext,
    named: Named = (),
) -> None:
    """One optimizer step by the job's hooks. ``named`` are the model's parameters, if the caller has listed them."""
    step = ModuleStep(job, model, batch, second_batch, optimizer.param_groups[0]['lr'], named)
    with torch.no_grad(), scope():
        gradients = job.gradient(job.hooks, step) if job.gradient else step.sparse_grad()
    for name, parameter in step.parameters.items():
        parameter.grad = gradients[name]
    optimizer.step()
    monitor.append(step.metrics, len(batch['y']))


def score_on(job: Job, model: nn.Module, batch: Batch, monitor: VariableMonitor) -> None:
    monitor.append(call_objective(job, model, batch, job.context)[1], len(batch['y']))


def as_batch(data: Mapping[str, Any]) -> Batch:
    return {'x': data['input'], 'y': data['class_id']}


def run(job: Job) -> Outcome:
    """Do a job by its hooks, on the faster kernels if they suit it.

    Some code takes only contiguous tensors. If it fails on ours, the job starts again on torch's own kernels, where
    any other error comes up as well. Once ``after_epoch`` has seen an epoch, there is no starting again.
    """
    if not kernels.suits(job.weights.values(), job.feed.batch_size):
        return _run_hooks(job, contextlib.nullcontext)
    afresh = dataclasses.replace(job, feed=copy.copy(job.feed), second_feed=copy.copy(job.second_feed))
    context, reported = _laid_out(job.context, torch.channels_last), False

    def after_epoch(outcome: Outcome) -> None:
        nonlocal reported
        assert job.after_epoch
        reported, outcome = True, _contiguous(outcome)
        job.after_epoch(outcome)
        context.update(_laid_out(outcome.context, torch.channels_last))

    weights = _laid_out(job.weights, torch.channels_last)
    fast = dataclasses.replace(job, weights=weights, context=context, after_epoch=job.after_epoch and after_epoch)
    try:
        return _contiguous(_run_hooks(fast, kernels.FastKernels))
    except (RuntimeError, AssertionError):
        if reported:
            raise
    return _run_hooks(afresh, contextlib.nullcontext)


def _laid_out(tree: Any, layout: torch.memory_format) -> Any:
    """``Weights``, or a context with some in it, with the convolutions' weights in that layout."""
    if isinstance(tree, Weights):
        return tree.map(lambda tensor: tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor)
    if type(tree) is dict:
        return {key: _laid_out(value, layout) for key, value in tree.items()}
    return type(tree)(_laid_out(value, layout) for value in tree) if type(tree) in (list, tuple) else tree


def _contiguous(outcome: Outcome) -> Outcome:
    weights, context = _laid_out((outcome.weights, outcome.context), torch.contiguous_format)
    return dataclasses.replace(outcome, weights=weights, context=context)


def _run_hooks(job: Job, scope: Scope) -> Outcome:
    model = instantiate(job.model, job.weights)
    named = list(model.named_parameters()) if job.train else []
    if not job.train:
        kernels.hold_constant(model)

    def take_step(data: Any, second: Any, tally: Tally, optimizer: Any) -> None:
        if job.train:
            train_on(job, model, as_batch(data), second and as_batch(second), tally, optimizer, scope, named)
        else:
            with scope():
                score_on(job, model, as_batch(data), tally)

    return _epochs(job, model, take_step, named)


def run_epochs(job: Job, model: nn.Module, take_step: TakeStep) -> Outcome:
    """Go through the job's batches on ``model`` itself, which is in the job's mode for that long."""
    named = list(model.named_parameters())
    flags, was_training = {parameter: parameter.requires_grad for _, parameter in named}, model.training
    try:
        with kernels.fast_builtin_models(flags, getattr(job.feed, 'batch_size', None) or 1):
            return _epochs(job, model, take_step, named)
    finally:
        set_mode(model, was_training)
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag).grad = None


def _epochs(job: Job, model: nn.Module, take_step: TakeStep, named: Named) -> Outcome:
    steps, samples = 0, len(job.feed.dataset)
    tallies = [Tally() for _ in range(job.epochs if job.train else 1)]
    with seeded(job.seed), torch.set_grad_enabled(job.train):
        trained = _prepare(model, job, named)
        optimizer = local_optimizer(trained, **job.optimizer) if job.train and job.optimizer else None
        for tally in tallies:
            seconds = iter(job.second_feed or ())
            for data in job.feed:
                take_step(data, next(seconds, None), tally, optimizer)
                steps += 1
            if job.after_epoch:
                job.after_epoch(Outcome(weights_of(model).clone(), job.context, steps, tally.variable_mean, samples))
    read = functools.partial(mean_of, [(tally.variable_mean, 1) for tally in tallies])
    weights = weights_of(model) if job.train else job.weights
    return Outcome(weights, job.context, steps, read, samples * len(tallies))


def _prepare(model: nn.Module, job: Job, named: Named) -> list[Tensor]:
    """Set the mode, and let only the job's parameters take gradients; returns those."""
    set_mode(model, job.train)
    wanted = set(job.trainable)
    for name, parameter in named if job.train else ():
        parameter.requires_grad_(name in wanted)
    return [parameter for _, parameter in named if parameter.requires_grad]
