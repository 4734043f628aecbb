"""Environment variables that a library needs for a while."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def default_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set those that are not set, and unset them again."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
