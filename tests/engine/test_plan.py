import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fling.dataset.batches import Loader
from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.cost import choose
from fling.engine.cohort.work import flops_of
from fling.engine.job import Job
from fling.engine.modules import mark_frozen, weights_of
from fling.engine.plan import Plan, cut
from fling.utils.errors import ConfigError

LOOP = Plan('loop', '', 1)


def plain(hooks, model, batch, context):
    output = model(batch['x'])
    return F.cross_entropy((output[0] if isinstance(output, tuple) else output).flatten(1), batch['y']), {}


def curious(hooks, model, batch, context):
    loss, _ = plain(hooks, model, batch, context)
    return loss, {'loss': loss.item()}


def job_for(model, shape, objective=plain, batch_size=10):
    data = [{'input': torch.ones(shape), 'class_id': 0}] * (3 * batch_size)
    training = {'trainable': tuple(dict(model.named_parameters())), 'optimizer': {'name': 'sgd', 'lr': 0.1}}
    return Job(model, weights_of(model), Loader(data, batch_size, 0), None, objective, {}, 0, **training)


def test_flops_by_hand():
    """The first layer has a forward pass and a weight gradient; the second has an input gradient too."""
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(16, 5))
    assert flops_of(ProgramCache([job_for(model, (1, 4, 4))]).first) == 2 * 10 * (2 * 4 * 4 * 9 + 3 * 16 * 5)


@pytest.mark.parametrize(
    ('build', 'engine', 'reason'),
    [
        (lambda: job_for(nn.Linear(4, 3), (4,)), 'cohort', 'stacking pays'),
        (lambda: job_for(nn.Conv2d(1024, 1024, 1), (1024, 1, 1)), 'loop', 'too many weights'),
        (lambda: job_for(nn.Conv2d(64, 64, 3), (64, 18, 18)), 'loop', '377.5 MFLOP'),
        (lambda: job_for(nn.Conv2d(64, 64, 3, 2), (64, 33, 33)), 'cohort', '377.5 MFLOP'),
        (lambda: job_for(nn.Conv2d(1, 8, 1), (1, 320, 320)), 'loop', 'memory'),
        (lambda: job_for(nn.LSTM(4, 3, batch_first=True), (2, 4)), 'cohort', 'stacking pays'),
        (lambda: job_for(nn.LSTM(4, 128, batch_first=True), (2, 4)), 'loop', 'recurrent'),
        (lambda: job_for(nn.GRU(4, 80, batch_first=True), (2, 4)), 'loop', 'recurrent'),
        (lambda: job_for(nn.Conv3d(8, 8, 3), (8, 12, 12, 12)), 'loop', '69.1 MFLOP'),
        (lambda: job_for(nn.Linear(4, 3), (4,), curious), 'loop', '.item()'),
    ],
)
def test_auto_follows_its_rule_and_says_why(build, engine, reason):
    plan = choose(build(), 'auto')
    assert plan.engine == engine and reason in plan.reason


def test_a_named_engine_is_used_or_refused():
    job = job_for(nn.LSTM(4, 3, batch_first=True), (2, 4))
    assert choose(job, 'cohort').engine == 'cohort'
    with pytest.raises(ConfigError, match=r"learn.engine: 'cohort' cannot run this: .*\.item\(\)"):
        choose(job_for(nn.Linear(4, 3), (4,), curious), 'cohort')


def test_a_replaced_function_of_torch_is_never_stacked_and_the_step_is_not_blamed(monkeypatch):
    calls, usual = [], F.dropout
    monkeypatch.setattr(F, 'dropout', lambda *arguments: calls.append(None) or usual(*arguments))
    plan = choose(job_for(nn.Sequential(nn.Linear(4, 3), nn.Dropout()), (4,)), 'cohort')
    assert plan.engine == 'loop' and "not even torch's own layers" in plan.reason and 'test_plan.py' in plan.reason
    assert not calls


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 5000), max_size=80), st.sampled_from([1, 3, 20, 256]), st.sampled_from(['loop', 'cohort'])
)
def test_every_client_is_in_one_chunk_and_the_heaviest_comes_first(sizes, width, engine):
    chunks = cut(sizes, Plan(engine, '', width))
    assert sorted(position for chunk in chunks for position in chunk) == list(range(len(sizes)))
    assert all(chunk and chunk == sorted(chunk) for chunk in chunks)
    loads = [sum(max(sizes[position], 1) for position in chunk) for chunk in chunks]
    assert loads == sorted(loads, reverse=True)
    assert engine == 'loop' or all(len(chunk) <= 4 * width for chunk in chunks)


def test_chunks_by_hand():
    def lengths(sizes, plan):
        return [len(chunk) for chunk in cut(sizes, plan)]

    assert lengths([500] * 10, LOOP) == [1] * 10
    assert len(lengths([60] * 10_000, LOOP)) == 64
    assert lengths([60] * 100, Plan('cohort', '', 20)) == [25] * 4
    assert lengths([60] * 10, Plan('cohort', '', 256)) == [5, 5]
    assert lengths([60] * 10_000, Plan('cohort', '', 25)) == [25] * 400
    assert cut([100, 900, 200, 300], Plan('plain', '', 1)) == [[0], [1], [2], [3]]
    assert cut([10, 90, 20, 30, 30], Plan('cohort', '', 50)) == [[1], [0, 2, 3, 4]]


def test_stacking_does_not_import_the_compiler():
    script = f"""
import runpy, sys, torch
from fling.engine.cohort import engine
job = runpy.run_path({__file__!r})['job_for'](torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3)), (4,))
assert [outcome.steps for outcome in engine.run([job, job])] == [3, 3]
assert not {{'torch._dynamo', 'sympy'}} & set(sys.modules)
"""
    subprocess.run([sys.executable, '-c', script], check=True)


@pytest.mark.parametrize(('rows', 'frozen', 'engine'), [(12, True, 'cohort'), (12, False, 'loop'), (13, True, 'loop')])
def test_clients_with_few_rows_share_the_products_of_a_frozen_base(rows, frozen, engine):
    """The step has over 2 GFLOP, nearly all in the two wide layers."""
    base = nn.Sequential(nn.Linear(1700, 1700), nn.Linear(1700, 1700)).requires_grad_(not frozen)
    model = nn.Sequential(nn.Linear(4, 1700), base, nn.Linear(1700, 2))
    mark_frozen(model)
    job = job_for(model, (rows, 4))
    job.trainable = tuple(name for name, x in model.named_parameters() if x.requires_grad)
    assert choose(job, 'auto').engine == engine
