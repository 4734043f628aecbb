"""Runs a federated program, synchronously and in this process.

A call is first unfolded into tasks. These run in stages: what the server can do, then one pass over the clients, block
by block, which feeds every aggregation whose inputs are ready. A client's value outlives its block only if a later
pass or the caller needs it.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from fling.core import interpreter
from fling.core.convert import Reader, known, to_python
from fling.core.errors import CoreTypeError
from fling.core.folds import FOLDS
from fling.core.lanes import LARGE_BYTES, Closure, Rows, Stacked, leaves_of, map_leaves, take, unpack
from fling.core.program import Function, Node
from fling.core.settings import Event, current_settings, execution
from fling.core.types import CLIENTS, FunctionType, SequenceType

MAX_OPEN_SEQUENCES = 64
"""Clients in a block when they read sequences, each of which may hold a file or a DataLoader's workers open."""
_FREE = ('federated_broadcast', 'federated_value', 'federated_zip')
_PENDING: Any = object()


@dataclasses.dataclass(eq=False)
class _Task:
    node: Node
    inputs: tuple[Any, ...]
    streamed: bool
    stage: int
    on_clients: bool
    needed: bool = False
    kept: bool = False
    value: Any = _PENDING

    @property
    def ready(self) -> int:
        """The first stage that can use the result."""
        return self.stage + (self.node.op in FOLDS)


def _tasks_in(value: Any) -> list[_Task]:
    return [leaf for leaf in leaves_of(value) if type(leaf) is _Task]


def _computed(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.value if type(leaf) is _Task else leaf, value)


def _compact(leaf: Any) -> Any:
    return Stacked(leaf.tensor.contiguous()) if type(leaf) is Stacked else leaf


class _Run:
    def __init__(self, num_clients: int | None) -> None:
        self.num_clients = num_clients
        self.settings = current_settings()
        self.tasks: list[_Task] = []
        self.unreported: list[tuple[Node, tuple[Any, ...], Any]] = []

    def unfold(self, closure: Closure, argument: Any) -> Any:
        """The function's result, with a task in place of everything that has yet to be computed."""
        function, observed = closure.function, self.settings.observer is not None
        values = dict(zip(function.captures, closure.captured, strict=True))
        if function.parameter is not None:
            values[function.parameter] = argument
        for node in function.body:
            inputs = [values[source] for source in node.inputs]
            if node.op == 'call' and type(inputs[0]) is Closure and not inputs[0].function.local:
                values[node] = self.unfold(inputs[0], inputs[1] if len(inputs) > 1 else None)
                continue
            if node.op in _FREE:
                values[node] = inputs[0]
            elif node.op in ('struct', 'literal', 'function') or (node.op == 'select' and type(inputs[0]) is tuple):
                values[node] = interpreter.evaluate(node, inputs)
            else:
                values[node] = self._add_task(node, tuple(inputs), node in function.streamed and not observed)
            if observed and node.op.startswith(('federated_', 'sequence_', 'call')):
                self.unreported.append((node, tuple(inputs), values[node]))
        return values[function.result]

    def _add_task(self, node: Node, inputs: tuple[Any, ...], streamed: bool) -> _Task:
        sources = _tasks_in(inputs)
        at_clients = getattr(node.type, 'placement', None) is CLIENTS
        on_clients = sources[0].on_clients if node.op == 'select' else at_clients  # A broadcast is selected from once.
        stage = max((source.ready for source in sources), default=0)
        self.tasks.append(_Task(node, inputs, streamed, stage, on_clients))
        return self.tasks[-1]

    def _schedule(self, result: Any) -> dict[int, list[_Task]]:
        """Drop unused tasks, and put off the clients' work until the first pass that reads it."""
        readers: dict[_Task, list[int]] = collections.defaultdict(list)
        for task in self.tasks if self.settings.observer else _tasks_in(result):
            task.needed = task.kept = True
        for task in reversed(self.tasks):
            if task.on_clients and readers[task]:
                task.stage = min(readers[task])
                task.kept |= max(readers[task]) > task.stage
            if task.needed:
                for source in _tasks_in(task.inputs):
                    source.needed = True
                    readers[source].append(task.stage)
        stages = collections.defaultdict(list)
        for task in self.tasks:
            if task.needed:
                stages[task.stage].append(task)
        return stages

    def compute(self, result: Any) -> Any:
        for _, tasks in sorted(self._schedule(result).items()):
            in_pass = []
            for task in tasks:
                if task.on_clients or task.node.op in FOLDS:
                    in_pass.append(task)
                else:
                    self._report()
                    task.value = interpreter.evaluate(task.node, list(_computed(task.inputs)), streamed=task.streamed)
            if in_pass:
                self._report()
                self._pass_over_clients(in_pass)
        self._report()
        return _computed(result)

    def _block_size(self, tasks: list[_Task]) -> int:
        """A function of the program and the settings alone, so that reruns round and draw alike."""
        if all(task.node.op == 'federated_collect' for task in tasks):  # Nothing is computed, and all is kept.
            return max(1, known(self.num_clients))
        types = [
            source.type for task in tasks for source in (task.node, *task.node.inputs) if source.type.has_placement
        ]
        if any(max(type_.tensor_bytes, default=0) >= LARGE_BYTES for type_ in types if getattr(type_, 'per_client', 0)):
            return 1
        closures = [value for task in tasks for value in task.inputs if type(value) is Closure]
        per_client = sum(sum(type_.tensor_bytes) for type_ in types)
        per_client += sum(closure.function.working_bytes for closure in closures)
        size = max(1, self.settings.block_bytes // max(1, per_client))
        return min(size, MAX_OPEN_SEQUENCES) if any(SequenceType in type_.kinds for type_ in types) else size

    def _pass_over_clients(self, tasks: list[_Task]) -> None:
        everyone, size = range(known(self.num_clients)), self._block_size(tasks)
        folds = {task: FOLDS[task.node.op](task.node) for task in tasks if not task.on_clients}
        kept: dict[_Task, list[Any]] = {task: [] for task in tasks if task.on_clients and task.kept}

        def run_block(clients: range) -> None:
            block: dict[_Task, Any] = {}

            def fetch(leaf: Any, stack: bool) -> Any:
                if type(leaf) is _Task and leaf in block:
                    return block[leaf]
                value = leaf.value if type(leaf) is _Task else leaf
                return value if type(value) is torch.Tensor else take(value, clients, stack)

            for task in tasks:
                inputs = map_leaves(functools.partial(fetch, stack=task not in folds), task.inputs)
                if task in folds:
                    folds[task].add(inputs, clients)
                    continue
                block[task] = interpreter.evaluate(task.node, list(inputs), clients, task.streamed)
                if task in kept and len(clients) == len(everyone):
                    task.value = map_leaves(_compact, block[task])
                elif task in kept:
                    kept[task] += unpack(block[task], len(clients))

        for start in everyone[::size]:
            run_block(everyone[start : start + size])
        for task, rows in kept.items():
            if task.value is _PENDING:
                task.value = Rows(rows)
        for task, fold in folds.items():
            self._report()
            task.value = fold.finish(_computed(task.inputs))

    def _report(self) -> None:
        """Show the observer each operator that has finished since the last report."""
        if self.settings.observer is None:
            return
        waiting, self.unreported = self.unreported, []
        for node, inputs, output in waiting:
            if any(task.value is _PENDING for task in _tasks_in((inputs, output))):
                self.unreported.append((node, inputs, output))
            else:
                pairs = zip((*node.inputs, node), _computed((*inputs, output)), strict=True)
                *seen, result = (to_python(source.type, value, self.num_clients) for source, value in pairs)
                self.settings.observer(Event(node.op, tuple(seen), result, node.where))


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Lend the generator's state to torch's global one, which is the only one that every operator can use."""
    with torch.random.fork_rng(devices=[]), execution(generator=None):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


def execute(function: Function, argument: Any) -> Any:
    """Check a Python argument, run the function on it, and return Python values."""
    signature, settings, reader = function.type, current_settings(), Reader()
    if FunctionType in signature.result.kinds:
        raise CoreTypeError(f'{function.name} returns a function, so only another federated computation can call it')
    if settings.num_clients is not None:
        reader.count(settings.num_clients, 'num_clients')
    if signature.parameter is not None:
        name = function.arguments[0] if len(function.arguments) == 1 else 'argument'
        argument = reader.read(signature.parameter, argument, f'{function.name}: {name}')
    own = None if settings.generator is torch.default_generator else settings.generator
    with contextlib.nullcontext() if own is None else _drawing_from(own):
        if function.local:
            result = interpreter.call(Closure(function), argument)
        else:
            run = _Run(reader.num_clients)
            result = run.compute(run.unfold(Closure(function), argument))
        return to_python(signature.result, result, reader.num_clients)
