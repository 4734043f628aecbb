"""The recorded form of a computation: functions whose bodies are graphs of typed nodes."""

import collections
from collections.abc import Iterable
from typing import Any

from fling.core.errors import CoreTypeError
from fling.core.types import FunctionType, Type

MAX_FUNCTION_DEPTH = 32
SEQUENCE_OPERAND = {'sequence_map': 1, 'sequence_reduce': 0, 'sequence_sum': 0, 'sequence_stack': 0}
"""For each operator that reads a sequence once from start to end, which of its inputs that is."""


class Node:
    """One operation and its result. ``rules.py`` lists the operations and what each keeps in ``attribute``.

    ``scope`` identifies the function whose every call computes the node anew. Constants have none.
    """

    __slots__ = ('attribute', 'inputs', 'op', 'scope', 'type', 'where')

    def __init__(
        self, op: str, inputs: Iterable['Node'], attribute: Any, type_: Type, scope: Any, where: str = ''
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attribute = attribute
        self.type = type_
        self.scope = scope
        self.where = where


class Function:
    """A parameter, a result, and the nodes between them.

    ``body`` holds what the result depends on, inputs first; ``captures`` the nodes it reads from enclosing functions.
    ``arguments`` are the names by which Python callers pass the parameter, or its fields if there are several.
    """

    def __init__(
        self, name: str, arguments: tuple[str, ...], local: bool, scope: Any, parameter: Node | None, result: Node
    ) -> None:
        self.name = name
        self.arguments = arguments
        self.local = local
        self.scope = scope
        self.parameter = parameter
        self.result = result
        self.type = FunctionType(parameter and parameter.type, result.type)
        self.body, self.captures = self._reachable()
        inner: list[Function] = [node.attribute for node in self.body if node.op == 'function']
        self.depth: int = 1 + max((function.depth for function in inner), default=0)
        if self.depth > MAX_FUNCTION_DEPTH:
            raise CoreTypeError(f'computations may be nested {MAX_FUNCTION_DEPTH} deep at most')
        self.involves_placement: bool = self.type.has_placement or any(
            node.type.has_placement or (node.op == 'function' and node.attribute.involves_placement)
            for node in (*self.body, *self.captures)
        )
        kernels = [node.attribute for node in self.body if node.op == 'kernel']
        self.working_bytes: int = sum(part.working_bytes for part in (*kernels, *inner))
        self.streamed = self._streamed()
        self.repeatable: bool = (
            not any(FunctionType in node.type.kinds for node in filter(None, (parameter, *self.captures)))
            and not any(node.op == 'eager' for node in self.body)
            and not any(kernel.random for kernel in kernels)
            and all(function.repeatable for function in inner)
        )
        """Whether equal arguments are known to give equal results, so that one call can stand for several."""

    def _reachable(self) -> tuple[list[Node], list[Node]]:
        body, captures = [], []
        seen = {self.parameter}
        pending = [(self.result, False)]
        while pending:
            node, inputs_done = pending.pop()
            if inputs_done:
                body.append(node)
            elif node not in seen:
                seen.add(node)
                if node.scope is None or node.scope is self.scope:
                    pending += [(node, True), *((source, False) for source in reversed(node.inputs))]
                else:
                    captures.append(node)
        return body, captures

    def _streamed(self) -> set[Node]:
        """The mapped sequences that one operator reads once, so that their elements need not be kept."""
        uses = collections.Counter([self.result, *(source for node in self.body for source in node.inputs)])
        operands = (node.inputs[SEQUENCE_OPERAND[node.op]] for node in self.body if node.op in SEQUENCE_OPERAND)
        return {node for node in operands if node.op == 'sequence_map' and uses[node] == 1}


class Placeholder:
    """What a body holds in place of data while it is traced."""

    __slots__ = ('_node',)

    def __init__(self, node: Node) -> None:
        self._node = node


def node_of(placeholder: Placeholder) -> Node:
    """A function and no attribute, since a placeholder's public attributes are the fields of the user's struct."""
    return placeholder._node
