"""FedNTD."""

from typing import Any

import torch
from torch import Tensor

from fling.algorithms.common import with_term
from fling.algorithms.distilling import class_rows, divergence
from fling.component.client import BaseClient
from fling.engine.job import Batch, Context
from fling.utils.options import BaseOptions, NonNegative, Positive
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('fedntd_client')
class FedNTDClient(BaseClient):
    """FedNTD: distil from the received model what it knows of the classes that are not the true one.

    With the true class removed from both models' logits, the loss gains beta T^2 KL(softmax(teacher's logits / T) ||
    softmax(logits / T)), logged as ``fedntd_loss``. For two classes that is 0.

    Lee et al., Preservation of the Global Knowledge by Not-True Distillation in Federated Learning, arXiv 2106.03097.
    """

    class Options(BaseOptions):
        beta: NonNegative = 1.0
        """The weight of the distillation term."""
        tau: Positive = 1.0
        """The temperature T."""

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps * (1 + 1 / 3)

    def context(self) -> Context:
        return {'teacher': self.frozen(self.weights)}

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        logits, y, tau = self.predict(model, batch['x'], context), batch['y'], self.options.tau
        loss, metrics = self.measure(logits, y)
        ours, labels = class_rows(self, logits, y)
        theirs = class_rows(self, self.predict(context['teacher'], batch['x'], context), y)[0]
        below = torch.arange(ours.shape[1] - 1, device=labels.device) < labels[:, None]
        theirs, ours = (torch.where(below, rows[:, :-1], rows[:, 1:]) / tau for rows in (theirs, ours))
        distillation = self.options.beta * tau**2 * divergence(theirs, ours, labels)
        return with_term(loss, metrics, 'fedntd_loss', distillation)
