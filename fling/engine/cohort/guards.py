"""Catches what a recording would miss: reads of one client's own values, and effects outside tensors.

The step's Python code runs once for a whole cohort. That is right only if it would do the same for every client at
every step, and if nothing is lost by not running it again.
"""

import contextlib
import functools
import inspect
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fling.engine.cohort.graph import flat_results
from fling.engine.modules import same_structure
from fling.utils.streams import seeded

Refuse = Callable[[str], Any]

_MISSING = object()
_SETTINGS = ('options', 'args', 'criterion')
_PLAIN = (bool, int, float, str, type(None), np.number, torch.dtype, torch.device)
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {'_modules'}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_WATCHED = (dict, list, set, nn.Module, FunctionType, *_GENERATORS)
_LIBRARIES = {'torch', 'numpy', 'fling', *sys.stdlib_module_names}
_MAX_WATCHED_ITEMS = 1000
"""Larger containers are compared, but not searched for further containers."""


class Watch:
    """Notices changes to the Python objects that it is shown, and undoes them."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._containers: list[tuple[str, Any, Any]] = []
        self._modules: list[tuple[nn.Module, dict[str, Any]]] = []
        self._globals: list[tuple[str, dict[str, Any], Any]] = []
        self._generators: list[tuple[str, Any, bytes]] = []
        self._cells: list[tuple[str, CellType, Any]] = []

    def add(self, name: str, thing: Any) -> None:
        if not isinstance(thing, _WATCHED) or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if isinstance(thing, FunctionType):
            self._add_function(thing)
        elif isinstance(thing, _GENERATORS):
            source = thing.bit_generator if isinstance(thing, np.random.Generator) else thing
            self._generators.append((name, source, pickle.dumps(source.__getstate__())))
        elif isinstance(thing, nn.Module):
            self._modules.append((thing, dict(vars(thing))))
            for key in vars(thing).keys() - _MODULE_PLUMBING:
                self.add_attribute(f'{type(thing).__name__}.{key}', vars(thing)[key])
            for hook in (type(thing).forward, *thing._forward_hooks.values(), *thing._forward_pre_hooks.values()):
                self.add(name, hook)
        else:
            self._containers.append((name, thing, dict(thing) if isinstance(thing, dict) else list(thing)))
            if len(thing) <= _MAX_WATCHED_ITEMS:
                for item in thing.values() if isinstance(thing, dict) else thing:
                    self.add(name, item)

    def add_attribute(self, name: str, thing: Any) -> None:
        """Something that a model or a client holds. If it is an object of a user's class, its attributes count too."""
        own_class = type(thing).__module__.partition('.')[0] not in _LIBRARIES
        self.add(
            name, getattr(thing, '__dict__', None) if own_class and not isinstance(thing, (*_WATCHED, type)) else thing
        )

    def _add_function(self, function: FunctionType) -> None:
        if (function.__module__ or '').partition('.')[0] in _LIBRARIES:
            return
        for name in function.__code__.co_names:
            if name in function.__globals__:
                self._globals.append((name, function.__globals__, function.__globals__[name]))
                self.add(name, function.__globals__[name])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                self._cells.append((name, cell, cell.cell_contents))
                self.add(name, cell.cell_contents)

    def undo(self) -> list[str]:
        """Put everything back, and name what had changed. A module may keep tensors as it likes."""
        changed = []
        for module, before in self._modules:
            now = vars(module)
            if not _same_items(now, before):
                new = [key for key in now if now[key] is not before.get(key, _MISSING) and not _is_scratch(now[key])]
                changed += [f'{type(module).__name__}.{key}' for key in new]
                now.clear()
                now.update(before)
        for name, container, before in self._containers:
            if not _same_items(container, before):
                changed.append(name)
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        for name, namespace, value in self._globals:
            if namespace.get(name, _MISSING) is not value:
                changed.append(name)
                namespace[name] = value
        for name, cell, value in self._cells:
            if cell.cell_contents is not value:
                changed.append(name)
                cell.cell_contents = value
        for name, source, state in self._generators:
            if pickle.dumps(source.__getstate__()) != state:
                changed.append(name)
                source.__setstate__(pickle.loads(state))
        return sorted(changed)


def _same_items(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        now, before = now.values(), before.values()
    return list(map(id, now)) == list(map(id, before))


def _is_scratch(value: Any) -> bool:
    """Tensors left on a module. If the next step reads them, a second recording differs from the first."""
    return value is not None and all(isinstance(x, Tensor | weakref.ref | None) for x in flat_results(value))


class _OwnValues:
    """Stands for the ``__dict__`` of several clients, and hands out only what is the same in all."""

    def __init__(self, clients: Sequence[Any], watch: Watch, refuse: Refuse, seen: dict[str, Any]) -> None:
        self._dicts = [getattr(client, '__dict__', {}) for client in clients]
        self._watch, self._refuse, self._seen = watch, refuse, seen

    def get(self, name: str, default: Any = None) -> Any:
        first, *others = (own.get(name, default) for own in self._dicts)
        if _is_plain(first):
            self._seen[name] = first
            alike = name != 'client_id' and all(type(x) is type(first) and _is_plain(x) and x == first for x in others)
        elif isinstance(first, nn.Module) and not [*first.parameters(), *first.buffers()]:  # such as a loss
            alike = all(other is first or same_structure(other, first) for other in others)
        else:
            alike = (first is default or name in _SETTINGS) and all(other is first for other in others)
        if not alike:
            self._refuse(f'a step hook reads self.{name}, which may differ between clients; put it in the context')
        self._watch.add_attribute(f'self.{name}', first)
        return first

    def __contains__(self, name: str) -> bool:
        return self.get(name, _MISSING) is not _MISSING

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._refuse(f'a step hook changes self.{name}; keep such state in the context')

    def __getattr__(self, method: str) -> Any:
        self._refuse(f'a step hook uses self.__dict__.{method}')


class _StandIn:
    """Its state is in the instance: a class lives until a full collection, and would keep the recording's tensors."""

    def __init__(self, kind: type, own: _OwnValues) -> None:
        object.__setattr__(self, 'parts', (kind, own))

    def __getattribute__(self, name: str) -> Any:
        kind, own = object.__getattribute__(self, 'parts')
        if name in ('__class__', '__dict__'):  # the first lets super() and isinstance() take it for a client
            return kind if name == '__class__' else own
        value: Any = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)
        if inspect.ismemberdescriptor(value):
            own._refuse(f'a step hook reads self.{name}, a slot')
        if isinstance(value, functools.cached_property):
            return own.get(name, value.func(self))
        if not isinstance(value, property) and name in own:
            return own[name]
        if value is _MISSING:
            if hasattr(kind, '__getattr__'):
                return kind.__getattr__(self, name)
            raise AttributeError(f'{kind.__name__!r} object has no attribute {name!r}')
        own._watch.add_attribute(f'self.{name}', value)
        return value.__get__(self, kind) if hasattr(type(value), '__get__') else value

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        vars(self)[name] = None


def stand_in(clients: Sequence[Any], watch: Watch, refuse: Refuse, seen: dict[str, Any]) -> Any:
    """The ``self`` of the step hooks for all of ``clients``. The plain values that it hands out go into ``seen``."""
    kind = type(clients[0])
    return type(kind.__name__, (_StandIn,), {})(kind, _OwnValues(clients, watch, refuse, seen))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


@contextlib.contextmanager
def only_torch_draws(refuse: Refuse) -> Iterator[None]:
    """Run a block on generators of its own, and refuse it if it uses Python's or NumPy's."""

    def states() -> tuple[Any, ...]:
        _, keys, *position = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), position

    with seeded(0):
        before = states()
        yield
        if states() != before:
            refuse("the step draws from Python's or NumPy's generator; use torch's random functions")
