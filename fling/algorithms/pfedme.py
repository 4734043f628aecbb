"""pFedMe."""

from typing import Any

from fling.algorithms.common import PairedGroup
from fling.component.client import BaseClient
from fling.component.group import Gathered
from fling.engine.job import Context, Outcome, Step
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, Positive, PositiveInt
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('pfedme_client')
class PFedMeClient(BaseClient):
    """pFedMe: the uploaded model u follows a personal model v, which solves a proximal problem on each batch.

    Both start from w. On each batch, ``inner_steps`` times, v -= personal_lr (g(v) + lamda (v - u)); then the optimizer
    gets lamda (u - v) for u. v is the one scored. The paper's R is the number of batches in ``local_eps`` epochs, and
    only a batch's first pass updates batch-norm statistics.

    Dinh, Tran and Nguyen, Personalized Federated Learning with Moreau Envelopes, arXiv 2006.08848.
    """

    class Options(BaseOptions):
        lamda: Positive = 15.0
        """How strongly v and u pull at each other."""
        inner_steps: PositiveInt = 5
        """Steps of v on each batch."""
        personal_lr: Positive = 0.01
        """The rate of those steps."""

    defaults = {'group': {'name': 'pfedme_group'}}
    personalized = True

    personal: Weights | None = None

    @classmethod
    def check(cls, args: Any) -> None:
        if args.learn.personal_lr * args.learn.lamda >= 2:
            raise ConfigError(
                f'learn.personal_lr: should be below 2 / lamda = {2 / args.learn.lamda:.3g}, or v diverges'
            )

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps * args.learn.inner_steps

    def context(self) -> Context:
        return {'personal': self.weights.only(self.parameter_names)}

    def gradient(self, step: Step) -> Weights:
        personal, lamda, rate = step.context['personal'], self.options.lamda, self.options.personal_lr
        for inner in range(self.options.inner_steps):
            gradient = step.grad(personal, track=inner == 0)
            personal = personal.map(lambda v, u: v.lerp(u, rate * lamda), step.weights).add(gradient, -rate)
        step.context['personal'] = personal
        return (step.weights - personal) * lamda

    def after_train(self, outcome: Outcome) -> None:
        self.personal = outcome.weights | outcome.context['personal']

    def eval_weights(self) -> Weights | None:
        return self.personal


@GROUP_REGISTRY.register('pfedme_group')
class PFedMeGroup(PairedGroup):
    """w = (1 - beta) w + beta wavg(u)."""

    class Options(BaseOptions):
        beta: Positive = 1.0
        """The server's step along the combined update."""

    plain_update = True
    for_algorithm = 'pfedme'

    def combine(self, gathered: Gathered) -> None:
        self.apply(gathered.get('update', Weights()) * self.args.learn.beta, gathered.get('buffers', {}))
