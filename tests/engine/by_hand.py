"""Full-batch FedAvg through the public pipeline, and the same as a PyTorch loop that uses nothing of fling's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import saved_weights
from torch import nn

from fling.component.client import BaseClient
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY

CLIENTS, SAMPLES, EPOCHS, LR = 12, 6, 6, 0.1


class Net(nn.Module):
    """``middle(self, hidden)`` is applied between its two layers, and ``setup(self)`` when it is built."""

    def __init__(self, middle=None, setup=None):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(5, 8), nn.Linear(8, 3), middle
        if setup:
            setup(self)

    def forward(self, x):
        hidden = self.a(x).tanh()
        return self.b(self.middle(self, hidden) if self.middle else hidden)


def data(shape, clients):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(clients, SAMPLES, *shape, generator=generator)
    return x, torch.randint(3, (clients, SAMPLES), generator=generator)


def built(model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return model()


def run_fling(
    folder, model=Net, client=BaseClient, shape=(5,), clients=CLIENTS, launcher='serial', other=None, **learn
):
    """Returns the run, with its final ``weights`` and its ``log``."""

    def dataset(cfg, train):
        x, y = data(shape, clients)
        points = torch.utils.data.TensorDataset(x.flatten(0, 1), y.flatten())
        points.client_ids = [client for client in range(clients) for _ in range(SAMPLES)]
        return points

    usual = dict(global_eps=1, local_eps=EPOCHS, batch_size=SAMPLES, optimizer=dict(lr=LR), precision='float64')
    config = dict(
        data=dict(dataset='by_hand', sample_method=dict(name='natural')),
        model=dict(name='by_hand'),
        client=dict(name='by_hand_client', client_num=clients),
        learn=usual | dict(threads=1) | learn,
        launcher=dict(name=launcher),
        other=dict(logging_path=str(folder / 'run'), quiet=True) | (other or {}),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DATASET_REGISTRY.own, 'by_hand', dataset)
        patch.setitem(MODEL_REGISTRY.own, 'by_hand', lambda: built(model))
        patch.setitem(CLIENT_REGISTRY.own, 'by_hand_client', client)
        run = generic_model_pipeline(config, seed=0)
    run.weights, run.log = saved_weights(run), (run.path / 'log.txt').read_text()
    return run


def run_torch(model=Net, loss=None, start=None, edit=None, end=None, shape=(5,), clients=CLIENTS, rounds=1, **options):
    """``start(net, client)`` and ``end`` surround a client's steps, and ``edit(net)`` changes its gradients."""
    state, (xs, ys) = copy.deepcopy(built(model).double().state_dict()), data(shape, clients)
    epochs = options.pop('epochs', EPOCHS)
    for _ in range(rounds):
        states = []
        for client, (x, y) in enumerate(zip(xs.double(), ys, strict=True)):
            net = built(model).double()
            net.load_state_dict(state)
            optimizer = torch.optim.SGD(net.parameters(), lr=LR, **options)
            if start:
                start(net, client)
            for _ in range(epochs):
                optimizer.zero_grad()
                (loss(net, x, y, client) if loss else F.cross_entropy(net(x), y)).backward()
                if edit:
                    edit(net)
                optimizer.step()
            if end:
                end(net, client)
            states.append(net.state_dict())
        state = {name: sum(each[name] for each in states) / clients for name in state}
    return state


def assert_same(run, expected, tolerance=1e-10):
    torch.testing.assert_close(dict(run.weights), dict(expected), rtol=0, atol=tolerance, check_dtype=False)
