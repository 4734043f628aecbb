"""Groups: the server's side of an algorithm."""

from typing import Any

from fling.aggregation.uploads import Gathered, Upload
from fling.component.group.base_group import ParameterServerGroup
from fling.utils.registry_utils import GROUP_REGISTRY

__all__ = ['Gathered', 'ParameterServerGroup', 'Upload', 'get_group']


def get_group(args: Any, logger: Any) -> ParameterServerGroup:
    """A group of the class that ``group.name`` names in the resolved config ``args``, for a round loop of your own."""
    return GROUP_REGISTRY.get(args.group.name, 'group.name')(args, logger)


def __getattr__(name: str) -> type:
    """The built-in algorithms' classes, such as ``ScaffoldGroup``."""
    return GROUP_REGISTRY.builtin_class(name)
