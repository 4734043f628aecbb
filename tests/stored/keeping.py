"""The classes of the run in own-classes-2.zip. They keep fling's own objects, and the model has a frozen layer."""

import copy

import torch
from torch import nn

from fling.component.client import FedProxClient
from fling.component.group import ParameterServerGroup
from fling.utils import VariableMonitor
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY, MODEL_REGISTRY


@MODEL_REGISTRY.register('keeping_model')
def keeping_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3).requires_grad_(False), nn.Tanh(), nn.Linear(3, 10))


@CLIENT_REGISTRY.register('keeping_client')
class KeepingClient(FedProxClient):
    def after_train(self, outcome):
        if not self.current_round:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            self.first, self.teacher = copy.deepcopy(self.model), self.frozen(self.weights)
            self.loader, self.monitor = self.train_dataloader, VariableMonitor()
        x = next(iter(self.loader))['input'][:1]
        self.monitor.append({'gap': (self.teacher(x) + self.first(x) - self.model(x)).sum()}, 2)
        self.send(gap=self.monitor.variable_mean()['gap'])


@GROUP_REGISTRY.register('keeping_group')
class KeepingGroup(ParameterServerGroup):
    def combine(self, gathered):
        super().combine(gathered)
        if not hasattr(self, 'first'):
            self.first, self.client = gathered, self.clients[0]
        figures = {'gap': gathered['gap'], 'first': self.first['gap'], 'round': self.client.current_round}
        self.logger.add_scalars_dict('server', figures, self.client.current_round)
