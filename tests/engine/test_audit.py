"""Parts of the fast engines are broken on purpose. The audit must notice, and the run must come out right."""

import functools
import json

import pytest
import torch
from engine.by_hand import Net, assert_same, run_fling, run_torch
from support import same_bits, saved_weights, tiny
from torch import nn

from fling import jit
from fling.component.client import BaseClient
from fling.engine.backends.cpu import convolution, scores, winograd
from fling.engine.cohort import optimizers, rewrite, rules
from fling.pipeline import generic_model_pipeline
from fling.runtime.supervision import is_audited
from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY

aten = torch.ops.aten
needs_kernels = pytest.mark.skipif(not jit.supports(torch.float32, torch.device('cpu')), reason='there are none here')


def spoil(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(right(*args, **kwargs)))


def break_a_kernel(monkeypatch):
    """After its own test has passed, as if it were wrong for some sizes only."""
    spoil(monkeypatch, scores, 'cross_entropy', lambda both: (both[0], both[1] if both[1] is None else both[1] * 1.01))


def break_a_rewrite(monkeypatch):
    def a_little_short(terms):
        return {
            name: x._replace(products=[(c * 0.99, *sides) for c, *sides in x.products]) for name, x in terms.items()
        }

    spoil(monkeypatch, rewrite, 'split_gradients', a_little_short)


def break_a_batching_rule(monkeypatch):
    """Every client gets the last one's sum, as the bias's gradient."""
    right = rules.RULES[aten.sum.dim_IntList]
    monkeypatch.setitem(rules.RULES, aten.sum.dim_IntList, lambda *args: (x := right(*args))[-1:].expand_as(x))


def break_the_optimizer(monkeypatch):
    right = optimizers.SGD.step
    monkeypatch.setattr(optimizers.SGD, 'step', lambda self, *args: right(self._replace(momentum=0.45), *args))


BREAKS = [
    pytest.param(break_a_kernel, marks=needs_kernels),
    break_a_rewrite,
    break_a_batching_rule,
    break_the_optimizer,
]


def assert_demoted(run):
    assert run.record['engine'] == 'plain' and 'the audit found' in run.record['engine_reason']
    assert run.log.count('on: plain (the audit found') == 1


@pytest.mark.parametrize('precision', ['float32', 'float64'])
@pytest.mark.parametrize('damage', BREAKS)
def test_the_audit_catches_a_fault_of_the_cohort_engine(tmp_path, monkeypatch, damage, precision):
    damage(monkeypatch)
    run = run_fling(tmp_path, global_eps=2, precision=precision, optimizer=dict(lr=0.1, momentum=0.5))
    assert_demoted(run)
    assert_same(run, run_torch(rounds=2, momentum=0.5), 1e-5)


@needs_kernels
def test_the_audit_catches_a_kernel_of_the_loop_engine(tmp_path, monkeypatch):
    def model():
        layers = nn.Conv2d(3, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 32, 3, padding=1), nn.Tanh()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 64, 3))

    spoil(monkeypatch, winograd.Winograd, 'backward', lambda both: (both[0], both[1] * 1.02))
    problem = dict(model=model, shape=(3, 8, 8), clients=2)
    run = run_fling(tmp_path, engine='loop', precision='float32', local_eps=1, **problem)
    assert_demoted(run)
    assert_same(run, run_torch(epochs=1, **problem), 1e-6)


@needs_kernels
def test_the_audit_catches_a_kernel_under_a_users_train_step(tmp_path, monkeypatch):
    class Free(BaseClient):
        def train_step(self, batch_data, criterion, monitor, optimizer):
            optimizer.zero_grad()
            criterion(self.model(batch_data['x']), batch_data['y']).backward()
            optimizer.step()

    spoil(monkeypatch, convolution.Direct, 'forward', lambda y: y + 0.05 * y.abs())
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'free_client', Free)
    sections = dict(model=dict(name='resnet4'), algorithm='free')
    auto, plain = (generic_model_pipeline(tiny(tmp_path, learn=dict(engine=x), **sections)) for x in ('auto', 'plain'))
    assert 'the audit found' in auto.record['engine_reason'] and auto.record['engine'] == 'plain'
    assert same_bits(saved_weights(auto), saved_weights(plain))


def test_a_kernel_that_fails_its_own_test_demotes_the_run(tmp_path, monkeypatch):
    def failing(*args):
        raise jit.KernelError('the product kernel is wrong')

    monkeypatch.setattr(optimizers.SGD, 'step', failing)
    run = run_fling(tmp_path)
    assert (run.record['engine'], run.record['engine_reason']) == ('plain', 'the product kernel is wrong')
    assert_same(run, run_torch())


class Later(BaseClient):
    """From its second round on it has state, and a step with an operator more."""

    rounds = 0

    def context(self):
        return {'again': self.rounds > 0}

    def objective(self, model, batch, context):
        logits = model(batch['x'])
        return self.measure(logits + logits.amax(1, True).square() * logits if context['again'] else logits, batch['y'])

    def after_train(self, outcome):
        self.rounds += 1
        self.weights = self.weights * (1 - 0.01 * self.rounds)


def test_a_later_demotion_repeats_its_round_and_outlasts_a_resume(tmp_path, monkeypatch):
    right = rules.RULES[aten.amax.default]
    monkeypatch.setitem(rules.RULES, aten.amax.default, lambda *args: right(*args) * 2)
    go = functools.partial(run_fling, tmp_path, Net, Later)
    whole, part = go(global_eps=3), go(global_eps=2)
    assert_demoted(whole)
    assert 'from round 1 on' in whole.log
    assert_same(whole, go(global_eps=3, engine='plain').weights)
    resumed = go(global_eps=3, other=dict(resume_path=str(part.path)))
    assert same_bits(whole.weights, resumed.weights) and resumed.record['engine'] == 'plain'


@pytest.mark.parametrize(
    'sections',
    [
        dict(model=dict(name='lenet'), learn=dict(optimizer=dict(name='adam', lr=0.01))),
        dict(model=dict(name='resnet4'), algorithm='fedmoon', learn=dict(engine='loop')),
        dict(model=dict(name='resnet4'), algorithm='scaffold', learn=dict(engine='cohort')),
        dict(model=dict(name='mlp'), learn=dict(precision='bfloat16')),
    ],
)
def test_rounding_demotes_nothing(tmp_path, sections):
    assert generic_model_pipeline(tiny(tmp_path, **sections)).record['engine'] != 'plain'


def test_the_disturbed_step_leaves_frozen_weights_alone(tmp_path, monkeypatch):
    """The audit takes that step before it calls a difference a fault. Frozen weights are shared with the run."""

    def run(engine):
        model = dict(name='mlp', hidden_units=[16], freeze=dict(name='except', roles=['head']))
        return generic_model_pipeline(tiny(tmp_path / engine, model=model, learn=dict(engine=engine)))

    break_a_rewrite(monkeypatch)
    break_a_batching_rule(monkeypatch)
    demoted = run('cohort')
    assert 'the audit found' in demoted.record['engine_reason']
    assert same_bits(saved_weights(demoted), saved_weights(run('plain')))


def test_a_running_mean_that_is_zero_but_for_rounding_demotes_nothing(tmp_path, monkeypatch):
    """As in MobileNetV2, where a 1x1 convolution without a bias follows a batch norm directly."""

    def model():
        first = nn.Conv2d(1, 96, 3), nn.BatchNorm2d(96), nn.Conv2d(96, 96, 1, bias=False), nn.BatchNorm2d(96)
        return nn.Sequential(*first, nn.Flatten(), nn.Linear(96 * 36, 10))

    monkeypatch.setitem(MODEL_REGISTRY.own, 'own', model)
    run = generic_model_pipeline(tiny(tmp_path, model=dict(name='own'), learn=dict(engine='loop', global_eps=1)))
    assert json.loads((run.path / 'config.json').read_text())['engine'] == 'loop'


def test_the_plain_engine_uses_no_kernel_recording_or_optimizer_of_ours(tmp_path, monkeypatch):
    for target in ('jit.compiler._run', 'engine.cohort.cache.record', 'engine.loop.fused_optimizer'):
        monkeypatch.setattr(f'fling.{target}', None)
    config = tiny(tmp_path, model=dict(name='resnet4'), algorithm='fedmoon', learn=dict(engine='plain'))
    assert generic_model_pipeline(config).last('train/fedmoon_loss') > 0


def test_the_rounds_that_are_audited():
    assert [x for x in range(300) if is_audited(x)] == [0, 1, 4, 16, 64, 256]
