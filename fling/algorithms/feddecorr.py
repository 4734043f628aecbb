"""FedDecorr."""

from typing import Any

from torch import Tensor

from fling.algorithms.common import checked_model, features_of, with_term
from fling.component.client import BaseClient
from fling.engine.job import Batch, Context
from fling.utils.options import BaseOptions, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('feddecorr_client')
class FedDecorrClient(BaseClient):
    """FedDecorr: penalise correlations between the features' dimensions, against their collapse.

    With X the n features of a batch, each dimension standardised, the loss gains beta / n times the mean of the squared
    off-diagonal entries of X^T X, logged as ``feddecorr_loss``. As in the authors' code, that grows with n.

    Shi et al., Towards Understanding and Mitigating Dimensional Collapse in Heterogeneous Federated Learning,
    arXiv 2210.00226.
    """

    class Options(BaseOptions):
        beta: NonNegative = 0.1
        """The weight of the correlations."""

    def before_train(self) -> None:
        checked_model(self)

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        features, logits = features_of(self, model, batch['x'])
        loss, metrics = self.measure(logits, batch['y'])
        (count, width), penalty = features.shape, loss.new_zeros(())
        if count > 1 and width > 1:
            x = features - features.mean(0)
            x = x / (x.square().sum(0) / (count - 1) + 1e-8).sqrt()
            products = x @ x.T if count < width else x.T @ x  # the squares of either have the same sum
            off_diagonal = products.square().sum() - x.square().sum(0).square().sum()
            penalty = self.options.beta * off_diagonal / (width * (width - 1) * count)
        return with_term(loss, metrics, 'feddecorr_loss', penalty)
