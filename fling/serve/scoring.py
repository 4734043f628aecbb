"""Scoring the served model on a test set that the operator names."""

import hashlib
import logging

from fling.component.client import ClientTemplate
from fling.component.inference import infer_task
from fling.component.model_building import in_precision
from fling.component.server import BaseServer, get_server
from fling.config import load_config, resolve_config, with_overrides
from fling.engine.modules import instantiate
from fling.serve.alignment import Photos, aligned_split, lacks_columns, same_inputs, sample_digest
from fling.serve.archive import read_zip
from fling.serve.bundle import read_bundle
from fling.serve.own_code import check_code
from fling.serve.portable import build_model, require_images, served_config
from fling.serve.served import ServedModel
from fling.serve.settings import Settings
from fling.utils.errors import ConfigError
from fling.utils.logger import finite
from fling.utils.overriding import overrides
from fling.utils.registry_utils import CLIENT_REGISTRY, is_builtin

log = logging.getLogger('fling.serve')

Scores = dict[str, float | None]


class ServedScorer:
    """Scores as the simulator's server does: on ``test_images``, or on the test split of ``test_config``."""

    def __init__(self, settings: Settings, archive: bytes, model: ServedModel) -> None:
        key = 'test_images' if settings.test_images else 'test_config'
        if model.kind != 'fling':
            raise ConfigError(f'{key}: fling can serve a DL4J model, but cannot run it to score it')
        manifest, self._weights = read_bundle(read_zip(archive))
        config = load_config(settings.test_config).args if settings.test_config else served_config(manifest)
        args = resolve_config(with_overrides(config, {'learn.device': 'cpu'}), manifest.recipe.seed)
        if not same_inputs(args.data.transforms, manifest):
            raise ConfigError(f'{key}: its data.transforms are not those that the served model was trained with')
        if settings.test_images:
            way_out = 'name a config of an image_folder as test_config, in the place of test_images'
            shape = require_images(manifest.image_shape, manifest.own_scale, way_out)
            data = Photos({'data': {'transforms': args.data.transforms}}, settings.test_images, manifest, shape, False)
            contents = data.digest
        else:
            if lacks_columns(args, manifest):
                raise ConfigError(
                    f'{key}: the served model is from fling 0.3.0 or earlier, and does not say which columns and '
                    f'scaling it reads; pretrain again, or leave {key} out'
                )
            data = aligned_split(args, False, manifest, key)
            if not len(data):
                raise ConfigError(f'{key}: {args.data.dataset} has no test samples')
            contents = sample_digest(data)
        self.samples = len(data)
        self.test_set = hashlib.sha256(f'{self.samples}/{contents}'.encode()).hexdigest()[:16]
        self._server = get_server(args, data)
        self._template = build_model(manifest, self._weights, args.model)
        check_code(manifest.code, args, f'leave {key} out')
        infer_task(args, in_precision(self._template, args), data)
        client = CLIENT_REGISTRY.get(args.client.name)
        own_test = overrides(self._server, BaseServer, 'preprocess_data', 'predict', 'score', 'test_step', 'test')
        chosen = args.server.client_hooks
        for hook in chosen or () if own_test or chosen is not None else ('preprocess_data', 'predict'):
            if not is_builtin(getattr(client, hook, ClientTemplate)):
                raise ConfigError(
                    f'{key}: {client.__name__} has its own {hook}, which the score would go without; '
                    'give that method to a subclass of BaseServer too, and set server.name'
                )

    def score(self, model: ServedModel) -> Scores:
        module = in_precision(instantiate(self._template, self._weights | model.shared), self._server.args)
        return {name: finite(value) for name, value in (self._server.test(module) or {}).items()}

    def try_to_score(self, model: ServedModel) -> Scores | None:
        """``score``, or ``None`` if it fails, so that a missing test file cannot keep a round from closing."""
        try:
            return self.score(model)
        except Exception as error:
            log.error('The new model has no score: %s: %s', type(error).__name__, error)
            return None
