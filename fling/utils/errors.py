"""Errors that name a cause the user can fix. The command line prints them as one line."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_SYNONYMS = dict.fromkeys(('mean', 'average', 'weighted_mean', 'fedavg'), 'avg')


class FlingError(Exception):
    """A mistake in a config, a file or the environment, as opposed to a bug."""


class ConfigError(FlingError, ValueError):
    """A setting is wrong, unknown, or does not fit another."""


class DataError(FlingError, ValueError):
    """A file is missing, damaged or ambiguous."""


class DivergedError(FlingError, ArithmeticError):
    """Training produced NaN or infinity."""


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid choice, or else the choices themselves."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    word = str(wrong).lower()
    nearest = difflib.get_close_matches(_SYNONYMS[word] if _SYNONYMS.get(word) in by_lower else word, by_lower, n=1)
    if nearest:
        return f'did you mean {by_lower[nearest[0]]!r}?'
    return f'choose from {", ".join(by_lower.values())}' if by_lower else 'there is nothing to choose here'


def need(module: str, extra: str) -> ModuleType:
    """Import a module that one of fling's extras brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FlingError(f"{error.name} is not installed; in fling's folder, run: pip install '.[{extra}]'") from None
