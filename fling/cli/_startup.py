"""A quicker start and end for commands that import torch."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """A block whose objects stay for good, such as imports, so the garbage collector never looks through them.

    For torch's, that would take a tenth of the import, 100 ms at each later full collection, and 0.4 s at the exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
