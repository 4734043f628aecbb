"""Training, testing or fine-tuning a chunk of clients, in whichever process has them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fling.component import work
from fling.component.client import BaseClient, Phase
from fling.component.guard import read_only
from fling.component.scoring import overrides
from fling.component.state import datasets_of
from fling.engine import kernels, loop
from fling.engine import plan as planning
from fling.engine.plan import Plan
from fling.utils.errors import ConfigError, suggest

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
        with _blaming(clients, task_name):
            works = [_work(client, task_name, keywords) for client in clients]
            return work.finish_together(works, insist=clients[0].args.learn.engine == 'cohort')
    return [_start_alone(client, task_name, keywords) for client in clients]


def _work(client: BaseClient, task_name: str, keywords: Mapping[str, Any]) -> work.Work[Callable[[], Any]]:
    return getattr(client, _WORK[task_name])(**{key: value for key, value in keywords.items() if key != 'device'})


def _start_alone(client: BaseClient, task_name: str, keywords: Mapping[str, Any]) -> Callable[[], Any]:
    moment = client._moment()
    with _blaming([client], task_name):
        if not overrides(client, BaseClient, task_name):
            return work.finish(_work(client, task_name, keywords))
        fast = kernels.fast_builtin_models(client._shared.weights.values(), client.args.learn.batch_size)
        with work.own_randomness(client, task_name, *moment), fast:
            result = getattr(client, task_name)(**keywords)
    if task_name == 'train' and client._moment() == moment:  # its own `train` did not call ours
        client._mark_trained()
    return lambda: result


@contextlib.contextmanager
def _blaming(clients: Sequence[BaseClient], task_name: str) -> Iterator[None]:
    try:
        yield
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


def choose_plan(probe: BaseClient, cohort: int, lr: float) -> Plan:
    """The engine for clients like ``probe``, a copy that may be spoiled."""
    requested = probe.args.learn.engine
    free = [name for name in ('train', 'train_step', 'preprocess_data') if overrides(probe, BaseClient, name)]
    if 'train_dataloader' in vars(probe):
        free.append('train_dataloader')
    if free:
        reason = f'{type(probe).__name__} has its own {free[0]}'
    else:
        with _blaming([probe], 'train'), read_only(type(probe), probe.args, probe._shared, datasets_of(probe)):
            job = _first_training_job(probe, lr)
        if job is not None and (job.model is not probe._model or job.model is probe._shared.blueprint.model):
            return planning.choose(job, cohort, requested)
        reason = f'{type(probe).__name__} ' + ('alters its own model' if job else 'takes no steps')
    if requested == 'cohort':
        raise ConfigError(f"learn.engine: 'cohort' cannot run this: {reason}; use the hooks, or engine 'auto'")
    return Plan('loop', reason, 1)


def choose_test_plan(probe: BaseClient, cohort: int, training: Plan) -> Plan:
    """The engine for tests alone. Clients that train by methods of their own may still be scored together.

    ``probe`` has never trained, so none of its round hooks is called: they may need what training leaves.
    """
    own_test = overrides(probe, BaseClient, 'test', 'test_step', 'preprocess_data', 'test_phases', 'find_weights')
    if own_test or 'test_dataloader' in vars(probe) or not probe.test_dataset:
        return training
    if probe.args.learn.engine == 'loop' or not overrides(probe, BaseClient, 'train', 'train_step'):
        return training
    job = work.make_job(probe, Phase(train=False), probe.args.learn.optimizer.lr)
    return planning.choose(job, cohort, 'auto') if job.model is probe._shared.blueprint.model else training


def _first_training_job(probe: BaseClient, lr: float) -> Any:
    training = probe._training(lr)
    job = next(training, None)
    with contextlib.suppress(StopIteration):
        while job is not None and not job.train:
            job = training.send(loop.run(job))
        return job
    return None
