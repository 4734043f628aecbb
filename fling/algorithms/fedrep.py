"""FedRep."""

from typing import Any

from fling.algorithms.common import require_selector
from fling.component.client import BaseClient, Phase, Phases
from fling.utils.options import BaseOptions, Count
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('fedrep_client')
class FedRepClient(BaseClient):
    """FedRep: train the private head on the received body, then the shared body under that head.

    The body gets ``local_eps`` epochs. While it is frozen, its running statistics do not move either.

    Collins et al., Exploiting Shared Representations for Personalized Federated Learning, arXiv 2102.07078.
    """

    class Options(BaseOptions):
        head_eps: Count = 5
        """Epochs for the head in each round."""

    defaults = {'learn': {'local_eps': 1}, 'group': {'aggregation_parameters': {'name': 'except', 'roles': ['head']}}}
    personalized = True

    @classmethod
    def check(cls, args: Any) -> None:
        require_selector(args, 'it needs a shared body and a private head', 'contain', 'except')

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps + args.learn.head_eps / 3

    def phases(self, lr: float) -> Phases:
        weights, body = self.weights, set(self.select(**self.args.group.aggregation_parameters))
        head = [name for name in weights if name not in body]
        outcome = yield Phase(weights, trainable=head, epochs=self.options.head_eps, stream=1, prefix='head_')
        self.weights = outcome.weights.only(head)
        yield Phase(trainable=body)
