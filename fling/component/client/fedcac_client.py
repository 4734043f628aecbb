"""FedCAC's client."""

import numpy as np
import torch
from torch import Tensor

from fling.component.client import BaseClient, Phase, Phases
from fling.utils.options import BaseOptions, Fraction
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights, as_real


def highest(scores: np.ndarray, share: float) -> np.ndarray:
    """A flat mask of the floor(share * size) highest scores. Of equal ones the first are taken; a zero never is."""
    scores = scores.ravel()
    count = int(share * len(scores) + 1e-9)  # 0.29 * 100 falls just short of 29
    cut = np.partition(scores, -count)[-count] if count else np.inf
    mask = scores > cut
    if count and cut > 0:
        mask[np.flatnonzero(scores == cut)[: count - np.count_nonzero(mask)]] = True
    return mask


@CLIENT_REGISTRY.register('fedcac_client')
class FedCACClient(BaseClient):
    """FedCAC: each client trains its own model u_i to w_i, and marks the entries that are critical to it.

    In each tensor those are the share tau with the highest |(w_i - u_i) w_i|. The marks travel as one bit an entry.
    Critical entries are then averaged among clients with similar marks only, and the others among all.

    Wu et al., Bold but Cautious: Unlocking the Potential of Personalized Federated Learning through Cautiously
    Aggressive Collaboration, arXiv 2309.11103.
    """

    class Options(BaseOptions):
        tau: Fraction = 0.5
        """The share of each tensor's entries that count as critical."""

    defaults = {
        'learn': {'test_place': ['before_aggregation', 'after_aggregation']},
        'group': {'name': 'fedcac_group', 'include_non_param': False},
    }
    personalized = True

    personal: Weights | None = None
    """The parameters that take part: w_i after training, until the group replaces them by u_i."""

    def eval_weights(self) -> Weights:
        parameters = self.initial_weights.only(name for name in self.parameter_names if name in self.fed_keys)
        return self.weights | (self.personal or parameters)

    def phases(self, lr: float) -> Phases:
        self.weights = start = self.eval_weights()
        outcome = yield Phase()
        self.personal = trained = Weights(outcome.weights.only(x for x in self.parameter_names if x in self.fed_keys))
        self.send(update=None, model=trained, marks=(trained - start).map(self._marks, trained))

    def _marks(self, change: Tensor, trained: Tensor) -> Tensor:
        scores = (as_real(change) * as_real(trained)).abs()
        return torch.from_numpy(np.packbits(highest(scores.cpu().numpy(), self.options.tau)))
