"""The tasks of the built-in round loop. A chunk carries ids and stored states; results are metrics and one bundle."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fling.component.client import BaseClient
from fling.component.exchange import Bundle, Folder, Rules, diverged, first_non_finite
from fling.component.guard import read_only
from fling.component.population import Roster
from fling.component.shared import Shared
from fling.component.state import copy_of
from fling.component.tasks import run_task
from fling.dataset import subset
from fling.engine.modules import weights_of
from fling.engine.plan import Plan
from fling.engine.process import Runtime, device_of
from fling.utils.pickling import Codec
from fling.utils.weights import Weights

Chunk = list[tuple[int, bytes | None]]
Row = tuple[int, int, Any]
"""A client's id, the number of its samples behind the result, and the result."""
_TEST = re.compile('(?<![a-z])test_')  # but not in `latest_loss`


@dataclass
class Call:
    """What all chunks of one pass over some clients are asked to do."""

    shared: Shared
    plan: Plan
    runtime: Runtime
    task_name: str | None
    """``train`` or ``finetune``; ``None`` to only evaluate."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    splits: Sequence[str] = ()
    """Where to evaluate afterwards: on ``test`` data, ``val`` data, or both."""
    rules: Rules | None = None
    """How to fold the uploads. Without rules the trained weights stay on the clients."""


@dataclass
class Reply:
    rows: dict[str, list[Row]] = field(default_factory=dict)
    """Under the task's name and under each split's."""
    states: dict[int, bytes] = field(default_factory=dict)
    bundle: Bundle | None = None


def run_chunk(codec: Codec, call: Call, chunk: Chunk) -> Reply:
    roster: Roster = codec.known['roster']
    codec = codec.knowing({'broadcast': replace(call.shared, trained=set())})
    reply = Reply()
    folder = Folder(call.rules, call.shared.round) if call.rules else None
    datasets = codec.known['train data'], codec.known['test data']
    with call.runtime.applied(device_of(roster.args)), read_only(roster.kind, roster.args, call.shared, datasets):
        for entries in _batches(chunk, call.plan):
            awake = [roster.wake(codec, client_id, state) for client_id, state in entries]
            clients = [client for client, _ in awake]
            if call.task_name:
                results = run_task(clients, call.task_name, call.keywords, call.plan)
                rows = [(x.client_id, x.sample_num, result) for x, result in zip(clients, results, strict=True)]
                reply.rows.setdefault(call.task_name, []).extend(rows)
            if call.task_name == 'train':
                # Evaluation gets copies, so that it cannot change what is stored.
                copies = [copy_of(codec, client) for client in clients] if call.splits else []
                if folder:
                    folder.add(clients)
                for (client, birth), result in zip(awake, results, strict=True):
                    if folder:
                        client._return_weights()
                        _check_finite(client, result, folder.tolerant)
                    state = roster.rest(codec, client, birth)
                    if state is not None:
                        reply.states[client.client_id] = state
                clients = copies
            for split in call.splits:
                reply.rows.setdefault(split, []).extend(_evaluate(clients, split, call.plan))
        reply.bundle = folder.finish() if folder else None
    return reply


def _batches(chunk: Chunk, plan: Plan) -> Iterator[Chunk]:
    """The clients that are in memory at once."""
    return iter([chunk]) if plan.engine == 'cohort' else ([entry] for entry in chunk)


def _check_finite(client: BaseClient, metrics: Any, tolerant: bool) -> None:
    """Uploads are checked as they are folded; this catches what stays on the client."""
    if tolerant:
        return
    kept = client._own if client._model is None else weights_of(client._model)
    bad = first_non_finite(kept) if kept else None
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
    results = dict(zip(map(id, scored), run_task(scored, 'test', {}, plan), strict=True))
    return [
        (
            client.client_id,
            len(client.test_dataset or ()),
            {_TEST.sub(f'{split}_', name): value for name, value in (results.get(id(client)) or {}).items()},
        )
        for client in clients
    ]


def score_slice(codec: Codec, common: tuple[Any, dict, Weights, Runtime], bounds: tuple[int, int]) -> dict[str, float]:
    """The global model's metrics on a part of the common test set."""
    kind, state, weights, runtime = common
    server = kind.__new__(kind)
    server.__dict__ = dict(state)
    with runtime.applied(device_of(server.args)):
        return server.test_weights(codec.known['architecture'], weights, subset(server.test_dataset, range(*bounds)))
