"""Finding out how a CSV file was saved: its delimiter, its header line and its decimal mark."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fling.utils.errors import DataError, suggest

_DELIMITERS = ',;\t|'
_MAX_TITLE_LINES = 50
_EITHER = re.compile(r'[-+]?[1-9]\d{0,2}([.,])\d{3}')
_DECIMAL = {
    '.': re.compile(r'[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)\.\d+([eE][-+]?\d+)?'),
    ',': re.compile(r'[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?'),
}


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    lines_before_data: int
    title: str
    """The first text above the header, if any."""
    sample: list[list[str]]
    """The first rows."""


def fold(name: str) -> str:
    """A column's name without the differences that people do not mean: case and spacing."""
    return ' '.join(unicodedata.normalize('NFC', name).replace('_', ' ').split()).casefold()


def _rows(head: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(head, newline=''), delimiter=delimiter)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error:  # Another delimiter's quotes can swallow the rest of the text.
        return


def find_layout(head: str, label: str, delimiter: str | None, where: str) -> Layout:
    """The header is the line that names the ``label`` column among the most others."""
    lines = [
        (sum(map(bool, cells := [cell.strip() for cell in row])), -line, each, cells)
        for each in delimiter or _DELIMITERS
        if each in head or each == (delimiter or ',')
        for line, row in itertools.islice(_rows(head, each), _MAX_TITLE_LINES)
    ]
    if not any(filled for filled, *_ in lines):
        raise DataError(f'{where}: the file is empty')
    lines.sort(reverse=True)
    header = next((line for line in lines if line[0] > 1 and fold(label) in map(fold, line[3])), None)
    if header is None:
        filled, _, _, widest = lines[0]
        if filled < 2:
            raise DataError(
                f'{where}: found only one column; if its delimiter is not one of , ; | or tab, set data.delimiter'
            )
        raise DataError(f'data.label_column: {where} has no column {label!r}; {suggest(label, widest[:30])}')
    _, line, delimiter, names = header
    rows = list(_rows(head, delimiter))
    title = next((cell.strip() for number, row in rows if number < -line for cell in row if cell.strip()), '')
    return Layout(delimiter, names, -line, title, [row for number, row in rows if number > -line])


def find_decimal(cells: Iterable[str], delimiter: str, where: str) -> str | None:
    """The decimal mark that ``cells`` prove, or ``None``. One that could as well separate thousands is refused."""
    cells = list(cells)
    text = ''.join(cells)
    marks = [mark for mark in _DECIMAL if mark in text]
    votes = {}
    for mark in marks:
        proofs = itertools.filterfalse(_EITHER.fullmatch, filter(_DECIMAL[mark].fullmatch, map(str.strip, cells)))
        votes[mark] = len(list(itertools.islice(proofs, None if len(marks) > 1 else 1)))
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    for cell in filter(_EITHER.fullmatch, map(str.strip, cells) if marks else ()):
        if ',' in cell or delimiter == ';':
            raise DataError(f"{where}: {cell!r} may have decimals or thousands; set data.decimal to '.' or ','")
    return None
