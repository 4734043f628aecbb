"""The server: the global weights and the common test set."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from fling.component.broadcast import GlobDict
from fling.component.scoring import Scoring
from fling.component.server.client_scoring import StandIn
from fling.dataset.batches import Loader
from fling.dataset.stores import Exposing
from fling.engine import loop
from fling.engine.job import Batch, Context, Job, Outcome
from fling.engine.modules import instantiate, weights_of
from fling.engine.plan import supervisor
from fling.engine.process import autocast_dtype, dtype_of
from fling.engine.step import step_on
from fling.utils.monitor import VariableMonitor
from fling.utils.options import BaseOptions
from fling.utils.overriding import overrides
from fling.utils.registry_utils import SERVER_REGISTRY
from fling.utils.streams import derive
from fling.utils.weights import Weights


@SERVER_REGISTRY.register('base_server')
class BaseServer(Scoring):
    """Holds ``glob_dict``, the shared tensors by name, and scores a model on the common test set.

    A subclass may override ``preprocess_data``, ``predict``, ``score``, ``test_step`` or ``test``. One that overrides
    none of them uses the clients' ``preprocess_data`` and ``predict``; see ``server.client_hooks``.

    Args:
        args: The resolved config.
        test_dataset: The common test set.

    Example:
        >>> @SERVER_REGISTRY.register('flipping_server')
        ... class FlippingServer(BaseServer):
        ...     def predict(self, model, x, context):
        ...         return model(x) + model(x.flip(-1))
    """

    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The class's own keys in ``learn``."""

    glob_dict = GlobDict()
    """The shared tensors by name. A group may change them; its next ``sync`` sends them to the clients."""

    test_dataset = Exposing()
    """The common test set. It may be replaced, but a write into it during the rounds is an error."""

    stand_in: StandIn | None = None
    """The clients' hooks that the test uses, if any."""
    scored_model = nn.Module().eval()
    """What those hooks find as ``self.model``."""

    def __init__(self, args: Any, test_dataset: Any) -> None:
        self.args = args
        self.test_dataset = test_dataset

    def test(self, model: nn.Module) -> dict[str, float]:
        """The model's metrics on the test set. The model is left as it was."""
        return self.test_weights(model, weights_of(model), self.test_dataset)

    def test_step(self, model: nn.Module, batch_data: Batch, criterion: Any, monitor: VariableMonitor) -> None:
        """Score ``model`` on one batch from ``preprocess_data``, and append the metrics to ``monitor``."""
        monitor.append(self.score(model, batch_data, {})[1], len(batch_data['y']))

    def preprocess_data(self, data: Mapping[str, Any]) -> Batch:
        """A loader's ``{'input', 'class_id', ...}`` as ``{'x', 'y', ...}`` on the device, as the clients prepare it."""
        if self.stand_in and 'preprocess_data' in self.stand_in.hooks:
            return self.stand_in.call('preprocess_data', self.args, self.scored_model, data)
        return super().preprocess_data(data)

    def predict(self, model: Any, x: Any, context: Context) -> Tensor:
        """The output that is scored, as the clients compute it."""
        if self.stand_in and 'predict' in self.stand_in.hooks:
            return self.stand_in.call('predict', self.args, model, model, x, context)
        return super().predict(model, x, context)

    def test_weights(self, model: nn.Module, weights: Weights, dataset: Any, stacked: bool = False) -> dict[str, float]:
        """The metrics of an architecture with these weights on a dataset. ``stacked`` tries the cohort engine first."""
        feed = self._feed(dataset)
        autocast = autocast_dtype(self.args)
        job = Job(model, weights, feed, self, type(self).score, {}, feed.seed, train=False, autocast=autocast)
        job.plain = self.args.learn.engine == 'plain'
        if not self.stand_in and not overrides(self, BaseServer, 'test_step', 'preprocess_data'):
            return self._by_engine(job, stacked).metrics
        module, server = instantiate(model, weights), self
        if self.stand_in:
            server = job.hooks = copy.copy(self)
            server.scored_model = module

        def take_step(data: Any, second: None, tally: VariableMonitor, optimizer: None) -> None:
            if overrides(self, BaseServer, 'test_step'):
                server.test_step(module, server.preprocess_data(data), self.criterion, tally)
            else:
                step_on(job, module, server.preprocess_data(data), None, tally)

        return loop.run_epochs(job, module, take_step).metrics

    def _by_engine(self, job: Job, stacked: bool) -> Outcome:
        if stacked:
            from fling.engine.cohort.engine import run

            (outcome,) = run([job])
            if isinstance(outcome, Outcome):
                return outcome
            supervisor().note(f'The global model is not scored by the cohort engine: {outcome}')
        return loop.run(job)

    def _feed(self, dataset: Any) -> Loader:
        size, seed = self.args.learn.test_batch_size, derive(self.args.seed, 'server')
        return Loader(dataset, size, seed, train=False, device=self.device, dtype=dtype_of(self.args))
