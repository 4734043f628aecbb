"""CIFAR-10 and CIFAR-100, from the official Python archives."""

import codecs
import pickle
import tarfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from fling.dataset.base import ArraySource
from fling.dataset.download import download, reading
from fling.utils.registry_utils import DATASET_REGISTRY


class _Recorded:
    """Replaces a NumPy class while unpickling, and only records its arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlainUnpickler(pickle.Unpickler):
    """Reads containers, numbers, text and arrays' bytes. Nothing that the file names is imported or called."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition('.')[0] == 'numpy' and name in ('_reconstruct', '_frombuffer', 'ndarray', 'dtype'):
            return _Recorded
        if (module, name) == ('_codecs', 'encode'):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f'it asks for {module}.{name}, which no CIFAR file does')


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(file: IO[bytes]) -> dict[str, Any]:
    return {_text(key): value for key, value in _PlainUnpickler(file, encoding='bytes').load().items()}


def _images(array: _Recorded) -> np.ndarray:
    content = array.arguments[0] if array.state is None else array.state[-1]
    return np.frombuffer(content, np.uint8).reshape(-1, 3, 32, 32)


@DATASET_REGISTRY.register('cifar10')
class CIFAR10(ArraySource):
    """Photographs in 10 classes, 3 x 32 x 32 (Krizhevsky, Nair and Hinton)."""

    url = 'https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz'
    checksum = 'c58f30108f718f92721af3b95e74349a'
    folder = 'cifar-10-batches-py'
    train_files = tuple(f'data_batch_{number}' for number in range(1, 6))
    test_file, meta_file, labels_key, names_key = 'test_batch', 'batches.meta', 'labels', 'label_names'

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        names = self.train_files if train else (self.test_file,)
        parts = dict(self._parts((*names, self.meta_file)))
        self.class_names = parts[self.meta_file]
        images, labels = zip(*(parts[name] for name in names), strict=True)
        self.hold(np.concatenate(images) if len(images) > 1 else images[0], np.concatenate(labels))
        self.compare_size(50_000 if train else 10_000)

    def _parts(self, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """Each named file's content, from the unpacked folder or else straight from the archive."""
        for folder in (self.path / self.folder, self.path):
            if all((folder / name).is_file() for name in names):
                for name in names:
                    with reading(folder / name), (folder / name).open('rb') as file:
                        yield name, self._parse(name, file)
                return
        path = download(self.url, self.checksum, self.path)
        wanted = {f'{self.folder}/{name}': name for name in names}
        with reading(path), tarfile.open(path) as archive:
            for member in archive:
                if member.name in wanted and (packed := archive.extractfile(member)):
                    name = wanted.pop(member.name)
                    yield name, self._parse(name, packed)
                    if not wanted:
                        return
            raise ValueError(f'it lacks {min(wanted)}')

    def _parse(self, name: str, file: IO[bytes]) -> Any:
        content = _unpickle(file)
        if name == self.meta_file:
            return tuple(map(_text, content[self.names_key]))
        images, labels = _images(content['data']), np.array(content[self.labels_key], np.int64)
        if len(images) != len(labels):
            raise ValueError(f'it has {len(images):,} images but {len(labels):,} labels')
        return images, labels


@DATASET_REGISTRY.register('cifar100')
class CIFAR100(CIFAR10):
    """Photographs in 100 classes, 3 x 32 x 32 (Krizhevsky, Nair and Hinton)."""

    default_augmentation = {
        'horizontal_flip': {'p': 0.5},
        'random_rotation': {'degree': 15},
        'Normalize': {'mean': [0.507, 0.487, 0.441], 'std': [0.267, 0.256, 0.276]},
        'random_crop': {'size': 32, 'padding': 4},
    }
    url = 'https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz'
    checksum = 'eb9058c3a382ffc7106e4002c42a8d85'
    folder = 'cifar-100-python'
    train_files = ('train',)
    test_file, meta_file, labels_key, names_key = 'test', 'meta', 'fine_labels', 'fine_label_names'
