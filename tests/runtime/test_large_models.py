"""A large model's run holds few copies of it. Here a model of 4 MB counts as large."""

import gc

import pytest
import torch
from support import saved_weights, tiny
from torch import nn

from fling.engine.step import ModuleStep
from fling.pipeline import generic_model_pipeline
from fling.utils import weights
from fling.utils.registry_utils import MODEL_REGISTRY

WIDTH = 1021  # so that no other test's tensors have as many entries


@MODEL_REGISTRY.register('own_wide_mlp')
def own_wide_mlp(hidden_units: list[int], dropout: float):
    first, second = hidden_units
    layers = nn.Linear(64, first), nn.Tanh(), nn.Linear(first, second), nn.Tanh(), nn.Linear(second, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def copies_of_the_matrix():
    gc.unfreeze()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and x.shape == (WIDTH, WIDTH))
    return sum({x.data_ptr(): x.element_size() / 4 for x in tensors}.values())


@pytest.mark.parametrize('name', ['mlp', 'own_wide_mlp'])
def test_a_step_sees_five_copies_and_the_result_is_the_plain_one(name, tmp_path, monkeypatch):
    """The initial weights, the global ones, the sum of the updates, and a client's weights and gradient."""

    def play(engine):
        model = dict(name=name, hidden_units=[WIDTH, WIDTH], dropout=0)
        learn = dict(engine=engine, batch_size=20, optimizer=dict(lr=0.01))
        return generic_model_pipeline(tiny(tmp_path / engine, model=model, learn=learn, client=dict(client_num=3)), 0)

    expected, counts, differentiate = saved_weights(play('plain')), [], ModuleStep.differentiate

    def counting(step, loss):
        gradients = differentiate(step, loss)
        counts.append(copies_of_the_matrix() - before)
        return gradients

    monkeypatch.setattr(weights, 'LARGE_BYTES', 2**20)
    monkeypatch.setattr(ModuleStep, 'differentiate', counting)
    gc.collect()
    before = copies_of_the_matrix()
    run = play('auto')
    assert counts == [4, 5, 5] * 2
    assert 'it would copy 4 MB of weights' in run.record['engine_reason']
    torch.testing.assert_close(saved_weights(run), expected, rtol=0, atol=1e-6)
