"""The tasks of the built-in round loop. A chunk carries ids and stored states; results are metrics and one bundle."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient
from fling.component.client.stored import copy_of
from fling.component.exchange import Bundle, Folder, Rules, diverged, first_non_finite
from fling.dataset import subset
from fling.dataset.base import reads_in_blocks
from fling.engine.modules import weights_of
from fling.engine.plan import Plan
from fling.engine.process import Runtime, device_of
from fling.engine.readings import Backlog
from fling.runtime.guard import read_only
from fling.runtime.local import start_task
from fling.runtime.population import Roster
from fling.runtime.supervision import has_own_code, supervised
from fling.utils.pickling import Codec
from fling.utils.streams import generators_kept
from fling.utils.weights import Weights

Chunk = list[tuple[int, bytes | None]]
Row = tuple[int, int, Any]
"""A client's id, the number of its samples behind the result, and the result."""
_TEST = re.compile('(?<![a-z])test_')  # but not in `latest_loss`


@dataclass
class Call:
    """What all chunks of one pass over some clients are asked to do."""

    shared: Broadcast
    plan: Plan
    runtime: Runtime
    task_name: str | None
    """``train`` or ``finetune``; ``None`` to only evaluate."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    splits: Sequence[str] = ()
    """Where to evaluate afterwards: on ``test`` data, ``val`` data, or both."""
    rules: Rules | None = None
    """How to fold the uploads. Without rules the trained weights stay on the clients."""
    backlog: Backlog | None = None
    """The driver's. A worker has none, and finishes each chunk before it replies."""
    audited: int | None = None
    """The first client of the chunk that is audited, if one is."""


@dataclass
class Reply:
    rows: dict[str, list[Row]] = field(default_factory=dict)
    """Under the task's name and under each split's."""
    states: dict[int, bytes] = field(default_factory=dict)
    bundle: Bundle | None = None
    notes: Iterable[str] = ()
    """For the log: the fast paths that were not taken."""


def run_chunk(codec: Codec, call: Call, chunk: Chunk) -> Reply:
    """In the driver, the reply's rows and states are complete once the call's backlog has been cleared."""
    roster: Roster = codec.known['roster']
    codec, device = codec.knowing({'broadcast': replace(call.shared, trained=set())}), device_of(roster.args)
    reply, backlog = Reply(), call.backlog or Backlog(device)
    folder = Folder(call.rules, call.shared.round, backlog) if call.rules else None
    used = [roster.train_sets if call.task_name else None, roster.test_sets if call.splits else None]
    shards = (sets[client_id] for sets in used if sets is not None for client_id, _ in chunk)
    datasets = itertools.chain([codec.known['train data'], codec.known['test data']], shards)

    def report(name: str, rows: list[Row]) -> None:
        reply.rows.setdefault(name, []).extend((client_id, samples, read()) for client_id, samples, read in rows)

    def store(awake: list[tuple[BaseClient, Any]], readings: list[Callable[[], Any]]) -> None:
        for (client, birth), read in zip(awake, readings, strict=True):
            if folder:
                client._return_weights()
            if folder and not folder.tolerant:
                _check_finite(client, read())
            if (state := roster.rest(codec, client, birth)) is not None:
                reply.states[client.client_id] = state

    untouched = not has_own_code(roster.kind)
    idle = untouched and reads_in_blocks(codec.known['train data']) and reads_in_blocks(codec.known['test data'])
    guard = contextlib.nullcontext() if idle else read_only(roster.kind, roster.args, call.shared, datasets)
    watch = supervised(roster.kind, roster.args, call.shared.spec.model, call.plan, chunk[0][0] == call.audited)
    with call.runtime.applied(device), watch as oversight, guard, generators_kept(spare=True):
        reply.notes = oversight.notes
        for entries in _batches(chunk, call.plan):
            awake = [roster.wake(codec, client_id, state, untouched) for client_id, state in entries]
            clients = [client for client, _ in awake]
            if call.task_name:
                readings = start_task(clients, call.task_name, call.keywords, call.plan)
                rows = [(x.client_id, x.sample_num, read) for x, read in zip(clients, readings, strict=True)]
                backlog.add(functools.partial(report, call.task_name, rows))
            if call.task_name == 'train':
                # Evaluation gets copies, so that it cannot change what is stored.
                copies = [copy_of(codec, client) for client in clients] if call.splits else []
                if folder:
                    folder.add(clients)
                backlog.add(functools.partial(store, awake, readings), len(awake) * call.shared.weights.nbytes)
                clients = copies
            for split in call.splits:
                backlog.add(functools.partial(report, split, _evaluate(clients, split, call.plan)))
        reply.bundle = folder.finish() if folder else None
        if call.backlog is None:
            backlog.clear()
    return reply


def _batches(chunk: Chunk, plan: Plan) -> Iterator[Chunk]:
    """The clients that are in memory at once."""
    return iter([chunk]) if plan.engine == 'cohort' else ([entry] for entry in chunk)


def _check_finite(client: BaseClient, metrics: Any) -> None:
    """Uploads are checked as they are folded; this catches what stays on the client."""
    kept = client._own if client._model is None else weights_of(client._model)
    bad = first_non_finite(kept, client._shared.spec.initial) if kept else None
    if bad is None and isinstance(metrics, Mapping):
        bad = next((name for name, x in metrics.items() if name.endswith('loss') and not math.isfinite(x)), None)
    if bad is not None:
        raise diverged(client._shared.round, client.client_id, bad)


def _evaluate(clients: Sequence[BaseClient], split: str, plan: Plan) -> list[Row]:
    """Validation is a test with the validation data in the test data's place, so it must be the last split."""
    if split == 'val':
        for client in clients:
            client.test_dataset = client.val_dataset
            client._drop_caches()
            vars(client)['test_dataloader'] = vars(client).get('val_dataloader')
            if vars(client)['test_dataloader'] is None:
                del client.test_dataloader
    scored = [client for client in clients if client.test_dataset]
    readings = dict(zip(map(id, scored), start_task(scored, 'test', {}, plan), strict=True))

    def renamed(read: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: {_TEST.sub(f'{split}_', name): value for name, value in (read() or {}).items()}

    return [(x.client_id, len(x.test_dataset or ()), renamed(readings.get(id(x), dict))) for x in clients]


def score_slice(
    codec: Codec, common: tuple[Any, dict, Weights, Runtime, Plan, bool], bounds: tuple[int, int]
) -> tuple[dict[str, float], Iterable[str]]:
    """The global model's metrics on a part of the common test set, and notes for the log."""
    kind, state, weights, runtime, plan, audit = common
    server, model = kind.__new__(kind), codec.known['architecture']
    server.__dict__ = dict(state)
    watch = supervised(codec.known['roster'].kind, server.args, model, plan, audit and not bounds[0])
    with runtime.applied(device_of(server.args)), watch as oversight:
        return server.test_weights(model, weights, subset(server.test_dataset, range(*bounds))), oversight.notes
