"""The operators that bring clients' values to the server. Each takes one block of clients at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fling.aggregation.mean import Mean
from fling.aggregation.reductions import Max, Min, Sum
from fling.core import interpreter
from fling.core.errors import CoreValueError
from fling.core.lanes import Rows, as_stack, leaves_of, map_leaves, take, unpack
from fling.core.program import Node
from fling.core.types import StructType, Type

_PIECE_BYTES = 2**22
_FEWEST = 8
"""Clients are stacked about ``_PIECE_BYTES`` at a time. If fewer than this fit, they are added one by one."""
_RULES: dict[str, Any] = {'federated_mean': Mean, 'federated_min': Min, 'federated_max': Max}


class Fold:
    """``add`` and ``finish`` receive all the operator's inputs; only ``add`` may read those at the clients."""

    def __init__(self, node: Node, num_clients: int) -> None:
        self.node = node
        self.num_clients = num_clients

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        raise NotImplementedError

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def refuse(self, reason: str) -> CoreValueError:
        return CoreValueError(f'{self.node.op} at {self.node.where}: {reason}')


def _fill(type_: Type, tensors: Iterator[Tensor]) -> Any:
    return tuple(_fill(part, tensors) for part in type_.parts) if isinstance(type_, StructType) else next(tensors)


def _pieces(value: Any, everyone: range, size: int) -> Iterator[tuple[range, list[Any]]]:
    """Runs of ``size`` clients with their leaves stacked, or single clients where that is slow or impossible."""
    size = size if size >= _FEWEST else 1
    for start in everyone[::size]:
        part = everyone[start : start + size]
        piece = leaves_of(take(value, part))
        if Rows in map(type, piece):
            yield from _pieces(value, part, 1)
        else:
            yield part, piece


class Entrywise(Fold):
    """Sum, minimum and maximum, through ``fling.aggregation``. The results are new tensors."""

    def __init__(self, node: Node, num_clients: int) -> None:
        super().__init__(node, num_clients)
        self.member = node.type.parts[0]
        self.shapes: list[torch.Size] | None = None
        self.rule = _RULES.get(node.op, Sum)()

    def stacks(self, value: Any, clients: range) -> Iterable[tuple[range, dict[str, Tensor]]]:
        """The block's tensors with a leading client axis, for some of its clients at a time."""
        everyone, size = range(len(clients)), _PIECE_BYTES // (sum(self.member.tensor_bytes) or 1)
        return (
            (part, self.checked([as_stack(leaf, len(part)) for leaf in piece], clients[part.start]))
            for part, piece in _pieces(value, everyone, size)
        )

    def checked(self, tensors: list[Tensor], client: int) -> dict[str, Tensor]:
        """The tensors by their paths, if they have the shapes of client 0's."""
        shapes = [tensor.shape[1:] for tensor in tensors]
        self.shapes = shapes if self.shapes is None else self.shapes
        if shapes != self.shapes:
            for path, shape, first in zip(self.member.leaves, shapes, self.shapes, strict=True):
                if shape != first:
                    raise self.refuse(
                        f'value{path} has the shape {list(shape)} on client {client}, but {list(first)} on client 0'
                    )
        return dict(zip(self.member.leaves, tensors, strict=True))

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        for _, stacks in self.stacks(inputs[0], clients):
            self.rule.add_stack(stacks)

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        if self.shapes is None and isinstance(self.rule, Sum):
            return interpreter.zeros(self.member)
        if self.shapes is None:
            raise self.refuse('there are no clients')
        try:
            results = self.rule.finish() if self.shapes else {}
        except ValueError as error:
            raise self.refuse(str(error)) from None
        return _fill(self.member, map(results.__getitem__, self.member.leaves))


class _Mean(Entrywise):
    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        if len(inputs) == 1:
            weights = torch.ones(len(clients), dtype=torch.float64, device='cpu')
        else:
            weight = inputs[1]
            weights = (
                torch.stack(list(weight.rows)) if type(weight) is Rows else as_stack(weight, len(clients))
            ).double()
        for part, stacks in self.stacks(inputs[0], clients):
            own = weights[part.start : part.stop]
            if len(part) > 1:
                # A client of weight zero is left out, even if its value is NaN, as the mean of no samples is.
                if len(inputs) > 1 and not own.all():
                    idle = (own == 0).nonzero()[:, 0]
                    stacks = {path: stack.index_fill(0, idle, 0) for path, stack in stacks.items()}
                sums = {path: torch.tensordot(own, stack.double(), 1) for path, stack in stacks.items()}
                self.rule.add_sum(sums, own.sum().item() if len(inputs) > 1 else float(len(part)))
            elif own:
                self.rule.add({path: stack[0] for path, stack in stacks.items()}, float(own))

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        means = zip(leaves_of(super().finish(inputs)), self.member.leaves.values(), strict=True)
        return _fill(self.member, iter([mean.to(dtype=leaf.dtype) for mean, leaf in means]))


class _SecureSum(Entrywise):
    """A sum whose inputs are checked against their bounds. There is no cryptography."""

    approximate: Sum | None = None
    """A sum in floating point, if the bounds allow the exact one to wrap."""

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        value, bound = take(inputs[0], range(len(clients))), inputs[1]
        bounds = leaves_of(bound if type(bound) is tuple else map_leaves(lambda _: bound, value))
        for leaf, type_, limit in zip(leaves_of(value), self.member.leaves.values(), map(int, bounds), strict=True):
            if self.node.op == 'federated_secure_sum_bitwidth':
                if not 0 <= limit <= 64:
                    raise self.refuse(f'the number of bits must be between 0 and 64, got {limit}')
                limit = 2**limit - 1
            interpreter.check_range(self.node, leaf, limit, clients, 'input')
            if self.approximate is None and limit * self.num_clients > torch.iinfo(type_.dtype).max:
                self.approximate = Sum()
        for _, stacks in self.stacks(value, clients):
            self.rule.add_stack(stacks)
            if self.approximate is not None:
                self.approximate.add_stack({path: stack.double() for path, stack in stacks.items()})

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        result = super().finish(inputs)
        if self.approximate is not None:
            for (path, close), exact in zip(self.approximate.finish().items(), leaves_of(result), strict=True):
                if ((close - exact).abs() > close / 4).any():  # Wrapping takes away at least half of a positive sum.
                    raise self.refuse(
                        f'the sum of value{path} does not fit {self.member.leaves[path]}; use a wider dtype'
                    )
        return result


class _Collect(Fold):
    def __init__(self, node: Node, num_clients: int) -> None:
        super().__init__(node, num_clients)
        self.rows: list[Any] = []

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        self.rows += unpack(inputs[0], len(clients))

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        return self.rows


class _Reduce(Fold):
    state: Any = None

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        self.state = self.so_far(inputs)
        for row, client in zip(unpack(inputs[0], len(clients)), clients, strict=True):
            self.state = interpreter.call(inputs[2], (self.state, row), (client,))

    def so_far(self, inputs: tuple[Any, ...]) -> Any:
        return inputs[1] if self.state is None else self.state

    finish = so_far


class _Aggregate(_Reduce):
    """Folds about sqrt(n) runs of neighbouring clients side by side, then merges the runs in order."""

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        value, zero, accumulate, merge, _ = inputs
        length = math.isqrt(len(clients))
        runs = [clients[start : start + length] for start in range(0, len(clients), length)]
        layers = (range(offset, len(clients), length) for offset in range(length))
        steps = ((range(len(layer)), take(value, layer)) for layer in layers)
        names = [run[0] if len(run) == 1 else f'{run[0]} to {run[-1]}' for run in runs]
        for state in unpack(interpreter.reduce(steps, zero, accumulate, names), len(runs)):
            self.state = state if self.state is None else interpreter.call(merge, (self.state, state))

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        return interpreter.call(inputs[4], self.so_far(inputs))


FOLDS: dict[str, type[Fold]] = {
    'federated_sum': Entrywise,
    'federated_min': Entrywise,
    'federated_max': Entrywise,
    'federated_mean': _Mean,
    'federated_secure_sum': _SecureSum,
    'federated_secure_sum_bitwidth': _SecureSum,
    'federated_collect': _Collect,
    'federated_reduce': _Reduce,
    'federated_aggregate': _Aggregate,
}
