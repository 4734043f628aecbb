"""Runs a list of steps. All that can be decided before there is data is decided once."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.core.steps import Slot, Step, flatten, gives_several

_NARROW = 16


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """CPU BLAS vectorises along a row of the result, so a tall, narrow product is computed as its transpose."""
    rows, columns = left.shape[0], right.shape[1]
    if type(rows) is int and type(columns) is int and 1 < columns < _NARROW and rows >= 4 * columns:
        return torch.mm(right.t(), left.t()).t()
    return torch.mm(left, right)


IN_ANY_LAYOUT: dict[str, Callable[..., Any]] = {
    'aten.view.default': torch.reshape,
    'aten._unsafe_view.default': torch.reshape,
    'aten.mm.default': _matrix_product,
}
"""Stand-ins for a result that nothing writes to. With them, real memory layouts need not be the traced ones."""

_COMMON = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar where.self sum.dim_IntList mean.dim transpose.int
    select.int abs neg exp log sqrt rsqrt relu sigmoid tanh maximum minimum sum mean addmm bmm t permute unsqueeze cat
    stack clone ones_like zeros_like _softmax _log_softmax
"""
DIRECT: dict[str, Callable[..., Any]] = {
    f'aten.{name}' + '.default' * ('.' not in name): getattr(torch, name.partition('.')[0]) for name in _COMMON.split()
} | {'aten.linalg_vector_norm.default': torch.linalg.vector_norm, 'aten.expand.default': Tensor.expand}
"""torch's own Python functions for common operators. They take the same arguments, and parse them much faster."""


_ARITHMETIC = (torch.add, torch.sub, torch.mul, torch.div)


def _is_plain_number(argument: Any) -> bool:
    return type(argument) in (int, float) and abs(argument) < 2**53


def _with_number(call: Callable[..., Tensor], number: float) -> Callable[[Tensor], Tensor]:
    """torch turns a Python number into a tensor in every call, which takes longer than small tensors' arithmetic."""
    ready = {dtype: torch.tensor(number, dtype=dtype, device='cpu') for dtype in (torch.float32, torch.float64)}
    return lambda first: call(first, ready.get(getattr(first, 'dtype', torch.int64), number))


def _reader(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _as_list(*items: Any) -> list[Any]:
    return list(items)


def _with_keywords(call: Callable[..., Any], names: Sequence[str], *values: Any) -> Any:
    return call(*values[len(names) :], **dict(zip(names, values, strict=False)))


def _varies(argument: Any) -> bool:
    return any(type(item) is Slot for item in flatten([argument]))


class Plan:
    """Slots and constants share one list, so that a call's arguments are fetched in one go.

    ``calls`` are the functions to use for the steps. A slot is emptied after the last step that reads it.
    """

    def __init__(
        self, inputs: int, steps: Sequence[Step], calls: Sequence[Callable[..., Any]], outputs: Sequence[int]
    ) -> None:
        self._inputs = inputs
        self._rest: list[Any] = [None] * sum(len(step.outputs) for step in steps)
        self._lines: list[tuple[Callable[..., Any], Callable[..., Any], Any, Sequence[int]]] = []
        self._outputs = _reader(outputs)
        last = {slot: index for index, step in enumerate(steps) for slot in (*step.reads, *step.outputs)}
        last |= dict.fromkeys(outputs, len(steps))
        for index, (step, call) in enumerate(zip(steps, calls, strict=True)):
            arguments = step.args
            if any(map(_varies, step.kwargs.values())):
                call = functools.partial(_with_keywords, call, list(step.kwargs))
                arguments = (*step.kwargs.values(), *step.args)
            elif step.kwargs:
                call = functools.partial(call, **step.kwargs)
            elif call in _ARITHMETIC and len(arguments) == 2 and _is_plain_number(arguments[1]):
                call, arguments = _with_number(call, arguments[1]), arguments[:1]
            places = [self._place(argument) for argument in arguments]
            finished = {slot for slot in (*step.reads, *step.outputs) if last[slot] == index}
            finished |= {place for place, item in zip(places, arguments, strict=True) if type(item) is list}
            target = step.outputs[0] if len(step.outputs) == 1 and not gives_several(step.op) else step.outputs
            self._lines.append((call, _reader(places), target, tuple(finished)))

    def _place(self, argument: Any) -> int:
        """Where an argument will lie. A list that holds slots is put together by a line of its own."""
        if type(argument) is Slot:
            return argument.index
        place = self._inputs + len(self._rest)
        self._rest.append(argument)
        if _varies(argument):
            self._lines.append((_as_list, _reader([self._place(item) for item in argument]), place, ()))
        return place

    def run(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        slots = [*inputs, *self._rest]
        for call, read, target, finished in self._lines:
            if type(target) is int:
                slots[target] = call(*read(slots))
            elif target:
                for place, result in zip(target, call(*read(slots)), strict=True):
                    slots[place] = result
            else:
                call(*read(slots))
            for place in finished:
                slots[place] = None
        return tuple(self._outputs(slots))
