"""The operators of a federated body. In the signatures, ``@C`` is ``@CLIENTS`` and ``@S`` is ``@SERVER``.

Where one placed value is expected, a struct of values with one placement is zipped.
"""

from typing import Any

import torch

from fling.core.computation import function_for
from fling.core.errors import CoreTypeError
from fling.core.program import Node
from fling.core.rules import element_of, member_at, state_of
from fling.core.tracing import Scope, current_scope, holds_only_data
from fling.core.types import CLIENTS, SERVER, FederatedType, Placement, StructType, TensorType, Type
from fling.core.value import Value, declared_type


def _scope(op: str) -> Scope:
    scope = current_scope()
    if scope is None:
        raise CoreTypeError(f'{op} was used outside any federated body; call it in a `federated_computation`')
    if scope.local:
        hint = "use the sequence's `.map` or `.reduce`" if 'sequence' in op else 'move it to a `federated_computation`'
        raise CoreTypeError(f'{op} was used in a local computation, which has no placements; {hint}')
    return scope


def _placed(op: str, value: Any, member: Type | None = None) -> Node:
    """The node for a placed operand. Any placed type serves as the hint that has structs zipped."""
    return _scope(op).node(value, FederatedType(member if member and holds_only_data(member) else torch.bool, CLIENTS))


def _apply(op: str, *inputs: Node, attribute: Any = None) -> Value:
    return Value(_scope(op).add(op, inputs, attribute))


def _fold(op: str, element: Type, zero: Any, step: Any, placed: bool = False) -> tuple[Node, Node]:
    declared = declared_type(step)
    state = declared and state_of(declared)
    start = _placed(op, zero, state) if placed else _scope(op).node(zero, state)
    state = start.type.member if isinstance(start.type, FederatedType) else start.type
    return start, function_for(op, step, StructType([state, element]), state)


def federated_broadcast(value: Any) -> Value:
    """``T@S -> T@C``: send the server's value to every client."""
    return _apply('federated_broadcast', _placed('federated_broadcast', value))


def federated_value(value: Any, placement: Placement) -> Value:
    """``T -> T@placement``: the same unplaced value on every participant."""
    return _apply('federated_value', _scope('federated_value').node(value), attribute=placement)


def federated_eval(function: Any, placement: Placement) -> Value:
    """``( -> T) -> {T}@C`` or ``T@S``: run a function separately on each participant."""
    _scope('federated_eval')
    return _apply('federated_eval', function_for('federated_eval', function, None), attribute=placement)


def federated_map(function: Any, value: Any) -> Value:
    """``<(T -> U),{T}@C> -> {U}@C``, or the same at the server: apply a function to each member."""
    op, declared = 'federated_map', declared_type(function)
    operand = _placed(op, value, declared and declared.parameter)
    return _apply(op, function_for(op, function, member_at(op, operand.type)), operand)


def federated_zip(values: Any) -> Value:
    """``<{T}@C,{U}@C> -> {<T,U>}@C``, or the same at the server, for structs of any nesting."""
    return _apply('federated_zip', _scope('federated_zip').node(values))


def federated_sum(value: Any) -> Value:
    """``{T}@C -> T@S``, for numeric tensors of fixed size. The dtype is kept."""
    return _apply('federated_sum', _placed('federated_sum', value))


def federated_mean(value: Any, weight: Any = None) -> Value:
    """``{T}@C -> T@S``: sum(weight * value) / sum(weight), for floating tensors and one scalar weight per client."""
    operands = [value] if weight is None else [value, weight]
    return _apply('federated_mean', *(_placed('federated_mean', operand) for operand in operands))


def federated_min(value: Any) -> Value:
    """``{T}@C -> T@S``: the smallest of each entry."""
    return _apply('federated_min', _placed('federated_min', value))


def federated_max(value: Any) -> Value:
    """``{T}@C -> T@S``: the largest of each entry."""
    return _apply('federated_max', _placed('federated_max', value))


def federated_aggregate(value: Any, zero: Any, accumulate: Any, merge: Any, report: Any) -> Value:
    """``{T}@C -> R@S``: fold groups of clients from ``zero``, merge the groups, and report once.

    The functions are ``(<U,T> -> U)``, ``(<U,U> -> U)`` and ``(U -> R)``. The grouping is unspecified.
    """
    op = 'federated_aggregate'
    operand = _placed(op, value)
    start, step = _fold(op, member_at(op, operand.type, CLIENTS), zero, accumulate)
    state = state_of(step.type) or start.type
    merging = function_for(op, merge, StructType([state, state]), state)
    return _apply(op, operand, start, step, merging, function_for(op, report, state))


def federated_reduce(value: Any, zero: Any, op: Any) -> Value:
    """``<{T}@C,U,(<U,T> -> U)> -> U@S``: fold the clients one after another."""
    name = 'federated_reduce'
    operand = _placed(name, value)
    return _apply(name, operand, *_fold(name, member_at(name, operand.type, CLIENTS), zero, op))


def federated_collect(value: Any) -> Value:
    """``{T}@C -> T*@S``: show the server every client's own value."""
    return _apply('federated_collect', _placed('federated_collect', value))


def _secure_sum(op: str, value: Any, bound: Any) -> Value:
    operand = _placed(op, value)
    member = member_at(op, operand.type, CLIENTS)

    def bounds(type_: Type) -> Type:
        return type_.with_parts(map(bounds, type_.parts)) if isinstance(type_, StructType) else TensorType(torch.int64)

    return _apply(op, operand, _scope(op).node(bound, bounds(member)))


def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """``{V}@C -> V@S``, for integers in ``[0, max_input]``. Only the range is checked: there is no cryptography."""
    return _secure_sum('federated_secure_sum', value, max_input)


def federated_secure_sum_bitwidth(value: Any, bits: Any) -> Value:
    """``{V}@C -> V@S``, for integers in ``[0, 2**bits - 1]``. Only the range is checked: there is no cryptography."""
    return _secure_sum('federated_secure_sum_bitwidth', value, bits)


def _select(op: str, keys: Any, max_key: Any, value: Any, function: Any) -> Value:
    operands = [_placed(op, operand) for operand in (keys, max_key, value)]
    argument = StructType([member_at(op, operands[2].type, SERVER), torch.int32])
    return _apply(op, *operands, function_for(op, function, argument))


def federated_select(keys: Any, max_key: Any, value: Any, function: Any) -> Value:
    """``<{int32[k]}@C,int32@S,T@S,(<T,int32> -> U)> -> {U*}@C``: each client gets ``function(value, key)`` per key."""
    return _select('federated_select', keys, max_key, value, function)


def federated_secure_select(keys: Any, max_key: Any, value: Any, function: Any) -> Value:
    """The same as ``federated_select``. The keys are not hidden: there is no cryptography."""
    return _select('federated_secure_select', keys, max_key, value, function)


def sequence_map(function: Any, sequence: Any) -> Value:
    """``<(T -> U),T*> -> U*``. A placed sequence is mapped member by member."""
    op = 'sequence_map'
    operand = _scope(op).node(sequence)
    return _apply(op, function_for(op, function, element_of(op, operand.type)), operand)


def sequence_reduce(sequence: Any, zero: Any, op: Any) -> Value:
    """``<T*,U,(<U,T> -> U)> -> U``: a left fold. If the sequence is placed, ``zero`` must be placed with it."""
    name = 'sequence_reduce'
    operand = _scope(name).node(sequence)
    return _apply(name, operand, *_fold(name, element_of(name, operand.type), zero, op, operand.type.has_placement))


def sequence_sum(sequence: Any) -> Value:
    """``T* -> T``, for numeric tensors of fixed size. A placed sequence is summed member by member."""
    return _apply('sequence_sum', _scope('sequence_sum').node(sequence))


federated_apply = federated_map
federated_average = federated_mean
