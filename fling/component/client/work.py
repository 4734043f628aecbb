"""From the phases that clients describe to the jobs that engines run."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from fling.component.client.unkept import Unkept
from fling.component.phase import Phase, Phases
from fling.engine import loop, oversight
from fling.engine.job import Batch, Job, Outcome
from fling.engine.modules import instantiate, live_tensors
from fling.engine.oversight import Demotion, Unsupported
from fling.engine.readings import Reading, mean_of
from fling.engine.trees import leaves_of
from fling.utils.errors import ConfigError, FlingError, suggest
from fling.utils.monitor import VariableMonitor
from fling.utils.streams import derive, seeded
from fling.utils.weights import Weights

if TYPE_CHECKING:
    from fling.component.client.base_client import BaseClient
    from fling.component.client.client_template import ClientTemplate

Result = TypeVar('Result')
Hook = TypeVar('Hook', bound=Callable[..., Any])
Work = Generator[Job, Outcome, Result]
"""A client's task in progress: it yields jobs, is sent their outcomes, and returns the task's result."""


def is_plain(gradient: Hook) -> Hook:
    """Marks the gradient hook that changes nothing, which engines need not call."""
    vars(gradient)['plain'] = True
    return gradient


def perform(
    client: 'BaseClient', start: Callable[[], Phases], lr: float, free_steps: Mapping[bool, str | None]
) -> Work[Reading]:
    """Go through a client's phases; returns their metrics. A phase that must call free methods is run right here."""
    logged: list[tuple[Reading, float]] = []
    own = client._has_own_phases()
    trainings: list[Unkept] = []
    outcome: Any = None
    phases: Any = None
    for turn in itertools.count():
        if own:
            oversight.current().unchecked = True
        try:
            with own_randomness(client, 'phases', *client._moment(), turn) if own else contextlib.nullcontext():
                phases = phases if turn else start()
                phase = phases.send(outcome)
        except StopIteration:
            break
        job = make_job(client, phase, lr)
        if not (job.epochs and len(job.feed) and (job.trainable or not job.train)):
            outcome = Outcome(job.weights, job.context, 0, dict, 0)
            continue
        apart = job.train and job.rate and phase.weights is not None and not phase.after_epoch
        unkept = Unkept(phases, job.context) if apart else None
        if phase.model is None and (free_steps[job.train] or _own_loader(client, phase) is not None):
            step = free_steps[job.train] or ('train_step' if job.train else 'test_step')
            outcome, oversight.current().unchecked = _run_free(client, phase, job, step), True
        else:
            outcome = yield job
            if job.train and phase.weights is None:
                if client._model is not None:  # which may be the module that the outcome's weights lie in
                    outcome.weights = outcome.weights.clone()
                client._weights = outcome.weights
        if phase.prefix is not None:
            read = functools.partial(_prefixed, phase.prefix, outcome.read) if phase.prefix else outcome.read
            logged.append((read, outcome.samples))
        if unkept:
            outcome = unkept.watch(outcome)
            trainings.append(unkept)
    del outcome
    if any(each.is_lost() for each in trainings):
        raise FlingError(
            f'{type(client).__name__} trains a Phase with weights of its own and never looks at the result. Write '
            '`outcome = yield Phase(...)` and keep `outcome.weights`, or leave `weights` out to train the client itself'
        )
    return functools.partial(mean_of, logged)


def _prefixed(prefix: str, read: Reading) -> dict[str, float]:
    return {prefix + name: value for name, value in read().items()}


def own_randomness(client: 'ClientTemplate', *purpose: int | str) -> contextlib.AbstractContextManager[None]:
    """Seed the global generators for this client's code."""
    return seeded(client.args.seed, *purpose, client.client_id)


def make_job(client: 'BaseClient', phase: Phase, lr: float) -> Job:
    """Fill in what a phase leaves to the config."""
    args, spec = client.args, client._shared.spec
    model = client._architecture() if phase.model is None else phase.model
    weights = client._weights if phase.weights is None else phase.weights
    default_data = client.train_dataset if phase.train else client.test_dataset
    data = default_data if phase.data is None else phase.data
    own_loader = _own_loader(client, phase)
    objective: Any = phase.objective or (client.objective if phase.train else client.score)
    job = Job(
        model=model,
        weights=weights if isinstance(weights, Weights) else Weights(weights),
        feed=client._feed(data, phase.train, phase.batch_size, phase.stream) if own_loader is None else own_loader,
        hooks=client,
        objective=_unbound(objective, client),
        context=dict(phase.context),
        seed=derive(args.seed, 'steps', client.client_id, *client._moment(), phase.stream),
        train=phase.train,
        autocast=torch.bfloat16 if args.learn.precision == 'bfloat16' else None,
        plain=args.learn.engine == 'plain',
    )
    if phase.train:
        job.epochs = args.learn.local_eps if phase.epochs is None else phase.epochs
        job.trainable = spec.trainable
        if model is not spec.model:
            job.trainable = tuple(name for name, tensor in model.named_parameters() if tensor.requires_grad)
        if phase.trainable is not None:
            wanted = {spec.first_name.get(x, x) if model is spec.model else x for x in phase.trainable}
            for name in sorted(wanted.difference(weights))[:1]:
                raise FlingError(f'Phase(trainable=...): the model has no tensor {name!r}; {suggest(name, weights)}')
            job.trainable = tuple(name for name in job.trainable if name in wanted)
        if client._shared.active:
            resting = set(client.fed_keys).difference(client._shared.active)
            job.trainable = tuple(name for name in job.trainable if name not in resting)
        job.optimizer = {**(phase.optimizer or args.learn.optimizer), 'lr': lr if phase.lr is None else phase.lr}
        gradient: Any = phase.gradient or client.gradient
        job.gradient = None if hasattr(gradient, 'plain') else _unbound(gradient, client)
        job.after_epoch = phase.after_epoch
        if phase.second_batch:
            job.second_feed = client._feed(data, True, phase.batch_size, f'second {phase.stream}')
    if phase.weights is None and phase.model is None:
        job.own_module = functools.partial(client._lent_module, job.weights)
        job.module_is_seen = oversight.current().reads_module or not client._has_one_phase()
    job.alone = _why_alone(client, phase, job)
    return job


def _unbound(hook: Any, client: 'BaseClient') -> Any:
    """A function that takes the client first. Another object's method ignores it."""
    owner = getattr(hook, '__self__', client)
    return getattr(hook, '__func__', hook) if owner is client else lambda _, *arguments: hook(*arguments)


def _why_alone(client: 'BaseClient', phase: Phase, job: Job) -> str | None:
    """Why the job needs the client's very module, or a copy of that and not of the run's, if it does."""
    if phase.model is None and job.model is not client._shared.spec.model:
        return f'{type(client).__name__} alters its own model'
    if job.own_module and phase.after_epoch and oversight.current().reads_module:
        return f'{type(client).__name__} may use self.model between epochs'
    if job.own_module and client._model is not None and job.context:
        held = {tensor.untyped_storage().data_ptr() for tensor in live_tensors(client._model).values()}
        if any(x.untyped_storage().data_ptr() in held for x in leaves_of(job.context, ()).values() if not x.is_sparse):
            return 'the context holds a tensor of self.model, which changes as that trains; clone it if it should not'
    return None


def _own_loader(client: 'BaseClient', phase: Phase) -> Any:
    """The loader that the user has put in the place of ours for this phase's data, if any."""
    return (
        None if phase.data is not None else vars(client).get('train_dataloader' if phase.train else 'test_dataloader')
    )


def _run_free(client: 'BaseClient', phase: Phase, job: Job, step: str) -> Outcome:
    """Run a job on ``client.model``, with each batch going through the client's free methods."""

    def take_step(data: Any, second: Any, tally: VariableMonitor, optimizer: Any) -> None:
        vars(client)['_step'] = job, second and client.preprocess_data(second)
        rest = (optimizer,) if job.train else ()
        getattr(client, step)(client.preprocess_data(data), client.criterion, tally, *rest)

    with contextlib.nullcontext() if phase.weights is None else wearing(client, phase.weights):
        try:
            outcome = loop.run_epochs(job, client.model, take_step)
        finally:
            vars(client).pop('_step', None)
    outcome.weights = outcome.weights.clone()
    return outcome


@contextlib.contextmanager
def wearing(client: 'BaseClient', weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """For a while, ``client.model`` is a new module with these weights."""
    client._catch_up()
    own = client._model
    client._model = instantiate(client._architecture(), weights)
    try:
        yield
    finally:
        client._model = own


@contextlib.contextmanager
def step_in_progress(client: 'BaseClient', criterion: Any, train: bool) -> Iterator[tuple[Job, Batch | None]]:
    """The job behind a call of a default step method, which may also come from a user's own epoch loop."""
    current = vars(client).get('_step')
    if current is None:
        phase = Phase(weights=Weights(), context=client.context() if train else {}, train=train)
        current = make_job(client, phase, client.args.learn.optimizer.lr), None
    usual, client.criterion = client.criterion, criterion
    try:
        yield current
    finally:
        client.criterion = usual


def finish(work: Work[Result], outcome: Any = None) -> Result:
    """Do one client's task, or the rest of it, without stacking."""
    try:
        while True:
            outcome = loop.run(work.send(outcome))
    except StopIteration as stop:
        return stop.value


def advance(work: Work[Result], outcome: Any) -> Job:
    """The next job of a task that is run out of its turn.

    If its round hooks have changed what other clients can see, the task is finished, so that they can undo that.
    """
    watch = oversight.current()
    watch.unchecked = False
    try:
        job = work.send(outcome)
    except StopIteration:
        if watch.unchecked:
            watch.check()
        raise
    try:
        if watch.unchecked:
            watch.check()
    except Demotion:
        finish(work, loop.run(job))
        raise
    return job


def finish_together(works: Sequence[Work[Result]]) -> list[Result]:
    """Do several clients' tasks on the cohort engine, phase by phase. A job that cannot be stacked runs alone."""
    from fling.engine.cohort.engine import run

    watch, results = oversight.current(), dict[int, Result]()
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
                if watch.insist and jobs[index].train:
                    raise ConfigError(f"learn.engine: 'cohort' cannot run this: {outcome}")
                watch.note(f"Some clients' {'steps' if jobs[index].train else 'tests'} are not stacked: {outcome}")
                outcomes[index] = loop.run(jobs[index])
                watch.check()
    return [results[index] for index in range(len(works))]
