"""The order in which a federated program runs, worked out before there is data.

Calls of federated functions are unfolded into tasks. These run in stages: what the server can do, then one pass over
the clients, which feeds every aggregation whose inputs are ready.

A run keeps its values in one list. Until then a value is a *tree*: tuples and closures, with places in that list as
leaves.
"""

import collections
import dataclasses
from typing import Any

from fling.core import interpreter
from fling.core.folds import FOLDS, Fold
from fling.core.lanes import LARGE_BYTES, Closure, leaves_of, map_leaves
from fling.core.program import Function, Node
from fling.core.types import CLIENTS, SequenceType

MAX_OPEN_SEQUENCES = 64
"""Clients in a block when they read sequences, each of which may hold a file or a DataLoader's workers open."""
_FREE = ('federated_broadcast', 'federated_value', 'federated_zip')
_SELECTS = ('federated_select', 'federated_secure_select')


def read(tree: Any, values: list[Any]) -> Any:
    """A tree's value, from the list of values."""
    return map_leaves(values.__getitem__, tree)


@dataclasses.dataclass(eq=False)
class Task:
    """``kept`` says that a value at the clients outlives its block, because a later pass or the caller needs it."""

    node: Node
    inputs: tuple[Any, ...]
    place: int
    streamed: bool
    stage: int
    on_clients: bool
    needed: bool = False
    kept: bool = False

    @property
    def fold(self) -> type[Fold] | None:
        return FOLDS.get(self.node.op)


class Pass:
    """Tasks that see the clients block by block."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self.folds = [task for task in tasks if task.fold]
        self.kept = [task for task in tasks if task.on_clients and task.kept]
        own = {task.place for task in tasks}
        stacked = {place for task in tasks if not task.fold for place in leaves_of(task.inputs)}
        read = dict.fromkeys(place for task in tasks for place in leaves_of(task.inputs) if place not in own)
        self.takes = [(place, place in stacked) for place in read]
        """The places that are filled before the pass, and whether to stack rows there. Folds stack for themselves."""

        types = [node.type for task in tasks for node in (task.node, *task.node.inputs) if node.type.has_placement]
        closures = [value for task in tasks for value in task.inputs if type(value) is Closure]
        self._has_large_tensors = any(
            max(type_.tensor_bytes, default=0) >= LARGE_BYTES for type_ in types if getattr(type_, 'per_client', False)
        )
        only_looks_up = all(task.node.op in _SELECTS for task in tasks) and all(
            closure.function.repeatable for closure in closures
        )
        self._reads_sequences = not only_looks_up and any(SequenceType in type_.kinds for type_ in types)
        working_bytes = sum(closure.function.working_bytes for closure in closures)
        self._bytes_per_client = max(1, working_bytes + sum(sum(type_.tensor_bytes) for type_ in types))

    def block_size(self, num_clients: int, block_bytes: int) -> int:
        """A function of the program and the settings alone, so that reruns round and draw alike."""
        size = 1 if self._has_large_tensors else block_bytes // self._bytes_per_client or 1
        return min(size, MAX_OPEN_SEQUENCES) if self._reads_sequences else size


class Schedule:
    """For one call. Functions in its argument are unfolded too.

    ``values`` is the list that a run starts from, with ``None`` for all that has yet to be computed. If ``observed``,
    every value is computed and kept, and ``events`` lists each operator with the trees of its inputs and output.
    """

    def __init__(self, function: Function, argument: Any, observed: bool) -> None:
        self.values: list[Any] = []
        self.events: list[tuple[Node, tuple[Any, ...]]] = []
        self._observed = observed
        self._tasks: dict[int, Task] = {}
        self.result = self._unfold(Closure(function), map_leaves(self._store, argument))
        self.steps = self._order(self.result)

    def _store(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _tasks_in(self, tree: Any) -> list[Task]:
        return [self._tasks[place] for place in leaves_of(tree) if place in self._tasks]

    def _unfold(self, closure: Closure, argument: Any) -> Any:
        function = closure.function
        trees = dict(zip(function.captures, closure.captured, strict=True))
        if function.parameter is not None:
            trees[function.parameter] = argument
        for node in function.body:
            inputs = tuple(trees[source] for source in node.inputs)
            if node.op == 'call' and type(inputs[0]) is Closure and not inputs[0].function.local:
                trees[node] = self._unfold(inputs[0], inputs[1] if len(inputs) > 1 else None)
                continue
            if node.op in _FREE:
                trees[node] = inputs[0]
            elif node.op == 'literal':
                trees[node] = self._store(interpreter.evaluate(node, inputs))
            elif node.op in ('struct', 'function') or (node.op == 'select' and type(inputs[0]) is tuple):
                trees[node] = interpreter.evaluate(node, inputs)
            else:
                trees[node] = self._add_task(node, inputs, node in function.streamed and not self._observed)
            if self._observed and node.op.startswith(('federated_', 'sequence_', 'call')):
                self.events.append((node, (*inputs, trees[node])))
        return trees[function.result]

    def _add_task(self, node: Node, inputs: tuple[Any, ...], streamed: bool) -> int:
        sources, place = self._tasks_in(inputs), self._store(None)
        if node.op == 'select':  # An argument or a broadcast is selected from once.
            on_clients = any(source.on_clients for source in sources)
        else:
            on_clients = getattr(node.type, 'placement', None) is CLIENTS
        stage = max((source.stage + bool(source.fold) for source in sources), default=0)
        self._tasks[place] = Task(node, inputs, place, streamed, stage, on_clients)
        return place

    def _order(self, result: Any) -> list[Task | Pass]:
        """Drop unused tasks, and put off the clients' work until the first pass that reads it."""
        readers: dict[Task, list[int]] = collections.defaultdict(list)
        for task in self._tasks.values() if self._observed else self._tasks_in(result):
            task.needed = task.kept = True
        for task in reversed(self._tasks.values()):
            if task.on_clients and readers[task]:
                task.stage = min(readers[task])
                task.kept |= max(readers[task]) > task.stage
            if task.needed:
                for source in self._tasks_in(task.inputs):
                    source.needed = True
                    readers[source].append(task.stage)
        stages = collections.defaultdict(list)
        for task in self._tasks.values():
            if task.needed:
                stages[task.stage].append(task)
        steps: list[Task | Pass] = []
        for _, tasks in sorted(stages.items()):
            steps += [task for task in tasks if not (task.on_clients or task.fold)]
            if in_pass := [task for task in tasks if task.on_clients or task.fold]:
                steps.append(Pass(in_pass))
        return steps
