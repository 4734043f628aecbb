"""Names that are looked up only when somebody asks: a package's exports, and an object's default attributes."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

Value = TypeVar('Value')


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level ``__getattr__`` that finds each name in the module that ``homes`` gives for it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f'module {package!r} has no attribute {name!r}')
        return getattr(importlib.import_module(homes[name]), name)

    return find


class default_attribute(Generic[Value]):
    """Like a read-only ``property``, but a subclass may assign an attribute of its own under that name."""

    def __init__(self, getter: Callable[[Any], Value]) -> None:
        self.func, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        return self if instance is None else self.func(instance)  # type: ignore[return-value]


class from_config(default_attribute[Value]):
    """One that follows from the config alone, so that working it out is no part of a step."""
