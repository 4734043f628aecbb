"""A user's CSV, Parquet or Excel table."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from fling.dataset import features
from fling.dataset.columns import Table, Text
from fling.dataset.csv_layout import fold
from fling.dataset.features import NOT_A_FEATURE, Column, Values, numbers_of, text_of
from fling.dataset.labels import (
    LabelOptions,
    check_classes,
    gap_advice,
    gaps_among,
    is_regression,
    known_classes,
    number_classes,
    plain_spelling,
    two_spellings,
)
from fling.dataset.privacy import fits_on_test
from fling.dataset.splits import Arrays, Names, SplitSource, choose_test, divide, refuse_hold_out
from fling.utils.console import notice
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import DATASET_REGISTRY

_AS_CLASSES = "set data.task='classification'"
_NO_LABEL = f'is not a label; {gap_advice("")}'


class _Fitted(NamedTuple):
    """What gives the rows of any file their meaning."""

    columns: list[Column]
    label: Column
    classes: list[str] | None
    """``None`` for regression."""


def _known_encoding(name: str) -> str:
    try:
        'text'.encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("should be an encoding such as 'utf-8' or 'cp1252'") from None


@DATASET_REGISTRY.register('table')
class TableSource(SplitSource):
    """The rows of the file ``data_path``: numbers standardised, text one-hot, by the training rows."""

    class Options(LabelOptions):
        label_column: str = 'label'
        """The column to predict."""
        client_column: str | None = None
        """The column that says whose row it is, for the ``natural`` partition. It is not a feature."""
        ignore_columns: Names = []
        """Columns that are not features."""
        categorical_columns: Names = []
        """Columns whose numbers or dates are categories."""
        numeric_columns: Names | None = None
        """Columns that look like row numbers or ids, but are quantities."""
        test_path: Annotated[str | Path, AfterValidator(str)] | None = None
        """A second file with the test rows."""
        missing: Literal['error', 'fill'] = 'error'
        """``fill`` gives a missing number the training mean, and a missing text no category."""
        spellings: Literal['error', 'merge', 'keep'] = 'error'
        """For texts of one column that differ only in case, spacing, width, invisible marks, or a final `.` or `.0`."""
        standardize_label: bool = False
        """For regression: predict the label in training standard deviations from the training mean."""
        delimiter: Annotated[str, Field(pattern=r'^[\t -~]$')] | None = None
        """By default the one of ``, ; |`` and tab that the header uses."""
        decimal: Literal['.', ','] | None = None
        """By default the mark that the first rows use."""
        encoding: Annotated[str, AfterValidator(_known_encoding)] = 'utf-8'
        """Of a CSV file."""
        sheet: Annotated[str | int, AfterValidator(str)] | None = None
        """The name of a workbook's sheet, if several have the label column."""

    own_files = True
    feature_names: list[str]

    @staticmethod
    def names_clients(data: Mapping[str, Any]) -> bool:
        return bool(data.get('client_column'))

    def load(self) -> Arrays:
        options, paths = self.options, self._paths()
        fitted, decimal = self._stored(), options['decimal']
        if fits_on_test(self, len(paths) > 1, "the columns' scaling, categories and classes", 'data.test_path'):
            fitted, decimal = self._fit_public(paths[1])
        if fitted:
            text = [column['name'] for column in fitted.columns if 'categories' in column]
            tables = [Table(path, options | {'decimal': decimal}, text) for path in paths]
            values, y = features.read_as(fitted.columns, tables, options), self._labels_as(fitted, tables)
            classes = fitted.classes
        else:
            tables, named = self._read(paths)
            values, (y, classes) = list(named.values()), self._labels(tables)
        owners = self._owners(tables)
        if len(tables) > 1:
            test = np.arange(len(y)) >= tables[0].rows
        else:
            test = choose_test(self, len(y), None if classes is None else y, owners.codes if owners else None)
        training = np.flatnonzero(~test)
        fitted = fitted or self._fit(tables[0], named, y, classes, training)
        order = np.concatenate([training, np.flatnonzero(test)])
        x = features.matrix(fitted.columns, values, order, options['spellings'], str(self.path))
        if classes is None:
            y = ((y - fitted.label['mean']) / fitted.label['std'] if 'mean' in fitted.label else y)[:, None]
        arrays = {'x_train': x[: len(training)], 'x_test': x[len(training) :], **divide(test, y=y)}
        if owners:
            everyone = len(owners.codes) == len(y)
            arrays |= divide(test, client=owners.codes) if everyone else {'client_train': owners.codes}
            arrays['client_names'] = owners.values
        return arrays | {
            'class_names': np.array(classes or [fitted.label['name']]),
            'feature_names': np.array(features.feature_names(fitted.columns)),
            'preprocessing': np.array({'columns': fitted.columns, 'label': fitted.label}),
        }

    def _paths(self) -> list[Path]:
        if not self.options['test_path']:
            return [self.path]
        refuse_hold_out(self.options)
        test = Path(os.path.expanduser(self.options['test_path']))
        if test.resolve() == self.path.resolve():
            raise ConfigError('data.test_path: this is the training file; leave the key out to hold out test rows')
        return [self.path, test]

    def _stored(self) -> _Fitted | None:
        if not self.record:
            return None
        stored = self.record['preprocessing'] or {}
        if 'columns' not in stored:
            raise DataError(f"data.dataset: the model's data was {self.record['dataset']!r}, not a table")
        return _Fitted(
            stored['columns'], stored['label'], None if self.record['regression'] else self.record['class_names']
        )

    def _fit_public(self, path: Path) -> tuple[_Fitted, str]:
        """From the public file alone, and so is the decimal mark."""
        tables, named = self._read([path], public=True)
        y, classes = self._labels(tables)
        return self._fit(tables[0], named, y, classes, np.arange(len(y))), tables[0].decimal or '.'

    def _read(self, paths: list[Path], public: bool = False) -> tuple[list[Table], dict[str, Values]]:
        """The files, and their features by name. The first file decides which are numbers."""
        options, first = self.options, Table(paths[0], self.options)

        def listed(option: str, names: list[str] | None) -> set[str]:
            """A public file need not have the columns that are left out anyway."""
            return {first.find(name, option) for name in names or () if not public or fold(name) in first.names}

        ignored, categorical, quantities = (
            listed(key, options[key]) for key in ('ignore_columns', 'categorical_columns', 'numeric_columns')
        )
        ignored |= listed('client_column', options['client_column'] and [options['client_column']])
        ignored.add(first.find(options['label_column'], 'label_column'))
        keys = [key for key in first.names if key not in ignored]
        if not keys:
            raise DataError(f'{first.path}: no column is left as a feature')

        def numbers(key: str) -> np.ndarray | None:
            return None if key in categorical else first.numbers(key, NOT_A_FEATURE, required=key in quantities)

        numeric = {key: numbers(key) for key in keys}
        tables = [first, *(Table(path, options, [key for key in keys if numeric[key] is None]) for path in paths[1:])]
        refusal, named = features.missing_refusal(options), dict[str, Values]()
        for key, own in numeric.items():
            name = first.names[key]
            tables[-1].find(name, 'test_path')
            if key not in categorical | quantities and features.is_identifier(
                name, first.text(key) if own is None else own
            ):
                raise DataError(
                    f'{first.path}: column {name!r} looks like an id or a row number, which can give the label away; '
                    f'set data.ignore_columns=[{name!r}], '
                    f'or list it in data.{"categorical" if own is None else "numeric"}_columns if it is a feature'
                )
            if own is None:
                named[name] = text_of(tables, key, refusal).settled(options['spellings'], _where(first, key))
            else:
                named[name] = numbers_of(tables, key, NOT_A_FEATURE, refusal)
        return tables, named

    def _fit(
        self, table: Table, named: dict[str, Values], y: np.ndarray, classes: list[str] | None, rows: np.ndarray
    ) -> _Fitted:
        where = str(table.path)
        columns = [features.fit(name, values, rows, where) for name, values in named.items()]
        label: Column = {'name': table.names[fold(self.options['label_column'])]}
        if self.options['standardize_label']:
            if classes is not None:
                raise ConfigError(
                    "data.standardize_label: the labels are classes; set data.task='regression' or leave it out"
                )
            label |= features.scaling(y[rows])
        if classes is not None:
            check_classes(y[rows], classes, where)
        if texts := [repr(column['name']) for column in columns if 'categories' in column]:
            notice(f'{where}: read as categories: {", ".join(texts)}.')
        return _Fitted(columns, label, classes)

    def _names(self, tables: list[Table], key: str, what: str) -> Text:
        """A column of labels or of clients' ids, none of which may be missing."""
        for table in tables:
            text = table.text(key)
            if (gaps := gaps_among(text.values, self.options)[text.codes]).any():
                raise table.fault(key, gaps, f'is not {what}; {gap_advice(text.values[text.codes[gaps.argmax()]])}')
        return text_of(tables, key, None)

    def _owners(self, tables: list[Table]) -> Text | None:
        if not self.options['client_column']:
            return None
        key = tables[0].find(self.options['client_column'], 'client_column')
        owned = [table for table in tables[: 1 if self.private else None] if key in table.names]
        return self._names(owned, key, "a client's id").settled(self.options['spellings'], _where(tables[0], key))

    def _labels(self, tables: list[Table]) -> tuple[np.ndarray, list[str] | None]:
        """Class numbers and names, or regression targets and ``None``."""
        task, spellings = self.options['task'], self.options['spellings']
        key = tables[0].find(self.options['label_column'], 'label_column')
        try:
            first = tables[0].numbers(key, _AS_CLASSES, required=task == 'regression')
        except DataError:
            if task != 'classification':
                raise
            first = None
        where = _where(tables[0], key)
        if first is not None and not (self.options['not_missing'] and np.isnan(first).any()):
            values = numbers_of(tables, key, _AS_CLASSES, _NO_LABEL)
            if is_regression(values, task, where):
                return values, None
            codes, names = number_classes(values)
            twins = spellings != 'merge' and _twins(text_of(tables, key, None), codes)
            if not twins:
                return codes, names.tolist()
            if spellings == 'error':
                raise two_spellings(where, *twins)
        text = self._names(tables, key, 'a label').settled(spellings, where)
        return text.codes, text.values.tolist()

    def _labels_as(self, fitted: _Fitted, tables: list[Table]) -> np.ndarray:
        key = tables[0].find(self.options['label_column'], 'label_column')
        if fitted.classes is None:
            return numbers_of(tables, key, 'remove the row', _NO_LABEL)
        text = text_of(tables, key, _NO_LABEL)
        return known_classes(fitted.classes, text.values, self.options['spellings'], _where(tables[0], key))[text.codes]


def _where(table: Table, key: str) -> str:
    return f'{table.path}: column {table.names[key]!r}'


def _twins(text: Text, classes: np.ndarray) -> tuple[str, str] | None:
    """Two labels that are one number but may be two codes, as 1.1 and 1.10 are, or 7 and 07."""
    numbers = np.empty(len(text.values), np.int64)
    numbers[text.codes] = classes
    first: dict[int, str] = {}
    for number, label in zip(numbers.tolist(), text.values, strict=True):
        if plain_spelling(first.setdefault(number, label)) != plain_spelling(label):
            return first[number], label
    return None
