"""The settings of faults and of the aggregation method, and what they cannot be combined with."""

from typing import Any

from fling.aggregation.methods import check_method, entries_of, needs_of
from fling.component.client_models import models_key
from fling.component.faults import FAULT_REGISTRY, fault_of
from fling.component.group import ParameterServerGroup
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, Fraction, check, check_named
from fling.utils.overriding import overridden
from fling.utils.registry_utils import AGGREGATOR_REGISTRY


class Faults(BaseOptions):
    name: str
    """A registered fault, such as `label_flip`, `alie` or `backdoor`. Its options go beside it."""
    fraction: Fraction = 0.2
    """The share of all clients that are faulty, rounded; they are the same ones in every round."""


def checked_faults(given: dict[str, Any]) -> dict[str, Any]:
    common = check(Faults, {key: x for key, x in given.items() if key in Faults.model_fields}, 'client.faults')
    own = {key: x for key, x in given.items() if key != 'fraction'}
    return common | check_named(FAULT_REGISTRY, own, 'client.faults', also=Faults.model_fields)


def check_faults(config: Any, group_class: type[ParameterServerGroup]) -> None:
    config.client.faults = checked_faults(config.client.faults)
    fault, group = fault_of(config), config.group
    fault.check()
    joins = any(map(fault.joining, range(config.learn.global_eps))) if fault.has('joining') else False
    what = 'see all honest updates of a round' if fault.has('forge') else 'choose their rounds' if joins else None
    own = ['round_strategy', *(['aggregate', 'sync'] if fault.has('forge') else [])]
    obstacles: dict[str, Any] = {
        "group.privacy's epsilon would not hold then": group.privacy is not None,
        f'{group.name} has rounds of its own': overridden(group_class, ParameterServerGroup, *own),
    }
    if joins:
        obstacles |= {
            f'client.{key} may keep them out': config.client.get(key)
            for key in ('unseen_frac', 'availability', 'sampler')
        }
    if fault.has('forge'):
        obstacles |= {
            'no weights are shared': group.aggregation_parameters['name'] == 'none',
            "the clients' models differ": models_key(config),
            f'{group.name} takes each upload by itself': group_class.keep_uploads,
        }
    for obstacle in filter(obstacles.get, obstacles) if what else ():
        raise ConfigError(f'client.faults: under {config.client.faults["name"]} the attackers {what}, and {obstacle}')


def method_of_algorithm(ours: Any, given: Any, algorithm: str) -> list[dict[str, Any]]:
    """The user's method, which must hold the first entry of the algorithm's. Bare options are that entry's."""
    first, *rest = entries_of(ours)
    entries = [] if given is None else entries_of(given)
    if len(entries) == 1 and entries[0].get('name', first['name']) == first['name']:
        return [first | entries[0], *rest]
    if all(entry.get('name') != first['name'] for entry in entries):
        raise ConfigError(f'group.aggregation_method: {given!r} would make {algorithm} another algorithm')
    return entries


def check_aggregation(config: Any) -> list[dict[str, Any]]:
    """Spell the method out in ``config``, in its shortest form. Returns its steps and its rule."""
    entries = check_method(config.group.aggregation_method)
    short = [entry if len(entry) > 1 else entry['name'] for entry in entries]
    config.group.aggregation_method = short if len(short) > 1 else short[0]
    if (key := models_key(config)) and getattr(AGGREGATOR_REGISTRY.get(entries[-1]['name']), 'on_changes', False):
        raise ConfigError(f'client.{key}: {entries[-1]["name"]} needs all clients to have the same model')
    if 'reference' in needs_of(entries) and not config.data.get('public'):
        raise ConfigError(
            f"data.public: {entries[-1]['name']} trains on the server's own samples; give it some, as in dict(num=100)"
        )
    return entries
