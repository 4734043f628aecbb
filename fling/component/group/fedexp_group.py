"""FedExP's server side."""

from typing import Any

from fling.component.group import Gathered, ParameterServerGroup
from fling.component.pairing import require_client
from fling.utils.options import BaseOptions, NonNegative, Positive
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.weights import Weights


@GROUP_REGISTRY.register('fedexp_group')
class FedExPGroup(ParameterServerGroup):
    """With D = wavg(D_i): w += s D, where s = max(1, wavg(||D_i||^2) / (2 (||D||^2 + m eps))) for m updates.

    The last model oscillates, so the mean of the last two models' parameters is scored and saved, with the latest
    buffers. Training goes on from the last one.
    """

    class Options(BaseOptions):
        eps: Positive = 0.001
        """Keeps the step bounded when the updates cancel."""
        eps_factor: NonNegative = 0.0
        """What eps is multiplied by; 0 stands for m, the round's number of updates, as in the authors' code."""

    plain_update = False

    @classmethod
    def check(cls, args: Any) -> None:
        require_client(args, 'fedexp')

    def setup(self) -> None:
        self.previous = self.parameters

    def combine(self, gathered: Gathered) -> None:
        if 'update' in gathered:
            update, self.previous = gathered['update'], self.parameters
            eps = self.args.learn.eps * (self.args.learn.eps_factor or gathered.counts['update'])
            step = max(1.0, float(gathered['squared_norm']) / (2 * (float(update.norm()) ** 2 + eps)))
            self.logger.add_scalars_dict('server', {'step_size': step}, self.broadcast.round)
            self.apply(update * step, gathered.get('buffers', {}))

    def eval_weights(self) -> Weights | None:
        weights = super().eval_weights()
        return weights and weights | (self.previous + weights) / 2
