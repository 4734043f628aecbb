"""Members that a subclass may replace, and finding out whether it has."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar('Value')


def overrides(instance: Any, base: type, *methods: str) -> bool:
    """Whether any of these methods is not the one that ``base`` has."""
    kind = type(instance)
    if not instance.__dict__.keys().isdisjoint(methods):
        return True
    for name in () if kind is base else methods:  # noqa: SIM110 (it runs several times for each client)
        if getattr(kind, name, None) is not getattr(base, name, None):
            return True
    return False


def overridden(kind: type, base: type, *names: str) -> list[str]:
    """Those of ``names`` in which a class differs from ``base``."""
    return [name for name in names if getattr(kind, name) is not getattr(base, name)]


class default_attribute(Generic[Value]):
    """Like a read-only ``property``, but a subclass may assign an attribute of its own under that name."""

    def __init__(self, getter: Callable[[Any], Value]) -> None:
        self.func, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        return self if instance is None else self.func(instance)  # type: ignore[return-value]


class from_config(default_attribute[Value]):
    """One that follows from the config alone, so that working it out is no part of a step."""
