"""A step is recorded again only when something that it reads has changed."""

import contextlib

import pytest
import torch
from support import same_bits, tiny

from fling.engine.cohort import cache
from fling.pipeline import Simulation
from fling.utils.losses import cross_entropy
from fling.utils.registry_utils import LOSS_REGISTRY, MODEL_REGISTRY

SCALE = [1.0]


@LOSS_REGISTRY.register('scaled_from_outside')
def scaled(output, target):
    return SCALE[0] * cross_entropy(output, target)


class ScaledHead(torch.nn.Linear):
    def forward(self, x):
        return SCALE[0] * super().forward(x)


@MODEL_REGISTRY.register('builtin_with_scaled_head')
def builtin_with_scaled_head():
    model = MODEL_REGISTRY.get('logistic')(input_dim=64, class_number=10)
    model.fc = ScaledHead(64, 10)
    return model


@pytest.fixture
def recordings(monkeypatch):
    calls, record = [], cache.record
    monkeypatch.setattr(cache, 'record', lambda *args, **kwargs: calls.append(1) or record(*args, **kwargs))
    return calls


def opened(folder, algorithm='fedavg', model=None, **learn):
    learn = dict(engine='cohort', global_eps=9, test_place=[], **learn)
    config = tiny(folder, algorithm=algorithm, learn=learn)
    return contextlib.closing(Simulation(config | {'model': {'name': model}} if model else config))


@pytest.mark.parametrize('algorithm', ['fedavg', 'fedmoon', 'scaffold', 'fedrep', 'perfedavg', 'apfl'])
def test_reuse_changes_no_bit(tmp_path, algorithm, recordings, monkeypatch):
    results = []
    for _ in range(2):
        with opened(tmp_path, algorithm, scheduler=dict(name='exp', decay_coefficient=0.5)) as simulation:
            for _ in range(3):
                recordings.clear()
                simulation.play_round()
            results.append((len(recordings), dict(simulation.group.broadcast.weights)))
        monkeypatch.setattr(cache, '_outlives_its_client', lambda *_: False)
    assert same_bits(results[0][1], results[1][1]) and results[1][0] > 0
    assert results[0][0] == 0 or algorithm in ('perfedavg', 'apfl')  # which may read the learning rate


@pytest.mark.parametrize('own', [{'loss': 'scaled_from_outside'}, {'model': 'builtin_with_scaled_head'}])
def test_a_users_code_is_recorded_again_when_a_global_changes(tmp_path, own, recordings):
    SCALE[0] = 1.0
    with opened(tmp_path, **own) as simulation:
        simulation.play_round()
        recordings.clear()
        simulation.play_round()
        assert not recordings
        before, SCALE[0] = simulation.group.broadcast.weights, 0.0
        simulation.play_round()
        assert same_bits(dict(before), dict(simulation.group.broadcast.weights))


def test_the_global_model_scores_the_same_on_either_engine(tmp_path, recordings):
    scores = []
    for engine in ('loop', 'cohort'):
        learn = dict(engine=engine, precision='float64', test_batch_size=50)
        with contextlib.closing(Simulation(tiny(tmp_path, model=dict(name='lenet'), learn=learn))) as simulation:
            recordings.clear()
            scores.append(simulation.score_global(simulation.group.broadcast.weights))
            assert bool(recordings) == (engine == 'cohort')
    assert scores[0] == pytest.approx(scores[1], abs=1e-12)
