"""Whole runs of models with 1-D and 3-D convolutions and GRUs, against the plain engine."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fling.component.client import BaseClient
from fling.dataset.base import ArraySource
from fling.pipeline import Simulation
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY

MIDDLES = {
    'pool': lambda self, h: F.dropout(F.avg_pool1d(h, 2), 0.2, self.training),
    'noise': lambda self, h: h + torch.randn_like(h),
    'dropout across time': lambda self, h: F.dropout(h.mT, 0.3, self.training).mT,
    'gru': lambda self, h: self.gru(h.mT.contiguous())[0].mT,
    'volume': lambda self, h: (y := self.volume(h.unflatten(2, (2, 3, 4))).flatten(2)) + torch.rand_like(y),
    'write through a row': lambda self, h: (h := 2 * h, h[0, 0].ravel().zero_())[0],
    'write through a view': lambda self, h: (h := 2 * h, h.flatten(1)[:, ::3].zero_())[0],
}


@DATASET_REGISTRY.register('noisy_signals')
class NoisySignals(ArraySource):
    def __init__(self, cfg, train):
        super().__init__(cfg, train)
        x = np.random.default_rng(int(train)).normal(size=(96 if train else 12, 4, 24))
        self.hold(x, x[:, :3].mean(2).argmax(1))


@MODEL_REGISTRY.register('signal_model')
class SignalModel(nn.Module):
    def __init__(self, middle: str):
        super().__init__()
        self.middle, self.first, self.norm = middle, nn.Conv1d(4, 48, 5, padding=2, bias=False), nn.BatchNorm1d(48)
        self.second, self.head = nn.Conv1d(48, 48, 5, padding='same', dilation=2), nn.Linear(48, 3)
        self.gru = nn.GRU(48, 24, batch_first=True, bidirectional=True) if middle == 'gru' else None
        self.volume = nn.Conv3d(48, 48, 1) if middle == 'volume' else None

    def forward(self, x):
        h = self.second(self.norm(self.first(x)).tanh())
        return self.head(MIDDLES[self.middle](self, h).tanh().mean(2))


@CLIENT_REGISTRY.register('signal_step_client')
class OwnStep(BaseClient):
    def train_step(self, batch_data, criterion, monitor, optimizer):
        loss = criterion(self.model(batch_data['x']), batch_data['y'])
        monitor.append({'train_loss': loss.item()}, weight=len(batch_data['y']))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def update_of(folder, middle, engine, client):
    config = {
        'data': {'dataset': 'noisy_signals'},
        'model': {'name': 'signal_model', 'middle': middle},
        'client': {'name': client, 'client_num': 2},
        'learn': {'engine': engine, 'batch_size': 8, 'local_eps': 2, 'optimizer': {'name': 'sgd', 'lr': 0.05}},
        'launcher': {'name': 'serial'},
        'other': {'logging_path': str(folder / engine), 'quiet': True},
    }
    with contextlib.closing(Simulation(config)) as simulation:
        before = {
            name: x.clone() for name, x in simulation.federation.group.server.glob_dict.items() if x.is_floating_point()
        }
        simulation.play_round()
        assert simulation.dispatcher.plan.engine == engine
        return {name: simulation.federation.group.server.glob_dict[name] - x for name, x in before.items()}


@pytest.mark.parametrize('middle', MIDDLES)
@pytest.mark.parametrize(
    ('engine', 'client'), [('cohort', 'base_client'), ('loop', 'base_client'), ('loop', 'signal_step_client')]
)
def test_a_round_is_the_plain_engines(tmp_path, middle, engine, client):
    ours, expected = (update_of(tmp_path, middle, each, client) for each in (engine, 'plain'))
    for name, change in expected.items():
        assert (ours[name] - change).norm() <= 1e-3 * change.norm(), name
