"""From the labels in a user's file to classes or regression targets."""

import html
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fling.dataset.splits import HoldOutOptions, Names
from fling.utils.console import notice
from fling.utils.errors import DataError

_MOST_GUESSED_CLASSES = 1000
GAPS = ('', 'NA', 'N/A', 'n/a', '#N/A', 'NaN', 'nan', 'NULL', 'null', 'None', '?', '-', '--', '.', '<NA>', '\\N')
"""How R, pandas, Excel, Stata, databases and people write a missing value."""
_GAP_LABEL = re.compile(r'na|n/a|n\.a\.?|nan|null|\?+|[–—]|#[a-z/0]+[!?]|#n/a', re.IGNORECASE).fullmatch
_MARKUP = re.compile(r'\x1b\[[\d;]*m|</?(b|i|u|em|strong|span|p|br)/?>|^\*\*(?=\w)|(?<=\w)\*\*$')
_WHOLE = re.compile(r'^([-+]?\d+)[.,]0+$')


class LabelOptions(HoldOutOptions):
    task: str = 'auto'
    """``auto`` takes text and repeated whole numbers as classes, and fractions as regression targets."""
    not_missing: Names | None = None
    """Labels or client ids, such as ``NA`` or ``None``, that are meant as they stand."""


def is_regression(values: np.ndarray, task: str, where: str) -> bool:
    """Whether the numeric labels ``[n]`` are values to predict. It refuses to guess where both readings are likely."""
    if task in ('classification', 'regression'):
        return task == 'regression'
    if values.dtype.kind == 'f' and (values != np.rint(values)).any():
        return True
    kinds = np.unique(values)
    consecutive = kinds[0] in (0, 1) and int(kinds[-1]) - int(kinds[0]) + 1 == len(kinds)
    if len(kinds) > (_MOST_GUESSED_CLASSES if consecutive else 20) or len(kinds) > max(3, len(values) // 2):
        raise DataError(
            f'{where}: {len(kinds):,} different whole numbers may be classes or amounts; '
            "set data.task to 'classification' or 'regression'"
        )
    return False


def number_classes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each label's rank among the distinct ones, and those as text."""
    kinds = np.unique(values)
    whole = kinds.dtype.kind == 'f' and (kinds == np.rint(kinds)).all()
    return np.searchsorted(kinds, values), (kinds.astype(np.int64) if whole else kinds).astype(str)


def gaps_among(labels: Sequence[str] | np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
    """Which of these distinct labels stand for a missing one. A minus does not, beside a plus."""
    meant = {*(options['not_missing'] or ()), *('-' if '+' in list(labels) else '')}
    return np.array([label not in meant and (label in GAPS or bool(_GAP_LABEL(label))) for label in labels], bool)


def gap_advice(label: str) -> str:
    return 'fill it in or remove the row' + (f', or set data.not_missing=[{str(label)!r}]' if label else '')


def plain_spelling(text: str) -> str:
    """Equal for texts that differ only in case, spacing, width, invisible marks, markup or a final ``.`` or ``.0``."""
    spaced = ' '.join(unicodedata.normalize('NFKC', html.unescape(_MARKUP.sub('', text))).casefold().split())
    plain = ''.join(filter(str.isprintable, spaced))
    return _WHOLE.sub(r'\1', plain.removesuffix('.') or plain)


def two_spellings(where: str, first: str, second: str) -> DataError:
    return DataError(
        f'{where} has both {str(first)!r:.60} and {str(second)!r:.60}; '
        "spell them alike, or set data.spellings to 'merge' or 'keep'"
    )


def places_in(known: Sequence[str], texts: Sequence[str] | np.ndarray, spellings: str | None) -> np.ndarray:
    """Each text's place in ``known``, or -1. Unless ``spellings`` is ``keep``, another spelling counts."""
    exact = {text: place for place, text in enumerate(known)}
    plain = {} if spellings == 'keep' else {plain_spelling(text): place for text, place in exact.items()}
    return np.array([exact[x] if x in exact else plain.get(plain_spelling(x), -1) for x in texts], np.int64)


def known_classes(known: Sequence[str], labels: np.ndarray, spellings: str | None, where: str) -> np.ndarray:
    """The distinct ``labels`` as places among classes that were fixed elsewhere."""
    places = places_in(known, labels, spellings)
    if (places < 0).any():
        raise DataError(
            f'{where}: {str(labels[places.argmin()])!r:.60} is none of the classes {list(known)!r:.200}, which the '
            "model's data or the public test split has; mend the label"
        )
    return places


def check_classes(train: np.ndarray, names: Sequence[str] | np.ndarray, where: str) -> None:
    """Refuse a single class, and point out classes that look like a slip."""
    if len(names) < 2:
        raise DataError(f'{where}: there is only one class, {str(names[0])!r}; classification needs at least two')
    unseen = np.flatnonzero(np.bincount(train, minlength=len(names)) == 0)
    if len(unseen):
        notice(f'{where}: {len(unseen)} class(es), such as {str(names[unseen[0]])!r}, have no training samples.')
