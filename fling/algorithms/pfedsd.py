"""pFedSD."""

from typing import Any

from torch import Tensor

from fling.algorithms.common import with_term
from fling.algorithms.distilling import class_rows, divergence
from fling.component.client import BaseClient
from fling.engine.job import Batch, Context, Outcome
from fling.utils.options import BaseOptions, NonNegative, Positive
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('pfedsd_client')
class PFedSDClient(BaseClient):
    """pFedSD: train the global model while distilling from the client's last trained model, which is the one scored.

    The loss gains lamda T^2 KL(softmax(teacher's logits / T) || softmax(logits / T)), logged as ``pfedsd_loss``. The
    divergence is averaged over the labelled samples, tokens or pixels, and a lone logit counts as two classes. It is 0
    at a client's first participation.

    Jin et al., Personalized Edge Intelligence via Federated Self-Knowledge Distillation, IEEE TPDS, document 9964434.
    """

    class Options(BaseOptions):
        lamda: NonNegative = 0.5
        """The weight of the distillation term."""
        tau: Positive = 3.0
        """The temperature T."""

    personalized = True

    personal: Weights | None = None

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps * (1 + 1 / 3)

    def context(self) -> Context:
        return {'teacher': self.frozen(self.personal) if self.personal else None}

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        logits, y, tau = self.predict(model, batch['x'], context), batch['y'], self.options.tau
        loss, metrics = self.measure(logits, y)
        (ours, labels), distillation = class_rows(self, logits, y), loss.new_zeros(())
        if context['teacher'] is not None:
            theirs = class_rows(self, self.predict(context['teacher'], batch['x'], context), y)[0]
            distillation = self.options.lamda * tau**2 * divergence(theirs / tau, ours / tau, labels)
        return with_term(loss, metrics, 'pfedsd_loss', distillation)

    def after_train(self, outcome: Outcome) -> None:
        self.personal = outcome.weights

    def eval_weights(self) -> Weights | None:
        return self.personal
