"""FedBuff."""

from fling.component.client import BaseClient
from fling.component.group.fedbuff_group import FedBuffGroup
from fling.utils.registry_utils import CLIENT_REGISTRY

__all__ = ['FedBuffClient', 'FedBuffGroup']


@CLIENT_REGISTRY.register('fedbuff_client')
class FedBuffClient(BaseClient):
    """FedBuff: clients run without a barrier, and the server steps after every K arrivals, damping stale updates.

    Nguyen et al., Federated Learning with Buffered Asynchronous Aggregation, arXiv 2106.06639.
    """

    defaults = {'group': {'name': 'fedbuff_group'}}
