"""The launcher of hand-written pipelines, which works on client objects that the caller holds."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fling.component.client import BaseClient
from fling.component.client.state import state_of
from fling.component.client.stored import (
    datasets_of,
    detached_copy,
    dump_client,
    known_parts,
    load_client,
    root_dataset,
)
from fling.dataset import Shard
from fling.engine.plan import Plan
from fling.engine.process import Runtime, devices_of
from fling.launcher import open_launcher, usable_cores
from fling.runtime.actions import ACTIONS
from fling.runtime.chunks import Call
from fling.runtime.clients import Assignment, Loaded
from fling.runtime.dispatch import Dispatcher
from fling.utils.console import notice
from fling.utils.errors import ConfigError, suggest
from fling.utils.pickling import Codec


@dataclass
class _Held:
    """The source of clients that travel whole."""

    kind: type[BaseClient]
    args: Any
    roots: list[Any]
    shards: dict[int, list[Any]]

    def datasets(self, codec: Codec, chunk: Sequence[Assignment], train: bool, test: bool) -> list[Any]:
        return self.roots + [shard for each in chunk for shard in self.shards[each.client_id]]

    def load(self, codec: Codec, assignment: Assignment, own_code: bool) -> Loaded:
        assert assignment.stored is not None
        return Loaded(load_client(codec, self.kind, assignment.stored), None)

    def save(self, codec: Codec, loaded: Loaded) -> bytes:
        return dump_client(codec, loaded.client)


class _Notices:
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._said = quiet, set[str]()

    def plan_changed(self, plan: Plan) -> None:
        self.note(f'Engine: {plan.engine} ({plan.reason})')

    def note(self, text: str) -> None:
        if text not in self._said and not self._quiet:
            notice(f'{text}.')
        self._said.add(text)


class ClientLauncher:
    """Runs clients where the config's ``launcher`` says. Its workers end when it is no longer referenced."""

    def __init__(self, args: Any) -> None:
        self._launcher, self._log = open_launcher(args.launcher, devices_of(args)), _Notices(args.other.quiet)
        self._cores = usable_cores()
        self._configs: dict[int, str] = {}
        self._dispatchers: dict[type, Dispatcher] = {}
        self._typical: dict[type, BaseClient] = {}

    def launch(self, clients: Iterable[BaseClient], task_name: str, **keywords: Any) -> list[Any]:
        """Call a method of each client. It works on a copy, whose attributes replace the client's after training.

        Args:
            clients: The clients.
            task_name: ``train``, ``test`` or ``finetune``.
            **keywords: That method's arguments, such as ``lr``.

        Returns:
            Each client's result, in their order.

        Example:
            ``launcher.launch(clients=group.clients[:5], task_name='train', lr=0.05)``
        """
        if task_name not in ACTIONS:
            raise ConfigError(f'task_name: unknown task {task_name!r}; {suggest(task_name, ACTIONS)}')
        clients = list(clients)
        self._introduce(clients)
        # One pass for each class, config and broadcast. A client whose id is taken goes into a further one.
        passes: dict[tuple, list[dict[int, int]]] = {}
        for place, client in sorted(enumerate(clients), key=lambda pair: pair[1].client_id):
            alike = passes.setdefault((type(client), id(client.args), id(state_of(client).broadcast)), [{}])
            alike += [{}] * (client.client_id in alike[-1])
            alike[-1][client.client_id] = place
        results: dict[int, Any] = {}
        for places in (places for alike in passes.values() for places in alike):
            rows = self._visit({client_id: clients[x] for client_id, x in places.items()}, task_name, keywords)
            results |= {places[client_id]: result for client_id, _, result in rows}
        return [results[place] for place in range(len(clients))]

    def _visit(self, clients: dict[int, BaseClient], action: str, keywords: dict[str, Any]) -> list[Any]:
        """No client is changed until all chunks have passed their checks."""
        typical = sorted(clients.values(), key=lambda client: client.sample_num)[len(clients) // 2]
        kind, args, broadcast = type(typical), typical.args, state_of(typical).broadcast
        self._typical[kind] = typical
        if kind not in self._dispatchers:
            probe = functools.partial(_copy_of_typical, self._typical, kind)
            self._dispatchers[kind] = Dispatcher(self._launcher, probe, self._log)
            self._log.plan_changed(self._dispatchers[kind].plan)
        dispatcher, codec = self._dispatchers[kind], self._launcher.objects.codec.knowing({'broadcast': broadcast})
        roots = {id(root): root for client in clients.values() for root in datasets_of(client)}
        source = _Held(kind, args, list(roots.values()), {i: _shards(x, action) for i, x in clients.items()})
        states: dict[int, bytes] = {}
        rows = dispatcher.with_fallback(
            lambda: dispatcher.visit(
                Call(source, replace(broadcast, trained=set()), action, keywords),
                sizes={client_id: client.sample_num for client_id, client in clients.items()},
                assignment_of=lambda client_id: Assignment(client_id, dump_client(codec, clients[client_id])),
                runtime_for=lambda chunks: Runtime(args.learn.threads or max(1, self._cores // chunks)),
                take=lambda reply, done: None,
                save=states.__setitem__,
            )
        )
        while states:
            client_id, stored = states.popitem()
            load_client(codec, kind, stored, into=clients[client_id])
            broadcast.trained.add(client_id)
        return rows[action]

    def _introduce(self, clients: Sequence[BaseClient]) -> None:
        """Give the workers what the clients refer to. A config that the pipeline has changed goes to them again."""
        objects = self._launcher.objects
        parts = [x for spec in {state_of(x).broadcast.spec for x in clients} for x in known_parts(spec).values()]
        parts += [part for client in clients for part in (type(client), *datasets_of(client))]
        new = {name: part for part in parts if (name := f'object {id(part)}') not in objects.codec.known}
        for key, args in {id(client.args): client.args for client in clients}.items():
            if self._configs.get(key) != repr(args):
                self._configs[key], new[f'object {key}'] = repr(args), args
        if new:
            objects.put(new)


def _copy_of_typical(typical: dict[type, BaseClient], kind: type) -> BaseClient:
    return detached_copy(typical[kind])


def _shards(client: BaseClient, action: str) -> list[Any]:
    shard = client.test_dataset if action == 'test' else client.train_dataset
    return [shard] * (type(shard) is Shard and shard.dataset is root_dataset(shard))


def get_launcher(args: Any) -> ClientLauncher:
    """The launcher for a round loop of your own. ``args`` is what ``compile_config`` returned."""
    return ClientLauncher(args)
