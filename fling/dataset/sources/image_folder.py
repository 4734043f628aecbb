"""A user's folders of images."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fling.dataset.images import FileSource, bits_of, class_folders, scan, shape_of, visible
from fling.dataset.labels import check_classes
from fling.dataset.privacy import fits_on_test
from fling.dataset.splits import HoldOutOptions, choose_test, refuse_hold_out
from fling.dataset.transforms.geometry import Size, height_width
from fling.utils.console import notice
from fling.utils.errors import DataError
from fling.utils.registry_utils import DATASET_REGISTRY

_LONGEST_SIDE = 224
_SAMPLED = 64
_TRAINING, _TEST = ('train', 'training'), ('test', 'testing', 'val', 'valid', 'validation', 'eval', 'dev')


@DATASET_REGISTRY.register('image_folder')
class ImageFolder(FileSource):
    """``data_path/<class>/*``, or ``data_path/train/<class>/*`` beside ``test`` (or else ``val``)."""

    class Options(HoldOutOptions):
        image_size: Size | None = None
        """Every image is stretched to this. By default the commonest size, scaled down to at most 224 pixels."""
        channels: Literal[1, 3] | None = None
        """By default 1 if the images are grey, otherwise 3."""
        bit_depth: Annotated[int, Field(ge=1, le=16)] | None = None
        """How many bits of 16-bit files are in use. By default as many as the brightest sampled image needs."""
        folders: Literal['classes', 'clients'] | None = None
        """What the outer folders are, if they have folders of the same names inside."""

    own_files = True

    @staticmethod
    def names_clients(data: Mapping[str, Any]) -> bool:
        return data.get('folders') == 'clients'

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        training, test = self._folders()
        if test:
            refuse_hold_out(self.options)
        public = fits_on_test(self, bool(test), "the classes and the images' size", 'a test folder')
        basis = test if test and public else training
        classes = {name for folder in self._owners(basis) for name in class_folders(folder)}
        self.class_names = self.record['class_names'] if self.record else sorted(classes)
        quiet = self.private or not train
        paths, targets, owners = self._scan(basis, quiet)
        shape = self._fit(paths)
        if train and not self.record:
            self._check_classes(targets, basis)
        if test is None:
            rows = np.flatnonzero(choose_test(self, len(paths), targets, owners) != train)
            paths, targets, owners = (
                [paths[row] for row in rows],
                targets[rows],
                None if owners is None else owners[rows],
            )
        elif basis != (training if train else test):
            paths, targets, owners = self._scan(training if train else test, self.private)
        self.client_ids = owners if train or test is None else None
        self.hold_files(paths, targets, shape)

    def _folders(self) -> tuple[Path, Path | None]:
        """The training folder, and the test folder if there is one."""
        root = _unwrapped(self.path)
        found = _subfolders(root)
        training, test = _named(found, _TRAINING), _named(found, _TEST)
        if training is None or not (test or training.name.lower() in _TRAINING):
            return root, None
        if not _subfolders(training):  # Or it is a class, such as the vehicle.
            if test and not _subfolders(test) and self.options['folders'] != 'classes':
                raise DataError(
                    f'{root}: {training.name} and {test.name} have no class folders; sort their images into one '
                    "folder for each class, or set data.folders='classes' if these are classes"
                )
            return root, None
        unused = [folder.name for folder in found if folder not in (training, test)]
        if unused and self.train:
            notice(f'{root}: not using the folder(s) {", ".join(unused)}.')
        return _unwrapped(training), test and _unwrapped(test)

    def _owners(self, folder: Path) -> list[Path]:
        """The folders in ``folder`` that hold class folders: one for each client, or just itself."""
        outer = _subfolders(folder)
        if self.options['folders'] == 'clients' and any(map(_subfolders, outer)):
            return outer
        return [folder]

    def _scan(self, folder: Path, quiet: bool) -> tuple[list[str], np.ndarray, np.ndarray | None]:
        """The images, their classes, and their owners if the folders are clients."""
        assert self.class_names is not None
        owners = self._owners(folder)
        parts = [scan(each, self.class_names, quiet) for each in owners]
        paths = [path for own, _ in parts for path in own]
        if not paths:
            raise DataError(f'{folder}: there are no images in its class folders')
        ids = None if owners == [folder] else np.repeat(np.arange(len(parts)), [len(own) for own, _ in parts])
        return paths, np.concatenate([np.array(labels, np.int64) for _, labels in parts]), ids

    def _check_classes(self, targets: np.ndarray, folder: Path) -> None:
        assert self.class_names is not None
        check_classes(targets, self.class_names, str(folder))
        if self.options['folders']:
            return
        spellings: dict[str, str] = {}
        for name in self.class_names:
            if (other := spellings.setdefault(name.strip().casefold(), name)) != name and len(name) > 1:
                raise DataError(
                    f"{folder}: has both {other!r} and {name!r}; join them, or set data.folders='classes' to keep both"
                )
        inner = collections.Counter(each.name for outer in _subfolders(folder) for each in _subfolders(outer))
        if len(inner) > 1 and (shared := inner.most_common(1)[0])[1] > 1:
            raise DataError(
                f'{folder}: several folders have a folder {shared[0]!r} inside, so {self.class_names[0]!r} may be a '
                "class or a client; set data.folders to 'classes' or 'clients', or name splits train and test"
            )

    def _fit(self, paths: list[str]) -> tuple[int, ...]:
        """Settle the range of the images, and return their shape."""
        if self.record:
            self.preprocessing = self.record['preprocessing'] or {}
            self.bit_depth = self.options['bit_depth'] or self.preprocessing.get('bit_depth')
            if len(self.record['image_shape'] or ()) not in (1, 3):
                raise DataError(f"data.dataset: the model's data was {self.record['dataset']!r}, not images")
            return tuple(self.record['image_shape'])
        sampled = paths[:: -(-len(paths) // _SAMPLED)]
        self.bit_depth = self.options['bit_depth']
        if not self.bit_depth and (bits := [each for each in map(bits_of, sampled) if each is not None]):
            self.bit_depth = min(16, max(8, *(each + each % 2 for each in bits)))  # Sensors have 8, 10, 12, 14 or 16.
        self.preprocessing = {'bit_depth': self.bit_depth}
        return self._shape(sampled)

    def _shape(self, paths: list[str]) -> tuple[int, int, int]:
        size, channels = self.options['image_size'], self.options['channels']
        shapes = map(shape_of, paths)
        if size:
            return channels or (3 if any(shape[0] == 3 for shape in shapes) else 1), *height_width(size)
        depths, heights, widths = zip(*shapes, strict=True)
        sizes = collections.Counter(zip(heights, widths, strict=True))
        common = sizes.most_common(1)[0][0]
        height, width = (max(1, round(side * min(1, _LONGEST_SIDE / max(common)))) for side in common)
        if self.train and (len(sizes) > 1 or (height, width) != common):
            notice(f'{self.path}: images are resized to {height} x {width}; data.image_size changes that.')
        return channels or max(depths), height, width


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in visible(folder, only_folders=True)]


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder whose only folder has its own name."""
    inner = _subfolders(folder)
    return inner[0] if [each.name for each in inner] == [folder.name] and _subfolders(inner[0]) else folder


def _named(folders: list[Path], words: tuple[str, ...]) -> Path | None:
    """The folder that is called by the first possible word, or has it in its name, as ``seg_train`` does."""
    for word in words:
        if exact := [folder for folder in folders if folder.name.lower() == word]:
            return exact[0]
    for word in words:
        found = [folder for folder in folders if word in _words(folder.name)]
        if len(found) == 1:
            return found[0]
    return None


def _words(name: str) -> list[str]:
    return [re.sub('(set|data)$', '', word.lower()) for word in re.findall('[A-Z]?[a-z]+|[A-Z]+(?![a-z])', name)]
