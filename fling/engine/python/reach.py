"""The objects that some code can get at, found by following the names that it uses."""

import abc
import builtins
import collections
import dataclasses
import enum
import functools
import gc
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from easydict import EasyDict
from torch import Tensor, nn

from fling.engine.modules import SharedBase
from fling.engine.python import known, snapshot
from fling.engine.python.bytecode import Chain
from fling.engine.python.snapshot import ATOMS, MISSING, Snapshot, is_atom
from fling.utils.overriding import default_attribute

_MAX_ITEMS = 10**6
MODULE_TABLES = frozenset(vars(nn.Module()))
_READ_NO_ATTRIBUTES = (object, abc.ABC, nn.Module, dict, types.SimpleNamespace)
_BARE_CONTAINERS = frozenset({*known.CONTAINERS, collections.OrderedDict, SharedBase})
_METHOD_WRAPPERS = (staticmethod, classmethod, types.MethodType)
_OF_A_TYPE = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_FIELD_OF_A_TUPLE = type(vars(inspect.Arguments)['args'])
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType, _FIELD_OF_A_TUPLE)
_BOUND_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType)


class Spent(Tensor):
    """Takes the place of a tensor that the code is not to use. It has no state."""


class Reach:
    """Takes a snapshot of each object before the code can touch it.

    A container's items are all within reach at once. An object's attribute is within reach once the code has named it,
    and a function's closure once the function is called. ``unknown(label, thing)`` is told of whatever is neither pure
    nor possible to copy.
    """

    def __init__(self, unknown: Callable[[str, Any], None]) -> None:
        self.snapshot = Snapshot()
        self.names: set[str] = set()
        self.seen: dict[int, Any] = {}
        self.inputs: set[int] = set()
        """Tensors whose values somebody else keeps track of."""
        self._unknown = unknown
        self._labels: dict[int, str] = {}
        self._waiting: dict[Any, list[tuple[str, Any]]] = collections.defaultdict(list)  # by name, or by code
        self._members: dict[int, list[tuple[str, Any]]] = {}
        self._modules: list[tuple[str, types.ModuleType]] = []
        self._variables: set[tuple[int, str]] = set()
        self._functions: set[types.CodeType] = set()
        self._entered: set[types.CodeType] = set()
        self._opened: set[int] = set()
        self._queue: collections.deque[tuple[str, Any]] = collections.deque()
        self._busy = False

    def add(self, label: str, thing: Any) -> None:
        """Bring an object within reach."""
        self._queue.append((label, thing))
        if self._busy:  # a loop rather than recursion, for long linked lists
            return
        self._busy = True
        try:
            while self._queue:
                label, thing = self._queue.popleft()
                if id(thing) in self.seen:
                    if self._labels.get(id(thing)) != label:
                        self.snapshot.reached_again.add(id(thing))
                elif thing is not MISSING and not is_atom(thing):
                    self.seen[id(thing)], self._labels[id(thing)] = thing, label
                    self._take(label, thing)
        finally:
            self._busy = False

    def offer(self, name: str, label: str, thing: Any) -> None:
        """Bring an object within reach if the code ever uses that name."""
        if name in self.names:
            self.add(label, thing)
        elif type(thing) not in ATOMS:
            self._waiting[name].append((label, thing))

    def name(self, names: Iterable[str]) -> None:
        """The code uses these as attributes, of objects that cannot be told."""
        for name in [name for name in names if name not in self.names]:
            self.names.add(name)
            for label, thing in self._waiting.pop(name, ()):
                self.add(label, thing)
            for label, module in list(self._modules):
                self._member_of_module(label, module, name)

    def enter(self, code: types.CodeType) -> bool:
        """A function with this code is called. Returns whether any such function is within reach."""
        self._entered.add(code)
        for label, function in self._waiting.pop(code, ()):
            self._closure(label, function)
        return code in self._functions

    def open(self, thing: Any) -> bool:
        """The code may read any attribute of ``thing``, and of what that holds. Returns whether it is within reach."""
        stack = [thing] if id(thing) in self.seen else []
        while stack:
            if id(top := stack.pop()) not in self._opened:
                self._opened.add(id(top))
                for label, member in self._members.get(id(top), ()):
                    self.add(label, member)
                    stack += [] if isinstance(member, type) and isinstance(top, type) else [member]
        return id(thing) in self.seen

    def follow(self, namespace: dict[str, Any], chain: Chain) -> tuple[Any, Chain]:
        """Bring a global within reach. Of a module, that is only the member that the chain names.

        Returns the object, and the attributes that are left of the chain.
        """
        label, *rest = chain
        thing = self._variable(label, namespace, label)
        return self._through_modules(label, vars(builtins).get(label, MISSING) if thing is MISSING else thing, rest)

    def _through_modules(self, label: str, thing: Any, rest: Chain) -> tuple[Any, Chain]:
        while isinstance(thing, types.ModuleType) and rest and self._enters(thing):
            name, *rest = rest
            label, module = f'{label}.{name}', thing
            if known.is_library(module):
                getattr(module, name, None)  # some members are imported on first use
            thing = self._variable(label, vars(module), name)
        self.add(label, thing)
        return thing, rest

    def _variable(self, label: str, namespace: dict[str, Any], name: str) -> Any:
        if (id(namespace), name) not in self._variables:
            self._variables.add((id(namespace), name))
            self.snapshot.add(snapshot.Variable(label, namespace, name))
        return namespace.get(name, MISSING)

    def _enters(self, module: types.ModuleType) -> bool:
        return known.may_be_entered(module) if known.is_library(module) else '__getattr__' not in vars(module)

    def _member_of_module(self, label: str, module: types.ModuleType, name: str) -> None:
        if name in vars(module) or not known.is_library(module) or (module is np and name == 'random'):
            self._through_modules(label, module, [name])

    def _take(self, label: str, thing: Any) -> None:
        kind: Any = type(thing)
        if kind in _BARE_CONTAINERS:
            self._items(label, thing)
        elif issubclass(kind, Tensor):
            self._tensor(label, thing)
        elif kind is types.FunctionType:
            self._function(label, thing)
        elif issubclass(kind, type):
            self._class(label, thing)
        elif issubclass(kind, types.ModuleType):
            self._module(label, thing)
        elif issubclass(kind, np.ndarray) and not thing.dtype.hasobject:
            self.snapshot.add(snapshot.Array(label, thing))
        elif (parts := _parts_of(thing)) is not None:
            self._hold(thing, [(label, part) for part in parts])
        elif known.is_transparent(kind) and self._may_look_into(kind):
            self._instance(label, thing)
        elif not (callable(thing) and known.is_pure(thing)):
            self._unknown(label, thing)

    def _may_look_into(self, kind: type) -> bool:
        """A library's object may have methods that do more than change it, as a logger's or a path's do."""
        return _has_pure_bases(kind)

    def _hold(self, thing: Any, members: list[tuple[str, Any]]) -> None:
        self._members.setdefault(id(thing), []).extend(members)
        for label, member in members:
            self.add(label, member)

    def _tensor(self, label: str, tensor: Tensor) -> None:
        if isinstance(tensor, Spent):
            return
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return self._unknown(label, tensor)
        self.snapshot.add(snapshot.Flags(label, tensor))
        if id(tensor) not in self.inputs:
            self.snapshot.add(snapshot.Values(label, tensor))
        self._attributes(label, tensor, snapshot.Attributes)

    def _function(self, label: str, function: types.FunctionType) -> None:
        if known.is_library(function):
            if known.is_plain_decorator(function):
                self.add(label, vars(function)['__wrapped__'])
            elif not known.is_pure(function):
                self._unknown(label, function)
            return
        self._functions.add(function.__code__)
        self._attributes(label, function, snapshot.Attributes)
        if function.__code__ in self._entered:
            self._closure(label, function)
        else:
            self._waiting[function.__code__].append((label, function))

    def _closure(self, label: str, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.snapshot.add(copy := snapshot.Cell(name, cell))
            self.add(name, copy.before)
        code, defaults = function.__code__, function.__defaults__ or ()
        by_name = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        for name, default in (*by_name, *(function.__kwdefaults__ or {}).items()):
            self.add(name, default)

    def _class(self, label: str, kind: type) -> None:
        if known.is_library(kind):
            if not known.is_pure(kind):
                self._unknown(label, kind)
            return
        self.snapshot.add(snapshot.ClassAttributes(kind))
        members = self._members.setdefault(id(kind), [])
        for name, member in vars(kind).items():
            label, method = f'{kind.__name__}.{name}', _is_method(member)
            if name == '__repr__' and method and known.is_library(member):  # dataclass's guard against recursion
                self.add(label, inspect.unwrap(member))
            elif method:  # it may be called without being named, as `forward` and `__len__` are
                self.add(label, member)
            elif not name.startswith(('__', '_abc_')):
                members.append((label, member))
                self.offer(name, label, member)
        for base in kind.__bases__:
            self.add(base.__name__, None if known.is_library(base) else base)

    def _module(self, label: str, module: types.ModuleType) -> None:
        if not self._enters(module):
            return self._unknown(label, module)
        self._modules.append((label, module))
        if not known.is_library(module):
            self._members[id(module)] = [(f'{label}.{k}', x) for k, x in vars(module).items() if not k.startswith('__')]
        for name in list(self.names):
            self._member_of_module(label, module, name)

    def _items(self, label: str, container: Any) -> None:
        if len(container) > _MAX_ITEMS:
            return self._unknown(label, container)
        if not isinstance(container, tuple | frozenset):
            self.snapshot.add(snapshot.Items(label, container))
        if len(container) and not isinstance(container, EasyDict):  # A config's items count as attributes.
            items = [*container, *container.values()] if isinstance(container, dict) else container
            self._hold(container, [(label, item) for item in items if type(item) not in ATOMS])

    def _instance(self, label: str, thing: Any) -> None:
        kind: Any = type(thing)
        if isinstance(thing, known.CONTAINERS):
            self._items(label, thing)
        if isinstance(thing, collections.defaultdict):
            self.add(label, thing.default_factory)
        self._hold(thing, [(label, base) for base in _traced_bases(kind)])
        if hasattr(thing, '__dict__'):
            self._attributes(kind.__name__ if isinstance(thing, nn.Module) else label, thing, self._copier(thing))

    def _copier(self, thing: Any) -> type[snapshot.Attributes]:
        return snapshot.Attributes

    def _attributes(self, label: str, thing: Any, copier: type[snapshot.Attributes]) -> None:
        """Library code is not traced, so the attributes that it may read count as named."""
        self.snapshot.add(copier(label, vars(thing)))
        is_module, by_library = isinstance(thing, nn.Module), _is_read_by_library(thing.__class__)
        members = self._members.setdefault(id(thing), [])
        for name, member in vars(thing).items():
            if type(member) not in ATOMS:
                members.append((f'{label}.{name}', member))
                if by_library or (is_module and (name in MODULE_TABLES or name.endswith(('forward', '_impl')))):
                    self.add(*members[-1])
                else:
                    self.offer(name, *members[-1])


@functools.lru_cache(maxsize=1024)
def _traced_bases(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not known.is_library(base))


@functools.lru_cache(maxsize=1024)
def _has_pure_bases(kind: type) -> bool:
    return all(base in _traced_bases(kind) or known.is_pure(base) for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _is_read_by_library(kind: type) -> bool:
    return any(base not in _READ_NO_ATTRIBUTES and known.is_library(base) for base in kind.__mro__)


def _is_traced(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and not known.is_library(inspect.unwrap(thing))


def _is_method(member: Any) -> bool:
    """Whether a class's member is code that would be traced."""
    parts = _parts_of(member) if isinstance(member, staticmethod | classmethod | property) else [member]
    return any(map(_is_traced, parts or ()))


def _is_frozen(instance: Any) -> bool:
    return instance.__dataclass_params__.frozen


def _parts_of(thing: Any) -> list[Any] | None:
    """What an object consists of, if it has no other state and cannot be changed."""
    if isinstance(thing, _METHOD_WRAPPERS):
        owner, function = getattr(thing, '__self__', None), thing.__func__
        return [owner, function if owner is None or _is_traced(function) else None]
    if isinstance(thing, property):
        return [thing.fget, thing.fset, thing.fdel]
    if isinstance(thing, functools.cached_property | default_attribute):
        return [thing.func]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, enum.Enum):
        return [x for x in vars(thing).values() if x is not type(thing)]
    if type(thing) is types.MappingProxyType:
        return gc.get_referents(thing)
    if dataclasses.is_dataclass(thing) and not hasattr(thing, '__dict__') and _is_frozen(thing):
        return [type(thing), *(getattr(thing, field.name) for field in dataclasses.fields(thing))]
    if type(thing) is weakref.ref:
        return [thing()]
    if isinstance(thing, _OF_A_TYPE):
        return [None if issubclass(Tensor, thing.__objclass__) else thing.__objclass__]
    if isinstance(thing, _BOUND_IN_C) and not isinstance(thing.__self__, types.ModuleType | None):
        return None if type(thing.__self__).__module__.startswith('pybind11') else [thing.__self__]
    return [] if isinstance(thing, _DESCRIPTORS) else None
