"""MOON."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fling.algorithms.common import checked_model, features_of, with_term
from fling.component.client import BaseClient
from fling.engine.job import Batch, Context, Outcome
from fling.model import features_and_logits
from fling.utils.options import BaseOptions, NonNegative, Positive, PositiveInt
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fedmoon_client')
class FedMOONClient(BaseClient):
    """MOON: pull each sample's features towards the global model's, and away from the client's earlier models'.

    With s_0 = cos(z, z_global) / T and s_k = cos(z, z_k) / T for the stored models, the loss gains
    mu * mean(-log(exp(s_0) / sum_k exp(s_k))), logged as ``fedmoon_loss``. Until a client has trained, its earlier
    model is the initial one.

    Li, He and Song, Model-Contrastive Federated Learning, arXiv 2103.16257.
    """

    class Options(BaseOptions):
        mu: NonNegative = 1.0
        """The weight of the contrastive term."""
        temperature: Positive = 0.5
        """T."""
        queue_len: PositiveInt = 1
        """How many of its earlier models a client stores."""
        initial_negative: bool = True
        """Whether the initial model stands in until a client has trained. If not, the term is 0 until then."""

    previous: tuple[Weights, ...] = ()

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        return args.learn.local_eps * (1 + (1 + args.learn.queue_len) / 3)

    def context(self) -> Context:
        checked_model(self)
        earlier = self.previous or ((self.initial_weights,) if self.options.initial_negative else ())
        teachers = (self.weights, *earlier) if earlier else ()
        return {'teachers': [self.frozen(weights) for weights in teachers]}

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        x = batch['x']  # if it may be padded, features at several positions would depend on the padding
        dense = isinstance(x, Tensor) and x.is_floating_point() and self.args.data.get('pad_value') is None
        theirs = [features_and_logits(teacher, x)[0] for teacher in context['teachers']]
        features, logits = features_of(self, model, x, pooled=not dense)
        loss, metrics = self.measure(logits, batch['y'])
        contrast = loss.new_zeros(())
        if theirs:
            scores = functional.cosine_similarity(features, torch.stack(theirs), dim=-1) / self.options.temperature
            contrast = -self.options.mu * scores.log_softmax(0)[0].mean()
        return with_term(loss, metrics, 'fedmoon_loss', contrast)

    def after_train(self, outcome: Outcome) -> None:
        self.previous = (outcome.weights, *self.previous)[: self.options.queue_len]
