"""``group.topology``: its settings, and the group that plays its rounds."""

from typing import Any

from fling.component.client_models import models_key
from fling.component.group import ParameterServerGroup
from fling.utils.errors import ConfigError
from fling.utils.options import build_named, check_named
from fling.utils.overriding import overridden
from fling.utils.registry_utils import GROUP_REGISTRY, TOPOLOGY_REGISTRY

_GROUPS = {'hierarchical': 'hierfavg_group', 'split': 'splitfed_group'}
_ON_A_GRAPH = 'gossip_group'


def fill_topology(group: dict[str, Any]) -> None:
    """Complete the topology in a config's ``group`` section, and put its group in the place of the plain one."""
    given = group.get('topology')
    if hasattr(given, 'is_directed'):  # a networkx graph
        given = {'name': 'edges', 'edges': given}
    if not isinstance(given, str | dict):  # the schema says what is wrong with anything but ``None``
        return
    from fling.aggregation.topologies import spelled_out

    given = spelled_out(given) if isinstance(given, dict) else given
    group['topology'] = check_named(TOPOLOGY_REGISTRY, given, 'group.topology', skip=3)
    name, asked = group['topology']['name'], str(group.get('name', 'base_group'))
    needed, kind = _GROUPS.get(name, _ON_A_GRAPH), GROUP_REGISTRY.get(asked, 'group.name')
    if kind is ParameterServerGroup or (asked, needed) == ('uniform_group', _ON_A_GRAPH):
        group['name'] = needed
    elif not (isinstance(kind, type) and issubclass(kind, GROUP_REGISTRY[needed])):
        raise ConfigError(f'group.topology: {name!r} needs {needed} or a subclass of it, and {asked} has its own rule')


def check_topology_group(args: Any, kind: type[ParameterServerGroup]) -> None:
    """Refuse what none of the groups of topologies can honour."""
    if args.group.topology is None:
        raise ConfigError(f'group.topology: {args.group.name} needs one')
    if args.group.aggregation_parameters['name'] == 'none':
        raise ConfigError('group.topology: no weights are shared, so this would do nothing')
    if key := models_key(args):
        raise ConfigError(f'client.{key}: group.topology needs all clients to have the same model')
    for name in overridden(kind, ParameterServerGroup, 'aggregate', 'sync', 'active_parameters'):
        raise ConfigError(f"group.topology: {kind.__name__}'s own {name} needs one server that clients report to")


def topology_of(args: Any, train_round: int = 0) -> Any:
    """What the config's entry of ``TOPOLOGY_REGISTRY`` gives for a round."""
    return build_named(TOPOLOGY_REGISTRY, args.group.topology, args.client.client_num, train_round, args.seed)
