"""Centralized training."""

from typing import Any

import numpy as np

from fling.component.client import BaseClient, Phase, Phases
from fling.component.client.stored import root_dataset
from fling.component.group import Gathered, ParameterServerGroup
from fling.dataset import data_sampling, subset
from fling.dataset.shard import hold_out
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY


@CLIENT_REGISTRY.register('centralized_client')
class CentralizedClient(BaseClient):
    """Centralized: the customary upper baseline. A round is ``local_eps`` epochs on all clients' data pooled.

    A sample that several clients hold counts once. As everywhere, the optimizer starts afresh each round.
    """

    defaults = {'group': {'name': 'centralized_group'}}

    @classmethod
    def check(cls, args: Any) -> None:
        if args.client.faults or args.client.dropout_rate or args.client.timing.deadline:
            raise ConfigError('algorithm: centralized training has no clients that could be faulty, late or absent')

    def phases(self, lr: float) -> Phases:
        root = root_dataset(self.train_dataset)
        shards = enumerate(data_sampling(root, self.args, self.args.seed))
        rows = np.concatenate([hold_out(shard, self.args, client_id)[0].indices for client_id, shard in shards])
        yield Phase(data=subset(root, np.unique(rows)))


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
