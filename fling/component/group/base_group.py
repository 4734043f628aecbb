"""FedAvg's server side, and the hooks through which an algorithm changes it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fling.aggregation.methods import entries_of
from fling.aggregation.uploads import MEAN, Compress, Gathered, PartialAggregate, UploadChain, UploadStep
from fling.component.broadcast import Broadcast, global_weights, set_global_weights
from fling.component.client.client_template import synced
from fling.component.client.state import state_of
from fling.component.client.stored import detached_copy
from fling.component.client.uploads import collect
from fling.component.client_models import dealt, models_key
from fling.component.faults.wiring import Attack, forgery_for
from fling.component.group.defence import round_info
from fling.component.group.participation import are_present, draw_cohort, unseen_clients
from fling.component.group.privacy import ClientPrivacy
from fling.component.model_building import model_spec_of, shared_names
from fling.component.model_spec import ModelSpec
from fling.component.phase import Phase
from fling.component.server.client_scoring import appoint_stand_in
from fling.component.server.phases import Schedule, Until, run_phase
from fling.dataset import Shard, need_public, training_set
from fling.dataset.public import public_rows
from fling.engine.job import Outcome
from fling.engine.process import device_of
from fling.utils.copying import copy_model
from fling.utils.devices import SyncQueue
from fling.utils.errors import ConfigError, DivergedError, FlingError
from fling.utils.options import BaseOptions, build_named
from fling.utils.overriding import overrides
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY, SERVER_OPTIMIZER_REGISTRY
from fling.utils.streams import client_sampling, cohort_size, numpy_stream
from fling.utils.weights import Weights, first_non_finite, nbytes_of

Survey = Callable[[str, Broadcast], Weights]


@GROUP_REGISTRY.register('fedrod_group')  # FedRoD's stored runs and sweeps go by this name
@GROUP_REGISTRY.register('base_group')
class ParameterServerGroup:
    """The clients and the server. Each round adds the clients' combined update to the shared parameters.

    An algorithm overrides the hooks ``setup``, ``message`` and ``combine``; anything picklable that it keeps on
    ``self`` is part of checkpoints. Overriding ``initialize``, ``aggregate`` or ``sync`` works too, with or without
    ``super()``. With the last two, the trained weights travel to the driver, where ``self.clients`` holds them.

    Args:
        args: The resolved config.
        logger: The run's ``Logger``.

    Attributes:
        clients: A sequence of all clients.
        server: The ``BaseServer``, whose ``glob_dict`` holds the shared tensors.
        server_optimizer: The one that ``group.server_optimizer`` names, or ``None``.

    Example:
        A server that takes half of each step::

            @GROUP_REGISTRY.register('half_group')
            class HalfGroup(ParameterServerGroup):
                def combine(self, gathered):
                    self.apply(gathered['update'] * 0.5, gathered.get('buffers', {}))
    """

    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The algorithm's own keys in ``learn``."""
    by_samples: ClassVar[bool] = True
    """Whether a client weighs as much as its training data, or all weigh the same."""
    keep_uploads: ClassVar[bool] = False
    """Whether ``combine`` needs each client's upload, rather than their combination."""
    plain_update: ClassVar[bool] = True
    """Whether ``combine`` passes the combined ``update`` to ``apply`` and needs no other field. Only then do server
    optimizers, robust rules, compression and privacy go with it."""
    model_shaped: ClassVar[tuple[str, ...]] = ('update', 'buffers')
    """If clients have different models, the fields of an upload that have the shapes of the sender's model. Those are
    combined only among the clients of one model, in ``gathered.by_model``."""
    personalized: ClassVar[bool] = False
    """Whether the scores that count are those of each client's own model, whatever the client's class says."""
    uneven_downloads: ClassVar[bool] = False
    """Whether the simulated clock should ask ``download_bytes`` client by client, and not take the cohort's mean."""
    round_strategy: ClassVar[type | None] = None
    """A subclass of ``fling.runtime.rounds.Round`` that plays the rounds; by default they are synchronous."""
    participation: ClassVar[tuple[str, ...]] = ('unseen_frac', 'availability', 'sampler')
    """Which of these keys of ``client`` it honours. A subclass with its own ``sample``, ``round_strategy`` or
    ``aggregate`` honours none, unless it sets this too."""
    round_keys: Any
    """In a private run, the secret keys of the rounds. The pipeline sets them; they are not stored with it."""
    adapted_clip: float | None = None
    """Under ``group.privacy.adaptive_clip``, the bound for the next round."""
    dp_sgd_safe: ClassVar[bool] = False
    """A class with its own ``sample`` or ``round_strategy`` sets this if those read no client's samples."""

    def __init__(self, args: Any, logger: Any) -> None:
        self.args = args
        self.logger = logger
        self.clients: Any = []
        self.server: Any = None
        optimizer = args.group.server_optimizer
        self.server_optimizer = optimizer and build_named(SERVER_OPTIMIZER_REGISTRY, optimizer)

    @classmethod
    def check(cls, args: Any) -> None:
        """Raise a ``ConfigError`` if the resolved config ``args`` makes no sense for this algorithm."""

    @classmethod
    def most_turns(cls, args: Any) -> int:
        """How often one client can train in a round. A budget in ``learn.privacy`` must last for that."""
        return 1

    # Hooks.

    def setup(self) -> None:
        """Create the algorithm's state. The initial weights are in place, and nothing has been broadcast yet."""

    def cohort_size(self) -> int:
        """About how many clients train in a round."""
        return cohort_size(self.population, self.args.client.sample_rate)

    def sample(self, train_round: int) -> list[int]:
        """The ids of the clients that take part in a round of a built-in pipeline."""
        if self.args.group.privacy is not None:
            drawn = np.array(ClientPrivacy(self.args).cohort(self.round_keys, train_round), np.int64)
            return drawn[are_present(self.args, drawn, train_round)].tolist()
        if any(self.args.client[key] for key in ParameterServerGroup.participation):
            return draw_cohort(self.args, train_round, self.clients.factory.train_sets)
        rng = numpy_stream(self.args.seed, 'cohort', train_round)
        return client_sampling(range(len(self.clients)), self.args.client.sample_rate, rng)

    def active_parameters(self, train_round: int) -> tuple[str, ...] | None:
        """The names of the shared parameters that a round trains and uploads; ``None`` for all of them."""
        return None

    def message(self) -> dict[str, Any]:
        """What every client gets along with the weights, as ``client.received``: tensors, ``Weights`` and numbers."""
        return {}

    def message_for(self, client_id: int) -> dict[str, Any]:
        """What one client gets instead, and is billed for. It is asked more than once, so it must change no state."""
        return self.broadcast.message

    def message_to(self, client_ids: Sequence[int]) -> dict[str, Any]:
        """As much of ``message`` as a cohort needs to train. A built-in pipeline sends its workers only that."""
        return self.broadcast.message

    def combine(self, gathered: Gathered) -> None:
        """Move the server's state by a round's uploads, which ``gathered`` holds combined, field by field."""
        self.apply(gathered.get('update', {}), gathered.get('buffers', {}))

    def before_test(self, survey: Survey) -> None:
        """Runs after the aggregation of a round that is tested, and of the last. Training must not depend on it.

        Args:
            survey: ``survey(name, broadcast)`` has every client take that broadcast and call its method of that name,
                and gives the mean of the ``Weights`` that they return, by samples. No traffic or time is counted.
        """

    def eval_weights(self) -> Weights | None:
        """The global model to score and save; ``None`` if some tensors are private, so that there is none."""
        unread = CLIENT_REGISTRY.get(self.args.client.name).beside_global_model
        private = self.broadcast.weights.keys() - set(self.broadcast.fed_keys)
        return self.broadcast.weights if all(any(word in name for word in unread) for name in private) else None

    def eval_models(self) -> dict[str, tuple[ModelSpec, Weights]]:
        """Further models to score on the common test set, by name. Their scores are logged under ``<name>_test``."""
        return {}

    def model_of(self, client_id: int) -> int:
        """If clients have different models, which of ``model_specs`` one has in this round. It must change no state."""
        return dealt(self.args, client_id)

    def weights_of_model(self, index: int) -> Weights:
        """The shared tensors that the clients of one of ``model_specs`` get now; by default its initial ones."""
        return Weights()

    def weights_for(self, client_id: int) -> Weights:
        """The shared tensors that one client gets. Override it only if clients of one model get different values."""
        return self.weights_of_model(self.model_of(client_id)) if self.model_specs else Weights()

    def work_of(self, client_ids: Sequence[int]) -> np.ndarray | float:
        """For the simulated clock: what a step costs each of these clients, if one of the run's model costs 1."""
        specs = self.model_specs
        return np.array([specs[self.model_of(client_id)].cost for client_id in client_ids]) if specs else 1.0

    def download_bytes(self, client_ids: list[int]) -> int:
        """What these clients receive before they train."""
        if overrides(self, ParameterServerGroup, 'message_for'):
            messages = sum(nbytes_of(self.message_for(client_id)) for client_id in client_ids)
        elif overrides(self, ParameterServerGroup, 'message_to'):
            messages = sum(nbytes_of(self.message_to([client_id])) for client_id in client_ids)
        else:
            messages = len(client_ids) * nbytes_of(self.broadcast.message)
        if specs := self.model_specs:
            return messages + sum(specs[self.model_of(client_id)].shared.nbytes for client_id in client_ids)
        return len(client_ids) * nbytes_of(global_weights(self.server)) + messages

    def trained_samples(self, sizes: np.ndarray) -> np.ndarray:
        """How many samples each client trains on, for the simulated clock, if it holds ``sizes``."""
        return sizes

    def further_samples(self, client_ids: Sequence[int], sizes: np.ndarray) -> np.ndarray | float:
        """For the simulated clock: the samples that these clients, which hold ``sizes``, work on beside their epochs.

        One that only passes forward counts a third.
        """
        return 0.0

    def upload_chain(self) -> UploadChain:
        """What happens to the uploads: faults, compression and clipping, the rule, and then noise."""
        args, privacy = self.args, self.args.group.privacy
        steps: list[UploadStep] = [] if args.client.faults is None else [Attack(args)]
        if args.group.compression is not None:
            steps.append(Compress(args.group.compression, args.seed))
        if privacy is not None:
            steps.append(ClientPrivacy(args).upload_step(self.adapted_clip))
        by_samples = self.by_samples and privacy is None and args.client.sampler is None
        chain = UploadChain(MEAN, tuple(steps), by_samples, self.keep_uploads, self.model_shaped)
        if args.group.aggregation_method != 'avg':
            *before, rule = entries_of(args.group.aggregation_method)
            chain = replace(chain, rule=rule, list_steps=tuple(before))
        return chain if args.client.faults is None else replace(chain, forgery=forgery_for(args, steps))

    # For use in hooks.

    @functools.cached_property
    def broadcast(self) -> Broadcast:
        """What was last sent to the clients."""
        return self._start_broadcast(model_spec_of(self.args))

    @property
    def model_specs(self) -> tuple[ModelSpec, ...]:
        """If clients have different models, the spec of each, in the order of the config's list."""
        return self.broadcast.spec.variants

    @property
    def population(self) -> int:
        """How many clients may train: all but the unseen ones."""
        return len(self.clients) - len(unseen_clients(self.args))

    @property
    def parameters(self) -> Weights:
        """The shared parameters, without buffers. Do not write into them."""
        weights = global_weights(self.server)
        return Weights((name, weights[name]) for name in self.broadcast.spec.parameters if name in weights)

    def apply(self, update: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        """Move the global model.

        Args:
            update: Added to the shared parameters of these names, through the server optimizer if there is one.
            buffers: The new values of shared buffers.
        """
        if self.server_optimizer is not None:
            update = self.server_optimizer.step(update)
        sent, spec = self.broadcast.weights, self.broadcast.spec
        before = self._global_weights()
        moved = {name: before.get(name, sent[name]) + change for name, change in update.items()}
        set_global_weights(
            self.server, before | spec.fitted(moved, 'apply', copy=False) | spec.fitted(buffers, 'apply')
        )

    @property
    def public_data(self) -> Shard:
        """The samples that ``data.public`` sets aside, with their labels."""
        need_public(args := self.args)
        dataset = training_set(args) if isinstance(self.clients, list) else self.clients.factory.train_sets.dataset
        return Shard(dataset, public_rows(dataset, args, args.seed))

    def run_phase(self, phase: Phase, schedule: Schedule | None = None, until: Until | None = None) -> Outcome:
        """Train or evaluate on the server. Nothing changes: the result is in the outcome alone.

        Args:
            phase: By default it starts from the global model, reads ``public_data``, has the task's plain loss, and
                takes a client's settings and this round's rate. Its step hooks may be methods of the group. One with
                its own ``gradient`` is not clipped by ``learn.max_grad_norm``.
            schedule: From the share of the steps that is done to a factor on the rate.
            until: Gets the outcome so far after each epoch, and ends the phase by returning true.

        Example:
            >>> tuned = self.run_phase(Phase(epochs=1)).weights
            >>> self.apply(tuned.only(self.parameters) - self.parameters, {})
        """
        data = self.public_data if phase.data is None else phase.data
        return run_phase(self.server, self.broadcast, phase, data, schedule, until)

    # For pipelines.

    def broadcast_of_model(self, index: int, sent: Broadcast | None = None) -> Broadcast:
        """What the clients of one of ``model_specs`` get in the place of ``sent``, by default the latest broadcast."""
        return self._in_model(index, sent, lambda: self.weights_of_model(index))

    def broadcast_for(self, client_id: int, sent: Broadcast | None = None) -> Broadcast:
        """Likewise for one client, with the weights of ``weights_for``."""
        index = self.model_of(client_id) if self.model_specs else None
        return self._in_model(index, sent, lambda: self.weights_for(client_id))

    def _in_model(self, index: int | None, sent: Broadcast | None, weights: Callable[[], Weights]) -> Broadcast:
        own = replace(sent or self.broadcast, trained=set())
        if index is not None:
            own.spec = self.model_specs[index]
            own.weights, own.fed_keys = own.spec.initial, tuple(own.spec.shared)
        if own.version >= 0:  # before that, ``setup`` has not run
            own.weights |= own.spec.fitted(weights(), f'what {type(self).__name__} sends', copy=False)
        return own

    def append(self, client: Any) -> None:
        """Add a client, in a round loop of your own."""
        self.clients.append(client)
        state_of(client).join(self.broadcast)

    def initialize(self) -> None:
        """Decide which tensors are shared, and give all clients the first one's, or those of ``other.resume_path``."""
        if self.server is None:
            raise FlingError('set group.server before calling group.initialize()')
        broadcast = self._start_broadcast(self.broadcast.spec)
        from_client = len(self.clients) and not (self.args.other.resume_path or self.model_specs)
        start = synced(self.clients[0]).weights if from_client else broadcast.weights
        set_global_weights(self.server, start.only(broadcast.fed_keys).clone())
        self.setup()
        with self.following():
            self.sync()
        broadcast.spec.seal()
        if isinstance(self.clients, list) and self.clients:  # a built-in pipeline does this itself
            appoint_stand_in(self.server, type(self.clients[0]), lambda: detached_copy(self.clients[0]))

    def sync(self) -> None:
        """Broadcast ``server.glob_dict``. No client is visited: each catches up when it is next used."""
        self._send()

    def aggregate(self, train_round: int, participant_ids: Iterable[int] | None = None) -> int:
        """Combine the clients' uploads, and broadcast.

        Args:
            train_round: The round, from 0.
            participant_ids: Whose uploads; by default those of all that have trained since the last call.

        Returns:
            The bytes uploaded.
        """
        ids = sorted(self.broadcast.trained if participant_ids is None else participant_ids)
        if participant_ids is None and not ids:
            raise FlingError('no client has trained since the last aggregation; train some, or pass participant_ids')
        by_id = {x.client_id: x for x in self.clients} if isinstance(self.clients, list) else self.clients
        gathered, queue = Gathered(self.upload_chain()), SyncQueue(device_of(self.args))
        for client_id in ids:
            collect([by_id[client_id]], partial := PartialAggregate(gathered.chain), train_round, queue)
            gathered.add(partial)
        queue.clear()
        self.close_round(gathered, train_round)
        for client_id in ids:
            synced(by_id[client_id])
        return gathered.nbytes

    def close_round(self, gathered: Gathered, train_round: int) -> None:
        """Combine and broadcast. A round in which nobody reported changes nothing, but for privacy's noise."""
        key = b'' if self.args.group.privacy is None else self.round_keys.spend(train_round)
        info = None if gathered.chain.is_mean else round_info(self, train_round)
        gathered.finish(self.broadcast.weights.only(self.broadcast.update_names), key, info)
        if key:
            ClientPrivacy(self.args).finish(self, gathered, train_round, key)
        if gathered.client_ids or gathered:
            self.combine(gathered)
        self.check_finite(train_round)
        self.broadcast.trained.clear()
        self.broadcast.round += 1
        with self.following():
            self.sync()

    def check_finite(self, train_round: int) -> None:
        """Raise a ``DivergedError`` if the global model holds NaN or infinity."""
        bad = first_non_finite(global_weights(self.server), self.broadcast.spec.initial)
        if bad is not None:
            raise DivergedError(f'round {train_round}: after aggregation the server has NaN or infinity in {bad}')

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Around a method that a subclass may have written without ever broadcasting, by visiting its clients.

        ``server.glob_dict`` then becomes the global model all the same, while each client keeps what it was left with.
        """
        version = self.broadcast.version
        yield
        if self.broadcast.version == version:
            states = list(map(synced, self.clients))
            for state in states:
                state.weights = state.weights  # its own from now on
            self._send()
            for state in states:
                state.version = self.broadcast.version

    def _global_weights(self) -> Weights:
        """The server's. If a user's code holds them as ``glob_dict``, they are checked and copied."""
        weights, is_exposed = global_weights(self.server), 'glob_dict' in vars(self.server)
        return self.broadcast.spec.fitted(weights, 'server.glob_dict') if is_exposed else Weights(weights)

    def _send(self) -> None:
        """Update the broadcast. If clients have trained since the last time, a new round begins."""
        broadcast, weights = self.broadcast, self._global_weights()
        if weights and set(weights) != set(broadcast.fed_keys):
            broadcast.fed_keys = tuple(name for name in broadcast.weights if name in weights)
        broadcast.weights = broadcast.weights | weights
        broadcast.version += 1
        broadcast.round += bool(broadcast.trained)
        broadcast.message, broadcast.active = self.message(), self.active_parameters(broadcast.round)
        broadcast.trained.clear()

    def _refuse_what_needs_our_loop(self) -> None:
        args = self.args
        settings = {
            'other.resume_path': args.other.resume_path and Path(args.other.resume_path).is_dir(),
            'group.name': self.round_strategy or overrides(self, ParameterServerGroup, 'message_for', 'weights_for'),
            'group.privacy': args.group.privacy is not None,
            f'client.{models_key(args)}': models_key(args),
            'learn.privacy': args.learn.privacy is not None,
            'client.dropout_rate': args.client.dropout_rate,
            'client.timing.deadline': args.client.timing.deadline,
            'learn.patience': args.learn.patience,
            **{f'client.{key}': args.client[key] for key in ParameterServerGroup.participation},
        }
        for key in filter(settings.get, settings):
            raise ConfigError(f'{key}: this value works only in the built-in pipelines, not in a hand-written one')

    def _start_broadcast(self, spec: ModelSpec) -> Broadcast:
        """Have all clients follow a new broadcast. If the first has altered its model, that is the architecture."""
        first = state_of(self.clients[0]) if len(self.clients) and not spec.variants else None
        if first is not None and first.architecture is first.module:
            spec = ModelSpec(copy_model(first.architecture))
        self.broadcast = Broadcast(spec, spec.initial, shared_names(spec, self.args))
        if not isinstance(self.clients, list):
            self.clients.follow(self.broadcast)
        elif self.clients:
            self._refuse_what_needs_our_loop()
            for client in self.clients:
                state_of(client).join(self.broadcast)
        return self.broadcast
