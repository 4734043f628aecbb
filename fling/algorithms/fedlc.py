"""FedLC."""

from typing import Any

from torch import Tensor

from fling.algorithms.common import class_counts, for_logits
from fling.component.client import BaseClient
from fling.engine.job import Batch, Context
from fling.utils.options import BaseOptions, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('fedlc_client')
class FedLCClient(BaseClient):
    """FedLC: train on logits lowered by tau * max(n_c, 1e-8)^(-1/4), with n_c the client's own count of class c.

    The true class stays in the softmax's denominator. Tests use the logits as they are.

    Zhang et al., Federated Learning with Label Distribution Skew via Logits Calibration, arXiv 2209.00189.
    """

    class Options(BaseOptions):
        tau: NonNegative = 1.0
        """The strength of the calibration."""

    def context(self) -> Context:
        counts = class_counts(self, per_token=True)
        return {'margins': for_logits(self, self.options.tau * counts.clamp(min=1e-8) ** -0.25)}

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        return self.measure(self.predict(model, batch['x'], context) - context['margins'], batch['y'])
