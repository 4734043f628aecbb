"""Training, testing or fine-tuning a chunk of clients, in whichever process has them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fling.component.client import BaseClient, Phase, work
from fling.component.scoring import overrides
from fling.engine import kernels, loop, oversight
from fling.engine.oversight import Demotion
from fling.engine.plan import Plan
from fling.utils.errors import ConfigError, suggest

FREE_TRAINING = 'train', 'train_step', 'preprocess_data'
"""A class with its own version of one of these is not stacked."""
_WORK = {'train': '_training', 'test': '_testing', 'finetune': '_finetuning'}


def check_task(task_name: str) -> None:
    if task_name not in _WORK:
        raise ConfigError(f'task_name: unknown task {task_name!r}; {suggest(task_name, _WORK)}')


def run_task(clients: Sequence[BaseClient], task_name: str, keywords: Mapping[str, Any], plan: Plan) -> list[Any]:
    """Each client's result."""
    return [read() for read in start_task(clients, task_name, keywords, plan)]


def start_task(
    clients: Sequence[BaseClient], task_name: str, keywords: Mapping[str, Any], plan: Plan
) -> list[Callable[[], Any]]:
    """Do the task without waiting for a GPU. For each client, a function gives the result."""
    for client in clients:
        client._catch_up()
    if plan.engine == 'cohort' and clients and not any(overrides(x, BaseClient, task_name) for x in clients):
        with blaming(clients, task_name):
            works = [_work(client, task_name, keywords) for client in clients]
            return work.finish_together(works)
    return [_start_alone(client, task_name, keywords) for client in clients]


def _work(client: BaseClient, task_name: str, keywords: Mapping[str, Any]) -> work.Work[Callable[[], Any]]:
    return getattr(client, _WORK[task_name])(**{key: value for key, value in keywords.items() if key != 'device'})


def _start_alone(client: BaseClient, task_name: str, keywords: Mapping[str, Any]) -> Callable[[], Any]:
    moment = client._moment()
    with blaming([client], task_name):
        if task_name == 'train' and oversight.current().audit and overrides(client, BaseClient, *FREE_TRAINING):
            loop.audit_builtin_model(work.make_job(client, Phase(client._shared.weights, data=client.train_dataset), 0))
        if not overrides(client, BaseClient, task_name):
            return work.finish(_work(client, task_name, keywords))
        fast = kernels.fast_builtin_models(client._shared.weights.values(), client.args.learn.batch_size)
        with work.own_randomness(client, task_name, *moment), fast:
            result = getattr(client, task_name)(**keywords)
    if task_name == 'train' and client._moment() == moment:  # its own `train` did not call ours
        client._mark_trained()
    return lambda: result


@contextlib.contextmanager
def blaming(clients: Sequence[BaseClient], task_name: str) -> Iterator[None]:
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
        error.add_note(f'In the {task_name} task of client {ids}, round {clients[0]._shared.round}.')
        for name, value in vars(clients[0]).items():
            if not callable(value) and inspect.isfunction(getattr(BaseClient, name, None)):
                error.add_note(f'Its attribute self.{name} hides the method of that name; rename the attribute.')
        raise
