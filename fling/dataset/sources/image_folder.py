"""A user's folders of images."""

import collections
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fling.dataset.images import FileSource, class_folders, scan, shape_of, visible
from fling.dataset.labels import check_classes
from fling.dataset.splits import HoldOutOptions, hold_out, refuse_hold_out
from fling.dataset.transforms.geometry import Size, height_width
from fling.utils.console import notice
from fling.utils.errors import DataError
from fling.utils.registry_utils import DATASET_REGISTRY

_LONGEST_SIDE = 224
_SAMPLED = 64
_TRAINING, _TEST = ('train', 'training'), ('test', 'testing', 'val', 'valid', 'validation')


@DATASET_REGISTRY.register('image_folder')
class ImageFolder(FileSource):
    """``data_path/<class>/*``, or ``data_path/train/<class>/*`` beside ``test`` (or else ``val``)."""

    class Options(HoldOutOptions):
        image_size: Size | None = None
        """Every image is stretched to this. By default the commonest size, scaled down to at most 224 pixels."""
        channels: Literal[1, 3] | None = None
        """By default 1 if the images are grey, otherwise 3."""

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        training, test = self._folders()
        self.class_names = list(class_folders(training))
        paths, labels = scan(training, self.class_names, quiet=not train)
        if not paths:
            raise DataError(f'{training}: there are no images in its class folders')
        shape, targets = self._shape(paths), np.array(labels)
        if train:
            check_classes(targets, self.class_names, str(training))
        if test is None:
            rows = np.flatnonzero(hold_out(len(paths), self.options, targets) != train)
            self.hold_files([paths[row] for row in rows], targets[rows], shape)
        else:
            refuse_hold_out(self.options)
            self.hold_files(*((paths, labels) if train else scan(test, self.class_names)), shape)

    def _folders(self) -> tuple[Path, Path | None]:
        found = {entry.name.lower(): Path(entry.path) for entry in visible(self.path) if entry.is_dir()}
        training = next((found[name] for name in _TRAINING if name in found), None)
        if training is None or not any(entry.is_dir() for entry in visible(training)):  # Or a class called "train".
            return self.path, None
        test = next((found[name] for name in _TEST if name in found), None)
        unused = sorted(folder.name for folder in found.values() if folder not in (training, test))
        if unused and self.train:
            notice(f'{self.path}: not using the folder(s) {", ".join(unused)}.')
        return training, test

    def _shape(self, paths: list[str]) -> tuple[int, int, int]:
        size, channels = self.options['image_size'], self.options['channels']
        shapes = map(shape_of, paths[:: -(-len(paths) // _SAMPLED)])
        if size:
            return channels or (3 if any(shape[0] == 3 for shape in shapes) else 1), *height_width(size)
        depths, heights, widths = zip(*shapes, strict=True)
        sizes = collections.Counter(zip(heights, widths, strict=True))
        common = sizes.most_common(1)[0][0]
        height, width = (max(1, round(side * min(1, _LONGEST_SIDE / max(common)))) for side in common)
        if self.train and (len(sizes) > 1 or (height, width) != common):
            notice(f'{self.path}: images are resized to {height} x {width}; data.image_size changes that.')
        return channels or max(depths), height, width
