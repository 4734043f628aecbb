"""The server: the global weights and the common test set."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fling.component.global_weights import GlobDict
from fling.component.scoring import Scoring, overrides
from fling.dataset.batches import Feed
from fling.engine import loop, oversight
from fling.engine.job import Batch, Context, Job, Outcome
from fling.engine.modules import instantiate, weights_of
from fling.engine.process import dtype_of
from fling.engine.step import step_on
from fling.utils.monitor import VariableMonitor
from fling.utils.options import BaseOptions
from fling.utils.registry_utils import SERVER_REGISTRY
from fling.utils.streams import derive
from fling.utils.weights import Weights


@SERVER_REGISTRY.register('base_server')
class BaseServer(Scoring):
    """Holds ``glob_dict``, the shared tensors by name, and scores a model on the common test set."""

    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The class's own keys in ``learn``."""

    glob_dict = GlobDict()
    """The shared tensors by name. A group may change them; its next ``sync`` sends them to the clients."""

    _stand_in: tuple[Any, Sequence[str]] = None, ()  # a client, and the methods that it lends; see stand_in.py
    _stackable: nn.Module | None = None  # the run's architecture, if the cohort engine scores it faster

    def __init__(self, args: Any, test_dataset: Any) -> None:
        self.args = args
        self.test_dataset = test_dataset

    def test(self, model: nn.Module) -> dict[str, float]:
        """The model's metrics on the test set. The model is left as it was."""
        return self.test_weights(model, weights_of(model), self.test_dataset)

    def test_step(self, model: nn.Module, batch_data: Batch, criterion: Any, monitor: VariableMonitor) -> None:
        """Score one batch."""
        monitor.append(self.score(model, batch_data, {})[1], len(batch_data['y']))

    def preprocess_data(self, data: Mapping[str, Any]) -> Batch:
        """A loader's batch as ``{'x', 'y'}`` on the device, prepared as all clients would."""
        client, lent = self._stand_in
        return client.preprocess_data(data) if 'preprocess_data' in lent else super().preprocess_data(data)

    def predict(self, model: Any, x: Tensor, context: Context) -> Tensor:
        """The output that is scored, as all clients would compute it."""
        client, lent = self._stand_in
        return client.predict(model, x, context) if 'predict' in lent else super().predict(model, x, context)

    def test_weights(self, model: nn.Module, weights: Weights, dataset: Any) -> dict[str, float]:
        """The metrics of an architecture with these weights on a dataset."""
        feed, (client, lent) = self._feed(dataset), self._stand_in
        autocast = torch.bfloat16 if self.args.learn.precision == 'bfloat16' else None
        job = Job(model, weights, feed, self, type(self).score, {}, feed.seed, train=False, autocast=autocast)
        job.plain = self.args.learn.engine == 'plain'
        if not lent and not overrides(self, BaseServer, 'test_step', 'preprocess_data'):
            return self._by_engine(job).metrics
        module, server = instantiate(model, weights), self
        if lent:  # on copies, since an evaluation leaves nothing behind
            server, client = copy.copy(self), copy.copy(client)
            client._drop_caches()
            server._stand_in, client.model = (client, lent), module

        def take_step(data: Any, second: None, tally: VariableMonitor, optimizer: None) -> None:
            batch = server.preprocess_data(data)
            if lent:
                step_on(replace(job, hooks=server), module, batch, None, tally)
            else:
                self.test_step(module, batch, self.criterion, tally)

        return loop.run_epochs(job, module, take_step).metrics

    def _by_engine(self, job: Job) -> Outcome:
        if job.model is self._stackable:
            from fling.engine.cohort.engine import run

            (outcome,) = run([job])
            if isinstance(outcome, Outcome):
                return outcome
            oversight.current().note(f'The global model is not scored by the cohort engine: {outcome}')
        return loop.run(job)

    def _feed(self, dataset: Any) -> Feed:
        size, seed = self.args.learn.test_batch_size, derive(self.args.seed, 'server')
        return Feed(dataset, size, seed, train=False, device=self.device, dtype=dtype_of(self.args))
