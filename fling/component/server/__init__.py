"""Servers hold the global weights and score them."""

from typing import Any

from fling.component.server.base_server import BaseServer
from fling.utils.registry_utils import SERVER_REGISTRY

__all__ = ['BaseServer', 'get_server']


def get_server(args: Any, test_dataset: Any) -> BaseServer:
    """A server of the class that ``server.name`` names in the resolved config ``args``, with the common test set."""
    return SERVER_REGISTRY.get(args.server.name, 'server.name')(args=args, test_dataset=test_dataset)
