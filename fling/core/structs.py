"""Structs as Python sees them: the containers that count as one, and the one that local bodies receive."""

import collections
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fling.core.errors import CoreTypeError
from fling.core.types import StructType
from fling.utils.torch_internals import register_pytree_node
from fling.utils.weights import Weights

Names = tuple[str | None, ...]


def position(names: Names, key: Any, missing: type[Exception] = KeyError) -> int:
    """The index of the field that a name or an integer stands for."""
    if isinstance(key, str):
        if key not in names:
            valid = ', '.join(name for name in names if name is not None) or 'unnamed'
            raise missing(f'no field named {key!r}; the fields are {valid}')
        return names.index(key)
    if not -len(names) <= operator.index(key) < len(names):
        raise IndexError(f'no field {key} in a struct of {len(names)} fields')
    return operator.index(key) % len(names)


class Struct:
    """Fields by attribute, name or position. It unpacks like a tuple, and ``torch.func`` transforms look inside it.

    ``keys()``, ``values()`` and ``items()`` work as on a dict, so ``dict(struct)`` does, unless a field has that name.
    """

    __slots__ = ('_names', '_values')

    def __init__(self, values: Iterable[Any], names: Names) -> None:
        self._values = tuple(values)
        self._names = names

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__') or name in Struct.__slots__:
            raise AttributeError(name)
        if name in ('keys', 'values', 'items') and name not in self._names and None not in self._names:
            return getattr(dict(zip(self._names, self._values, strict=True)), name)
        return self._values[position(self._names, name, AttributeError)]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return Struct(self._values[key], self._names[key])
        return self._values[position(self._names, key)]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        pairs = zip(self._names, self._values, strict=True)
        return f'Struct({", ".join(repr(value) if name is None else f"{name}={value!r}" for name, value in pairs)})'


register_pytree_node(Struct, lambda struct: (list(struct), struct._names), Struct)


def fields_of(value: Any) -> tuple[Names, Sequence[Any], type | None] | None:
    """The names, the values and the container of a Python struct; ``None`` for anything else."""
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) for name in value):
            raise CoreTypeError(f'the fields of a struct are named by strings, got the keys {list(value)[:5]}')
        kept = type(value) in (collections.OrderedDict, Weights)
        return tuple(value), list(value.values()), type(value) if kept else dict
    if isinstance(value, tuple) and hasattr(value, '_fields'):
        return value._fields, value, type(value)
    if isinstance(value, list | tuple):
        return (None,) * len(value), value, list if isinstance(value, list) else tuple
    if isinstance(value, Struct):
        return value._names, value._values, None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple(field.name for field in dataclasses.fields(value) if field.init)
        return names, [getattr(value, name) for name in names], type(value)
    return None


def in_order(names: Names, values: Sequence[Any], target: StructType) -> Sequence[Any] | None:
    """The values in the order of the target's fields, by name if all have one; ``None`` if they cannot be matched."""
    if len(names) != len(target):
        return None
    if all(name in (None, wanted) for name, wanted in zip(names, target.names, strict=True)):
        return values
    by_name = dict(zip(names, values, strict=True))
    if None in by_name or by_name.keys() != set(target.names):
        return None
    return [by_name[name] for name in target.names]


def build(type_: StructType, values: Sequence[Any]) -> Any:
    """The values in the type's container: by default a dict if every field is named, else a tuple."""
    container = type_.container or (dict if type_.names and None not in type_.names else tuple)
    if container in (list, tuple):
        return container(values)
    if container is Struct:
        return Struct(values, type_.names)
    by_name: dict[Any, Any] = dict(zip(type_.names, values, strict=True))
    return container(by_name) if container in (dict, collections.OrderedDict, Weights) else container(**by_name)
