"""Python functions written line by line, so that walking a program's graph is paid for once and not in every call."""

from collections.abc import Callable, Iterable
from typing import Any


class Script:
    """Lines hold only this package's own text and numbered names. All that a program supplies enters by ``name``."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self._lines = [f'def run({", ".join(parameters)}):']
        self._globals: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        """The name under which the lines find an object."""
        name = f'c{len(self._globals)}'
        self._globals[name] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += lines

    def returning(self, expression: str) -> Callable[..., Any]:
        exec('\n '.join([*self._lines, f'return {expression}']), self._globals)
        return self._globals.pop('run')


def listed(expressions: Iterable[str]) -> str:
    """What stands between the brackets of a tuple, a list or a call."""
    return ''.join(f'{expression}, ' for expression in expressions)


class Prepared(dict[Any, Any]):
    """What has been worked out for running something. It is worked out again in a copy, as it cannot be pickled."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Prepared, ()
