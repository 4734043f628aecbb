"""Each rewrite, fusion and stacked optimizer, where its precondition holds and where it just fails to."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from engine.replaying import CPU, assert_replays, plainly, random_clients, record, replay, with_gradients

from fling import jit
from fling.engine.backends.cpu import narrow, scores
from fling.engine.backends.cpu.group_norm import group_norm
from fling.engine.cohort.calls import ValueGuard
from fling.engine.cohort.linear import StepHistory
from fling.engine.cohort.optimizers import SGD, optimizer_of
from fling.engine.cohort.program import Program
from fling.engine.cohort.recorder import Recorder
from fling.engine.plan import Unsupported
from fling.jit.compiler import checking_bounds

aten = torch.ops.aten
needs_kernels = pytest.mark.skipif(not jit.supports(torch.float64, CPU), reason='the kernels are for x86')


def operators(program):
    return [node.op for node in program.graph.nodes]


def pool(x):
    return F.max_pool2d(x, 2, return_indices=True)


def unpooled(x):
    pooled, places = pool(x.relu())
    return F.max_unpool2d(pooled + 1, places, 2)


def gradient_penalty(x):
    (slope,) = torch.autograd.grad(pool(x.relu())[0].sin().sum(), x, create_graph=True)
    return slope * x


def slope_between_the_layers(x):
    rectified = x.relu()
    between, whole = torch.autograd.grad(pool(rectified)[0].cos().add(1).exp().sum(), [rectified, x], retain_graph=True)
    return x * (between + whole)


def by_hand(threshold, indices_of=lambda rectified, places: places):
    def function(x):
        rectified = x.detach().relu()
        pooled, places = pool(rectified)
        options = [2, 2], [], [0, 0], [1, 1], False
        between = aten.max_pool2d_with_indices_backward(pooled + 1, rectified, *options, indices_of(rectified, places))
        return x * aten.threshold_backward(between, rectified, threshold)

    return function


POOLS = {
    'plain': (lambda x: pool(x.relu())[0], True),
    'overlapping windows': (lambda x: F.max_pool2d(x.relu(), 3, 2, 1), True),
    'ties': (lambda x: pool((x + (x.round() - x).detach()).relu())[0], True),
    'written by hand': (by_hand(0), True),
    'unpooled': (unpooled, False),
    'indices as features': (lambda x: torch.mul(*pool(x.relu())).add(pool(x.relu())[1]), False),
    'rectified map read again': (lambda x: pool(y := x.relu())[0] * y.mean(), False),
    'second derivative': (gradient_penalty, False),
    'slope between the layers': (slope_between_the_layers, False),
    'another threshold': (by_hand(-1), False),
    'indices from elsewhere': (by_hand(0, lambda rectified, places: places.flip(-1)), False),
}


@pytest.mark.parametrize('name', POOLS)
def test_a_pool_moves_before_its_relu_only_if_no_reader_can_tell(name, monkeypatch):
    monkeypatch.setattr('fling.engine.cohort.images._MIN_KERNEL_ENTRIES', 1)
    function, moves = POOLS[name]
    program = assert_replays(with_gradients(function), random_clients((2, 3, 6, 6)))
    relus = [node for node in program.graph.nodes if node.op is aten.relu.default]
    assert all(node.outs[0].shape == (2, 3, 3, 3) for node in relus) == moves


@needs_kernels
@pytest.mark.parametrize('name', POOLS)
def test_the_same_after_a_narrow_convolution(name):
    function, _ = POOLS[name]
    both = with_gradients(lambda x, w: function(F.conv2d(x, w)))
    program = assert_replays(both, random_clients((2, 2, 8, 8), (3, 2, 3, 3)))
    assert (narrow.convolve_and_pool in operators(program)) == (name == 'plain')


@needs_kernels
@pytest.mark.parametrize(
    'function',
    [
        lambda y: torch.mul(*pool(y)).relu(),
        lambda y: (both := pool(y))[0].relu() + both[1],
        lambda y: (raw := pool(y)[0]).relu() + raw,
        lambda y: F.threshold(pool(y)[0].relu(), 0.5, 2.0),
    ],
)
def test_a_relu_joins_a_fused_pool_only_if_no_reader_can_tell(function):
    both = with_gradients(lambda x, w: function(F.conv2d(x, w)))
    assert narrow.convolve_and_pool in operators(assert_replays(both, random_clients((2, 2, 8, 8), (3, 2, 3, 3))))


@needs_kernels
@pytest.mark.parametrize(
    ('filters', 'padding', 'window', 'kernels'),
    [
        ((24, 16, 5, 5), 0, (2, 2), {narrow.convolve_and_pool, narrow.unpool_and_convolve}),
        ((25, 48, 3, 3), 1, (3, 2), {narrow.convolve, narrow.unpool_and_convolve}),
        ((20, 21, 5, 4), 2, (2, 2), {narrow.convolve_and_pool, narrow.unpool_and_convolve}),
        ((130, 64, 3, 3), 1, (2, 2), {narrow.unpool_and_convolve}),
        ((24, 16, 5, 5), 2, (2, 1), {narrow.convolve, narrow.convolve_backward}),
        ((130, 64, 3, 3), 1, (2, 1), set()),
    ],
)
def test_the_widest_convolutions_get_a_kernel_only_through_a_pool(filters, padding, window, kernels):
    both = with_gradients(lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, padding=padding).relu(), *window))
    with checking_bounds():
        program = assert_replays(both, random_clients((2, filters[1], 9, 8), filters, filters[:1]))
    assert {node.op for node in program.graph.nodes if isinstance(node.args[0], narrow.Layer)} == kernels


def labelled(*columns):
    logits = random_clients((5, 4))
    return [[x.round(), torch.tensor(y)] for (x,), y in zip(logits, columns, strict=True)]


def curvature(logits, y):
    return torch.autograd.grad(F.cross_entropy(logits, y), logits, create_graph=True)[0].square()


@needs_kernels
@pytest.mark.parametrize(
    ('loss', 'fused'),
    [
        (F.cross_entropy, True),
        (lambda x, y: F.cross_entropy(x, y, ignore_index=2), True),
        (lambda x, y: F.cross_entropy(x, y).exp(), False),
        (lambda x, y: F.cross_entropy(x, y, x.detach()[0].exp()), False),
        (curvature, False),
    ],
)
def test_cross_entropy_is_fused_only_with_its_own_constant_gradient(loss, fused):
    program = assert_replays(with_gradients(loss), labelled([0, 1, 2, 3, 0], [2] * 5, [3, 2, 2, 1, 0]))
    assert (scores.cross_entropy in operators(program)) == fused


@needs_kernels
@pytest.mark.parametrize(
    ('hits', 'fused'),
    [
        (lambda x, y: x.argmax(1) == y, True),
        (lambda x, y: x.argmax(1, keepdim=True) == y, False),
        (lambda x, y: x.argmax(1) == y[:1], False),
        (lambda x, y: x[:4].argmax(0) == y[:4], False),
    ],
)
def test_accuracy_is_fused_only_row_by_row_and_breaks_ties_as_torch(hits, fused):
    clients = labelled([0, 1, 2, 3, 0], [0] * 5, [3, 2, -100, 1, 0])
    clients[1][0][:3], clients[2][0][1, 2] = 1, torch.nan

    def accuracy(x, y):
        count = (y != -100).sum()
        return [hits(x, y).sum(dtype=torch.float64) / count, count]

    program = assert_replays(accuracy, clients)
    assert (scores.accuracy in operators(program)) == fused


@pytest.mark.parametrize(
    'function',
    [
        lambda x, c: x.float() * c,
        lambda x, c: x.int() * c,
        lambda x, c: x.to(torch.int8) + (c * 500).long(),
        lambda x, c: (x.float() * 0 + c.float()) == c,
        lambda x, c: torch.where(x > 0, x.float(), c),
        lambda x, c: (x > 0) * c.float(),
        lambda x, c: x.float().clamp(c, c + 1),
        lambda x, c: x.float().masked_fill(x > 0, c),
        lambda x, c: torch.stack([x.float().sum(), c]),
        lambda x, c: F.mse_loss(x.float().sum(), c),
        lambda x, c: torch.dist(x.float(), c),
        lambda x, c: F.smooth_l1_loss(x.float().sum(), c),
        lambda x, c: torch.addmm(c, x[None], x[:, None]),
        lambda x, c: torch.addmm(x[:1], x[:, None], x[None], beta=2),
    ],
)
def test_a_0_d_tensor_promotes_as_it_does_for_one_client(function):
    assert_replays(lambda x, c: [function(x, c)], random_clients((3,), ()), tolerance=1e-6)


def gradient_of(loss):
    return lambda a, b, x, memory: torch.autograd.grad(loss(a, b, x), [a, b])


def remembering(a, b, x, memory):
    before = memory.clone()
    memory.copy_(x)
    return before.t() @ x, b.t() @ before + memory


GRADIENTS = {
    'two layers': (gradient_of(lambda a, b, x: F.linear(F.linear(x, a).tanh(), b).sin().sum()), {'a', 'b'}),
    'product of weights': (gradient_of(lambda a, b, x: ((b @ a) * x).sin().sum() + F.linear(x, b).sum()), {'a'}),
    'orthogonality': (gradient_of(lambda a, b, x: (a @ a.t()).sin().sum() + F.linear(x, b).sin().sum()), {'b'}),
    'weights as factors': (lambda a, b, x, memory: (b.t() @ x, x.t() @ a), set()),
    'views of weights': (lambda a, b, x, memory: (b[:2].t() @ x[:2], x[1:].t() @ a[1:]), set()),
    'the other weight as a term': (lambda a, b, x, memory: (x.t() @ x + b, x.t() @ x - 0.5 * a + 0.25 * b), set()),
    'a context that the step writes': (remembering, {'a'}),
}
"""Each with the weights that may be held in a low-rank form."""
MOMENTUM = {'momentum': 0.9, 'dampening': 0.2, 'weight_decay': 0.1}


@pytest.mark.parametrize('name', GRADIENTS)
@pytest.mark.parametrize('settings', [{}, {'weight_decay': 0.1}, MOMENTUM], ids=str)
def test_sgd_reads_every_term_as_it_was_before_the_step(name, settings):
    (function, only_multiplied), clients = GRADIENTS[name], random_clients(*[(3, 3)] * 4)
    paths = ('weights', 'a'), ('weights', 'b'), ('batch', 'x'), ('context', 'memory')
    recorder = Recorder(CPU)
    a, b, x, memory = (recorder.add_input(*pair) for pair in zip(paths, clients[0], strict=True))
    with recorder, ValueGuard(recorder):
        gradients = function(a.requires_grad_(), b.requires_grad_(), x, memory)
    graph = recorder.graph
    graph.outputs = {('gradient', key): recorder.value_of(g) for key, g in zip('ab', gradients, strict=True)}
    if recorder.value_of(memory) != graph.inputs[paths[3]]:
        graph.outputs[paths[3]] = recorder.value_of(memory)
    program, optimizer = Program(graph, split=True), SGD(0.05, **settings)
    assert 'a' in program.terms
    assert program.multiplications.keys() == only_multiplied

    values = dict(zip(paths, map(torch.stack, zip(*clients, strict=True)), strict=True))
    values |= {(buffer, key): torch.zeros_like(values['weights', key]) for buffer in optimizer.buffers for key in 'ab'}
    for step in range(3):
        outputs = {path: tensor.clone() for path, tensor in program(values, []).items()}
        for path in program.written:
            values[path].copy_(outputs[path])
        optimizer.step(program, outputs | values, [step] * len(clients))

    for client, (a, b, x, memory) in enumerate(clients):
        theirs = torch.optim.SGD([a.requires_grad_(), b.requires_grad_()], 0.05, **settings)
        for _ in range(3):
            a.grad, b.grad = (g.detach() for g in function(a, b, x, memory))
            theirs.step()
        torch.testing.assert_close([values['weights', key][client] for key in 'ab'], [a, b], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    'settings',
    [{'nesterov': True}, {'nesterov': True, 'momentum': 0.9, 'dampening': 0.1}, {'lr': -1}, {'betas': (0.9, 1.0)}],
    ids=str,
)
def test_options_that_torch_rejects_are_not_trained_with(settings):
    name = 'Adam' if 'betas' in settings else 'SGD'
    with pytest.raises(ValueError):
        getattr(torch.optim, name)([torch.zeros(1)], **settings)
    with pytest.raises(Unsupported):
        optimizer_of({'name': name, **settings})


def test_a_full_history_loses_no_product():
    history, row = StepHistory(torch.zeros(2, 2), 1, capacity=1), torch.ones(1, 1, 2)
    history.add_to(history.coefficients, [(1.0, row, row)], 0)
    with pytest.raises(Unsupported, match='more products'):
        history.add_to(history.coefficients, [(1.0, row, row)], 0)


NORMS = {
    'group': lambda x, w, b: F.group_norm(x, 3, w, b),
    'group of one channel, not affine': lambda x, w, b: F.group_norm(x, 6) * w[:, None, None] + b.sum(),
    'batch': lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    'batch, not affine': lambda x, w, b: F.batch_norm(x, None, None, training=True) * w[:, None, None] + b.sum(),
    'instance': lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    'instance, not affine': lambda x, w, b: F.instance_norm(x) * w[:, None, None] + b.sum(),
    'layer': lambda x, w, b: F.layer_norm(x.movedim(1, -1), (6,), w, b),
}


def error_of(results, exact):
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(results, exact, strict=True))


@pytest.mark.parametrize('name', NORMS)
@pytest.mark.parametrize('least', [1, 2**40], ids=['our kernel', "torch's kernel"])
def test_a_large_mean_costs_a_norm_no_more_digits_than_in_torch(name, least, monkeypatch):
    monkeypatch.setattr('fling.engine.cohort.images._MIN_KERNEL_ENTRIES', least)
    function = with_gradients(NORMS[name])
    clients = [[x + 1000, w, b] for x, w, b in random_clients((4, 6, 45, 45), (6,), (6,), dtype=torch.float32)]
    exact = plainly(function, [[x.double() for x in each] for each in clients])
    ours = replay(Program(record(function, clients[0]), split=False), clients)
    worst = [max(map(error_of, results, exact)) for results in (ours, plainly(function, clients))]
    assert worst[0] < 3 * worst[1]


LAYOUTS = {'channels last': (0, 2, 3, 1), 'pixels first': (2, 3, 0, 1), 'contiguous': (0, 1, 2, 3)}


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize(
    ('shape', 'groups'), [((2, 6, 7, 5), 3), ((1, 70, 9, 9), 2), ((3, 1, 1, 2), 1), ((2, 4, 1, 1), 2)]
)
@pytest.mark.parametrize('affine', [0, 1, 2])
def test_the_group_norm_kernel_and_two_derivatives_agree_with_torch(layout, shape, groups, affine):
    (x, *vectors), order = random_clients(shape, *[shape[1:2]] * affine)[0], LAYOUTS[layout]
    laid_out = x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    def derivatives(norm, x):
        first = with_gradients(lambda x, *vectors: norm(x, groups, *vectors).relu_())(x, *vectors)

        def slope(x, *vectors):
            return torch.autograd.grad(norm(x, groups, *vectors).sin().sum(), x, create_graph=True)[0]

        return first + with_gradients(slope)(x, *vectors)

    torch.testing.assert_close(derivatives(group_norm, laid_out), derivatives(F.group_norm, x), rtol=1e-8, atol=1e-8)


@needs_kernels
def test_the_group_norm_kernel_stays_within_its_tensors():
    with checking_bounds():
        for channels, side in itertools.product((1, 7, 16, 33, 70), (2, 6, 9)):
            tensors = random_clients((2, channels, side, side), (channels,), (channels,))[0]
            ours, theirs = (
                with_gradients(lambda x, *v, f=f: f(x, 1, *v))(*tensors) for f in (group_norm, F.group_norm)
            )
            torch.testing.assert_close(ours, theirs)


@needs_kernels
def test_the_group_norm_kernel_bears_an_outlier_where_it_starts():
    x = random_clients((2, 4, 64, 64), dtype=torch.float32)[0][0] + 1000
    x[..., 0, 0] = 0
    ours = group_norm(x.contiguous(memory_format=torch.channels_last), 4)
    assert error_of([ours], [F.group_norm(x.double(), 4)]) < 1e-5
