"""FedALA."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fling.component.client import BaseClient, Phase, Phases
from fling.dataset import subset
from fling.engine.job import Context, Outcome, Step
from fling.utils.options import BaseOptions, Count, Fraction, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.streams import numpy_stream
from fling.utils.weights import Weights

_WINDOW, _SETTLED, _MAX_PASSES = 10, 0.1, 100


@CLIENT_REGISTRY.register('fedala_client')
class FedALAClient(BaseClient):
    """FedALA: start the top tensors from x = v + W (w - v), a learnt blend of the client's last model and the global.

    W starts at 1 and is learnt on a part of the training data: W = clip(W - eta g(x) (w - v), 0, 1) for each batch.
    The first time, passes go on until there are more than 10 and the last 10 losses have a standard deviation below
    0.1, for at most 100; later there is one. The blended model is the one scored.

    Zhang et al., FedALA: Adaptive Local Aggregation for Personalized Federated Learning, arXiv 2212.01197.
    """

    class Options(BaseOptions):
        eta: NonNegative = 1.0
        """The rate at which W is learnt."""
        data_share: Fraction = 0.8
        """The share of the training data that W is learnt on; at least two samples."""
        top_tensors: Count = 2
        """How many of the last shared parameter tensors are blended; 2 is the head's weight and bias."""

    personalized = True

    previous: Weights | None = None
    """The top tensors of the last trained model."""
    blend: Weights | None = None

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps + args.learn.data_share * bool(args.learn.top_tensors)

    def phases(self, lr: float) -> Phases:
        self.weights, self.blend = yield from self._blended()
        outcome = yield Phase()
        shared = [name for name in self.parameter_names if name in self.fed_keys]
        self.previous = Weights(outcome.weights.only(shared[max(len(shared) - self.options.top_tensors, 0) :]))

    def find_weights(self) -> Generator[Phase, Outcome, Weights]:
        return (yield from self._blended())[0]

    def _blended(self) -> Generator[Phase, Outcome, tuple[Weights, Weights | None]]:
        """The blended model and the new W. The client stays as it is."""
        weights, own = self.weights, self.previous
        if not own:
            return weights, None
        context: Context = {'own': own, 'gap': weights.only(own) - own, 'blend': self.blend or own.map(torch.ones_like)}
        order = numpy_stream(self.args.seed, 'blend', self.client_id, self.current_round).permutation(self.sample_num)
        data = subset(self.train_dataset, order[: max(2, round(self.options.data_share * self.sample_num))])
        still = Phase(weights, epochs=1, trainable=own, lr=0, optimizer={'name': 'sgd'}, data=data, prefix=None)
        losses = []
        for count in range(1, 1 + (1 if self.blend else _MAX_PASSES)):
            outcome = yield replace(still, context=context, gradient=self.learn_blend, stream=count)
            context = outcome.context
            losses.append(outcome.metrics.get('train_loss', 0.0))
            if count > _WINDOW and np.std(losses[-_WINDOW:]) < _SETTLED:
                break
        return weights | own.map(torch.addcmul, context['blend'], context['gap']), context['blend']

    def learn_blend(self, step: Step) -> Weights:
        """Moves W. The weights themselves stay."""
        own, gap, blend = (step.context[key] for key in ('own', 'gap', 'blend'))
        gradient = step.grad(own.map(torch.addcmul, blend, gap))
        step.context['blend'] = blend.add(gap * gradient, -self.options.eta).map(torch.clamp, 0, 1)
        return gradient
