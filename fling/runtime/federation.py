"""The parts of an experiment, put together: data, clients, server and group."""

from collections.abc import Mapping
from typing import Any

import torch

from fling.component.client.stored import known_parts, pickled, unpickling
from fling.component.group import get_group
from fling.component.model_spec import ModelSpec, model_spec_of, shared_names
from fling.component.server import BaseServer, get_server
from fling.config.dicts import as_json
from fling.dataset import data_sampling, get_dataset
from fling.model.build import resolve_model, try_on_data
from fling.runtime.capacity import check_cohort_fits, check_model_fits
from fling.runtime.folder import changes
from fling.runtime.population import Population, Roster, States
from fling.utils.errors import ConfigError, DataError
from fling.utils.folders import CONFIG
from fling.utils.pickling import Codec, Deferred
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.streams import seeded
from fling.utils.weights import Weights


class Federation:
    """Loads and divides the data; ``assemble`` then builds the rest. Together they read a config and write nothing."""

    def __init__(self, args: Any, personalized: bool) -> None:
        self.args = args
        check_cohort_fits(args)
        with seeded(args.seed, 'data'):
            self.train_set, self.test_set = get_dataset(args, train=True), get_dataset(args, train=False)
        args.model = resolve_model(args, against_data=True)
        spec = model_spec_of(args)
        check_model_fits(spec.model)
        try_on_data(spec.model, args)
        spec.select(args.learn.finetune_parameters, 'learn.finetune_parameters')
        has_private = len(shared_names(spec, args)) < len(spec.initial)
        self.personalized = personalized or has_private or CLIENT_REGISTRY.get(args.client.name).personalized
        """Whether the scores that count are those of each client's own model."""
        if args.group.privacy is not None:
            self._check_private(spec)
        train_sets, test_sets = data_sampling(self.train_set, args, args.seed), None
        if self.personalized or 'before_aggregation' in args.learn.test_place:
            test_sets = data_sampling(self.test_set, args, args.seed, train=False)
        self.roster = Roster(args, train_sets, test_sets, spec)

    def _check_private(self, spec: ModelSpec) -> None:
        if len(spec.parameters) < len(spec.initial):
            raise ConfigError(
                "group.privacy: this model's buffers, such as batch norm's statistics, would escape without noise; "
                "use a model without any, such as a ResNet with norm='group'"
            )
        if self.personalized:
            raise ConfigError("group.privacy: the scores of clients' own models would escape without noise")

    def assemble(self, logger: Any, states: States) -> None:
        """Build the group. With a checkpoint, ``restore`` follows; without, ``clients.put_to_rest``."""
        args = self.args
        self.clients = Population(self.roster, {}, Codec())  # type: ignore[arg-type]
        with seeded(args.seed, 'group'):
            self.group = get_group(args, logger)
            self.group.server = get_server(args, self.test_set)
            self.group.clients = self.clients
            with self.group.following():
                self.group.initialize()
            self._heed_fed_keys()
        self.world = {
            'args': args,
            'train data': self.train_set,
            'test data': self.test_set,
            'roster': self.roster,
            **known_parts(self.group.broadcast.spec),
        }
        """What stored state and tasks refer to by name. The names are part of the checkpoint's format."""
        self.clients.states = states
        self.clients.codec = self.clients.codec.knowing(self.world)
        group = self.group
        self._codec = self.clients.codec.knowing(
            {'group': group, 'server': group.server, 'clients': self.clients, 'logger': logger}
        )

    def _heed_fed_keys(self) -> None:
        """A tensor that the clients have been told not to share is private, whatever the config says."""
        shared, server = self.group.broadcast, self.group.server
        keys = {name for client in (self.clients[0], self.clients[-1], *self.clients.awake) for name in client.fed_keys}
        if not keys.issuperset(shared.fed_keys):
            shared.fed_keys = tuple(name for name in shared.fed_keys if name in keys)
            first_name = shared.spec.first_name
            server.glob_dict = {name: x for name, x in server.glob_dict.items() if first_name[name] in keys}

    def snapshot(self, progress: dict[str, Any]) -> list[bytes]:
        """Everything but the clients, with the pipeline's own ``progress``, in pieces."""
        shared, server = self.group.broadcast, self.group.server
        server._drop_caches()
        kept = {name: value for name, value in vars(server).items() if name != '_stand_in'}
        group = {name: value for name, value in vars(self.group).items() if name != '_keys'}
        parts = {'broadcast': vars(shared), 'group': group, 'server': kept}
        if type(server) is BaseServer and _is_within(server.glob_dict, shared.weights):  # then it is stored only once
            sent = Deferred(Weights.only, Deferred(getattr, shared, 'weights'), list(server.glob_dict))
            parts['server'] = kept | {'glob_dict': Deferred(dict, Deferred(Weights.clone, sent))}
        dumped = {name: pickled(self._codec.dumps, state, f'the {name}') for name, state in parts.items()}
        return self._codec.pieces((dumped, {**progress, 'config': as_json(self.args)}))

    def restore(self, snapshot: bytes) -> dict[str, Any]:
        """Take up a snapshot; returns its ``progress``."""
        self.clients.forget()
        now, checkpoint = as_json(self.args), f'{self.args.other.logging_path}: its checkpoint'
        stand_in = self.group.server._stand_in
        with unpickling(checkpoint):
            dumped, progress = self._codec.loads(snapshot)
            for key, theirs, ours in changes(progress.pop('config', now), now):
                raise DataError(
                    f'{checkpoint} was made with {key}={theirs!r}, and its {CONFIG} says {ours!r}; '
                    'put back the one that was edited or replaced'
                )
            for name in list(dumped):
                self._codec.known[name].__dict__ = self._codec.loads(dumped.pop(name))
        self.group.server._stand_in = stand_in
        return progress


def _is_within(tensors: Mapping[str, Any], weights: Weights) -> bool:
    """Whether ``weights`` holds an exact copy of each of these."""

    def same(ours: Any, theirs: torch.Tensor) -> bool:
        alike = type(ours) is torch.Tensor and (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
        return alike and not ours.is_sparse and torch.equal(ours, theirs)

    return type(tensors) is dict and all(name in weights and same(x, weights[name]) for name, x in tensors.items())
