"""Configs as plain nested dicts: merging, flattening and comparing."""

import json
import os
from collections.abc import Mapping
from typing import Any

from fling.utils.errors import ConfigError
from fling.utils.nested import flatten

MAX_DEPTH = 32


def merge(base: Mapping[str, Any], over: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """``over`` laid on ``base``, section by section. The result shares no dict or list with either."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"a config's dicts may be nested {MAX_DEPTH} deep; does this one contain itself?")
    merged: dict[str, Any] = {}
    for key, value in (*base.items(), *over.items()):
        if not isinstance(key, str) or key in ('items', 'keys'):
            raise ConfigError(
                f"a config's keys are text other than 'items' and 'keys', not {key!r}; use a list of pairs"
            )
        if isinstance(value, Mapping):
            below = merged.get(key)
            value = merge(below if isinstance(below, dict) else {}, value, depth + 1)
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif type(value).__module__ == 'numpy' and getattr(value, 'shape', None) == ():
            value = value.item()
        merged[key] = list(value) if isinstance(value, list) else value
    return merged


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys at which two configs differ, with both values."""
    a, b = flatten(first), flatten(second)
    return {key: (a.get(key), b.get(key)) for key in {**a, **b} if a.get(key) != b.get(key)}


def as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as ``config.json`` holds it. An object that JSON cannot hold leaves only the name of its type."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, 'tolist') else f'<{type(value).__name__}>'

    return json.loads(json.dumps(config, default=plain))


def beyond_json(config: Mapping[str, Any]) -> list[str]:
    """The dotted keys whose values ``as_json`` does not keep: arrays, functions and other objects."""

    def kept(value: Any) -> bool:
        if isinstance(value, list | tuple | Mapping):
            return all(map(kept, value.values() if isinstance(value, Mapping) else value))
        return isinstance(value, str | int | float | None) or getattr(value, 'shape', None) == ()

    return [key for key, value in flatten(config).items() if not kept(value)]
