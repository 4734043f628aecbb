"""One call of an ATen operator over numbered slots, and what its schema says about it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.utils.torch_internals import op_schema

FLOWS, CUT, CUSTOM = range(3)
"""How a caller's gradient meets a step: it passes, `no_grad` stops it, or it is up to an `autograd.Function`."""


def _check(holds: Any, text: str, *sizes: int) -> None:
    if not holds:
        raise RuntimeError(f'the traced code holds only if {text}, but these sizes are {list(sizes)}')


SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    f'size.{name}': getattr(operator, name)
    for name in ('add', 'mul', 'floordiv', 'truediv', 'mod', 'pow', 'abs', 'eq', 'ne', 'lt', 'le', 'gt', 'ge')
} | {
    'size.of': Tensor.size,
    'size.min': torch.sym_min,
    'size.max': torch.sym_max,
    'size.float': torch.sym_float,
    'size.int': torch.sym_int,
    'size.floor': math.floor,
    'size.ceil': math.ceil,
    'size.sqrt': torch.sym_sqrt,
    'size.and': operator.and_,
    'size.or': operator.or_,
    'size.not': torch.sym_not,
    'size.check': _check,
}
"""Arithmetic on Python numbers, for sizes that are known only at run time."""


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    index: int


@dataclasses.dataclass(frozen=True)
class Step:
    """``outputs = op(*args, **kwargs)``. Arguments are slots, constants, or flat lists of both."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[int, ...]
    gradient: int = FLOWS

    @property
    def reads(self) -> list[int]:
        return [item.index for item in flatten((*self.args, *self.kwargs.values())) if isinstance(item, Slot)]


def flatten(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from argument if isinstance(argument, list | tuple) else (argument,)


@functools.cache
def resolve(name: str) -> Any:
    """The function behind a name such as ``aten.add.Tensor`` or ``size.mul``."""
    return SIZE_OPERATORS.get(name) or operator.attrgetter(name)(torch.ops)


@functools.cache
def _schema(name: str) -> tuple[list[str], dict[str, bool], bool]:
    """The arguments' names; those that are aliased, and whether written to; whether a result is an alias."""
    schema = op_schema(resolve(name))
    aliased = {argument.name: argument.alias_info.is_write for argument in schema.arguments if argument.alias_info}
    shares = name.startswith('aten.unsafe_split') or any(result.alias_info for result in schema.returns)
    return [argument.name for argument in schema.arguments], aliased, shares


@functools.cache
def gives_several(name: str) -> bool:
    """Whether the result is a list or a tuple, which may yet have one entry."""
    returns = [] if name in SIZE_OPERATORS else op_schema(resolve(name)).returns
    return len(returns) > 1 or any(isinstance(result.type, torch.ListType) for result in returns)


def effects(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """By the operator's schema: the arguments it writes to, and the one whose memory its results share, if any."""
    if name in SIZE_OPERATORS:
        return [], None
    names, aliased, shares = _schema(name)
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [given.get(argument) for argument, is_written in aliased.items() if is_written]
    if name.startswith('aten.native_batch_norm.') and given.get('training'):  # Its schema omits these writes.
        written += [given.get('running_mean'), given.get('running_var')]
    base = given[next(iter(aliased), names[0])] if shares else None
    return [item for item in flatten(written) if item is not None], base


def without_dead_steps(steps: Sequence[Step], outputs: Sequence[int]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not step.outputs or needed.intersection(step.outputs) or effects(step.op, step.args, step.kwargs)[0]:
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]
