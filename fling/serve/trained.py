"""Loading a trained model, with the preprocessing of its training, from a zip or a run's folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easydict import EasyDict
from torch import nn

from fling.config import resolve_config, with_overrides
from fling.config.dicts import as_json
from fling.config.recorded import Recorded
from fling.dataset import describe
from fling.dataset.provenance import described
from fling.pipeline import Run
from fling.serve.bundle import readable
from fling.serve.frozen_base import place_here
from fling.serve.own_code import SavedServer, check_code, code_of, hooks_in, new_server, uses_hooks
from fling.serve.portable import build_model, has_own_scale, load_bundle, photo_shape
from fling.serve.store import MODEL
from fling.utils import folders
from fling.utils.errors import ConfigError, DataError
from fling.utils.trust import UntrustedError


@dataclass
class Trained:
    model: nn.Module
    class_names: list[str]
    record: Mapping[str, Any] | None
    """The ``data_record`` of its training; ``None`` up to fling 0.3.0."""
    image_shape: list[int] | None
    transforms: Mapping[str, Any]
    bit_depth: int | None
    table_options: Mapping[str, Any]
    own_scale: bool
    server: Any
    """The server whose ``preprocess_data`` and ``predict`` it was tested with, if those are the user's."""
    task: str | None
    output: int | str | None
    """The config's ``data.task`` and ``learn.output``, or what was inferred in their place."""
    config: Mapping[str, Any]
    """Its ``model`` and ``data`` sections name the tokenizer on this machine."""


def open_trained(source: Path, config: Mapping[str, Any] | None, check: bool) -> Trained:
    """Load a zip, a ``model_dir`` or a run's folder. With ``check``, code that has been edited since is refused."""
    if source.name == folders.MODEL:
        source = source.parent
    if os.path.isfile(source / MODEL):
        source = source / MODEL
    if not os.path.isdir(source):
        trained = _from_zip(source, config, check)
    elif os.path.isfile(source / folders.CONFIG):
        trained = _from_run(Run(source), check)
    else:
        raise DataError(f"{source} holds neither a {MODEL} nor a run's {folders.CONFIG}")
    if (config or {}).get('data', {}).get('dataset') in ('table', 'text'):  # It may say how the new file is written.
        trained.table_options = {**trained.table_options, **(config or {})['data']}
    if trained.server is not None and not uses_hooks(trained.server):
        trained.server = None
    elif trained.server is not None:
        trained.server.scored_model = trained.model
    return trained


def _from_zip(path: Path, config: Mapping[str, Any] | None, check: bool) -> Trained:
    manifest, weights = load_bundle(path)
    stored, own = manifest.recipe.model, (config or {}).get('model', {})
    model = build_model(manifest, weights, own).eval()
    transforms, hooks = manifest.recipe.transforms, hooks_in(manifest.code)
    if hooks and config is None:
        raise ConfigError(f'this model was trained with its own {hooks[0]}; give the config of its pretraining with -c')
    args = (
        resolve_config(with_overrides(config, {'learn.device': 'cpu'}), manifest.recipe.seed)
        if hooks and config
        else {}
    )
    if check:
        given = {'model': {**stored, **own}}
        check_code(manifest.code, {**args, **given, 'data': {'transforms': transforms}})
    return Trained(
        model,
        manifest.class_names,
        manifest.record,
        manifest.image_shape,
        transforms,
        manifest.bit_depth,
        manifest.table_options,
        manifest.own_scale,
        new_server(args) if hooks else None,
        *_task_and_output(manifest.recipe.learn, manifest.recipe.inferred),
        {'model': stored | place_here(stored, as_json(own)), 'data': (config or {}).get('data', {})},
    )


def _from_run(run: Run, check: bool) -> Trained:
    recorded, config = Recorded(run.record, run.path), run.record['config']
    record = run.provenance.data and readable(run.provenance.data)
    code, own = run.provenance.code, recorded.own_kinds()
    may_have_hooks = bool(own & {'client', 'server'} if code is None else hooks_in(code))
    recorded.load_code(['model', 'transform', *['client', 'server'] * may_have_hooks, *['dataset'] * (not record)])
    if check:
        check_code(code or {}, config)
    model, server = run.model(), None
    if hooks := may_have_hooks and hooks_in(code_of(config, True).digests):
        try:
            server = SavedServer(run.path, run.record).load()
        except UntrustedError:
            raise
        except (ConfigError, DataError) as error:
            raise DataError(f'to repeat its own {hooks[0]}, {run.path} must be set up again: {error}') from None
    if record:
        data, depth = described(record), (record['preprocessing'] or {}).get('bit_depth')
    else:
        with recorded.at_home():
            data, depth = describe(EasyDict(recorded.with_paths())), 16
    transforms = (record or config['data'])['transforms']
    return Trained(
        model,
        list(data.class_names),
        record,
        photo_shape(data),
        transforms,
        depth,
        config['data'],
        has_own_scale(record, 'dataset' in own),
        server,
        *_task_and_output(config['learn'], config['other'].get('inferred', {})),
        recorded.with_paths(),
    )


def _task_and_output(learn: Mapping[str, Any], inferred: Mapping[str, Any]) -> tuple[str | None, int | str | None]:
    return inferred.get('task'), inferred.get('output') if learn.get('output') is None else learn['output']
