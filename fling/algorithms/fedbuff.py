"""FedBuff, with its rounds: clients run on a simulated clock, and the server steps after every few arrivals."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fling.aggregation.uploads import Gathered, PartialAggregate, Term, Upload, UploadChain
from fling.component.client import BaseClient
from fling.component.group import ParameterServerGroup
from fling.component.group.participation import round_size, unseen_clients
from fling.runtime.rounds import Round
from fling.utils.errors import ConfigError
from fling.utils.monitor import Row
from fling.utils.options import BaseOptions, NonNegative, Positive, PositiveInt
from fling.utils.overriding import overridden
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY
from fling.utils.streams import numpy_stream
from fling.utils.weights import Weights

MAX_RUNNING = 1_000_000
_NO_TRAFFIC = {
    'now': 0.0,
    'running': [],  # a heap of (arrival time, client, the round that it started in); a tie goes to the lower id
    'broadcasts': {},  # what was broadcast in each round that a running client started in
    'started': 0,
    'upload_bytes': None,  # the size of the latest uploads, by which the next ones are timed
}


@CLIENT_REGISTRY.register('fedbuff_client')
class FedBuffClient(BaseClient):
    """FedBuff: clients run without a barrier, and the server steps after every K arrivals, damping stale updates.

    Nguyen et al., Federated Learning with Buffered Asynchronous Aggregation, arXiv 2106.06639.
    """

    defaults = {'group': {'name': 'fedbuff_group'}}


class _Buffer(Gathered):
    """The mean of the arrivals' uploads, each update damped by its own staleness."""

    def __init__(self, chain: UploadChain, weighed: Callable[[Upload], Mapping[str, Weights]]) -> None:
        super().__init__(replace(chain, keep_uploads=True))
        self._weighed = weighed

    def add(self, partial: PartialAggregate) -> None:
        uploads, partial.uploads = partial.uploads, []
        super().add(partial)
        for upload in uploads:
            for name, tensors in self._weighed(upload).items():
                self.add_term(Term(name, tensors, 1.0))


class BufferedRound(Round):
    """One server step. A client is trained when it arrives, from the broadcast that it started with."""

    group: 'FedBuffGroup'

    def play(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        driver, group, now = self.driver, self.group, self.number
        before: dict[str, Any] = driver.memo.get('traffic', _NO_TRAFFIC)
        traffic = before | {'running': list(before['running'])}  # a copy, in case the round fails
        broadcasts = {**before['broadcasts'], now: replace(group.broadcast, trained=set())}
        arrivals = self._arrivals(traffic)

        batches: dict[tuple[int, float], dict[int, int]] = {}  # those that can train together, and when each started
        seen: Counter[int] = Counter()
        for client_id, start in arrivals:  # a quick client may arrive twice
            batches.setdefault((seen[client_id], driver.scheduler.get_lr(start)), {})[client_id] = start
            seen[client_id] += 1

        def weighed(upload: Upload) -> Mapping[str, Weights]:
            start = starts[upload.client_id]
            return group.weighed(upload.fields, now - start, broadcasts[start].weights)

        buffer, rows = _Buffer(group.upload_chain(), weighed), []
        with driver.undoable():
            for (repeat, rate), starts in sorted(batches.items()):
                own = {i: replace(broadcasts[x], round=now, repeat=repeat, trained=set()) for i, x in starts.items()}
                rows += driver.visit(sorted(own), 'train', {'lr': rate}, gathered=buffer, own_broadcasts=own)['train']
        download = (traffic['started'] - before['started']) * group.download_bytes([0])
        group.close_round(buffer, now)

        kept = {start: broadcasts[start] for _, _, start in traffic['running']}
        driver.memo['traffic'] = traffic | {'upload_bytes': buffer.nbytes / len(arrivals), 'broadcasts': kept}
        return rows, {
            'trans_cost(MB)': buffer.nbytes / 1e6,
            'download(MB)': download / 1e6,
            'simulated_time(s)': traffic['now'],
            'client_updates': (now + 1) * len(arrivals),
            'staleness': sum(now - start for _, start in arrivals) / len(arrivals),
        }

    def _arrivals(self, traffic: dict[str, Any]) -> list[tuple[int, int]]:
        """Run the clock until the buffer is full. Simultaneous arrivals are all taken before anybody starts again."""
        args, clock, running = self.driver.args, self.clock, traffic['running']
        size = self.group.download_bytes([0])
        upload = clock.uploading(size if traffic['upload_bytes'] is None else traffic['upload_bytes'])
        idle = np.ones(len(self.group.clients), bool)
        idle[[client_id for _, client_id, _ in running]] = False
        idle[unseen_clients(args)] = False
        arrivals: list[tuple[int, int]] = []
        while len(arrivals) < self.group.cohort_size():
            simultaneous = bool(running) and running[0][0] == traffic['now']
            while not simultaneous and len(running) < self.group.concurrency():
                rng = numpy_stream(args.seed, 'start', traffic['started'])
                client_id = _first_idle(rng, idle, self.group.population - len(running))
                seconds = float(clock.training([client_id], size, traffic['started'])[0]) + upload
                heapq.heappush(running, (traffic['now'] + seconds, client_id, self.number))
                idle[client_id] = False
                traffic['started'] += 1
            traffic['now'], client_id, start = heapq.heappop(running)
            idle[client_id] = True
            arrivals.append((client_id, start))
        return arrivals


def _first_idle(rng: np.random.Generator, idle: np.ndarray, count: int) -> int:
    """Draw clients until one of the ``count`` idle ones comes up."""
    while True:
        drawn = rng.integers(len(idle), size=len(idle) // count)
        if idle[drawn].any():
            return int(drawn[idle[drawn].argmax()])


@GROUP_REGISTRY.register('fedbuff_group')
class FedBuffGroup(ParameterServerGroup):
    """After K arrivals, w <- w + server_lr * sum(D_i / (1 + staleness_i)^a) / K. A round is one such step.

    ``client.sample_rate`` gives the share of the clients that are running at any time.
    """

    class Options(BaseOptions):
        buffer_size: PositiveInt = 10
        """K: the arrivals that make one server step."""
        staleness_exponent: NonNegative = 0.5
        """a; 0 weighs stale updates like fresh ones."""
        server_lr: Positive = 1.0
        """The size of the server's step."""

    by_samples = False
    plain_update = True
    round_strategy = BufferedRound
    dp_sgd_safe = True
    participation = ('unseen_frac',)

    @classmethod
    def check(cls, args: Any) -> None:
        running = round_size(args.client)
        if running > MAX_RUNNING:
            raise ConfigError(f'client.sample_rate: at most {MAX_RUNNING:,} clients can run at once, not {running:,}')
        if cls.arrivals_per_step(args) > running:
            raise ConfigError(f'learn.buffer_size: should be at most the {running} clients that run at once')
        if args.group.aggregation_parameters['name'] == 'none':
            raise ConfigError('group.aggregation_parameters: no weights are shared, so there is nothing to buffer')
        for name in overridden(cls, ParameterServerGroup, 'sample', 'aggregate', 'sync'):
            raise ConfigError(f"group.name: {cls.__name__}'s own {name} needs synchronous rounds")
        needs_rounds = {
            'group.privacy': args.group.privacy is not None,
            'group.aggregation_method': args.group.aggregation_method != 'avg',
            'client.dropout_rate': args.client.dropout_rate,
            'client.timing.deadline': args.client.timing.deadline,
            'learn.test_place': 'before_aggregation' in args.learn.test_place,
        }
        for key in filter(needs_rounds.get, needs_rounds):
            raise ConfigError(f'{key}: this setting needs synchronous rounds, which {args.group.name} does not have')

    @classmethod
    def arrivals_per_step(cls, args: Any) -> int:
        return args.learn.buffer_size

    @classmethod
    def most_turns(cls, args: Any) -> int:
        return cls.arrivals_per_step(args)

    def concurrency(self) -> int:
        return super().cohort_size()

    def cohort_size(self) -> int:
        return self.arrivals_per_step(self.args)

    def damping(self, staleness: int) -> float:
        """The weight of an update that started this many server steps ago."""
        return (1 + staleness) ** -self.args.learn.staleness_exponent

    def weighed(self, fields: Mapping[str, Weights], staleness: int, start: Weights) -> Mapping[str, Weights]:
        """What an upload with these fields adds to the buffer, if its client began from the weights ``start``."""
        return {name: x * self.damping(staleness) if name == 'update' else x for name, x in fields.items()}

    def combine(self, gathered: Gathered) -> None:
        self.apply(gathered['update'] * self.args.learn.server_lr, gathered.get('buffers', {}))
