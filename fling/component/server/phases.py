"""A ``Phase`` that the server does itself, such as one on its public data."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fling.component.broadcast import Broadcast, global_weights
from fling.component.client.work import clipping, picked_by, unbound
from fling.component.phase import Phase
from fling.component.scoring import Scoring
from fling.dataset import subset
from fling.dataset.batches import Loader
from fling.engine import loop
from fling.engine.job import Job, Outcome
from fling.engine.modules import instantiate
from fling.engine.process import autocast_dtype, dtype_of
from fling.engine.step import step_on
from fling.utils.scheduler import LRScheduler
from fling.utils.selectors import modules_in_role
from fling.utils.streams import derive, numpy_stream
from fling.utils.weights import Weights

Schedule = Callable[[float], float]
Until = Callable[[Outcome], bool]


class _Over(Exception):
    """Ends a phase early, with the outcome so far."""


def run_phase(
    server: Any, broadcast: Broadcast, phase: Phase, data: Any, schedule: Schedule | None, until: Until | None
) -> Outcome:
    """Run the phase on a new module, with the inputs prepared as for the server's test."""
    args, learn = server.args, server.args.learn
    model = broadcast.spec.model if phase.model is None else phase.model
    weights = broadcast.weights | global_weights(server) if phase.weights is None else Weights(phase.weights)
    seed, module = derive(args.seed, 'server phase', broadcast.round, phase.stream), instantiate(model, weights)
    server = copy.copy(server)
    server.scored_model = module
    loader = functools.partial(_loader, server, phase, data, bool(modules_in_role(model, 'batch_norm')))
    objective = unbound(phase.objective or (Scoring.objective if phase.train else server.score), server)
    job = Job(model, weights, loader(seed), server, objective, dict(phase.context), seed, phase.train)
    job.autocast, job.plain = autocast_dtype(args), learn.engine == 'plain'
    if phase.train:
        scheduled = LRScheduler(learn.optimizer.lr, learn.scheduler).get_lr(broadcast.round)
        job.optimizer = {**(phase.optimizer or learn.optimizer), 'lr': scheduled if phase.lr is None else phase.lr}
        job.epochs = phase.epochs if phase.epochs is not None else 1 if learn.local_steps else learn.local_eps
        job.trainable, job.schedule = _trainable(broadcast, phase, job), tuple(phase.schedule)
        job.after_epoch = functools.partial(_after_epoch, phase, until) if until else phase.after_epoch
        job.gradient, job.micro_batch = phase.gradient and unbound(phase.gradient, server), learn.micro_batch_size
        if learn.max_grad_norm and not phase.gradient:
            job.gradient = clipping(None, learn.max_grad_norm)
        job.second_loader = loader(derive(seed, 'second')) if phase.second_batch else None
        if not (job.epochs and job.trainable):
            return Outcome(weights, job.context, 0, dict, 0)

    steps, length = itertools.count(), job.epochs * len(job.loader)

    def take_step(batch: Any, second: Any, monitor: Any, optimizer: Any) -> None:
        for group in optimizer.param_groups if schedule and optimizer else ():
            group['lr'] = job.rate * schedule(next(steps) / length)  # type: ignore[misc]
        prepare = server.preprocess_data
        step_on(job, module, prepare(batch), second and prepare(second), monitor, optimizer)

    try:
        return loop.run_epochs(job, module, take_step)
    except _Over as over:
        return over.args[0]


def _after_epoch(phase: Phase, until: Until, so_far: Outcome) -> None:
    if phase.after_epoch:
        phase.after_epoch(so_far)
    if until(so_far):
        raise _Over(so_far)


def _loader(server: Any, phase: Phase, data: Any, has_batch_norm: bool, seed: int) -> Loader:
    learn = server.args.learn
    size = phase.batch_size or (learn.batch_size if phase.train else learn.test_batch_size)
    steps = learn.local_steps if phase.train and phase.epochs is None else None
    if steps:
        size = min(size, len(data))
        data = subset(data, np.resize(numpy_stream(seed, 'order').permutation(len(data)), steps * size))
    shuffle = phase.train and not steps
    return Loader(
        data,
        size,
        seed,
        train=phase.train,
        shuffle=shuffle,
        device=server.device,
        dtype=dtype_of(server.args),
        merge_single=shuffle and has_batch_norm,
    )


def _trainable(broadcast: Broadcast, phase: Phase, job: Job) -> tuple[str, ...]:
    names = [name for name, x in job.model.named_parameters() if x.requires_grad]
    if phase.trainable is None:
        return tuple(broadcast.active or names if phase.model is None else names)
    return picked_by(phase, job, broadcast.spec, names)
