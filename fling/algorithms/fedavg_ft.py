"""FedAvg with fine-tuning."""

from fling.component.client import BaseClient, Phase, Phases
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('fedavg_ft_client')
class FedAvgFTClient(BaseClient):
    """FedAvg with fine-tuning: train as FedAvg, and score a copy of the global model tuned on the client's own data.

    Every test tunes ``learn.finetune_parameters`` anew, for ``learn.finetune_eps`` epochs at ``learn.finetune_lr``,
    which is by default the initial rate.

    Wang et al., Federated Evaluation of On-device Personalization, arXiv 1910.10252.
    """

    defaults = {'learn': {'finetune_eps': 5}}
    personalized = True

    def test_phases(self) -> Phases:
        learn = self.args.learn
        trainable = self.select(**learn.finetune_parameters)
        tuned = yield Phase(
            self.weights, epochs=learn.finetune_eps, lr=learn.finetune_lr, trainable=trainable, stream=1, prefix=None
        )
        yield Phase(tuned.weights, train=False)
