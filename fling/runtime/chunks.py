"""What a worker does with a chunk of clients: load them, have them work, and send back results and their state."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from fling.aggregation.uploads import PartialAggregate, UploadChain
from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient
from fling.component.client.private import Secret
from fling.component.client.state import state_of
from fling.component.client.stored import copy_of
from fling.component.client.uploads import collect, diverged, release_shared
from fling.dataset import subset
from fling.dataset.base import reads_in_blocks
from fling.engine.heap import collecting_rarely
from fling.engine.modules import weights_of
from fling.engine.plan import Plan
from fling.engine.process import Runtime, device_of
from fling.runtime.actions import start_work
from fling.runtime.clients import Assignment, Loaded
from fling.runtime.guard import read_only
from fling.runtime.supervision import has_own_code, supervised
from fling.utils.devices import SyncQueue
from fling.utils.monitor import Row, renamed
from fling.utils.pickling import Codec
from fling.utils.streams import generators_kept, numpy_stream
from fling.utils.weights import first_non_finite

_TEST = re.compile('(?<![a-z])test_')  # but not in `latest_loss`


class Source(Protocol):
    """Where a chunk's clients come from: a ``ClientFactory``, or the caller of a hand-written pipeline."""

    args: Any

    @property
    def kind(self) -> type[BaseClient]: ...

    def datasets(self, codec: Codec, chunk: Sequence[Assignment], train: bool, test: bool) -> list[Any]: ...

    def load(self, codec: Codec, assignment: Assignment, own_code: bool) -> Loaded: ...

    def save(self, codec: Codec, loaded: Loaded) -> bytes | None: ...


@dataclass
class Call:
    """What all chunks of one pass over some clients are asked to do."""

    source: Source
    broadcast: Broadcast
    action: str | None
    """``train``, ``test`` or ``finetune``; ``None`` to do only what ``splits`` says."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    splits: Sequence[str] = ()
    """Where to evaluate afterwards: on ``test`` data, ``val`` data, both, or ``train`` data."""
    chain: UploadChain | None = None
    """What to do with the uploads. Without one, the trained weights stay on the clients."""
    plan: Plan = Plan('plain', '', 1)
    runtime: Runtime = Runtime(1, ())
    queue: SyncQueue | None = None
    """The driver's. A worker has none, and finishes each chunk before it replies."""
    audited: int | None = None
    """The first client of the chunk that is audited, if one is."""
    by_model: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """If clients have different models, the ``broadcast``, ``plan`` and ``audited`` of each. No chunk mixes them."""
    secret: Secret | None = None


@dataclass
class Reply:
    rows: dict[str, list[Row]] = field(default_factory=dict)
    """Under the action's name and under each split's."""
    states: dict[int, bytes] = field(default_factory=dict)
    partial: PartialAggregate | None = None
    notes: Iterable[str] = ()
    """For the log: the fast paths that were not taken."""


def run_chunk(codec: Codec, call: Call, assignments: Sequence[tuple]) -> Reply:
    """In the driver, the reply's rows and states are complete once the call's queue has been cleared."""
    source, device, chunk = call.source, device_of(call.source.args), list(map(Assignment._make, assignments))
    if chunk[0].model is not None:
        call = replace(call, **call.by_model[chunk[0].model])
    codec = codec.knowing({'broadcast': replace(call.broadcast, trained=set())})
    reply = Reply(partial=PartialAggregate(call.chain, chunk[0].model) if call.chain else None)
    queue, own_code, stacked = call.queue or SyncQueue(device), has_own_code(source.kind), call.plan.engine == 'cohort'
    watch = supervised(
        source.kind, source.args, call.broadcast.spec.model, call.plan, chunk[0].client_id == call.audited
    )
    guard = _guard(codec, call, chunk, own_code)
    collector = collecting_rarely() if stacked and not own_code else contextlib.nullcontext()
    with call.runtime.applied(device), watch as watched, guard, collector, generators_kept(spare=True):
        reply.notes, watched.secret = watched.notes, call.secret
        for together in [chunk] if stacked else ([each] for each in chunk):
            _run_together(codec, call, [source.load(codec, each, own_code) for each in together], reply, queue)
        if reply.partial:
            reply.partial.finish()
        if call.queue is None:
            queue.clear()
        call.broadcast.spec.check_frozen()
    return reply


def _run_together(codec: Codec, call: Call, loaded: list[Loaded], reply: Reply, queue: SyncQueue) -> None:
    """Have these clients do what the call says. What has to wait for a GPU reaches the reply through the queue."""

    def report(name: str, rows: list[Row]) -> None:
        reply.rows.setdefault(name, []).extend([(client_id, samples, read()) for client_id, samples, read in rows])

    def save() -> None:
        for each, (_, _, metrics) in zip(loaded, reply.rows['train'][-len(loaded) :], strict=True):
            if reply.partial:
                release_shared(each.client)
                if not reply.partial.tolerates_bad_values:
                    _check_finite(each.client, metrics)
            if (stored := call.source.save(codec, each)) is not None:
                reply.states[each.client.client_id] = stored

    clients = [each.client for each in loaded]
    if call.action:
        readings = start_work(clients, call.action, call.keywords, call.plan)
        rows = [(x.client_id, x.sample_num, read) for x, read in zip(clients, readings, strict=True)]
        queue.add(functools.partial(report, call.action, rows))
    if call.action == 'train':
        # Evaluation gets copies, so that it cannot change what is stored.
        copies = [copy_of(codec, client) for client in clients] if call.splits else []
        if reply.partial:
            collect(clients, reply.partial, call.broadcast.round, queue)
        queue.add(save, len(loaded) * call.broadcast.weights.nbytes)
        clients = copies
    for split in call.splits:
        queue.add(functools.partial(report, split, _evaluate(clients, split, call.plan)))


def _guard(codec: Codec, call: Call, chunk: Sequence[Assignment], own_code: bool) -> Any:
    """Against writes into what all clients share. Without a user's client or dataset there can be none."""
    source = call.source
    if not own_code and all(map(reads_in_blocks, source.datasets(codec, (), False, False))):
        return contextlib.nullcontext()
    datasets = source.datasets(
        codec,
        chunk,
        call.action not in (None, 'test') or 'train' in call.splits,
        call.action == 'test' or bool(call.splits),
    )
    return read_only(source.kind, source.args, [call.broadcast, *(x.broadcast for x in chunk if x.broadcast)], datasets)


def _check_finite(client: BaseClient, metrics: Any) -> None:
    """Uploads are checked as they are collected; this catches what stays on the client."""
    state = state_of(client)
    kept = state.own if state.module is None else weights_of(state.module)
    bad = first_non_finite(kept, state.broadcast.spec.initial) if kept else None
    for name, x in metrics.items() if isinstance(metrics, Mapping) else ():
        if bad is None and name.endswith('loss') and getattr(x, 'defined', True) and not math.isfinite(x):
            bad = name
    if bad is not None:
        raise diverged(state.broadcast.round, client.client_id, bad)


def _evaluate(clients: Sequence[BaseClient], split: str, plan: Plan) -> list[Row]:
    """A split other than ``test`` replaces the clients' test data with its own, so it must come last."""
    if split != 'test':
        for client in clients:
            client.test_dataset = client.val_dataset if split == 'val' else _polled_data(client)
            state_of(client).reset('loaders', 'scratch')
            vars(client)['test_dataloader'] = vars(client).get(f'{split}_dataloader')
            if vars(client)['test_dataloader'] is None:
                del client.test_dataloader
    scored = [client for client in clients if client.test_dataset]
    readings = dict(zip(map(id, scored), start_work(scored, 'test', {}, plan), strict=True))

    def for_split(read: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: renamed(read(), lambda name: _TEST.sub(f'{split}_', name))

    return [(x.client_id, len(x.test_dataset or ()), for_split(readings.get(id(x), dict))) for x in clients]


def _polled_data(client: BaseClient) -> Any:
    """The training data on which a client reports its loss, without random transforms."""
    args, own = client.args, client.train_dataset
    rows: Sequence[int] = range(len(own))
    if args.client.sampler and args.client.sampler.loss == 'batch':
        rng = numpy_stream(args.seed, 'polled', state_of(client).broadcast.round, client.client_id)
        rows = rng.choice(len(own), min(len(own), args.learn.batch_size), replace=False).tolist()
    return subset(own, rows, train=False)
