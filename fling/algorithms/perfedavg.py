"""Per-FedAvg."""

from typing import Any

from fling.component.client import BaseClient, Phase, Phases
from fling.dataset import subset
from fling.engine.job import Step
from fling.utils.options import BaseOptions, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.streams import numpy_stream
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('perfedavg_client')
class PerFedAvgClient(BaseClient):
    """Per-FedAvg, first order: learn a model that does well after one step on a client's data.

    Each step takes two independently drawn batches: the optimizer gets g_2(v - alpha g_1(v)) for v; its rate is the
    paper's beta. A test adapts a copy of the model by one step on a batch of training data. Clients weigh the same.

    Fallah, Mokhtari and Ozdaglar, Personalized Federated Learning: A Meta-Learning Approach, arXiv 2002.07948.
    """

    class Options(BaseOptions):
        alpha: NonNegative = 0.01
        """The size of the adapting step."""

    defaults = {'group': {'name': 'uniform_group'}}
    personalized = True

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return 2 * args.learn.local_eps

    def phases(self, lr: float) -> Phases:
        yield Phase(second_batch=True)

    def gradient(self, step: Step) -> Weights:
        return step.grad(step.weights.add(step.grad(batch=step.second_batch, track=False), -self.options.alpha))

    def test_phases(self) -> Phases:
        rng = numpy_stream(self.args.seed, 'adaptation', self.client_id, self.current_round)
        batch = subset(self.train_dataset, rng.permutation(self.sample_num)[: self.args.learn.batch_size])
        adapted = yield Phase(
            self.weights,
            data=batch,
            epochs=1,
            lr=self.options.alpha,
            optimizer={'name': 'sgd'},
            gradient=BaseClient.gradient,
            stream=1,
            prefix=None,
        )
        yield Phase(adapted.weights, train=False)
