"""The server of centralized training."""

import numpy as np

from fling.component.exchange import Gathered
from fling.component.group import ParameterServerGroup
from fling.utils.registry_utils import GROUP_REGISTRY


@GROUP_REGISTRY.register('centralized_group')
class CentralizedGroup(ParameterServerGroup):
    """Client 0 stands for the server itself: it alone trains, and nothing travels."""

    plain_update = False

    def cohort_size(self) -> int:
        return 1

    def sample(self, train_round: int) -> list[int]:
        return [0]

    def download_bytes(self, client_ids: list[int]) -> int:
        return 0

    def trained_samples(self, sizes: np.ndarray) -> np.ndarray:
        return sizes.sum(keepdims=True)

    def combine(self, gathered: Gathered) -> None:
        super().combine(gathered)
        gathered.nbytes = 0
