"""Describing a config's model in a manifest, and building the model of a manifest."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fling.component.model_building import model_spec_of, shared_names
from fling.config.dicts import as_json
from fling.dataset import Description
from fling.dataset.provenance import described
from fling.engine.modules import instantiate, weights_of
from fling.model import get_model, resolve_model
from fling.serve.archive import read_file, read_zip
from fling.serve.bundle import Base, Manifest, Recipe, check_fit, list_layers, read_bundle, readable
from fling.serve.frozen_base import adopt_base, place_here, portable_keys
from fling.serve.own_code import code_of
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import DATASET_REGISTRY, MODEL_REGISTRY
from fling.utils.selectors import check_selector
from fling.utils.streams import seeded
from fling.utils.weights import Weights


def manifest_of(
    args: Any, record: Mapping[str, Any], with_hooks: bool, base: Base | None = None, left_out: Collection[str] = ()
) -> Manifest:
    """Describe the model of a resolved config, which was trained on the data of this ``data_record``."""
    spec, data = model_spec_of(args), described(record)
    sections = {
        'transforms': args.data.transforms,
        'model': portable_keys(resolve_model(args)),
        'learn': {key: value for key, value in args.learn.items() if key not in ('device', 'threads')},
        'client': args.client,
        'group': args.group,
        'inferred': args.other.inferred,
    }
    return Manifest(
        format=3 if base else 2,
        recipe=Recipe(seed=args.seed, **as_json(sections)),
        class_names=list(data.class_names),
        image_shape=photo_shape(data),
        layers=list_layers(spec.model, left_out),
        buffers=[name for name in spec.initial if name not in spec.parameters],
        shared=list(shared_names(spec, args)),
        data={**readable(record), 'train': None, 'test': None},  # type: ignore[arg-type]
        table_options={key: args.data[key] for key in ('missing', 'spellings') if record['dataset'] == 'table'},
        own_scale=has_own_scale(record, args.data.dataset in DATASET_REGISTRY.own),
        code=code_of(args, with_hooks).digests,
        **({'base': base} if base else {}),
    )


def load_bundle(path: Path) -> tuple[Manifest, Weights]:
    try:
        return read_bundle(read_zip(read_file(path)))
    except (OSError, DataError) as error:
        raise DataError(f'{path}: {getattr(error, "strerror", error)}') from None


def build_model(manifest: Manifest, weights: Mapping[str, Tensor], given: Mapping[str, Any]) -> nn.Module:
    """The manifest's architecture with these weights, in their types, on the CPU.

    ``given`` is the ``model`` section of the user's config. It supplies what JSON did not keep: functions and tuples.
    It may also say where a pretrained base is on this machine.
    """
    stored = manifest.recipe.model
    options = stored | {key: given[key] for key, value in as_json(given).items() if (key, value) in stored.items()}
    name = options.get('name')
    if not isinstance(name, str) or name not in MODEL_REGISTRY:
        raise ConfigError(
            f'the model is a {name!a:.60}, which fling does not have; give the file that defines it with -c'
        )
    with seeded(manifest.recipe.seed, 'model'):
        template = get_model({'model': portable_keys(options) | place_here(stored, as_json(given))})
    if manifest.base:
        adopt_base(template, manifest.base, weights)
    try:
        check_fit(weights, weights_of(template))
    except DataError as error:
        raise DataError(f'the weights do not fit the model {name!r} as it is defined here: {error}') from None
    return instantiate(template, weights)


def photo_shape(data: Description) -> list[int] | None:
    return None if data.regression or data.image_shape is None else list(data.image_shape)


def has_own_scale(record: Mapping[str, Any] | None, own_dataset: bool) -> bool:
    """Whether the user, and not fling, turned pixels into inputs."""
    return own_dataset or bool(record and record['dataset'] == 'npz' and record['preprocessing'] != {'divisor': 255})


def require_images(shape: list[int] | None, own_scale: bool, way_out: str = 'add --only-transforms') -> list[int]:
    """The shape of a photo, if fling can prepare one as the training images were."""
    if not shape:
        raise ConfigError('this model was not trained to classify images')
    if own_scale:
        raise ConfigError(
            "this model's inputs came from a dataset class of your own, or from an npz file without bytes, so fling "
            f'cannot tell how to scale a photo; if they were fractions of 255 put through data.transforms, {way_out}'
        )
    return shape


def served_config(manifest: Manifest) -> dict[str, Any]:
    """The config that came with the model, for training on a folder of images."""
    recipe = manifest.recipe
    sections = recipe.model_dump(include={'model', 'learn', 'client'})
    if sections['learn'].get('output') is None:  # which a participant with few classes could not tell from its data
        sections['learn']['output'] = recipe.inferred.get('output')
    sections['model'] = portable_keys(recipe.model) | place_here(recipe.model, {})
    # Spelt out, these defaults would silently beat those of an algorithm that an override chooses.
    plain = {'name': 'base_group', 'aggregation_parameters': check_selector({}, 'selector')}
    sections['group'] = {key: value for key, value in recipe.group.items() if (key, value) not in plain.items()}
    return {'data': {'dataset': 'image_folder', 'transforms': recipe.transforms}, **sections}
