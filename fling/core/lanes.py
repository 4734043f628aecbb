"""Run-time values for several clients at once.

A struct is a tuple and a sequence any other iterable. Each leaf is ``Stacked``, ``Rows``, or a plain value that all
the clients share. With one client, every leaf is plain.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.core.program import Function
from fling.core.settings import current_settings

LARGE_BYTES = 2**20
"""From this size on, one client's tensor pays for its own calls, and a stack of them would only leave the cache."""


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


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map_leaves(function, part) for part in value)
    if type(value) is Closure:
        return Closure(value.function, map_leaves(function, value.captured))
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    parts = value.captured if type(value) is Closure else value
    return [leaf for part in parts for leaf in leaves_of(part)] if type(parts) is tuple else [value]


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
    alike = isinstance(first, Tensor) and all(row.shape == first.shape for row in rows)
    return Stacked(torch.stack(tuple(rows))) if alike and worth_stacking(first.nbytes, len(rows)) else Rows(rows)


def unpack(value: Any, count: int) -> Sequence[Any]:
    """The plain value of each of ``count`` clients."""
    if type(value) is tuple and value:
        return list(zip(*[unpack(part, count) for part in value], strict=True))
    if type(value) is Stacked:
        return value.tensor.unbind()
    return value.rows if type(value) is Rows else [value] * count


def take(value: Any, chosen: Sequence[int], stack: bool = True) -> Any:
    """The value for some of its clients. Without ``stack``, rows stay as they are."""

    def select(leaf: Any) -> Any:
        if type(leaf) is Rows:
            rows = [leaf.rows[index] for index in chosen]
            return pack(rows) if stack or len(rows) == 1 else Rows(rows)
        if type(leaf) is not Stacked:
            return leaf
        if len(chosen) == 1:
            return leaf.tensor[chosen[0]]
        places = slice(chosen.start, chosen.stop, chosen.step) if type(chosen) is range else list(chosen)
        return Stacked(leaf.tensor[places])

    return map_leaves(select, value)


def join(parts: Sequence[tuple[Sequence[int], Any]], count: int) -> Any:
    """The inverse of ``take``, given values that together cover ``count`` clients."""
    groups = [chosen for chosen, _ in parts]
    order = torch.tensor([index for chosen in groups for index in chosen], device='cpu').argsort()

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
