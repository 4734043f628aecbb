"""The trace of a local body: fake tensors for its data, placeholders for its sequences, and calls written in place."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fling.core import interpreter
from fling.core.checks import expect, mismatch
from fling.core.errors import CoreTypeError, brief, is_users, line_of, user_line
from fling.core.lanes import leaves_of
from fling.core.program import Function, Node, Placeholder
from fling.core.recorder import UNTRACEABLE, Recorder
from fling.core.rules import state_of
from fling.core.steps import CUSTOM
from fling.core.structs import Struct
from fling.core.tracing import Scope, current_scope, literal, live, select
from fling.core.types import SequenceType, StructType, TensorType, Type
from fling.core.value import Value, declared_type
from fling.utils.errors import FlingError


class SequencePlaceholder(Placeholder):
    """A sequence in a local body. The function given to a method is traced once, and the executor does the looping."""

    __slots__ = ()

    @property
    def element_type(self) -> Type:
        return self._node.type.parts[0]

    def reduce(self, zero: Any, function: Any) -> Any:
        """The left fold ``function(... function(function(zero, first), second) ..., last)``."""
        scope, declared = self._scope(), declared_type(function)
        state, start = scope.capture(zero, declared and state_of(declared))
        step = scope.step(function, StructType([state, self.element_type]), state)
        return scope.view(*scope.opaque('sequence_reduce', [self._node, (state, start), step]))

    def map(self, function: Any) -> 'SequencePlaceholder':
        scope = self._scope()
        return scope.view(*scope.opaque('sequence_map', [scope.step(function, self.element_type), self._node]))

    def stack(self) -> Any:
        """All elements along a new first axis of size ``?``. This holds the whole sequence in memory."""
        scope = self._scope()
        return scope.view(*scope.opaque('sequence_stack', [self._node]))

    def _scope(self) -> 'LocalScope':
        live(self._node)
        return _scope()

    def _refuse(self, *_: Any) -> NoReturn:
        raise CoreTypeError(
            f'cannot loop over, index or measure a sequence ({brief(self._node.type)}) in Python, because the body '
            'runs before there is data; use `.reduce(zero, function)` or `.map(function)`'
        )

    __iter__ = __len__ = __getitem__ = __bool__ = _refuse

    def __repr__(self) -> str:
        return f'SequencePlaceholder({self._node.type})'


def _scope() -> 'LocalScope':
    scope = current_scope()
    assert isinstance(scope, LocalScope)
    return scope


class _NoGradient(torch.autograd.Function):
    """Ties a result to the tensors it depends on, so that asking for its gradient fails rather than gives zero."""

    @staticmethod
    def forward(result: Tensor, *causes: Tensor) -> Tensor:
        with torch.enable_grad():  # Or the copy would be recorded as a deliberate cut.
            return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise CoreTypeError(
            'gradients do not pass through a sequence operation, an eager computation, or a called computation with a '
            'custom `autograd.Function`; take them inside the step or that computation'
        )


def _tied(tree: Any, causes: Sequence[Tensor]) -> Any:
    if isinstance(tree, tuple):
        return tuple(_tied(part, causes) for part in tree)
    is_float = isinstance(tree, Tensor) and tree.is_floating_point()
    return _NoGradient.apply(tree, *causes) if causes and is_float else tree


@dataclasses.dataclass
class _Replayed:
    """A function met while a computation is written in place, with the trees of what it captures."""

    node: Node
    captured: Sequence[Any]


class LocalScope(Scope):
    """``trace_step(function, argument, state)`` gives the node for a function that the body applies to a sequence."""

    local = True

    def __init__(self, trace_step: Callable[[Any, Type, Type | None], Node]) -> None:
        super().__init__()
        self._trace_step = trace_step
        self.where = user_line()
        self._outer = self.parent if isinstance(self.parent, LocalScope) else None
        self.recorder: Recorder = Recorder(self, self._outer.recorder if self._outer else None)
        self._trees: dict[Node, Any] = {}
        self._causes: dict[Node | None, list[Tensor]] = {}
        """Differentiable tensors behind a sequence or a step; under ``None``, behind the step traced last."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if self._outer is not None:
            self._outer.recorder.cut()
        try:
            with super().opened(), self.recorder.recording():
                yield
        except RuntimeError as error:
            if isinstance(error, FlingError | RecursionError):
                raise
            lines = [line_of(*entry) for entry in traceback.walk_tb(error.__traceback__) if is_users(entry[0])]
            reason = brief(str(error).partition('\n')[0], 300)
            if 'DataDependent' in type(error).__name__ or '.numpy()' in reason:
                reason = f"it needs a tensor's values, but runs before there is data; {UNTRACEABLE}"
            raise CoreTypeError(f'cannot trace the body: {reason}', lines[-1] if lines else self.where) from error

    def finish(self, value: Any, expected: Type | None) -> Node:
        type_, tree = self.capture(value, expected)
        result = self.build(type_, tree)
        if self._outer is not None:
            self._outer._causes[None] = self._differentiable(tree)
        checks = self.recorder.finish()
        return result if checks is None else self.add('require', [checks, result])

    def tensor_node(self, tensor: Tensor) -> Node:
        return self.recorder.source(tensor).as_node()

    def _tree(self, value: Any) -> Any:
        """The same tree with every node opened up, down to fake tensors, sequences, strings and functions."""
        if isinstance(value, tuple):
            return tuple(map(self._tree, value))
        if not isinstance(value, Node):
            return value
        if value not in self._trees:
            type_ = value.type
            if type_.has_placement:
                raise mismatch('a local body', 'no placed value', type_, 'pass it as part of the mapped argument')
            if isinstance(type_, StructType):
                self._trees[value] = tuple(self._tree(select(value, index)) for index in range(len(type_)))
            elif isinstance(type_, TensorType) and type_.dtype is not str:
                self._trees[value] = self.recorder.placeholder(value)
            else:
                self._trees[value] = value
        return self._trees[value]

    def view(self, type_: Type, tree: Any) -> Any:
        """A tree as the body sees it."""
        if isinstance(type_, StructType):
            return Struct((self.view(part, item) for part, item in zip(type_.parts, tree, strict=True)), type_.names)
        if isinstance(tree, Node):
            return SequencePlaceholder(tree) if isinstance(type_, SequenceType) else Value(tree)
        return tree

    def data(self, node: Node) -> Any:
        return self.view(node.type, self._tree(node))

    def _differentiable(self, tree: Any) -> list[Tensor]:
        found: list[Tensor] = []
        for leaf in leaves_of(tree):
            found += self._causes.get(leaf, []) if isinstance(leaf, Node) else [leaf] if leaf.requires_grad else []
        return found

    def step(self, function: Any, argument: Type, state: Type | None = None) -> Node:
        """The node for the function of a ``map`` or, with ``state``, a ``reduce``."""
        self._causes.pop(None, None)
        node = self._trace_step(function, argument, state)
        self._check_callable(node)
        self._causes[node] = self._causes.pop(None, [])
        return node

    def opaque(self, op: str, inputs: Sequence[Any], attribute: Any = None) -> tuple[Type, Any]:
        """Add a node that is not tensor code. Each input is a node, or a type and a tree."""
        self.recorder.cut()
        node = self.add(op, [item if isinstance(item, Node) else self.build(*item) for item in inputs], attribute)
        causes = self._differentiable(tuple(item if isinstance(item, Node) else item[1] for item in inputs))
        self._causes[node] = causes
        return node.type, _tied(self._tree(node), causes)

    def _check_callable(self, callee: Node) -> None:
        if callee.type.has_placement or (callee.op == 'function' and not callee.attribute.local):
            raise mismatch('call in a local body', 'a local computation', f'the federated computation {callee.type}')

    def call(self, callee: Any, argument: Any) -> Any:
        """Write a computation's steps into this body, where autograd sees them."""
        self._check_callable(callee)
        parameter, tree = callee.type.parameter, None
        if parameter is not None:
            type_, tree = self.capture(argument, parameter)
            expect(f'argument of {getattr(callee.attribute, "name", "a function")}', parameter, type_)
            tree = self._tree(tree)
        if callee.op != 'function':
            return self.view(*self.opaque('call', [callee] if parameter is None else [callee, (type_, tree)]))
        return self.view(callee.type.result, self.replay(callee.attribute, self._tree(callee.inputs), tree))

    def replay(self, function: Function, captured: Sequence[Any], argument: Any) -> Any:
        trees = dict(zip(function.captures, captured, strict=True))
        if function.parameter is not None:
            trees[function.parameter] = argument
        for node in function.body:
            inputs = [trees[source] for source in node.inputs]
            if node.op == 'kernel':
                trees[node] = node.attribute.run(*inputs, tracing=True)
                if any(step.gradient == CUSTOM for step in node.attribute.steps):  # its `backward` was not recorded
                    trees[node] = _tied(trees[node], self._differentiable(tuple(inputs)))
            elif node.op == 'literal':
                trees[node] = self._tree(literal(*node.attribute))  # Afresh, since the caller may write to a result.
            elif node.op == 'function':
                trees[node] = _Replayed(node, inputs)
            elif node.op in ('struct', 'select', 'require'):
                trees[node] = interpreter.evaluate(node, inputs)
            else:
                operands = [self._operand(source.type, tree) for source, tree in zip(node.inputs, inputs, strict=True)]
                trees[node] = self.opaque(node.op, operands, node.attribute)[1]
        return trees[function.result]

    def _operand(self, type_: Type, tree: Any) -> Any:
        """An input for ``opaque``. A function with captures is recorded again, so that it captures from this body."""
        if not isinstance(tree, _Replayed):
            return type_, tree
        function: Function = tree.node.attribute
        if not tree.captured:
            return tree.node

        def body(*arguments: Any) -> Any:
            inner = _scope()
            result = inner.replay(function, tree.captured, inner.capture(*arguments)[1])
            return inner.view(function.type.result, result)

        body.__name__ = function.name
        return self.step(body, function.type.parts[0])
