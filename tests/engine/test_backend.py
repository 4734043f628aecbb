"""The kernels test themselves, stay within their memory at any size, and can be turned off."""

import itertools
import math
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import python

from fling import jit
from fling.engine.backends.cpu import batch_norm, depthwise, layouts, masks, narrow, pooling, scores
from fling.engine.backends.cpu.activations import gelu
from fling.engine.backends.cpu.attention import attention
from fling.engine.backends.cpu.convolution import conv2d
from fling.engine.backends.cpu.direct import Direct
from fling.engine.backends.cpu.matmul import _test_onednn, matmul
from fling.engine.backends.cpu.narrow import planar
from fling.engine.backends.cpu.narrow.layer import Layer
from fling.engine.backends.cpu.planes import fused, moments
from fling.engine.backends.cpu.planes.formula import Formula, Operand
from fling.engine.backends.cpu.pooling import Window
from fling.engine.backends.cpu.products import Sums, products, with_contiguous_rows
from fling.engine.backends.cpu.recurrent.layers import gru
from fling.engine.backends.cpu.winograd import Winograd
from fling.jit import compiler
from fling.jit.compiler import checking_bounds, kernel, lanes_of
from fling.jit.language import Array, loop, shared_loop

CPU = torch.device('cpu')
pytestmark = pytest.mark.skipif(not jit.supports(torch.float32, CPU), reason='there are no kernels here')

SEEDS = range(int(os.environ.get('FLING_KERNEL_EXAMPLES', 2)))
LAYER, HALVING, ALL = Layer(2, 3, (6, 6), (3, 3), (0, 0)), Window((2, 2), (2, 2), (0, 0)), (True,) * 3


def ones(*shape):
    return torch.ones(shape)


def places(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def winograd(side, backward=False):
    x, weight = ones(16, 32, side, side).requires_grad_(backward), ones(32, 32, 3, 3).requires_grad_(backward)
    y = conv2d(x, weight, padding=1)
    return y.sum().backward() if backward else y


def recur():
    weights = [ones(24, 3), ones(24, 8).requires_grad_()]
    gru(ones(2, 4, 3), ones(1, 4, 8), weights, False, 1, 0.0, True, False, False)[0].sum().backward()


def normalize():
    batch_norm.batch_norm(ones(4, 3), ones(3), ones(3), [ones(3), ones(3)], 0.1, 1e-5)


def normalize_backward():
    batch_norm.batch_norm_backward(ones(4, 3), ones(4, 3), ones(3), ones(3), ones(3))


X, WEIGHT, G, WINNERS = ones(1, 1, 2, 6, 6), ones(1, 3, 2, 3, 3), ones(1, 1, 3, 2, 2), places(1, 1, 3, 2, 2)
NORM, SAME = moments.Norm((6, 6), None), Formula((6, 6), (Operand(),), ())
ONE_PRODUCT = Sums.of(1, *np.zeros((3, 1), np.int64))
USES = {
    'products._products': lambda: products(ones(1, 2, 3), ones(1, 3, 4)),
    'products._dots': lambda: products(ones(1, 2, 64), ones(1, 4, 64).mT),
    'products._transpose': lambda: with_contiguous_rows(ones(1, 2, 3).mT),
    'depthwise._scaled_sums': lambda: depthwise.scaled_sums(ones(1, 2, 3), ones(1, 3), ONE_PRODUCT),
    'depthwise._dots': lambda: depthwise.dots(ones(1, 2, 3), ones(1, 2, 3), ONE_PRODUCT),
    'winograd._transform': lambda: winograd(2),
    'pooling._pool': lambda: pooling.max_pool(HALVING, ones(1, 2, 2, 1), True),
    'pooling._unpool': lambda: pooling.max_pool_backward(HALVING, ones(1, 1, 1, 1), places(1, 1, 1, 1), (2, 2)),
    **dict.fromkeys(['batch_norm._moments', 'batch_norm._statistics', 'batch_norm._normalize'], normalize),
    **dict.fromkeys(['batch_norm._gradient_sums', 'batch_norm._input_gradient'], normalize_backward),
    'scores._cross_entropy': lambda: scores.cross_entropy(ones(1, 2, 3), places(1, 2).long(), -100, 1.0),
    'scores._accuracy': lambda: scores.accuracy(ones(1, 2, 3), places(1, 2).long(), -100),
    'dense._convolve': lambda: narrow.convolve_and_pool(LAYER._replace(outputs=16), X, ones(1, 16, 2, 3, 3), None),
    'activations._map': lambda: gelu(ones(2**16)),
    'attention._softmax': lambda: attention(*[ones(4, 4, 32, 64)] * 3),
    'attention._softmax_backward': lambda: attention(*[ones(4, 4, 32, 64).requires_grad_()] * 3).sum().backward(),
    **dict.fromkeys(['kernels._forward', 'kernels._backward'], recur),
    'layouts._shuffle': lambda: layouts.laid_out(torch.channels_last, ones(64, 64, 3, 3)),
    'shifted._forward': lambda: narrow.convolve(LAYER, X, WEIGHT, None),
    'moments._moments': lambda: moments.moments(NORM, X, None, None, None, None, 0, 1e-5),
    'fused._forward': lambda: fused.compute(SAME, (1, 2), X),
    'fused._norm_backward': lambda: fused.norm_backward(SAME, NORM, X, ones(1, 2), ones(1, 2), None, X),
    'shifted._backward': lambda: narrow.convolve_backward(LAYER, ones(1, 1, 3, 4, 4), X, WEIGHT, (0, 1, 1)),
    'sparse._backward': lambda: narrow.unpool_and_convolve(LAYER, G, WINNERS, X, WEIGHT, ALL),
    'planar._forward': lambda: planar.convolve_and_pool(LAYER, True, X, WEIGHT, None),
    'planar._filter_gradient': lambda: planar.filter_gradient(LAYER, G, WINNERS, X, ALL),
}


@pytest.fixture
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(compiler, '_cache', compiler._Cache(checked=False))


@pytest.fixture
def spoil(monkeypatch, nothing_compiled):
    """Makes each real number that one kernel stores a thousandth too large."""
    store, compile_kernel = Array.store, compiler.compile_kernel

    def wrong_store(array, number, count=None):
        store(array, number if str(array.element).startswith('i') else number * 1.001, count)

    def only(name):
        def compile_wrongly(function, *rest):
            with monkeypatch.context() as patch:
                if f'{function.__module__}.{function.__name__}'.endswith(name):
                    patch.setattr(Array, 'store', wrong_store)
                return compile_kernel(function, *rest)

        monkeypatch.setattr(compiler, 'compile_kernel', compile_wrongly)

    return only


@pytest.mark.parametrize('name', USES)
def test_a_wrong_kernel_is_refused_at_every_call(name, spoil):
    spoil(name)
    for _ in range(2):
        with pytest.raises(jit.KernelError, match=f'{name} failed its test'):
            USES[name]()


def test_a_kernel_that_does_not_compile_is_refused(monkeypatch, nothing_compiled):
    monkeypatch.delattr('llvmlite.binding.create_mcjit_compiler')
    with pytest.raises(jit.KernelError, match='_dots could not be compiled'):
        USES['products._dots']()


def test_onednn_is_tested_too(monkeypatch):
    monkeypatch.setattr('fling.engine.backends.cpu.matmul.onednn_linear', lambda x, weight, bias, *_: x @ weight + bias)
    _test_onednn.cache_clear()
    with pytest.raises(jit.KernelError, match='linear'):
        matmul(ones(32, 256), ones(256, 256))


@pytest.mark.parametrize(
    'context', [lambda: torch.device('meta'), lambda: torch.autocast('cpu'), torch.inference_mode], ids=list('dai')
)
def test_tests_pass_under_the_callers_modes_and_draw_no_random_number(context, nothing_compiled):
    x, state = ones(1, 70, 64), torch.get_rng_state()
    with context():
        y, z = products(x, x.mT), narrow.convolve(LAYER, X, WEIGHT, None)
    assert (y == 64).all() and (z == 18).all() and torch.equal(state, torch.get_rng_state())


def test_turned_off(nothing_compiled):
    with jit.turned_off():
        assert not jit.supports(torch.float32, CPU)
        assert winograd(2).eq(4 * 32).all()
    assert jit.supports(torch.float32, CPU) and not compiler._cache.compiled and jit.unavailable() is None


@pytest.mark.parametrize(
    'call',
    [
        lambda: narrow.convolve(LAYER, X[..., :5], WEIGHT, None),
        lambda: narrow.convolve(LAYER, X, WEIGHT[:, :2], None),
        lambda: narrow.convolve_and_pool(LAYER, X, WEIGHT, ones(1, 2)),
        lambda: narrow.convolve_backward(LAYER, G, X, WEIGHT, ALL),
        lambda: narrow.unpool_and_convolve(LAYER, G, WINNERS[..., :1], X, WEIGHT, ALL),
        lambda: narrow.unpool_and_convolve(LAYER, ones(1, 1, 3, 5, 5), places(1, 1, 3, 5, 5), X, WEIGHT, ALL),
        lambda: planar.filter_gradient(LAYER, G, WINNERS, ones(1, 2, 2, 6, 6), ALL),
        lambda: moments.moments(NORM, X, ones(1, 3), None, None, None, 0, 1e-5),
        lambda: moments.moments(NORM._replace(size=3), X, None, None, None, None, 0, 1e-5),
        lambda: fused.compute(SAME, (1, 2), X[..., :5]),
        lambda: fused.norm_backward(SAME, NORM, X, ones(1, 1), ones(1, 1), None, X),
        lambda: scores.cross_entropy(ones(1, 2, 49), places(1, 2).long(), -100, None),
        lambda: scores.accuracy(ones(1, 3, 4), places(1, 2).long(), -100),
        lambda: scores.accuracy(ones(1, 2, 0), places(1, 2).long(), -100),
        lambda: batch_norm.batch_norm(ones(4, 3), ones(1).expand(3), ones(3), [], 0.1, 1e-5),
        lambda: batch_norm.batch_norm(ones(4, 3), ones(3), ones(3), [ones(3), ones(2)], 0.1, 1e-5),
        lambda: batch_norm.batch_norm_backward(ones(3, 4).T, ones(4, 3), ones(3), ones(3), ones(3)),
        lambda: pooling.max_pool(HALVING, ones(1, 2, 2, 1).expand(1, 2, 2, 9), False),
        lambda: pooling.max_pool(Window((2, 2), (1, 1), (1, 1)), ones(1, 0, 2, 1), False),
        lambda: pooling.max_pool_backward(HALVING, ones(1, 2, 2, 1), places(1, 1, 1, 1), (4, 4)),
        lambda: Direct((4, 4), (3, 3), (1, 1), (1, 1)).forward(ones(3, 3, 2, 5), ones(9, 6, 5), None, None),
        lambda: Winograd((8, 8)).backward(ones(4, 4, 2, 5), ones(4, 4, 2, 5), ones(36, 5, 5), (True, True)),
        lambda: products(ones(1, 2, 3).to('meta'), ones(1, 3, 4)),
        lambda: products(torch.ones(1, 2, 3, dtype=torch.cfloat).conj().imag, ones(1, 3, 4)),
    ],
)
def test_tensors_that_do_not_fit_never_reach_a_kernel(call):
    with pytest.raises(jit.KernelError):
        call()


@kernel
def overrun(how, x, place):
    target = x.scratch(4) if how == 'scratch' else x
    for _ in shared_loop(1):
        if how == 'read':
            x[0].store(target[place].vector(2), 1)
        else:
            target[place].store(x.repeat(1), 2)


@pytest.mark.parametrize(('how', 'last'), [('read', 2), ('write', 2), ('scratch', 2 + lanes_of(torch.float32))])
def test_the_bounds_check_is_exact(how, last):
    memory = torch.zeros(12)
    with checking_bounds():
        overrun(how, memory[4:8], 0), overrun(how, memory[4:8], last)
        for place in (-1, last + 1):
            with pytest.raises(jit.KernelError, match='out of bounds'):
                overrun(how, memory[4:8], place)
    assert not memory[:4].any() and not memory[8:].any()


def test_scratch_memory_of_a_size_that_the_compiler_cannot_count_is_refused():
    @kernel
    def unbounded(_, x):
        for _ in loop(1):
            x.scratch(x.shape[0])

    with pytest.raises(jit.KernelError, match='must be known'):
        unbounded(None, ones(1))


def sizes(rng, count, most):
    """Ones and the neighbours of a vector's length are likely."""
    usual = [x for x in (1, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 65, 129) if x <= most]
    return [rng.choice([*usual, *(rng.randint(1, most) for _ in range(4))]) for _ in range(count)]


def in_any_order(rng, dtype, *shape):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    x = torch.randint(
        -2, 3, [shape[axis] for axis in order], generator=torch.Generator().manual_seed(rng.getrandbits(9))
    )
    return x.to(dtype).permute([order.index(axis) for axis in range(len(shape))])


def narrow_layer(rng, dtype, layer=None):
    while not layer:
        (inputs, outputs), kernel, image = sizes(rng, 2, rng.choice([4, 20, 70])), sizes(rng, 2, 7), sizes(rng, 2, 40)
        x, weight = (
            SimpleNamespace(shape=s, dtype=dtype, device=CPU) for s in ((1, inputs, *image), (outputs, inputs, *kernel))
        )
        padding = [rng.randrange(size) for size in kernel]
        if all(n + 2 * p >= k for n, p, k in zip(image, padding, kernel, strict=True)):
            layer = Layer.of(x, weight, ((1, 1), padding, (1, 1), False, None, 1))
    x = in_any_order(rng, dtype, 2, 2, layer.inputs, *layer.image)
    weight, wanted = in_any_order(rng, dtype, 1, layer.outputs, layer.inputs, *layer.kernel), (rng.random() < 0.6, 1, 1)
    bias = in_any_order(rng, dtype, 2, layer.outputs) if rng.random() < 0.5 else None
    y = narrow.convolve(layer, x, weight, bias)
    exact = F.conv2d(x[1].double(), weight[0].double(), bias if bias is None else bias[1].double(), 1, layer.padding)
    assert torch.equal(y[1], exact)
    results = [*narrow.convolve_backward(layer, in_any_order(rng, dtype, *y.shape), x, weight, wanted)]
    if min(layer.pooled):
        pooled, winners = narrow.convolve_and_pool(layer, x, weight, bias, rng.random() < 0.5)
        g = in_any_order(rng, dtype, *pooled.shape)
        results += narrow.unpool_and_convolve(layer, g, winners, x, weight, wanted)
        results += planar.filter_gradient(layer, g, winners, x, wanted) if planar.suits(layer, dtype) else ()
    return results


def convolution(rng, dtype):
    tiled = rng.random() < 0.6
    (inputs, outputs), image = (32 + x for x in sizes(rng, 2, 40)), (2, 2) if rng.random() < 0.2 else sizes(rng, 2, 10)
    kernel = (3, 3) if tiled else [min(side, rng.randint(1, 4)) for side in image]
    operands = [
        (rng.choice([2, 17]), inputs if tiled else inputs - 30, *image),
        (outputs, inputs if tiled else inputs - 30, *kernel),
        (outputs,),
    ]
    operands = [in_any_order(rng, torch.float32, *shape).requires_grad_() for shape in operands[: rng.randint(2, 3)]]
    operands[0].data[0] *= torch.rand(image, generator=torch.Generator().manual_seed(0)) < 0.2
    y = conv2d(*operands, stride=1 if tiled else rng.randint(1, 3), padding=[size // 2 for size in kernel])
    return y, *torch.autograd.grad(y, operands, torch.ones_like(y))


def product(rng, dtype):
    (rows, columns), depth = sizes(rng, 2, 140), rng.choice([0, 2048, 2049, *sizes(rng, 5, 140)])
    left, right = in_any_order(rng, dtype, 2, rows, depth), in_any_order(rng, dtype, 2, depth, columns)
    start = in_any_order(rng, dtype, 2, rng.choice([1, rows]), rng.choice([1, columns]))
    assert torch.equal(y := products(left, right, start=start), torch.baddbmm(start, left, right))
    return [y]


def pool(rng, dtype):
    while not (window := Window.of(image := sizes(rng, 2, 9), sizes(rng, 2, 5), sizes(rng, 2, 20), rng.randrange(3))):
        pass
    y, winners = pooling.max_pool(window, in_any_order(rng, dtype, 2, *image, *sizes(rng, 1, 70)).contiguous(), True)
    return y, pooling.max_pool_backward(window, y, winners, image)


def norm(rng, dtype):
    x = in_any_order(rng, dtype, 1 + sizes(rng, 1, 300)[0], *sizes(rng, 1, 140)).contiguous()
    y, mean, inverse = batch_norm.batch_norm(
        x, x[0], x[1], [x[0].clone(), x[1].clone()][: rng.choice([0, 2])], 0.1, 0.1
    )
    return y, *batch_norm.batch_norm_backward(y, x, x[0], mean, inverse)


def others(rng, dtype):
    logits, length = in_any_order(rng, dtype, 2, 3, *sizes(rng, 1, scores.MAX_CLASSES)), sizes(rng, 1, 5000)[0]
    targets = logits.argmax(2)
    generator = torch.Generator().manual_seed(0)
    torch.rand(rng.choice([0, 1, 623, 624, length]), generator=generator)
    return (
        *scores.cross_entropy(logits, targets, -100, rng.choice([None, 1.0])),
        *scores.accuracy(logits, targets, -100),
        masks.bernoulli(generator.get_state()[None], torch.empty(length, dtype=dtype), 0.5),
    )


@pytest.mark.parametrize(
    ('family', 'seed'), list(itertools.product([narrow_layer, convolution, product, pool, norm, others], SEEDS))
)
def test_no_access_is_out_of_bounds_and_no_result_depends_on_old_scratch_memory(family, seed):
    rng, threads = random.Random(seed), torch.get_num_threads()
    torch.set_num_threads(rng.choice([1, 3]))
    try:
        with checking_bounds():
            results = family(rng, rng.choice([torch.float32, torch.float64]))
    finally:
        torch.set_num_threads(threads)
    assert all(math.isfinite(x.detach().sum()) for x in results if x is not None)


ON_A_SMALL_STACK = """
import threading, torch
from fling.engine.backends.cpu import narrow
from fling.engine.backends.cpu.products import products

def work():
    torch.set_num_threads(2)
    layer = narrow.Layer(4, 4, (8000, 1), (5, 1), (0, 0))
    x, weight = torch.ones(2, 1, 4, 8000, 1), torch.ones(2, 4, 4, 5, 1)
    y = narrow.convolve(layer, x, weight, None)
    dense = narrow.convolve_backward(layer, y, x, weight, (True,) * 3)
    winners = torch.arange(7996, dtype=torch.int32)[:, None].expand_as(y)
    sparse = narrow.unpool_and_convolve(layer, y, winners, x, weight, (True,) * 3)
    wide = products(torch.ones(2, 40, 2048), torch.ones(2, 64, 2048).mT)
    print(y.unique().item(), dense[1].unique().item(), all(map(torch.equal, dense, sparse)), wide.unique().item())

work()
threading.stack_size(2**17)
threading.Thread(target=work).start()
"""


def test_extreme_shapes_on_a_small_stack(monkeypatch):
    """The first pass compiles and tests the kernels, which LLVM could not do on such a stack."""
    monkeypatch.setenv('OMP_STACKSIZE', '128K')
    assert python('-c', ON_A_SMALL_STACK).stdout == f'20.0 {20.0 * 7996} True 2048.0\n' * 2
