"""The dispatcher: it holds the choice of engine, cuts clients into chunks, and hands those to the launcher."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from fling.component.client import BaseClient
from fling.component.client.state import state_of
from fling.engine.deferred import SyncQueue
from fling.engine.plan import Demotion, Plan, cut
from fling.engine.process import Runtime, device_of
from fling.launcher import Launcher
from fling.runtime.clients import Assignment
from fling.runtime.local import Call, Reply, run_chunk
from fling.runtime.planning import choose_plan, choose_test_plan
from fling.runtime.supervision import demoted, is_audited, localised, shared_state
from fling.task.scores import Row

Result = TypeVar('Result')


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
        self.watch_from_now()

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
        self.plan = plan
        vars(self).pop('test_plan', None)

    def until_sound(self, attempt: Callable[[], Result]) -> Result:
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
    ) -> dict[str, list[Row]]:
        """One pass over some clients. It may raise a ``Demotion``, for ``until_sound``.

        Args:
            call: What they are to do.
            sizes: The number of samples of each client, by its id.
            assignment_of: Gives what is needed to load a client.
            runtime_for: From the number of chunks to the threads and settings that each runs with.
            take: Gets each chunk's reply in a fixed order, and the share of the chunks that is done.
            save: Gets a client's id and new state.

        Returns:
            The rows of the call's action and of each split, in the order of ids.
        """
        training, ids = call.action not in (None, 'test'), list(sizes)
        plan = self.plan if training else self.test_plan
        chunks = [[ids[place] for place in chunk] for chunk in cut(list(sizes.values()), plan, training)]
        audited = chunks[0][0] if is_audited(call.broadcast.round) else None
        queue, runtime = SyncQueue(device_of(self._args)), runtime_for(len(chunks))
        call = replace(call, plan=plan, runtime=runtime, queue=queue, audited=audited)
        call.broadcast.spec.check_frozen()
        rows: dict[str, list[Row]] = {name: [] for name in (call.action, *call.splits) if name}

        def keep(more: Mapping[str, list[Row]], states: Mapping[int, bytes]) -> None:
            for name in more:
                rows[name] += more[name]
            for client_id, stored in states.items():
                save(client_id, stored)

        tasks = ([tuple(assignment_of(i)) for i in chunk] for chunk in chunks)  # plain tuples pickle faster
        for done, reply in enumerate(self.map(run_chunk, call, tasks, len(chunks), runtime.threads), 1):
            self.note(reply.notes)
            queue.add(functools.partial(keep, reply.rows, reply.states))
            take(reply, done / len(chunks))
        queue.clear()
        return {name: sorted(some, key=lambda row: row[0]) for name, some in rows.items()}

    def map(
        self, function: Callable[..., Result], common: Any, tasks: Iterable[Any], count: int, threads: int
    ) -> Iterator[Result]:
        """As the launcher's, but in this process if the plan says so."""
        if self.plan.local:
            return (function(self.launcher.world.codec, common, task) for task in tasks)
        return self.launcher.map(function, common, tasks, count, threads)

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            self._log.note(note)
