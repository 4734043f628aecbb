"""Python values in and out: checking arguments against their types, and handing results back."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.core.checks import expect, mismatch
from fling.core.errors import CoreTypeError, CoreValueError, brief
from fling.core.lanes import Closure, Rows, Stacked, unpack
from fling.core.program import Placeholder
from fling.core.structs import Struct, build, fields_of, in_order
from fling.core.types import (
    DTYPES,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)

_NUMBER_KINDS = {'bool': 'b', 'integer': 'iu', 'floating': 'iuf', 'complex': 'iufc'}
_BUILT_IN = {bool: torch.bool, float: torch.float32, complex: torch.complex64, str: str}
ESCAPED = 'a placeholder is used after its trace has ended; return it from the body, or pass it as an argument'


def infer_type(value: Any) -> Type:
    """The type of a Python value for which none was declared."""
    if isinstance(value, Tensor):
        return TensorType(value.dtype, [size if isinstance(size, int) else None for size in value.shape])
    if isinstance(value, np.ndarray | np.generic):
        return TensorType(value.dtype, value.shape)
    for kind, dtype in _BUILT_IN.items():
        if isinstance(value, kind):
            return TensorType(dtype)
    if isinstance(value, int):
        return TensorType(torch.int32 if -(2**31) <= value < 2**31 else torch.int64)
    if isinstance(value, Placement):
        return PlacementType()
    if isinstance(value, Placeholder):
        raise CoreTypeError(ESCAPED)
    fields = fields_of(value)
    if fields is None:
        raise CoreTypeError(f'expected a tensor, a number, a string or a struct of these, got {brief(repr(value))}')
    return StructType(zip(fields[0], map(infer_type, fields[1]), strict=True), fields[2])


def _refuse(path: str, expected: object, value: Any, hint: str = '') -> CoreTypeError:
    if isinstance(value, Placeholder):
        return CoreTypeError(f'{path}: {ESCAPED}')
    if isinstance(value, Tensor | np.ndarray | np.generic):
        actual = str(value.dtype).removeprefix('torch.') + (str(list(value.shape)).replace(' ', '') * (value.ndim > 0))
    elif isinstance(value, Mapping):
        actual = f'a mapping with the keys {list(value)}'
    elif isinstance(value, list | tuple):
        actual = f'a {type(value).__name__} of length {len(value)}'
    else:
        actual = brief(repr(value), 60)
    return mismatch(path, expected, actual, hint)


def _from_numbers(type_: TensorType, value: Any, path: str, column: bool = False) -> Any:
    try:
        array = np.array(value, object if type_.dtype is str else None)
    except (ValueError, TypeError, RuntimeError):
        raise _refuse(path, type_, value, 'it is not a regular array of numbers') from None
    if not type_.takes_shape(array.shape[1:] if column else array.shape):
        raise _refuse(path, type_, value, f'its shape is {list(array.shape)}' if array.ndim else '')
    if type_.dtype is str and all(isinstance(item, str) for item in array.flat):
        return array.tolist()
    if array.size and array.dtype.kind not in _NUMBER_KINDS.get(type_.category, ''):
        raise _refuse(path, type_, value, 'a Python value takes the declared dtype only if it fits')
    if array.size and type_.category in ('integer', 'floating'):
        limits = (torch.iinfo if type_.category == 'integer' else torch.finfo)(type_.dtype)
        finite = array[np.isfinite(array)] if array.dtype.kind == 'f' else array
        if finite.size and (finite.min().item() < limits.min or finite.max().item() > limits.max):
            raise _refuse(path, type_, value, f'it does not fit between {limits.min} and {limits.max}')
    return torch.tensor(array, dtype=type_.dtype, device='cpu')


def read_tensor(type_: TensorType, value: Any, path: str) -> Any:
    """A CPU tensor of this type, which may share the caller's memory; for ``str``, Python strings."""
    is_array = isinstance(value, np.ndarray | np.generic) and not isinstance(value, float) and type_.dtype is not str
    if is_array and value.dtype.name in DTYPES:
        value = torch.from_numpy(np.require(value, value.dtype.newbyteorder('='), ['C', 'W']))
    elif is_array or isinstance(value, Placeholder | Mapping):
        raise _refuse(path, type_, value)
    if not isinstance(value, Tensor):
        return _from_numbers(type_, value, path)
    if hasattr(value, 'fake_mode'):
        raise CoreTypeError(f'{path}: {ESCAPED}')
    if value.dtype != type_.dtype or not type_.takes_shape(value.shape):
        raise _refuse(path, type_, value, 'arrays must have exactly the declared dtype and shape')
    return value.detach().cpu()


def _read_fields(type_: StructType, value: Any, path: str) -> Sequence[Any]:
    fields = fields_of(value)
    values = fields and in_order(fields[0], fields[1], type_)
    if values is None:
        raise _refuse(path, type_, value)
    return values


class Stream:
    """A sequence whose elements are fetched and converted as they are needed, every time it is read."""

    def __init__(self, source: Any, convert: Callable[[Any, int], Any]) -> None:
        self._source = source
        self._convert = convert

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        elements = source if hasattr(source, '__iter__') else (source[index] for index in range(len(source)))
        return (self._convert(element, index) for index, element in enumerate(elements))


class Reader:
    """Turns Python values into run-time values, and notes how many clients they speak of."""

    num_clients: int | None = None
    _counted_at = ''

    def read(self, type_: Type, value: Any, path: str) -> Any:
        if isinstance(type_, TensorType):
            return read_tensor(type_, value, path)
        if isinstance(type_, StructType):
            fields = zip(type_.parts, _read_fields(type_, value, path), type_.paths, strict=True)
            return tuple([self.read(part, item, path + field) for part, item, field in fields])
        if isinstance(type_, SequenceType):
            return self._read_sequence(type_, value, path)
        if isinstance(type_, FederatedType):
            if not type_.per_client:
                return self.read(type_.member, value, path)
            if not isinstance(value, (list, tuple)):
                raise _refuse(path, type_, value, 'pass a list with one entry per client')
            self.count(len(value), path)
            return self._read_clients(type_.member, value, path)
        if isinstance(type_, FunctionType) and hasattr(type(value), 'node_for'):
            node = value.node_for(type_.parameter)
            expect(path, type_, node.type)
            return Closure(node.attribute)
        if isinstance(type_, PlacementType) and isinstance(value, Placement):
            return value
        raise _refuse(path, type_, value)

    def count(self, number: int, source: str) -> None:
        if self.num_clients not in (None, number):
            raise CoreValueError(f'{self._counted_at} gives {self.num_clients} clients, but {source} gives {number}')
        self.num_clients, self._counted_at = number, source

    def _read_sequence(self, type_: SequenceType, value: Any, path: str) -> Any:
        element = type_.element
        if isinstance(value, list | tuple):
            return [self.read(element, item, f'{path}[{index}]') for index, item in enumerate(value)]
        if isinstance(value, Iterator):
            raise _refuse(path, type_, value, 'an iterator can be read only once, so pass a list or a DataLoader')
        readable = hasattr(value, '__iter__') or (hasattr(value, '__getitem__') and hasattr(value, '__len__'))
        if not readable or isinstance(value, str | bytes | Mapping | Placeholder) or getattr(value, 'ndim', 1) == 0:
            raise _refuse(path, type_, value, 'pass a list or another iterable of elements')
        return Stream(value, lambda item, index: self.read(element, item, f'{path}[{index}]'))

    def _read_clients(self, type_: Type, values: Sequence[Any], path: str) -> Any:
        """Field by field, so that a column of Python numbers becomes a tensor in one step."""
        if isinstance(type_, StructType):
            rows = [_read_fields(type_, value, f'{path} of client {client}') for client, value in enumerate(values)]
            return tuple(
                self._read_clients(part, [row[index] for row in rows], path + type_.paths[index])
                for index, part in enumerate(type_.parts)
            )
        is_scalar = isinstance(type_, TensorType) and type_.dtype is not str and not type_.shape
        if is_scalar and len(values) > 1 and set(map(type, values)) <= {int, float}:
            with contextlib.suppress(TypeError, RuntimeError):  # Reading them one by one tells which is at fault.
                return Stacked(_from_numbers(type_, values, path, column=True))  # type: ignore[arg-type]
        return Rows([self.read(type_, value, f'{path} of client {client}') for client, value in enumerate(values)])


def to_python(type_: Type, value: Any, num_clients: int | None = None, for_body: bool = False) -> Any:
    """A copy of a run-time value for the caller or, with lazy sequences and ``Struct``, for an eager body."""
    if isinstance(type_, TensorType):
        if type_.dtype is str:
            return copy.deepcopy(value)
        return value.clone(memory_format=torch.contiguous_format)
    if isinstance(type_, StructType):
        fields = zip(type_.parts, value, strict=True)
        parts = [to_python(part, item, num_clients, for_body) for part, item in fields]
        return Struct(parts, type_.names) if for_body else build(type_, parts)
    if isinstance(type_, SequenceType):
        if for_body:
            return Stream(value, lambda element, _: to_python(type_.element, element, for_body=True))
        return [to_python(type_.element, element) for element in value]
    if isinstance(type_, FederatedType):
        if type_.per_client:
            return [to_python(type_.member, row) for row in unpack(value, known(num_clients))]
        return to_python(type_.member, value)
    return value.function.name if isinstance(value, Closure) else value


def known(num_clients: int | None) -> int:
    if num_clients is None:
        raise CoreValueError(
            'no argument gives the number of clients; call inside `with fling.core.execution(num_clients=n):`'
        )
    return num_clients
