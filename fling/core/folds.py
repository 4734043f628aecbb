"""The operators that bring clients' values to the server. Each takes one block of clients at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fling.aggregation.mean import Mean
from fling.aggregation.reductions import Max, Min, Sum
from fling.core import interpreter
from fling.core.errors import CoreValueError
from fling.core.lanes import Collected, Rows, Stacked, as_stack, leaves_of, map_leaves, take, unpack
from fling.core.program import Node
from fling.core.types import StructType, Type, leaves

_PIECE_BYTES = 2**22
_FEWEST = 8
"""Clients are stacked about ``_PIECE_BYTES`` at a time. If fewer than this fit, they are added one by one."""
_RULES: dict[str, Any] = {'federated_mean': Mean, 'federated_min': Min, 'federated_max': Max}


class Fold:
    """``add`` and ``finish`` receive all the operator's inputs; only ``add`` may read those at the clients."""

    def __init__(self, node: Node) -> None:
        self.node = node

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


class _Entrywise(Fold):
    """Sum, minimum and maximum, through ``fling.aggregation``."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.member = node.type.parts[0]
        self.leaves: dict[str, Any] = dict(leaves(self.member, 'value'))
        self.shapes: list[torch.Size] | None = None
        self.rule = _RULES.get(node.op, Sum)()

    def stacks(self, value: Any, clients: range) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        """The block's tensors with a leading client axis, for some clients at a time."""
        for part, piece in _pieces(value, range(len(clients)), _PIECE_BYTES // max(1, sum(self.member.tensor_bytes))):
            stacks = {path: as_stack(leaf, len(part)) for path, leaf in zip(self.leaves, piece, strict=True)}
            self.check_shapes([stack.shape[1:] for stack in stacks.values()], clients[part.start])
            yield slice(part.start, part.stop), stacks

    def check_shapes(self, shapes: list[torch.Size], client: int) -> None:
        self.shapes = shapes if self.shapes is None else self.shapes
        for path, shape, first in zip(self.leaves, shapes, self.shapes, strict=True):
            if shape != first:
                raise self.refuse(
                    f'{path} has the shape {list(shape)} on client {client}, but {list(first)} on client 0'
                )

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        for _, stacks in self.stacks(inputs[0], clients):
            self.rule.add_stack(stacks)

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        if self.shapes is None and isinstance(self.rule, Sum):
            return interpreter.zeros(self.member)
        if self.shapes is None:
            raise self.refuse('there are no clients')
        try:
            results = self.rule.finish() if self.leaves else {}
        except ValueError as error:
            raise self.refuse(str(error)) from None
        return _fill(self.member, (results[path].to(leaf.dtype) for path, leaf in self.leaves.items()))


class _Mean(_Entrywise):
    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        if len(clients) == 1:
            tensors = leaves_of(inputs[0])
            self.check_shapes([tensor.shape for tensor in tensors], clients[0])
            if factor := float(inputs[1]) if len(inputs) > 1 else 1.0:
                self.rule.add(dict(zip(self.leaves, tensors, strict=True)), factor)
            return
        weight = inputs[1] if len(inputs) > 1 else torch.ones(())
        weights = torch.stack(list(weight.rows)) if type(weight) is Rows else as_stack(weight, len(clients))
        weights = weights.double()
        for part, stacks in self.stacks(inputs[0], clients):
            own = weights[part]
            if len(own) > 1:
                sums = {path: _weighted_sum(own, stack) for path, stack in stacks.items()}
                self.rule.add_sum(sums, float(own.sum()))
            elif own:
                self.rule.add({path: stack[0] for path, stack in stacks.items()}, float(own))


def _weighted_sum(weights: Tensor, stack: Tensor) -> Tensor:
    """A client of weight zero is left out, even if its value is NaN, as the mean of no samples is."""
    if not weights.all():
        stack = stack.index_fill(0, (weights == 0).nonzero()[:, 0], 0)
    return torch.tensordot(weights, stack.double(), dims=1)


class _SecureSum(_Entrywise):
    """A sum whose inputs are checked against their bounds. There is no cryptography."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.approximate = Sum()

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        value, bound = take(inputs, range(len(clients)))
        bounds = leaves_of(bound if type(bound) is tuple else map_leaves(lambda _: bound, value))
        for leaf, limit in zip(leaves_of(value), map(int, bounds), strict=True):
            if self.node.op == 'federated_secure_sum_bitwidth':
                if not 0 <= limit <= 64:
                    raise self.refuse(f'the number of bits must be between 0 and 64, got {limit}')
                limit = 2**limit - 1
            interpreter.check_range(self.node, leaf, limit, clients, 'input')
        for _, stacks in self.stacks(value, clients):
            self.rule.add_stack(stacks)
            self.approximate.add_stack({path: stack.double() for path, stack in stacks.items()})

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        result = super().finish(inputs)
        if self.shapes:
            for (path, close), exact in zip(self.approximate.finish().items(), leaves_of(result), strict=True):
                if ((close - exact).abs() > close / 4).any():  # Wrapping takes away at least half of a positive sum.
                    raise self.refuse(f'the sum of {path} does not fit {self.leaves[path]}; use a wider dtype')
        return result


class _Collect(Fold):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.blocks: list[tuple[Any, int]] = []

    def add(self, inputs: tuple[Any, ...], clients: range) -> None:
        self.blocks.append((inputs[0], len(clients)))

    def finish(self, inputs: tuple[Any, ...]) -> Any:
        if len(self.blocks) == 1 and set(map(type, leaves_of(self.blocks[0][0]))) == {Stacked}:
            return Collected(*self.blocks[0])
        return [row for block in self.blocks for row in unpack(*block)]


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
    'federated_sum': _Entrywise,
    'federated_min': _Entrywise,
    'federated_max': _Entrywise,
    'federated_mean': _Mean,
    'federated_secure_sum': _SecureSum,
    'federated_secure_sum_bitwidth': _SecureSum,
    'federated_collect': _Collect,
    'federated_reduce': _Reduce,
    'federated_aggregate': _Aggregate,
}
