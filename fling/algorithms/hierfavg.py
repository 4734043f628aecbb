"""HierFAVG."""

from typing import Any

from fling.aggregation.methods import entries_of, needs_of
from fling.aggregation.topologies import Tiers
from fling.aggregation.uploads import UploadChain
from fling.component.client import BaseClient
from fling.component.group import ParameterServerGroup
from fling.component.group.participation import round_size
from fling.config.topology import check_topology_group, topology_of
from fling.runtime.tiers import TieredRound
from fling.utils.errors import ConfigError
from fling.utils.overriding import overridden
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY


@CLIENT_REGISTRY.register('hierfavg_client')
class HierFAVGClient(BaseClient):
    """HierFAVG: each edge server plays k2 rounds of FedAvg with its own clients, and the cloud then averages the edges.

    k2 is ``group.topology.edge_rounds``, and the paper's k1 is ``learn.local_steps``.

    Liu et al., Client-Edge-Cloud Hierarchical Federated Learning, arXiv 1905.06641.
    """

    defaults = {'group': {'name': 'hierfavg_group', 'topology': {'name': 'hierarchical'}}}


@GROUP_REGISTRY.register('hierfavg_group')
class HierFAVGGroup(ParameterServerGroup):
    """The cloud. Faults, compression and robust rules act at the edges, and a server optimizer here."""

    round_strategy = TieredRound
    dp_sgd_safe = True
    participation = ('unseen_frac', 'availability')

    @classmethod
    def most_turns(cls, args: Any) -> int:
        return args.group.topology.edge_rounds

    @classmethod
    def check(cls, args: Any) -> None:
        check_topology_group(args, cls)
        if not isinstance(tiers := topology_of(args), Tiers):
            raise ConfigError(f"group.topology: {args.group.name} needs 'hierarchical'")
        for name in overridden(cls, ParameterServerGroup, 'combine', 'weights_for'):
            raise ConfigError(f"group.topology: edge servers would not use {cls.__name__}'s own {name}")
        *steps, rule = entries = entries_of(args.group.aggregation_method)
        if 'reference' in needs_of(entries):
            raise ConfigError(
                f"group.aggregation_method: {rule['name']} needs the cloud's samples, and acts at the edges"
            )
        fewest = max(1, min(tiers.sizes) * round_size(args.client) // args.client.client_num)
        try:
            UploadChain(rule, list_steps=tuple(steps)).check_count(fewest)
        except ConfigError as error:
            raise ConfigError(f'{error} (at the smallest edge, in a mean round)') from None
