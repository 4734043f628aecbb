"""A user's NumPy arrays."""

import re
import zipfile
from typing import Any

import numpy as np

from fling.dataset.download import reading
from fling.dataset.labels import LabelOptions, check_classes, is_regression, number_classes
from fling.dataset.npz_file import read_npz
from fling.dataset.splits import Arrays, SplitSource, divide, hold_out, refuse_hold_out
from fling.utils.errors import DataError
from fling.utils.options import PositiveInt
from fling.utils.registry_utils import DATASET_REGISTRY

_CHANNELS = (1, 3, 4)
_is_known = re.compile('(x|y|client)_(train|test)', re.IGNORECASE).fullmatch


@DATASET_REGISTRY.register('npz')
class Npz(SplitSource):
    """The file ``data_path``: ``x_train``, ``y_train``, and optionally ``x_test``, ``y_test`` and ``client_*``."""

    class Options(LabelOptions):
        channels_last: bool | None = None
        """Whether 4-D images are ``[n, height, width, channels]``; by default, whichever end has 1, 3 or 4."""
        vocab_size: PositiveInt | None = None
        """If given, the inputs are token ids below it, with 0 for padding."""

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        self.vocab_size = self.options['vocab_size']

    def load(self) -> Arrays:
        given = self._read()
        splits = ('train', 'test') if 'x_test' in given or 'y_test' in given else ('train',)
        x, y = (self._joined(given, kind, splits) for kind in 'xy')
        owned = [split for split in splits if f'client_{split}' in given]
        clients = number_classes(self._joined(given, 'client', tuple(owned)).ravel())[0] if 'train' in owned else None
        y, names = self._labels(y)
        if 'test' in splits:
            refuse_hold_out(self.options)
            test = np.arange(len(y)) >= len(given['y_train'])
        else:
            test = hold_out(len(y), self.options, None if names is None else y, clients)
        arrays = divide(test, x=self._inputs(x), y=y, client=clients if len(owned) == len(splits) else None)
        if clients is not None:
            arrays.setdefault('client_train', clients)
        if names is not None:
            check_classes(arrays['y_train'], names, str(self.path))
            arrays['class_names'] = names
        return arrays

    def _read(self) -> Arrays:
        if not self.path.is_file():
            raise DataError(f'{self.path}: there is no such file; set data.data_path to the .npz file itself')
        with reading(self.path, 'save arrays of numbers or text with numpy.savez(path, x_train=..., y_train=...)'):
            try:
                return {name.lower(): array for name, array in read_npz(self.path, _is_known).items()}
            except zipfile.BadZipFile:
                raise ValueError('it is cut short, damaged, or not an .npz file') from None

    def _joined(self, given: Arrays, kind: str, splits: tuple[str, ...]) -> np.ndarray:
        """The splits of one kind of array, checked and put end to end."""
        parts = []
        for split in splits:
            name = f'{kind}_{split}'
            if name not in given:
                with np.load(self.path) as stored:
                    raise DataError(f'{self.path}: there is no {name}, only {", ".join(stored)}; save it by that name')
            array, first, count = given[name], given[f'{kind}_train'], len(np.atleast_1d(given[f'x_{split}']))
            if array.shape[:1] != (count,) or (not count and split == 'train'):
                raise DataError(f'{self.path}: {name} has shape {array.shape}, but x_{split} has {count:,} samples')
            if array.dtype.kind not in ('biuf' if kind == 'x' else 'biufUS'):
                raise DataError(f'{self.path}: {name} holds {array.dtype}; it should hold numbers')
            if array.shape[1:] != first.shape[1:] or _scale(array, kind) != _scale(first, kind):
                raise DataError(
                    f'{self.path}: {name} is {array.dtype} {array.shape} but {kind}_train is {first.dtype} '
                    f'{first.shape}; give both splits one type and sample shape'
                )
            if array.dtype.kind == 'f' and not np.isfinite(array).all():
                row = np.argwhere(~np.isfinite(array))[0, 0]
                raise DataError(f'{self.path}: {name}[{row}] holds NaN or infinity; fill it in or remove the sample')
            parts.append(array)
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def _labels(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Class numbers and names, or regression targets and ``None``."""
        task, y = self.options['task'], y.reshape(len(y), -1)
        if y.dtype.kind in 'US':
            if task == 'regression' or y.shape[1] > 1:
                raise DataError(f'{self.path}: y_train holds text, so it should be one class for each sample')
            return number_classes(np.char.decode(y[:, 0], errors='replace') if y.dtype.kind == 'S' else y[:, 0])
        if y.shape[1] == 1:
            y = y.astype(np.uint8) if y.dtype == bool else y
            if not is_regression(y[:, 0], task, f'{self.path}, y_train'):
                return number_classes(y[:, 0])
        elif task != 'regression' and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
            return y.argmax(1), np.arange(y.shape[1]).astype(str)
        elif task == 'classification' or (task == 'auto' and y.dtype.kind != 'f'):
            raise DataError(
                f'{self.path}: y_train has {y.shape[1]} values a sample and is not one-hot; '
                "set data.task='regression', or give one class for each sample"
            )
        return y.astype(np.float64), None

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        if vocabulary := self.options['vocab_size']:
            if x.dtype.kind not in 'iu' or x.ndim != 2 or x.min() < 0 or x.max() >= vocabulary:
                raise DataError(
                    f'data.vocab_size: the inputs should be [n, length] integers from 0 to {vocabulary - 1}'
                )
            return x.astype(np.int32)
        if x.ndim == 4:
            last = self.options['channels_last']
            if last is None and (x.shape[1] in _CHANNELS) == (x.shape[3] in _CHANNELS):
                raise DataError(f'{self.path}: which axis of {x.shape} holds the channels? Set data.channels_last')
            x = x.transpose(0, 3, 1, 2) if last or (last is None and x.shape[3] in _CHANNELS) else x
        elif x.ndim in (1, 3):
            x = x[:, None]
        if x.dtype.kind in 'iu' and x.ndim == 4 and x.min() >= 0 and 1 < x.max() <= 255:
            return x.astype(np.uint8, copy=False)
        return x if x.dtype == np.float64 or (x.dtype == np.uint8 and x.max() > 1) else x.astype(np.float32, copy=False)


def _scale(array: np.ndarray, kind: str) -> bool:
    """Two splits that differ in this cannot be joined: bytes and other inputs, or text and numbers."""
    return array.dtype == np.uint8 if kind == 'x' else array.dtype.kind in 'US'
