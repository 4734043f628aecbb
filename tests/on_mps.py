"""Apple's GPU. To try a Mac: ``python -m pytest tests/on_mps.py``. The suite runs these on a pretend one."""

import os
import shutil

import numpy as np
import pytest
import torch
from support import curves, for_two_devices, same_bits, saved_weights, tiny

from fling.analysis import doctor
from fling.analysis.sweep import run_sweep
from fling.cli import main
from fling.config import resolve_config
from fling.config.dicts import merge
from fling.pipeline import generic_model_pipeline, resume
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY, is_builtin

pytestmark = pytest.mark.skipif(not torch.mps.is_available(), reason="needs a Mac's GPU")
ALGORITHMS = [x.removesuffix('_client') for x in CLIENT_REGISTRY.names() if is_builtin(CLIENT_REGISTRY[x])]
SOME = [
    'ccvr',
    'centered_clipping',
    'dp_adaptive_clip',
    'dp_sgd',
    'fedamp',
    'fedcac',
    'fedexp',
    'fedkd',
    'fedproto',
    'fltrust',
    'heterofl',
    'scaffold',
]
SOME += ['flexlora', 'hetlora']
"""Those that use float64 or copy to the device themselves."""


def on(device, folder, rounds=1, **sections):
    return merge(tiny(folder, **sections), {'learn': dict(device=device, global_eps=rounds, engine='plain', threads=1)})


def assert_close(there, here):
    assert there.config.learn.device == 'mps'
    torch.testing.assert_close(saved_weights(there), saved_weights(here), rtol=1e-3, atol=1e-4)
    for tag in (tag for tag in curves(here) if 'test' in tag):
        assert there.last(tag) == pytest.approx(here.last(tag), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize('algorithm', ALGORITHMS if os.environ.get('FLING_TEST_ALL') == '1' else SOME)
def test_every_algorithm_goes_on_from_the_cpu(tmp_path, algorithm):
    sections = for_two_devices(algorithm)
    if algorithm == 'fjord':  # It would draw widths, and a GPU draws other numbers than the CPU.
        sections['client']['widths'] = [1]
    first = generic_model_pipeline(on('cpu', tmp_path / 'a', **sections))
    twin = shutil.copytree(first.path, tmp_path / 'b')
    assert_close(resume(first.path, {'global_eps': 2, 'learn.device': 'mps'}), resume(twin, {'global_eps': 2}))


AUGMENTED = dict(
    random_crop=dict(size=8, padding=1),
    horizontal_flip={},
    random_rotation=dict(degree=20),
    color_jitter=dict(contrast=0.3),
)
PARTS = {
    'augmentation': dict(
        model=dict(name='resnet4'), data=dict(transforms=AUGMENTED | dict(Normalize=dict(mean=0.3, std=0.4)))
    ),
    'metrics': dict(learn=dict(metrics=['acc', 'auroc', 'f1'])),
    'top_k': dict(group=dict(compression=dict(name='topk'))),
    'quantize': dict(group=dict(compression=dict(name='quantize'))),
    'attack': dict(
        client=dict(client_num=7, faults=dict(name='alie', fraction=0.3)), group=dict(aggregation_method='median')
    ),
}


@pytest.mark.parametrize('part', PARTS)
def test_a_run_computes_what_the_cpu_does(tmp_path, part):
    assert_close(*(generic_model_pipeline(on(device, tmp_path, **PARTS[part])) for device in ('mps', 'cpu')))


def test_data_in_float64_is_rounded(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(tmp_path / 'data.npz', x_train=x, y_train=x.sum(1), x_test=x[:40], y_test=x[:40].sum(1))
    sections = dict(data=dict(dataset='npz', data_path=str(tmp_path / 'data.npz')), learn=dict(loss='mse'))
    assert_close(*(generic_model_pipeline(on(device, tmp_path / 'run', **sections)) for device in ('mps', 'cpu')))


def test_dropout_is_the_same_across_a_resume_and_in_a_worker(tmp_path):
    def config(rounds):
        return merge(
            on('mps', tmp_path, rounds, algorithm='fedmoon', model=dict(dropout=0.5)), {'learn': {'engine': 'auto'}}
        )

    whole = generic_model_pipeline(config(2))
    torch.rand(5, device='mps')
    half = generic_model_pipeline(config(1))
    parts = resume(half.path, {'global_eps': 2, 'launcher.name': 'multiprocessing'})
    assert same_bits(saved_weights(whole), saved_weights(parts)) and curves(whole) == curves(parts)
    assert whole.record['engine'] == 'plain' and next(whole.client_model(0).parameters()).is_cpu


def test_a_sweep_stays_on_it(tmp_path):
    (result,) = run_sweep(on('mps', tmp_path), path=tmp_path / 'sweep').results
    assert result.status == 'finished' and result.run.config.learn.device == 'mps'


def test_the_doctor_passes(capsys, monkeypatch):
    monkeypatch.setattr(doctor, '_CASES', {'stacked steps': doctor._CASES['stacked steps']})
    monkeypatch.setitem(doctor._TIMED, 'client', {'client_num': 2})
    assert main(['doctor', '--device', 'mps']) == 0
    assert 'passed  cnn: the same bits' in capsys.readouterr().out


def test_it_is_taken_only_when_asked_for_and_has_no_float64(tmp_path):
    assert resolve_config(tiny(tmp_path)).learn.device == 'cpu'
    with pytest.raises(ConfigError, match='mps has no float64'):
        resolve_config(on('mps', tmp_path, learn=dict(precision='float64')))
