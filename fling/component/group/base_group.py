"""FedAvg's server side, and the hooks through which an algorithm changes it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fling.aggregation.privacy import add_secret_noise
from fling.aggregation.round_keys import SecretKeys
from fling.component.broadcast import Broadcast
from fling.component.client.stored import apart
from fling.component.exchange import Folder, Gathered, Rules, first_non_finite, nbytes_of
from fling.component.model_spec import ModelSpec, model_spec_of, shared_names
from fling.component.server.client_scoring import appoint_stand_in
from fling.engine.process import device_of
from fling.engine.readings import Backlog
from fling.utils.copying import copy_model
from fling.utils.errors import ConfigError, DivergedError, FlingError
from fling.utils.options import BaseOptions, build_named
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY, SERVER_OPTIMIZER_REGISTRY
from fling.utils.sampling import client_sampling, cohort_size
from fling.utils.streams import numpy_stream
from fling.utils.weights import Weights


@GROUP_REGISTRY.register('fedrod_group')  # FedRoD's stored runs and sweeps go by this name
@GROUP_REGISTRY.register('base_group')
class ParameterServerGroup:
    """The clients and the server. Each round adds the clients' combined update to the shared parameters.

    An algorithm overrides the hooks ``setup``, ``message`` and ``combine``; anything picklable that it keeps on
    ``self`` is part of checkpoints. Overriding ``initialize``, ``aggregate`` or ``sync`` works too, with or without
    ``super()``. With the last two, the trained weights travel to the driver, where ``self.clients`` holds them.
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
    asynchronous: ClassVar[bool] = False
    """Whether clients run without a barrier; see ``FedBuffGroup``."""
    _keys: SecretKeys
    """Under ``group.privacy``, the pipeline sets these. They are no part of the group's stored state."""

    def __init__(self, args: Any, logger: Any) -> None:
        self.args = args
        self.logger = logger
        self.clients: Any = []
        self.server: Any = None
        optimizer = args.group.server_optimizer
        self.server_optimizer = optimizer and build_named(SERVER_OPTIMIZER_REGISTRY, optimizer)

    @classmethod
    def check(cls, args: Any) -> None:
        """Raise a ``ConfigError`` if the resolved config makes no sense for this algorithm."""

    # Hooks.

    def setup(self) -> None:
        """Create the algorithm's state. The initial weights are in place, and nothing has been broadcast yet."""

    def cohort_size(self) -> int:
        """About how many clients train in a round."""
        return cohort_size(len(self.clients), self.args.client.sample_rate)

    def sample(self, train_round: int) -> list[int]:
        """The clients that take part in a round of a built-in pipeline."""
        if self.args.group.privacy is not None:  # each client joins on its own and in secret, as the accountant assumes
            rng = self._keys.rng(train_round, 'cohort')
            count = rng.binomial(len(self.clients), self.args.client.sample_rate)
            return sorted(rng.choice(len(self.clients), count, replace=False).tolist())
        rng = numpy_stream(self.args.seed, 'cohort', train_round)
        return client_sampling(range(len(self.clients)), self.args.client.sample_rate, rng)

    def active_parameters(self, train_round: int) -> tuple[str, ...] | None:
        """The shared parameters that a round trains and uploads; ``None`` for all of them."""
        return None

    def message(self) -> dict[str, Any]:
        """What every client gets along with the weights, as ``client.received``."""
        return {}

    def message_to(self, client_ids: Sequence[int]) -> dict[str, Any]:
        """As much of the message as a cohort needs to train. A built-in pipeline sends its workers only that."""
        return self.broadcast.message

    def combine(self, gathered: Gathered) -> None:
        """Move the server's state by a round's uploads."""
        self.apply(gathered.get('update', {}), gathered.get('buffers', {}))

    def eval_weights(self) -> Weights | None:
        """The global model to score and save; ``None`` if some tensors are private, so that there is none."""
        unread = CLIENT_REGISTRY.get(self.args.client.name).beside_global_model
        private = self.broadcast.weights.keys() - set(self.broadcast.fed_keys)
        return self.broadcast.weights if all(any(word in name for word in unread) for name in private) else None

    def download_bytes(self, client_ids: list[int]) -> int:
        """What these clients receive before they train."""
        return len(client_ids) * (nbytes_of(self.server.glob_dict) + nbytes_of(self.broadcast.message))

    def trained_samples(self, sizes: np.ndarray) -> np.ndarray:
        """How many samples each client trains on, for the simulated clock, if it holds ``sizes``."""
        return sizes

    # For use in hooks.

    @functools.cached_property
    def broadcast(self) -> Broadcast:
        """The latest broadcast."""
        return self._lend(model_spec_of(self.args))

    @property
    def parameters(self) -> Weights:
        """The shared parameters, without buffers."""
        glob = self.server.glob_dict
        return Weights((name, glob[name]) for name in self.broadcast.spec.parameters if name in glob)

    def apply(self, update: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        """Add ``update`` to the shared parameters, through the server optimizer, and replace the shared buffers."""
        if self.server_optimizer is not None:
            update = self.server_optimizer.step(update)
        glob, sent = self.server.glob_dict, self.broadcast.weights
        moved = {name: glob.get(name, sent[name]) + change for name, change in update.items()}
        self.server.glob_dict = {**glob, **moved, **buffers}

    # For pipelines.

    def append(self, client: Any) -> None:
        self.clients.append(client)
        client._join(self.broadcast)

    def initialize(self) -> None:
        """Decide which tensors are shared, and give all clients the first one's, or those of ``other.resume_path``."""
        if self.server is None:
            raise FlingError('set group.server before calling group.initialize()')
        shared = self._lend(self.broadcast.spec)
        start = self.clients[0]._weights if len(self.clients) and not self.args.other.resume_path else shared.weights
        self.server.glob_dict = dict(start.only(shared.fed_keys).clone())
        self.setup()
        with self.following():
            self.sync()
        if isinstance(self.clients, list) and self.clients:  # a built-in pipeline does this itself
            appoint_stand_in(self.server, type(self.clients[0]), len(self.clients), lambda i: apart(self.clients[i]))

    def sync(self) -> None:
        """Broadcast ``server.glob_dict``. No client is visited: each catches up when it is next used."""
        self._send()

    def aggregate(self, train_round: int, participant_ids: Iterable[int] | None = None) -> int:
        """Combine the uploads of these clients, by default all that have trained since the last call, and broadcast.

        Returns the bytes uploaded.
        """
        ids = sorted(self.broadcast.trained if participant_ids is None else participant_ids)
        if participant_ids is None and not ids:
            raise FlingError('no client has trained since the last aggregation; train some, or pass participant_ids')
        by_id = {x.client_id: x for x in self.clients} if isinstance(self.clients, list) else self.clients
        gathered, backlog = Gathered(self.rules()), Backlog(device_of(self.args))
        for client_id in ids:
            folder = Folder(gathered.rules, train_round, backlog)
            folder.add([by_id[client_id]])
            gathered.add(folder.finish())
        backlog.clear()
        self.close_round(gathered, train_round)
        for client_id in ids:
            by_id[client_id]._catch_up()
        return gathered.nbytes

    def rules(self) -> Rules:
        method = self.args.group.aggregation_method
        method, private = {'name': method} if isinstance(method, str) else method, self.args.group.privacy is not None
        return Rules(dict(method), self.by_samples and not private, self.keep_uploads, private)

    def close_round(self, gathered: Gathered, train_round: int) -> None:
        """Combine and broadcast. A round in which nobody reported changes nothing, but for privacy's noise."""
        if self.args.group.privacy is not None:
            gathered['update'] = self._noised_mean(gathered, train_round)
        if gathered.client_ids or self.args.group.privacy is not None:
            self.combine(gathered)
        self.check_finite(train_round)
        self.broadcast.trained.clear()
        self.broadcast.round += 1
        with self.following():
            self.sync()

    def check_finite(self, train_round: int) -> None:
        bad = first_non_finite(self.server.glob_dict, self.broadcast.spec.initial)
        if bad is not None:
            raise DivergedError(f'round {train_round}: after aggregation the server has NaN or infinity in {bad}')

    def _send(self) -> None:
        """Send what ``server.glob_dict`` holds. If clients have trained since the last time, a new round begins."""
        shared = self.broadcast
        glob = shared.spec.fitted(self.server.glob_dict, 'server.glob_dict')
        if glob and set(glob) != set(shared.fed_keys):
            shared.fed_keys = tuple(name for name in shared.weights if name in glob)
        shared.weights = shared.weights | glob
        shared.version += 1
        shared.round += bool(shared.trained)
        shared.message, shared.active = self.message(), self.active_parameters(shared.round)
        shared.trained.clear()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Around a method that a subclass may have written without ever broadcasting, by visiting its clients.

        ``server.glob_dict`` then becomes the global model all the same, while each client keeps what it was left with.
        """
        version = self.broadcast.version
        yield
        if self.broadcast.version == version:
            clients = list(self.clients)
            for client in clients:
                client._weights = client._weights  # its own from now on, not lent
            self._send()
            for client in clients:
                client._version = self.broadcast.version

    def _noised_mean(self, gathered: Gathered, train_round: int) -> Weights:
        """(sum of the clipped updates + noise) / (q N): the divisor must not depend on who took part."""
        args, count = self.args, len(gathered.client_ids)
        active = self.parameters.only(
            name for name in self.broadcast.active or self.parameters if name in self.parameters
        )
        total = gathered['update'] * count if count else active.zeros()
        std = args.group.privacy.noise_multiplier * args.group.privacy.clip
        noised = add_secret_noise(total, std, self._keys.spend(train_round))
        return noised / (args.client.sample_rate * args.client.client_num)

    def _refuse_what_needs_our_loop(self) -> None:
        args = self.args
        settings = {
            'other.resume_path': args.other.resume_path and Path(args.other.resume_path).is_dir(),
            'group.name': self.asynchronous,
            'group.privacy': args.group.privacy is not None,
            'client.dropout_rate': args.client.dropout_rate,
            'client.timing.deadline': args.client.timing.deadline,
            'learn.patience': args.learn.patience,
        }
        for key in filter(settings.get, settings):
            raise ConfigError(f'{key}: this value works only in the built-in pipelines, not in a hand-written one')

    def _lend(self, spec: ModelSpec) -> Broadcast:
        """Start all clients on a new broadcast. If the first has altered its model, that is the architecture."""
        first = self.clients[0] if len(self.clients) else None
        if first is not None and first._architecture() is first._model:
            spec = ModelSpec(copy_model(first._model))
        self.broadcast = Broadcast(spec, spec.initial, shared_names(spec, self.args))
        if not isinstance(self.clients, list):
            self.clients.lend(self.broadcast)
        elif self.clients:
            self._refuse_what_needs_our_loop()
            for client in self.clients:
                client._join(self.broadcast)
        return self.broadcast
