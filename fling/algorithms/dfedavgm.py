"""DFedAvgM."""

from typing import Any

from fling.algorithms.common import require_sgd
from fling.algorithms.d_psgd import DecentralizedSGDClient
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('dfedavgm_client')
class DFedAvgMClient(DecentralizedSGDClient):
    """DFedAvgM: D-PSGD whose local steps have heavy-ball momentum, which starts at zero in each round.

    A step is y <- y - lr g(y) + theta (y - the y before), with theta in ``learn.optimizer.momentum``.

    Sun, Li and Wang, Decentralized Federated Averaging, arXiv 2104.11375.
    """

    defaults = DecentralizedSGDClient.defaults | {'learn': {'optimizer': {'momentum': 0.9}}}

    @classmethod
    def check(cls, args: Any) -> None:
        require_sgd(args, 'its steps are those of the heavy ball', 'nesterov', 'dampening')
        if args.learn.keep_optimizer:
            raise ConfigError("learn.keep_optimizer: DFedAvgM's momentum starts afresh in each round; use 'd_psgd'")
