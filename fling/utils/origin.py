"""Where a class or function was written. ``__module__`` alone does not tell, as anybody may assign it."""

import contextlib
import functools
import importlib.util
import os
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any


def is_defined_in(entry: Any, package: str) -> bool:
    """Whether a function, a class, or the class of another object is the work of this package."""
    if isinstance(entry, MethodType):
        entry = entry.__func__
    if isinstance(entry, FunctionType):
        if entry.__code__.co_filename.startswith(_folder(package)):
            return True
        # Under a decorator of torch's or Python's, such as ``torch.no_grad``, it is the wrapped function that counts.
        decorated = entry.__code__.co_filename.startswith(_decorator_files()) and hasattr(entry, '__wrapped__')
        return decorated and is_defined_in(entry.__wrapped__, package)  # type: ignore[attr-defined]
    if isinstance(entry, BuiltinFunctionType):
        return f'{entry.__module__}.'.startswith(f'{package}.')
    kind = entry if isinstance(entry, type) else type(entry)
    found: Any = sys.modules.get(kind.__module__)
    if not (getattr(found, '__file__', None) or '').startswith(_folder(package)):
        return False
    for name in kind.__qualname__.split('.'):
        found = vars(found).get(name) if hasattr(found, '__dict__') else None
    return found is kind


def is_installed(file: str) -> bool:
    return 'site-packages' in file or 'dist-packages' in file


def is_being_defined_in(entry: Any, frame: FrameType, package: str) -> bool:
    """Whether ``frame`` runs the module of the package that ``entry`` names as its own."""
    own_module = frame.f_globals.get('__name__') == getattr(entry, '__module__', None)
    return own_module and frame.f_code.co_filename.startswith(_folder(package))


@functools.cache
def _folder(package: str) -> str:
    return os.path.join(importlib.util.find_spec(package).submodule_search_locations[0], '')  # type: ignore[union-attr, index]


@functools.cache
def _decorator_files() -> tuple[str, ...]:
    return _folder('torch'), contextlib.__file__
