"""Local training for ``fling join``. It runs the simulator's own client class on the served weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fling.aggregation.methods import entries_of
from fling.component.broadcast import Broadcast
from fling.component.client import get_client
from fling.component.client.client_template import synced
from fling.component.client.uploads import diverged, fields_of
from fling.component.group import ParameterServerGroup, get_group
from fling.component.model_building import in_precision, shared_names
from fling.component.model_spec import ModelSpec
from fling.config import resolve_config
from fling.config.dicts import as_json
from fling.dataset import data_sampling
from fling.engine.plan import Plan
from fling.engine.process import Runtime, device_of
from fling.launcher import usable_cores
from fling.runtime.actions import start_work
from fling.serve.alignment import Photos, aligned_split, check_categories, lacks_columns, same_inputs, sample_digest
from fling.serve.bundle import Manifest, check_fit
from fling.serve.frozen_base import place_here, portable_keys
from fling.serve.own_code import check_code
from fling.serve.portable import build_model, require_images
from fling.serve.remote import Download, Terms
from fling.serve.served import some
from fling.utils.console import notice
from fling.utils.errors import ConfigError
from fling.utils.overriding import overrides
from fling.utils.scheduler import LRScheduler
from fling.utils.weights import Weights, first_non_finite

_GROUP_MAY_HAVE = {'Options', 'by_samples', 'check', 'eval_weights', 'plain_update'}
"""What a group may override without a part in the rounds. Any other member, also a future one, is refused."""
_HONOURED = {
    'client': {'name', 'client_num', 'val_frac'},
    'group': {'name', 'aggregation_parameters', 'include_non_param', 'include_frozen'},
    'learn': {'device', 'local_eps', 'batch_size', 'test_batch_size', 'optimizer', 'scheduler', 'loss', 'metrics'}
    | {'global_eps', 'precision', 'threads', 'local_steps', 'keep_optimizer', 'max_grad_norm', 'micro_batch_size'},
}
_NOT_THE_CLIENTS = {
    'client': {'sample_rate', 'memory_mb'},
    'group': {'aggregation_method', 'server_optimizer'},
    'learn': {'engine', 'test_place', 'finetune_parameters', 'finetune_eps'},
}
"""The server decides these, or they do not bear on training. A common key in neither table must keep its default."""
_PAYLOAD = 'the protocol carries only the shared weights and a sample count'


class Participant:
    """Trains on ``data``: the number of a shard of the config's dataset, or a folder of class folders.

    What the server shares is trained and uploaded, and what the algorithm keeps private is trained and kept. Any other
    layer is frozen: it will never change on the server, so the shared layers must not come to rely on a change in it.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        data: int | Path,
        first: Download,
        terms: Terms,
        seed: int,
        only_transforms: bool,
    ) -> None:
        self.args = args = resolve_config(config, seed)
        group = get_group(args, None)
        _check_group(group, terms)
        _check_config(args, first.manifest)
        args.model = {**first.manifest.recipe.model, **portable_keys(args.model)}
        model = in_precision(build_model(first.manifest, first.weights, args.model), args)
        if 'code' not in (args.other.allow_changed or ()):
            check_code(first.manifest.code, args, side='client')
        fed_keys = shared_names(ModelSpec(model), args)
        if private := set(terms.shared) - set(fed_keys):
            raise ConfigError(
                f'the server shares {some(private)}, which this config keeps private; '
                "change group.aggregation_parameters here, or the server's layer_index or shared"
            )
        for name, parameter in model.named_parameters():
            if name in fed_keys and name not in terms.shared:
                parameter.requires_grad_(False)
        spec = ModelSpec(model)
        self._broadcast = Broadcast(spec, spec.initial, fed_keys)
        self._uploaded = terms.shared
        dataset, client_id, self._identity = _open_data(args, data, first.manifest, only_transforms)
        self.client = get_client(args, client_id, dataset, broadcast=self._broadcast)
        self.samples = self.client.sample_num if group.by_samples else 1

    def update_id(self, model: Download) -> str:
        """An id for this client's update of this model. It outlasts a restart, so a resent update counts once."""
        return hashlib.sha256(f'{self._identity}/{model.digest}'.encode()).hexdigest()

    def restore_private(self, weights: Weights) -> None:
        initial = self._broadcast.spec.initial
        check_fit(weights, initial)
        private = initial.only(name for name in initial if name not in self._broadcast.fed_keys)
        synced(self.client).weights = private.map(lambda own, saved: saved.to(own), weights)

    def train(self, model: Download) -> tuple[Weights, dict[str, float]]:
        """The new values of the shared tensors after one round of local training, and its metrics."""
        shared, learn = self._broadcast, self.args.learn
        initial = shared.spec.initial
        check_fit(model.weights, initial)
        shared.weights = initial | initial.only(shared.fed_keys).map(lambda own, new: new.to(own), model.weights)
        shared.version, shared.round = shared.version + 1, model.step
        # A server has no last round, but a schedule is only known to be valid up to the config's.
        lr = LRScheduler(learn.optimizer.lr, learn.scheduler).get_lr(min(model.step, learn.global_eps - 1))
        with Runtime(learn.threads or usable_cores()).applied(device_of(self.args)):
            (read,) = start_work([self.client], 'train', {'lr': lr}, Plan('loop', 'one client', 1))
            metrics, fields = read(), fields_of(self.client)
        update, buffers = Weights(fields.pop('update', {})), fields.pop('buffers', {})
        if fields or not set(self._uploaded) <= {*update, *buffers}:
            what = f'also uploads {some(fields)}' if fields else 'does not upload all the shared weights'
            raise ConfigError(f'{self.args.client.name} cannot join: it {what}, and {_PAYLOAD}')
        trained = (update + shared.weights | buffers).only(self._uploaded)
        if bad := first_non_finite(trained):
            raise diverged(model.step, self.client.client_id, bad)
        return trained, metrics or {}


def _check_group(group: ParameterServerGroup, terms: Terms) -> None:
    args = group.args
    hooks = {name for name in vars(ParameterServerGroup) if not name.startswith('__')} - _GROUP_MAY_HAVE
    if overrides(group, ParameterServerGroup, *hooks):
        raise ConfigError(f'{args.client.name} cannot join: it needs {args.group.name} on the server, and {_PAYLOAD}')
    plain = resolve_config({'data': {'dataset': 'digits'}, 'model': {'name': 'mlp'}})
    for section, honoured in _HONOURED.items():
        for key in sorted(plain[section].keys() - honoured - _NOT_THE_CLIENTS[section]):
            if args[section][key] != plain[section][key]:
                raise ConfigError(f'{section}.{key}: this works only in the simulator; {_PAYLOAD}')
    for key in ('aggregation_method', 'server_optimizer'):
        spec = args.group[key]
        names = [entry['name'] for entry in entries_of(spec)] if spec else []
        if not {'avg', *terms.strategy.split(', then ')}.issuperset(names):
            name = ', then '.join(names)
            notice(f"group.{key} is {name} here, but the server's strategy counts, and that is {terms.strategy!a}.")


def _check_config(args: Any, manifest: Manifest) -> None:
    if not same_inputs(args.data.transforms, manifest):
        notice("The served model's data.transforms are used, since this config's would give it other inputs.")
        args.data.transforms = manifest.recipe.transforms
    own = as_json(portable_keys(args.model))
    place = place_here(manifest.recipe.model, own)  # The base's digest says whether it is the same.
    for key, value in own.items():
        if key not in place and manifest.recipe.model.get(key) != value:
            raise ConfigError(
                f'model.{key} is {value!r} here, but {manifest.recipe.model.get(key)!r:.60} on the server'
            )


def _open_data(args: Any, data: int | Path, manifest: Manifest, only_transforms: bool) -> tuple[Any, int, str]:
    """The training data, the client's id, and a text that sets this client apart from the others."""
    if isinstance(data, Path):
        shape = require_images(manifest.image_shape, manifest.own_scale and not only_transforms)
        photos = Photos({'data': {'transforms': args.data.transforms}}, data, manifest, shape)
        return photos, int(photos.digest[:7], 16), photos.digest
    if not 0 <= data < args.client.client_num:
        raise ConfigError(f'--shard: the config has the shards 0 to {args.client.client_num - 1}, not {data}')
    checked = 'data' not in (args.other.allow_changed or ())
    if checked and lacks_columns(args, manifest):
        raise ConfigError(
            'the served model is from fling 0.3.0 or earlier, and does not say which columns and scaling it reads; '
            'pretrain again, or, if this is the very table of its pretraining, add --allow-changed data'
        )
    dataset = aligned_split(args, True, manifest, 'data.dataset')
    if checked and args.data.dataset == 'table':
        check_categories(dataset)
    shards = data_sampling(dataset, args, args.seed)
    return shards[data], data, f'{args.data.dataset}/{shards.fingerprint()}/{data}/{sample_digest(shards[data])}'
