"""Reading a client's data with the classes, columns, scaling and transforms of the served model."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fling.config.dicts import as_json
from fling.dataset import describe, get_dataset
from fling.dataset.columns import Table, Text
from fling.dataset.download import reading
from fling.dataset.features import feature_names, read_as
from fling.dataset.images import FileSource, scan
from fling.dataset.labels import places_in
from fling.dataset.samples import peek
from fling.dataset.transforms.chain import Transform
from fling.serve.bundle import Manifest
from fling.serve.served import some
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import DATASET_REGISTRY, TRANSFORM_REGISTRY
from fling.utils.streams import seeded

_HASHED_SAMPLES = 64


def same_inputs(transforms: Mapping[str, Any], manifest: Manifest) -> bool:
    """Whether these differ from the model's transforms in nothing but augmentation."""

    def only_augments(name: str) -> bool:
        return name in TRANSFORM_REGISTRY and getattr(TRANSFORM_REGISTRY[name], 'evaluate', None) is Transform.evaluate

    ours, theirs = (
        [step for step in chain.items() if step[0] != 'include_default' and not only_augments(step[0])]
        for chain in (as_json(transforms), manifest.recipe.transforms)
    )
    return ours == theirs


def aligned_split(args: Any, train: bool, manifest: Manifest, key: str) -> Any:
    """A split of the config's data, read by the model's record. ``key`` is the setting that an error blames."""
    record = manifest.record and manifest.record | {'transforms': args.data.transforms}
    fitted = record and getattr(DATASET_REGISTRY.get(args.data.dataset), 'own_files', False)
    with seeded(args.seed, 'data'):
        dataset = get_dataset(args, train, record)
    if not fitted and list(describe(args).class_names) != manifest.class_names:
        raise ConfigError(f"{key}: the classes of {args.data.dataset} are not the served model's")
    return dataset


def lacks_columns(args: Any, manifest: Manifest) -> bool:
    """Whether the config reads a table, and the model's zip is too old to say how."""
    return manifest.data is None and args.data.dataset == 'table'


def check_categories(table: Any) -> None:
    """Refuse a table whose training rows have a category for which the model has no input."""
    start, options = 0, table.options
    for column in table.preprocessing['columns']:
        stop = start + len(feature_names([column]))
        if 'categories' in column and not table.inputs[:, start:stop].any(1).all():
            (found,) = read_as([column], [Table(table.path, options, [column['name']])], options)
            assert isinstance(found, Text)
            unknown = found.values[places_in(column['categories'], found.values, options['spellings']) < 0]
            if names := [str(text) for text in unknown if text]:
                raise DataError(
                    f"{table.path}: column {column['name']!r} has {some(names)}, which the server's model does not "
                    f'know (it has {some(column["categories"])}); mend those rows, pretrain on a table that has '
                    'them, or train on them as gaps with --allow-changed data'
                )
        start = stop


class Photos(FileSource):
    """A folder of images, under the served model's classes. It need not have every class."""

    def __init__(self, args: Any, folder: Path, manifest: Manifest, shape: list[int], train: bool = True) -> None:
        super().__init__(args, train)
        self.class_names, self.bit_depth = manifest.class_names, manifest.bit_depth
        paths, labels = scan(folder, self.class_names)
        if not paths:
            raise DataError(f'{folder}: there are no images in its class folders')
        self.hold_files(paths, labels, shape)
        # From the pictures themselves: their folder may move, and another device's may be named alike.
        contents = hashlib.sha256(self.targets.tobytes())
        for path in paths:
            with reading(Path(path), 'replace or remove it'):
                contents.update(Path(path).read_bytes())
        self.digest = contents.hexdigest()


def sample_digest(shard: Any) -> str:
    """A hash of some samples. It tells apart two clients that have the same config but different files."""

    def digest(array: Any) -> str:
        return hashlib.sha256(np.asarray(array.double() if isinstance(array, Tensor) else array).tobytes()).hexdigest()

    samples = peek(shard, range(0, len(shard), 1 + len(shard) // _HASHED_SAMPLES), dict)
    return digest(json.dumps(samples, default=digest).encode())
