"""The cohort engine against the plain engine, which runs torch's own modules, autograd and optimizers."""

import collections
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fling import jit
from fling.dataset.base import ArraySource
from fling.dataset.batches import Loader
from fling.dataset.shard import Shard
from fling.engine import loop, plain
from fling.engine.backends.cpu import narrow
from fling.engine.cohort import engine
from fling.engine.cohort import lstm as stacked_lstm
from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.linear import SampleBasis, StepHistory
from fling.engine.frozen import Frozen
from fling.engine.job import Job
from fling.engine.modules import weights_of
from fling.engine.plan import Supervisor, Unsupported
from fling.utils import devices
from fling.utils.weights import Row, Weights

UNEQUAL = (9, 14, 8, 3, 14, 11)
EQUAL = (8, 8, 8)
PLAIN = {'name': 'sgd', 'lr': 0.05}
MOMENTUM = {'name': 'sgd', 'lr': 0.05, 'momentum': 0.9, 'weight_decay': 0.01}


class Hooks:
    def objective(self, model, batch, context):
        logits = model(batch['x'])
        loss = F.cross_entropy(logits, batch['y'])
        return loss, {'loss': loss, 'acc': (logits.argmax(-1) == batch['y']).double().mean()}

    gradient = None


def samples(count, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    if shape == 'tokens':
        inputs = torch.randint(0, 11, (count, 5), generator=generator)
        inputs[:, 0].clamp_(min=1)
    else:
        inputs = torch.randn(count, *shape, generator=generator, dtype=torch.float64)
    labels = torch.randint(0, 3, (count,), generator=generator).tolist()
    return [{'input': x, 'class_id': y} for x, y in zip(inputs, labels, strict=True)]


def make_jobs(model, shape, sizes=UNEQUAL, kind=Hooks, context=None, dtype=torch.float64, device='cpu', **fields):
    model = model.to(device, dtype)
    weights, jobs = weights_of(model).clone(), []
    settings = {'epochs': 2, 'trainable': tuple(dict(model.named_parameters())), 'optimizer': MOMENTUM} | fields
    for client, size in enumerate(sizes):
        data = samples(size, shape, client)
        loaders = [
            Loader(data, 4, seed, dtype=dtype, device=device, merge_single=True) for seed in (client, 99 + client)
        ]
        given = context(client, model, weights) if context else {}
        job = Job(model, weights, loaders[0], kind(), kind.objective, given, client, gradient=kind.gradient, **settings)
        job.second_loader = loaders[1] if getattr(kind, 'two_batches', False) else None
        jobs.append(job)
    return jobs


def by_plain(job):
    def anew(loader):
        return loader and Loader(loader.dataset, loader.batch_size, loader.seed, dtype=loader.dtype, merge_single=True)

    return plain.run(
        dataclasses.replace(
            job, loader=anew(job.loader), second_loader=anew(job.second_loader), context=dict(job.context)
        )
    )


def by_cohort(jobs):
    with Supervisor(must_stack=True, audit=True).applied():
        outcomes = engine.run(jobs)
    for outcome in outcomes:
        if isinstance(outcome, Unsupported):
            raise outcome
    return outcomes


def assert_agree(jobs, tolerance=1e-9):
    before = [job.weights.clone() for job in jobs]
    outcomes = by_cohort(jobs)
    for job, start, ours in zip(jobs, before, outcomes, strict=True):
        torch.testing.assert_close(dict(job.weights), dict(start), rtol=0, atol=0)
        theirs = by_plain(job)
        assert (ours.steps, ours.samples) == (theirs.steps, theirs.samples)
        assert ours.metrics == pytest.approx(theirs.metrics, abs=tolerance)
        torch.testing.assert_close(dict(ours.weights), dict(theirs.weights), rtol=0, atol=tolerance)
        for key, value in theirs.context.items():
            if isinstance(value, torch.Tensor | Weights):
                torch.testing.assert_close(ours.context[key], value, rtol=0, atol=tolerance)
    return outcomes


def shifted(weights, seed):
    generator = torch.Generator().manual_seed(seed)
    return weights.map(lambda x: x + 0.05 * torch.rand(x.shape, generator=generator) if x.is_floating_point() else x)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def residual(self, x):
    x = F.relu(self.bn(self.stem(x)), inplace=True)
    y = self.norm(self.conv(x))
    y += x
    return self.fc(F.adaptive_avg_pool2d(F.max_pool2d(y.relu_(), 3, 2, 1), 1).flatten(1))


def attention(self, x):
    padding = x == 0
    hidden = self.encoder(self.embedding(x), src_key_padding_mask=padding)
    return self.fc(hidden.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True))


def in_place(self, x):
    hidden = F.relu(self.first(x.view(-1, 2, 3)), inplace=True).clone()
    whole = hidden.flatten(1)
    hidden[:, 0, 1:3] *= 2
    padded = x.new_zeros(len(x), 10)
    padded[:, 1:9] = whole
    padded[padded > 1] = 1.0
    return self.fc(torch.cat([padded, whole.t().clone().t_()], 1))


def odd_operators(self, x):
    hidden = self.first(x)
    hidden = hidden.sort(1).values.cumsum(1) + hidden.topk(2).values.prod(1, keepdim=True) + hidden.std()
    hidden = torch.einsum('bi,ij->bj', hidden, self.mix) * torch.tensor(0.5) + 0.1 * torch.randn_like(hidden)
    return F.normalize(hidden[:, [0, 2, 3]] + F.one_hot(x.argmax(1), 6)[:, :3]) * self.scale


def recomputed_and_unpooled(self, x):
    x = checkpoint(self.second, self.first(x), use_reentrant=False)
    pooled, places = F.max_pool2d(x, 2, return_indices=True)
    return self.fc(F.max_unpool2d(pooled * (places * 10**8 % 7), places, 2).flatten(1))


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    model.unused = nn.Parameter(torch.ones(2))
    return model


def small():
    return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


def wide():
    """Large enough for the low-rank form."""
    return nn.Sequential(nn.Linear(6, 130), nn.ReLU(), nn.Linear(130, 140), nn.Tanh(), nn.Linear(140, 3))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64, 3)),
    )


MODELS = {
    'lenet': (lenet, (1, 16, 16)),
    'pools': (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 4, (2, 3), padding=(1, 0), bias=False), nn.MaxPool2d(2), nn.Tanh()),
            *(
                nn.Conv2d(4, 5, 3, padding=1),
                nn.MaxPool2d(3, 2, 1),
                nn.Conv2d(5, 2, 1),
                nn.MaxPool2d(2, ceil_mode=True),
            ),
            *(nn.Flatten(), nn.Linear(8, 3)),
        ),
        (2, 12, 19),
    ),
    'residual': (
        lambda: Net(
            residual,
            stem=nn.Conv2d(2, 8, 3, 2, 1, bias=False),
            bn=nn.BatchNorm2d(8),
            conv=nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2),
            norm=nn.GroupNorm(2, 8),
            fc=nn.Linear(8, 3),
        ),
        (2, 7, 7),
    ),
    'image layers': (
        lambda: nn.Sequential(
            *(nn.ConvTranspose2d(2, 4, 2, 2), nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.PReLU(4)),
            *(nn.AvgPool2d(2), nn.Dropout2d(0.2), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(3), nn.SiLU()),
            *(nn.Dropout(0.3), nn.Flatten(), nn.Linear(36, 3)),
        ),
        (2, 4, 4),
    ),
    'sequences': (
        lambda: nn.Sequential(
            *(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.GroupNorm(2, 4), nn.LayerNorm(3)),
            *(nn.Flatten(), nn.Linear(12, 3)),
        ),
        (2, 8),
    ),
    'attention': (
        lambda: Net(
            attention,
            embedding=nn.Embedding(11, 8, padding_idx=0),
            encoder=nn.TransformerEncoderLayer(8, 2, 12, dropout=0.1, batch_first=True),
            fc=nn.Linear(8, 3),
        ),
        'tokens',
    ),
    'recurrent': (
        lambda: Net(
            lambda self, x: self.fc(self.gru(self.lstm(x)[0])[0][:, -1]),
            lstm=nn.LSTM(2, 4, batch_first=True),
            gru=nn.GRU(4, 4, batch_first=True),
            fc=nn.Linear(4, 3),
        ),
        (2, 2),
    ),
    'in place': (lambda: Net(in_place, first=nn.Linear(3, 4), fc=nn.Linear(18, 3)), (6,)),
    'odd operators': (
        lambda: Net(
            odd_operators, first=nn.Linear(6, 4), mix=nn.Parameter(torch.eye(4)), scale=nn.Parameter(torch.ones(()))
        ),
        (6,),
    ),
    'recomputed and unpooled': (
        lambda: Net(recomputed_and_unpooled, first=nn.Conv2d(1, 2, 1), second=nn.Conv2d(2, 2, 1), fc=nn.Linear(32, 3)),
        (1, 4, 4),
    ),
    'tied and unused': (tied, (6,)),
    'wide': (wide, (6,)),
}


@pytest.fixture(autouse=True)
def fixed_initial_weights():
    torch.manual_seed(0)


def test_a_large_image_fits_a_small_stack():
    """Threads get 2 MiB under ``ulimit -s unlimited``."""
    layers = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 3), nn.MaxPool2d(2), nn.AvgPool2d(59), nn.Flatten(), nn.Linear(2, 3)
    before = threading.stack_size(2**21)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_agree, make_jobs(nn.Sequential(*layers), (1, 120, 120), (2,), epochs=1)).result()
    finally:
        threading.stack_size(before)


@pytest.mark.parametrize('name', MODELS)
def test_training_agrees(name):
    build, shape = MODELS[name]
    assert_agree(make_jobs(build(), shape, sizes=(8, 10, 10, 4)))


@pytest.mark.parametrize('name', MODELS)
@pytest.mark.parametrize('personal', [False, True])
def test_evaluation_agrees(name, personal):
    build, shape = MODELS[name]
    jobs = make_jobs(build(), shape, EQUAL, train=False)
    for client, job in enumerate(jobs):
        job.weights = shifted(job.weights, client) if personal else job.weights
    assert_agree(jobs)


@pytest.mark.parametrize('name', ['lenet', 'residual', 'recurrent', 'wide'])
def test_float32_kernels_agree(name):
    build, shape = MODELS[name]
    assert_agree(make_jobs(build(), shape, (8,) * 16, dtype=torch.float32, epochs=1), tolerance=2e-5)


@pytest.mark.parametrize(
    'optimizer',
    [
        PLAIN,
        {**PLAIN, 'weight_decay': 0.1},
        {**MOMENTUM, 'dampening': 0.3},
        {**MOMENTUM, 'nesterov': True},
        {'name': 'adam', 'lr': 0.01, 'weight_decay': 0.01},
        {'name': 'adam', 'lr': 0.01, 'betas': [0.8, 0.9], 'amsgrad': True, 'eps': 1e-5},
        {'name': 'adamw', 'lr': 0.01},
    ],
    ids=str,
)
def test_optimizers_agree(optimizer):
    assert_agree(make_jobs(wide(), (6,), optimizer=optimizer))
    assert_agree(make_jobs(lenet(), (1, 16, 16), (8, 4), optimizer=optimizer))


@pytest.mark.skipif(not jit.supports(torch.float64, torch.device('cpu')), reason='there are no kernels here')
def test_pooled_convolutions_take_the_fused_kernels():
    graph = ProgramCache(make_jobs(lenet(), (1, 16, 16))).first.graph
    convolutions = [node.op for node in graph.nodes if isinstance(node.args[0], narrow.Layer)]
    assert convolutions == [narrow.convolve_and_pool] * 2 + [narrow.unpool_and_convolve, narrow.planar.filter_gradient]
    left = [str(node.op) for node in graph.nodes if node.outs[0] and len(node.outs[0].shape) == 4]
    assert not any('relu' in name or 'threshold' in name for name in left)
    assert not any('softmax' in str(node.op) or 'nll' in str(node.op) for node in graph.nodes)


def _hard_and_soft(logits, y):
    logs = logits.log_softmax(1)
    return F.nll_loss(logs, y) + (logs.exp() * logs).mean()


def _twice(logits, y):
    logs = logits.log_softmax(1)
    return F.nll_loss(logs, y) + F.nll_loss(logs, y.flip(0))


@pytest.mark.parametrize(
    'loss',
    [
        lambda logits, y: 0.3 * F.cross_entropy(logits, y),
        lambda logits, y: F.cross_entropy(logits, y) ** 2,
        lambda logits, y: F.cross_entropy(logits, torch.cat([y[:1] * 0, y[1:]]), ignore_index=1),
        lambda logits, y: F.cross_entropy(logits, y, label_smoothing=0.2),
        lambda logits, y: F.cross_entropy(logits, y, reduction='sum'),
        lambda logits, y: F.nll_loss(logits.log_softmax(0), y),
        _hard_and_soft,
        _twice,
    ],
)
def test_losses_that_resemble_the_fused_one(loss):
    class Own(Hooks):
        def objective(self, model, batch, context):
            logits, y = model(batch['x']), batch['y']
            hits = {
                'right': (logits.argmax(1) == y).double().mean(),
                'at zero': (logits.argmax(1) == 0).double().mean(),
            }
            return (value := loss(logits, y)), {'loss': value.detach(), **hits}

    assert_agree(make_jobs(wide(), (6,), (8, 4), Own))


def test_a_pooled_map_that_is_read_again_keeps_its_gradient():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3), nn.Linear(4, 3)

        def forward(self, x):
            raw = F.max_pool2d(self.first(x), 2)
            deep = F.max_pool2d(self.second(raw.relu()).relu(), 2)
            return self.head(raw.mean((2, 3)) + deep.mean((2, 3)) + deep.amax((2, 3)).detach())

    assert_agree(make_jobs(Forked(), (1, 18, 18), (8, 4)))


@pytest.mark.parametrize('name', MODELS)
def test_models_agree_on_the_kernels_for_large_stacks(name, monkeypatch):
    monkeypatch.setattr('fling.engine.backends.cpu.matmul._MIN_KERNEL_WORK', 1)
    monkeypatch.setattr('fling.engine.cohort.images._MIN_KERNEL_ENTRIES', 1)
    build, shape = MODELS[name]
    assert_agree(make_jobs(build(), shape, optimizer=MOMENTUM))


def test_one_client_with_one_filter():
    model = nn.Sequential(nn.Conv2d(3, 1, 3, 2), nn.Flatten(), nn.Linear(16, 3))
    assert_agree(make_jobs(model, (3, 9, 9), (8, 4)))


def test_momentum_by_hand():
    class Constant(Hooks):
        def objective(self, model, batch, context):
            return model.bias.sum(), {}

    jobs = make_jobs(nn.Linear(1, 1), (1,), (4, 8), Constant, epochs=1, optimizer={'lr': 0.1, 'momentum': 0.9})
    moves = [(job.weights['bias'] - out.weights['bias']).item() for job, out in zip(jobs, by_cohort(jobs), strict=True)]
    assert moves == pytest.approx([0.1, 0.29])


class Proximal(Hooks):
    def __init__(self):
        self.mu = 0.3

    def gradient(self, step):
        return step.grad().add(step.weights - step.context['anchor'], self.mu)


class Penalised(Hooks):
    def objective(self, model, batch, context):
        loss, metrics = super().objective(model, batch, context)
        penalty = sum((x - context['anchor'][name]).square().sum() for name, x in model.named_parameters())
        return loss + context['mu'] * penalty, {**metrics, 'penalty': penalty, 'one': 1.0}


class Corrected(Hooks):
    def gradient(self, step):
        raw = step.grad()
        step.context['before'], step.context['total'] = step.weights.clone(), step.context['total'] + raw
        return raw + step.context['correction']


class Sharp(Hooks):
    def gradient(self, step):
        first = step.grad()
        step.log(norm=first.norm())
        return step.grad(step.weights + first * (0.05 / first.norm()), track=False)


class LookAhead(Hooks):
    two_batches = True

    def gradient(self, step):
        return step.grad(step.weights.add(step.grad(track=False), -step.lr), step.second_batch)


class Taught(Hooks):
    def objective(self, model, batch, context):
        logits = model(batch['x'])
        loss = F.cross_entropy(logits + context['prior'], batch['y'], label_smoothing=0.1)
        for teacher in context['teachers']:
            theirs = teacher(batch['x'])
            loss = loss + F.kl_div(logits.log_softmax(1), theirs.softmax(1), reduction='batchmean')
            loss = loss + F.cosine_similarity(logits, theirs).mean() + F.mse_loss(logits, theirs)
        context['sums'] = context['sums'].index_add(0, batch['y'], logits.detach())
        return loss, {'loss': loss}


class Repeated(Hooks):
    def objective(self, model, batch, context):
        return sum(F.cross_entropy(model(batch['x'] + i), batch['y']) for i in range(context['times'])), {}


def taught_context(client, model, weights):
    teachers = [Frozen(model, weights), Frozen(model, shifted(weights, client))] if client % 3 else []
    return {'teachers': teachers, 'prior': torch.arange(3.0).double() * client, 'sums': torch.zeros(3, 3).double()}


def corrected_context(client, model, weights):
    zeros = weights.only(dict(model.named_parameters())).zeros()
    return {'correction': shifted(zeros, client), 'total': zeros, 'before': zeros}


HOOKS = {
    Proximal: lambda client, model, weights: {'anchor': weights},
    Penalised: lambda client, model, weights: {'anchor': shifted(weights, client), 'mu': 0.1 * client},
    Corrected: corrected_context,
    Sharp: None,
    LookAhead: None,
    Taught: taught_context,
    Repeated: lambda client, model, weights: {'times': 1 + client % 2},
}


@pytest.mark.parametrize('kind', HOOKS)
@pytest.mark.parametrize('build', [small, wide])
def test_hooks_agree(kind, build):
    assert_agree(make_jobs(build(), (6,), (8, 10, 10, 4, 8), kind, HOOKS[kind]))


def test_teachers_of_images_agree():
    build, shape = MODELS['residual']
    assert_agree(make_jobs(build(), shape, EQUAL, Taught, taught_context))


def test_mixed_kinds_keep_their_order_and_frozen_weights_their_bits():
    jobs = make_jobs(MODELS['residual'][0](), (2, 7, 7), (8,) * 6)
    jobs[0].trainable = jobs[3].trainable = ('fc.weight', 'fc.bias')
    jobs[1].trainable = jobs[4].trainable = ('stem.weight',)
    jobs[2].train, jobs[3].weights = False, shifted(jobs[3].weights, 0)
    outcomes = assert_agree(jobs)
    assert torch.equal(outcomes[1].weights['fc.weight'], jobs[1].weights['fc.weight'])


def test_after_epoch_sees_each_epoch_and_may_change_the_context():
    def jobs_and_log():
        jobs, log = make_jobs(small(), (6,), (8, 6, 8), Penalised, HOOKS[Penalised], epochs=3), []
        for client, job in enumerate(jobs):

            def after_epoch(outcome, client=client):
                log.append((client, outcome.steps, outcome.metrics['loss'], outcome.weights.only(['3.bias']).norm()))
                outcome.context['anchor'] = outcome.weights.clone()
                outcome.context['mu'] += 0.1

            job.after_epoch = after_epoch
        return jobs, log

    jobs, log = jobs_and_log()
    assert_agree(jobs)
    assert len(log) == 18
    np.testing.assert_allclose(sorted(log[:9]), log[9:], atol=1e-9)


@pytest.mark.parametrize('optimizer', [PLAIN, MOMENTUM], ids=str)
def test_weighted_sums(optimizer):
    trained = ('0.weight', '2.weight', '2.bias')
    jobs = make_jobs(wide(), (6,), optimizer=optimizer, trainable=trained)
    rows, start = [outcome.weights for outcome in by_cohort(jobs)], jobs[0].weights
    stack = rows[0].stack
    assert all(isinstance(row, Row) and row.stack is stack for row in rows)
    assert isinstance(stack._tensors['2.weight'], StepHistory)
    factors, expected = torch.rand(len(jobs), dtype=torch.float64), [by_plain(job).weights for job in jobs]
    for name in start:
        for base in (start[name], None, start[name] + 1):
            changes = [each[name] - (0 if base is None else base) for each in expected]
            total = sum(factors[row.index] * change for row, change in zip(rows, changes, strict=True))
            torch.testing.assert_close(stack.weighted_sum(name, factors, base), total, rtol=0, atol=1e-12)
        assert stack.weighted_sum(name, factors, start[name]).any() == (name in trained)


class Pictures(ArraySource):
    def __init__(self, transforms=None):
        super().__init__({'data': {'transforms': transforms}}, train=True)
        generator = np.random.default_rng(0)
        self.hold(generator.random((100, 1, 12, 12), np.float32), generator.integers(0, 3, 100))


def picture_jobs(pictures, **fields):
    """Client 1 alone has picture 99, and most clients have some picture twice."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 120), nn.Tanh(), nn.Linear(120, 3))
    jobs = make_jobs(model, (1,), epochs=3, **fields)
    for client, job in enumerate(jobs):
        rows = np.random.default_rng(client).integers(0, 20, len(job.loader.dataset))
        job.loader.dataset = Shard(pictures, np.append(rows[1:], 99 if client == 1 else 0))
    return jobs


@pytest.mark.parametrize(
    ('transforms', 'fields', 'form'),
    [
        (None, {'optimizer': PLAIN}, SampleBasis),
        (None, {'kind': Proximal, 'context': HOOKS[Proximal]}, SampleBasis),
        ({'horizontal_flip': {'p': 0.5}}, {}, StepHistory),
        (None, {'kind': Repeated, 'context': lambda *_: {'times': 2}}, StepHistory),
    ],
)
def test_a_first_layer_reuses_its_products_only_if_the_samples_recur(transforms, fields, form):
    jobs = picture_jobs(Pictures(transforms), **fields)
    stack, start = assert_agree(jobs)[0].weights.stack, jobs[0].weights['1.weight']
    assert isinstance(stack._tensors['1.weight'], form)
    factors = torch.rand(len(jobs), dtype=torch.float64)
    expected = torch.tensordot(factors, stack.tensor('1.weight') - start, dims=1)
    torch.testing.assert_close(stack.weighted_sum('1.weight', factors, start), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    'more',
    [
        lambda self, x: 0,
        lambda self, x: x.mean(1, keepdim=True),
        lambda self, x: self.side(x),
        lambda self, x: self.last(self.first(x.flip(1))),
    ],
    ids=['none', 'mean', 'small layer', 'same layer'],
)
def test_steps_that_look_their_samples_up_still_get_them_for_other_uses(more):
    """An audited step always gets them, so there is no audit here."""

    def forward(self, x):
        return self.last(self.first(x := x.flatten(1)).tanh()) + more(self, x)

    model = Net(forward, first=nn.Linear(144, 120), last=nn.Linear(120, 3), side=nn.Linear(144, 3))
    jobs = make_jobs(model, (1,), epochs=3, optimizer=PLAIN)
    for job, pictures in zip(jobs, picture_jobs(Pictures()), strict=True):
        job.loader = pictures.loader
    with Supervisor(must_stack=True).applied():
        outcomes = engine.run(jobs)
    for job, ours in zip(jobs, outcomes, strict=True):
        torch.testing.assert_close(dict(ours.weights), dict(by_plain(job).weights), rtol=0, atol=1e-9)


def test_nan_in_a_resident_sample_stays_in_its_client():
    pictures = Pictures()
    clean = by_cohort(picture_jobs(pictures))
    pictures.inputs[99] = np.nan
    for client, outcome in enumerate(by_cohort(picture_jobs(pictures))):
        assert torch.equal(outcome.weights['1.weight'], clean[client].weights['1.weight']) == (client != 1)


@pytest.mark.parametrize('name', ['lenet', 'residual', 'wide'])
@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_nan_stays_in_its_client(name, dtype):
    build, shape = MODELS[name]
    model, results = build(), []
    for poisoned in (False, True):
        jobs = make_jobs(model, shape, (8,) * 15 + (6,), dtype=dtype)
        if poisoned:
            jobs[1].loader.dataset[0]['input'].fill_(torch.nan)
        results.append(by_cohort(jobs))
    for client, (clean, beside) in enumerate(zip(*results, strict=True)):
        same = all(torch.equal(clean.weights[key], beside.weights[key]) for key in clean.weights)
        assert same == (clean.metrics == beside.metrics) == (client != 1)


def test_narrow_stacks_agree(monkeypatch):
    monkeypatch.setattr(engine, '_MAX_WIDTH', 2)
    outcomes = assert_agree(make_jobs(small(), (6,)))
    assert len({id(outcome.weights.stack) for outcome in outcomes}) == 3


def test_bfloat16_is_recorded():
    model = wide()
    exact = by_cohort(make_jobs(model, (6,), EQUAL, dtype=torch.float32))
    rough = assert_agree(make_jobs(model, (6,), EQUAL, dtype=torch.float32, autocast=torch.bfloat16), tolerance=0.02)
    assert (exact[0].weights - rough[0].weights).norm() > 1e-4


SETTINGS = {'scale': 1.0, 'offsets': torch.zeros(3).double()}


def test_a_changed_setting_never_meets_a_stale_program():
    class Tuned(Hooks):
        def objective(self, model, batch, context):
            return F.cross_entropy(model(batch['x']) * SETTINGS['scale'] + SETTINGS['offsets'], batch['y']), {}

        def gradient(self, step):
            return step.grad() * step.lr

    model = small()
    assert_agree(make_jobs(model, (6,), (8, 6), Tuned))
    SETTINGS['scale'] = 2.0
    assert_agree(make_jobs(model, (6,), (8, 6), Tuned))
    SETTINGS['offsets'][0] = 1
    assert_agree(make_jobs(model, (6,), (8, 6), Tuned))
    assert_agree(make_jobs(model, (6,), (8, 6), Tuned, optimizer={**PLAIN, 'lr': 0.2}))


def test_results_do_not_depend_on_earlier_calls_and_leave_no_trace():
    model = nn.Sequential(nn.Dropout(0.2), wide()).eval()
    first = by_cohort(make_jobs(model, (6,), dtype=torch.float32))
    by_cohort(make_jobs(model, (6,), (5, 7), dtype=torch.float32))
    jobs = make_jobs(model, (6,), dtype=torch.float32)
    parameters, state = list(model.parameters()), torch.get_rng_state()
    for one, other in zip(first, by_cohort(jobs), strict=True):
        torch.testing.assert_close(dict(one.weights), dict(other.weights), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and not any(module.training for module in model.modules())
    assert all(now is before and now.grad is None for now, before in zip(model.parameters(), parameters, strict=True))


CALLS = []
OWN_GENERATOR = np.random.default_rng(0)


class Clock:
    now = 0


def rewind(self, model, loss):
    """As activation checkpointing does, to draw the same dropout masks again."""
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(())
    return first - torch.rand(())


def count_on_model(self, model, loss):
    model.calls = getattr(model, 'calls', 0) + 1


def remember_on_model(self, model, loss):
    previous, model.last = getattr(model, 'last', 0), loss.detach()
    return previous


def keep_on_self(self, model, loss):
    self.last = loss


def tick(self, model, loss):
    self.clock.now += 1


def swallow(self, model, loss):
    try:
        return loss.item()
    except Exception:
        return 0


REFUSED = {
    'item': (lambda self, model, loss: loss.item(), 'Python value'),
    'branch': (lambda self, model, loss: 1 if loss > 0 else 2, 'Python value'),
    'caught': (swallow, 'Python value'),
    'tolist': (lambda self, model, loss: loss.tolist(), 'tolist'),
    'numpy': (lambda self, model, loss: float(loss.detach().numpy()), 'numpy'),
    'list of tensors': (lambda self, model, loss: torch.tensor([loss.detach()]).sum(), 'torch.stack'),
    'mask': (lambda self, model, loss: model[0].bias[model[0].bias > 0].sum(), 'shape'),
    'own id': (lambda self, model, loss: self.client_id, 'self.client_id'),
    'own tensor': (lambda self, model, loss: self.counts.sum(), 'self.counts'),
    'own id by a property': (lambda self, model, loss: self.twice, 'self.client_id'),
    'own dict': (lambda self, model, loss: vars(self)['client_id'], 'computed names'),
    'write': (keep_on_self, 'changes self.last'),
    'class list': (lambda self, model, loss: self.history.append(1), 'Odd.history'),
    'class tensor': (lambda self, model, loss: self.steps.add_(1), 'writes to a tensor'),
    'global list': (lambda self, model, loss: CALLS.append(1), 'CALLS'),
    'model counter': (count_on_model, 'change'),
    'model memory': (remember_on_model, 'left on the model'),
    'python chance': (lambda self, model, loss: random.random(), 'the module random'),
    'numpy chance': (lambda self, model, loss: np.random.beta(1, 1), 'np.random.beta'),
    'own generator': (lambda self, model, loss: float(OWN_GENERATOR.random() > 2), 'OWN_GENERATOR'),
    'rewound generator': (rewind, 'fork_rng'),
    'class object': (tick, 'Odd.clock.now'),
    'mode': (lambda self, model, loss: model.eval() and None, 'Sequential.training'),
    'clamped weight': (lambda self, model, loss: model[0].bias.data.clamp_(0).sum(), '0.bias'),
    'bug': (lambda self, model, loss: 1 / 0, 'ZeroDivisionError'),
}


@pytest.mark.parametrize('name', REFUSED)
def test_what_cannot_be_stacked_is_refused_without_effects(name):
    extra, reason = REFUSED[name]

    class Odd(Hooks):
        history, steps, clock = [], torch.zeros(()), Clock()
        twice = property(lambda self: 2 * self.client_id)

        def objective(self, model, batch, context):
            loss, metrics = super().objective(model, batch, context)
            term = extra(self, model, loss)
            return loss if term is None else loss + term, metrics

    jobs = make_jobs(small(), (6,), EQUAL, Odd)
    for client, job in enumerate(jobs):
        job.hooks.client_id, job.hooks.counts = client, torch.ones(3)
    attributes = set(vars(jobs[0].model))
    for refusal in engine.run(jobs):
        assert isinstance(refusal, Unsupported) and reason in str(refusal)
    assert (
        not CALLS and not Odd.history and not Odd.steps and not Odd.clock.now and set(vars(jobs[0].model)) == attributes
    )
    assert all(set(vars(job.hooks)) == {'client_id', 'counts'} for job in jobs)
    assert torch.equal(next(iter(jobs[0].loader))['input'], next(jobs[0].loader.epoch(0))['input'])


def test_each_client_may_hold_a_loss_with_settings_but_not_with_tensors():
    class Smoothed(Hooks):
        def objective(self, model, batch, context):
            return self.loss(model(batch['x']), batch['y']), {}

    jobs = make_jobs(small(), (6,), EQUAL, Smoothed)
    for job in jobs:
        job.hooks.loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    jobs[2].hooks.loss = nn.CrossEntropyLoss()
    stacks = [outcome.weights.stack for outcome in assert_agree(jobs)]
    assert stacks[0] is stacks[1] is not stacks[2]
    jobs[2].hooks.loss = nn.CrossEntropyLoss(torch.rand(3), label_smoothing=0.1)
    assert ['self.loss' in str(outcome) for outcome in engine.run(jobs)] == [False, False, True]


def test_a_refusal_spares_the_other_kinds():
    jobs = make_jobs(small(), (6,), (8,) * 4)
    jobs[0].optimizer, jobs[2].context = {'name': 'rmsprop', 'lr': 0.1}, {'queue': collections.deque()}
    outcomes = engine.run(jobs)
    assert 'rmsprop' in str(outcomes[0]) and 'deque' in str(outcomes[2])
    assert outcomes[1].steps == outcomes[3].steps == 4


def test_a_token_out_of_range_does_not_read_a_neighbour():
    jobs = make_jobs(MODELS['attention'][0](), 'tokens', (4, 4, 4), epochs=1)
    jobs[1].loader.dataset[0]['input'][2] = 11
    assert all('out of bounds' in str(outcome) for outcome in engine.run(jobs))


class OnlyMeta(TorchDispatchMode):
    """Fails, as a GPU would, on an operator that mixes devices. Meta tensors also fail if their values are read."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        devices = {x.device.type for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(devices) <= 1, op
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize('name', ['residual', 'attention', 'wide', 'pictures'])
def test_everything_stays_on_the_device(name, monkeypatch):
    reads = []
    monkeypatch.setattr(devices, 'to_host', lambda x: reads.append(x.device.type) or np.zeros(len(x)))
    if name == 'pictures':
        jobs = picture_jobs(Pictures(), device='meta')
    else:
        optimizer = {'name': 'adam', 'lr': 0.1} if name == 'attention' else MOMENTUM
        build, shape = MODELS[name]
        jobs = make_jobs(build(), shape, (4, 4), Proximal, HOOKS[Proximal], device='meta', optimizer=optimizer)
    with OnlyMeta():
        outcomes = by_cohort(jobs)
        row = outcomes[0].weights
        assert not reads and all(outcome.metrics for outcome in outcomes)
        assert reads == ['meta'] and all(tensor.is_meta for tensor in row.values())
        for key in jobs[0].trainable:
            assert row.stack.weighted_sum(key, torch.ones(len(jobs)), jobs[0].weights[key]).is_meta


@pytest.mark.parametrize('name', ['residual', 'attention'])
def test_the_loop_engine_reads_the_device_only_when_asked_for_metrics(name, monkeypatch):
    events, (build, shape) = [], MODELS[name]
    monkeypatch.setattr(devices, 'to_host', lambda x: events.append('read') or np.full(len(x), 3.0))
    (job,) = make_jobs(build(), shape, (8,), Proximal, HOOKS[Proximal], device='meta', optimizer=MOMENTUM, epochs=2)
    objective = job.objective
    job.objective = lambda *args: events.append('step') or objective(*args)
    with OnlyMeta():
        outcome = loop.run(job)
    assert events == ['step'] * outcome.steps
    assert set(outcome.metrics.values()) == {3.0} and events[outcome.steps :] == ['read'] * 2
    assert all(tensor.is_meta for tensor in outcome.weights.values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
@pytest.mark.parametrize('name', ['lenet', 'residual', 'wide', 'sequences'])
def test_a_gpu_agrees_with_the_cpu(name):
    build, shape = MODELS[name]
    model = build()
    expected = [by_plain(job) for job in make_jobs(model, shape)]
    for theirs, ours in zip(expected, by_cohort(make_jobs(model, shape, device='cuda:0')), strict=True):
        torch.testing.assert_close(dict(ours.weights), dict(theirs.weights), rtol=0, atol=1e-9, check_device=False)


def test_large_dropout_masks_mix_with_other_draws():
    model = nn.Sequential(
        nn.Linear(6, 1101), nn.Dropout(0.3), nn.Linear(1101, 5), nn.AlphaDropout(0.2), nn.Linear(5, 3)
    )
    assert_agree(make_jobs(model, (6,)))


@pytest.mark.parametrize(
    'options', [{}, {'num_layers': 2, 'bidirectional': True, 'dropout': 0.2}, {'bias': False}, {'batch_first': False}]
)
@pytest.mark.parametrize('mode', ['train', 'frozen', 'test'])
def test_a_stacked_lstm_agrees(options, mode, monkeypatch):
    def forward(self, x):
        y, (h, c) = self.lstm(x if self.lstm.batch_first else x.transpose(0, 1))
        again = self.lstm(x[:, :2] if self.lstm.batch_first else x.transpose(0, 1), (h, c * self.gain))[1][0]
        return self.fc(y.mean(int(self.lstm.batch_first))[:, -19:] + again[0])

    lstm = nn.LSTM(3, 19, **{'batch_first': True} | options).requires_grad_(mode != 'frozen')
    model = Net(forward, lstm=lstm, gain=nn.Parameter(torch.ones(19)), fc=nn.Linear(19, 3))
    jobs = make_jobs(model, (5, 3), (8, 10, 10, 4), dtype=torch.float32, epochs=1, train=mode != 'test')
    stacks, run = [], stacked_lstm.run_forward
    monkeypatch.setattr(stacked_lstm, 'run_forward', lambda *args: stacks.append(len(args[1])) or run(*args))
    assert_agree(jobs, tolerance=2e-5)
    assert max(stacks, default=0) == (4 if lstm.bias and jit.supports(torch.float32, torch.device('cpu')) else 0)
