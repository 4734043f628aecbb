"""From the phases that a client describes to the jobs that engines run."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

import torch
from torch import Tensor

from fling.component.client.client_template import loader_of, own_randomness, synced
from fling.component.client.private import STEPS, run_privately, steps_taken
from fling.component.client.state import ClientState, state_of
from fling.component.client.unkept import UnusedOutcome
from fling.component.faults.wiring import attacked_phase, check_not_poisoned
from fling.component.model_spec import ModelSpec
from fling.component.phase import Phase, Phases
from fling.engine import loop
from fling.engine.job import Batch, Job, Outcome, Step
from fling.engine.modules import instantiate, live_tensors
from fling.engine.plan import supervisor
from fling.engine.process import autocast_dtype
from fling.engine.trees import leaves_of
from fling.utils.errors import FlingError, suggest
from fling.utils.monitor import LazyMetrics, VariableMonitor, pool_lazy, renamed
from fling.utils.streams import derive
from fling.utils.weights import Weights

Result = TypeVar('Result')
Hook = TypeVar('Hook', bound=Callable[..., Any])
Work = Generator[Job, Outcome, Result]
"""A client's work in progress: it yields jobs, is sent their outcomes, and returns the result."""

SEVERAL_PHASES = frozenset({'phases', 'test_phases', 'find_weights'})
ROUND_HOOKS = SEVERAL_PHASES | {'before_train', 'context', 'after_train', 'eval_weights'}


def default_gradient(gradient: Hook) -> Hook:
    """Marks the gradient hook that changes nothing, which engines need not call."""
    vars(gradient)['plain'] = True
    return gradient


def perform(
    client: Any, own: Set[str], start: Callable[[], Phases], lr: float, train_step: str, keep_optimizer: bool = False
) -> Work[LazyMetrics]:
    """Go through a client's phases; returns their metrics. ``own`` names the methods that its class overrides.

    A phase that must call free methods is run right here, with ``train_step`` as the name of that for training.
    """
    logged: list[tuple[LazyMetrics, float]] = []
    state, own_phases = state_of(client), not ROUND_HOOKS.isdisjoint(own)
    trainings: list[UnusedOutcome] = []
    private = client.args.learn.privacy is not None
    outcome: Any = None
    phases: Any = None
    for turn in itertools.count():
        try:
            if own_phases:
                supervisor().unchecked = True
                with own_randomness(client, 'phases', *state.rng_key, turn):
                    phase = (phases := phases or start()).send(outcome)
            else:
                phase = (phases := phases or start()).send(outcome)
        except StopIteration:
            break
        job = make_job(client, phase, lr, not SEVERAL_PHASES.isdisjoint(own))
        if not (job.epochs and len(job.loader) and (job.trainable or not job.train)):
            outcome = Outcome(job.weights, job.context, 0, dict, 0)
            continue
        on_other_weights = job.train and job.rate and phase.weights is not None and not phase.after_epoch
        unused = UnusedOutcome(phases, job.context) if on_other_weights else None
        step = train_step if job.train else 'test_step'
        if keep_optimizer and job.train:
            job.optimizer_state = state.kept.get(_optimizer_key(phase, job), {})
        free = step in own or 'preprocess_data' in own or _own_loader(client, phase) is not None
        if free and phase.model is None and not private:
            outcome, supervisor().unchecked = _run_free(client, phase, job, step, step in own), True
        else:
            outcome = run_privately(client, phase, job) if private else (yield job)
            if job.train and phase.weights is None:
                if state.module is not None:  # which may be the module that the outcome's weights lie in
                    outcome.weights = outcome.weights.clone()
                state.weights = outcome.weights
        if job.optimizer_state is not None and outcome.optimizer_state:
            state.kept = {**state.kept, _optimizer_key(phase, job): {**job.optimizer_state, **outcome.optimizer_state}}
        if phase.prefix is not None:
            read = functools.partial(_prefixed, phase.prefix, outcome.read) if phase.prefix else outcome.read
            logged.append((read, outcome.samples))
        if unused:
            outcome = unused.watch(outcome)
            trainings.append(unused)
    del outcome
    if any(each.is_lost() for each in trainings):
        raise FlingError(
            f'{type(client).__name__} trains a Phase with weights of its own and never looks at the result. Write '
            '`outcome = yield Phase(...)` and keep `outcome.weights`, or leave `weights` out to train the client itself'
        )
    return {STEPS: float(steps_taken(client))}.copy if private else functools.partial(pool_lazy, logged)


def _optimizer_key(phase: Phase, job: Job) -> str:
    """A phase takes over from the earlier ones on the same weights, stream and kind of optimizer."""
    key = f'optimizer {(job.optimizer or {}).get("name", "sgd")} {phase.stream} {phase.weights is None}'
    return key if phase.model is None else f'{key} of another model'


def _prefixed(prefix: str, read: LazyMetrics) -> dict[str, float]:
    return renamed(read(), lambda name: prefix + name)


def make_job(client: Any, phase: Phase, lr: float, several: bool = False) -> Job:
    """Fill in what a phase leaves to the config. ``several`` says that the client's other phases may follow."""
    args, state = client.args, synced(client)
    if args.client.faults and phase.train and phase.data is None:
        phase = attacked_phase(args, client.client_id, state.rng_key, phase)
        if _own_loader(client, phase) is not None:
            check_not_poisoned(client, state.rng_key)
    weights = state.weights if phase.weights is None else phase.weights
    default_data = client.train_dataset if phase.train else client.test_dataset
    data = default_data if phase.data is None else phase.data
    steps = args.learn.local_steps if phase.train and phase.epochs is None else None
    if (loader := _own_loader(client, phase)) is None:
        loader = loader_of(client, data, phase.train, phase.batch_size, phase.stream, steps, phase.model)
    job = Job(
        model=state.architecture if phase.model is None else phase.model,
        weights=weights if isinstance(weights, Weights) else Weights(state.broadcast.spec.without_frozen(weights)),
        loader=loader,
        hooks=client,
        objective=unbound(phase.objective or (client.objective if phase.train else client.score), client),
        context=dict(phase.context),
        seed=derive(args.seed, 'steps', client.client_id, *state.rng_key, phase.stream),
        train=phase.train,
        autocast=autocast_dtype(args),
        plain=args.learn.engine == 'plain',
    )
    if phase.train:
        if steps and _own_loader(client, phase) is not None:
            raise FlingError(f'learn.local_steps: {type(client).__name__} has its own train_dataloader; use local_eps')
        job.epochs = args.learn.local_eps if phase.epochs is None else phase.epochs
        job.trainable = _trainable(state, phase, job)
        job.optimizer = {**(phase.optimizer or args.learn.optimizer), 'lr': lr if phase.lr is None else phase.lr}
        gradient: Any = phase.gradient or getattr(client, 'gradient', None)
        job.gradient = None if gradient is None or hasattr(gradient, 'plain') else unbound(gradient, client)
        if args.learn.max_grad_norm:
            job.gradient = clipping(job.gradient, args.learn.max_grad_norm)
        job.after_epoch, job.schedule = phase.after_epoch, tuple(phase.schedule)
        if phase.second_batch:
            stream = f'second {phase.stream}'
            job.second_loader = loader_of(client, data, True, phase.batch_size, stream, steps, phase.model)
    if phase.weights is None and phase.model is None:
        job.own_module = functools.partial(state.module_for_steps, job.weights)
        job.module_is_seen = several or supervisor().reads_module
    job.alone = _why_alone(type(client).__name__, state, phase, job)
    if phase.train and (size := args.learn.micro_batch_size):
        job.micro_batch, job.alone = size, job.alone or 'learn.micro_batch_size splits each step'
    return job


def _trainable(state: ClientState, phase: Phase, job: Job) -> tuple[str, ...]:
    spec, usual = state.broadcast.spec, job.model is state.broadcast.spec.model
    names = spec.trainable if usual else tuple(name for name, x in job.model.named_parameters() if x.requires_grad)
    if phase.trainable is not None:
        names = picked_by(phase, job, spec, names)
    if state.broadcast.active:
        resting = set(state.fed_keys).difference(state.broadcast.active)
        names = tuple(name for name in names if name not in resting)
    for name in () if usual else (name for name in names if name in spec.frozen and name not in job.weights):
        raise spec.changed_error(name)
    return names


def picked_by(phase: Phase, job: Job, spec: ModelSpec, names: Iterable[str]) -> tuple[str, ...]:
    """Those of the parameters that ``phase.trainable`` names. A name that the model lacks is an error."""
    given = phase.trainable or ()
    wanted = set(spec.canonical(given) if job.model is spec.model else given)
    for name in sorted(wanted.difference(job.weights, spec.frozen))[:1]:
        raise FlingError(f'Phase(trainable=...): the model has no tensor {name!r}; {suggest(name, job.weights)}')
    return tuple(name for name in names if name in wanted)


@functools.lru_cache(maxsize=64)
def clipping(gradient: Any, max_norm: float) -> Callable[[Any, Step], Weights]:
    """The same object for each client, so that they can be stacked."""
    return functools.partial(_clipped_gradient, gradient, max_norm)


def _clipped_gradient(gradient: Any, max_norm: float, client: Any, step: Step) -> Weights:
    """By the formula of ``clip_grad_norm_``."""
    raw = step.grad() if gradient is None else Weights(gradient(client, step))
    return raw * (max_norm / (raw.norm() + 1e-6)).clamp(max=1.0)


def unbound(hook: Any, client: Any) -> Any:
    """A function that takes the client first. Another object's method ignores it."""
    owner = getattr(hook, '__self__', client)
    return getattr(hook, '__func__', hook) if owner is client else lambda _, *arguments: hook(*arguments)


def _why_alone(kind: str, state: ClientState, phase: Phase, job: Job) -> str | None:
    """Why the job needs the client's very module, or a copy of that and not of the run's, if it does."""
    if phase.model is None and job.model is not state.broadcast.spec.model:
        return f'{kind} alters its own model'
    if job.own_module and phase.after_epoch and supervisor().reads_module:
        return f'{kind} may use self.model between epochs'
    if job.own_module and state.module is not None and job.context:
        held = {tensor.untyped_storage().data_ptr() for tensor in live_tensors(state.module).values()}
        if any(x.untyped_storage().data_ptr() in held for x in leaves_of(job.context, ()).values() if not x.is_sparse):
            return 'the context holds a tensor of self.model, which changes as that trains; clone it if it should not'
    return None


def _own_loader(client: Any, phase: Phase) -> Any:
    """The loader that the user has put in the place of ours for this phase's data, if any."""
    name = 'train_dataloader' if phase.train else 'test_dataloader'
    return vars(client).get(name) if phase.data is None else None


def _run_free(client: Any, phase: Phase, job: Job, step: str, clip_here: bool) -> Outcome:
    """Run a job on ``client.model``, with each batch going through the client's free methods.

    ``clip_here`` is for a step method that may not call the job's gradient hook.
    """
    state, optimizers = state_of(client), list[Any]()

    def take_step(data: Any, second: Any, monitor: VariableMonitor, optimizer: Any) -> None:
        if job.train and not optimizers:
            optimizers.append(optimizer)
            if clip_here and (max_norm := client.args.learn.max_grad_norm):
                optimizer.register_step_pre_hook(functools.partial(_clip_before_step, max_norm))
        state.step = job, second and client.preprocess_data(second)
        rest = (optimizer,) if job.train else ()
        getattr(client, step)(client.preprocess_data(data), client.criterion, monitor, *rest)

    with contextlib.nullcontext() if phase.weights is None else swapped_model(client, phase.weights):
        try:
            outcome = loop.run_epochs(job, client.model, take_step)
        finally:
            state.reset('step')
    outcome.weights = outcome.weights.clone()
    return outcome


def _clip_before_step(max_norm: float, optimizer: Any, *_: Any) -> None:
    torch.nn.utils.clip_grad_norm_([x for group in optimizer.param_groups for x in group['params']], max_norm)


@contextlib.contextmanager
def swapped_model(client: Any, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """For a while, ``client.model`` is a new module with these weights."""
    state = synced(client)
    own, state.module = state.module, instantiate(state.architecture, weights)
    try:
        yield
    finally:
        state.module = own


@contextlib.contextmanager
def step_in_progress(client: Any, criterion: Any, train: bool) -> Iterator[tuple[Job, Batch | None]]:
    """The job behind a call of a default step method, which may also come from a user's own epoch loop."""
    current = state_of(client).step
    if current is None:
        phase = Phase(weights=Weights(), context=client.context() if train else {}, train=train, epochs=1)
        current = make_job(client, phase, client.args.learn.optimizer.lr), None
    usual, client.criterion = vars(client).get('criterion'), criterion
    try:
        yield current
    finally:
        client.criterion = usual
        if usual is None:
            del client.criterion


def finish(work: Work[Result], outcome: Any = None) -> Result:
    """Do one client's work, or the rest of it, without stacking."""
    try:
        while True:
            outcome = loop.run(work.send(outcome))
    except StopIteration as stop:
        return stop.value
