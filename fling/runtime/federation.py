"""The parts of an experiment, put together: data, clients, server and group."""

from pathlib import Path
from typing import Any

from fling.component.broadcast import HELD, global_weights, set_global_weights
from fling.component.client.stored import attributes_of, known_parts, naming_unpicklable, unpickling
from fling.component.client_models import add_variants
from fling.component.group import ParameterServerGroup, get_group
from fling.component.inference import infer_task
from fling.component.model_building import load_frozen, model_spec_of, shared_names
from fling.component.model_spec import ModelSpec
from fling.component.server import get_server
from fling.config.dicts import as_json
from fling.dataset import data_sampling, get_dataset
from fling.dataset.base import ArraySource, reads_in_blocks
from fling.dataset.privacy import is_private, privacy_key
from fling.engine.modules import instantiate
from fling.engine.per_sample.private import hold_statistics
from fling.engine.process import device_of
from fling.model.build import resolve_model, try_on_data
from fling.runtime import migration
from fling.runtime.capacity import check_cohort_fits, check_model_fits
from fling.runtime.clients import ClientFactory, ClientStore
from fling.runtime.folder import changes
from fling.runtime.store import FORMAT, Store
from fling.utils.errors import ConfigError, DataError
from fling.utils.folders import CONFIG, MODEL
from fling.utils.overriding import overrides
from fling.utils.pickling import Codec
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY
from fling.utils.streams import seeded
from fling.utils.weights import Weights


class Federation:
    """Loads and divides the data; ``assemble`` then builds the rest. Together they read a config and write nothing.

    ``earlier`` is for a run that fling 0.3.0 or earlier began, in which no tensor was frozen.
    """

    def __init__(self, args: Any, personalized: bool, earlier: bool = False) -> None:
        self.args = args
        check_cohort_fits(args)
        with seeded(args.seed, 'data'):
            self.train_set, self.test_set = get_dataset(args, train=True), get_dataset(args, train=False)
        args.model = resolve_model(args, against_data=True)
        if earlier and model_spec_of(args).frozen:
            args.group.include_frozen = True
        spec = model_spec_of(args)
        spec.strict = not earlier
        check_model_fits(spec.model)
        try_on_data(spec.model, args)
        if spec.frozen and not spec.parameters:
            raise ConfigError('model: every parameter is frozen (requires_grad=False), so there is nothing to train')
        infer_task(args, spec.model, self.train_set, spec.strict)
        spec.select(args.learn.finetune_parameters, 'learn.finetune_parameters')
        add_variants(spec, args, self.train_set)
        for variant in spec.variants:
            check_model_fits(variant.model)
        has_private = any(len(shared_names(x, args)) < len(x.initial) for x in (spec, *spec.variants))
        kinds = CLIENT_REGISTRY.get(args.client.name), GROUP_REGISTRY.get(args.group.name)
        self.personalized = personalized or has_private or any(kind.personalized for kind in kinds)
        """Whether the scores that count are those of each client's own model."""
        if is_private(args):
            self._check_private(spec)
        train_sets, test_sets = data_sampling(self.train_set, args, args.seed), None
        if self.personalized or 'before_aggregation' in args.learn.test_place or args.client.unseen_frac:
            test_sets = data_sampling(self.test_set, args, args.seed, train=False)
        self.factory = ClientFactory(args, train_sets, test_sets, spec)

    def _check_private(self, spec: ModelSpec) -> None:
        if self.args.learn.privacy is not None:
            for each in (spec, *spec.variants):
                hold_statistics(instantiate(each.model, each.initial).train())
        elif len(spec.parameters) < len(spec.initial):
            raise ConfigError(
                "group.privacy: this model's buffers, such as batch norm's statistics, would escape without noise; "
                "use a model without any, such as a ResNet with norm='group'"
            )
        if self.personalized:
            raise ConfigError(f"{privacy_key(self.args)}: the scores of clients' own models would escape without noise")

    def assemble(self, logger: Any, store: Store) -> None:
        """Build the group. With a checkpoint, ``restore`` follows; without, ``clients.save``."""
        args, self._store = self.args, store
        self.clients = ClientStore(self.factory, {}, Codec(device=device_of(args)))  # type: ignore[arg-type]
        with seeded(args.seed, 'group'):
            self.group = group = get_group(args, logger)
            group.server, group.clients = get_server(args, self.test_set), self.clients
            if differ := bool(self.factory.start.spec.variants):
                self.clients.broadcast_for = group.broadcast_for
            with group.following():
                group.initialize()
            if not differ:
                self._heed_fed_keys()
            if overrides(group, ParameterServerGroup, 'weights_for'):
                self.clients.broadcast_for = group.broadcast_for
        group.broadcast.spec.seal()
        self.objects = {
            'args': args,
            'train data': self.train_set,
            'test data': self.test_set,
            'client factory': self.factory,
            **known_parts(group.broadcast.spec),
        }
        """What stored state and tasks refer to by name. The names are part of the checkpoint's format."""
        self.clients.states, self.clients.codec = store, self.clients.codec.knowing(self.objects)
        if overrides(group, ParameterServerGroup, 'message_for'):
            self.clients.message_for = group.message_for
        self._codec = self.clients.codec.knowing(
            {'group': group, 'server': group.server, 'clients': self.clients, 'logger': logger}
        )

    def _heed_fed_keys(self) -> None:
        """A tensor that the clients have been told not to share is private, whatever the config says."""
        broadcast, server = self.group.broadcast, self.group.server
        keys = {name for x in (self.clients[0], self.clients[-1], *self.clients.loaded) for name in x.fed_keys}
        if not keys.issuperset(broadcast.fed_keys):
            broadcast.fed_keys = tuple(name for name in broadcast.fed_keys if name in keys)
            set_global_weights(server, broadcast.weights.only(broadcast.fed_keys))

    def has_data_in_memory(self) -> bool:
        """Whether both datasets are known to be read from arrays, and so need no open file or connection."""
        datasets = self.train_set, self.test_set
        return all(reads_in_blocks(x) and type(x).read is ArraySource.read for x in datasets)

    def saved_weights(self) -> Weights:
        """What the run's model file holds: the global model, or else the shared tensors; and `stored_frozen`."""
        spec = self.group.broadcast.spec
        spec.check_frozen()
        return Weights(spec.stored_frozen()) | (self.group.eval_weights() or global_weights(self.group.server))

    def snapshot(self, progress: dict[str, Any]) -> list[bytes]:
        """Everything but the clients, with the pipeline's own ``progress``, in pieces."""
        broadcast = self.group.broadcast
        server = {name: x for name, x in attributes_of(self.group.server).items() if name not in (HELD, 'stand_in')}
        group = {name: x for name, x in vars(self.group).items() if name != 'round_keys'}
        dumped = {}
        for name, attributes in {'broadcast': vars(broadcast), 'group': group, 'server': server}.items():
            with naming_unpicklable(self._codec.dumps, attributes, f'the {name}'):
                dumped[name] = self._codec.dumps(attributes)
        return self._codec.pieces(
            (dumped, {**progress, 'config': as_json(self.args), 'frozen': broadcast.spec.checksums})
        )

    def restore(self, snapshot: bytes, for_writing: bool = False) -> dict[str, Any]:
        """Take up a snapshot from the store that ``assemble`` was given; returns its ``progress``."""
        self.clients.forget()
        now, checkpoint = as_json(self.args), f'{self.args.other.logging_path}: its checkpoint'
        old, stand_in = self._store.format < FORMAT, self.group.server.stand_in
        codec = migration.old_codec(self._codec) if old else self._codec
        with unpickling(checkpoint):
            dumped, progress = codec.loads(snapshot)
            for key, theirs, ours in changes(progress.pop('config', now), now):
                raise DataError(
                    f'{checkpoint} was made with {key}={theirs!r}, and its {CONFIG} says {ours!r}; '
                    'put back the one that was edited or replaced'
                )
            for name in list(dumped):
                attributes = codec.loads(dumped.pop(name))
                codec.known[name].__dict__ = migration.upgraded_part(name, attributes) if old else attributes
        server, broadcast = self.group.server, self.group.broadcast
        if stand_in:
            server.stand_in = stand_in
        if 'glob_dict' not in vars(server):
            set_global_weights(server, broadcast.weights.only(broadcast.fed_keys))
        load_frozen(broadcast.spec, progress.pop('frozen', {}), Path(self.args.other.logging_path, MODEL))
        if old:
            progress['memo'] = migration.upgraded_memo(progress['memo'])
            states = migration.OldStates(self._store, self.clients.codec, self.factory.kind)
            if for_writing:
                states.upgrade_all()
            else:
                self.clients.states = states
        return progress
