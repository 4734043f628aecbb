"""A program as plain JSON values and raw tensor bytes, and back. Decoding trusts nothing and re-derives every type."""

import collections
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fling.core.allowed import is_allowed
from fling.core.convert import read_tensor
from fling.core.errors import CoreTypeError, brief
from fling.core.kernel import Kernel
from fling.core.program import Function, Node
from fling.core.rules import OPERATIONS, infer
from fling.core.steps import Slot, Step
from fling.core.structs import Struct
from fling.core.types import (
    DTYPE_NAMES,
    DTYPES,
    MAX_TYPE_DEPTH,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fling.utils.mapped import raw_bytes
from fling.utils.weights import Weights

MAX_NODES = 200_000
MAX_STEPS = 500_000
MAX_TYPE_PARTS = 2_000_000
MAX_RANK = 64

_CONTAINERS: dict[Any, Any] = {
    None: None,
    'list': list,
    'tuple': tuple,
    'dict': dict,
    'ordered': collections.OrderedDict,
    'weights': Weights,
    'struct': Struct,
}
_CONTAINER_NAMES = {container: name for name, container in _CONTAINERS.items()}
_LAYOUTS = {
    name: getattr(torch, name) for name in ('contiguous_format', 'preserve_format', 'channels_last', 'channels_last_3d')
}


def _encode_type(type_: Type) -> list[Any]:
    parts = [_encode_type(part) for part in type_.parts]
    match type_:
        case TensorType():
            return ['tensor', DTYPE_NAMES[type_.dtype], type_.shape]
        case StructType():
            return ['struct', type_.names, _CONTAINER_NAMES.get(type_.container, 'struct'), parts]
        case FederatedType():
            return ['federated', type_.placement.value, type_.all_equal, *parts]
    return [{SequenceType: 'sequence', FunctionType: 'function', PlacementType: 'placement'}[type(type_)], *parts]


def _encode_argument(value: Any) -> Any:
    match value:
        case Slot():
            return {'slot': value.index}
        case list():
            return [_encode_argument(item) for item in value]
        case float() if not math.isfinite(value):
            return {'float': repr(value)}
        case complex():
            return {'complex': repr(value)}
        case torch.dtype():
            return {'dtype': DTYPE_NAMES[value]}
        case torch.memory_format():
            return {'layout': str(value).removeprefix('torch.')}
    return value


def _encode_kernel(node: Node) -> dict[str, Any]:
    kernel: Kernel = node.attribute
    steps = []
    for step in kernel.steps:
        if not is_allowed(step.op):
            raise CoreTypeError(f'cannot save a program that uses {step.op}, which loading would refuse', node.where)
        options = {name: _encode_argument(value) for name, value in step.kwargs.items()}
        steps.append([step.op, _encode_argument(list(step.args)), options, len(step.outputs), step.gradient])
    return {
        'takes': [_encode_type(type_) for type_ in kernel.input_types],
        'steps': steps,
        'outputs': kernel.outputs,
        'gives': [_encode_type(type_) for type_ in kernel.output_types],
        'working_bytes': kernel.working_bytes,
    }


class Encoder:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.tensors: list[memoryview] = []
        self.tensor_bytes = 0
        self._numbers: dict[Node, int] = {}
        self._scopes: dict[Any, int | None] = {None: None}

    def add(self, node: Node) -> None:
        """Append a node whose inputs are already there."""
        if node in self._numbers:
            return
        entry = {'op': node.op, 'attribute': self._attribute(node), 'scope': self._scope(node.scope)}
        inputs = [] if node.op == 'function' else [self._numbers[source] for source in node.inputs]
        self._numbers[node] = len(self.nodes)
        self.nodes.append(entry | {'inputs': inputs, 'where': node.where})

    def _scope(self, scope: Any) -> int | None:
        return self._scopes.setdefault(scope, len(self._scopes))

    def _attribute(self, node: Node) -> Any:
        value = node.attribute
        match node.op:
            case 'eager':
                raise CoreTypeError('cannot save a program that contains an eager computation', node.where)
            case 'parameter' | 'sequence':
                return _encode_type(value)
            case 'literal' if isinstance(value[1], torch.Tensor):
                offset, self.tensor_bytes = self.tensor_bytes, self.tensor_bytes + value[1].nbytes
                if value[1].numel():
                    self.tensors.append(raw_bytes(value[1].resolve_conj()).numpy().data)
                return [_encode_type(value[0]), offset]
            case 'literal':
                return [_encode_type(value[0]), str(value[1]) if isinstance(value[1], Placement) else value[1]]
            case 'struct':
                return [value[0], _CONTAINER_NAMES.get(value[1], 'struct')]
            case 'kernel':
                return _encode_kernel(node)
            case 'function':
                for inner in filter(None, (value.parameter, *value.body)):
                    self.add(inner)
                ends = [value.parameter and self._numbers[value.parameter], self._numbers[value.result]]
                return [value.name, value.arguments, value.local, self._scope(value.scope), *ends]
        return value.value if isinstance(value, Placement) else value


def _must(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _index(value: Any, limit: int) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f'{brief(value, 40)} is not a number from 0 to {limit - 1}')
    return value


def _text(value: Any) -> str:
    _must(type(value) is str and value.isprintable(), 'a name is not printable text')
    return value


def _layout(names: Any, container: Any) -> tuple[tuple[str | None, ...], type | None]:
    _must(type(names) is list and all(isinstance(name, str | None) for name in names), 'a field name is not text')
    return tuple(names), _CONTAINERS[container]


def _decode_type(data: Any, depth: int = 1) -> Any:
    _must(depth <= MAX_TYPE_DEPTH, f'a type nests more than {MAX_TYPE_DEPTH} deep')
    match data:
        case ['tensor', str(dtype), list(shape)]:
            _must(len(shape) <= MAX_RANK, f'a tensor has more than {MAX_RANK} axes')
            return TensorType(DTYPES[dtype], [size if size is None else _index(size, 2**63) for size in shape])
        case ['struct', names, container, list(parts)]:
            names, container = _layout(names, container)
            return StructType(zip(names, (_decode_type(part, depth + 1) for part in parts), strict=True), container)
        case ['federated', placement, bool(all_equal), member]:
            return FederatedType(_decode_type(member, depth + 1), Placement(placement), all_equal)
        case ['sequence', element]:
            return SequenceType(_decode_type(element, depth + 1))
        case ['function', *parameter, result] if len(parameter) < 2:
            return FunctionType(
                _decode_type(parameter[0], depth + 1) if parameter else None, _decode_type(result, depth + 1)
            )
        case ['placement']:
            return PlacementType()
    raise ValueError('a type is malformed')


def _decode_argument(data: Any, slots: int, in_list: bool = False) -> Any:
    match data:
        case {'slot': index}:
            return Slot(_index(index, slots))
        case {'float': str(text)}:
            return float(text)
        case {'complex': str(text)}:
            return complex(text)
        case {'dtype': name} if name != 'str':
            return DTYPES[name]
        case {'layout': name}:
            return _LAYOUTS[name]
        case list() if not in_list:
            return [_decode_argument(item, slots, in_list=True) for item in data]
    _must(isinstance(data, int | float | str | None), 'an argument of an operator is malformed')
    return data


class Decoder:
    """Any fault in the input raises a built-in exception or a ``CoreTypeError``.

    ``fetch(size)`` gives the next ``size`` of the constants' ``tensor_bytes`` bytes, as a new uint8 tensor.
    """

    def __init__(self, tensor_bytes: int, fetch: Callable[[int], torch.Tensor]) -> None:
        self._tensor_bytes, self._fetch = tensor_bytes, fetch
        self._offset = 0
        self._nodes: list[Node] = []
        self._scopes: dict[Any, Any] = collections.defaultdict(object, {None: None})
        self._closed: set[Any] = {None}
        self._parts = 0

    def decode(self, entries: list[Any]) -> Node:
        _must(0 < len(entries) <= MAX_NODES, f'a program may have 1 to {MAX_NODES} nodes')
        steps = (step for entry in entries if entry['op'] == 'kernel' for step in entry['attribute']['steps'])
        results = sum(max(1, operator.index(step[3])) for step in steps)
        _must(results <= MAX_STEPS, f'the tensor operations of a program may have {MAX_STEPS} results at most')
        for entry in entries:
            self._nodes.append(self._node(entry))
        root = self._nodes[-1]
        _must(root.op == 'function' and not root.inputs, 'the last node is not a self-contained function')
        return root

    def _earlier(self, index: Any) -> Node:
        return self._nodes[_index(index, len(self._nodes))]

    def _node(self, entry: dict[str, Any]) -> Node:
        op, scope = entry['op'], self._scopes[entry['scope']]
        _must(op in OPERATIONS and op != 'eager', f'the operation {brief(repr(op), 60)} is not allowed')
        attribute = self._attribute(op, entry['attribute'])
        inputs = attribute.captures if op == 'function' else [self._earlier(index) for index in entry['inputs']]
        is_constant = op == 'literal' or (op == 'function' and not inputs)
        _must(scope is None if is_constant else scope not in self._closed, 'a node lies outside its function')
        self._parts += sum(source.type.total_parts for source in inputs if op != 'select' or type(attribute) is tuple)
        _must(self._parts <= MAX_TYPE_PARTS, f'the types to check have more than {MAX_TYPE_PARTS} parts')
        return Node(op, inputs, attribute, infer(op, inputs, attribute), scope, _text(entry['where']))

    def _attribute(self, op: str, data: Any) -> Any:
        match op:
            case 'parameter' | 'sequence':
                return _decode_type(data)
            case 'literal':
                return self._literal(_decode_type(data[0]), data[1])
            case 'struct':
                return _layout(*data)
            case 'select':
                return tuple(_index(index, 2**31) for index in data) if type(data) is list else _index(data, 2**31)
            case 'kernel':
                return self._kernel(data)
            case 'function':
                return self._function(*data)
            case 'federated_value' | 'federated_eval':
                return Placement(data)
        return None

    def _literal(self, type_: Any, data: Any) -> tuple[Type, Any]:
        if isinstance(type_, PlacementType):
            return type_, Placement(data)
        if type_.dtype is str:
            return type_, read_tensor(type_, data, 'a constant')
        start, self._offset = self._offset, self._offset + math.prod(type_.shape) * type_.dtype.itemsize
        _must(data == start and self._offset <= self._tensor_bytes, 'a constant lies outside its place in the file')
        if start == self._offset:
            return type_, torch.empty(type_.shape, dtype=type_.dtype, device='cpu')
        raw = self._fetch(self._offset - start)
        return type_, (raw != 0 if type_.dtype is torch.bool else raw.view(type_.dtype)).reshape(type_.shape)

    def _kernel(self, data: dict[str, Any]) -> Kernel:
        takes, gives = ([_decode_type(type_) for type_ in data[key]] for key in ('takes', 'gives'))
        _must(all(isinstance(item, TensorType) and item.dtype is not str for item in takes + gives), 'not a tensor')
        slots, steps = len(takes), []
        for op, args, options, count, gradient in data['steps']:
            _must(is_allowed(op), f'the operator {brief(repr(op), 60)} is not allowed')
            args = tuple(_decode_argument(argument, slots) for argument in args)
            options = {_text(name): _decode_argument(value, slots) for name, value in options.items()}
            steps.append(
                Step(op, args, options, tuple(range(slots, slots + _index(count, MAX_STEPS))), _index(gradient, 3))
            )
            slots += count
        outputs = [_index(index, slots) for index in data['outputs']]
        _must(len(outputs) == len(gives), 'a kernel has the wrong number of outputs')
        return Kernel(takes, steps, outputs, gives, _index(data['working_bytes'], 2**63))

    def _function(self, name: Any, arguments: Any, local: Any, number: Any, parameter: Any, result: Any) -> Function:
        scope = self._scopes[number]
        _must(scope not in self._closed, 'two functions share a body')
        self._closed.add(scope)
        start = None if parameter is None else self._earlier(parameter)
        _must(start is None or (start.op == 'parameter' and start.scope is scope), 'a parameter is misplaced')
        function = Function(_text(name), tuple(map(_text, arguments)), bool(local), scope, start, self._earlier(result))
        _must(all(node.op != 'parameter' for node in function.body), 'a function has two parameters')
        _must(not (function.local and function.involves_placement), 'a local function uses placed values')
        return function
