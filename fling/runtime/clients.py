"""The clients of a built-in pipeline: made when they are needed, stored only if they have something to remember."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient
from fling.component.client.client_template import new_client, synced
from fling.component.client.resident import ResidentState
from fling.component.client.state import ClientState, state_of
from fling.component.client.stored import attributes_of, dump_client, is_inert, keep_client, load_client, unpickling
from fling.component.model_spec import ModelSpec
from fling.dataset import Shard
from fling.utils.pickling import Codec
from fling.utils.registry_utils import CLIENT_REGISTRY


class Assignment(NamedTuple):
    """What is needed to load one client, wherever it is to run."""

    client_id: int
    stored: bytes | None
    """``None`` for a client that is as it was made."""
    message: Mapping[str, Any] | None = None
    """Its own message, in the place of the broadcast's."""
    broadcast: Broadcast | None = None
    """Its own broadcast, in the place of the latest."""
    model: int | None = None
    """Which model it has, if clients have different ones."""


class Loaded(NamedTuple):
    client: BaseClient
    as_made: tuple | None
    """If it was made just now: its attributes and what its shards held, or nothing if no code can change those."""


class ClientFactory:
    """Turns an assignment into a client, and a client into bytes. Workers have one too."""

    def __init__(self, args: Any, train_sets: Any, test_sets: Any, spec: ModelSpec) -> None:
        self.args, self.train_sets, self.test_sets = args, train_sets, test_sets
        self.start = Broadcast.at_start(spec)
        self.kind: type[BaseClient] = CLIENT_REGISTRY.get(args.client.name)

    def datasets(self, codec: Codec, chunk: Sequence[Assignment], train: bool, test: bool) -> list[Any]:
        """The whole datasets, and the shards that the chunk trains and tests on."""
        used = [sets for sets, wanted in ((self.train_sets, train), (self.test_sets, test)) if wanted and sets]
        return [codec.known['train data'], codec.known['test data'], *(x[y.client_id] for x in used for y in chunk)]

    def load(self, codec: Codec, assignment: Assignment, own_code: bool = True) -> Loaded:
        """``codec`` knows the ``broadcast``. Without ``own_code``, nothing can change the client's attributes."""
        client_id, stored, message, broadcast, _ = assignment
        broadcast = broadcast or codec.known.get('broadcast', self.start)
        as_made: tuple | None = None
        if stored is not None:
            with unpickling(f'{self.args.other.logging_path}: the stored state of client {client_id}'):
                state = state_of(client := load_client(codec, self.kind, stored))
            state.broadcast = broadcast
        else:
            datasets = self.train_sets[client_id], None if self.test_sets is None else self.test_sets[client_id]
            if own_code:  # It is made with the initial weights, as if it had been there from the start.
                spec = broadcast.spec
                usual = spec.server is None and spec is codec.known.get('model spec', spec)
                state = ClientState(self.start if usual else Broadcast.at_start(spec))
            else:
                state = ClientState(broadcast, version=broadcast.version)
            client, as_made = new_client(self.kind, self.args, client_id, *datasets, state), ()
            if own_code:
                (state := state_of(client)).join(broadcast)
                state.reset('loaders', 'scratch')
                as_made = (attributes_of(client), _samples(client)) if state.is_blank else None
        if message is not None:
            state.message = message
        return Loaded(client, as_made)

    def save(self, codec: Codec, loaded: Loaded) -> bytes | None:
        """``None`` if making the client afresh would give the same client."""
        state = state_of(loaded.client)
        if state.is_blank and (
            loaded.as_made == () or (loaded.as_made and _is_as_made(loaded.client, *loaded.as_made))
        ):
            return None
        state.reset('trainings')
        state.broadcast = codec.known.get('broadcast', self.start)
        return (keep_client if self._stays_on_gpu(codec) else dump_client)(codec, loaded.client)

    def _stays_on_gpu(self, codec: Codec) -> bool:
        """Only if this process does all the work, on one GPU."""
        launcher, one_gpu = self.args.launcher, codec.device == self.args.learn.device != 'cpu'
        alone = launcher.name == 'serial' or (launcher.name == 'auto' and launcher.num_proc in (None, 1))
        return one_gpu and alone and ResidentState.has_room()


def _samples(client: BaseClient) -> list[tuple]:
    """What the client's shards hold, since a user's code may change them in place."""
    shards = (x for x in vars(client).values() if type(x) is Shard)
    return [(id(x.dataset), x.train, np.asarray(x.indices).tobytes(), len(vars(x))) for x in shards]


def _is_as_made(client: BaseClient, before: dict[str, Any], samples: list[tuple]) -> bool:
    """Any other mutable attribute counts as changed, since it may have been changed in place."""
    now = attributes_of(client)
    same = now.keys() == before.keys() and all(x is before[name] and is_inert(name, x) for name, x in now.items())
    return same and _samples(client) == samples


class States(Protocol):
    def get(self, client_id: int) -> bytes | None: ...

    def put(self, client_id: int, state: bytes) -> None: ...


class ClientStore(Sequence[BaseClient]):
    """``group.clients`` in a built-in pipeline. A client taken from here stays loaded until ``save``."""

    def __init__(self, factory: ClientFactory, states: States, codec: Codec) -> None:
        self.factory, self.states, self.codec = factory, states, codec
        self.message_for: Callable[[int], Mapping[str, Any] | None] = lambda client_id: None
        self.broadcast_for: Callable[[int], Broadcast | None] = lambda client_id: None
        """A client's own broadcast, if clients get different models or weights."""
        self._loaded: dict[int, Loaded] = {}

    def __len__(self) -> int:
        return len(self.factory.train_sets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[client_id] for client_id in range(len(self))[index]]
        client_id = range(len(self))[index]
        own = self.broadcast_for(client_id)
        if client_id not in self._loaded:  # without its own message, for which the group may look at the client
            assignment = Assignment(client_id, self.states.get(client_id), broadcast=own)
            self._loaded[client_id] = self.factory.load(self.codec, assignment)
        elif own is not None:
            state_of(self._loaded[client_id].client).broadcast = own
        synced(client := self._loaded[client_id].client)
        return client

    @property
    def loaded(self) -> list[BaseClient]:
        return [each.client for each in self._loaded.values()]

    def assignment(self, client_id: int) -> Assignment:
        return Assignment(client_id, self.states.get(client_id), self.message_for(client_id))

    def follow(self, broadcast: Broadcast) -> None:
        """Have every client point at this broadcast."""
        self.codec = self.codec.knowing({'broadcast': broadcast})
        for client in self.loaded:
            state_of(client).join(broadcast)

    def forget(self) -> None:
        """Drop the loaded clients without saving them."""
        self._loaded.clear()

    def copy_of(self, client_id: int, trained: bool = False) -> BaseClient:
        """A client to try things on: as it was made, or else as it was last saved."""
        codec = self.codec.knowing({'broadcast': replace(self.codec.known['broadcast'], trained=set())})
        stored = self.states.get(client_id) if trained else None
        assignment = Assignment(client_id, stored, self.message_for(client_id), self.broadcast_for(client_id))
        return self.factory.load(codec, assignment).client

    def save(self) -> None:
        """Store the loaded clients, and unload them."""
        for client_id, loaded in self._loaded.items():
            synced(loaded.client)
            if (stored := self.factory.save(self.codec, loaded)) is not None:
                self.states.put(client_id, stored)
        for client_id, (client, _) in self._loaded.items():
            client.__dict__ = {'_place': (self, client_id)}
            client.__class__ = ClientProxy  # type: ignore[assignment]
        self._loaded.clear()


class ClientProxy:
    """What an unloaded client turns into. If a group has kept it, it stands for the client as it is now."""

    _place: tuple[ClientStore, int]

    def __init__(self, clients: ClientStore, client_id: int) -> None:
        vars(self)['_place'] = clients, client_id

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
        return ClientProxy, self._place
