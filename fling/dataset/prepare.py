"""A new file as inputs of a trained model, by the record of the data that it was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.dataset.columns import Table
from fling.dataset.features import matrix, read_as
from fling.dataset.images import File, prepare_image
from fling.dataset.provenance import checked
from fling.dataset.sources.table import TableSource
from fling.utils.errors import ConfigError
from fling.utils.options import check

_FORMAT_KEYS = ('missing', 'spellings', 'delimiter', 'decimal', 'encoding', 'sheet')


def prepare_photo(record: Mapping[str, Any], file: File) -> Tensor:
    """One image as one input, with the size, range and evaluation transforms of training."""
    depth = (checked(record)['preprocessing'] or {}).get('bit_depth')
    return prepare_image(file, record['transforms'], record['image_shape'] or record['input_shape'], depth)


def prepare_rows(record: Mapping[str, Any], path: Path, data: Mapping[str, Any] | None = None) -> Tensor:
    """A table as ``[rows, features]``. It needs no label, and its columns may be in any order.

    ``data`` is a config's section of that name, of which the keys about the file's format and gaps are used.
    A regression model's output is ``(value - mean) / std``, if ``record['preprocessing']['label']`` has those.
    """
    columns = (checked(record)['preprocessing'] or {}).get('columns')
    if not columns:
        raise ConfigError(f'this model was trained on {record["dataset"]!r}, not on a table')
    given = {key: value for key, value in (data or {}).items() if key in _FORMAT_KEYS}
    options = check(TableSource.Options, {**given, 'label_column': columns[0]['name']}, 'data')  # It finds the header.
    table = Table(path, options, [column['name'] for column in columns if 'categories' in column], labelled=False)
    values = read_as(columns, [table], options)
    return torch.from_numpy(matrix(columns, values, np.arange(table.rows), options['spellings'], str(path)))


def label_values(record: Mapping[str, Any], outputs: Tensor) -> Tensor:
    """A regression model's outputs in the label's own unit."""
    label = (checked(record)['preprocessing'] or {}).get('label', {})
    return outputs * label.get('std', 1) + label.get('mean', 0)
