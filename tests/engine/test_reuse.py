"""A step is recorded again unless nothing but fling's own code and unchanged settings take part in it."""

import contextlib

import pytest
from support import same_bits, tiny

from fling.engine.cohort import repertoire
from fling.engine.cohort.step import Recording
from fling.pipeline import Simulation
from fling.utils.losses import cross_entropy
from fling.utils.registry_utils import LOSS_REGISTRY

SCALE = [1.0]


@LOSS_REGISTRY.register('scaled_from_outside')
def scaled(output, target):
    return SCALE[0] * cross_entropy(output, target)


@pytest.fixture
def recordings(monkeypatch):
    calls, record = [], Recording.record
    monkeypatch.setattr(Recording, 'record', lambda *args, **kwargs: calls.append(1) or record(*args, **kwargs))
    return calls


def opened(folder, algorithm='fedavg', **learn):
    learn = dict(engine='cohort', global_eps=9, test_place=[], **learn)
    return contextlib.closing(Simulation(tiny(folder, algorithm=algorithm, learn=learn)))


@pytest.mark.parametrize('algorithm', ['fedavg', 'fedmoon', 'scaffold', 'fedrep', 'perfedavg', 'pfedme'])
def test_reuse_changes_no_bit(tmp_path, algorithm, recordings, monkeypatch):
    results = []
    for _ in range(2):
        with opened(tmp_path, algorithm, scheduler=dict(name='exp', decay_coefficient=0.5)) as simulation:
            for _ in range(3):
                recordings.clear()
                simulation.play_round()
            results.append((len(recordings), dict(simulation.group.shared.weights)))
        monkeypatch.setattr(repertoire.Repertoire, '_premises', lambda *_: None)
    assert same_bits(results[0][1], results[1][1]) and results[1][0] > 0
    assert results[0][0] == 0 or algorithm in ('perfedavg', 'pfedme')  # which may read the learning rate


def test_a_users_loss_is_recorded_afresh(tmp_path):
    with opened(tmp_path, loss='scaled_from_outside') as simulation:
        simulation.play_round()
        before, SCALE[0] = simulation.group.shared.weights, 0.0
        simulation.play_round()
        assert same_bits(dict(before), dict(simulation.group.shared.weights))
