"""FedAMP's client."""

from fling.component.client import Phase, Phases
from fling.component.client.local_client import LocalClient
from fling.engine.job import Step
from fling.utils.options import BaseOptions, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fedamp_client')
class FedAMPClient(LocalClient):
    """FedAMP: each client is drawn to its own centre u_i, a mixture of the models that resemble its own.

    Starting from u_i, it trains on F(v) + (mu / 2) ||v - u_i||^2, where mu is the paper's lambda / alpha. The trained
    model is the one scored. Buffers stay private, and there is no global model.

    Huang et al., Personalized Cross-Silo Federated Learning on Non-IID Data, arXiv 2007.03797.
    """

    class Options(BaseOptions):
        mu: NonNegative = 0.1
        """The weight of the penalty: the paper's lambda / alpha."""

    defaults = {'group': {'name': 'fedamp_group', 'aggregation_parameters': {'name': 'none'}}}

    def phases(self, lr: float) -> Phases:
        self.weights = centre = self.received['centres'][self.client_id]
        yield Phase(context={'centre': centre})
        self.send(model=self.weights.only(centre))

    def gradient(self, step: Step) -> Weights:
        return step.grad().add(step.weights - step.context['centre'], self.options.mu)
