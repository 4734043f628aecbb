"""FedBABU."""

from typing import Any

from fling.algorithms.common import PairedGroup, require_selector
from fling.algorithms.fedavg_ft import FedAvgFTClient
from fling.component.client import Phase, Phases
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fedbabu_client')
class FedBABUClient(FedAvgFTClient):
    """FedBABU: train and share only the body, under one randomly initialised head that never changes.

    A client is scored after fine-tuning a copy of the whole model, as in FedAvg with fine-tuning. Unless
    ``learn.finetune_lr`` is given, that is at a hundredth of the initial rate, as the authors do it.

    Oh, Kim and Yun, FedBABU: Towards Enhanced Representation for Federated Image Classification, arXiv 2106.06042.
    """

    defaults = FedAvgFTClient.defaults | {
        'group': {'name': 'fedbabu_group', 'aggregation_parameters': {'name': 'except', 'roles': ['head']}}
    }

    @classmethod
    def check(cls, args: Any) -> None:
        require_selector(args, 'it needs a shared body and a fixed head', 'contain', 'except')

    @classmethod
    def derived_defaults(cls, args: Any) -> dict[str, Any]:
        """Defaults in ``learn`` that follow from other keys."""
        return {'finetune_lr': args.learn.optimizer.lr / 100 or None}

    def phases(self, lr: float) -> Phases:
        yield Phase(trainable=self.fed_keys)


@GROUP_REGISTRY.register('fedbabu_group')
class FedBABUGroup(PairedGroup):
    """FedAvg's rule. Parameters that are not shared keep their initial values, so there is a whole global model."""

    for_algorithm = 'fedbabu'

    def eval_weights(self) -> Weights | None:
        weights, parameters = self.broadcast.weights, self.broadcast.spec.parameters
        return weights if all(name in self.broadcast.fed_keys or name in parameters for name in weights) else None
