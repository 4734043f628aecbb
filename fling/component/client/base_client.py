"""FedAvg's client, and the two levels at which an algorithm changes it."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

import fling.component.client.work as work
from fling.component.client.client_template import ClientTemplate, finish_training, synced
from fling.component.client.state import ClientState, state_of
from fling.component.phase import Phase, Phases
from fling.engine.job import Batch, Context, Outcome, Step
from fling.engine.step import step_on
from fling.utils.monitor import LazyMetrics, VariableMonitor, joined
from fling.utils.overriding import overrides
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fedavg_client')
@CLIENT_REGISTRY.register('base_client')
class BaseClient(ClientTemplate):
    """FedAvg: train the global model on the local data, and upload the change.

    McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data, arXiv 1602.05629.

    A subclass overrides *hooks*, which run on every engine, or the *free* methods (``train``, ``train_step``, ``test``,
    ``test_step``, ``finetune``, ``finetune_step``, ``preprocess_data``), which may be any Python and are never
    stacked. The *step* hooks (``objective``, ``gradient``, ``predict``, ``score``) are stacked if they have no side
    effects and take whatever differs between clients from the context, as tensors.

    Example:
        A pull towards the global model::

            @CLIENT_REGISTRY.register('pull_client')
            class PullClient(BaseClient):
                def context(self):
                    return {'anchor': self.global_weights}

                def gradient(self, step):
                    return step.grad() + 0.1 * (step.weights - step.context['anchor'])
    """

    # Hooks around training: any Python, once for each client.

    def phases(self, lr: float) -> Phases:
        """The round's local work, as a generator: ``outcome = yield Phase(...)``.

        Args:
            lr: The round's learning rate, which a phase takes unless it has its own.
        """
        self.before_train()
        outcome = yield Phase(context=self.context())
        self.after_train(outcome)

    def before_train(self) -> None:
        """Runs before the default phase."""

    def context(self) -> Context:
        """This client's values for the step hooks, by name: tensors, ``Weights``, ``self.frozen`` teachers, numbers."""
        return {}

    def after_train(self, outcome: Outcome) -> None:
        """Runs after the default phase, whose result is ``outcome``. ``self.weights`` are the trained ones."""

    def eval_weights(self) -> Mapping[str, Tensor] | None:
        """The weights that are scored and fine-tuned as this client's model; ``None`` for its own."""
        return None

    def find_weights(self) -> Generator[Phase, Outcome, Mapping[str, Tensor] | None]:
        """Like ``eval_weights``, for a model that takes phases to find. It must leave the client as it is."""
        yield from ()
        return self.eval_weights()

    def test_phases(self) -> Phases:
        """An evaluation, as a generator like ``phases``. Nothing that it changes on the client lasts."""
        yield Phase(weights=(yield from self.find_weights()), train=False)

    # Step hooks: tensor code, once for each batch.

    @work.default_gradient
    def gradient(self, step: Step) -> Mapping[str, Tensor]:
        """Step hook: what the optimizer gets as the gradient, with a tensor shaped like each of ``step.weights``."""
        return step.grad()

    # The free level.

    def train(
        self, lr: float, device: str | None = None, train_args: Mapping[str, Any] | None = None
    ) -> dict[str, float]:
        """One round of local training.

        Args:
            lr: The round's learning rate.
            device: Not used; the launcher decides the device.
            train_args: A selector of what to train. It narrows what each phase would train anyway.

        Returns:
            The metrics to log, such as ``{'train_loss': 0.4}``.
        """
        return work.finish(training(self, lr, train_args))()

    def test(self) -> dict[str, float]:
        """The metrics on the client's test data; none if it has no such data."""
        return work.finish(testing(self))()

    def finetune(self, lr: float, finetune_args: Mapping[str, Any] | None = None) -> list[dict[str, float]]:
        """Train a copy of the client's model on the plain loss.

        Args:
            lr: The learning rate.
            finetune_args: A selector of what to train; by default ``learn.finetune_parameters``.

        Returns:
            Each epoch's training and test metrics.
        """
        return work.finish(finetuning(self, lr, finetune_args))()

    def train_step(self, batch_data: Batch, criterion: Any, monitor: VariableMonitor, optimizer: Any) -> None:
        """One step of ``optimizer`` on ``self.model``.

        Args:
            batch_data: What ``preprocess_data`` made of a batch: inputs ``x`` of shape ``[batch, ...]``, targets ``y``.
            criterion: From (output, target) to the mean loss.
            monitor: Takes the step's metrics: ``monitor.append({'train_loss': loss.item()}, weight=len(y))``.
            optimizer: A torch optimizer over the parameters to train.
        """
        with work.step_in_progress(self, criterion, train=True) as (job, second_batch):
            step_on(job, self.model, batch_data, second_batch, monitor, optimizer)

    finetune_step = train_step

    def test_step(self, batch_data: Batch, criterion: Any, monitor: VariableMonitor) -> None:
        """Score ``self.model`` on one batch. The arguments are those of ``train_step``."""
        with work.step_in_progress(self, criterion, train=False) as (job, _):
            step_on(job, self.model, batch_data, None, monitor)


_METHODS = work.ROUND_HOOKS | {
    'train',
    'test',
    'finetune',
    'train_step',
    'test_step',
    'finetune_step',
    'preprocess_data',
}


def own_methods(client: ClientTemplate) -> frozenset[str]:
    """The round hooks and free methods in which a client differs from ``BaseClient``."""
    if type(client) is BaseClient:
        return _METHODS.intersection(vars(client))
    kind, attributes = type(client), vars(client)
    return frozenset(x for x in _METHODS if x in attributes or getattr(kind, x, None) is not getattr(BaseClient, x))


# `train`, `test` and `finetune` as generators of jobs, so that an engine can take many clients' jobs at once.


def training(client: BaseClient, lr: float, train_args: Mapping[str, Any] | None = None) -> work.Work[LazyMetrics]:
    (state := state_of(client)).reset('outbox', 'scratch')
    state.bring_module_back()
    keep_optimizer = client.args.learn.keep_optimizer
    read = yield from work.perform(
        client, own_methods(client), lambda: _phases_within(client, lr, train_args), lr, 'train_step', keep_optimizer
    )
    finish_training(client)
    return read


def _phases_within(client: BaseClient, lr: float, selector: Mapping[str, Any] | None) -> Phases:
    """The client's phases, of which those on its own architecture train only what ``selector`` picks."""
    phases = client.phases(lr)
    if selector is None:
        return phases
    picked = ClientTemplate.select(client, **selector)

    def narrowed(outcome: Any = None) -> Phases:
        while True:
            try:
                phase = phases.send(outcome)
            except StopIteration:
                return
            own = set(picked if phase.trainable is None else phase.trainable)
            outcome = yield replace(phase, trainable=own.intersection(picked)) if phase.model is None else phase

    return narrowed()


def testing(client: BaseClient, phases: Callable[[], Phases] | None = None) -> work.Work[LazyMetrics]:
    if not client.test_dataset and vars(client).get('test_dataloader') is None:
        return dict
    state, lr = state_of(client), client.args.learn.optimizer.lr
    state.bring_module_back()
    trainings, state.trainings = state.trainings, ClientState.trainings
    try:  # a test's random streams follow the round alone, not how often the client has trained in it
        return (yield from work.perform(client, own_methods(client), phases or client.test_phases, lr, 'train_step'))
    finally:
        state.trainings = trainings


def finetuning(
    client: BaseClient, lr: float, finetune_args: Mapping[str, Any] | None = None
) -> work.Work[Callable[[], list[dict]]]:
    learn = client.args.learn
    history: list[dict[str, float]] = []
    state_of(client).bring_module_back()

    def record(outcome: Outcome) -> None:
        history.append(joined(outcome.metrics, _test_weights(client, outcome.weights)))

    def phases() -> Phases:
        yield Phase(
            weights=(yield from client.find_weights()) or synced(client).weights,
            epochs=learn.local_eps if learn.finetune_eps is None else learn.finetune_eps,
            trainable=ClientTemplate.select(client, **finetune_args or learn.finetune_parameters),
            objective=BaseClient.objective,
            gradient=BaseClient.gradient,
            after_epoch=record,
        )

    yield from work.perform(client, own_methods(client), phases, lr, 'finetune_step')
    return history.copy


def _test_weights(client: BaseClient, weights: Weights) -> dict[str, float]:
    if overrides(client, BaseClient, 'test'):
        with work.swapped_model(client, weights):
            return client.test() or {}

    def phases() -> Phases:
        yield Phase(weights=weights, train=False)

    return work.finish(testing(client, phases))()
