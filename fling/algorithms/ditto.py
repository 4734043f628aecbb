"""Ditto."""

from typing import Any

from fling.component.client import BaseClient, Phase, Phases
from fling.engine.job import Step
from fling.utils.options import BaseOptions, NonNegative, PositiveInt
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('ditto_client')
class DittoClient(BaseClient):
    """Ditto: beside FedAvg, each client trains a personal model v_i with the gradient g(v_i) + lamda (v_i - w).

    w is the model received this round. v_i is the one scored, and is never uploaded.

    Li et al., Ditto: Fair and Robust Federated Learning Through Personalization, arXiv 2012.04221.
    """

    class Options(BaseOptions):
        lamda: NonNegative = 0.1
        """How strongly the personal model is pulled towards the global one."""
        personal_eps: PositiveInt = 1
        """Epochs for the personal model in each round."""

    personalized = True

    personal: Weights | None = None

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps + args.learn.personal_eps

    def phases(self, lr: float) -> Phases:
        context = {'anchor': self.weights}
        yield Phase()
        epochs = self.options.personal_eps
        outcome = yield Phase(self.eval_weights(), context, epochs=epochs, gradient=self.pulled, prefix='personal_')
        self.personal = outcome.weights

    def pulled(self, step: Step) -> Weights:
        return step.grad().add(step.weights - step.context['anchor'], self.options.lamda)

    def eval_weights(self) -> Weights:
        return self.personal or self.initial_weights
