"""Run-time values for several clients at once.

A struct is a tuple and a sequence any other iterable. Each leaf is ``Stacked``, ``Rows``, or a plain value that all
the clients share. With one client, every leaf is plain.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.core.program import Function
from fling.core.settings import current_settings
from fling.utils import torch_internals

LARGE_BYTES = 2**20
"""From this size on, one client's tensor pays for its own calls, and a stack of them would only leave the cache."""
below_autograd = torch_internals.below_autograd
"""A context in which operators skip autograd's bookkeeping. Unlike inference mode, it gives normal tensors."""


@dataclasses.dataclass(slots=True, eq=False)
class Stacked:
    """One tensor whose first axis runs over the clients."""

    tensor: Tensor


@dataclasses.dataclass(slots=True, eq=False)
class Rows:
    """One plain value per client."""

    rows: Sequence[Any]


@dataclasses.dataclass(slots=True, eq=False)
class Closure:
    function: Function
    captured: tuple[Any, ...] = ()


@dataclasses.dataclass(slots=True, eq=False)
class Collected:
    """A sequence whose elements are still the rows of ``Stacked`` leaves."""

    value: Any
    length: int

    def __iter__(self) -> Iterator[Any]:
        return iter(unpack(self.value, self.length))


_NESTED = (tuple, Closure)
_shape_of = operator.attrgetter('shape')


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([map_leaves(function, part) if type(part) in _NESTED else function(part) for part in value])
    if type(value) is Closure:
        return Closure(value.function, map_leaves(function, value.captured)) if value.captured else value
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    if type(value) not in _NESTED:
        return [value]
    found = []
    for part in value if type(value) is tuple else value.captured:
        found += leaves_of(part) if type(part) in _NESTED else [part]
    return found


def worth_stacking(nbytes: int, count: int) -> bool:
    """For ``count`` tensors of ``nbytes`` each."""
    return nbytes < LARGE_BYTES and nbytes * count <= current_settings().block_bytes


def pack(rows: Sequence[Any]) -> Any:
    """One value from the plain values of one or more clients. Tensors are stacked if alike and not too large."""
    first = rows[0]
    if len(rows) == 1:
        return first
    if type(first) is tuple:
        return tuple([pack(column) for column in zip(*rows, strict=True)])
    if isinstance(first, Tensor) and worth_stacking(first.nbytes, len(rows)):
        shape = first.shape
        if not shape or operator.countOf(map(_shape_of, rows), shape) == len(rows):
            return Stacked(torch.stack(tuple(rows)))
    return Rows(rows)


def unpack(value: Any, count: int) -> Sequence[Any]:
    """The plain value of each of ``count`` clients."""
    if type(value) is tuple and value:
        return list(zip(*[unpack(part, count) for part in value], strict=True))
    if type(value) is Stacked:
        return value.tensor.unbind()
    return value.rows if type(value) is Rows else [value] * count


def take(value: Any, chosen: Sequence[int], stack: bool = True) -> Any:
    """The value for some of its clients. Without ``stack``, rows stay as they are."""
    if type(value) is Tensor or (type(value) is Stacked and _is_everyone(chosen, value.tensor)):
        return value
    places: Any = None

    def select(leaf: Any) -> Any:
        nonlocal places
        if type(leaf) is Rows:
            rows = [leaf.rows[index] for index in chosen]
            return pack(rows) if stack or len(rows) == 1 else Rows(rows)
        if type(leaf) is not Stacked:
            return leaf
        if len(chosen) == 1:
            return leaf.tensor[chosen[0]]
        if type(chosen) is range:
            whole = _is_everyone(chosen, leaf.tensor)
            return leaf if whole else Stacked(leaf.tensor[chosen.start : chosen.stop : chosen.step])
        places = _as_index(chosen) if places is None else places
        return Stacked(leaf.tensor.index_select(0, places) if leaf.tensor.is_contiguous() else leaf.tensor[places])

    return map_leaves(select, value)


def _is_everyone(chosen: Sequence[int], stack: Tensor) -> bool:
    return type(chosen) is range and 1 < len(chosen) == stack.shape[0]


def _as_index(numbers: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(numbers, np.int64))


def join(parts: Sequence[tuple[Sequence[int], Any]], count: int) -> Any:
    """The inverse of ``take``, given values that together cover ``count`` clients."""
    groups = [chosen for chosen, _ in parts]
    order = _as_index([index for chosen in groups for index in chosen]).argsort()

    def merge(values: Sequence[Any]) -> Any:
        if type(values[0]) is tuple:
            return tuple([merge(column) for column in zip(*values, strict=True)])
        stacks = [as_stack(value, len(chosen)) for chosen, value in zip(groups, values, strict=True)]
        shapes = {None if stack is None else stack.shape[1:] for stack in stacks}
        if count > 1 and len(shapes) == 1 and None not in shapes and worth_stacking(stacks[0][0].nbytes, count):
            return Stacked(torch.cat(stacks).index_select(0, order))
        rows = [row for chosen, value in zip(groups, values, strict=True) for row in unpack(value, len(chosen))]
        return pack([rows[place] for place in order.tolist()])

    return merge([value for _, value in parts])


def as_stack(leaf: Any, count: int) -> Any:
    """A view whose first axis runs over ``count`` clients, or ``None`` if the leaf is not one tensor."""
    if type(leaf) is Stacked:
        return leaf.tensor
    return leaf.expand(count, *leaf.shape) if isinstance(leaf, Tensor) else None
