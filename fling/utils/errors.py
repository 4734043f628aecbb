"""Errors that name a cause the user can fix. The command line prints them as one line."""

import difflib
import errno
import importlib
from collections.abc import Iterable
from types import ModuleType

from fling.utils.extras import EXTRAS

_SYNONYMS = dict.fromkeys(('mean', 'average', 'weighted_mean', 'fedavg'), 'avg')


class FlingError(Exception):
    """A mistake in a config, a file or the environment, as opposed to a bug."""


class ConfigError(FlingError, ValueError):
    """A setting is wrong, unknown, or does not fit another."""


class DataError(FlingError, ValueError):
    """A file is missing, damaged or ambiguous."""


class DivergedError(FlingError, ArithmeticError):
    """Training produced NaN or infinity."""


class Stopped(KeyboardInterrupt):
    """A signal such as SIGTERM is ending the process. Its number is the one argument."""


def full_disk(error: BaseException | None) -> str | None:
    """The system's words, if a lack of room lies behind an error. Libraries wrap that in errors of their own."""
    while error is not None and not isinstance(error, FlingError):
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error.strerror
        if getattr(error, 'sqlite_errorname', '') in ('SQLITE_FULL', 'SQLITE_IOERR_WRITE', 'SQLITE_IOERR_FSYNC'):
            return str(error)
        error = error.__context__
    return None


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to be part of one of ours."""
    text = str(error).rpartition('DefaultCPUAllocator: ')[2].strip() or type(error).__name__
    return text.splitlines()[0][:200]


def shortage(error: BaseException) -> FlingError | None:
    """One line in place of an error that says that the disk is full or the memory used up."""
    if words := full_disk(error):
        return FlingError(f'cannot write {getattr(error, "filename", None) or "to the disk"}: {words}')
    by_torch = type(error).__name__ == 'OutOfMemoryError' or 'DefaultCPUAllocator' in str(error)
    by_system = isinstance(error, MemoryError) or getattr(error, 'errno', None) == errno.ENOMEM
    if by_system or (by_torch and isinstance(error, RuntimeError)):
        return FlingError(
            f'out of memory{f" ({first_line(error):.120})" * bool(str(error))}; '
            'lower learn.batch_size, client.sample_rate or launcher.num_proc, or use a smaller model'
        )
    return None


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid choice, or else the choices themselves."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    word = str(wrong).lower()
    nearest = difflib.get_close_matches(_SYNONYMS[word] if _SYNONYMS.get(word) in by_lower else word, by_lower, n=1)
    if nearest:
        return f'did you mean {by_lower[nearest[0]]!r}?'
    return f'choose from {", ".join(by_lower.values())}' if by_lower else 'there is nothing to choose here'


def need(module: str, extra: str) -> ModuleType:
    """Import a module that one of fling's extras brings, or say how to install it, however fling was installed."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = ' '.join(['pip install', *(f'"{package}"' for package in EXTRAS[extra])])
        raise FlingError(f"{error.name} is not installed; for fling's extra [{extra}], run: {command}") from None
