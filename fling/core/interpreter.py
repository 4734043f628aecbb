"""Runs code without placements for a block of clients in lockstep, one vectorised call per group of equal shapes."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from fling.core.convert import Reader, to_python
from fling.core.errors import CoreTypeError, CoreValueError, ExecutionError, brief
from fling.core.kernel import Kernel
from fling.core.lanes import Closure, Rows, Stacked, as_stack, join, pack, take, unpack, worth_stacking
from fling.core.program import Node
from fling.core.rules import element_of
from fling.core.settings import current_settings
from fling.core.types import StructType, Type
from fling.utils.errors import FlingError
from fling.utils.torch_internals import warn_of_vmap_loops

Clients = Sequence[int | str | None]
"""Who is running, for messages: positions in the caller's list, or a description."""
NO_CLIENT: Clients = (None,)
Steps = Iterator[tuple[Sequence[int], Any]]
"""A sequence in lockstep: at each step, which of the clients still have an element, and those elements."""
_END = object()


@dataclasses.dataclass
class _InFlight:
    """A sequence that is computed while its only reader consumes it."""

    steps: Steps


def call(closure: Closure, argument: Any, clients: Clients = NO_CLIENT) -> Any:
    function = closure.function
    values = {function.parameter: argument} | dict(zip(function.captures, closure.captured, strict=True))
    for node in function.body:
        values[node] = evaluate(node, [values[source] for source in node.inputs], clients, node in function.streamed)
    return values[function.result]


def evaluate(node: Node, inputs: Sequence[Any], clients: Clients = NO_CLIENT, streamed: bool = False) -> Any:
    """One node's value. An operator that works member by member gets the members as its inputs."""
    match node.op:
        case 'select':
            key = node.attribute
            return inputs[0][key] if type(key) is int else tuple(inputs[0][index] for index in key)
        case 'struct':
            return tuple(inputs)
        case 'kernel':
            return _run_kernel(node, inputs, clients)
        case 'literal':
            return node.attribute[1]
        case 'function':
            return Closure(node.attribute, tuple(inputs))
        case 'require':
            return inputs[1]
        case 'call' | 'federated_map' | 'federated_eval':
            return call(inputs[0], inputs[1] if len(inputs) > 1 else None, clients)
        case 'eager':
            rows = unpack(tuple(inputs), len(clients))
            return pack([_run_eager(node, row, client) for row, client in zip(rows, clients, strict=True)])
        case 'sequence':
            return pack([list(row) for row in unpack(tuple(inputs), len(clients))])
        case 'sequence_map':
            steps = _mapped(inputs[0], _steps(inputs[1], len(clients)), clients)
            return _InFlight(steps) if streamed else pack(_gathered(steps, len(clients)))
        case 'sequence_reduce':
            return reduce(_steps(inputs[0], len(clients)), inputs[1], inputs[2], clients)
        case 'sequence_sum':
            zero = zeros(element_of(node.op, node.inputs[0].type))
            return reduce(_steps(inputs[0], len(clients)), zero, None, clients)
        case 'sequence_stack':
            element = element_of(node.op, node.inputs[0].type)
            return pack([_stack(element, rows) for rows in _gathered(_steps(inputs[0], len(clients)), len(clients))])
        case 'federated_select' | 'federated_secure_select':
            return _selected(node, *inputs, clients=clients)
    raise CoreTypeError(f'{node.op} cannot run inside a function that was given to an operator', node.where)


def zeros(type_: Any) -> Any:
    if isinstance(type_, StructType):
        return tuple(map(zeros, type_.parts))
    return torch.zeros(type_.shape, dtype=type_.dtype, device='cpu')


def _on(client: int | str | None) -> str:
    return '' if client is None else f' on client {client}'


def _blame(node: Node, client: int | str | None, error: Exception) -> NoReturn:
    if isinstance(error, FlingError):
        raise error
    raise ExecutionError(
        f'the computation defined at {node.where} failed{_on(client)}: {type(error).__name__}: {brief(error, 400)}'
    ) from error


def _run_eager(node: Node, arguments: Sequence[Any], client: int | str | None) -> Any:
    function, result_type = node.attribute
    copies = [
        to_python(source.type, value, for_body=True) for source, value in zip(node.inputs, arguments, strict=True)
    ]
    try:
        result = function(*copies)
    except Exception as error:
        _blame(node, client, error)
    # Copied, because the function may write to the same tensors when it runs for the next client.
    path = f'result of the computation defined at {node.where}{_on(client)}'
    return Reader().read(result_type, to_python(result_type, Reader().read(result_type, result, path)), path)


def _run_kernel(node: Node, inputs: Sequence[Any], clients: Clients) -> Any:
    kernel: Kernel = node.attribute
    count = len(clients)
    kinds = set(map(type, inputs)) if count > 1 else ()
    if Rows in kinds:
        parts = [
            (group, _run_kernel(node, take(tuple(inputs), group), [clients[index] for index in group]))
            for group in _groups([value.rows for value in inputs if type(value) is Rows])
        ]
        return join(parts, count)
    if count == 1 or kernel.reads_only_sizes or not (Stacked in kinds or kernel.random):
        try:
            return kernel.run(*(take(tuple(inputs), [0]) if Stacked in kinds else inputs))
        except Exception as error:
            _blame(node, clients[0], error)
    if kernel.vectorisable:
        # vmap refuses some valid code, and cannot tell whose data is bad. The loop below settles both.
        with contextlib.suppress(Exception):
            return _vectorised(kernel, inputs, count)
    results = []
    for row, client in zip(unpack(tuple(inputs), count), clients, strict=True):
        try:
            results.append(kernel.run(*row))
        except Exception as error:
            _blame(node, client, error)
    return pack(results)


def _vectorised(kernel: Kernel, inputs: Sequence[Any], count: int) -> tuple[Stacked, ...]:
    """Each input is stacked or shared. A client gets random draws of its own, and a copy of what it changes."""
    axes = [0 if type(value) is Stacked or index in kernel.copied else None for index, value in enumerate(inputs)]
    tensors = [value if axis is None else as_stack(value, count) for value, axis in zip(inputs, axes, strict=True)]
    run = torch.vmap(lambda _, *own: kernel.run(*own), (0, *axes), randomness='different')
    warn_of_vmap_loops(False)  # For an operator without a batching rule, a loop is all that we could do too.
    try:
        return tuple(map(Stacked, run(torch.empty(count, device='cpu'), *tensors)))  # vmap needs one stacked input
    finally:
        warn_of_vmap_loops(True)


def _groups(columns: list[Sequence[torch.Tensor]]) -> Iterator[list[int]]:
    """Sets of clients whose tensors have equal shapes, each small enough for ``pack`` to stack."""
    by_shape = collections.defaultdict(list)
    for index, row in enumerate(zip(*columns, strict=True)):
        by_shape[tuple(tensor.shape for tensor in row)].append(index)
    for group in by_shape.values():
        nbytes = max(1, *(column[group[0]].nbytes for column in columns))
        size = current_settings().block_bytes // nbytes if worth_stacking(nbytes, 2) else 1
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _steps(sequence: Any, count: int) -> Steps:
    if type(sequence) is _InFlight:
        yield from sequence.steps
    elif type(sequence) is not Rows:
        yield from zip(itertools.repeat(range(count)), sequence)
    else:
        readers = dict(enumerate(map(iter, sequence.rows)))
        while True:
            elements = {index: item for index, reader in readers.items() if (item := next(reader, _END)) is not _END}
            if not elements:
                return
            readers = {index: readers[index] for index in elements}
            yield list(elements), pack(list(elements.values()))


def _mapped(function: Closure, steps: Steps, clients: Clients) -> Steps:
    for active, elements in steps:
        yield active, call(take(function, active), elements, [clients[index] for index in active])


def _gathered(steps: Steps, count: int) -> list[list[Any]]:
    sequences: list[list[Any]] = [[] for _ in range(count)]
    for active, elements in steps:
        for index, element in zip(active, unpack(elements, len(active)), strict=True):
            sequences[index].append(element)
    return sequences


def reduce(steps: Steps, state: Any, function: Closure | None, clients: Clients) -> Any:
    """A left fold for each client; without a function, a sum. A client whose sequence has ended drops out."""
    running: Sequence[int] = range(len(clients))
    labels, finished = clients, []
    for active, elements in steps:
        if len(active) < len(running):
            going_on = set(active)
            stay = [place for place, index in enumerate(running) if index in going_on]
            leave = [place for place, index in enumerate(running) if index not in going_on]
            finished.append(([running[place] for place in leave], take(state, leave)))
            state, function = take((state, function), stay)
            running, labels = active, [clients[index] for index in active]
        state = call(function, (state, elements), labels) if function else _add(state, elements, len(active))
    return join([*finished, (running, state)], len(clients)) if finished else state


def _add(first: Any, second: Any, count: int) -> Any:
    if type(first) is tuple:
        return tuple(_add(a, b, count) for a, b in zip(first, second, strict=True))
    kinds = {type(first), type(second)}
    if Rows in kinds:
        return pack([a + b for a, b in unpack((first, second), count)])
    total = torch.add(*(value.tensor if type(value) is Stacked else value for value in (first, second)))
    return Stacked(total) if Stacked in kinds else total


def _stack(element: Type, rows: Sequence[Any]) -> Any:
    if isinstance(element, StructType):
        return tuple(_stack(part, [row[index] for row in rows]) for index, part in enumerate(element.parts))
    return torch.stack(list(rows)) if rows else zeros(element).unsqueeze(0)[:0]


def check_range(node: Node, leaf: Any, limit: int, clients: Clients, what: str) -> None:
    """Raise unless every entry of one integer leaf lies in ``[0, limit]``."""
    if type(leaf) is Stacked and leaf.tensor.numel():
        lowest, highest = leaf.tensor.aminmax()
        if lowest.item() >= 0 and highest.item() <= limit:
            return
    for row, client in zip(unpack(leaf, len(clients)), clients, strict=True):
        for entry in map(int, row.aminmax() if row.numel() else ()):
            if not 0 <= entry <= limit:
                raise CoreValueError(f'{node.op} at {node.where}: {what} {entry}{_on(client)} is outside [0, {limit}]')


def _selected(node: Node, keys: Any, max_key: Any, value: Any, function: Closure, *, clients: Clients) -> Any:
    """Each client's sequence of ``function(value, key)``."""
    check_range(node, keys, int(max_key), clients, 'key')
    table = keys.tensor if type(keys) is Stacked else torch.stack(list(unpack(keys, len(clients))))
    if not function.function.repeatable or not table.numel():
        columns = (Stacked(column) if len(clients) > 1 else column[0] for column in table.unbind(1))
        steps = ((range(len(clients)), (value, column)) for column in columns)
        return pack(_gathered(_mapped(function, steps, clients), len(clients)))
    asked, width = table.flatten().tolist(), table.shape[1]
    first = dict(zip(reversed(asked), reversed(range(len(asked))), strict=True))
    distinct, results = sorted(first, key=first.__getitem__), dict[int, Any]()
    for start in range(0, len(distinct), len(clients)):  # No more at once than the block has clients.
        some = distinct[start : start + len(clients)]
        column = torch.tensor(some, dtype=torch.int32, device='cpu')
        argument = value, Stacked(column) if len(some) > 1 else column[0]
        answers = call(function, argument, [clients[first[key] // width] for key in some])
        results.update(zip(some, unpack(answers, len(some)), strict=True))
    found = list(map(results.__getitem__, asked))
    return pack([found[start : start + width] for start in range(0, len(found), width)])
