"""From the labels in a user's file to classes or regression targets."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fling.dataset.arrays import distinct
from fling.dataset.splits import HoldOutOptions
from fling.utils.console import notice
from fling.utils.errors import DataError

_MOST_GUESSED_CLASSES = 1000


class LabelOptions(HoldOutOptions):
    task: Literal['auto', 'classification', 'regression'] = 'auto'
    """``auto`` takes text and repeated whole numbers as classes, and fractions as regression targets."""


def is_regression(values: np.ndarray, task: str, where: str) -> bool:
    """Whether the numeric labels ``[n]`` are values to predict. It refuses to guess where both readings are likely."""
    if task != 'auto':
        return task == 'regression'
    if values.dtype.kind == 'f' and (values != np.rint(values)).any():
        return True
    kinds = distinct(values)
    consecutive = kinds[0] in (0, 1) and int(kinds[-1]) - int(kinds[0]) + 1 == len(kinds)
    if len(kinds) > (_MOST_GUESSED_CLASSES if consecutive else 20) or len(kinds) > max(3, len(values) // 2):
        raise DataError(
            f'{where}: {len(kinds):,} different whole numbers may be classes or amounts; '
            "set data.task to 'classification' or 'regression'"
        )
    return False


def number_classes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each label's rank among the distinct ones, and those as text."""
    kinds = distinct(values)
    whole = kinds.dtype.kind == 'f' and (kinds == np.rint(kinds)).all()
    return np.searchsorted(kinds, values), (kinds.astype(np.int64) if whole else kinds).astype(str)


def check_classes(train: np.ndarray, names: Sequence[str] | np.ndarray, where: str) -> None:
    """Refuse a single class, and point out classes that look like a slip."""
    if len(names) < 2:
        raise DataError(f'{where}: there is only one class, {str(names[0])!r}; classification needs at least two')
    unseen = np.flatnonzero(np.bincount(train, minlength=len(names)) == 0)
    if len(unseen):
        notice(f'{where}: {len(unseen)} class(es), such as {str(names[unseen[0]])!r}, have no training samples.')
