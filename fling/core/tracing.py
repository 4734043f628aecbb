"""The state of a trace in progress, and how the Python values of a body become nodes."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.core.convert import ESCAPED, infer_type, read_tensor
from fling.core.errors import CoreTypeError, user_line
from fling.core.program import Node, Placeholder, node_of
from fling.core.rules import infer
from fling.core.structs import fields_of, in_order
from fling.core.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)

_open_scopes: contextvars.ContextVar[tuple['Scope', ...]] = contextvars.ContextVar('scopes', default=())
_SYMBOLS = {torch.SymInt: torch.int32, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


def current_scope() -> 'Scope | None':
    scopes = _open_scopes.get()
    return scopes[-1] if scopes else None


def is_live(node: Node) -> bool:
    return node.scope is None or node.scope in _open_scopes.get()


def live(node: Node) -> Node:
    if not is_live(node):
        raise CoreTypeError(f'{node.type}: {ESCAPED}')
    return node


def select(source: Node, key: int | tuple[int, ...]) -> Node:
    """A selection belongs to its source's function, so a nested one captures the field and not the whole struct."""
    if source.op == 'struct' and isinstance(key, int):
        return source.inputs[key]
    return Node('select', [source], key, infer('select', [source], key), source.scope)


def literal(type_: Type, value: Any) -> Node:
    return Node('literal', (), (type_, value), type_, None)


class Scope:
    """The trace of one federated body.

    On their way to becoming nodes, Python values are *trees*: tuples for structs, and nodes or tensors as leaves.
    """

    local = False

    def __init__(self) -> None:
        self.parent = current_scope()
        self.depth = len(_open_scopes.get())

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        token = _open_scopes.set((*_open_scopes.get(), self))
        try:
            yield
        finally:
            _open_scopes.reset(token)

    def add(self, op: str, inputs: Sequence[Node], attribute: Any = None) -> Node:
        return Node(op, inputs, attribute, infer(op, inputs, attribute), self, user_line())

    def node(self, value: Any, expected: Type | None = None) -> Node:
        return self.build(*self.capture(value, expected))

    def finish(self, value: Any, expected: Type | None) -> Node:
        """The node for what the body returned."""
        return self.node(value, expected)

    def tensor_node(self, tensor: Tensor) -> Node:
        if hasattr(tensor, 'fake_mode'):
            raise CoreTypeError(ESCAPED)
        return literal(infer_type(tensor), tensor.detach().to('cpu', copy=True))

    def build(self, type_: Any, tree: Any) -> Node:
        if isinstance(tree, tuple):
            parts = [self.build(part, item) for part, item in zip(type_.parts, tree, strict=True)]
            return self.add('struct', parts, (type_.names, type_.container))
        return tree if isinstance(tree, Node) else self.tensor_node(tree)

    def capture(self, value: Any, expected: Type | None = None) -> tuple[Type, Any]:
        """The type and the tree of a Python value.

        ``expected`` is not enforced. It gives numbers their dtype and mappings their order, tells what a list stands
        for, and has a struct of placed values zipped where one placed value is wanted.
        """
        if isinstance(value, Placeholder):
            type_, tree = node_of(value).type, live(node_of(value))
        elif hasattr(type(value), 'node_for'):
            tree = value.node_for(expected.parameter if isinstance(expected, FunctionType) else None)
            type_ = tree.type
        elif isinstance(expected, SequenceType) and isinstance(value, list | tuple):
            tree = self.add('sequence', [self.node(item, expected.element) for item in value], expected.element)
            type_ = tree.type
        elif (fields := fields_of(value)) is not None and not _is_nested_numbers(value, expected):
            type_, tree = self._capture_struct(*fields, expected)
        else:
            return self._capture_leaf(value, expected)
        if isinstance(expected, FederatedType) and isinstance(type_, StructType) and type_.has_placement:
            tree = self.add('federated_zip', [self.build(type_, tree)])
            type_ = tree.type
        return type_, tree

    def _capture_struct(
        self, names: tuple[str | None, ...], values: Sequence[Any], container: type | None, expected: Type | None
    ) -> tuple[Type, Any]:
        target = expected.member if isinstance(expected, FederatedType) else expected
        wanted: Sequence[Type | None] = [None] * len(names)
        if isinstance(target, StructType) and (ordered := in_order(names, values, target)) is not None:
            names, values, wanted = names if ordered is values else target.names, ordered, target.parts
            if isinstance(expected, FederatedType):
                wanted = [FederatedType(part, expected.placement) for part in target.parts]
        parts = [self.capture(item, part) for item, part in zip(values, wanted, strict=True)]
        type_ = StructType(zip(names, (part for part, _ in parts), strict=True), container)
        return type_, tuple(tree for _, tree in parts)

    def _capture_leaf(self, value: Any, expected: Type | None) -> tuple[Type, Any]:
        if type(value) in _SYMBOLS:
            dtype = _SYMBOLS[type(value)]
            if isinstance(expected, TensorType) and expected.dtype is not str and torch.can_cast(dtype, expected.dtype):
                dtype = expected.dtype
            value = torch.scalar_tensor(value, dtype=dtype)
        if not isinstance(value, Tensor):
            declared = expected if isinstance(expected, TensorType) and not isinstance(value, np.ndarray) else None
            type_ = declared or infer_type(value)
            if isinstance(type_, TensorType):
                value = read_tensor(type_, value, 'a constant')
            if not isinstance(value, Tensor):
                return type_, literal(type_, value)
        return infer_type(value), value


def _is_nested_numbers(value: Any, expected: Type | None) -> bool:
    if not isinstance(expected, TensorType) or not isinstance(value, list | tuple):
        return False
    return all(isinstance(item, int | float | complex | str) or _is_nested_numbers(item, expected) for item in value)


def holds_only_data(type_: Type) -> bool:
    """Whether a local computation may take or return this type."""
    return all(isinstance(leaf, TensorType | SequenceType) for leaf in type_.leaves.values())
