"""The clients of a built-in pipeline: made when they are needed, stored only if they have something to remember."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient, get_client
from fling.component.client.client_template import PLAIN
from fling.component.client.stored import dump_state, revive, unpickling
from fling.component.model_spec import ModelSpec
from fling.dataset import Shard
from fling.utils.pickling import Codec
from fling.utils.registry_utils import CLIENT_REGISTRY

_SAMPLES = 'samples at birth'
_PASSING = frozenset({'_shared', '_version', '_trainings', '_model', _SAMPLES})


@dataclass
class Staggered(Broadcast):
    """A broadcast for clients that each started from an earlier one."""

    starts: dict[int, Broadcast] = field(default_factory=dict)


class Roster:
    """Turns an id and stored bytes into a client, and back. Workers have one too."""

    def __init__(self, args: Any, train_sets: Any, test_sets: Any, spec: ModelSpec) -> None:
        self.args, self.train_sets, self.test_sets = args, train_sets, test_sets
        self.start = Broadcast.at_start(spec)

    @property
    def kind(self) -> type[BaseClient]:
        return CLIENT_REGISTRY.get(self.args.client.name)

    def wake(
        self, codec: Codec, client_id: int, state: bytes | None, untouched: bool = False
    ) -> tuple[BaseClient, dict[str, Any] | None]:
        """The client, and its attributes at birth if it was made just now. ``codec`` knows the ``broadcast``.

        ``untouched`` says that only ``BaseClient``'s own code will have it, which leaves its shards as they are.
        """
        shared = codec.known.get('broadcast', self.start)
        if isinstance(shared, Staggered):
            shared = replace(shared.starts[client_id], round=shared.round, repeat=shared.repeat, trained=set())
        if state is not None:
            with unpickling(f'{self.args.other.logging_path}: the stored state of client {client_id}'):
                client = revive(codec, self.kind, state)
            client._shared = shared
            return client, None
        test_set = None if self.test_sets is None else self.test_sets[client_id]
        # It is born into the initial weights, as if it had been there from the start.
        client = get_client(self.args, client_id, self.train_sets[client_id], test_set, shared=self.start)
        client._join(shared)
        client._drop_caches()
        return client, {**vars(client), _SAMPLES: None if untouched else _samples(client)}

    def rest(self, codec: Codec, client: BaseClient, birth: dict[str, Any] | None) -> bytes | None:
        """The client's state, or ``None`` if making it afresh would give the same client."""
        client._drop_caches()
        vars(client).pop('_trainings', None)
        client._shared = codec.known.get('broadcast', self.start)
        if birth is not None and client._model is None and birth.get('_model') is None and _unchanged(client, birth):
            return None
        return dump_state(codec, client)


def _samples(client: BaseClient) -> list[tuple]:
    """What the client's shards hold, since a user's code may change them in place."""
    shards = (x for x in vars(client).values() if type(x) is Shard)
    return [(id(x.dataset), x.train, np.asarray(x.indices).tobytes(), len(vars(x))) for x in shards]


def _unchanged(client: BaseClient, birth: dict[str, Any]) -> bool:
    """Any other mutable attribute counts as changed, since it may have been changed in place."""
    state = vars(client)
    same_samples = birth[_SAMPLES] is None or _samples(client) == birth[_SAMPLES]
    return same_samples and all(
        name in state
        and name in birth
        and state[name] is birth[name]
        and (isinstance(state[name], PLAIN) or name == 'args' or type(state[name]) is Shard)
        for name in (state.keys() | birth.keys()) - _PASSING
    )


class States(Protocol):
    def get(self, client_id: int) -> bytes | None: ...

    def put(self, client_id: int, state: bytes) -> None: ...


class Population(Sequence[BaseClient]):
    """``group.clients`` in a built-in pipeline. A client taken from here stays awake until the round ends."""

    def __init__(self, roster: Roster, states: States, codec: Codec) -> None:
        self.roster, self.states, self.codec = roster, states, codec
        self._awake: dict[int, tuple[BaseClient, dict[str, Any] | None]] = {}

    def __len__(self) -> int:
        return len(self.roster.train_sets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[client_id] for client_id in range(len(self))[index]]
        client_id = range(len(self))[index]
        if client_id not in self._awake:
            self._awake[client_id] = self.roster.wake(self.codec, client_id, self.states.get(client_id))
        client = self._awake[client_id][0]
        client._catch_up()
        return client

    @property
    def awake(self) -> list[BaseClient]:
        return [client for client, _ in self._awake.values()]

    def lend(self, shared: Broadcast) -> None:
        """Have every client borrow from ``shared``."""
        self.codec = self.codec.knowing({'broadcast': shared})
        for client in self.awake:
            client._join(shared)

    def forget(self) -> None:
        """Drop the clients that are awake, without storing them."""
        self._awake.clear()

    def copy_of(self, client_id: int) -> BaseClient:
        """A client as it was before it had trained, to try things on."""
        scratch = replace(self.codec.known['broadcast'], trained=set())
        return self.roster.wake(self.codec.knowing({'broadcast': scratch}), client_id, None)[0]

    def put_to_rest(self) -> None:
        for client_id, (client, birth) in self._awake.items():
            client._catch_up()
            state = self.roster.rest(self.codec, client, birth)
            if state is not None:
                self.states.put(client_id, state)
        for client_id, (client, _) in self._awake.items():
            client.__dict__ = {'_place': (self, client_id)}
            client.__class__ = _Resting  # type: ignore[assignment]
        self._awake.clear()


class _Resting:
    """What a client that is put to rest turns into. If a group has kept it, it stands for the client as it is now."""

    _place: tuple[Population, int]

    def __init__(self, population: Population, client_id: int) -> None:
        vars(self)['_place'] = population, client_id

    def _client(self) -> BaseClient:
        return self._place[0][self._place[1]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._client(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._client(), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> BaseClient:
        return copy.deepcopy(self._client(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resting, self._place
