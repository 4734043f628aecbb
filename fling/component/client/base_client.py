"""FedAvg's client, and the two levels at which an algorithm changes it."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

from torch import Tensor

from fling.component.client import work
from fling.component.client.client_template import ClientTemplate
from fling.component.phase import Phase, Phases
from fling.component.scoring import overrides
from fling.engine.job import Batch, Context, Outcome, Step
from fling.engine.readings import Reading
from fling.engine.step import step_on
from fling.utils.monitor import VariableMonitor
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
    """

    # Hooks around training: any Python, once for each client.

    def phases(self, lr: float) -> Phases:
        """The round's local work, as a generator: ``outcome = yield Phase(...)``."""
        self.before_train()
        outcome = yield Phase(context=self.context())
        self.after_train(outcome)

    def before_train(self) -> None:
        """Runs before the default phase."""

    def context(self) -> Context:
        """This client's values for the step hooks: anchors, teachers, class counts."""
        return {}

    def after_train(self, outcome: Outcome) -> None:
        """Runs after the default phase, when ``self.weights`` are the trained ones."""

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

    @work.is_plain
    def gradient(self, step: Step) -> Mapping[str, Tensor]:
        """What the optimizer gets as the gradient."""
        return step.grad()

    # The free level.

    def train(self, lr: float, device: str | None = None) -> dict[str, float]:
        """One round of local training; returns the mean metrics. The launcher, not ``device``, decides the device."""
        return work.finish(self._training(lr))()

    def test(self) -> dict[str, float]:
        """The metrics on the client's test data; none if it has no such data."""
        return work.finish(self._testing())()

    def finetune(self, lr: float, finetune_args: Mapping[str, Any] | None = None) -> list[dict[str, float]]:
        """Train a copy of the client's model on the plain loss; returns each epoch's training and test metrics."""
        return work.finish(self._finetuning(lr, finetune_args))()

    def train_step(self, batch_data: Batch, criterion: Any, monitor: VariableMonitor, optimizer: Any) -> None:
        """One step of ``optimizer`` on ``self.model``."""
        with work.step_in_progress(self, criterion, train=True) as (job, second_batch):
            step_on(job, self.model, batch_data, second_batch, monitor, optimizer)

    finetune_step = train_step

    def test_step(self, batch_data: Batch, criterion: Any, monitor: VariableMonitor) -> None:
        """Score ``self.model`` on one batch."""
        with work.step_in_progress(self, criterion, train=False) as (job, _):
            step_on(job, self.model, batch_data, None, monitor)

    # The same three tasks as generators of jobs, so that an engine can take many clients' jobs at once.

    def _training(self, lr: float) -> work.Work[Reading]:
        vars(self).pop('_outbox', None)
        vars(self).pop('_spare', None)
        read = yield from work.perform(self, lambda: self.phases(lr), lr, self._free_steps('train_step'))
        self._mark_trained()
        return read

    def _testing(self, phases: Callable[[], Phases] | None = None) -> work.Work[Reading]:
        if not self.test_dataset and vars(self).get('test_dataloader') is None:
            return dict
        lr, trainings = self.args.learn.optimizer.lr, vars(self).pop('_trainings', None)
        try:  # a test's random streams follow the round alone, not how often the client has trained in it
            return (yield from work.perform(self, phases or self.test_phases, lr, self._free_steps('train_step')))
        finally:
            if trainings is not None:
                self._trainings = trainings

    def _finetuning(
        self, lr: float, finetune_args: Mapping[str, Any] | None = None
    ) -> work.Work[Callable[[], list[dict]]]:
        learn = self.args.learn
        history: list[dict[str, float]] = []

        def record(outcome: Outcome) -> None:
            history.append(outcome.metrics | self._test_weights(outcome.weights))

        def phases() -> Phases:
            yield Phase(
                weights=(yield from self.find_weights()) or self._weights,
                epochs=learn.local_eps if learn.finetune_eps is None else learn.finetune_eps,
                trainable=self._shared.spec.select(finetune_args or learn.finetune_parameters),
                objective=BaseClient.objective,
                gradient=BaseClient.gradient,
                after_epoch=record,
            )

        yield from work.perform(self, phases, lr, self._free_steps('finetune_step'))
        return history.copy

    def _test_weights(self, weights: Weights) -> dict[str, float]:
        if overrides(self, BaseClient, 'test'):
            with work.wearing(self, weights):
                return self.test() or {}

        def phases() -> Phases:
            yield Phase(weights=weights, train=False)

        return work.finish(self._testing(phases))()

    def _has_own_phases(self) -> bool:
        """Whether going through the phases may run a subclass's code."""
        hooks = 'phases', 'before_train', 'context', 'after_train', 'test_phases', 'find_weights', 'eval_weights'
        return overrides(self, BaseClient, *hooks)

    def _has_one_phase(self) -> bool:
        return not overrides(self, BaseClient, 'phases', 'test_phases', 'find_weights')

    def _free_steps(self, train_step: str) -> dict[bool, str | None]:
        """For training and for evaluation: the free method that each batch must go through, if any."""
        return {
            train: name if overrides(self, BaseClient, name, 'preprocess_data') else None
            for train, name in ((True, train_step), (False, 'test_step'))
        }
