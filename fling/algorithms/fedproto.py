"""FedProto."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fling.algorithms.common import PairedGroup, class_counts, common_head_shape, features_of, head_shape, with_term
from fling.algorithms.local import LocalClient
from fling.component.client import Phase, Phases
from fling.component.group import Gathered
from fling.engine.job import Batch, Context, Outcome
from fling.engine.process import dtype_of
from fling.utils.devices import sent_to
from fling.utils.losses import IGNORED
from fling.utils.options import BaseOptions, NonNegative
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY
from fling.utils.weights import Weights


@CLIENT_REGISTRY.register('fedproto_client')
class FedProtoClient(LocalClient):
    """FedProto: no weights travel, only prototypes: the mean features of each class during the last epoch.

    The loss gains lamda * mean((z - P_y)^2) over the batch and the dimensions of the features z, logged as
    ``fedproto_loss``; a class without a prototype adds 0. A test predicts the nearest of all prototypes, not only of
    the client's own classes, and the head predicts while there are none. ``test_loss`` and ``test_head_acc`` are
    always the head's.

    Tan et al., FedProto: Federated Prototype Learning across Heterogeneous Clients, arXiv 2105.00243.
    """

    class Options(BaseOptions):
        lamda: NonNegative = 1.0
        """The weight of the distance to the prototypes."""
        by_counts: bool = False
        """Weigh a client's prototype by its samples of that class."""

    defaults = {'group': {'name': 'fedproto_group', 'aggregation_parameters': {'name': 'none'}}}

    def context(self) -> Context:
        outputs, width = head_shape(self)
        prototypes = torch.zeros(max(outputs, 2), width, dtype=dtype_of(self.args), device=self.device)
        known = torch.zeros_like(prototypes[:, 0])
        if received := self.received['prototypes']:
            labels = sent_to(torch.tensor([int(label) for label in received]), self.device)
            prototypes.index_copy_(0, labels, torch.stack(list(received.values())))
            known.index_fill_(0, labels, 1)
        return {'prototypes': prototypes, 'known': known}

    def phases(self, lr: float) -> Phases:
        held, context = class_counts(self, 'cpu'), self.context()
        zeros = {'sums': torch.zeros_like(context['prototypes']), 'counts': torch.zeros_like(context['known'])}
        last = dict(zeros)

        def restart(outcome: Outcome) -> None:
            last.update({key: outcome.context[key] for key in zeros})
            outcome.context.update(zeros)

        yield Phase(context=context | zeros, after_epoch=restart)
        held = (last['counts'].cpu() if self.args.learn.local_steps else held).nonzero().flatten()
        names, rows = list(map(str, held.tolist())), sent_to(held, self.device)
        sums, counts = last['sums'][rows], last['counts'][rows]
        if self.options.by_counts:
            self.send(prototypes=dict(zip(names, sums, strict=True)), counts=dict(zip(names, counts, strict=True)))
        else:
            self.send(prototypes=dict(zip(names, sums / counts[:, None], strict=True)))

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        features, logits = features_of(self, model, batch['x'])
        loss, metrics = self.measure(logits, batch['y'])
        labels = batch['y'].flatten().long()
        labels, counted = labels.clamp(min=0), labels != IGNORED
        targets, known = context['prototypes'][labels], context['known'][labels] * counted
        distance = self.options.lamda * (((features - targets).square().mean(1) * known).sum() / counted.sum().clamp(1))
        if 'sums' in context:
            members = functional.one_hot(labels, len(context['known'])).to(targets.dtype) * counted[:, None]
            context['sums'] = context['sums'] + members.T @ features.detach().to(targets.dtype)
            context['counts'] = context['counts'] + members.sum(0)
        return with_term(loss, metrics, 'fedproto_loss', distance)

    def test_phases(self) -> Phases:
        yield Phase(context=self.context() if self.received['prototypes'] else {}, train=False)

    def score(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        features, logits = features_of(self, model, batch['x'])
        loss, by_head = self.measure(logits, batch['y'], 'test_head')
        if context:  # -||z - P||^2, up to a term that all classes share
            prototypes = context['prototypes']
            scores = 2 * features @ prototypes.T - prototypes.square().sum(1) + context['known'].log()
            logits = scores if logits.numel() > len(features) else scores.diff().view_as(logits)
        metrics = self.measure(logits, batch['y'], 'test')[1] | by_head
        metrics['test_loss'] = metrics.pop('test_head_loss')
        return loss, metrics


@GROUP_REGISTRY.register('fedproto_group')
class FedProtoGroup(PairedGroup):
    """A class's prototype is the mean over the clients that sent one. If none did, the old one stays."""

    by_samples = False
    plain_update = False
    for_algorithm = 'fedproto'

    def setup(self) -> None:
        if self.model_specs:
            common_head_shape(self)
        self.prototypes = Weights()

    def message(self) -> dict[str, Any]:
        return {'prototypes': self.prototypes}

    def combine(self, gathered: Gathered) -> None:
        self.prototypes |= gathered['prototypes'] / gathered.get('counts', 1)
