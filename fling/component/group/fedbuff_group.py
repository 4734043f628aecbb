"""FedBuff's server."""

from typing import Any

from fling.component.group import Gathered, ParameterServerGroup
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, NonNegative, Positive, PositiveInt
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.sampling import cohort_size

MAX_RUNNING = 1_000_000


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
    asynchronous = True

    @classmethod
    def check(cls, args: Any) -> None:
        running = cohort_size(args.client.client_num, args.client.sample_rate)
        if running > MAX_RUNNING:
            raise ConfigError(f'client.sample_rate: at most {MAX_RUNNING:,} clients can run at once, not {running:,}')
        if args.learn.buffer_size > running:
            raise ConfigError(f'learn.buffer_size: should be at most the {running} clients that run at once')
        if args.group.aggregation_parameters['name'] == 'none':
            raise ConfigError('group.aggregation_parameters: no weights are shared, so FedBuff has nothing to buffer')
        for name in ('sample', 'aggregate', 'sync'):
            if getattr(cls, name) is not getattr(ParameterServerGroup, name):
                raise ConfigError(f"group.name: {cls.__name__}'s own {name} needs synchronous rounds, unlike FedBuff")
        needs_rounds = {
            'group.privacy': args.group.privacy is not None,
            'group.aggregation_method': args.group.aggregation_method != 'avg',
            'client.dropout_rate': args.client.dropout_rate,
            'client.timing.deadline': args.client.timing.deadline,
            'learn.test_place': 'before_aggregation' in args.learn.test_place,
        }
        for key in filter(needs_rounds.get, needs_rounds):
            raise ConfigError(f'{key}: this setting needs synchronous rounds, which FedBuff does not have')

    def concurrency(self) -> int:
        return super().cohort_size()

    def cohort_size(self) -> int:
        return self.args.learn.buffer_size

    def damping(self, staleness: int) -> float:
        """The weight of an update that started this many server steps ago."""
        return (1 + staleness) ** -self.args.learn.staleness_exponent

    def combine(self, gathered: Gathered) -> None:
        self.apply(gathered['update'] * self.args.learn.server_lr, gathered.get('buffers', {}))
