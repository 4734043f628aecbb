"""Clients: the participants' side of an algorithm."""

from contextlib import nullcontext
from typing import Any

from fling.component.broadcast import Broadcast
from fling.component.client.base_client import BaseClient
from fling.component.client.client_template import ClientTemplate
from fling.component.client.work import own_randomness
from fling.component.phase import Phase, Phases
from fling.utils.registry_utils import CLIENT_REGISTRY

__all__ = ['BaseClient', 'ClientTemplate', 'Phase', 'Phases', 'get_client']


def get_client(
    args: Any, client_id: int, train_dataset: Any, test_dataset: Any = None, *, shared: Broadcast | None = None
) -> BaseClient:
    """A client of the class that ``client.name`` names."""
    kind = CLIENT_REGISTRY.get(args.client.name, 'client.name')
    client = kind.__new__(kind)
    client.args, client.client_id = args, client_id
    if shared is not None:
        client._shared = shared
    with nullcontext() if kind.__init__ is ClientTemplate.__init__ else own_randomness(client, 'client'):
        client.__init__(args=args, client_id=client_id, train_dataset=train_dataset, test_dataset=test_dataset)
    return client


def __getattr__(name: str) -> type:
    """The built-in algorithms' classes, such as ``FedProxClient``."""
    return CLIENT_REGISTRY.builtin_class(name)
