"""One client's step as a list of operators in which every value is assigned once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.sameness import same_bits
from fling.engine.trees import Path
from fling.utils.torch_internals import OpOverload, op_schema


class Value(NamedTuple):
    """A tensor as one client sees it."""

    id: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Node(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    """Every argument, in the order of the operator's schema. Lists are tuples, and tensors are ``Value``s."""
    outs: tuple[Value | None, ...]
    strides: tuple[tuple[int, ...], ...] = ()
    """Those that each tensor in ``args`` had when it was recorded. A node made by a rewrite has none."""


@dataclass
class Graph:
    inputs: dict[Path, Value] = field(default_factory=dict)
    constants: dict[Value, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[Path, Value] = field(default_factory=dict)
    """Gradients, metrics, and the next values of the inputs that the step changes."""
    count: int = 0

    def new_value(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Value:
        self.count += 1
        return Value(self.count - 1, tuple(shape), dtype, device)

    def same_as(self, other: 'Graph') -> bool:
        """Bit for bit: NaN is the same as NaN, but 0.0 is not -0.0, and 1 is neither 1.0 nor ``True``."""
        return (
            (self.inputs, self.outputs) == (other.inputs, other.outputs)
            and repr(self.nodes) == repr(other.nodes)
            and self.constants.keys() == other.constants.keys()
            and all(x.is_meta or same_bits(x, other.constants[key]) for key, x in self.constants.items())
        )

    def prune(self) -> None:
        """Drop what no output needs. Random draws stay, because later draws depend on them, and so do assertions."""
        needed, kept = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if is_random(node.op) or node.outs == (None,) or not needed.isdisjoint(node.outs):
                kept.append(node)
                needed.update(values_in(node.args))
        self.nodes = kept[::-1]
        self.constants = {value: tensor for value, tensor in self.constants.items() if value in needed}


def values_in(args: tuple[Any, ...]) -> Iterator[Value]:
    for arg in args:
        if type(arg) is Value:
            yield arg
        elif type(arg) is tuple:
            yield from values_in(arg)


def substitute(args: Sequence[Any], kind: type, function: Callable[[Any], Any]) -> tuple[Any, ...]:
    """``args`` with ``function`` applied to every ``kind`` in it or in its lists."""
    nested = (substitute(arg, kind, function) if type(arg) in (list, tuple) else arg for arg in args)
    return tuple([function(arg) if isinstance(arg, kind) else arg for arg in nested])


class Schema(NamedTuple):
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional: int
    """How many leading arguments are passed by position."""
    written: tuple[int, ...]
    tags: frozenset[torch.Tag]


@functools.cache
def schema_of(op: Any) -> Schema:
    arguments = op_schema(op).arguments
    return Schema(
        tuple(argument.name for argument in arguments),
        tuple(argument.default_value for argument in arguments),
        sum(not argument.kwarg_only for argument in arguments),
        tuple(index for index, argument in enumerate(arguments) if argument.is_write),
        frozenset(op.tags),
    )


def is_aten(op: Any) -> bool:
    return isinstance(op, OpOverload)


def is_random(op: Any) -> bool:
    op = op.op if isinstance(op, OnCopies) else op
    return is_aten(op) and torch.Tag.nondeterministic_seeded in schema_of(op).tags


@dataclass(frozen=True)
class OnCopies:
    """Stands for an operator that writes to its arguments. It is run on copies of them, which are its results."""

    op: Any


def flat_results(result: Any) -> list[Any]:
    """An operator's results or arguments as one list. A slice counts as its three bounds."""
    if isinstance(result, slice):
        result = result.start, result.stop, result.step
    return [leaf for item in result for leaf in flat_results(item)] if isinstance(result, list | tuple) else [result]
