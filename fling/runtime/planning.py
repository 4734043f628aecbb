"""Which engine suits a class of clients, found on a copy of one of them."""

import contextlib
from typing import Any

from fling import jit
from fling.component.client import BaseClient, Phase, work
from fling.component.client.base_client import training
from fling.component.client.state import state_of
from fling.component.client.stored import datasets_of
from fling.engine import loop
from fling.engine.job import Job
from fling.engine.plan import Demotion, Plan
from fling.runtime.actions import FREE_TRAINING, advance, blaming
from fling.runtime.guard import read_only
from fling.runtime.supervision import demoted, supervised
from fling.utils import torch_internals
from fling.utils.errors import ConfigError
from fling.utils.overriding import overrides

_TRIAL = Plan('loop', '', 1, replays=False)


def choose_plan(probe: BaseClient, lr: float) -> Plan:
    """The engine for clients like ``probe``, a copy that is used up."""
    args, requested = probe.args, probe.args.learn.engine
    if missing := torch_internals.missing():
        return Plan('plain', f'this version of torch lacks {", ".join(missing)}', 1)
    if args.learn.device == 'mps':
        return Plan('plain', 'the other engines are not made for mps', 1)
    try:
        with supervised(type(probe), args, state_of(probe).broadcast.spec.model, _TRIAL):
            plan = _plan_for(probe, lr) if requested in ('auto', 'cohort') else None
    except Demotion as demotion:
        return demoted(_TRIAL, demotion, args)
    plan = plan or Plan(requested, f'learn.engine is {requested!r}', 1)
    if requested != 'plain' and (lacking := jit.unavailable()):
        return Plan(plan.engine, f"{plan.reason}; without fling's CPU kernels, as {lacking}", plan.width)
    return plan


def _plan_for(probe: BaseClient, lr: float) -> Plan:
    requested, name = probe.args.learn.engine, type(probe).__name__
    if probe.args.learn.privacy is not None:
        return Plan('loop' if requested == 'auto' else requested, "each step stacks its samples' gradients", 1)
    free = [method for method in FREE_TRAINING if overrides(probe, BaseClient, method)]
    if 'train_dataloader' in vars(probe):
        free.append('train_dataloader')
    if free:
        reason = f'{name} has its own {free[0]}'
    else:
        with (
            blaming([probe], 'train'),
            read_only(type(probe), probe.args, [state_of(probe).broadcast], datasets_of(probe)),
        ):
            job = _first_training_job(probe, lr)
        if job is not None:
            return _choose(job, requested)
        reason = f'{name} takes no steps'
    if requested == 'cohort':
        raise ConfigError(f"learn.engine: 'cohort' cannot run this: {reason}; use the hooks, or engine 'auto'")
    return Plan('loop', reason, 1)


def _first_training_job(probe: BaseClient, lr: float) -> Job | None:
    jobs = training(probe, lr)
    outcome: Any = None
    with contextlib.closing(jobs), contextlib.suppress(StopIteration):
        while not (job := advance(jobs, outcome)).train:
            outcome = loop.run(job)
        return job
    return None


def choose_test_plan(probe: BaseClient, plan: Plan) -> Plan:
    """The engine for tests alone. Clients that train by methods of their own may still be scored together.

    ``probe`` has never trained, so none of its round hooks is called: they may need what training leaves.
    """
    own_test = overrides(probe, BaseClient, 'test', 'test_step', 'preprocess_data', 'test_phases', 'find_weights')
    if own_test or 'test_dataloader' in vars(probe) or not probe.test_dataset:
        return plan
    if probe.args.learn.engine == 'loop' or not overrides(probe, BaseClient, 'train', 'train_step'):
        return plan
    if plan.engine == 'plain' or plan.in_order:
        return plan
    return _choose(work.make_job(probe, Phase(train=False), probe.args.learn.optimizer.lr), 'auto')


def _choose(job: Job, requested: str) -> Plan:
    from fling.engine.cohort.cost import choose  # A plain run must not depend on the fast engines' imports.

    return choose(job, requested)
