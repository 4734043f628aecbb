"""Opening checkpoints of formats 1 and 2, whose pickles name the modules and attributes that fling had then."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fling.component.client.stored import ITSELF, dump_client, take_record, unpickling
from fling.runtime.store import Store
from fling.utils.pickling import Codec
from fling.utils.stored_names import PREFIX, find

_SERVER_OPTIMIZERS = 'ServerAdagrad', 'ServerAdam', 'ServerSGD', 'ServerYogi'
_NAMES = {
    'fling.component.shared.Shared': 'Broadcast',
    'fling.component.exchange.Gathered': 'Gathered',
    'fling.component.exchange.Upload': 'Upload',
    'fling.component.exchange.Rules': 'attributes',
    'fling.utils.monitor.VariableMonitor': 'VariableMonitor',
    'fling.component.faults._flipped': 'flipped labels',
    'fling.component.group.fedamp_group.Centres': 'Centres',
    'fling.component.population._Resting': 'ClientProxy',
    'fling.dataset.batches.Feed': 'Loader',
    'fling.dataset.shard.Shard': 'Shard',
    'fling.engine.frozen.Frozen': 'Teacher',
    'fling.pipeline.buffered.Traffic': 'attributes',
    'fling.utils.pickling._tensor': 'tensor',
    'fling.utils.pickling._view': 'alias',
    'fling.utils.weights.Weights': 'Weights',
    'fling.utils.weights.Weights.clone': 'Weights.clone',
    'fling.utils.weights.Weights.only': 'Weights.only',
    **{f'fling.aggregation.server_optimizers.{name}': name for name in _SERVER_OPTIMIZERS},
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
_UPGRADES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    'Broadcast': ('blueprint', lambda spec: {'spec': spec}),
    'Gathered': ('rules', lambda rules: {'chain': rules}),
    'Loader': ('_next_epoch', lambda epoch: {'next_epoch': epoch}),
    'Upload': ('nbytes', lambda nbytes: {'sizes': {'all': nbytes}}),
    'VariableMonitor': ('_totals', lambda sums: {'states': {}, 'means': {x: [*y, y[1], ''] for x, y in sums.items()}}),
    **{x: ('_state', lambda moments: {'moments': moments}) for x in _SERVER_OPTIMIZERS},
}
"""For a class: an attribute that its instances had, and from its value to the attributes that have replaced it."""


def _upgraded(kind: str, attributes: dict[str, Any]) -> dict[str, Any]:
    name, replace = _UPGRADES[kind]
    return replace(attributes.pop(name)) | attributes if name in attributes else attributes


def name_now(module: str, name: str) -> str | None:
    """The stored name of what such a pickle names by its module, if it has one."""
    if found := _NAMES.get(f'{module}.{name}'):
        return found
    is_algorithm = module.startswith('fling.component.') and module.endswith(('_client', '_group'))
    return name if is_algorithm and name.partition('.')[0].endswith(('Client', 'Group')) else None


def _find_class(module: str, name: str) -> Any:
    now = name_now(module, name)
    if now is None or now == 'attributes':  # of a class that is gone
        return now and SimpleNamespace
    owner, _, method = now.partition('.')
    found = find(PREFIX + owner)

    if now not in _UPGRADES:
        return getattr(found, method) if method else found

    def set_state(instance: Any, attributes: dict[str, Any]) -> None:
        instance.__dict__ = _upgraded(now, attributes)
        if type(instance) is upgrading:
            instance.__class__ = found

    upgrading = type(now, (found,), {'__setstate__': set_state})
    return upgrading


def old_codec(codec: Codec) -> Codec:
    """One that reads those formats."""
    old = codec.knowing({before: codec.known[now] for before, now in _OBJECTS.items()})
    old.find_class = _find_class
    return old


def upgraded_part(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of the ``broadcast``, the ``group`` or the ``server``."""
    if name == 'group':
        attributes['broadcast'] = attributes.pop('shared')
    return _upgraded('Broadcast', attributes) if name == 'broadcast' else attributes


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
