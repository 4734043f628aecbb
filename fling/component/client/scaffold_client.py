"""SCAFFOLD's client."""

from fling.component.client import BaseClient
from fling.component.client.clipping import clipped
from fling.engine.job import Context, Outcome, Step
from fling.utils.options import BaseOptions, Positive
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('scaffold_client')
class ScaffoldClient(BaseClient):
    """SCAFFOLD: correct each step by the gap between the server's control variate c and the client's own, c_i.

    The optimizer gets g(v) - c_i + c. Afterwards c_i becomes the mean of the round's uncorrected gradients. Under plain
    SGD that is the paper's option II, c_i - c - D_i / (K_i lr); unlike that formula it stays right with momentum.
    The change of c_i is uploaded beside the update.

    Karimireddy et al., SCAFFOLD: Stochastic Controlled Averaging for Federated Learning, arXiv 1910.06378.
    """

    class Options(BaseOptions):
        max_norm: Positive | None = None
        """Clip g(v) to this norm before it is corrected, which bounds the variates too. The paper does not clip."""

    defaults = {'group': {'name': 'scaffold_group'}}

    variate: Weights | None = None

    def context(self) -> Context:
        common = self.received['variate']
        return {'correction': common - self.variate if self.variate else common, 'gradient_sum': common.zeros()}

    def gradient(self, step: Step) -> Weights:
        gradient = clipped(step.grad(), self.options.max_norm)
        step.context['gradient_sum'] += gradient
        return gradient | (step.context['correction'] + gradient)

    def after_train(self, outcome: Outcome) -> None:
        if outcome.steps:
            variate = outcome.context['gradient_sum'] / outcome.steps
            self.send(variate=variate - self.variate if self.variate else variate)
            self.variate = variate
