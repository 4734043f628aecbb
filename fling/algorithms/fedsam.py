"""FedSAM."""

from typing import Any

from fling.component.client import BaseClient
from fling.engine.job import Step
from fling.utils.options import BaseOptions, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fedsam_client')
class FedSAMClient(BaseClient):
    """FedSAM: step from v along the gradient taken at v + rho g(v) / ||g(v)||, on the same batch.

    Only the first of the two passes updates batch-norm statistics and the logged metrics.

    Qu et al., Generalized Federated Learning via Sharpness Aware Minimization, arXiv 2206.02618.
    Caldarola et al., Improving Generalization in Federated Learning by Seeking Flat Minima, arXiv 2203.11834.
    """

    class Options(BaseOptions):
        rho: NonNegative = 0.1
        """The length of the step uphill."""

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return 2 * args.learn.local_eps

    def gradient(self, step: Step) -> Weights:
        uphill = step.grad()
        return step.grad(step.weights + uphill * (self.options.rho / (uphill.norm() + 1e-12)), track=False)
