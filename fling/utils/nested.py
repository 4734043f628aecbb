"""Nested dicts by their dotted keys."""

from collections.abc import Mapping
from typing import Any

from fling.utils.errors import ConfigError


def flatten(config: Mapping[str, Any], prefix: str = '') -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f'{prefix}{key}.') if isinstance(value, Mapping) else {f'{prefix}{key}': value}
    return flat


def check_config_kept(before: Mapping[str, Any], args: Mapping[str, Any], culprit: str) -> None:
    """``before`` is what ``flatten`` made of ``args`` earlier."""
    now = flatten(args)
    for key in now.keys() | before.keys():
        if now.get(key) is not before.get(key) and repr(now.get(key)) != repr(before.get(key)):
            raise ConfigError(
                f'{key}: {culprit} changed this during the run, which neither workers nor checkpoints would see; '
                "keep such a value on self, and send it to clients with the group's message hook"
            )
