"""The types of federated programs. They are immutable and hashable, and ``str`` gives their notation."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from fling.core.errors import CoreTypeError, brief

MAX_TYPE_DEPTH = 32
MAX_TYPE_SIZE = 100_000
TYPICAL_SIZE = 37
"""What a ``?`` counts as where some number is needed. A prime, so that it rarely equals a fixed size by accident."""

_NAMES = 'bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128'
DTYPES: dict[str, Any] = {name: getattr(torch, name) for name in _NAMES.split()} | {'str': str}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_frozen = dataclasses.dataclass(frozen=True, init=False, repr=False)


class Placement(enum.Enum):
    CLIENTS = 'CLIENTS'
    SERVER = 'SERVER'

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


CLIENTS, SERVER = Placement.CLIENTS, Placement.SERVER


class Type:
    """The base of all types."""

    parts: tuple['Type', ...]
    kinds: frozenset[type]
    """The classes of this type and of every type inside it."""
    total_parts: int
    """How many types this one consists of, itself included."""
    _depth: int

    def _build(self, parts: Iterable['Type'], **attributes: Any) -> None:
        parts = tuple(parts)
        depth = 1 + max((part._depth for part in parts), default=0)
        size = 1 + sum(part.total_parts for part in parts)
        if depth > MAX_TYPE_DEPTH or size > MAX_TYPE_SIZE:
            raise CoreTypeError(f'a type may nest {MAX_TYPE_DEPTH} deep and have {MAX_TYPE_SIZE} parts at most')
        kinds = frozenset({type(self)}).union(*(part.kinds for part in parts))
        vars(self).update(attributes, parts=parts, kinds=kinds, _depth=depth, total_parts=size)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self})'

    @property
    def has_placement(self) -> bool:
        return FederatedType in self.kinds

    @functools.cached_property
    def tensor_bytes(self) -> list[int]:
        """The typical size of each tensor in one client's value, or in one element of a sequence."""
        if isinstance(self, TensorType) and self.dtype is not str:
            return [self.dtype.itemsize * math.prod(TYPICAL_SIZE if size is None else size for size in self.shape)]
        return [size for part in self.parts for size in part.tensor_bytes]

    @functools.cached_property
    def leaves(self) -> dict[str, Any]:
        """Every part of nested structs that is not itself a struct, by its path."""
        if not isinstance(self, StructType):
            return {'': self}
        fields = zip(self.paths, self.parts, strict=True)
        return {field + path: leaf for field, part in fields for path, leaf in part.leaves.items()}

    def is_assignable_from(self, source: Any) -> bool:
        """Whether a value of type ``source`` may stand where this type is expected."""
        return first_difference(self, to_type(source)) is None

    def is_equivalent_to(self, other: Any) -> bool:
        return self.is_assignable_from(other) and to_type(other).is_assignable_from(self)


@_frozen
class TensorType(Type):
    """A tensor of known rank. ``None`` in ``shape`` is a size known only at run time, printed as ``?``."""

    dtype: Any
    shape: tuple[int | None, ...]

    def __init__(self, dtype: Any, shape: Iterable[int | None] = ()) -> None:
        if _as_dtype(dtype) is None:
            raise CoreTypeError(f'expected a torch or NumPy dtype among {", ".join(DTYPES)}, got {brief(repr(dtype))}')
        if not _is_shape(shape) or any(size is not None and not 0 <= size < 2**63 for size in shape):
            raise CoreTypeError(f'expected a list of sizes, with None for an unknown one, got {brief(repr(shape))}')
        self._build((), dtype=_as_dtype(dtype), shape=tuple(None if size is None else int(size) for size in shape))

    def __str__(self) -> str:
        sizes = ','.join('?' if size is None else str(size) for size in self.shape)
        return DTYPE_NAMES[self.dtype] + (f'[{sizes}]' if self.shape else '')

    def takes_shape(self, shape: tuple[int | None, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            a is None or a == b for a, b in zip(self.shape, shape, strict=True)
        )

    @property
    def category(self) -> str:
        """One of bool, integer, floating, complex and str."""
        if self.dtype in (str, torch.bool):
            return DTYPE_NAMES[self.dtype]
        return 'floating' if self.dtype.is_floating_point else 'complex' if self.dtype.is_complex else 'integer'


@_frozen
class StructType(Type):
    """Ordered fields, each with or without a name.

    ``container`` is the Python class in which such a value is returned. It plays no part in comparing types.
    """

    fields: tuple[tuple[str | None, Type], ...]
    names: tuple[str | None, ...] = dataclasses.field(compare=False)
    container: type | None = dataclasses.field(compare=False)

    def __init__(self, fields: Any, container: type | None = None) -> None:
        if hasattr(fields, '_asdict'):
            fields = fields._asdict()
        if not isinstance(fields, Iterable):
            raise CoreTypeError(f'expected the fields of a struct, as a dict or a list, got {brief(repr(fields))}')
        pairs = [
            field if _is_named(field) else (None, field)
            for field in (fields.items() if isinstance(fields, Mapping) else fields)
        ]
        names, parts = tuple(name for name, _ in pairs), [to_type(spec) for _, spec in pairs]
        given = [name for name in names if name is not None]
        if len(set(given)) < len(given):
            raise CoreTypeError(f'the names of a struct must be unique, got {brief(given)}')
        self._build(parts, fields=tuple(zip(names, parts, strict=True)), names=names, container=container)

    def __str__(self) -> str:
        return '<' + ','.join(str(part) if name is None else f'{name}={part}' for name, part in self.fields) + '>'

    def __len__(self) -> int:
        return len(self.fields)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: int | str) -> Type:
        return self.parts[self.names.index(key) if isinstance(key, str) else key]

    @functools.cached_property
    def paths(self) -> list[str]:
        """How each field is reached, such as ``.name`` or ``[2]``."""
        return [field_path('', name, index) for index, name in enumerate(self.names)]

    def with_parts(self, parts: Iterable[Type]) -> 'StructType':
        return StructType(zip(self.names, parts, strict=True), self.container)


NamedTupleType = StructType


@_frozen
class SequenceType(Type):
    """Any number of elements, read in order, one at a time."""

    element: Type

    def __init__(self, element: Any) -> None:
        element = to_type(element)
        if element.kinds & {FederatedType, FunctionType, SequenceType}:
            raise CoreTypeError(f'a sequence element must be a tensor or a struct of tensors, got {brief(element)}')
        self._build([element], element=element)

    def __str__(self) -> str:
        return f'{self.element}*'


@_frozen
class FunctionType(Type):
    parameter: Type | None
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        parts = [to_type(result)] if parameter is None else [to_type(parameter), to_type(result)]
        self._build(parts, parameter=None if parameter is None else parts[0], result=parts[-1])

    def __str__(self) -> str:
        return f'({self.parameter or ""} -> {self.result})'


@_frozen
class FederatedType(Type):
    """One ``member`` on each participant of a placement. If ``all_equal``, it is the same on all of them."""

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        member = to_type(member)
        if not isinstance(placement, Placement):
            raise CoreTypeError(f'expected the placement CLIENTS or SERVER, got {brief(repr(placement))}')
        if member.kinds & {FederatedType, FunctionType}:
            raise CoreTypeError(f'expected a member with no placed value or function in it, got {brief(member)}')
        all_equal = placement is SERVER if all_equal is None else bool(all_equal)
        self._build([member], member=member, placement=placement, all_equal=all_equal)

    def __str__(self) -> str:
        return f'{self.member}@{self.placement}' if self.all_equal else f'{{{self.member}}}@{self.placement}'

    @property
    def per_client(self) -> bool:
        return self.placement is CLIENTS and not self.all_equal


@_frozen
class PlacementType(Type):
    def __init__(self) -> None:
        self._build(())

    def __str__(self) -> str:
        return 'placement'


def _as_dtype(spec: Any) -> Any:
    if isinstance(spec, np.dtype) or (isinstance(spec, type) and issubclass(spec, np.generic)):
        return str if np.dtype(spec).kind == 'U' else DTYPES.get(np.dtype(spec).name)
    return spec if (spec is str or isinstance(spec, torch.dtype)) and spec in DTYPE_NAMES else None


def _is_shape(spec: Any) -> bool:
    return isinstance(spec, list | tuple) and all(
        size is None or (isinstance(size, int | np.integer) and not isinstance(size, bool)) for size in spec
    )


def _is_named(field: Any) -> bool:
    return isinstance(field, list | tuple) and len(field) == 2 and isinstance(field[0], str | None)


def to_type(spec: Any) -> Type:
    """A dtype is a scalar, ``(dtype, shape)`` a tensor, a dict or list of pairs a named struct, a list a struct."""
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, list | tuple) and len(spec) == 2 and _as_dtype(spec[0]) is not None and _is_shape(spec[1]):
        return TensorType(*spec)
    if isinstance(spec, Mapping | list | tuple):
        return StructType(spec)
    if _as_dtype(spec) is None:
        raise CoreTypeError(
            f"expected a type such as torch.float32, (torch.float32, [None, 3]) or {{'x': torch.int32}}, "
            f'got {brief(repr(spec))}'
        )
    return TensorType(spec)


def field_path(path: str, name: str | None, index: int) -> str:
    return f'{path}[{index}]' if name is None else f'{path}.{name}' if name.isidentifier() else f'{path}[{name!r}]'


def first_difference(target: Type, source: Type, path: str = '') -> tuple[str, Type, Type] | None:
    """The path and the two parts at which ``source`` first fails to be assignable to ``target``, if it does."""
    inner: list[tuple[Type, Type, str]] = []
    if isinstance(target, TensorType) and isinstance(source, TensorType):
        fits = target.dtype == source.dtype and target.takes_shape(source.shape)
    elif isinstance(target, StructType) and isinstance(source, StructType):
        pairs = list(zip(target.fields, source.fields, strict=False))
        fits = len(target) == len(source) and all(given in (None, name) for (name, _), (given, _) in pairs)
        inner = [(a, b, field_path(path, name, index)) for index, ((name, a), (_, b)) in enumerate(pairs)]
    elif isinstance(target, SequenceType) and isinstance(source, SequenceType):
        fits, inner = True, [(target.element, source.element, path + '[*]')]
    elif isinstance(target, FunctionType) and isinstance(source, FunctionType):
        fits = (target.parameter is None) == (source.parameter is None)
        inner = [(target.result, source.result, path + '(result)')]
        if target.parameter and source.parameter:
            inner.insert(0, (source.parameter, target.parameter, path + '(parameter)'))
    elif isinstance(target, FederatedType) and isinstance(source, FederatedType):
        fits = target.placement is source.placement and (source.all_equal or not target.all_equal)
        inner = [(target.member, source.member, path)]
    else:
        fits = target == source
    if not fits:
        return path, target, source
    return next(filter(None, (first_difference(*pair) for pair in inner)), None)
