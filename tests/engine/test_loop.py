"""The loop engine against training loops written out here, in float64 where kernels are in question."""

import copy
import dataclasses
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from fling.dataset.batches import Loader
from fling.engine import loop
from fling.engine.backends.cpu import FastKernels
from fling.engine.frozen import Frozen
from fling.engine.fused_optimizers import fused_optimizer
from fling.engine.job import Job
from fling.engine.modules import instantiate, weights_of
from fling.engine.optimizers import local_optimizer
from fling.engine.plain import prepared
from fling.model import features_and_logits, get_model

SGD = {'lr': 0.01, 'momentum': 0.9, 'weight_decay': 0.01}


class Net(nn.Module):
    """A user's network, with ``middle`` applied to 4x4 maps. It is smooth, so that rounding errors stay small."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.norm, self.middle = nn.Conv2d(3, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64), middle
        self.second, self.third = nn.Conv2d(64, 64, 3, 2, 1), nn.Conv2d(64, 8, 3, 1, 1)
        self.fc = nn.Linear(32, 5)

    def forward(self, x):
        x = self.third(self.second(self.middle(self.norm(self.first(x)).tanh())).tanh())
        return self.fc(x.view(len(x), -1))


class Doubling(torch.autograd.Function):
    """Its backward pass cannot take channels-last tensors."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return (2 * grad.view(-1)).view(grad.shape)


def blank_through_a_view(x):
    x = x.clone()
    x.view(len(x), -1)[:, :500] = 0
    return x


class Recomputed(nn.Linear):
    """It is square, so the matrix that torch saves has the shape of its transpose."""

    def forward(self, x):
        rows = x.reshape(-1, self.in_features).repeat(4, 1)
        y = checkpoint(lambda x: F.linear(x, self.weight, self.bias).tanh(), rows, use_reentrant=False)
        return y.view(4, *x.shape).mean(0)


MIDDLES = {
    'nothing': nn.Identity,
    'group norm': lambda: nn.GroupNorm(4, 64),
    'instance norm': lambda: nn.InstanceNorm2d(64, affine=True),
    'depthwise': lambda: nn.Conv2d(64, 64, 3, padding=1, groups=64, padding_mode='reflect'),
    'pool and upsample': lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.ConvTranspose2d(64, 64, 2, 2)),
    'write through a view': lambda: blank_through_a_view,
    'activation checkpointing': lambda: Recomputed(256, 256),
    'own backward pass': lambda: Doubling.apply,
}


def cross_entropy(hooks, model, batch, context):
    loss = F.cross_entropy(model(batch['x']), batch['y'])
    return loss, {'loss': loss}


def make_job(model, side=8, **fields):
    data = [{'input': torch.randn(3, side, side), 'class_id': index % 5} for index in range(25)]
    trainable = tuple(name for name, _ in model.named_parameters())
    job = Job(model, weights_of(model), Loader(data, 16, seed=3), None, cross_entropy, {}, seed=0)
    return dataclasses.replace(job, **{'epochs': 2, 'trainable': trainable, 'optimizer': SGD, **fields})


def train_by_hand(job, extra_loss=lambda model, x: 0):
    model = copy.deepcopy(job.model).double()
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for epoch in range(job.epochs):
        for batch in job.loader.epoch(epoch):
            x = batch['input'].double()
            optimizer.zero_grad()
            (F.cross_entropy(model(x), batch['class_id']) + extra_loss(model, x)).backward()
            optimizer.step()
    return model.state_dict()


def assert_same_update(job, weights, exact, tolerance=1e-3):
    assert list(weights) == list(exact)
    for name, value in exact.items():
        assert weights[name].is_contiguous()
        assert (weights[name] - value).double().norm() <= tolerance * (value - job.weights[name]).double().norm() + 1e-6


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize('middle', MIDDLES)
def test_a_users_network_trains_as_by_hand(middle):
    job = make_job(Net(MIDDLES[middle]()))
    before = job.weights.clone()
    outcome = loop.run(job)
    assert_same_update(job, outcome.weights, train_by_hand(job))
    assert outcome.steps == outcome.weights['norm.num_batches_tracked'] == 4
    assert all(torch.equal(tensor, before[name]) and tensor.is_contiguous() for name, tensor in job.weights.items())


def test_teachers_anchors_and_after_epoch():
    model, teacher = Net(nn.Identity()), Net(nn.Identity()).eval()
    anchor, seen = weights_of(teacher), []

    def objective(hooks, model, batch, context):
        logits = model(batch['x'])
        return F.cross_entropy(logits, batch['y']) + F.mse_loss(logits, context['teacher'](batch['x'])), {}

    def gradient(hooks, step):
        return step.grad().add(step.weights - step.context['anchor'], step.context['mu'])

    def after_epoch(outcome):
        seen.append(all(x.is_contiguous() for x in (*outcome.weights.values(), *outcome.context['anchor'].values())))
        outcome.context['mu'] = 0.0

    def extra_loss(model, x):
        distance = sum((value - anchor[name]).square().sum() for name, value in model.named_parameters())
        first_epoch = model.norm.num_batches_tracked <= 2
        return F.mse_loss(model.logits, exact_teacher(x).detach()) + first_epoch * 0.25 * distance

    exact_teacher = copy.deepcopy(teacher).double()
    model.register_forward_hook(lambda module, inputs, output: setattr(module, 'logits', output))
    context = {'teacher': Frozen(model, anchor), 'anchor': anchor, 'mu': 0.5}
    job = make_job(model, objective=objective, gradient=gradient, context=context, after_epoch=after_epoch)
    outcome = loop.run(job)
    assert_same_update(job, outcome.weights, train_by_hand(job, extra_loss))
    assert seen == [True, True]
    assert outcome.context['mu'] == 0


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        names = ('only', 'shared', 'twice', 'read', 'hooked')
        for name in names:
            self.add_module(name, nn.Conv2d(64, 64, 3, padding=1))
            self.add_module(f'{name}_norm', nn.BatchNorm2d(64))
        self.alias = self.only_norm
        self.hooked.register_forward_hook(lambda module, inputs, output: output.abs())
        self.fc = nn.Linear(64, 5)

    def forward(self, x, peek=False):
        first = self.only(x)
        x = self.shared(self.alias(first))
        x = self.twice(self.twice_norm(self.twice(self.shared_norm(x) + x)))
        x = self.read_norm(self.read(x)) + self.read_norm.running_mean.sum()
        return self.fc((self.hooked_norm(self.hooked(x)) + (first if peek else 0)).mean((2, 3)))


class Choosing(Branching):
    def forward(self, x):
        return super().forward(x, peek=bool(x.sum() > 0))


@pytest.mark.parametrize(('kind', 'keywords'), [(Branching, {}), (Branching, {'peek': True}), (Choosing, {})])
def test_a_teacher_computes_what_its_module_would(kind, keywords):
    model, x = kind(), torch.rand(8, 64, 2, 2)
    model(x)  # The statistics leave their first values.
    before = weights_of(model).clone()
    teacher, exact = Frozen(model, weights_of(model)), copy.deepcopy(model).double().eval()
    with FastKernels():
        teacher(-x)
        torch.testing.assert_close(teacher(x, **keywords), exact(x.double(), **keywords).float())
        features, logits = features_and_logits(teacher, x)
    torch.testing.assert_close((exact.fc(features.double()).float(), logits), (exact(x.double()).float(),) * 2)
    assert model.training and all(torch.equal(tensor, before[name]) for name, tensor in weights_of(model).items())


def test_an_error_in_after_epoch_does_not_repeat_the_epoch():
    calls = []

    def after_epoch(outcome):
        calls.append(outcome.steps)
        raise RuntimeError('mine')

    with pytest.raises(RuntimeError, match='mine'):
        loop.run(make_job(Net(nn.Identity()), after_epoch=after_epoch))
    assert calls == [2]


@pytest.fixture
def resnet():
    return get_model({'model': {'name': 'resnet6', 'input_channel': 3, 'class_number': 5}})


def test_a_resnet_on_both_levels_and_again(resnet):
    job, own = make_job(resnet, side=16, epochs=1), copy.deepcopy(resnet)
    exact = train_by_hand(job)

    def take_step(data, second, tally, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(own(data['input']), data['class_id']).backward()
        assert all(x.is_contiguous() and x.grad.is_contiguous() for x in own.parameters())
        optimizer.step()

    first, second, free = (dataclasses.replace(job, loader=copy.copy(job.loader)) for _ in range(3))
    weights = loop.run(first).weights
    assert_same_update(job, weights, exact, 0.02)
    assert_same_update(job, loop.run_epochs(free, own, take_step).weights, exact, 0.02)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in loop.run(second).weights.items())


def test_bfloat16_keeps_float32_weights_and_stays_near():
    job = make_job(Net(nn.Identity()), autocast=torch.bfloat16)
    weights, exact = loop.run(job).weights, train_by_hand(job)
    assert weights['third.weight'].dtype == torch.float32
    assert_same_update(job, weights, exact, 0.05)
    assert (weights['third.weight'] - exact['third.weight']).abs().max() > 1e-6


def test_evaluation(resnet):
    job = make_job(resnet, side=16, train=False)
    x, y = torch.utils.data.default_collate(job.loader.dataset).values()
    exact = F.cross_entropy(copy.deepcopy(resnet).double().eval()(x.double()), y)
    assert loop.run(job).metrics['loss'] == pytest.approx(exact.item(), rel=1e-5)


def test_forward_derivatives_in_evaluation():
    def slope(hooks, model, batch, context):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(batch['x'], batch['x']))).tangent
        return tangent.sum(), {'error': (tangent - model(batch['x'])).abs().max()}

    linear = nn.Sequential(nn.Conv2d(3, 64, 1, bias=False), nn.Conv2d(64, 64, 3, bias=False))
    assert loop.run(make_job(linear, objective=slope, train=False)).metrics['error'] < 1e-5


def test_momentum_moves_a_weight_by_the_textbook_amount():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = local_optimizer([weight], lr=0.1, momentum=0.9)
    for _ in range(2):
        weight.grad = torch.ones(1)
        optimizer.step()
    assert weight.item() == pytest.approx(-0.29)


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('SGD', {}),
        ('SGD', {'momentum': 0.9, 'dampening': 0.3, 'weight_decay': 0.1}),
        ('SGD', {'momentum': 0.5, 'nesterov': True, 'maximize': True}),
        ('AdamW', {}),
        ('Adam', {'weight_decay': 0.1, 'maximize': True}),
        ('Adam', {'amsgrad': True}),
        ('RMSprop', {}),
    ],
)
@pytest.mark.parametrize('make', [local_optimizer, fused_optimizer])
def test_optimizers_equal_torchs_with_odd_layouts_and_missing_gradients(make, name, options):
    start = [torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last), torch.randn(5, 7), torch.randn(3)]
    ours, theirs = ([nn.Parameter(x.double()) for x in start] for _ in range(2))
    optimizers = make(ours, name, lr=0.1, **options), getattr(torch.optim, name)(theirs, lr=0.1, **options)
    for step in range(6):
        gradients = [torch.randn_like(x) for x in ours]
        gradients[0] = gradients[0].contiguous() if step == 3 else gradients[0]
        gradients[1] = gradients[1][:1].expand(5, 7) if step == 4 else gradients[1]
        gradients[2] = None if step < 2 else gradients[2]
        for parameters, optimizer in zip((ours, theirs), optimizers, strict=True):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    assert isinstance(optimizers[0], type(optimizers[1]))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_a_large_weight_keeps_moving_where_its_gradient_has_become_zero(layout):
    start = [torch.randn(128, 128, 3, 3).double().contiguous(memory_format=layout), torch.randn(3).double()]
    ours, theirs = ([nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = fused_optimizer(ours, lr=0.1, momentum=0.9), torch.optim.SGD(theirs, lr=0.1, momentum=0.9)
    for step in range(3):
        gradients = torch.zeros_like(start[0]), torch.randn(3).double()
        gradients[0][step, :, 1, 1], gradients[0][9 + step, 5, 0, 2] = torch.randn(128), torch.nan
        for parameters, optimizer in zip((ours, theirs), optimizers, strict=True):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    states = [optimizer.state_dict()['state'] for optimizer in optimizers]
    torch.testing.assert_close((ours, states[0]), (theirs, states[1]), rtol=0, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(('size', 'momentum'), [(3, 0), (3, 0.9), (2**17, 0.9)])
def test_autograd_notices_a_fused_step_before_the_backward_pass(size, momentum):
    weight = nn.Parameter(torch.ones(size))
    weight.grad, loss = torch.ones(size), weight.square().sum()
    fused_optimizer([weight], lr=0.5, momentum=momentum).step()
    with pytest.raises(RuntimeError, match='modified by an inplace operation'):
        loss.backward()


def test_a_scheduler_and_a_state_dict_work_with_a_fused_optimizer():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = fused_optimizer([weight], lr=1.0, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert weight.item() == -(1 + 0.5 * 1.5 + 0.25 * 1.75)


def test_optimizers_do_not_import_the_compiler():
    script = """
import sys, torch
from fling.engine.optimizers import local_optimizer
for name in ('sgd', 'adam'):
    weight = torch.ones(1, requires_grad=True)
    optimizer = local_optimizer([weight], name, lr=0.5)
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    print(round(weight.item(), 3), 'torch._dynamo' in sys.modules)
"""
    printed = subprocess.run([sys.executable, '-c', script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ['0.5', 'False'] * 2


def test_an_instance_shares_nothing_and_keeps_ties_hooks_and_cycles():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.memory = nn.Linear(3, 3), nn.Linear(3, 3), nn.GRU(3, 3)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
            self.second.weight, self.calls, self.table = self.first.weight, [], {}
            self.notes = {self.first: (self.table, self), 'empty': self.table}
            self.first.register_forward_hook(self.count)

        def count(self, *_):
            self.calls.append(1)

        def forward(self, x):
            return self.memory(self.normed(self.second(self.first(x))))[0]

    template, x = Odd(), torch.randn(2, 3)
    weights = weights_of(template) * 2
    twin, expected = instantiate(template, weights), copy.deepcopy(template)
    expected.load_state_dict(dict(weights), strict=False)
    assert torch.equal(twin(x), expected(x))
    assert (twin.calls, template.calls) == ([1], [])
    assert twin.second.weight is twin.first.weight is not template.first.weight
    assert twin.notes[twin.first][0] is twin.notes['empty'] is twin.table is not template.table
    assert twin.notes[twin.first][1] is twin
    assert twin.second._forward_hooks is not template.second._forward_hooks


@pytest.mark.parametrize('name', ['sgd', 'adam'])
def test_step_hooks_run_once(name):
    weight, calls = nn.Parameter(torch.ones(1)), []
    weight.grad, optimizer = torch.ones(1), fused_optimizer([weight], name, lr=0.25)
    for register in (optimizer.register_step_post_hook, register_optimizer_step_pre_hook):
        with register(lambda *_: calls.append(weight.item())):
            optimizer.step()
        optimizer.step()
    assert calls == pytest.approx([0.75, 0.5], abs=1e-6)


def test_a_step_hook_may_take_gradients():
    weight = nn.Parameter(torch.ones(1))
    optimizer = fused_optimizer([weight], lr=0.25)
    optimizer.register_step_pre_hook(lambda *_: weight.square().sum().backward())
    optimizer.step()
    assert weight.item() == 0.5


@pytest.mark.filterwarnings('ignore:.*torch.jit.script')
def test_a_scripted_layer_follows_the_mode():
    model, x = nn.Sequential(torch.jit.script(nn.Dropout(1.0))), torch.ones(1)
    for training in (False, True):
        with prepared(model, SimpleNamespace(train=training, trainable=())):
            assert model(x).item() == (0 if training else 1)


@pytest.mark.skipif(platform.libc_ver()[0] != 'glibc', reason='the settings are those of glibc')
def test_memory_that_is_freed_after_a_run_goes_back():
    script = """
import ctypes, pathlib
from fling.engine.heap import keeping_memory
with keeping_memory(), keeping_memory(task=True):
    pass
size = lambda: int(pathlib.Path('/proc/self/statm').read_text().split()[0]) * 4096
glibc, before = ctypes.CDLL(None), size()
glibc.malloc.restype, glibc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
for block in [glibc.malloc(2**24) for _ in range(32)]:
    glibc.free(block)
print(size() - before)
"""
    assert int(subprocess.check_output([sys.executable, '-c', script])) < 2**28
