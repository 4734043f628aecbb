"""Chooses a run's engine, and hands the clients' work to the launcher in chunks."""

import copy
import functools
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from fling.component.broadcast import Broadcast
from fling.component.exchange import Gathered
from fling.component.scoring import overrides
from fling.component.server import BaseServer
from fling.engine.modules import instantiate
from fling.engine.oversight import Demotion, Oversight
from fling.engine.plan import Plan, cut
from fling.engine.process import Runtime, device_of
from fling.engine.readings import Backlog
from fling.launcher import usable_cores
from fling.runtime import scores
from fling.runtime.chunks import Call, Row, run_chunk, score_slice
from fling.runtime.planning import choose_plan, choose_test_plan
from fling.runtime.progress import Progress
from fling.runtime.session import Session
from fling.runtime.supervision import demoted, is_audited, localised, shared_state
from fling.utils.weights import Weights

_SLICES = 16  # at most this many tasks score the global model
_SLICE_BATCHES = 4  # and each has at least this many batches
_MAX_THREADS = 16
_MAX_NOTES = 20

Result = TypeVar('Result')


class Dispatcher(Session):
    """A session that can have its clients train and test, and its server score the global model."""

    def __init__(self, args: Mapping[str, Any], seed: int = 0) -> None:
        super().__init__(args, seed)
        self._disk_announced = self.args.group.privacy is not None  # its moment would tell that somebody took part
        self._exit.callback(self.launcher.world.release)
        self._shared_state = shared_state(self.federation.roster.kind, self.args, self.group.broadcast.spec.model)
        if 'plan' in self.memo:
            self._change_plan(Plan(**self.memo['plan']))
        if 'notes' in self.memo:
            self.folder.amend_record(engine_notes=self.memo['notes'])

    @functools.cached_property
    def progress(self) -> Progress:
        progress = Progress(self.round, self.args.learn.global_eps, self.args.other.quiet)
        self._exit.callback(progress.close)
        return progress

    @functools.cached_property
    def test_plan(self) -> Plan:
        probe = self.federation.clients.copy_of(0)
        with Runtime(1).applied(probe.device):
            return choose_test_plan(probe, self.plan)

    def _choose_engine(self, record: Mapping[str, Any]) -> None:
        """Fix the engine and the threads from the config and the partition alone, or as the run's record has them."""
        args, sizes = self.args, self.federation.roster.train_sets.sizes
        count = self.group.cohort_size()
        some = sorted(range(0, len(sizes), len(sizes) // count), key=lambda client_id: sizes[client_id])[:count]
        probe = self.federation.clients.copy_of(some[count // 2])
        with Runtime(1).applied(probe.device):
            self.plan = choose_plan(probe, args.learn.optimizer.lr)
        same_device = record and record['config']['learn']['device'] == args.learn.device
        if same_device and (record.get('engine'), self.plan.engine) == ('loop', 'cohort'):
            self.plan = Plan('loop', record.get('engine_reason', 'as before'), 1)
        tasks = len(cut([int(sizes[client_id]) for client_id in some], self.plan))
        args.learn.threads = args.learn.threads or min(max(1, usable_cores() // tasks), _MAX_THREADS)
        self.runtime = Runtime(args.learn.threads)

    def visit(
        self,
        client_ids: Sequence[int],
        task_name: str | None = None,
        keywords: Mapping[str, Any] | None = None,
        splits: Sequence[str] = (),
        gathered: Gathered | None = None,
        shared: Broadcast | None = None,
    ) -> dict[str, list[Row]]:
        """Have clients do a task and then evaluate; their uploads go to ``gathered``. Rows come in the order of ids."""
        if not client_ids:
            return {name: [] for name in (task_name, *splits) if name}
        self.federation.clients.put_to_rest()
        before = copy.deepcopy(vars(gathered)) if gathered is not None else {}

        def attempt() -> dict[str, list[Row]]:
            try:
                with self.store.undone_by(Demotion):
                    return self._visit(client_ids, task_name, keywords, splits, gathered, shared)
            except Demotion:
                if gathered is not None:
                    gathered.__dict__ = copy.deepcopy(before)
                raise

        return self._until_sound(attempt)

    def _visit(
        self,
        client_ids: Sequence[int],
        task_name: str | None,
        keywords: Mapping[str, Any] | None,
        splits: Sequence[str],
        gathered: Gathered | None,
        shared: Broadcast | None,
    ) -> dict[str, list[Row]]:
        rows: dict[str, list[Row]] = {name: [] for name in (task_name, *splits) if name}
        sizes = self.federation.roster.train_sets.sizes[list(client_ids)].tolist()
        plan = self.plan if task_name else self.test_plan
        chunks = [[client_ids[position] for position in chunk] for chunk in cut(sizes, plan, bool(task_name))]
        rules, backlog = None if gathered is None else gathered.rules, Backlog(device_of(self.args))
        shared = replace(shared or self.group.broadcast)
        audited = chunks[0][0] if is_audited(self.round) else None
        call = Call(shared, plan, self.runtime, task_name, keywords or {}, splits, rules, backlog, audited)

        def take(more: Mapping[str, list[Row]], states: Mapping[int, bytes]) -> None:
            for name in more:
                rows[name] += more[name]
            for client_id, state in states.items():
                self._announce_disk(len(state))
                self.store.put(client_id, state)

        tasks = ([(client_id, self.store.get(client_id)) for client_id in chunk] for chunk in chunks)
        for done, reply in enumerate(self._map(run_chunk, call, tasks, len(chunks)), 1):
            self._note(reply.notes)
            backlog.add(functools.partial(take, reply.rows, reply.states))
            if gathered is not None and reply.bundle is not None:
                gathered.add(reply.bundle)
            if task_name == 'train':
                self.progress.advance(self.round + done / len(chunks))
        backlog.clear()
        return {name: sorted(some, key=lambda row: row[0]) for name, some in rows.items()}

    def score_global(self, weights: Weights) -> dict[str, float]:
        """The server's metrics for these weights. Unless its class has its own ``test``, the workers share the work."""
        server = self.group.server
        if overrides(server, BaseServer, 'test'):
            with Oversight(plain=self.plan.engine == 'plain').applied():
                return server.test(instantiate(self.group.broadcast.spec.model, weights)) or {}
        return self._until_sound(lambda: self._score_in_slices(weights))

    def _score_in_slices(self, weights: Weights) -> dict[str, float]:
        server = self.group.server
        size, batch = len(server.test_dataset), self.args.learn.test_batch_size
        length = batch * max(_SLICE_BATCHES, math.ceil(size / batch / _SLICES))
        bounds = [(start, min(start + length, size)) for start in range(0, size, length)]
        server._drop_caches()
        stackable = self.group.broadcast.spec.model if self.plan.scores_alone else None
        state = {**vars(server), 'glob_dict': {}, '_stackable': stackable}
        common = type(server), state, weights, self.runtime, self.plan, is_audited(self.round)
        results = list(self._map(score_slice, common, bounds, len(bounds)))
        self._note(note for _, notes in results for note in notes)
        return scores.pooled([(0, stop - start, x) for (start, stop), (x, _) in zip(bounds, results, strict=True)])

    def _map(self, function: Callable[..., Result], common: Any, tasks: Iterable[Any], count: int) -> Iterator[Result]:
        if self.plan.local:
            return (function(self.launcher.world.codec, common, task) for task in tasks)
        return self.launcher.map(function, common, tasks, count, self.runtime.threads)

    def _until_sound(self, attempt: Callable[[], Result]) -> Result:
        """Do some work; if the checks demote the run, do it again on the plain engine."""
        if self.args.launcher.name != 'serial' and (plan := localised(self.plan, self._shared_state)) is not self.plan:
            self._change_plan(plan)
        while True:
            try:
                return attempt()
            except Demotion as demotion:
                self._change_plan(demoted(self.plan, demotion, self.args))

    def _change_plan(self, plan: Plan) -> None:
        """For the rest of the run, also after a resume."""
        self.plan, self.memo['plan'] = plan, asdict(plan)
        vars(self).pop('test_plan', None)
        self.logger.logging(f'Engine from round {self.round} on: {plan.engine} ({plan.reason}).')
        self.folder.amend_record(engine=plan.engine, engine_reason=plan.reason)

    def _note(self, notes: Iterable[str]) -> None:
        for note in notes:
            known = self.memo.get('notes', [])
            if note not in known and len(known) < _MAX_NOTES:
                self.memo['notes'] = [*known, note]
                self.logger.logging(f'{note}.')
                self.folder.amend_record(engine_notes=self.memo['notes'])

    def _announce_disk(self, state_bytes: int) -> None:
        """Once the first client's state is known: what all that will ever be sampled are going to take."""
        if self._disk_announced:
            return
        self._disk_announced = True
        client = self.args.client
        sampled = client.client_num * (1 - (1 - client.sample_rate) ** self.args.learn.global_eps)
        need, free = state_bytes * max(sampled, 1), shutil.disk_usage(self.folder.path).free
        self.logger.logging(
            f'Each client keeps {state_bytes / 1e6:.3g} MB: about {need / 1e6:,.1f} MB on disk in the end, and up to '
            f'twice that before then; {free / 1e6:,.0f} MB are free{"" if 2 * need < free else ", too few"}.'
        )
