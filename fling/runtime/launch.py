"""The launcher of hand-written pipelines: tasks on client objects that the caller holds."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient
from fling.component.client.stored import apart, datasets_of, dump_state, known_parts, restore, revive, root_dataset
from fling.dataset import Shard
from fling.engine.oversight import Demotion
from fling.engine.plan import Plan, cut
from fling.engine.process import Runtime, device_of, devices_of
from fling.engine.python.shared import SharedState
from fling.launcher import open_launcher, usable_cores
from fling.runtime.guard import read_only
from fling.runtime.local import check_task, run_task
from fling.runtime.planning import choose_plan, choose_test_plan
from fling.runtime.supervision import demoted, is_audited, localised, shared_state, supervised
from fling.utils.console import notice
from fling.utils.pickling import Codec
from fling.utils.streams import generators_kept


@dataclass
class _Call:
    task_name: str
    keywords: Mapping[str, Any]
    plan: Plan
    runtime: Runtime
    broadcasts: dict[str, Broadcast]
    audited: int | None
    """The first client of the chunk that is audited, if one is."""


def _run_chunk(
    codec: Codec, call: _Call, chunk: list[tuple[type[BaseClient], bytes, list[Any]]]
) -> tuple[list[tuple[Any, bytes | None]], Iterable[str]]:
    """Each client comes as its class, its state and its datasets. Returns each one's result and state, and notes."""
    codec = codec.knowing(call.broadcasts)
    replies: list[tuple[Any, bytes | None]] = []
    waiting = (revive(codec, kind, state) for kind, state, _ in chunk)
    datasets = [dataset for _, _, some in chunk for dataset in some]
    first = next(waiting)
    everyone = itertools.chain([first], waiting)
    guard = read_only(type(first), first.args, first._shared, datasets)
    model, audit = first._shared.spec.model, first.client_id == call.audited
    watch = supervised(type(first), first.args, model, call.plan, audit)
    with call.runtime.applied(device_of(first.args)), watch as oversight, guard, generators_kept(spare=True):
        for clients in [list(everyone)] if call.plan.engine == 'cohort' else ([client] for client in everyone):
            results = run_task(clients, call.task_name, call.keywords, call.plan)
            states = [dump_state(codec, client) if call.task_name == 'train' else None for client in clients]
            replies += zip(results, states, strict=True)
    return replies, oversight.notes


def _data_in_use(client: BaseClient, task_name: str) -> list[Any]:
    shard = client.test_dataset if task_name == 'test' else client.train_dataset
    return datasets_of(client) + [shard] * (type(shard) is Shard and shard.dataset is root_dataset(shard))


class ClientLauncher:
    """Runs clients' tasks where the config's ``launcher`` says. Its workers end when it is no longer referenced."""

    def __init__(self, args: Any) -> None:
        self._launcher = open_launcher(args.launcher, devices_of(args))
        self._cores = usable_cores()
        self._stamps: dict[int, str] = {}
        self._plans: dict[tuple[type, bool], Plan] = {}
        self._shared_states: dict[type, SharedState] = {}
        self._said: set[str] = set()

    def launch(self, clients: Iterable[BaseClient], task_name: str, **keywords: Any) -> list[Any]:
        """Call ``train``, ``test`` or ``finetune`` of each client with ``keywords``; the results keep their order.

        Tasks work on copies. After training, each client's ``__dict__`` is replaced by its copy's; after the other two
        tasks the copies are dropped.
        """
        check_task(task_name)
        clients = list(clients)
        if not clients:
            return []
        self._introduce(clients)
        typical = sorted(clients, key=lambda client: (client.sample_num, client.client_id))[len(clients) // 2]
        while True:
            plan = self._plan(typical, task_name == 'test')
            try:
                return self._launch(clients, task_name, keywords, plan)
            except Demotion as demotion:
                self._plans.pop((type(typical), True), None)
                self._plans[type(typical), False] = demoted(plan, demotion, typical.args)

    def _launch(self, clients: list[BaseClient], task_name: str, keywords: Mapping[str, Any], plan: Plan) -> list[Any]:
        """No client is changed until all chunks have passed their checks."""
        broadcasts = {f'broadcast {id(client._shared)}': client._shared for client in clients}
        world, args = self._launcher.world.codec, clients[0].args
        codec = world.knowing(broadcasts)
        order = sorted(range(len(clients)), key=lambda position: clients[position].client_id)
        sizes = [clients[position].sample_num for position in order]
        chunks = [[order[i] for i in chunk] for chunk in cut(sizes, plan, task_name != 'test')]
        threads = args.learn.threads or max(1, self._cores // len(chunks))
        copies = {name: replace(shared, trained=set()) for name, shared in broadcasts.items()}
        first = clients[chunks[0][0]]
        audited = first.client_id if is_audited(first._shared.round) else None
        call = _Call(task_name, keywords, plan, Runtime(threads), copies, audited)
        members = ([clients[i] for i in chunk] for chunk in chunks)
        tasks = ([(type(x), dump_state(codec, x), _data_in_use(x, task_name)) for x in some] for some in members)
        if plan.local:
            done = [_run_chunk(world, call, task) for task in tasks]
        else:
            done = list(self._launcher.map(_run_chunk, call, tasks, len(chunks), threads))
        results: list[Any] = [None] * len(clients)
        for chunk in reversed(chunks):
            replies, notes = done.pop()
            self._say(args, notes)
            for position, (results[position], state) in zip(chunk, replies, strict=True):
                if state is not None:
                    client = clients[position]
                    restore(codec, client, state)
                    client._shared.trained.add(client.client_id)
        return results

    def _introduce(self, clients: Sequence[BaseClient]) -> None:
        """Put what the clients refer to into the world. A config that the pipeline has changed goes in again."""
        world = self._launcher.world
        specs = {client._shared.spec for client in clients}
        parts = [part for spec in specs for part in known_parts(spec).values()]
        for client in clients:
            parts += [type(client), *datasets_of(client)]
        new = {f'object {id(part)}': part for part in parts if part is not None and not world.codec.knows(part)}
        for key, args in {id(client.args): client.args for client in clients}.items():
            if self._stamps.get(key) != repr(args):
                self._stamps[key], new[f'object {key}'] = repr(args), args
        if new:
            world.put(new)

    def _plan(self, typical: BaseClient, testing: bool) -> Plan:
        kind, args = type(typical), typical.args
        if (kind, False) not in self._plans:
            self._plans[kind, False] = choose_plan(apart(typical), args.learn.optimizer.lr)
            self._shared_states[kind] = shared_state(kind, args, typical._shared.spec.model)
        if args.launcher.name != 'serial':
            self._plans[kind, False] = localised(self._plans[kind, False], self._shared_states[kind])
        training = self._plans[kind, False]
        self._say(args, [f'Engine: {training.engine} ({training.reason})'])
        if testing and (kind, True) not in self._plans:
            self._plans[kind, True] = choose_test_plan(apart(typical), training)
        return replace(self._plans[kind, testing], local=training.local)

    def _say(self, args: Any, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._said and not args.other.quiet:
                notice(f'{note}.')
            self._said.add(note)


def get_launcher(args: Any) -> ClientLauncher:
    return ClientLauncher(args)
