"""The plain engine: stock PyTorch, one client after another. It defines what a job means."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.job import Job, Outcome, as_batch
from fling.engine.modules import instantiate, weights_of
from fling.engine.optimizers import load_state, saved_state, set_rate
from fling.engine.step import step_on
from fling.utils.devices import DeviceMonitor
from fling.utils.monitor import pool_lazy
from fling.utils.optimizer import get_optimizer
from fling.utils.streams import seeded

TakeStep = Callable[[Any, Any, DeviceMonitor, Any], None]
"""``(data, second data or None, monitor, optimizer or None)``: do whatever one batch calls for."""


def run(job: Job, make_optimizer: Callable[..., Any] = get_optimizer) -> Outcome:
    """Do a job by its hooks, on the client's own module or on a new one."""
    with job.own_module() if job.own_module else contextlib.nullcontext(instantiate(job.model, job.weights)) as model:

        def take_step(data: Any, second: Any, monitor: DeviceMonitor, optimizer: Any) -> None:
            step_on(job, model, as_batch(data), second and as_batch(second), monitor, optimizer)

        return run_epochs(job, model, take_step, make_optimizer)


def run_epochs(
    job: Job, model: nn.Module, take_step: TakeStep, make_optimizer: Callable[..., Any] = get_optimizer
) -> Outcome:
    """Go through the job's batches on ``model`` itself. The outcome's weights share the model's memory."""
    steps, samples = 0, len(job.loader.dataset)
    monitors = [DeviceMonitor() for _ in range(job.passes)]
    with seeded(job.seed), torch.set_grad_enabled(job.train), prepared(model, job) as trained:
        optimizer: Any = make_optimizer([*trained.values()], **job.optimizer) if job.train and job.optimizer else None
        if job.optimizer_state:
            load_state(optimizer, trained, job.optimizer_state)
        for epoch, monitor in enumerate(monitors, 1):
            seconds = iter(job.second_loader or ())
            for data in job.loader:
                if job.schedule:
                    set_rate(optimizer, job.rate_at(steps))
                take_step(data, next(seconds, None), monitor, optimizer)
                steps += 1
            if job.after_epoch:
                so_far = Outcome(weights_of(model).clone(), job.context, steps, monitor.variable_mean, samples)
                job.report_epoch(epoch, so_far)
    read = functools.partial(pool_lazy, [(monitor.variable_mean, 1) for monitor in monitors])
    weights = weights_of(model) if job.train else job.weights
    state = None if job.optimizer_state is None else saved_state(optimizer, trained)
    return Outcome(weights, job.context, steps, read, samples * len(monitors), state)


@contextlib.contextmanager
def prepared(model: nn.Module, job: Job) -> Iterator[dict[str, Tensor]]:
    """For a while the model is in the job's mode, and only the job's parameters take gradients; gives those."""
    named, wanted, was_training = list(model.named_parameters()), set(job.trainable), model.training
    model.train(job.train)
    flags = [parameter.requires_grad for _, parameter in named]
    try:
        for name, parameter in named if job.train else ():
            parameter.requires_grad_(name in wanted and parameter.requires_grad)
        yield {name: parameter for name, parameter in named if name in wanted}
    finally:
        model.train(was_training)
        for (_, parameter), flag in zip(named, flags, strict=True):
            parameter.requires_grad_(flag).grad = None
