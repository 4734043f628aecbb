"""Audits a stack's first and last client: their first steps, and one step with each further batch size."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fling.engine.audit import Audit
from fling.engine.cohort.linear import LowRank
from fling.engine.cohort.program import ClientRng, Program
from fling.engine.cohort.schedule import Batches, one_client
from fling.engine.job import Job
from fling.engine.step import Gradients
from fling.engine.trees import Path, leaves_of, replace_leaves
from fling.task.statistics import Statistic


class StackAudit:
    """``jobs`` and ``rngs`` are those of the stack's clients."""

    def __init__(self, jobs: Sequence[Job], rngs: Sequence[ClientRng]) -> None:
        self._jobs, self._rngs, self._audits = jobs, rngs, {row: Audit(jobs[row]) for row in (0, len(jobs) - 1)}
        self._programs: set[Program] = set()

    def start(self, program: Program, rows: slice, batches: Batches, state: Mapping[Path, Any]) -> None:
        """Before a step of the clients in ``rows``."""
        self._first, self._weights = rows.start, {}
        for row, audit in self._audits.items():
            if rows.start <= row < rows.stop and (audit.steps < Audit.STEPS or program not in self._programs):
                self._programs.add(program)
                (weights, context), data = self._state_of(row, state), one_client(batches, row - rows.start)
                audit.start(weights, context, data['batch'], data['second'], self._rngs[row].state.clone())
                self._weights[row] = weights

    def note(self, program: Program, values: Mapping[Path, Any]) -> None:
        """Before the optimizer's step. ``values`` are the program's inputs and outputs."""
        self._results = {}
        for row, weights in self._weights.items():
            own = {path: _row(x, row - self._first) for path, x in values.items() if isinstance(x, Tensor)}
            metrics = {name: Statistic(kind, (own[a].clone(), own[b].clone())) for name, kind, a, b in program.metrics}
            gradients: Gradients = {name: own['gradient', name].clone() for name in program.gradients}
            own |= {('weights', name): x for name, x in weights.items()}
            for name, terms in program.terms.items():
                parts = [factor * own[left].T @ own[right] for factor, left, right in terms.products]
                parts += [factor * own[path] for factor, path in terms.others]
                gradients[name] = sum(parts, terms.own * weights[name])
            self._results[row] = gradients, metrics

    def finish(self, state: Mapping[Path, Any]) -> None:
        for row, results in self._results.items():
            self._audits[row].finish(*results, *self._state_of(row, state))

    def _state_of(self, row: int, state: Mapping[Path, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A client's weights and context. Its teachers are those of its job, which no step changes."""
        own = {path: _row(x, row) for path, x in state.items() if path[0] in ('weights', 'context')}
        job = self._jobs[row]
        plain = {path: own[path].contiguous() for path in leaves_of(job.context, ('context',), teachers=False)}
        return {name: own['weights', name] for name in job.weights}, replace_leaves(job.context, ('context',), plain)


def _row(held: Tensor | LowRank, row: int) -> Tensor:
    return held.one(row) if isinstance(held, LowRank) else held[row % len(held)]
