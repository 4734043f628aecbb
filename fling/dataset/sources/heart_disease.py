"""The four hospitals of UCI's Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0).

They are prepared as in FLamby (Ogier du Terrail et al., arXiv 2210.04620).
"""

import copy
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from fling.dataset.download import download, reading
from fling.dataset.privacy import PublicOptions, privacy_key, undeclared_statistics
from fling.dataset.splits import Arrays, SplitSource
from fling.utils.errors import need
from fling.utils.registry_utils import DATASET_REGISTRY

Samples = tuple[np.ndarray, np.ndarray]
_TRAINING_SHARE, _SPLIT_SEED = 0.66, 43


@DATASET_REGISTRY.register('heart_disease')
class HeartDisease(SplitSource):
    """13 findings of 740 patients in Cleveland, Hungary, Switzerland and Long Beach, and whether the heart is diseased.

    Each hospital standardises its rows by its own training rows, and the common test set is standardised by all.
    """

    class Options(PublicOptions):
        scaling: Literal['hospital', 'pooled'] = 'hospital'
        """`pooled` standardises the training rows by those of all hospitals, as for pooled training."""

    url = 'https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/'
    checksums = {
        'cleveland': '2d91a8ff69cfd9616aa47b59d6f843db',
        'hungarian': '22e96bee155b5973568101c93b3705f6',
        'switzerland': '9a87f7577310b3917730d06ba9349e20',
        'va': '4249d03ca7711e84f4444768c9426170',
    }
    class_names = ('healthy', 'diseased')
    client_names = ('Cleveland', 'Hungary', 'Switzerland', 'Long Beach')

    @staticmethod
    def names_clients(data: Mapping[str, Any]) -> bool:
        return True

    def __init__(self, cfg: Any, train: bool) -> None:
        if privacy_key(cfg) == 'learn.privacy' and not cfg['data'].get('public_statistics'):
            raise undeclared_statistics("the hospitals' scaling")  # by which one sample would move all the others
        super().__init__(cfg, train)

    def load(self) -> Arrays:
        secret, pooled = self.private and not self.options['public_statistics'], self.options['scaling'] == 'pooled'
        if secret and pooled:
            raise undeclared_statistics('the scaling', "set data.scaling='hospital', or ")
        hospitals = [self.hospital(name) for name in self.checksums]
        arrays: dict[str, np.ndarray] = {}
        for place, split in enumerate(('train', 'test')):
            x, y = zip(*(both[place] for both in hospitals), strict=True)
            scaled = [_standardised(rows, both[0][0]) for rows, both in zip(x, hospitals, strict=True)]
            arrays |= {f'x_{split}': np.concatenate(x), f'own_{split}': np.concatenate(scaled)}
            arrays |= {f'y_{split}': np.concatenate(y), f'client_{split}': np.arange(len(y)).repeat(list(map(len, y)))}
        everyone = arrays['x_test' if secret else 'x_train']
        arrays['x_train'] = _standardised(arrays['x_train'], everyone) if pooled else arrays['own_train']
        return arrays | {'x_test': _standardised(arrays['x_test'], everyone)}

    def keep(self, own: Arrays) -> None:
        super().keep(own)
        if not self.train:
            self.for_clients = copy.copy(self)
            self.for_clients.hold(own['own'], own['y'])

    def hospital(self, name: str) -> tuple[Samples, Samples]:
        """One hospital's training and test samples, unscaled."""
        path = download(f'{self.url}processed.{name}.data', self.checksums[name], self.path)
        selection = need('sklearn.model_selection', 'heart')
        with reading(path):
            rows = np.genfromtxt(path, delimiter=',', usecols=(*range(10), 13), ndmin=2)
            rows = rows[~np.isnan(rows).any(1)]
            levels = [rows[:, [2]] == (2, 3, 4), rows[:, [6]] == (1, 2)]  # of chest pain and of the resting ECG
            x, y = np.hstack([rows[:, [0, 1, 3, 4, 5, 7, 8, 9]], *levels]), (rows[:, -1] > 0).astype(np.int64)
            parts = selection.train_test_split(
                np.arange(len(y)),
                train_size=_TRAINING_SHARE,
                test_size=1 - _TRAINING_SHARE,
                random_state=_SPLIT_SEED,
                stratify=y if np.bincount(y, minlength=2).min() > 2 else None,
            )
        train, test = map(np.sort, parts)
        return (x[train], y[train]), (x[test], y[test])


def _standardised(x: np.ndarray, by: np.ndarray) -> np.ndarray:
    return ((x - by.mean(0)) / (by.std(0, ddof=1) + 1e-9)).astype(np.float32)
