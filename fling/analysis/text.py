"""Tables as text. Whatever a user has named stays text in the terminal, Markdown, LaTeX and spreadsheets."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fling.utils.errors import ConfigError
from fling.utils.files import replacing

_GREEK = {x: unicodedata.name(x).split()[-1].lower().replace('lamda', 'lambda') for x in 'αβγδεζηθικλμνξπρστυφχψω'}
"""Common in the names of methods, and pdfLaTeX stops at them."""
_LATEX = {
    **{character: f'\\{character}' for character in '&%$#_{}'},
    **{character: f'{{{character}}}' for character in '[]*'},  # after \\ they would be taken for its arguments
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    '`': r'\textasciigrave{}',
    '±': r'$\pm$',
    '–': '--',
    **{letter: f'$\\{name}$' for letter, name in _GREEK.items()},
}


class Text(str):
    """Text that a prompt or a notebook shows as it is, without quotes."""

    __repr__ = str.__str__


def printable(text: object) -> str:
    """One line, with control characters spelt out."""
    line = str(text)
    return line if line.isprintable() else ''.join(x if x.isprintable() else ascii(x)[1:-1] for x in line)


def plural(count: int, noun: str) -> str:
    return f'{count:,} {noun}{"s" * (count != 1)}'


def latex(text: str) -> str:
    return ''.join(_LATEX.get(character, character) for character in printable(text))


def markdown(text: str) -> str:
    return re.sub(r'[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])', r'\\\g<0>', printable(text))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The cells are Markdown already."""
    head, *body = rows
    return '\n'.join(f'| {" | ".join(row)} |' for row in (head, ['---'] * len(head), *body))


def aligned(rows: Sequence[Sequence[str]], right: bool = False) -> list[str]:
    """Lines whose columns line up in a terminal. With ``right``, all but the first column end flush."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(place: int, cell: str) -> str:
        gap = ' ' * (widths[place] - _width(cell))
        return gap + cell if right and place else cell + gap

    return ['  '.join(padded(*item) for item in enumerate(row)).rstrip() for row in cells]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(x) else 1 + (unicodedata.east_asian_width(x) in 'WF') for x in text)


def spreadsheet(rows: Iterable[Sequence[Any]]) -> str:
    """CSV. Text that a spreadsheet would take for a formula gets an apostrophe in front; numbers stay numbers."""

    def safe(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.lstrip().startswith(('=', '+', '-', '@')) + printable(cell)

    file = io.StringIO()
    csv.writer(file, lineterminator='\n').writerows([safe(cell) for cell in row] for row in rows)
    return file.getvalue()


def encoded(name: str, content: str | bytes) -> bytes:
    """Text is UTF-8; a CSV file starts with the byte-order mark without which Excel would misread it."""
    if isinstance(content, bytes):
        return content
    return content.encode('utf-8-sig' if name.lower().endswith('.csv') else 'utf-8')


def write(path: Path, content: str | bytes) -> None:
    """If this fails, as on a full disk, an earlier file stays as it was."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve()) as file:
            file.write(encoded(path.name, content))
    except OSError as error:
        raise ConfigError(f'cannot write {path}: {error.strerror}') from None
