"""The attributes of ``self`` that step hooks read. Clients can share a recording only if theirs are equal."""

import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from easydict import EasyDict
from torch import nn

from fling.engine.python import known
from fling.engine.python.snapshot import MISSING
from fling.utils.lazy import from_config

SETTINGS = ('args', 'options', 'criterion', 'task', '_scorer')
"""These may hold any object. It is then the object itself that must be the same."""


class Other(NamedTuple):
    """Something in an attribute that cannot be compared by value, and the nearest key above it."""

    key: str
    thing: Any


def value_of(client: Any, name: str) -> Any:
    """What the client itself holds under that name, or ``MISSING``."""
    own = getattr(client, '__dict__', {})
    return (
        getattr(client, name) if name not in own and _is_from_config(client.__class__, name) else own.get(name, MISSING)
    )


@functools.lru_cache(maxsize=1024)
def _is_from_config(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), from_config)


def fingerprint(value: Any, others: list[Other] | None = None, key: str = '', depth: int = 20) -> Any:
    """Equal for equal plain data, and for equal modules without tensors, such as losses.

    Anything else counts by its identity, and is added to ``others``.
    """
    kind = type(value)
    if value is MISSING or known.is_atom(value):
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


def is_code(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType | types.BuiltinFunctionType | type)
