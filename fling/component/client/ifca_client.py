"""IFCA's client."""

from collections.abc import Generator
from typing import Any

from fling.component.client import BaseClient, Phase, Phases
from fling.engine.job import Outcome
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('ifca_client')
class IFCAClient(BaseClient):
    """IFCA: of the server's k models, train the one with the lowest loss on the client's training data.

    Losses are taken in evaluation mode, and a tie goes to the lowest index. A test chooses in the same way.

    Ghosh et al., An Efficient Framework for Clustered Federated Learning, arXiv 2006.04088.
    """

    defaults = {'group': {'name': 'ifca_group'}}
    personalized = True

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps + args.learn.clusters / 3

    def phases(self, lr: float) -> Phases:
        cluster = yield from self._best_cluster()
        self.weights = self.received['models'][cluster]
        yield Phase()
        # Each cluster has its own field, so each gets its own mean.
        self.send(update=None, buffers=None, cluster=cluster, **{f'model {cluster}': self.weights.only(self.fed_keys)})

    def find_weights(self) -> Generator[Phase, Outcome, Weights]:
        cluster = yield from self._best_cluster()
        return self.weights | self.received['models'][cluster]

    def _best_cluster(self) -> Generator[Phase, Outcome, int]:
        losses = []
        for model in self.received['models']:
            outcome = yield Phase(self.weights | model, train=False, data=self.train_dataset, prefix=None)
            losses.append(outcome.metrics['test_loss'])
        return losses.index(min(losses))
