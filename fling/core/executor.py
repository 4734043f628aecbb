"""Runs a computation on Python values, synchronously and in this process."""

from collections.abc import Callable
from typing import Any

import torch

from fling.core import interpreter
from fling.core.convert import Reader, known, to_python
from fling.core.errors import CoreTypeError
from fling.core.lanes import Closure, Rows, Stacked, leaves_of, map_leaves, take, unpack
from fling.core.program import Function
from fling.core.schedule import Pass, Schedule, read
from fling.core.settings import Event, Settings, current_settings, execution
from fling.core.types import FunctionType


def _compact(leaf: Any) -> Any:
    return Stacked(leaf.tensor.contiguous()) if type(leaf) is Stacked else leaf


def _pass_over_clients(
    work: Pass, values: list[Any], count: int, block_bytes: int, report: Callable[[], None] | None
) -> None:
    size = work.block_size(count, block_bytes)
    folds = {task: task.fold(task.node, count) for task in work.folds}  # type: ignore[misc]
    for task in work.kept:
        values[task.place] = Rows([])
    for start in range(0, count, size):
        clients, block = range(start, min(start + size, count)), values.copy()
        for place, stack in work.takes:
            block[place] = take(block[place], clients, stack)
        for task in work.tasks:
            if task.fold:
                folds[task].add(read(task.inputs, block), clients)
            else:
                block[task.place] = interpreter.evaluate(task.node, read(task.inputs, block), clients, task.streamed)
        for task in work.kept:
            if size >= count:
                values[task.place] = map_leaves(_compact, block[task.place])
            else:
                values[task.place].rows += unpack(block[task.place], len(clients))
    for task, fold in folds.items():
        if report:
            report()
        values[task.place] = fold.finish(read(task.inputs, values))


def _reporter(
    schedule: Schedule, values: list[Any], count: int | None, observer: Callable[[Event], object]
) -> Callable[[], None]:
    """The function that shows the observer each operator that has finished since the last report."""
    waiting = dict(enumerate(schedule.events))

    def report() -> None:
        for number, (node, trees) in list(waiting.items()):
            if all(values[place] is not None for place in leaves_of(trees)):
                del waiting[number]
                pairs = zip((*node.inputs, node), read(trees, values), strict=True)
                *inputs, output = (to_python(source.type, value, count) for source, value in pairs)
                observer(Event(node.op, tuple(inputs), output, node.where))

    return report


def _run(function: Function, argument: Any, count: int | None, settings: Settings) -> Any:
    if function.local:
        return interpreter.call(Closure(function), argument)
    schedule = Schedule(function, argument, settings.observer is not None)
    values = schedule.values
    report = None if settings.observer is None else _reporter(schedule, values, count, settings.observer)
    for step in schedule.steps:
        if report:
            report()
        if isinstance(step, Pass):
            _pass_over_clients(step, values, known(count), settings.block_bytes, report)
        else:
            values[step.place] = interpreter.evaluate(step.node, read(step.inputs, values), streamed=step.streamed)
    if report:
        report()
    return read(schedule.result, values)


def execute(function: Function, argument: Any) -> Any:
    """Check a Python argument, run the function on it, and return Python values."""
    signature, settings, arguments = function.type, current_settings(), Reader()
    if FunctionType in signature.result.kinds:
        raise CoreTypeError(f'{function.name} returns a function, so only another federated computation can call it')
    if settings.generator is not None and settings.generator is not torch.default_generator:
        # The generator lends its state to torch's global one, which is the only one that every operator can use.
        with torch.random.fork_rng(devices=[]), execution(generator=None):
            torch.set_rng_state(settings.generator.get_state())
            result = execute(function, argument)
            settings.generator.set_state(torch.get_rng_state())
        return result
    if settings.num_clients is not None:
        arguments.count(settings.num_clients, 'num_clients')
    if signature.parameter is not None:
        name = function.arguments[0] if len(function.arguments) == 1 else 'argument'
        argument = arguments.read(signature.parameter, argument, f'{function.name}: {name}')
    result = _run(function, argument, arguments.num_clients, settings)
    return to_python(signature.result, result, arguments.num_clients)
