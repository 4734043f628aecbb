"""The keys that give clients different models: their entries, and what they cannot go with."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from fling.component.client_models import BUILDERS, head_counts, without_share
from fling.component.group import ParameterServerGroup
from fling.model import check_model
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, Positive, check
from fling.utils.overriding import overridden
from fling.utils.registry_utils import CLIENT_REGISTRY

_SLACK = 0.011  # so that three shares of 0.33 will do


class _Share(BaseOptions):
    share: Annotated[Positive, Field(le=1)]


def server_model(top: Mapping[str, Any]) -> Mapping[str, Any]:
    """The ``model`` section. If a config has ``client.models`` and leaves that out, it is the first of those."""
    listed = top['client'].get('models')
    if top['model'] or not (isinstance(listed, list | tuple) and listed and isinstance(listed[0], Mapping)):
        return top['model']
    return _checked(0, listed[0])


def check_client_models(config: Any, client_class: Any, group_class: type[ParameterServerGroup]) -> None:
    """Complete the entries of ``client.models``, and refuse different models where they make no sense."""
    client = config.client
    keys = [key for key in BUILDERS if client.get(key)]
    if not keys:
        return
    where = f'client.{keys[0]}'
    if len(keys) > 1:
        raise ConfigError(f'{where}: this does not go with client.{keys[1]}; give only one of them')
    if keys[0] not in client_class.different_models:
        able = [x for x in CLIENT_REGISTRY.names() if keys[0] in getattr(CLIENT_REGISTRY[x], 'different_models', ())]
        names = ', '.join(name.removesuffix('_client') for name in able)
        raise ConfigError(f'{where}: {client.name} has no rule for clients that differ in this way; these do: {names}')
    if config.group.privacy is not None:
        raise ConfigError(f'{where}: group.privacy needs all clients to have the same model')
    for name in overridden(group_class, ParameterServerGroup, 'aggregate', 'sync'):
        raise ConfigError(f'{where}: {config.group.name} has its own {name}; use the hook combine instead')
    if client.models:
        shares = _shares(client.models, client.client_num)
        client.models = [_checked(i, entry) | {'share': shares[i]} for i, entry in enumerate(client.models)]


def _checked(index: int, entry: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return check_model(without_share(entry))
    except ConfigError as error:
        raise ConfigError(f'client.models[{index}]: {error}') from None


def _shares(entries: list[Mapping[str, Any]], clients: int) -> list[float]:
    shares = [1 / len(entries)] * len(entries)
    if any('share' in entry for entry in entries):
        given = [{key: value for key, value in entry.items() if key == 'share'} for entry in entries]
        shares = [check(_Share, x, f'client.models[{index}]')['share'] for index, x in enumerate(given)]
    if abs(sum(shares) - 1) > _SLACK:
        raise ConfigError(f'client.models: the shares should add up to 1, not to {sum(shares):g}')
    if 0 in (counts := head_counts(shares, clients)):
        raise ConfigError(f'client.models[{counts.index(0)}]: its share of {clients} clients comes to none')
    return shares
