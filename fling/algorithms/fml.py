"""FML."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from fling.algorithms.common import PairedGroup
from fling.algorithms.distilling import class_rows, divergence
from fling.component.client import BaseClient, Phase, Phases
from fling.component.pairs import inside, pair_of, paired_specs, part_of
from fling.engine.job import Batch, Context
from fling.engine.modules import weights_of
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, Fraction
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fml_client')
class FMLClient(BaseClient):
    """FML: a private model of any architecture and the shared one teach each other, and step together.

    With their predictions a and b, the private model minimises alpha CE + (1 - alpha) KL(stop(b) || a), and the shared
    one beta CE + (1 - beta) KL(stop(a) || b). The private model is the one scored; the other logs as ``shared_*``.

    Shen et al., Federated Mutual Learning, arXiv 2006.16765.
    """

    class Options(BaseOptions):
        alpha: Fraction = 0.5
        """The weight of the labels in the private model's loss."""
        beta: Fraction = 0.5
        """The weight of the labels in the shared model's loss."""

    defaults = {'group': {'name': 'fml_group'}}
    personalized = True
    different_models = ('models',)

    personal = Weights()
    """All of the pair's tensors that do not travel."""

    @classmethod
    def check(cls, args: Any) -> None:
        if cls.preprocess_data is not BaseClient.preprocess_data or cls.train_step is not BaseClient.train_step:
            raise ConfigError(f'client.name: {args.client.name} trains two models at once, so it can use only hooks')

    def pair(self) -> nn.Module:
        return pair_of(self)

    def phases(self, lr: float) -> Phases:
        pair, sent, parameters = self.pair(), self.received['shared'], paired_specs(self)['shared'].parameters
        start = inside('shared', sent)
        outcome = yield Phase(weights_of(pair) | self.personal | start, model=pair)
        self.personal = Weights(outcome.weights.only(name for name in outcome.weights if name not in start))
        shared = part_of(outcome.weights, 'shared')
        update, buffers = (shared.only(x for x in sent if (x in parameters) == kind) for kind in (True, False))
        self.send(update=update - sent, buffers=buffers)

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        ours, theirs = (self.predict(model[name], batch['x'], context) for name in ('private', 'shared'))
        losses, (to_private, to_shared), metrics = self.compare(ours, theirs, batch['y'])
        alpha, beta = self.options.alpha, self.options.beta
        loss = alpha * losses[0] + (1 - alpha) * to_private + beta * losses[1] + (1 - beta) * to_shared
        return loss, {**metrics, 'fml_loss': to_private + to_shared}

    def compare(self, ours: Tensor, theirs: Tensor, y: Tensor) -> tuple[list[Tensor], list[Tensor], dict[str, Tensor]]:
        """For the private and the shared model's logits: their losses, their divergences, and the metrics."""
        (loss, metrics), (their_loss, their_metrics) = self.measure(ours, y), self.measure(theirs, y, 'shared')
        (a, labels), (b, _) = class_rows(self, ours, y), class_rows(self, theirs, y)
        if a.shape != b.shape:
            raise ConfigError(f'client.models: each needs {b.shape[1]} outputs, as the shared model has')
        return [loss, their_loss], [divergence(b, a, labels), divergence(a, b, labels)], metrics | their_metrics

    def eval_weights(self) -> Weights:
        return part_of(self.personal, 'private') or self.initial_weights


@GROUP_REGISTRY.register('fml_group')
class FMLGroup(PairedGroup):
    """The plain mean of the shared models. They have the architecture of ``model``, whatever a client's own is."""

    by_samples = False
    model_shaped = ()
    for_algorithm = 'fml'

    def message(self) -> dict[str, Any]:
        return {'shared': self.broadcast.weights.only(self.broadcast.fed_keys)}

    def download_bytes(self, client_ids: list[int]) -> int:
        return len(client_ids) * self.broadcast.message['shared'].nbytes

    def work_of(self, client_ids: Sequence[int]) -> np.ndarray | float:
        return 1 + super().work_of(client_ids)
