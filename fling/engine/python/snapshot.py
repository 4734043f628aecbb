"""Tells whether Python objects have the same state: a ``Snapshot`` over time, a ``fingerprint`` between clients."""

import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import operator
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Set
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from easydict import EasyDict
from isal import isal_zlib
from torch import Tensor, nn

from fling.engine.python import known
from fling.utils import torch_internals
from fling.utils.overriding import from_config

_ATOMS = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, slice),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
ATOMS = frozenset(_ATOMS)
"""Types without state. Two of one type are the same if their ``repr`` is."""
_MORE_ATOMS: tuple[type, ...] = (np.generic, np.dtype, re.Pattern, types.GenericAlias, types.UnionType)
_MORE_ATOMS += (datetime.date, datetime.timedelta, decimal.Decimal, fractions.Fraction, type(torch.__version__))
MISSING: Any = type('Missing', (), {})()
_MAX_COPY_BYTES = 2**24
"""Larger arrays are watched by a checksum, and larger tensors by their count of writes. They cannot be put back."""
_QUICK_SIZE = 2**12


def is_atom(thing: Any) -> bool:
    """Whether it has no state."""
    kind = type(thing)
    if kind in ATOMS or issubclass(kind, _MORE_ATOMS):
        return True
    if isinstance(thing, enum.Enum):
        return all(is_atom(x) or x is kind for x in vars(thing).values())
    return kind.__module__ == 'typing' or (kind.__module__.startswith('torch.') and hasattr(kind, '__members__'))


def same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and type(now) in ATOMS and repr(now) == repr(before))


class Copy(ABC):
    """One object's state. ``label`` is how the code names the object."""

    label: str
    subject: Any = None
    """The container or tensor, if it is of one."""
    size = 0
    restorable = True
    views: tuple[Collection[Any], ...] = ()
    """Live views of all that the object holds, if it has such. While their items stay the same objects, so does it."""

    @abstractmethod
    def changed(self) -> bool: ...

    @abstractmethod
    def restore(self) -> None: ...

    def describe(self) -> str:
        """The name of what has changed."""
        return self.label


class Items(Copy):
    """Of a dict, list, set or deque. The items themselves have copies of their own."""

    def __init__(self, label: str, container: Any) -> None:
        self.label, self.container, self.subject = label, container, container
        self.size, self.before = len(container), self.now()
        self.views = (container.keys(), container.values()) if isinstance(container, dict) else (container,)

    def now(self) -> list[Any]:
        """The keys of a dict, then its values."""
        held = self.container
        return [*held, *held.values()] if isinstance(held, dict) else list(held)

    def changed(self) -> bool:
        if len(self.container) != self.size:
            return True
        now = self.now()
        return not (all(map(operator.is_, now, self.before)) or all(map(same, now, self.before)))

    def restore(self) -> None:
        held = self.container
        kind: Any = next(
            x for x in (collections.OrderedDict, dict, list, set, collections.deque) if isinstance(held, x)
        )
        kind.clear(held)
        if isinstance(held, dict):
            for key, value in self.pairs_before().items():
                kind.__setitem__(held, key, value)
        else:
            (kind.update if kind is set else kind.extend)(held, self.before)

    def pairs_before(self) -> dict[Any, Any]:
        return dict(zip(self.before[: self.size], self.before[self.size :], strict=True))

    def describe(self) -> str:
        if not isinstance(self.container, dict):
            return self.label
        key = next(_differing(self.container, self.pairs_before()), None)
        return self.label if key is None else self._member(key)

    def _member(self, key: Any) -> str:
        return f'{self.label}[{key!r}]'


class Attributes(Items):
    """Of an object's ``__dict__``."""

    def _member(self, key: Any) -> str:
        return f'{self.label}.{key}'


class AttributesButMode(Attributes):
    """Of a module that may be put into training or evaluation mode."""

    def __init__(self, label: str, container: Any) -> None:
        self._mode = container.get('training')
        super().__init__(label, container)

    def now(self) -> list[Any]:
        return [*self.container, *(self.container | {'training': None}).values()]

    def pairs_before(self) -> dict[Any, Any]:
        return super().pairs_before() | {'training': self._mode}


def _differing(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> Iterator[Any]:
    return (key for key in {**before, **now} if not same(now.get(key, MISSING), before.get(key, MISSING)))


class ClassAttributes(Copy):
    """Python itself adds caches to classes, under names with two underscores."""

    def __init__(self, kind: type) -> None:
        self.label, self._kind, self._before = kind.__name__, kind, dict(vars(kind))
        self.views = vars(kind).keys(), vars(kind).values()

    def _names(self) -> list[str]:
        now = vars(self._kind)
        if len(now) == len(self._before) and all(map(operator.is_, now.values(), self._before.values())):
            return []
        return [name for name in _differing(now, self._before) if name in self._before or not name.endswith('__')]

    def changed(self) -> bool:
        return bool(self._names())

    def restore(self) -> None:
        for name in self._names():
            setattr(self._kind, name, self._before[name]) if name in self._before else delattr(self._kind, name)

    def describe(self) -> str:
        return f'{self.label}.{self._names()[0]}'


class Variable(Copy):
    """A global, which need not exist."""

    def __init__(self, label: str, namespace: dict[str, Any], name: str) -> None:
        self.label, self._namespace, self._name, self._before = label, namespace, name, namespace.get(name, MISSING)

    def changed(self) -> bool:
        return not same(self._namespace.get(self._name, MISSING), self._before)

    def restore(self) -> None:
        self._namespace[self._name] = self._before
        if self._before is MISSING:
            del self._namespace[self._name]


class Cell(Copy):
    """A variable of an enclosing function."""

    def __init__(self, label: str, cell: CellType) -> None:
        self.label, self._cell = label, cell
        self.before = self._now()

    def _now(self) -> Any:
        with contextlib.suppress(ValueError):  # not assigned yet
            return self._cell.cell_contents
        return MISSING

    def changed(self) -> bool:
        return not same(self._now(), self.before)

    def restore(self) -> None:
        self._cell.cell_contents = self.before
        if self.before is MISSING:
            del self._cell.cell_contents


class Array(Copy):
    def __init__(self, label: str, array: np.ndarray) -> None:
        self.label, self._array, self.size = label, array, array.size
        self.restorable = array.nbytes <= _MAX_COPY_BYTES
        self._copy, self._before = array.copy() if self.restorable else None, self._digest()

    def _digest(self) -> Any:
        array = self._array
        return array.shape, array.tobytes() if self.size <= _QUICK_SIZE else isal_zlib.crc32(array.ravel('K').view('B'))

    def changed(self) -> bool:
        return self._digest() != self._before

    def restore(self) -> None:
        self._array[...] = self._copy


class Flags(Copy):
    """What a tensor has apart from its values."""

    def __init__(self, label: str, tensor: Tensor) -> None:
        self.label, self._tensor, self.subject = label, tensor, tensor
        self._before = self._now()

    def _now(self) -> tuple[Any, ...]:
        tensor = self._tensor
        return tensor.requires_grad, len(torch_internals.tensor_hooks(tensor)), tensor.is_leaf and tensor.grad is None

    def changed(self) -> bool:
        return self._now() != self._before

    def restore(self) -> None:
        if self._tensor.is_leaf:
            self._tensor.requires_grad_(self._before[0])
            self._tensor.grad = None if self._before[2] else self._tensor.grad


class Values(Copy):
    """Of a dense tensor. Writes through ``.data`` or NumPy are not counted by torch, so small ones are compared."""

    def __init__(self, label: str, tensor: Tensor) -> None:
        self.label, self._tensor, self.size = label, tensor, tensor.numel()
        self.restorable = tensor.nbytes <= _MAX_COPY_BYTES and not tensor.is_meta
        self._copy = tensor.detach().clone() if self.restorable else None
        self._before = self._stamp()

    def _stamp(self) -> tuple[Any, ...]:
        tensor = self._tensor
        writes = None if self.restorable or tensor.is_inference() else torch_internals.version_of(tensor)
        return tensor.shape, tensor.dtype, tensor.device, None if self.restorable else (tensor.data_ptr(), writes)

    def changed(self) -> bool:
        if self._stamp() != self._before:
            return True
        if self._copy is None or torch.equal(self._tensor, self._copy):
            return False
        return not torch.isclose(self._tensor, self._copy, rtol=0, atol=0, equal_nan=True).all()

    def restore(self) -> None:
        assert self._copy is not None
        if self._stamp() == self._before:
            self._tensor.data.copy_(self._copy)
        else:
            self._tensor.data = self._copy.clone()


class Holdings:
    """Whether many containers still hold the very same objects. One pass takes a tenth of asking a copy of each."""

    def __init__(self) -> None:
        self._empty: list[Collection[Any]] = []
        self._views: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []

    def add(self, views: Collection[Collection[Any]]) -> None:
        """``views`` are containers, or live views of them."""
        filled = list(filter(None, views))
        self._empty += itertools.filterfalse(None, views)
        self._views += filled
        self._lengths += map(len, filled)
        self._items += itertools.chain.from_iterable(filled)

    def are_as_before(self) -> bool:
        if any(self._empty) or list(map(len, self._views)) != self._lengths:
            return False
        return all(map(operator.is_, itertools.chain.from_iterable(self._views), self._items))


class Snapshot:
    """The copies of many objects."""

    def __init__(self) -> None:
        self.reached_again: set[int] = set()
        """The ``id`` of each object to which there is more than one way."""
        self._viewed: list[Copy] = []
        self._holdings = Holdings()
        self._small: list[Copy] = []
        self._large: list[Copy] = []

    def add(self, copy: Copy) -> None:
        """``copy`` must have been made just now."""
        if copy.size > _QUICK_SIZE or not copy.views:
            return (self._large if copy.size > _QUICK_SIZE else self._small).append(copy)
        self._viewed.append(copy)
        self._holdings.add(copy.views)

    def apart_from(self, things: Set[int]) -> 'Snapshot':
        """Without the copies of the containers and tensors with these ids. Nothing may have changed."""
        rest = Snapshot()
        for copy in (*self._viewed, *self._small, *self._large):
            if id(copy.subject) not in things:
                rest.add(copy)
        return rest

    def changes(self, large: bool = True) -> list[Copy]:
        """The copies that no longer match their objects. Without ``large``, only those that are quick to compare."""
        as_before = self._holdings.are_as_before()
        suspects = itertools.chain(() if as_before else self._viewed, self._small, self._large if large else ())
        return [copy for copy in suspects if copy.changed()]


class Other(NamedTuple):
    """Something in an attribute that cannot be compared by value, and the nearest key above it."""

    key: str
    thing: Any


def value_of(client: Any, name: str) -> Any:
    """What the client itself holds under that name, or ``MISSING``."""
    held = getattr(client, '__dict__', {}).get(name, MISSING)
    return getattr(client, name) if held is MISSING and _is_from_config(client.__class__, name) else held


@functools.lru_cache(maxsize=1024)
def _is_from_config(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), from_config)


def fingerprint(value: Any, others: list[Other] | None = None, key: str = '', depth: int = 20) -> Any:
    """Equal for equal plain data, and for equal modules without tensors, such as losses.

    Anything else counts by its identity, and is added to ``others``.
    """
    kind = type(value)
    if value is MISSING or is_atom(value):
        return kind, repr(value)
    if depth and isinstance(value, EasyDict):  # a config, which is large and asked for often
        for name, part in value.items() if others is not None else ():
            fingerprint(part, others, name, depth - 1)
        return kind, repr(value)
    if depth and (parts := _parts(value, key)) is not None:
        return kind, tuple([fingerprint(part, others, name, depth - 1) for name, part in parts])
    if others is not None:
        others.append(Other(key, value))
    return id(value)


def _parts(value: Any, key: str) -> Iterator[tuple[str, Any]] | None:
    if isinstance(value, nn.Module):
        return iter([(key, type(value)), (key, vars(value))])
    if isinstance(value, dict) and known.is_transparent(type(value)):
        return ((name if isinstance(name, str) else key, x) for name, item in value.items() for x in (name, item))
    return ((key, item) for item in value) if type(value) in known.CONTAINERS else None
