"""D-PSGD."""

from fling.component.client import BaseClient
from fling.utils.registry_utils import CLIENT_REGISTRY


@CLIENT_REGISTRY.register('d_psgd_client')
class DecentralizedSGDClient(BaseClient):
    """D-PSGD: no server; each node trains its own model to y_i, and then takes sum(M_ij y_j) over its neighbours.

    M holds the Metropolis-Hastings weights of ``group.topology``, by default a ring. The paper mixes first and takes
    one step; training first lets a round have any number of steps.

    Lian et al., Can Decentralized Algorithms Outperform Centralized Algorithms?, arXiv 1705.09056.
    """

    defaults = {'group': {'name': 'gossip_group', 'topology': {'name': 'ring'}}}
    personalized = True
