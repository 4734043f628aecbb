"""Shows the audit what a stack's first and last client do: their first steps, and one with each further batch size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fling.engine.audit import Audit
from fling.engine.cohort.lowrank import LowRank
from fling.engine.cohort.program import Program
from fling.engine.cohort.schedule import Batches, one_client
from fling.engine.trees import Path, leaves_of, replace_leaves
from fling.task.statistics import Statistic

if TYPE_CHECKING:
    from fling.engine.cohort.lockstep import Client


@dataclass
class _Audited:
    """One client's step that is under way."""

    row: int
    place: int
    """Among the clients that take the step."""
    weights: dict[str, Tensor]
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    metrics: dict[str, Statistic] = field(default_factory=dict)


class Auditor:
    def __init__(self, clients: Sequence['Client']) -> None:
        first = None if clients[0].steps else Audit.if_due(clients[0].job)
        self._clients, self._audits = clients, {0: first} if first else {}
        if first and len(clients) > 1:
            self._audits[len(clients) - 1] = Audit(clients[-1].job)
        self._programs: set[Program] = set()

    def start(self, program: Program, rows: slice, batches: Batches, state: Mapping[Path, Any]) -> list[_Audited]:
        audited = []
        for row, audit in self._audits.items():
            if rows.start <= row < rows.stop and (audit.steps < Audit.STEPS or program not in self._programs):
                self._programs.add(program)
                own, data = self._state_of(row, state), one_client(batches, row - rows.start)
                audit.start(own[0], own[1], data['batch'], data['second'], self._clients[row].stream.state.clone())
                audited.append(_Audited(row, row - rows.start, own[0]))
        return audited

    def note(self, audited: list[_Audited], program: Program, values: Mapping[Path, Any]) -> None:
        """Before the optimizer's step. ``values`` are the program's inputs and outputs."""
        for each in audited:
            own = {path: _row(x, each.place) for path, x in values.items() if isinstance(x, Tensor)}
            each.metrics = {
                name: Statistic(kind, (own[a].clone(), own[b].clone())) for name, kind, a, b in program.metrics
            }
            each.gradients = {name: own['gradient', name].clone() for name in program.gradients}
            own |= {('weights', name): x for name, x in each.weights.items()}
            for name, terms in program.terms.items():
                parts = [factor * own[left].T @ own[right] for factor, left, right in terms.products]
                parts += [factor * own[path] for factor, path in terms.others]
                each.gradients[name] = sum(parts, terms.own * each.weights[name])

    def finish(self, audited: list[_Audited], state: Mapping[Path, Any]) -> None:
        for each in audited:
            self._audits[each.row].finish(each.gradients, each.metrics, *self._state_of(each.row, state))

    def _state_of(self, row: int, state: Mapping[Path, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A client's weights and context. Its teachers are those of its job, which no step changes."""
        own = {path: _row(x, row) for path, x in state.items() if path[0] in ('weights', 'context')}
        weights = {name: own['weights', name] for name in self._clients[row].job.weights}
        context = self._clients[row].job.context
        plain = {path: own[path].contiguous() for path in leaves_of(context, ('context',), teachers=False)}
        return weights, replace_leaves(context, ('context',), plain)


def _row(held: Tensor | LowRank, row: int) -> Tensor:
    return held.one(row) if isinstance(held, LowRank) else held[row % len(held)]
