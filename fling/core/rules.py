"""The typing rule of every operation. Tracing and loading both build their nodes through ``infer``.

Attributes: ``parameter`` and ``sequence`` keep a type, ``literal`` a type and a value, ``struct`` names and a
container, ``select`` an index or a tuple of them, ``function`` a Function, ``kernel`` a Kernel, ``eager`` a Python
function and its result type, ``federated_value`` and ``federated_eval`` a placement.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fling.core.checks import expect, expect_leaves, mismatch, placement_hint
from fling.core.errors import CoreTypeError, brief
from fling.core.program import Node
from fling.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
)

_NUMERIC = ('integer', 'floating', 'complex')
_STATE_HINT = 'the state of a fold must keep its type, so give `zero` the dtypes and sizes of the result'


def member_at(what: str, type_: Type, placement: Placement | None = None) -> Type:
    """The member of a value that must be placed, at ``placement`` if one is given."""
    if not isinstance(type_, FederatedType) or placement not in (None, type_.placement):
        wanted = f'a value at {placement}' if placement else 'a placed value'
        raise mismatch(what, wanted, type_, placement_hint(placement, type_))
    return type_.member


def element_of(what: str, type_: Type) -> Type:
    sequence = type_.member if isinstance(type_, FederatedType) else type_
    if not isinstance(sequence, SequenceType):
        raise mismatch(what, 'a sequence', type_, 'declare it with `SequenceType`')
    return sequence.element


def _unplaced(what: str, type_: Type) -> Type:
    if type_.kinds & {FederatedType, FunctionType}:
        raise mismatch(what, 'unplaced data', type_, 'values move by `federated_broadcast` or an aggregation')
    return type_


def _placed_like(operand: Type, result: Type) -> Type:
    return FederatedType(result, operand.placement) if isinstance(operand, FederatedType) else result


def _no_hidden_placement(what: str, node: Node) -> None:
    """Code that runs on one participant must not reach values placed elsewhere."""
    if node.op == 'function' and node.attribute.involves_placement:
        placed = [source.type for source in node.inputs if source.type.has_placement]
        actual = f'captures {brief(placed[0])}' if placed else 'uses one'
        raise CoreTypeError(
            f'{what}: expected a function that uses no placed value, but {node.attribute.name} {actual}; '
            'pass it as part of the argument, after `federated_broadcast` if it is at the server'
        )


def _apply(what: str, function: Node, argument: Type | None) -> Type:
    signature = function.type
    if not isinstance(signature, FunctionType):
        raise mismatch(what, 'a computation', signature)
    if signature.parameter is None or argument is None:
        if signature.parameter is not argument:
            raise mismatch(what, signature.parameter or 'no argument', argument or 'no argument')
    else:
        expect(what, signature.parameter, argument)
    return signature.result


def _apply_locally(what: str, function: Node, argument: Type | None) -> Type:
    if function.type.has_placement:
        raise mismatch(what, 'a function without placements', function.type, 'it runs on one member at a time')
    _no_hidden_placement(what, function)
    return _apply(what, function, argument)


def state_of(step: Type) -> Type | None:
    """``U``, for a function of type ``(<U,T> -> ...)``."""
    parameter = step.parameter if isinstance(step, FunctionType) else None
    return parameter[0] if isinstance(parameter, StructType) and len(parameter) == 2 else None


def _fold(what: str, zero: Type, step: Node, element: Type) -> Type:
    state = state_of(step.type)
    if state is None:
        raise mismatch(what, f'a function of a state and an element, (<{zero},{element}> -> {zero})', step.type)
    result = _apply_locally(what, step, StructType([state, element]))
    expect(f'{what}, zero', state, _unplaced(what, zero))
    expect(f'{what}, new state', state, result, _STATE_HINT)
    return result if result == state else state  # Equal types can differ in their containers.


def _select(key: int | tuple[int, ...], source: Node) -> Type:
    type_ = source.type
    struct = type_.member if isinstance(type_, FederatedType) else type_
    if not isinstance(struct, StructType):
        raise mismatch('selection', 'a struct', type_)
    part = struct.parts[key] if isinstance(key, int) else StructType([struct.fields[index] for index in key])
    return FederatedType(part, type_.placement, type_.all_equal) if isinstance(type_, FederatedType) else part


def _call(what: str, function: Node, argument: Node | None = None) -> Type:
    name = function.attribute.name if function.op == 'function' else 'a function'
    pending = [argument] if argument else []
    while pending:
        node = pending.pop()
        if node.op == 'struct':
            pending += node.inputs
        elif not node.type.has_placement:
            _no_hidden_placement(f'argument of {name}', node)
    return _apply(f'argument of {name}', function, argument.type if argument else None)


def _kernel(kernel: Any, *inputs: Node) -> Type:
    expect('kernel', StructType(kernel.input_types), StructType([node.type for node in inputs]))
    return StructType(kernel.output_types)


def _sequence(element: Type, *inputs: Node) -> Type:
    for node in inputs:
        expect('element of a sequence', element, node.type)
    return SequenceType(element)


def _zip(what: str, struct: Node) -> Type:
    parts = struct.type.leaves.items()
    if not isinstance(struct.type, StructType) or not parts:
        raise mismatch(what, 'a struct of at least one placed value', struct.type)
    placements = {part.placement for _, part in parts if isinstance(part, FederatedType)}
    placement = SERVER if placements == {SERVER} else CLIENTS

    for path, part in parts:
        member_at(f'{what} of {brief(struct.type)}, field {path}', part, placement)

    def members(type_: Type) -> Type:
        return type_.with_parts(map(members, type_.parts)) if isinstance(type_, StructType) else type_.parts[0]

    return FederatedType(members(struct.type), placement)


def _map(what: str, function: Node, value: Node) -> Type:
    return _placed_like(value.type, _apply_locally(what, function, member_at(what, value.type)))


def _reduction(*categories: str, fixed: bool = False) -> Callable[[str, Node], Type]:
    def rule(what: str, value: Node) -> Type:
        member = member_at(what, value.type, CLIENTS)
        expect_leaves(what, member, *categories, fixed=fixed)
        return FederatedType(member, SERVER)

    return rule


def _mean(what: str, value: Node, weight: Node | None = None) -> Type:
    if weight is not None:
        member = member_at(f'{what}, weight', weight.type, CLIENTS)
        if not isinstance(member, TensorType):
            raise mismatch(f'{what}, weight', 'one scalar per client', weight.type)
        expect_leaves(f'{what}, weight', member, 'integer', 'floating', scalar=True)
    return _reduction('floating')(what, value)


def _secure_sum(what: str, value: Node, bound: Node) -> Type:
    result = _reduction('integer', fixed=True)(what, value)
    expect_leaves(f'{what}, bound', bound.type, 'integer', scalar=True)

    def scalars(type_: Type) -> Type:
        return type_.with_parts(map(scalars, type_.parts)) if isinstance(type_, StructType) else TensorType(torch.int32)

    if isinstance(bound.type, StructType):
        expect(f'{what}, bound', scalars(result.parts[0]), scalars(bound.type), 'give one integer, or one per tensor')
    return result


def _aggregate(what: str, value: Node, zero: Node, accumulate: Node, merge: Node, report: Node) -> Type:
    state = _fold(f'{what}, accumulate', zero.type, accumulate, member_at(what, value.type, CLIENTS))
    merged = _apply_locally(f'{what}, merge', merge, StructType([state, state]))
    expect(f'{what}, result of merge', state, merged, _STATE_HINT)
    return FederatedType(_apply_locally(f'{what}, report', report, state), SERVER)


def _reduce(what: str, value: Node, zero: Node, step: Node) -> Type:
    return FederatedType(_fold(what, zero.type, step, member_at(what, value.type, CLIENTS)), SERVER)


def _select_by_key(what: str, keys: Node, max_key: Node, value: Node, function: Node) -> Type:
    member = member_at(f'{what}, keys', keys.type, CLIENTS)
    expect(f'{what}, keys', TensorType(torch.int32, [None]), member)
    expect_leaves(f'{what}, keys', member, 'integer', fixed=True)
    expect(f'{what}, max_key', FederatedType(torch.int32, SERVER), max_key.type)
    argument = StructType([member_at(what, value.type, SERVER), torch.int32])
    return FederatedType(SequenceType(_apply_locally(what, function, argument)), CLIENTS)


def _sequence_map(what: str, function: Node, sequence: Node) -> Type:
    return _placed_like(sequence.type, SequenceType(_apply_locally(what, function, element_of(what, sequence.type))))


def _sequence_reduce(what: str, sequence: Node, zero: Node, step: Node) -> Type:
    element, start = element_of(what, sequence.type), zero.type
    if isinstance(sequence.type, FederatedType):
        start = member_at(f'{what}, zero', start, sequence.type.placement)
    return _placed_like(sequence.type, _fold(what, start, step, element))


def _sequence_sum(what: str, sequence: Node) -> Type:
    element = element_of(what, sequence.type)
    expect_leaves(what, element, *_NUMERIC, fixed=True)
    return _placed_like(sequence.type, element)


def _sequence_stack(what: str, sequence: Node) -> Type:
    def stacked(type_: Any) -> Type:
        if isinstance(type_, StructType):
            return type_.with_parts(map(stacked, type_.parts))
        return TensorType(type_.dtype, (None, *type_.shape))

    element = element_of(what, sequence.type)
    expect_leaves(what, element, 'bool', *_NUMERIC, fixed=True)
    return _placed_like(sequence.type, stacked(element))


_BY_ATTRIBUTE: dict[str, Callable[..., Type]] = {
    'parameter': lambda type_: type_,
    'literal': lambda literal: literal[0],
    'struct': lambda layout, *parts: StructType(zip(layout[0], [part.type for part in parts], strict=True), layout[1]),
    'select': _select,
    'sequence': _sequence,
    'function': lambda function, *captures: function.type,
    'kernel': _kernel,
    'eager': lambda eager, *argument: eager[1],
    'federated_value': lambda at, value: FederatedType(_unplaced('federated_value', value.type), at, all_equal=True),
    'federated_eval': lambda at, function: FederatedType(_apply_locally('federated_eval', function, None), at),
}
_BY_INPUTS: dict[str, Callable[..., Type]] = {
    'call': _call,
    'require': lambda what, conditions, value: value.type,
    'federated_broadcast': lambda what, value: FederatedType(member_at(what, value.type, SERVER), CLIENTS, True),
    'federated_map': _map,
    'federated_zip': _zip,
    'federated_sum': _reduction(*_NUMERIC, fixed=True),
    'federated_mean': _mean,
    'federated_min': _reduction('integer', 'floating'),
    'federated_max': _reduction('integer', 'floating'),
    'federated_aggregate': _aggregate,
    'federated_reduce': _reduce,
    'federated_collect': lambda what, value: FederatedType(SequenceType(member_at(what, value.type, CLIENTS)), SERVER),
    'federated_secure_sum': _secure_sum,
    'federated_secure_sum_bitwidth': _secure_sum,
    'federated_select': _select_by_key,
    'federated_secure_select': _select_by_key,
    'sequence_map': _sequence_map,
    'sequence_reduce': _sequence_reduce,
    'sequence_sum': _sequence_sum,
    'sequence_stack': _sequence_stack,
}
OPERATIONS = frozenset(_BY_ATTRIBUTE | _BY_INPUTS)


def infer(op: str, inputs: Sequence[Node], attribute: Any = None) -> Type:
    """The type of the operation's result, or a ``CoreTypeError``."""
    return _BY_ATTRIBUTE[op](attribute, *inputs) if op in _BY_ATTRIBUTE else _BY_INPUTS[op](op, *inputs)
