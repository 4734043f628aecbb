"""Two sets of the LEAF benchmark (Caldas et al., arXiv 1812.01097), whose samples have natural owners.

They are read from LEAF's own ``train/*.json`` and ``test/*.json`` if ``data_path`` has them, and otherwise from Flower
Labs' copies on the Hugging Face Hub, of which a tenth of each owner's samples is held out.
"""

import string
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json
from tqdm import tqdm

from fling.dataset.download import reading
from fling.dataset.privacy import PublicOptions
from fling.dataset.sources.mnist import BY_CLASS
from fling.dataset.splits import Arrays, SplitSource, divide, hold_out
from fling.utils.errors import DataError, need
from fling.utils.registry_utils import DATASET_REGISTRY

_AT_ONCE = 4096


class _Leaf(SplitSource):
    class Options(PublicOptions):
        """A private run has to declare the test split public, as it is cut from each owner's samples."""

    repository: str
    columns: tuple[str, str, str]
    """The Hub's names of the input, the label and the owner."""

    def convert(self, x: list[Any], y: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def split(self, x: np.ndarray, y: np.ndarray, owners: np.ndarray) -> Arrays:
        return divide(hold_out(len(y), {'test_frac': 0.1, 'split_seed': 0}, owners), x=x, y=y, client=owners)

    def load(self) -> Arrays:
        train, test = (sorted((self.path / split).glob('[!.]*.json')) for split in ('train', 'test'))
        if bool(train) != bool(test):
            raise DataError(f"{self.path}: should hold both train/*.json and test/*.json; run LEAF's preprocess.sh")
        return self.cached(train + test, lambda: self._from_json(train, test) if train else self._from_hub())

    def _from_json(self, train: list[Path], test: list[Path]) -> Arrays:
        parts, users = [], []
        for path in train + test:
            tested = path in test
            with reading(path, "make it again with LEAF's preprocess.sh"):
                for user, own in from_json(path.read_bytes(), cache_strings=False)['user_data'].items():
                    if len(own['x']) != len(own['y']):
                        raise ValueError(f'{user} has {len(own["x"])} inputs but {len(own["y"])} labels')
                    if own['y']:
                        parts.append(self.convert(own['x'], own['y']))
                        users.append((user, tested))
        if not parts:
            raise DataError(f"{self.path}: LEAF's files hold no samples; run its preprocess.sh with a larger fraction")
        x, y = map(np.concatenate, zip(*parts, strict=True))
        sizes = [len(labels) for _, labels in parts]
        owners = np.unique([user for user, _ in users], return_inverse=True)[1]
        return divide(np.repeat([tested for _, tested in users], sizes), x=x, y=y, client=owners.repeat(sizes))

    def _from_hub(self) -> Arrays:
        datasets = need('datasets', 'hub')
        way_out = f"check the connection, or put LEAF's train/*.json and test/*.json into {self.path}"
        parts, owners, numbers = [], [], dict[str, int]()
        with reading(Path(self.repository), way_out):
            rows = datasets.load_dataset(self.repository, split='train').select_columns(list(self.columns))
            for batch in tqdm(rows.iter(_AT_ONCE), 'Preparing', -(-len(rows) // _AT_ONCE), disable=None):
                x, y, owner = (batch[column] for column in self.columns)
                parts.append(self.convert(x, y))
                owners += [numbers.setdefault(name, len(numbers)) for name in owner]
        x, y = map(np.concatenate, zip(*parts, strict=True))
        return self.split(x, y, np.array(owners))


@DATASET_REGISTRY.register('femnist')
class FEMNIST(_Leaf):
    """Handwritten digits and letters by writer, 1 x 28 x 28, dark on white."""

    repository, columns = 'flwrlabs/femnist', ('image', 'character', 'writer_id')
    class_names = tuple(BY_CLASS)

    def convert(self, x: list[Any], y: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.rint(np.array(x) * 255) if isinstance(x[0], list) else np.array([image.convert('L') for image in x])
        return pixels.astype(np.uint8).reshape(len(y), 1, 28, 28), np.array(y, np.int64)


_ALPHABET = '\n !"&\'(),-.' + string.digits + ':;>?' + string.ascii_uppercase + '[]' + string.ascii_lowercase + '}'
_IDS = bytes(1 + _ALPHABET.index(chr(code) if chr(code) in _ALPHABET else ' ') for code in range(256))
_WINDOW = 80


@DATASET_REGISTRY.register('shakespeare')
class Shakespeare(_Leaf):
    """80 characters of a role's lines and the one that follows. An input's id is its class + 1, as 0 is padding."""

    repository, columns = 'flwrlabs/shakespeare', ('x', 'y', 'character_id')
    class_names = tuple(_ALPHABET)
    vocab_size = len(_ALPHABET) + 1

    def convert(self, x: list[Any], y: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        if set(map(len, x)) != {_WINDOW} or set(map(len, y)) != {1}:
            raise ValueError(f'a sample should be {_WINDOW} characters and the next one')
        inputs, labels = (
            np.frombuffer(''.join(text).encode('latin-1', 'replace').translate(_IDS), np.int8) for text in (x, y)
        )
        return inputs.reshape(-1, _WINDOW), labels - np.int8(1)

    def split(self, x: np.ndarray, y: np.ndarray, owners: np.ndarray) -> Arrays:
        """The end of each role is for testing, less the windows that overlap its training text."""
        counts = np.bincount(owners)
        ranks = np.empty(len(y), np.int64)
        ranks[np.argsort(owners, kind='stable')] = np.arange(len(y)) - np.repeat(counts.cumsum() - counts, counts)
        past = ranks - np.maximum(1, counts * 9 // 10)[owners]
        kept = (past < 0) | (past >= _WINDOW)
        return divide(past[kept] >= 0, x=x[kept], y=y[kept], client=owners[kept])
