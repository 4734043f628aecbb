"""Class probabilities for photos."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fling.dataset import describe
from fling.dataset.images import prepare_image
from fling.pipeline import Run
from fling.serve.portable import build_model, load_bundle, photo_shape, require_images
from fling.serve.store import MODEL
from fling.utils import folders
from fling.utils.errors import DataError

_BATCH = 64
Ranking = list[tuple[str, float]]


class Predictor:
    """A model from a zip, a ``model_dir`` or a run's folder, with the preprocessing that it was trained with.

    ``config`` is that of a model of the user's own.
    """

    def __init__(self, source: Path, config: Mapping[str, Any] | None = None) -> None:
        if source.name == folders.MODEL:
            source = source.parent
        if os.path.isfile(source / MODEL):
            source = source / MODEL
        if not os.path.isdir(source):
            manifest, weights = load_bundle(source)
            self._model = build_model(manifest, weights, (config or {}).get('model', {})).eval()
            self._transforms = manifest.recipe.transforms
            self._names, shape = manifest.class_names, manifest.image_shape
        elif os.path.isfile(source / folders.CONFIG):
            run = Run(source)
            self._model, self._transforms = run.model(), run.config.data.transforms
            data = describe(run.config)
            self._names, shape = list(data.class_names), photo_shape(data)
        else:
            raise DataError(f"{source} holds neither a {MODEL} nor a run's {folders.CONFIG}")
        self._shape = require_images(shape)

    def __call__(self, images: Sequence[Path]) -> Iterator[Ranking | DataError]:
        """For each image, every class with its probability, the likeliest first; or why it cannot be read."""
        for start in range(0, len(images), _BATCH):
            inputs = map(self._prepare, images[start : start + _BATCH])
            for shape, group in itertools.groupby(inputs, lambda x: getattr(x, 'shape', None)):
                alike: list[Any] = list(group)
                yield from alike if shape is None else self._rank(torch.stack(alike))

    def _prepare(self, image: Path) -> Tensor | DataError:
        try:
            return prepare_image(image, self._transforms, self._shape)
        except DataError as error:
            return error

    def _rank(self, batch: Tensor) -> list[Ranking]:
        with torch.inference_mode():
            output = self._model(batch.to(next(self._model.parameters())))
        shares = (output[0] if isinstance(output, tuple) else output).softmax(1)
        # A head may be wider than the dataset's list of classes.
        names = [*self._names, *map(str, range(len(self._names), shares.shape[1]))]
        return [sorted(zip(names, row, strict=False), key=lambda pair: -pair[1]) for row in shares.tolist()]
