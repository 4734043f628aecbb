"""The CUDA back end, on the machine's GPU. ``test_pretend_gpu.py`` runs these tests on a pretend one."""

import copy
import sys

import pytest
import torch
from support import curves, same_bits, saved_weights, tiny

from fling.component.client import BaseClient
from fling.engine.backends import cuda
from fling.engine.backends.cuda import capture, draws, graphs
from fling.engine.cohort import program, rules
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
pretend_gpu = sys.modules.get('pretend_gpu')
only_pretend = pytest.mark.skipif(not pretend_gpu, reason='a failed capture may harm the tests after it')
LAST = f'cuda:{torch.cuda.device_count() - 1}'


def small_model(class_number: int):
    nn = torch.nn
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(0.3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, class_number))


class TwoCalls(BaseClient):
    """Both calls' saved tensors are needed at once, and a weight changes behind autograd's back between the passes."""

    def train_step(self, batch_data, criterion, monitor, optimizer):
        x, y = batch_data['x'], batch_data['y']
        first, second = self.model(x), self.model(x.flip(-1))
        noise = torch.rand(first.shape, device=x.device)
        loss = criterion(first + noise, y) + (first - second).square().mean()
        self.model[-1].weight.data.mul_(0.9)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        monitor.append({'train_loss': loss.detach()}, weight=len(y))


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Has an entry for each replay of a graph."""
    monkeypatch.setattr(graphs, '_FAILURES', [])
    monkeypatch.setitem(MODEL_REGISTRY.own, 'small', small_model)
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'two_calls', TwoCalls)
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, 'replay', lambda graph: (seen.append(None), replay(graph))[1])
    return seen


def run(folder, engine='cohort', client='base_client', **learn):
    """Clients take 5 full steps and a short one."""
    learn = dict(device=LAST, engine=engine, precision='float64', batch_size=4, threads=1) | learn
    data, clients = dict(sample_method=dict(train_num=22)), dict(name=client, client_num=4 if engine == 'cohort' else 2)
    return generic_model_pipeline(tiny(folder, data=data, model=dict(name='small'), learn=learn, client=clients))


def without_graphs(folder, **keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cuda.SWITCH, '0')
        return run(folder, **keys)


@pytest.fixture(scope='module')
def known():
    return {}


@pytest.fixture
def ungraphed(tmp_path, known):
    if not known:
        known.update(saved_weights(without_graphs(tmp_path)))
    return known


def notes(done):
    return done.record.get('engine_notes', [])


def unmerged_draws(monkeypatch):
    monkeypatch.setattr(draws, '_formula_of', lambda node: None)


@pytest.mark.parametrize('precision', ['float64', 'bfloat16', 'float16'])
def test_stacked_steps_have_the_same_bits_in_a_graph(tmp_path, monkeypatch, replays, precision):
    if precision == 'float16':
        unmerged_draws(monkeypatch)
    plain = without_graphs(tmp_path, precision=precision)
    assert not replays
    graphed = run(tmp_path, precision=precision)
    assert len(replays) >= 18 and not notes(graphed) and graphed.record['engine'] == 'cohort'
    assert same_bits(saved_weights(plain), saved_weights(graphed)) and curves(plain) == curves(graphed)


def test_calls_in_a_train_step_are_replayed_and_give_what_torch_does(tmp_path, replays):
    plain = run(tmp_path, 'plain', 'two_calls')
    assert not replays
    graphed = run(tmp_path, 'loop', 'two_calls')
    assert len(replays) >= 2 * 2 * 5 * 4 - 4 and not notes(graphed)
    assert graphed.record['engine_reason'] == "learn.engine is 'loop'"
    torch.testing.assert_close(saved_weights(graphed), saved_weights(plain), rtol=0, atol=1e-9)


def stale_inputs(monkeypatch):
    """They are loaded for the capture and its first replay, so only the second comparison can tell."""
    load, counts = capture.Capture._load, {}

    def twice(self, inputs):
        counts[self] = counts.get(self, 0) + 1
        return load(self, inputs) if counts[self] <= 2 else None

    monkeypatch.setattr(capture.Capture, '_load', twice)


def no_replay(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, 'replay', lambda graph: None)


def draws_that_stand_still(monkeypatch):
    unmerged_draws(monkeypatch)
    call = capture.Capture.__call__
    monkeypatch.setattr(capture.Capture, '__call__', lambda self, x, rngs: call(self, x, list(map(copy.copy, rngs))))


def one_stream_for_all(monkeypatch):
    unmerged_draws(monkeypatch)
    turns = capture._GraphRng.turns
    monkeypatch.setattr(capture._GraphRng, 'turns', staticmethod(lambda rngs: turns([rngs[0]] * len(rngs))))


def a_rule_that_waits(monkeypatch):
    rule = rules.RULES[op := torch.ops.aten.view.default]
    monkeypatch.setitem(rules.RULES, op, lambda node, x, *_: (x.sum().item(), rule(node, x))[1])


def a_generator_that_is_set_in_the_capture(monkeypatch):
    unmerged_draws(monkeypatch)
    monkeypatch.setattr(capture._GraphRng, 'turns', staticmethod(program.ClientRng.turns))


@pytest.mark.parametrize(
    'fault, reason',
    [
        *((x, 'did not give the bits') for x in (stale_inputs, no_replay, draws_that_stand_still, one_stream_for_all)),
        pytest.param(a_rule_that_waits, 'raised RuntimeError', marks=only_pretend),
        pytest.param(a_generator_that_is_set_in_the_capture, 'raised RuntimeError', marks=only_pretend),
    ],
)
def test_a_broken_graph_costs_one_notice_and_no_bit(tmp_path, monkeypatch, ungraphed, fault, reason):
    fault(monkeypatch)
    done = run(tmp_path)
    (note,) = notes(done)
    assert note.startswith('CUDA graphs are off') and reason in note
    assert done.record['engine'] == 'cohort' and same_bits(saved_weights(done), ungraphed)


def test_a_graph_that_goes_wrong_later_is_caught_by_the_audit(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, '_COMPARED_CALLS', 1)
    stale_inputs(monkeypatch)
    done = run(tmp_path)
    assert done.record['engine'] == 'plain' and 'the audit found' in done.record['engine_reason']


def test_a_full_gpu_gets_no_graph(tmp_path, monkeypatch, replays, ungraphed):
    monkeypatch.setattr(torch.cuda, 'mem_get_info', lambda device: (2**30, 2**33))
    done = run(tmp_path)
    assert not replays and 'no room' in notes(done)[0] and same_bits(saved_weights(done), ungraphed)


@pytest.mark.parametrize('name', ['sort', 'index'])
def test_an_operator_that_may_wait_is_never_captured(tmp_path, monkeypatch, replays, name):
    class Waiting(torch.nn.Linear):
        def forward(self, x):
            x, mask = x.flatten(1), torch.ones(64, dtype=torch.bool, device=x.device)
            return super().forward(x.sort().values if name == 'sort' else x[:, mask])

    monkeypatch.setitem(MODEL_REGISTRY.own, 'small', lambda: Waiting(64, 10))
    assert f'aten.{name}' in notes(run(tmp_path))[0] and not replays


def test_a_graph_has_the_semantics_that_these_tests_rely_on():
    """On a real GPU, this checks the pretend one's description of it."""
    x, total, calls = torch.ones(2, device='cuda'), torch.zeros(2, device='cuda'), []
    graph, on_host = torch.cuda.CUDAGraph(), torch.tensor(3.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream('cuda')):
        graph.capture_begin()
        calls.append(None)
        y = x * on_host.mul_(2)
        total += y
        graph.capture_end()
    assert total.tolist() == [0, 0]
    x.fill_(2), on_host.fill_(100)
    graph.replay(), graph.replay()
    assert (y.tolist(), total.tolist(), len(calls), float(on_host)) == ([12, 12], [24, 24], 1, 100)
