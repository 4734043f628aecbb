"""A small set that ships with fling, so that everything can be tried offline."""

import functools
import string
from pathlib import Path
from typing import Any

import numpy as np

from fling.dataset.base import ArraySource
from fling.utils.registry_utils import DATASET_REGISTRY


@functools.cache
def _arrays() -> dict[str, np.ndarray]:
    with np.load(Path(__file__).with_suffix('.npz')) as arrays:
        return dict(arrays)


@DATASET_REGISTRY.register('digits')
class Digits(ArraySource):
    """Handwritten digits, 1 x 8 x 8: 1,442 to train on and 355 to test on, which are every fifth of each digit.

    From "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), UCI Machine Learning
    Repository, CC BY 4.0: the 1,797 images that scikit-learn ships, with their 17 grey levels spread over 0 to 255.
    """

    class_names = tuple(string.digits)

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        split = 'train' if train else 'test'
        self.hold(_arrays()[f'x_{split}'][:, None].copy(), _arrays()[f'y_{split}'])
