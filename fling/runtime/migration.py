"""Opening checkpoints of formats 1 and 2, whose pickles name the modules and attributes that fling had then."""

import operator
from collections.abc import Mapping
from typing import Any

from fling.component.client.stored import ITSELF, dump_client, take_record, unpickling
from fling.runtime.store import Store
from fling.utils.pickling import Codec
from fling.utils.stored_names import PREFIX, find

_NAMES = {
    'fling.component.shared.Shared': 'Broadcast',
    'fling.component.exchange.Gathered': 'Gathered',
    'fling.component.exchange.Upload': 'Upload',
    'fling.component.faults._flipped': 'flipped labels',
    'fling.component.group.fedamp_group.Centres': 'Centres',
    'fling.component.population._Resting': 'ClientProxy',
    'fling.dataset.batches.Feed': 'Loader',
    'fling.dataset.shard.Shard': 'Shard',
    'fling.engine.frozen.Frozen': 'Teacher',
    'fling.pipeline.buffered.Traffic': 'Traffic',
    'fling.utils.pickling._tensor': 'tensor',
    'fling.utils.pickling._view': 'alias',
    'fling.utils.weights.Weights': 'Weights',
    'fling.utils.weights.Weights.clone': 'Weights.clone',
    'fling.utils.weights.Weights.only': 'Weights.only',
    **{f'fling.aggregation.server_optimizers.Server{x}': f'Server{x}' for x in ('Adagrad', 'Adam', 'SGD', 'Yogi')},
}
_OBJECTS = {'blueprint': 'model spec', 'roster': 'client factory'}
_CLIENT_FIELDS = {
    '_shared': 'broadcast',
    '_version': 'version',
    '_own': 'own',
    '_model': 'module',
    '_fed_keys': 'own_fed_keys',
    '_trainings': 'trainings',
    '_outbox': 'outbox',
}
_ATTRIBUTES = {'blueprint': 'spec', '_next_epoch': 'next_epoch'}
"""Those of broadcasts and loaders."""


def name_now(module: str, name: str) -> str | None:
    """The stored name of what such a pickle names by its module, if it has one."""
    if found := _NAMES.get(f'{module}.{name}'):
        return found
    is_algorithm = module.startswith('fling.component.') and module.endswith(('_client', '_group'))
    return name if is_algorithm and name.partition('.')[0].endswith(('Client', 'Group')) else None


def _renaming(kind: type) -> type:
    """A class whose instances turn into ``kind``'s as they are loaded, with today's names for their attributes."""

    def set_state(instance: Any, attributes: Mapping[str, Any]) -> None:
        instance.__class__, instance.__dict__ = kind, _renamed(attributes)

    return type(kind.__name__, (), {'__setstate__': set_state})


class _Traffic:
    """FedBuff's clients under way, which are a dict now."""


def _find_class(module: str, name: str) -> Any:
    now = name_now(module, name)
    if now is None:
        return None
    if now == 'Traffic':
        return _Traffic
    if now in ('Broadcast', 'Loader'):
        return _renaming(find(PREFIX + now))
    owner, _, method = now.partition('.')
    return operator.attrgetter(method)(find(PREFIX + owner)) if method else find(PREFIX + owner)


def _renamed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {_ATTRIBUTES.get(name, name): value for name, value in attributes.items()}


def old_codec(codec: Codec) -> Codec:
    """One that reads those formats."""
    old = codec.knowing({before: codec.known[now] for before, now in _OBJECTS.items()})
    old.find_class = _find_class
    return old


def upgraded_part(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of the ``broadcast``, the ``group`` or the ``server``."""
    if name == 'group':
        attributes['broadcast'] = attributes.pop('shared')
    return _renamed(attributes) if name == 'broadcast' else attributes


def upgraded_memo(memo: dict[str, Any]) -> dict[str, Any]:
    return memo | {'traffic': vars(memo['traffic'])} if 'traffic' in memo else memo


class OldStates:
    """The clients of such a checkpoint, each in today's format. ``codec`` knows the run's objects."""

    def __init__(self, store: Store, codec: Codec, kind: type) -> None:
        self._store, self._codec, self._kind = store, codec, kind

    def get(self, client_id: int) -> bytes | None:
        if (data := self._store.get(client_id)) is None:
            return None
        client: Any = object.__new__(self._kind)
        with unpickling(f'{self._store.path}: the stored state of client {client_id}'):
            attributes = old_codec(self._codec.knowing({ITSELF: client})).loads(data)
        fields = {now: attributes.pop(before) for before, now in _CLIENT_FIELDS.items() if before in attributes}
        if '_residual' in attributes:
            fields['kept'] = {'residual': attributes.pop('_residual')}
        return dump_client(self._codec, take_record(client, (attributes, fields)))

    def put(self, client_id: int, state: bytes) -> None:
        raise AssertionError('they are only read')

    def upgrade_all(self) -> None:
        """Rewrite each client, to be committed with the run's next checkpoint."""
        for client_id in self._store.client_ids():
            self._store.put(client_id, self.get(client_id) or b'')
        self._store.keep_round()
