"""Which objects are a part of a model, and which it only refers to."""

import gc
import io
import logging
import threading
import weakref
from abc import ABC
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fling.utils import recipes

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
CALLABLES = (FunctionType, MethodType, BuiltinMethodType, weakref.ref, CellType, *weakref.ProxyTypes)
_HOOK_OWNERS = '_hook_owners'


class Outsider(ABC):  # noqa: B024
    """What a model may refer to, but is never a part of it: code, files, locks, clients. Copies share these."""


for _kind in (type, ModuleType, CodeType, property, io.IOBase, logging.Logger, torch.jit.ScriptFunction):
    Outsider.register(_kind)
for _lock in (threading.Lock(), threading.RLock()):
    Outsider.register(type(_lock))


def adopt_hook_owners(model: nn.Module) -> None:
    """Make each object whose method the model holds a part of the model, so that every copy gets its own."""
    parts = parts_of(model)
    methods = (x for x in reachable(model, CALLABLES) if type(x) is MethodType)
    owners = {id(x.__self__): x.__self__ for x in methods if not isinstance(x.__self__, Outsider)}
    if adopted := [owner for key, owner in owners.items() if key not in parts]:
        vars(model).setdefault(_HOOK_OWNERS, []).extend(adopted)


def reachable(start: Any, stops: tuple[type, ...]) -> Iterator[Any]:
    """Every object that ``start`` holds. Those of the kinds in ``stops`` are given, but not entered."""
    seen, waiting = {}, [start]
    while waiting:
        value = waiting.pop()
        if type(value) in ATOMS or id(value) in seen or isinstance(value, Outsider):
            continue
        seen[id(value)] = value
        yield value
        if not isinstance(value, stops):
            waiting += held_by(value)


def held_by(value: Any) -> Iterable[Any]:
    if type(value) is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if type(value) in weakref.ProxyTypes:
        return (recipes.referent(value),)
    if isinstance(value, Tensor):
        return recipes.extras_of(value).values()
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    if isinstance(value, torch.jit.ScriptModule):
        return *value.children(), *value.parameters(), *value.buffers()
    return () if isinstance(value, RemovableHandle) or recipes.is_compiler(value) else gc.get_referents(value)


def parts_of(model: nn.Module) -> dict[int, Any]:
    """The mutable objects that the model holds other than through functions."""
    return {id(x): x for x in reachable(model, CALLABLES) if not isinstance(x, (tuple, frozenset, *CALLABLES))}
