"""A sheet of an Excel or OpenDocument workbook, read by calamine and handed on as CSV."""

import csv
import io
from pathlib import Path
from typing import Any

from fling.utils.errors import DataError, need, suggest

SHEET_SUFFIXES = ('.xlsx', '.xlsm', '.xlsb', '.xls', '.ods')


def sheet_as_csv(path: Path, name: str | None, decimal: str) -> bytes:
    """The values of the sheet ``name``, or of the only one that has any. A formula gives the value saved with it."""
    with need('python_calamine', 'table').CalamineWorkbook.from_path(path) as book:
        names = book.sheet_names
        if name is not None and name not in names:
            raise DataError(f'data.sheet: {path} has no sheet {name!r}; {suggest(name, names)}')
        sheets = {
            each: book.get_sheet_by_name(each, load_merged_cells=False).to_python()
            for each in (names if name is None else [name])
        }
    filled = {each: rows for each, rows in sheets.items() if rows}
    if len(filled) > 1:
        raise DataError(f'{path}: has the sheets {", ".join(map(repr, filled))}; set data.sheet to one of them')

    def text(cell: Any) -> Any:
        return repr(cell).removesuffix('.0').replace('.', decimal) if isinstance(cell, float) else cell

    file = io.StringIO()
    csv.writer(file).writerows(map(text, row) for rows in filled.values() for row in rows)
    return file.getvalue().encode()
