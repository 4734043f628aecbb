"""FedBABU's client."""

from typing import Any

from fling.component.client import Phase, Phases
from fling.component.client.fedavg_ft_client import FedAvgFTClient
from fling.component.pairing import require_selector
from fling.utils.registry_utils import CLIENT_REGISTRY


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

    def phases(self, lr: float) -> Phases:
        yield Phase(trainable=self.fed_keys)
