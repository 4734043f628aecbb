"""What goes to each client, how rounds are played, and the one copy of the global weights."""

import contextlib

import pytest
import torch
from support import saved_weights
from torch import nn
from toy import points

from fling.aggregation.uploads import Gathered
from fling.component.broadcast import Broadcast
from fling.component.client import BaseClient
from fling.component.group import ParameterServerGroup
from fling.component.model_spec import ModelSpec
from fling.pipeline import Simulation, generic_model_pipeline
from fling.runtime.rounds import Round
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY


def own(monkeypatch, base, **members):
    registry = CLIENT_REGISTRY if base is BaseClient else GROUP_REGISTRY
    monkeypatch.setitem(registry.own, 'own', type('Own', (base,), members))
    return dict(name='own')


@pytest.mark.parametrize('launcher', [dict(name='serial'), dict(name='multiprocessing', num_proc=2)])
def test_each_client_gets_its_own_message_and_is_billed_for_that(tmp_path, monkeypatch, launcher):
    def after_train(self, outcome):
        self.weights = self.weights + self.received['ones'].sum()

    group = own(monkeypatch, ParameterServerGroup, message_for=lambda _, i: {'ones': torch.ones(100 * i)})
    client = own(monkeypatch, BaseClient, after_train=after_train)
    run = generic_model_pipeline(points(tmp_path, [[1], [2], [3]], group=group, client=client, launcher=launcher))
    assert saved_weights(run)['w'].item() == pytest.approx(2 + 100)
    assert run.last('train/download(MB)') == (3 * 8 + 4 * 300) / 1e6


def test_a_client_is_billed_for_its_part_of_a_message(tmp_path, monkeypatch):
    def message_to(self, client_ids):
        return {i: torch.zeros(100) for i in client_ids}

    group = own(
        monkeypatch, ParameterServerGroup, message_to=message_to, message=lambda self: message_to(self, range(3))
    )
    run = generic_model_pipeline(points(tmp_path, [[1], [2], [3]], group=group))
    assert run.last('train/download(MB)') == 3 * (8 + 400) / 1e6


def test_a_group_may_play_its_rounds_in_its_own_way(tmp_path, monkeypatch):
    class OneAfterAnother(Round):
        def play(self, lr, test_before):
            rows = []
            for client_id in self.driver.everyone:
                gathered = Gathered(self.group.upload_chain())
                rows += self.driver.visit([client_id], 'train', {'lr': lr / 2}, gathered=gathered)['train']
                self.group.close_round(gathered, self.number)
            return rows, {}

    group = own(monkeypatch, ParameterServerGroup, round_strategy=OneAfterAnother)
    run = generic_model_pipeline(points(tmp_path, [[8], [0], [4]], group=group))
    assert saved_weights(run)['w'].item() == 3  # half of the way to each in turn: 4, 2, 3


@pytest.mark.parametrize('engine', ['plain', 'cohort'])
def test_clients_may_be_sent_another_architecture(tmp_path, monkeypatch, engine):
    class TwoModels(Round):
        def play(self, lr, test_before):
            spec = ModelSpec(nn.Linear(1, 1).double())
            other = Broadcast(spec, spec.initial.zeros(), tuple(spec.initial), version=0)
            ours, theirs = Gathered(self.group.upload_chain()), Gathered(self.group.upload_chain())
            self.driver.visit([0], 'train', {'lr': lr}, gathered=ours)
            self.driver.visit([1, 2], 'train', {'lr': lr}, gathered=theirs, broadcast=other)
            self.group.close_round(ours, self.number)
            return [], {name: x.item() for name, x in theirs['update'].items()} | {'bytes': theirs.nbytes}

    group = own(monkeypatch, ParameterServerGroup, round_strategy=TwoModels)
    run = generic_model_pipeline(points(tmp_path, [[8], [1], [3]], group=group, learn=dict(engine=engine)))
    assert saved_weights(run)['w'].item() == 8
    assert [run.last(f'train/{name}') for name in ('weight', 'bias', 'bytes')] == [2, 2, 32]


def test_the_global_weights_are_held_once_until_somebody_may_write_into_them(tmp_path):
    with contextlib.closing(Simulation(points(tmp_path, [[1], [3]]))) as simulation:
        simulation.play_round()
        group = simulation.group
        assert group.parameters['w'] is group.broadcast.weights['w']
        group.server.glob_dict['w'].add_(5)
        assert (group.parameters['w'].item(), group.clients[0].weights['w'].item()) == (7, 2)
        group.sync()
        assert group.clients[0].weights['w'].item() == 7
