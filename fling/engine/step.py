"""One step on a live module. Every engine goes through this code: at each step, or once while it records."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.accumulation import accumulated
from fling.engine.job import Batch, Context, Job, Step
from fling.engine.trees import Path, leaves_of, replace_leaves
from fling.utils.monitor import VariableMonitor
from fling.utils.weights import Weights

Gradients = dict[str, Tensor | None]
"""``None`` for a parameter that the optimizer is to pass over."""
Named = Sequence[tuple[str, Tensor]]
_LOSS_SCALE = 256.0
"""In float16, gradients below 6e-8 would vanish. The scale is fixed, so that no step is skipped or waits for a GPU."""


class ModuleStep(Step):
    """``named`` are the model's parameters, if the caller has listed them."""

    def __init__(
        self, job: Job, model: nn.Module, batch: Batch, second_batch: Batch | None, lr: float, named: Named = ()
    ) -> None:
        self.job, self.model, self.batch, self.second_batch, self.lr = job, model, batch, second_batch, lr
        self.context = job.context
        self.parameters = {name: tensor for name, tensor in named or model.named_parameters() if tensor.requires_grad}
        self.metrics: dict[str, Any] = {}
        self.unreached: set[str] | None = None
        """The parameters that the objective has depended on in none of this step's passes."""

    @functools.cached_property
    def weights(self) -> Weights:  # type: ignore[override]
        return Weights((name, tensor.detach()) for name, tensor in self.parameters.items())

    def grad(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> Weights:
        return Weights(
            (name, torch.zeros_like(self.weights[name]) if gradient is None else gradient)
            for name, gradient in self._gradients(weights, batch, track).items()
        )

    def log(self, **metrics: Tensor) -> None:
        self.metrics |= metrics

    def take(self) -> Gradients:
        """Do the step up to the optimizer, and return what the hooks give that."""
        job, before = self.job, dict(self.context)
        with torch.no_grad():
            if not job.train:
                self.log(**self._objective(self.batch, self.context)[1])
                return {}
            gradients = job.gradient(job.hooks, self) if job.gradient else self._gradients()
            for key, value in self.context.items():
                if value is not before.get(key) and (aliases := self.moving_with_model(value)):
                    self.context[key] = replace_leaves(value, (), {path: x.clone() for path, x in aliases.items()})
        return {name: gradients[name] for name in self.parameters}

    def without_unused(self, gradients: Gradients) -> Gradients:
        """``grad`` gives zeros for a parameter that the loss does not reach. If they stay zeros, it is left alone."""
        unused = [name for name in self.unreached or () if (x := gradients[name]) is not None and not x.any()]
        return gradients | dict.fromkeys(unused)

    def moving_with_model(self, value: Any) -> dict[Path, Tensor]:
        """The parts of a value that the optimizer would change, such as ``step.weights``. A context gets copies."""
        live = {_address(tensor) for tensor in self.parameters.values()}
        return {path: tensor for path, tensor in leaves_of(value, ()).items() if _address(tensor) in live}

    def differentiate(self, loss: Tensor) -> Sequence[Tensor | None]:
        for parameter in self.parameters.values():
            parameter.grad = None
        loss.backward()
        return [parameter.grad for parameter in self.parameters.values()]

    def _gradients(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> Gradients:
        swaps = [] if weights is None else [(tensor, weights[name]) for name, tensor in self.parameters.items()]
        with swapped(swaps), contextlib.nullcontext() if track else _buffers_kept(self.model), torch.enable_grad():
            found, metrics = self._pass(batch or self.batch, self.context if track else dict(self.context))
            gradients = dict(zip(self.parameters, found, strict=True))
        if track:
            self.log(**metrics)
        unreached = {name for name, gradient in gradients.items() if gradient is None}
        self.unreached = unreached if self.unreached is None else unreached & self.unreached
        return gradients

    def _pass(self, batch: Batch, context: Context) -> tuple[Sequence[Tensor | None], dict[str, Tensor]]:
        if (size := self.job.micro_batch) and len(batch.get('y', ())) > size:
            return accumulated(batch, size, lambda part: self._objective(part, context), self._backward)
        loss, metrics = self._objective(batch, context)
        return self._backward(loss), metrics

    def _backward(self, loss: Tensor) -> Sequence[Tensor | None]:
        if self.job.autocast is not torch.float16:
            return self.differentiate(loss)
        return [None if x is None else x / _LOSS_SCALE for x in self.differentiate(loss.float() * _LOSS_SCALE)]

    def _objective(self, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        job = self.job
        with torch.autocast(job.loader.device.type, job.autocast) if job.autocast else contextlib.nullcontext():
            return job.objective(job.hooks, self.model, batch, context)


class PureStep(ModuleStep):
    """An admitted step. It has no hooks on parameters and no other leaves, so gradients need not be accumulated."""

    def differentiate(self, loss: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None


@contextlib.contextmanager
def swapped(swaps: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Within it, each tensor has the data that it is paired with."""
    originals = [tensor.data for tensor, _ in swaps]
    for tensor, value in swaps:
        tensor.data = value
    try:
        yield
    finally:
        for (tensor, _), original in zip(swaps, originals, strict=True):
            tensor.data = original


@contextlib.contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """The model may write to its buffers, or assign new ones."""
    held = [(module, *buffer) for module in model.modules() for buffer in module.named_buffers(recurse=False)]
    with swapped([(buffer, buffer.clone()) for buffer in model.buffers()]):
        yield
    for module, name, buffer in held:
        if getattr(module, name) is not buffer:
            setattr(module, name, buffer)


def apply(step: ModuleStep, gradients: Gradients, monitor: VariableMonitor, optimizer: Any) -> None:
    """Finish a step that has been taken."""
    if step.job.train:
        for name, gradient in step.without_unused(gradients).items():
            step.parameters[name].grad = gradient
        optimizer.step()
    monitor.append(step.metrics, len(step.batch['y']))


def step_on(
    job: Job,
    model: nn.Module,
    batch: Batch,
    second_batch: Batch | None,
    monitor: VariableMonitor,
    optimizer: Any = None,
) -> None:
    """Train or evaluate on one batch, by the job's hooks."""
    step = ModuleStep(job, model, batch, second_batch, optimizer.param_groups[0]['lr'] if job.train else 0.0)
    apply(step, step.take(), monitor, optimizer)
