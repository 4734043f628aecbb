"""The first model of a round server, trained in one place."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fling.component.client_models import models_key
from fling.component.model_building import model_spec_of
from fling.config import resolve_config, schema
from fling.config.dicts import merge
from fling.dataset import get_dataset
from fling.dataset.privacy import privacy_key
from fling.engine.modules import all_tensors
from fling.pipeline import generic_model_pipeline
from fling.serve.bundle import write_bundle
from fling.serve.frozen_base import find_base
from fling.serve.own_code import code_of, hooks_in, new_server, uses_hooks
from fling.serve.portable import manifest_of
from fling.serve.store import MODEL, lock_directory
from fling.utils import folders
from fling.utils.errors import ConfigError, FlingError
from fling.utils.files import replacing
from fling.utils.streams import seeded

RUN_FOLDER = 'pretraining'
_ABOUT_ROUNDS = {'scheduler', 'local_steps', 'patience', 'test_place', 'engine'}


def pretrain(
    config: Mapping[str, Any], directory: Path, epochs: int, samples: int | None = None, seed: int = 0
) -> Path:
    """Train the config's model on ``samples`` of its training data, by default all, and write ``model.zip``.

    This is a run of the simulator with one client and one epoch a round, so its folder has the usual curves.

    Args:
        config: An experiment's config. Its algorithm, partition and schedule are not used.
        directory: The server's ``model_dir``.
        epochs: The number of passes over the samples.
        samples: How many to train on.
        seed: The run's seed.

    Returns:
        The path of the zip, as in ``pretrain(config, Path('model'), epochs=2)``.
    """
    args = resolve_config(config, seed)
    if key := privacy_key(args):
        raise ConfigError(
            f'{key}: pretraining reads the data in one place without noise, and fling serve adds none either; '
            f'use fling run, or a config without {key}'
        )
    if key := models_key(args):
        raise ConfigError(f'client.{key}: fling serve has one model for all clients; use fling run, or leave this out')
    if args.model.get('lora_mode') == 'merging':
        raise ConfigError(f"algorithm: {args.client.name} needs its own server rule; use fling run, or serve 'fedit'")
    path = directory / MODEL
    data_path = Path(args.data.data_path).expanduser()
    if args.data.dataset == 'image_folder' and directory.resolve().is_relative_to(data_path.resolve()):
        raise ConfigError(
            f'-o {directory}: this lies in the input {data_path}, and would pass for images; choose another'
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = lock_directory(directory)
    except OSError as error:
        raise FlingError(f'cannot write to {directory}: {error.strerror}') from None
    try:
        if path.exists():
            raise FlingError(f'{path} exists, and may hold the work of many rounds; move it, or choose another folder')
        with seeded(args.seed, 'data'):
            dataset = get_dataset(args, train=True)  # Held, so that describing it does not load it again.
        if samples is not None and samples > len(dataset):
            raise ConfigError(f'--samples: the dataset has only {len(dataset):,} training samples')
        with_hooks = bool(hooks_in(code_of(args, True).digests)) and uses_hooks(
            new_server(resolve_config(config, seed))
        )
        run = generic_model_pipeline(_central(args, directory / RUN_FOLDER, epochs, samples, with_hooks), seed)
        args.other.inferred = run.config.other.inferred
        trained = torch.load(run.path / folders.MODEL, weights_only=True)
        base, left_out = find_base(args, trained)
        manifest = manifest_of(args, run.provenance.data, with_hooks, base, left_out)
        names = [name for name in all_tensors(model_spec_of(args).model) if name not in left_out]
        archive = write_bundle(manifest, {name: trained[name] for name in names})
        try:
            with replacing(path) as file:
                file.write(archive)
        except OSError as error:
            raise FlingError(f'cannot write {path}: {error.strerror}; the weights are in {run.path}') from None
    finally:
        lock.release()
    return path


def _central(args: Any, folder: Path, epochs: int, samples: int | None, with_hooks: bool) -> dict[str, Any]:
    """The config for training in one place, without the algorithm, the partition and the schedule.

    The client's and the server's classes are kept if the model needs their hooks.
    """
    kept = (args.learn if with_hooks else schema.Learn.model_fields).keys() - _ABOUT_ROUNDS
    classes = {
        'client': {'name': args.client.name},
        'server': args.server,
        'group': {'name': args.group.name, 'aggregation_parameters': {'name': 'all', 'keywords': [], 'roles': []}},
    }
    central = {
        'data': {**args.data, 'sample_method': {'name': 'uniform', 'train_num': samples or 0, 'test_num': 0}},
        'model': args.model,
        'learn': {**{key: args.learn[key] for key in kept}, 'global_eps': epochs, 'local_eps': 1},
        'client': {'client_num': 1},
        'launcher': {'name': 'serial'},
        'other': {
            'logging_path': str(folder),
            'test_freq': 1,
            'quiet': args.other.quiet,
            'resume_path': args.other.resume_path,
        },
        'extra': args.extra,
    }
    return merge(central, classes if with_hooks else {})
