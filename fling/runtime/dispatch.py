"""The dispatcher: it holds the choice of engine, cuts clients into chunks, and hands those to the launcher."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import nn

from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient
from fling.component.client.state import state_of
from fling.engine.plan import Demotion, Plan, cut
from fling.engine.process import Runtime, device_of
from fling.launcher import Launcher
from fling.runtime.chunks import Call, Reply, run_chunk
from fling.runtime.clients import Assignment
from fling.runtime.planning import choose_plan, choose_test_plan
from fling.runtime.supervision import demoted, is_audited, localised, shared_state
from fling.utils.devices import SyncQueue
from fling.utils.monitor import Row

Result = TypeVar('Result')
_LIGHT = 0.25  # of a pass's work
_OWN_WEIGHTS_BYTES = 10 << 20  # in one chunk; several chunks are on their way to and from each worker at any time


class EngineLog(Protocol):
    """Where a dispatcher says what really runs."""

    def plan_changed(self, plan: Plan) -> None: ...

    def note(self, text: str) -> None: ...


class Dispatcher:
    """For clients of one class, in built-in and hand-written pipelines alike.

    ``probe`` gives a copy of a typical client, on which engines are tried.
    """

    def __init__(self, launcher: Launcher, probe: Callable[[], BaseClient], log: EngineLog) -> None:
        self.launcher, self._probe, self._log = launcher, probe, log
        client = probe()
        self._args, self._code = client.args, (type(client), client.args, state_of(client).broadcast.spec.model)
        with Runtime(1).applied(client.device):
            self.plan = choose_plan(client, client.args.learn.optimizer.lr)
        self.model_plans: dict[int, Plan] = {}
        """If clients have different models, the plan for each, until the run's plan changes."""
        self.watch_from_now()

    def plan_models(self, probes: Mapping[int, BaseClient]) -> None:
        """Find each model's own plan, on a copy of one of its clients. What must hold for one holds for all."""
        models = nn.ModuleList(state_of(client).broadcast.spec.model for client in probes.values())
        self._code = (*self._code[:2], models)
        for index, client in probes.items() if self.plan.engine != 'plain' else ():
            with Runtime(1).applied(client.device):
                self.model_plans[index] = plan = choose_plan(client, client.args.learn.optimizer.lr)
            if plan.engine == 'plain' or plan.local or self.plan.local:
                self.plan, self.model_plans = self.plan if self.plan.local else plan, {}
                break

    def watch_from_now(self) -> None:
        """If the driver's code changes what clients read after this, workers would not see it, and are not used."""
        self._shared_state = shared_state(*self._code)

    @functools.cached_property
    def test_plan(self) -> Plan:
        client = self._probe()
        with Runtime(1).applied(client.device):
            return choose_test_plan(client, self.plan)

    def change_plan(self, plan: Plan) -> None:
        self._log.plan_changed(plan)
        self.plan, self.model_plans = plan, {}
        vars(self).pop('test_plan', None)

    def with_fallback(self, attempt: Callable[[], Result]) -> Result:
        """Do some work; if the checks demote the run, do it again on a slower engine."""
        if self._args.launcher.name != 'serial' and (plan := localised(self.plan, self._shared_state)) is not self.plan:
            self.change_plan(plan)
        while True:
            try:
                return attempt()
            except Demotion as demotion:
                self.change_plan(demoted(self.plan, demotion, self._args))

    def visit(
        self,
        call: Call,
        sizes: Mapping[int, int],
        assignment_of: Callable[[int], Assignment],
        runtime_for: Callable[[int], Runtime],
        take: Callable[[Reply, float], None],
        save: Callable[[int, bytes], None],
        models: Sequence[tuple[Broadcast, Sequence[int]]] = (),
        own_weights: bool = False,
    ) -> dict[str, list[Row]]:
        """One pass over some clients. It may raise a ``Demotion``, for ``with_fallback``.

        Args:
            call: What they are to do.
            sizes: The number of samples of each client, by its id.
            assignment_of: Gives what is needed to load a client.
            runtime_for: From the number of chunks to the threads and settings that each runs with.
            take: Gets each chunk's reply in a fixed order, and the share of the chunks that is done.
            save: Gets a client's id and new state.
            models: If the clients have different models, the broadcast of each, with its clients.
            own_weights: Whether each assignment carries a model, so that a chunk may hold only few.

        Returns:
            The rows of the call's action and of each split, in the order of ids.
        """
        call.broadcast.spec.check_frozen()
        call, chunks = self._cut(call, sizes, models or [(call.broadcast, list(sizes))])
        if own_weights or call.broadcast.spec.is_large:  # A chunk's sum would be one more copy of a large model.
            most = max(1, _OWN_WEIGHTS_BYTES // max(call.broadcast.weights.nbytes, 1))
            chunks = [part.tolist() for x in chunks for part in np.array_split(x, math.ceil(len(x) / most))]
        queue, runtime = SyncQueue(device_of(self._args)), runtime_for(len(chunks))
        call = replace(call, runtime=runtime, queue=queue)
        rows: dict[str, list[Row]] = {name: [] for name in (call.action, *call.splits) if name}

        def keep(more: Mapping[str, list[Row]], states: Mapping[int, bytes]) -> None:
            for name in more:
                rows[name] += more[name]
            for client_id, stored in states.items():
                save(client_id, stored)

        tasks = ([tuple(assignment_of(i)) for i in chunk] for chunk in chunks)  # plain tuples pickle faster
        done = 0
        for reply in self.map(run_chunk, call, tasks, len(chunks), runtime.threads):
            self.note(reply.notes)
            queue.add(functools.partial(keep, reply.rows, reply.states))
            take(reply, (done := done + 1) / len(chunks))
            del reply  # Its update must be freed before the next chunk trains, so `enumerate` cannot be used.
        queue.clear()
        return {name: sorted(some, key=lambda row: row[0]) for name, some in rows.items()}

    def _cut(
        self, call: Call, sizes: Mapping[int, int], models: Sequence[tuple[Broadcast, Sequence[int]]]
    ) -> tuple[Call, list[list[int]]]:
        """The call with its plans, and the chunks. The model with most work comes first, and a light one is not cut."""
        training = call.action not in (None, 'test')
        usual = self.plan if training else self.test_plan
        loads = [broadcast.spec.cost * sum(map(sizes.__getitem__, ids)) for broadcast, ids in models]
        chunks: list[list[int]] = []
        by_model: dict[Any, dict[str, Any]] = {}
        for load, (broadcast, ids) in sorted(zip(loads, models, strict=True), key=lambda pair: -pair[0]):
            index: Any = broadcast.spec.index
            plan = self.model_plans.get(index, usual) if usual is self.plan else usual
            light = load < _LIGHT * sum(loads) and len(ids) <= plan.width
            parts = [list(range(len(ids)))] if light else cut([sizes[i] for i in ids], plan, training)
            audited = ids[parts[0][0]] if is_audited(broadcast.round) else None
            chunks += [[ids[place] for place in part] for part in parts]
            by_model[index] = {'broadcast': broadcast, 'plan': plan, 'audited': audited}
        if usual.in_order and len(models) > 1:
            chunks = [[client_id] for client_id in sizes]
        return replace(call, by_model=by_model, **by_model[index]), chunks

    def map(
        self, function: Callable[..., Result], common: Any, tasks: Iterable[Any], count: int, threads: int
    ) -> Iterator[Result]:
        """As the launcher's, but in this process if the plan says so."""
        if self.plan.local:
            return (function(self.launcher.objects.codec, common, task) for task in tasks)
        return self.launcher.map(function, common, tasks, count, threads)

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            self._log.note(note)
