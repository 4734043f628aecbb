"""A user's CSV or Parquet table."""

import codecs
import math
import os
import unicodedata
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from fling.dataset.columns import MANY_ROWS, Table, Text
from fling.dataset.labels import LabelOptions, check_classes, is_regression, number_classes
from fling.dataset.splits import Arrays, Names, SplitSource, divide, hold_out, refuse_hold_out
from fling.dataset.threads import map_threaded
from fling.utils.console import notice
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import DATASET_REGISTRY

_MAX_CATEGORIES = 1000
_MAX_BYTES = 2**33
_ROWS_AT_ONCE = 2**14
_NOT_A_FEATURE = 'list the column in data.ignore_columns or data.categorical_columns'


def _known_encoding(name: str) -> str:
    try:
        'text'.encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("should be an encoding such as 'utf-8' or 'cp1252'") from None


@DATASET_REGISTRY.register('table')
class TableSource(SplitSource):
    """The rows of the CSV or Parquet file ``data_path``: numbers standardised, text one-hot, by the training rows."""

    class Options(LabelOptions):
        label_column: str = 'label'
        """The column to predict."""
        client_column: str | None = None
        """The column that says whose row it is, for the ``natural`` partition. It is not a feature."""
        ignore_columns: Names = []
        """Columns that are not features."""
        categorical_columns: Names = []
        """Columns whose numbers or dates are categories."""
        test_path: Annotated[str | Path, AfterValidator(str)] | None = None
        """A second file with the test rows."""
        missing: Literal['error', 'fill'] = 'error'
        """``fill`` gives a missing number the training mean, and a missing text no category."""
        spellings: Literal['error', 'merge', 'keep'] = 'error'
        """For texts of one column that differ only in case, spacing, width, invisible marks or a final full stop."""
        standardize_label: bool = False
        """For regression: predict the label in training standard deviations from the training mean."""
        delimiter: Annotated[str, Field(pattern=r'^[\t -~]$')] | None = None
        """By default the one of ``, ; |`` and tab that the header uses."""
        decimal: Literal['.', ','] | None = None
        """By default the mark that the first rows use."""
        encoding: Annotated[str, AfterValidator(_known_encoding)] = 'utf-8'
        """Of a CSV file."""

    feature_names: list[str]

    def load(self) -> Arrays:
        options, first = self.options, Table(self.path, self.options)
        label = first.find(options['label_column'], 'label_column')
        client = options['client_column'] and first.find(options['client_column'], 'client_column')
        ignored, categorical = (
            {first.find(name, key) for name in options[key]} for key in ('ignore_columns', 'categorical_columns')
        )
        keys = [key for key in first.names if key not in (label, client, *ignored)]
        if not keys:
            raise DataError(f'{self.path}: no column is left as a feature')

        def numbers(key: str) -> np.ndarray | None:
            return None if key in categorical else first.numbers(key, _NOT_A_FEATURE)

        numeric = dict(zip(keys, map_threaded(numbers, keys, first.rows > MANY_ROWS), strict=True))
        tables = [first]
        if options['test_path']:
            refuse_hold_out(options)
            text = [key for key in keys if numeric[key] is None]
            tables.append(Table(Path(os.path.expanduser(options['test_path'])), options, text))
            for key in (*keys, label):
                tables[1].find(first.names[key], 'test_path')

        y, class_names = self._labels(tables, label)
        owners = (
            _text([table for table in tables if client in table.names], client, "is not a client's id")
            if client
            else None
        )
        if options['test_path']:
            test = np.arange(len(y)) >= first.rows
        else:
            test = hold_out(len(y), options, None if class_names is None else y, owners.codes if owners else None)
        training = np.flatnonzero(~test)
        arrays = self._features(tables, numeric, training, np.flatnonzero(test))
        if class_names is None:
            y = (_standardize(y.copy(), training, np.empty(len(y))) if options['standardize_label'] else y)[:, None]
        elif options['standardize_label']:
            raise ConfigError(
                "data.standardize_label: the labels are classes; set data.task='regression' or leave it out"
            )
        else:
            check_classes(y[training], class_names, str(self.path))
        arrays |= divide(test, y=y)
        if owners:
            arrays |= (
                divide(test, client=owners.codes) if len(owners.codes) == len(y) else {'client_train': owners.codes}
            )
            arrays['client_names'] = owners.values
        return {**arrays, 'class_names': np.array([first.names[label]]) if class_names is None else class_names}

    def _labels(self, tables: list[Table], key: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Class numbers and names, or regression targets and ``None``."""
        task, way_out = self.options['task'], "set data.task='classification'"
        try:
            first = tables[0].numbers(key, way_out, required=task == 'regression')
        except DataError:
            if task != 'classification':
                raise
            first = None
        if first is None:
            text = _text(tables, key, 'is not a label')
            return text.codes, text.values
        values = _numbers(tables, key, first, way_out, 'is not a label; fill it in or remove the row')
        if is_regression(values, task, f'{self.path}, column {tables[0].names[key]!r}'):
            return values, None
        return number_classes(values)

    def _features(
        self, tables: list[Table], numeric: dict[str, np.ndarray | None], training: np.ndarray, test: np.ndarray
    ) -> Arrays:
        refusal = (
            None if self.options['missing'] == 'fill' else "is a missing value; fill it in, or set data.missing='fill'"
        )
        rows, order = len(training), np.concatenate([training, test])
        names: list[str] = []
        numbers: dict[int, np.ndarray] = {}
        hot: list[np.ndarray] = []
        for key, first in numeric.items():
            name = tables[0].names[key]
            if first is not None:
                values = _numbers(tables, key, first, _NOT_A_FEATURE, refusal)
                if np.isnan(values[training[0]]) and np.isnan(values[training]).all():
                    raise DataError(f'{self.path}: column {name!r} is empty; list it in data.ignore_columns')
                numbers[len(names)] = values
                names.append(name)
                continue
            text = _text(tables, key, refusal)
            codes = text.codes[order]
            known = (np.bincount(codes[:rows], minlength=len(text.values)) > 0) & (text.values != '')
            count = np.count_nonzero(known)
            if count > _MAX_CATEGORIES or (count > max(20, rows * 0.9)):
                raise DataError(
                    f'{self.path}: column {name!r} has {count:,} different texts in {rows:,} training rows, too many '
                    'for categories; list it in data.ignore_columns'
                )
            hot.append(np.where(known, len(names) + known.cumsum() - 1, -1)[codes])
            names += [f'{name}={value}' for value in text.values[known]]
        if len(order) * len(names) * 4 > _MAX_BYTES:
            raise DataError(
                f'{self.path}: {len(order):,} rows x {len(names):,} features need more than {_MAX_BYTES >> 30} GiB; '
                'list some columns in data.ignore_columns'
            )
        x = _matrix(numbers, hot, len(names), order, rows)
        if hot:
            texts = ', '.join(repr(tables[0].names[key]) for key, first in numeric.items() if first is None)
            notice(f'{self.path}: read as categories: {texts}.')
        return {'x_train': x[:rows], 'x_test': x[rows:], 'feature_names': np.array(names)}


def _matrix(
    numbers: dict[int, np.ndarray], hot: list[np.ndarray], width: int, order: np.ndarray, rows: int
) -> np.ndarray:
    """The features of the rows ``order``, of which the first ``rows`` are for training.

    ``numbers`` are whole columns by their place. Each of ``hot`` gives the place of a one in each row, or -1.
    """
    x, scaled = np.zeros((len(order), width), np.float32), np.empty((len(numbers), len(order)), np.float32)
    places = list(numbers)
    unbroken = places and places[-1] - places[0] < len(places)
    columns = slice(places[0], places[-1] + 1) if unbroken else places

    def scale(column: int) -> None:
        _standardize(numbers[places[column]].take(order), slice(rows), scaled[column])

    def fill(start: int) -> None:  # Whole columns at once would miss the cache on every row.
        part = slice(start, start + _ROWS_AT_ONCE)
        x[part, columns] = scaled[:, part].T
        for ones in hot:
            filled = np.flatnonzero(ones[part] >= 0)
            x[part][filled, ones[part][filled]] = 1

    map_threaded(scale, range(len(places)), len(order) > MANY_ROWS)
    map_threaded(fill, range(0, len(order), _ROWS_AT_ONCE), len(order) > MANY_ROWS)
    return x


def _numbers(tables: list[Table], key: str, first: np.ndarray, way_out: str, refusal: str | None) -> np.ndarray:
    """A numeric column of all the files, given the first's. ``refusal`` is what to say about a missing value."""
    parts = [first, *(np.asarray(table.numbers(key, way_out, required=True)) for table in tables[1:])]
    for table, part in zip(tables, parts, strict=True):
        if refusal and np.isnan(part).any():
            raise table.fault(key, np.isnan(part), refusal)
    return np.concatenate(parts) if len(parts) > 1 else first


def _text(tables: list[Table], key: str, refusal: str | None) -> Text:
    """A text column of all the files. ``refusal`` is what to say about a missing value."""
    parts = [table.text(key) for table in tables]
    for table, part in zip(tables, parts, strict=True):
        if refusal and part.values[0] == '':
            raise table.fault(key, part.codes == 0, refusal)
    text = parts[0]
    for part in parts[1:]:
        text = Text.of(np.concatenate([text.codes, part.codes + len(text.values)]), [*text.values, *part.values])
    return _settle_spellings(text, tables[0], key)


def _settle_spellings(text: Text, table: Table, key: str) -> Text:
    """Deal with texts that are probably one value typed in two ways, as ``data.spellings`` says."""
    if table.options['spellings'] == 'keep':
        return text
    commonest: dict[str, str] = {}
    merged = text.values.copy()
    for place in np.argsort(-np.bincount(text.codes), kind='stable'):
        value = text.values[place]
        spaced = ' '.join(unicodedata.normalize('NFKC', value).casefold().split())
        plain = ''.join(filter(str.isprintable, spaced))
        merged[place] = commonest.setdefault(plain.removesuffix('.') or plain, value)
        if merged[place] != value and table.options['spellings'] == 'error':
            raise DataError(
                f'{table.path}: column {table.names[key]!r} has both {merged[place]!r:.60} and {value!r:.60}; '
                "spell them alike, or set data.spellings to 'merge' or 'keep'"
            )
    return text if len(commonest) == len(merged) else Text.of(text.codes, merged)


def _standardize(values: np.ndarray, training: np.ndarray | slice, out: np.ndarray) -> np.ndarray:
    """``out`` with zero mean and unit variance over ``training``. NaN becomes that mean; a constant is only shifted.

    ``values`` are overwritten.
    """
    gaps = np.isnan(values)
    if gaps.any():
        training = np.arange(len(values))[training][~gaps[training]]
    known = values[training]
    varies = known[0] != known[-1] or known.min() < known.max()
    values -= known.sum() / len(known)
    np.divide(values, math.sqrt(np.square(values[training]).sum() / len(known)) if varies else 1, out)
    out[gaps] = 0
    return out
