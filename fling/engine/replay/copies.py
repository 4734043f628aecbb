"""Tells at each call whether a user's module still computes what the run's model does, apart from its weights."""

import contextlib
import types
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fling.engine.modules import all_tensors, parts_of_copy, same_structure
from fling.engine.python import known, snapshot
from fling.engine.python.snapshot import ATOMS, Copy, is_atom
from fling.engine.trees import Path
from fling.utils.recipes import is_dense

_TABLES = dict, OrderedDict, set


@contextlib.contextmanager
def flipped(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Within it, each has the opposite ``requires_grad``."""
    for x in parameters:
        x.requires_grad_(not x.requires_grad)
    try:
        yield
    finally:
        for x in parameters:
            x.requires_grad_(not x.requires_grad)


def _is_frozen(parameter: Tensor) -> bool:
    """Whether it takes no gradient, but could."""
    return parameter.is_floating_point() and not (parameter.requires_grad or parameter.is_inference())


class Copied:
    """A module as it is now. While ``is_unchanged``, its fields hold. It may have frozen some parameters."""

    def __init__(self, module: nn.Module, template: nn.Module) -> None:
        self.module, self.is_faithful = module, True
        if not (parts := parts_of_copy(module, template)):
            trained = {name for name, x in template.named_parameters() if x.requires_grad}
            with flipped([x for name, x in module.named_parameters() if name in trained and _is_frozen(x)]):
                parts = parts_of_copy(module, template)
                self.is_faithful = bool(parts) or same_structure(module, template)
        named = parts.tensors if parts else all_tensors(module)
        self.tensors: dict[Path, Tensor] = {('weights', name): x for name, x in named.items()}
        self.admitted: dict[Hashable, Any] = {}
        """What has come of admitting each form of call, since it has been as it is."""
        self._layers = list(module.modules())
        self._classes = list(map(type, self._layers))
        self.modes = tuple([layer.training for layer in self._layers])
        self._views: list[Collection[Any]] = []
        self._constants: list[Copy] = []
        if parts:
            tables = [*map(vars, parts.layers), *parts.containers]
            self._views += tables + [x.values() for x in tables if x and isinstance(x, dict)]
        else:
            self.is_faithful &= all(map(is_dense, named.values()))
            self._add(module, set(map(id, named.values())))
        self._holdings = snapshot.Holdings()
        self._holdings.add(self._views)

    def is_unchanged(self) -> bool:
        same = list(map(type, self._layers)) == self._classes and self._holdings.are_as_before()
        return same and not (self._constants and any(each.changed() for each in self._constants))

    def _add(self, thing: Any, seen: set[int]) -> None:
        if id(thing) in seen or isinstance(thing, type | types.BuiltinFunctionType):
            return
        seen.add(id(thing))
        parts: list[Any] = []
        if isinstance(thing, Tensor):
            self.is_faithful = self.is_faithful and is_dense(thing)
            if self.is_faithful:
                self._constants += snapshot.Values('', thing), snapshot.Flags('', thing)
        elif isinstance(thing, types.FunctionType):  # the recording watches what one without a closure reads
            self.is_faithful &= not thing.__closure__ or known.is_library(thing)
        elif not known.is_transparent(thing.__class__):
            self.is_faithful &= is_atom(thing)
        else:
            if (table := getattr(thing, '__dict__', None)) is not None:
                self._views += table.keys(), table.values()
                parts += table.values()
            if isinstance(thing, known.CONTAINERS):
                views = (thing.keys(), thing.values()) if isinstance(thing, dict) else (thing,)
                self._views += views
                parts += views[-1]
        for part in parts:
            if type(part) in _TABLES and not part:
                self._views.append(part)
            elif type(part) not in ATOMS:
                self._add(part, seen)
