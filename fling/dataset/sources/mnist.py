"""MNIST and its relatives, from IDX files."""

import math
import string
import struct
import zipfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from isal import igzip
from pydantic import field_validator

from fling.dataset.base import ArraySource
from fling.dataset.download import download, reading
from fling.dataset.splits import CommaSeparated
from fling.dataset.transforms.geometry import rotate
from fling.utils.errors import DataError
from fling.utils.registry_utils import DATASET_REGISTRY


def parse_idx(content: bytes, dimensions: int) -> np.ndarray:
    """The array of unsigned bytes in an IDX file, gzipped or not."""
    if content[:2] == b'\x1f\x8b':
        content = igzip.decompress(content)
    if content[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError(f'it is not an IDX file of {dimensions}-dimensional bytes')
    shape = struct.unpack_from(f'>{dimensions}I', content, 4)
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    if len(values) != math.prod(shape):
        raise ValueError(f'it holds {len(values):,} of {math.prod(shape):,} bytes')
    return values.reshape(shape)


@DATASET_REGISTRY.register('mnist')
class MNIST(ArraySource):
    """Handwritten digits, 1 x 28 x 28 (LeCun, Cortes and Burges)."""

    folder = 'MNIST'
    url = 'https://ossci-datasets.s3.amazonaws.com/mnist/'
    checksums = {
        'train-images-idx3-ubyte': 'f68b3c2dcbeaaa9fbdd348bbdeb94873',
        'train-labels-idx1-ubyte': 'd53e105ee54ea40749a09fcbcd1e9432',
        't10k-images-idx3-ubyte': '9fb629c4189551a2d022fa330f9573f3',
        't10k-labels-idx1-ubyte': 'ec29112dd5afa0611ce80d1b7f02629c',
    }
    class_names = tuple(string.digits)

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        self._load()

    def _load(self) -> None:
        images, labels = self._pair('train' if self.train else 't10k')
        self.hold(images[:, None], labels)
        self.compare_size(60_000 if self.train else 10_000)

    def _pair(self, prefix: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = self._array(f'{prefix}-images-idx3-ubyte', 3), self._array(f'{prefix}-labels-idx1-ubyte', 1)
        if len(images) != len(labels):
            raise DataError(
                f'{self.path}: {prefix}-images has {len(images):,} images but {prefix}-labels has {len(labels):,} '
                'labels; delete both, and fling downloads them again'
            )
        return images, labels

    def _array(self, name: str, dimensions: int) -> np.ndarray:
        raw = self.path / self.folder / 'raw'
        spellings = (name, f'{name}.gz', name.replace('-idx', '.idx'))
        places = (folder / each for folder in (raw, raw / 'gzip', self.path, self.path / 'gzip') for each in spellings)
        path = next((place for place in places if place.is_file()), None) or self._fetch(name, raw)
        with reading(path):
            if path.suffix != '.zip':
                return parse_idx(path.read_bytes(), dimensions)
            with zipfile.ZipFile(path) as archive:
                return parse_idx(archive.read(f'gzip/{name}.gz'), dimensions)

    def _fetch(self, name: str, folder: Path) -> Path:
        return download(f'{self.url}{name}.gz', self.checksums[name], folder)


@DATASET_REGISTRY.register('fashion_mnist')
class FashionMNIST(MNIST):
    """Pictures of clothes, 1 x 28 x 28 (Xiao, Rasul and Vollgraf, Zalando)."""

    folder = 'FashionMNIST'
    url = 'http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/'
    checksums = {
        'train-images-idx3-ubyte': '8d4fb7e6c68d591d4c3dfef9ec88bf0d',
        'train-labels-idx1-ubyte': '25c81989df183df01b3e8a0aad5dffbe',
        't10k-images-idx3-ubyte': 'bef4ecab320f06d8554ea6380940ec79',
        't10k-labels-idx1-ubyte': 'bb300cfdad3c16e7a12a480ee83cd310',
    }
    class_names = (
        'T-shirt/top',
        'Trouser',
        'Pullover',
        'Dress',
        'Coat',
        'Sandal',
        'Shirt',
        'Sneaker',
        'Bag',
        'Ankle boot',
    )


_MERGED = string.digits + string.ascii_uppercase + 'abdefghnqrt'
BY_CLASS = string.digits + string.ascii_uppercase + string.ascii_lowercase
_EMNIST_SPLITS = {
    'byclass': (BY_CLASS, 697_932, 116_323),
    'bymerge': (_MERGED, 697_932, 116_323),
    'balanced': (_MERGED, 112_800, 18_800),
    'letters': (string.ascii_lowercase, 124_800, 20_800),
    'digits': (string.digits, 240_000, 40_000),
    'mnist': (string.digits, 60_000, 10_000),
}


@DATASET_REGISTRY.register('emnist')
class EMNIST(MNIST):
    """Handwritten digits and letters, 1 x 28 x 28, turned upright (Cohen, Afshar, Tapson and van Schaik)."""

    class Options(MNIST.Options):
        split: Literal['byclass', 'bymerge', 'balanced', 'letters', 'digits', 'mnist'] = 'balanced'
        """Which of EMNIST's six sets. The classes of ``letters`` are numbered from 0 here, not from 1."""

    folder = 'EMNIST'
    url = 'https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip'
    checksums = {'gzip.zip': '58c8d27c78d21e728a6bc7b3cc06412e'}

    def _load(self) -> None:
        split = self.options['split']
        names, train_size, test_size = _EMNIST_SPLITS[split]
        images, labels = self._pair(f'emnist-{split}-{"train" if self.train else "test"}')
        self.class_names = tuple(names)
        self.hold(images.transpose(0, 2, 1)[:, None], labels.astype(np.int64) - (split == 'letters'))
        self.compare_size(train_size if self.train else test_size)

    def _fetch(self, name: str, folder: Path) -> Path:
        beside = self.path / 'gzip.zip'
        return beside if beside.is_file() else download(self.url, self.checksums['gzip.zip'], folder)


@DATASET_REGISTRY.register('rotated_fashion_mnist')
class RotatedFashionMNIST(FashionMNIST):
    """Fashion-MNIST dealt into domains, each turned by its own angle. No image is in two domains."""

    class Options(FashionMNIST.Options):
        domains: CommaSeparated = '0,30,60,90'
        """Degrees anticlockwise."""

        @field_validator('domains')
        @classmethod
        def _angles(cls, domains: str) -> str:
            try:
                angles = [float(angle) for angle in domains.split(',')]
            except ValueError:
                angles = [math.nan]
            if not all(map(math.isfinite, angles)) or len(set(angles)) < len(angles):
                raise ValueError("should be different angles in degrees, such as '0,30,60'")
            return domains

    def _load(self) -> None:
        super()._load()
        self.domain_names = self.options['domains'].split(',')
        count, turned = len(self.domain_names), np.empty_like(self.inputs)
        self.domain_ids = np.arange(len(self)) % count
        for domain, angle in enumerate(np.array(self.domain_names, np.float64)[:, None]):
            turned[domain::count] = rotate(torch.from_numpy(self.inputs[domain::count].copy()), angle).numpy()
        self.hold(turned, self.targets)
