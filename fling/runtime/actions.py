"""Has loaded clients train, test or fine-tune: one after another, or together on the cohort engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fling.component.client import BaseClient, Phase, work
from fling.component.client.base_client import finetuning, testing, training
from fling.component.client.client_template import finish_training, own_randomness, synced
from fling.component.client.state import state_of
from fling.component.faults.wiring import check_not_poisoned
from fling.engine import loop
from fling.engine.job import Job
from fling.engine.plan import Demotion, Plan, Unsupported, supervisor
from fling.utils.errors import ConfigError
from fling.utils.overriding import overrides

FREE_TRAINING = 'train', 'train_step', 'preprocess_data'
"""A class with its own version of one of these is not stacked."""
ACTIONS: dict[str, Callable[..., work.Work[Callable[[], Any]]]] = {
    'train': training,
    'test': testing,
    'finetune': finetuning,
}


def start_work(
    clients: Sequence[BaseClient], action: str, keywords: Mapping[str, Any], plan: Plan
) -> list[Callable[[], Any]]:
    """Do one of the ``ACTIONS`` without waiting for a GPU. For each client, a function gives the result."""
    for client in clients:
        synced(client)
    if plan.engine == 'cohort' and clients and not any(overrides(x, BaseClient, action) for x in clients):
        with blaming(clients, action):
            start = _starter(action, keywords)
            return _finish_together([start(client) for client in clients])
    return [_start_alone(client, action, keywords) for client in clients]


def _starter(action: str, keywords: Mapping[str, Any]) -> Callable[[BaseClient], work.Work[Callable[[], Any]]]:
    return functools.partial(ACTIONS[action], **{key: value for key, value in keywords.items() if key != 'device'})


def _start_alone(client: BaseClient, action: str, keywords: Mapping[str, Any]) -> Callable[[], Any]:
    state = state_of(client)
    rng_key, weights = state.rng_key, state.broadcast.weights
    with blaming([client], action):
        if action == 'train' and supervisor().audit and overrides(client, BaseClient, *FREE_TRAINING):
            loop.audit_builtin_model(work.make_job(client, Phase(weights, data=client.train_dataset, epochs=1), 0))
        if not overrides(client, BaseClient, action):
            return work.finish(_starter(action, keywords)(client))
        fast = loop.fast_calls(weights.values(), client.args.learn.batch_size)
        with own_randomness(client, action, *rng_key), fast:
            result = getattr(client, action)(**keywords)
    if action == 'train' and state_of(client).rng_key == rng_key:  # its own `train` did not call ours
        if state.loaders.get('train', [None])[0] != rng_key:
            check_not_poisoned(client, rng_key)
        finish_training(client)
    return lambda: result


def _finish_together(works: Sequence[work.Work[work.Result]]) -> list[work.Result]:
    """Do several clients' work on the cohort engine, phase by phase. A job that cannot be stacked runs alone."""
    from fling.engine.cohort.engine import run

    watch, results = supervisor(), dict[int, work.Result]()
    outcomes: dict[int, Any] = dict.fromkeys(range(len(works)))
    while outcomes:
        jobs: dict[int, Job] = {}
        for index, outcome in outcomes.items():
            try:
                jobs[index] = advance(works[index], outcome)
            except StopIteration as stop:
                results[index] = stop.value
        outcomes = dict(zip(jobs, run(list(jobs.values())), strict=True)) if jobs else {}
        for index, outcome in outcomes.items():
            if isinstance(outcome, Unsupported):
                if watch.must_stack and jobs[index].train:
                    raise ConfigError(f"learn.engine: 'cohort' cannot run this: {outcome}")
                watch.note(f"Some clients' {'steps' if jobs[index].train else 'tests'} are not stacked: {outcome}")
                outcomes[index] = loop.run(jobs[index])
                watch.check()
    return [results[index] for index in range(len(works))]


def advance(unfinished: work.Work[Any], outcome: Any) -> Job:
    """The next job of a client whose work is interleaved with that of others.

    If its round hooks have changed what those can see, this raises a ``Demotion``. The client first finishes its work,
    so that its later hooks can undo the change.
    """
    watch = supervisor()
    watch.unchecked = False
    try:
        job = unfinished.send(outcome)
    except StopIteration:
        if watch.unchecked:
            watch.check()
        raise
    try:
        if watch.unchecked:
            watch.check()
    except Demotion:
        work.finish(unfinished, loop.run(job))
        raise
    return job


@contextlib.contextmanager
def blaming(clients: Sequence[BaseClient], action: str) -> Iterator[None]:
    """Have an error say which clients it came from."""
    try:
        yield
    except Demotion:
        raise
    except Exception as error:
        ids = ', '.join(str(client.client_id) for client in clients)
        if str(error).startswith('Expected more than 1 value per channel'):
            raise ConfigError(
                f'client {ids} has a batch of one sample, on which batch norm cannot train; give every client and '
                "batch at least two (data.sample_method, learn.batch_size), or use a model with norm='group'"
            ) from None
        error.add_note(f'In the {action} task of client {ids}, round {state_of(clients[0]).broadcast.round}.')
        for name, value in vars(clients[0]).items():
            if not callable(value) and inspect.isfunction(getattr(BaseClient, name, None)):
                error.add_note(f'Its attribute self.{name} hides the method of that name; rename the attribute.')
        raise
