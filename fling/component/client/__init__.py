"""Clients: the participants' side of an algorithm."""

from fling.component.client.base_client import BaseClient
from fling.component.client.client_template import ClientTemplate, get_client
from fling.component.phase import Phase, Phases
from fling.utils.registry_utils import CLIENT_REGISTRY

__all__ = ['BaseClient', 'ClientTemplate', 'Phase', 'Phases', 'get_client']


def __getattr__(name: str) -> type:
    """The built-in algorithms' classes, such as ``FedProxClient``."""
    return CLIENT_REGISTRY.builtin_class(name)
