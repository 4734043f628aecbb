"""Norms, activations and pools that are fused between convolutions, against torch's own for each client."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from engine.replaying import CPU, assert_replays, plainly, random_clients, record, replay, with_gradients

from fling import jit
from fling.engine.backends.cpu import narrow
from fling.engine.backends.cpu.planes import fused, moments
from fling.engine.backends.cpu.planes.formula import FUNCTIONS, Formula, Operand, Slot
from fling.engine.cohort.program import Program
from fling.jit.compiler import checking_bounds

pytestmark = pytest.mark.skipif(not jit.supports(torch.float32, CPU), reason='there are no kernels here')

SEEDS = range(int(os.environ.get('FLING_KERNEL_EXAMPLES', 8)))
KERNELS = {narrow.convolve, narrow.convolve_backward, moments.moments, fused.compute_and_pool, fused.norm_backward}
OPTIONS = {
    **dict.fromkeys(('add.Tensor', 'sub.Tensor'), (Slot(1), 2)),
    **dict.fromkeys(('add.Scalar', 'sub.Scalar'), (0.3, 2)),
    **dict.fromkeys(('mul.Scalar', 'div.Tensor', 'div.Scalar', 'leaky_relu'), (0.3,)),
    **dict.fromkeys(('mul.Tensor', 'silu_backward', 'sigmoid_backward', 'tanh_backward'), (Slot(1),)),
    **dict.fromkeys(('relu', 'silu', 'sigmoid', 'tanh'), ()),
    'addcmul': (Slot(1), Slot(1), 0.5),
    'threshold_backward': (Slot(1), 0),
    'leaky_relu_backward': (Slot(1), 0.3, False),
    'hardtanh': (0, 6),
    'hardtanh_backward': (Slot(1), 0, 6),
    'elu': (1.7, 1.1, 0.5),
    'elu_backward': (1.7, 1.1, 0.5, False, Slot(1)),
    'gelu': ('none',),
    'gelu_backward': (Slot(1), 'none'),
}
STEPS = [
    *((name, OPTIONS[name]) for name in FUNCTIONS),
    ('elu_backward', (1.7, 1.1, 0.5, True, Slot(1))),
    ('gelu', ('tanh',)),
    ('gelu_backward', (Slot(1), 'tanh')),
]


@pytest.mark.parametrize(('name', 'options'), STEPS)
def test_each_operator_in_float32_from_tiny_to_infinite(name, options):
    sizes = torch.cat([torch.linspace(0, 12, 385), torch.logspace(-12, 12, 125), torch.tensor([math.inf, math.nan])])
    x = torch.cat([sizes, -sizes]).view(1, 1, 1, 32, 32)
    formula = Formula((32, 32), (Operand(), Operand()), ((name, (Slot(0), *options)),))
    first = torch.full_like(x, 1.5) if 'backward' in name else x
    exact = formula.by_torch([first.double(), x.double()])
    slack = 5e-7 if name.startswith('gelu') or 'backward' in name or name.startswith(('add', 'sub')) else 1e-36
    torch.testing.assert_close(
        fused.compute(formula, (1, 1), first, x), exact.float(), rtol=2e-6, atol=slack, equal_nan=True
    )


def convolved(block, **options):
    return with_gradients(lambda x, filters, w, b: block(F.conv2d(x, filters, **options), w, b))


def clients_for(image=(9, 8), channels=(2, 6), kernel=(3, 3), groups=1, **options):
    filters = channels[1] * groups, channels[0], *kernel
    return random_clients((3, channels[0] * groups, *image), filters, filters[:1], filters[:1], **options)


def batch_norm(x, w, b):
    return F.batch_norm(x, None, None, w, b, training=True)


@pytest.mark.parametrize(
    'block',
    [
        lambda y, w, b: F.avg_pool2d(F.gelu(F.group_norm(y, 2, w, b)), 2),
        lambda y, w, b: F.max_pool2d(batch_norm(y, w, b).relu(), 2),
        lambda y, w, b: F.max_pool2d(F.silu(batch_norm(y, w, b)) * 0.5, 3, 2, 1),
        lambda y, w, b: F.adaptive_avg_pool2d(F.group_norm(y, 6, w, b).tanh(), (1, 3)),
    ],
)
def test_a_block_is_three_kernels_beside_its_convolution(block):
    program = assert_replays(convolved(block), clients_for())
    assert [node.op in KERNELS for node in program.graph.nodes] == [True] * 5


def second_derivative(y, w, b):
    (slope,) = torch.autograd.grad(F.max_pool2d(batch_norm(y, w, b).tanh(), 2).sin().sum(), y, create_graph=True)
    return slope


def running(y, w, b):
    mean, variance = w.detach().clone(), b.detach().exp()
    return F.batch_norm(y, mean, variance, w, b, True, 0.3) + (mean.clone() * variance.clone())[:, None, None]


@pytest.mark.parametrize(
    'block',
    [
        second_derivative,
        lambda y, w, b: F.gelu(batch_norm(batch_norm(y, w, b).sigmoid() * 30, None, None), approximate='tanh'),
        running,
        lambda y, w, b: F.batch_norm(y, b.detach(), w.detach().exp(), w, b).sigmoid(),
        lambda y, w, b: F.instance_norm(F.elu(y), weight=w, bias=b),
        lambda y, w, b: (z := batch_norm(y, w, b).relu()) * z.mean((2, 3), keepdim=True).sigmoid() + y,
        lambda y, w, b: torch.mul(*F.max_pool2d(F.group_norm(y, 3, w, b), 2, return_indices=True)),
        lambda y, w, b: F.avg_pool2d(y * w[:, None, None], 3, 2, 1, count_include_pad=False) * b.sum(),
        lambda y, w, b: (
            F.avg_pool2d(y, 2, ceil_mode=True) * w.sum() + F.avg_pool2d(y, 7, 1, 3, False, True, 2).sum() * b[0]
        ),
        lambda y, w, b: F.adaptive_avg_pool2d(y.tanh(), 4) * w.sum() + b.sum(),
        lambda y, w, b: (y * w).tanh() / (1 + y.square()) + b[:, None, None] * y[:1, :1].mT.mT,
        lambda y, w, b: F.dropout(F.dropout2d(batch_norm(y, w, b), 0.3), 0.3),
        lambda y, w, b: (y.float().tanh() > 0) * y * w[0] + b[0],
    ],
)
def test_other_readers_and_options_keep_their_meaning(block):
    assert_replays(convolved(block), clients_for())


@pytest.mark.parametrize('seed', SEEDS)
def test_any_geometry_stays_in_bounds(seed):
    rng = random.Random(seed)

    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    kernel, stride, window, groups = pair(1, 5), pair(1, 3), pair(1, 4), rng.choice([1, 1, 3])
    image = [
        size + step * rng.choice([3, 4, 7, 15, 16, 20]) + rng.randrange(step)
        for size, step in zip(kernel, stride, strict=True)
    ]
    pool, steps = rng.choice([F.max_pool2d, F.avg_pool2d]), pair(1, 4)
    margin, norm = [rng.randint(0, size // 2) for size in window], rng.choice([None, groups])
    function = convolved(
        lambda y, w, b: pool(
            (F.group_norm(y, norm, w, b) if norm else batch_norm(y, w, b)).tanh(), window, steps, margin
        ),
        stride=stride,
        padding=[rng.randrange(size) for size in kernel],
        groups=groups,
    )
    dtype = rng.choice([torch.float32, torch.float64])
    clients = [[x.round() for x in own] for own in clients_for(image, pair(1, 11), kernel, groups, dtype=dtype)]
    clients = [[x, filters, w / 8, b / 8] for x, filters, w, b in clients]
    with checking_bounds():
        program = assert_replays(function, clients, 1e-9 if dtype is torch.float64 else 1e-3)
    assert {node.op for node in program.graph.nodes} == KERNELS


def deep(y, w, b):
    return F.max_pool2d(F.gelu(batch_norm(F.avg_pool2d(F.group_norm(y, 2, w, b).relu(), 2, 1), w, b)), 2)


def test_a_client_has_the_same_bits_in_any_stack_and_on_any_number_of_threads():
    clients, threads = clients_for(dtype=torch.float32), torch.get_num_threads()
    program = Program(record(convolved(deep), clients[0]), split=False)
    alone = replay(program, clients[2:])[0]
    clients[1][0][0, 0, 0, 0] = math.nan
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, replay(program, clients)[2], alone))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize('bad', [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    'block',
    [
        lambda y, w, b: F.max_pool2d(F.group_norm(y, 2, w, b).relu(), 2),
        lambda y, w, b: F.max_pool2d(F.leaky_relu(y * w[0] + b[0]), 3, 2, 1),
        lambda y, w, b: F.avg_pool2d((y * w[0] + b[0]).tanh(), 3, 2, 1),
    ],
)
def test_nan_and_infinities_reach_what_they_reach_in_torch(block, bad):
    clients = clients_for()
    clients[1][0][1, 0, -1, 0] = bad
    assert_replays(convolved(block), clients)


@pytest.mark.parametrize('groups', [None, 2])
def test_a_norm_keeps_its_digits_far_from_zero(groups):
    def block(y, w, b):
        return F.group_norm(y + 4096, groups, w, b) if groups else batch_norm(y + 4096, w, b)

    clients = [[x.round() for x in own] for own in clients_for(dtype=torch.float32)]
    found = replay(Program(record(convolved(block), clients[0]), split=False), clients)
    expected = plainly(convolved(block), [[x.double() for x in own] for own in clients])
    torch.testing.assert_close([x[0] for x in found], [x[0] for x in expected], rtol=0, atol=3e-4, check_dtype=False)


@pytest.mark.parametrize(
    ('block', 'fused_whole'),
    [
        (lambda x, w, b: F.max_pool1d(batch_norm(x, w, b).relu(), 2), True),
        (lambda x, w, b: F.avg_pool1d(F.gelu(F.group_norm(x, 2, w, b)), 3, 2, 1), True),
        (lambda x, w, b: (x * w[:, None] + b[None, :, None] * x[0, 0]).tanh().amax(2), False),
        (lambda x, w, b: F.dropout(x.relu(), 0.3).unsqueeze(1).squeeze(1).mT * w + b, False),
        (lambda x, w, b: F.conv_transpose1d(x, w[:, None, None] * b[:2], None, 2, 1, 1), False),
    ],
)
def test_sequences_are_stacked_as_images(block, fused_whole):
    step = with_gradients(lambda x, filters, w, b: block(F.conv1d(x, filters, padding=2), w, b))
    program = assert_replays(step, random_clients((3, 2, 40), (6, 2, 9), (6,), (6,)))
    operators = {node.op for node in program.graph.nodes}
    assert operators >= (KERNELS if fused_whole else {narrow.convolve, narrow.convolve_backward})


@pytest.mark.parametrize('seed', SEEDS)
def test_sequences_of_any_geometry(seed):
    rng = random.Random(seed)
    size, groups, pool = rng.randint(1, 16), rng.choice((1, 1, 2)), rng.choice((1, 2, 4))
    options = rng.choice((1, 1, 2, 3)), rng.randrange(size), rng.choice((1, 1, 1, 2)), groups
    inputs, outputs = rng.choice((1, 3, 16)), groups * rng.choice((2, 7))
    step = with_gradients(lambda x, filters, b: F.max_pool1d(F.conv1d(x, filters, b, *options), pool))
    with checking_bounds():
        assert_replays(
            step, random_clients((2, inputs * groups, rng.randint(70, 256)), (outputs, inputs, size), (outputs,))
        )
