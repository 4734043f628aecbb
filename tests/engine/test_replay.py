"""Whatever a ``train_step`` does around its calls of the model, the result is the plain engine's."""

import contextlib
import copy
import json
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import saved_weights, tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

from fling import jit
from fling.component.client import BaseClient
from fling.engine import loop
from fling.engine.backends.cpu import matmul
from fling.engine.backends.cpu.tape import write_tapes
from fling.engine.plan import Demotion, NotReplayable, Supervisor
from fling.engine.replay import calls, passes
from fling.engine.replay.passes import Passes
from fling.engine.replay.taped import TapedCall
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY

pytestmark = pytest.mark.skipif(
    not jit.supports(torch.float32, torch.device('cpu')), reason='there are no kernels here'
)


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width)
        self.second, self.drop = nn.Conv2d(width, width, 3, padding=1), nn.Dropout(0.2)
        self.fc, self.gain = nn.Linear(width * 16, 10), [1.0]
        self.shift, self.other_shift = nn.Parameter(torch.zeros(10)), nn.Parameter(torch.zeros(10))

    def forward(self, x, scale=1, features=False):
        hidden = F.avg_pool2d(self.second(self.norm(self.first(x)).tanh()), 2).flatten(1)
        logits = (self.fc(self.drop(hidden)) + (self.shift + self.other_shift)) * (scale * self.gain[0])
        return (hidden, logits) if features else logits


def usual(model, x, y, step):
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def two_calls_and_two_backward_passes(model, x, y, step):
    first, second = model(x), model(x.flip(-1), scale=2)
    first /= 2
    F.cross_entropy(first, y).backward(retain_graph=True)
    F.mse_loss(first, second).backward()


def teachers(model, x, y, step):
    with torch.no_grad():
        target = copy.deepcopy(model).eval()(x.flip(-2), features=True)[1] + model(x * 0.5)
    F.cross_entropy(model(x), target.softmax(1)).backward()


def changes_between_steps(model, x, y, step):
    changes = [
        lambda: None,
        model.norm.eval,
        lambda: model.second.requires_grad_(False),
        lambda: model.gain.__setitem__(0, 3.0),
    ]
    changes[step]()
    usual(model, x, y, step)
    if step == 3:
        model.second.requires_grad_(True)


def torch_patched_in_some_steps(model, x, y, step):
    patches = {
        1: mock.patch.object(nn.Dropout, 'forward', lambda self, x: x / 2),
        3: mock.patch.object(F, 'batch_norm', lambda x, *_: x),
    }
    with patches.get(step, contextlib.nullcontext()):
        usual(model, x, y, step)


def a_hook_from_the_second_step(model, x, y, step):
    seen = []
    with model.second.register_forward_hook(lambda *call: seen.append(call[2])) if step else contextlib.nullcontext():
        loss = F.cross_entropy(model(x), y)
    (loss + sum(each.view(-1)[::3].square().mean() for each in seen)).backward()


def gradient_of_the_input_and_of_the_features(model, x, y, step):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    hidden, logits = model((x + slope.tanh()).detach(), features=True)
    (slope,) = torch.autograd.grad(F.cross_entropy(logits, y) + hidden.mean(), hidden, retain_graph=True)
    (F.cross_entropy(model(x.detach()), y) + (hidden * slope).sum()).backward()


def second_derivative(model, x, y, step):
    with contextlib.suppress(Exception):
        slopes = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()), create_graph=True)
        sum(slope.square().sum() for slope in slopes).mul(0.1).backward()


def data_replaced_before_backward(model, x, y, step):
    loss = F.cross_entropy(model(x), y)
    model.second.weight.data = model.second.weight.data * 0.9
    loss.backward()


def data_written_before_backward(model, x, y, step):
    loss = F.cross_entropy(model(x), y)
    model.fc.weight.data.mul_(0.9)
    model.second.weight.data.mul_(0.9)
    with torch.no_grad():
        model.fc.bias.add_(1)
    loss.backward()


STEPS = {
    **dict.fromkeys([usual, two_calls_and_two_backward_passes, teachers, changes_between_steps], False),
    **dict.fromkeys([a_hook_from_the_second_step, gradient_of_the_input_and_of_the_features], False),
    **dict.fromkeys([data_written_before_backward, torch_patched_in_some_steps], False),
    **dict.fromkeys([second_derivative, data_replaced_before_backward], True),
}
"""With whether the run goes back to torch's own calls."""


def run(folder, monkeypatch, take_step, engine, width=4, precision='float64', batch_size=10):
    class Own(BaseClient):
        steps = 0

        def train_step(self, batch_data, criterion, monitor, optimizer):
            optimizer.zero_grad()
            take_step(self.model, batch_data['x'], batch_data['y'], self.steps)
            optimizer.step()
            self.steps += 1

    monkeypatch.setitem(CLIENT_REGISTRY.own, 'own', Own)
    monkeypatch.setitem(MODEL_REGISTRY.own, 'own', Net)
    learn = dict(engine=engine, precision=precision, global_eps=1, local_eps=2, optimizer=dict(lr=0.02))
    learn['batch_size'] = batch_size
    config = tiny(
        folder / engine, learn=learn, model=dict(name='own', width=width), client=dict(name='own', client_num=2)
    )
    result = generic_model_pipeline(config)
    return saved_weights(result), json.loads((result.path / 'config.json').read_text())


def counted(monkeypatch, owner, name):
    made, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: made.append(1) or function(*args))
    return made


@pytest.mark.parametrize('take_step', STEPS)
def test_a_small_model_is_replayed(tmp_path, monkeypatch, take_step):
    monkeypatch.setattr(passes, '_PATIENCE', 1)
    expected, _ = run(tmp_path, monkeypatch, take_step, 'plain')
    replays = counted(monkeypatch, Passes, '__call__')
    found, record = run(tmp_path, monkeypatch, take_step, 'auto')
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
    assert record['engine'] == 'loop' and len(replays) >= 2 and 'tape' not in str(record.get('engine_notes'))
    assert ("torch's own" in record['engine_reason']) == STEPS[take_step]
    assert vars(nn.Module)['_compiled_call_impl'] is None


@pytest.mark.parametrize('take_step', STEPS)
def test_a_large_model_runs_on_the_kernels(tmp_path, monkeypatch, take_step):
    """The full batches from tapes, and the short ones by the model's Python."""
    monkeypatch.setattr(calls, '_MAX_FILTERS', 0)
    expected, _ = run(tmp_path, monkeypatch, take_step, 'plain', 32, 'float32', 12)
    eager, taped = counted(monkeypatch, calls._OnKernels, '_compute'), counted(monkeypatch, TapedCall, '__call__')
    found, record = run(tmp_path, monkeypatch, take_step, 'auto', 32, 'float32', 12)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert record['engine'] == 'loop' and len(taped) >= 2
    assert eager or STEPS[take_step] or take_step is a_hook_from_the_second_step
    assert ("torch's own" in record['engine_reason']) == STEPS[take_step] and not record.get('engine_notes')


@pytest.mark.parametrize('take_step', [usual, teachers])
def test_wide_convolutions_before_a_max_pool_are_replayed(tmp_path, monkeypatch, take_step):
    monkeypatch.setattr(F, 'avg_pool2d', F.max_pool2d)
    expected, _ = run(tmp_path, monkeypatch, take_step, 'plain', 32, 'float32')
    replays = counted(monkeypatch, Passes, '__call__')
    found, record = run(tmp_path, monkeypatch, take_step, 'auto', 32, 'float32')
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert record['engine'] == 'loop' and len(replays) >= 8


def test_a_model_with_effects_is_left_to_torch(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Net, 'forward', lambda self, x, forward=Net.forward: print('called') or forward(self, x))
    run(tmp_path, monkeypatch, usual, 'plain')
    expected = capsys.readouterr().out.count('called')
    _, record = run(tmp_path, monkeypatch, usual, 'auto')
    assert capsys.readouterr().out.count('called') == expected > 8
    assert any('uses print' in note and 'test_replay.py' in note for note in record['engine_notes'])


def test_the_audit_catches_a_wrong_replay(tmp_path, monkeypatch):
    forward = Passes.run_forward
    monkeypatch.setattr(
        Passes,
        'run_forward',
        lambda self, given: forward(self, {k: x.flip(0) if k[0] == 'batch' else x for k, x in given.items()}),
    )
    found, record = run(tmp_path, monkeypatch, usual, 'auto')
    assert record['engine'] == 'plain' and 'the audit found' in record['engine_reason']
    torch.testing.assert_close(found, run(tmp_path, monkeypatch, usual, 'plain')[0], rtol=0, atol=0)


class Talking(nn.Module):
    """Not admitted, because it logs."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(64, width), nn.Linear(width, width), nn.Linear(width, 10)

    def forward(self, x):
        logging.getLogger('talking').debug('called')
        hidden = self.first(x.view(len(x), 1, 64) * torch.linspace(0, 1, 5)[:, None]).tanh()
        hidden = self.second(hidden).mul_(2) + checkpoint(self.second, hidden, use_reentrant=False)
        return self.third(hidden.mean(1))


@pytest.mark.parametrize('error', [1, 1.01])
def test_large_linear_layers_of_any_model(tmp_path, monkeypatch, error):
    monkeypatch.setitem(globals(), 'Net', Talking)
    expected, _ = run(tmp_path, monkeypatch, usual, 'plain', 1024, 'float32')
    calls, multiply = [], matmul.matmul
    monkeypatch.setattr(matmul, 'matmul', lambda *args: calls.append(1) or multiply(*args) * error)
    found, record = run(tmp_path, monkeypatch, usual, 'auto', 1024, 'float32')
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
    assert (record['engine'], len(calls) > 24) == (('loop', True) if error == 1 else ('plain', False))


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + torch.randn(grad.shape, dtype=grad.dtype)


class Odd(Net):
    def __init__(self):
        super().__init__()
        self.unused, self.signs = nn.Linear(2, 2), nn.Parameter(torch.ones(10))

    def forward(self, x, scale=1, noisy=False):
        logits = super().forward(x, scale) * self.signs.sign() * (1 + torch.is_grad_enabled())
        return NoisyGradient.apply(logits) if noisy else logits


def hooks_on_all_parameters(model, x, y, step):
    for parameter in model.parameters() if step else ():
        parameter.register_hook(lambda grad: grad / 2)
    usual(model, x, y, step)


def gradients_changed_in_place(model, x, y, step):
    usual(model, x, y, step)
    model.signs.grad.add_(1)
    torch.autograd.grad(model(x).sum(), model.second.weight)[0].detach_()


def noise_in_the_backward_pass(model, x, y, step):
    F.cross_entropy(model(x) + model(x, noisy=True), y).backward()


def teacher_frozen_after_a_call(model, x, y, step):
    teacher = copy.deepcopy(model)
    F.mse_loss(teacher(x), teacher.requires_grad_(False)(x) + model(x)).backward()


def class_of_a_layer_replaced(model, x, y, step):
    usual(model, x, y, step)
    model.drop.__class__ = nn.Identity


def sparse_attribute(model, x, y, step):
    usual(model, x, y, step)
    model.last_input = x.to_sparse()


TEMPLATES = []


def three_steps(take_step, fast, build=Odd):
    """Without a run around them, which is quicker."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        template = build().double()
        model = copy.deepcopy(template)
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        calls = loop.fast_calls(model.parameters(), 6) if fast else contextlib.nullcontext()
        with Supervisor(audit=True, template=template).applied(), calls:
            for step in range(3):
                optimizer.zero_grad()
                take_step(model, torch.randn(6, 1, 8, 8).double(), torch.randint(10, (6,)), step)
                optimizer.step()
    return model.state_dict()


@pytest.fixture
def taped(monkeypatch):
    """Even a small model's calls are taped. Gives those that have been."""
    monkeypatch.setattr(loop.cpu, 'suits', lambda *_: True)
    monkeypatch.setattr(calls, '_MAX_FILTERS', 0)
    return counted(monkeypatch, TapedCall, '__call__')


@pytest.mark.parametrize('from_tapes', [False, True])
@pytest.mark.parametrize(
    'take_step',
    [
        *(hooks_on_all_parameters, gradients_changed_in_place, noise_in_the_backward_pass),
        *(teacher_frozen_after_a_call, class_of_a_layer_replaced, sparse_attribute),
    ],
)
def test_unusual_steps(monkeypatch, request, take_step, from_tapes):
    replays = request.getfixturevalue('taped') if from_tapes else counted(monkeypatch, Passes, '__call__')
    torch.testing.assert_close(three_steps(take_step, True), three_steps(take_step, False), rtol=1e-9, atol=1e-11)
    assert len(replays) >= 2


OUTPUTS = {
    'logits before their features': (lambda net, x, y: (net.fc(x), x), True),
    'a chain of three': (lambda net, x, y: (x, (z := net.fc(x)), z.softmax(1) + net.shift), True),
    'a detached head': (lambda net, x, y: (x.tanh(), net.fc(x.detach()), y.detach().argmax(1).double()), True),
    'maps in another layout': (lambda net, x, y: (y, net.fc(F.avg_pool2d(y, 2).flatten(1))), True),
    'two heads': (lambda net, x, y: (net.fc(x), x.tanh()), False),
    'a skip past the features': (lambda net, x, y: (x, net.fc(x) + y.mean()), False),
    'a weight on both sides': (lambda net, x, y: (x, net.fc(x) * net.second.bias.sum()), False),
    'two parts of one': (lambda net, x, y: tuple(torch.var_mean(x, 1)), False),
}
"""From the features and the maps before them. With whether each output can be a node of its own."""


@pytest.mark.parametrize('outputs', OUTPUTS)
def test_several_outputs_depend_on_each_other_as_in_torch(taped, outputs):
    class Several(Net):
        def forward(self, x, finish=OUTPUTS[outputs][0]):
            maps = self.second(self.norm(self.first(x)).tanh())
            return finish(self, F.avg_pool2d(maps, 2).flatten(1), maps)

    def take_step(model, x, y, step):
        results = [each for each in model(x) if each.requires_grad]
        results[0].register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        loss = results[step % 2].square().mean() + (sum(each.sum() for each in results) / 100 if step else 0)
        grads = torch.autograd.grad(loss, results, retain_graph=True, allow_unused=True)
        (loss * (1 + sum(each.norm() for each in grads if each is not None))).backward()

    found, expected = (three_steps(take_step, fast, Several) for fast in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
    assert (len(taped) >= 3) == OUTPUTS[outputs][1]


@pytest.mark.parametrize('from_tapes', [False, True])
def test_frozen_layers_and_teachers_are_fast_and_can_tell(monkeypatch, request, from_tapes):
    class Telling(Net):
        def forward(self, x):
            return super().forward(x) * (1 + self.fc.weight.requires_grad + 2 * self.first.weight.requires_grad)

    def take_step(model, x, y, step):
        model.first.requires_grad_(step == 1)
        with torch.no_grad():
            target = copy.deepcopy(model).requires_grad_(False)(x)
        F.mse_loss(model(x), target).backward()

    fast = request.getfixturevalue('taped') if from_tapes else counted(monkeypatch, Passes, '__call__')
    found, expected = (three_steps(take_step, each, Telling) for each in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
    assert len(fast) == 6 + 3  # with an audit of each form


def test_a_tape_with_other_bits_is_not_used(monkeypatch, taped):
    def wrong(function, inputs, later):
        tape = write_tapes(function, inputs, later)
        return lambda *tensors: tape(*tensors[:-1], tensors[-1] + 1e-12)

    monkeypatch.setattr('fling.engine.replay.taped.write_tapes', wrong)
    torch.testing.assert_close(three_steps(usual, True), three_steps(usual, False), rtol=1e-9, atol=1e-11)
    assert not taped


@pytest.mark.parametrize(('scales', 'recordings'), [((0.1, 0.2, 0.3), 0), ((0.1, 0.1, 0.1), 1)])
def test_a_number_is_recorded_once_it_repeats(monkeypatch, scales, recordings):
    made = counted(monkeypatch, Passes, '__init__')
    three_steps(lambda model, x, y, step: model(x, scales[step]), True)
    assert len(made) == recordings


def test_a_model_that_reads_its_template_by_a_global_follows_it(monkeypatch):
    def take_step(model, x, y, step):
        with mock.patch.object(TEMPLATES[0].drop, 'p', 0.5) if step == 1 else contextlib.nullcontext():
            usual(model, x, y, step)

    def start(self, start=Odd.__init__):
        start(self)
        TEMPLATES[:] = [self]

    monkeypatch.setattr(Odd, '__init__', start)
    monkeypatch.setattr(Odd, 'forward', lambda self, x: Net.forward(self, x, TEMPLATES[0].drop.p))
    replays = counted(monkeypatch, Passes, '__call__')
    torch.testing.assert_close(three_steps(take_step, True), three_steps(take_step, False), rtol=1e-9, atol=1e-11)
    assert len(replays) >= 2


def test_a_step_cannot_hide_a_failure(monkeypatch):
    def with_another_error(model, x, y, step):
        try:
            torch.autograd.grad(model(x).sum(), model.fc.weight, create_graph=True)
        except Exception as error:
            raise RuntimeError('the client failed') from error

    with pytest.raises(NotReplayable):
        three_steps(with_another_error, True)
    forward = Passes.__call__
    monkeypatch.setattr(Passes, '__call__', lambda *args: forward(*args) * 2)
    with pytest.raises(Demotion, match='the audit found'):
        three_steps(second_derivative, True)


@pytest.mark.filterwarnings('ignore:.*nested tensors')
def test_a_large_linear_layer_takes_nested_tensors():
    layer, rows = nn.Linear(128, 128), [torch.randn(size, 128) for size in (2, 3)]
    with loop.fast_calls(layer.parameters(), 1024):
        found = layer(torch.nested.nested_tensor(rows)).unbind()
    torch.testing.assert_close(list(found), [layer(x) for x in rows])
