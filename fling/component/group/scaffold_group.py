"""SCAFFOLD's server side."""

from typing import Any

from fling.component.group import Gathered, ParameterServerGroup
from fling.component.pairing import require_client
from fling.utils.options import BaseOptions, Positive
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.weights import Weights


@GROUP_REGISTRY.register('scaffold_group')
class ScaffoldGroup(ParameterServerGroup):
    """w += server_lr * mean(D_i), and c += sum(change of c_i) / N, so that c stays the mean of all N clients' c_i."""

    class Options(BaseOptions):
        server_lr: Positive = 1.0
        """The server's step along the mean update."""

    by_samples = False
    plain_update = False

    @classmethod
    def check(cls, args: Any) -> None:
        require_client(args, 'scaffold')

    def setup(self) -> None:
        shared = self.parameters
        self.variate = shared.only(name for name in self.broadcast.spec.trainable if name in shared).zeros()

    def message(self) -> dict[str, Any]:
        return {'variate': self.variate}

    def combine(self, gathered: Gathered) -> None:
        self.apply(gathered.get('update', Weights()) * self.args.learn.server_lr, gathered.get('buffers', {}))
        if 'variate' in gathered:
            self.variate = self.variate.add(gathered['variate'], gathered.counts['variate'] / len(self.clients))
