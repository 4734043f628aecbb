"""The compiled kernels against torch's operators. Small integers make every sum exact, and ties frequent."""

import contextlib
import functools
import mmap
import os
import subprocess
import sys
from ctypes import CDLL, c_size_t, c_void_p

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from fling import jit
from fling.engine.backends.cpu import masks, scores
from fling.engine.backends.cpu.batch_norm import batch_norm, batch_norm_backward
from fling.engine.backends.cpu.narrow import convolve, convolve_and_pool, convolve_backward, planar
from fling.engine.backends.cpu.narrow.layer import Layer
from fling.engine.backends.cpu.narrow.sparse import unpool_and_convolve
from fling.engine.backends.cpu.pooling import Window, max_pool, max_pool_backward
from fling.engine.backends.cpu.products import add_to_rows, products

pytestmark = pytest.mark.skipif(
    not jit.supports(torch.float32, torch.device('cpu')), reason='there are no kernels here'
)

DTYPES, THREADS = st.sampled_from([torch.float32, torch.float64]), st.sampled_from([1, 3])


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def draw(*shape, dtype=torch.float32):
    """The tensor ends where the process's memory does, so a kernel that reads past it crashes."""
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    room = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    assert CDLL(None).mprotect(c_void_p(memory.data_ptr() + room), c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[room - values.nbytes : room].view(dtype).view(shape).copy_(values)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@examples(30)
@given(st.integers(1, 23), st.integers(1, 40), st.integers(1, 90), st.tuples(*[st.booleans()] * 3), DTYPES, THREADS)
@example(12, 2100, 20, (False, True, False), torch.float32, 1)
@example(40, 2100, 20, (False, True, False), torch.float32, 1)
@example(7, 70, 5, (False, True, False), torch.float64, 3)
def test_products(rows, depth, columns, flags, dtype, count):
    left = draw(3, depth, rows, dtype=dtype).mT if flags[0] else draw(3, rows, depth, dtype=dtype)
    right = draw(3, columns, depth, dtype=dtype).mT if flags[1] else draw(3, depth, columns, dtype=dtype)
    start = draw(3, rows if flags[2] else 1, columns, dtype=dtype)
    expected = torch.baddbmm(start, left, right, beta=3, alpha=-2)
    with threads(count):
        ours = products(left, right, out=start if flags[2] else None, start=start, alpha=-2, beta=3)
    assert torch.equal(ours, expected)


def test_rows_added_at_their_places():
    total, rows, places = draw(2, 5, 21), draw(2, 3, 21), torch.tensor([[4, 0, 4], [1, 2, 3]])
    expected = torch.stack(
        [x.index_add(0, at, more, alpha=-2) for x, at, more in zip(total, places, rows, strict=True)]
    )
    add_to_rows(total, places, rows, -2)
    assert torch.equal(total, expected)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_scores(dtype):
    logits, targets = 40 * draw(4, 5, 6, dtype=dtype).mT, torch.tensor([0, 4, -100, 2, 1, 3]).repeat(4, 1)
    logits[1, 0, 1:3], logits[2, 1, 0], targets[3] = torch.nan, -torch.inf, -100
    loss, gradient = scores.cross_entropy(logits, targets, -100, 0.5)
    for client, (x, y) in enumerate(zip(logits.clone().requires_grad_(), targets, strict=True)):
        expected = F.cross_entropy(x, y), *torch.autograd.grad(0.5 * F.cross_entropy(x, y), x)
        torch.testing.assert_close((loss[client], gradient[client]), expected, equal_nan=True)
    for guesses in (targets, logits.argmax(2)):
        counts = (guesses != -100).sum(1)
        expected = (logits.argmax(2) == guesses).double().sum(1) / counts, counts
        torch.testing.assert_close(scores.accuracy(logits, guesses, -100), expected, rtol=0, atol=0, equal_nan=True)
    for stray in (-1, 5):
        with pytest.raises(IndexError):
            scores.cross_entropy(logits, torch.full_like(targets, stray), -100, None)


@examples(25)
@given(st.integers(0, 1300), st.integers(1, 700), st.floats(0, 1), DTYPES, THREADS)
@example(0, 312, 0.5, torch.float32, 1)
@example(1, 312, 0.5, torch.float32, 1)
@example(623, 1, 0.5, torch.float32, 1)
def test_masks_are_torchs_and_leave_its_generator_where_it_would_be(before, entries, p, dtype, count):
    """Each mask is compared with NumPy's Mersenne Twister, so this also holds where torch's own comes from MKL."""
    generators, like = [torch.Generator().manual_seed(seed) for seed in (3, 4)], torch.empty(entries, dtype=dtype)
    for generator in generators:
        torch.rand(before, generator=generator)
    states = torch.stack([generator.get_state() for generator in generators])
    with threads(count):
        ours = masks.bernoulli(states, like, p, 2.5)
    for seed, generator, mask, state in zip((3, 4), generators, ours, states, strict=True):
        words = np.random.RandomState(seed).randint(2**32, size=before + 2 * entries, dtype=np.uint32)[before:].tolist()
        pairs = zip(words[::2], words[1::2], strict=True)
        assert mask.tolist() == [2.5 * ((high << 32 | low) % 2**53 / 2**53 < p) for high, low in pairs]
        torch.rand(2 * entries, generator=generator)
        assert torch.equal(state, generator.get_state())


def test_the_second_word_of_a_draw_decides_a_tie():
    generator = torch.Generator().manual_seed(0)
    state, draws = generator.get_state(), torch.rand(40, dtype=torch.float64, generator=generator)
    for p in (float(draw + step) for draw in draws for step in (0, 2**-53, -(2**-23), 2**-23)):
        assert torch.equal(masks.bernoulli(state[None].clone(), draws, p)[0], (draws < p).double())


@pytest.mark.parametrize('inplace', [False, True])
@pytest.mark.parametrize('p', [0.1, 0.3, 0.5])
def test_dropout_has_torchs_bits_in_any_layout(p, inplace):
    x, results = torch.randn(9, 11, 13, 17).permute(2, 3, 0, 1), []
    for function in (F.dropout, functools.partial(masks.dropout, F.dropout, False)):
        torch.manual_seed(1)
        results.append([function(x.clone(), p, True, inplace), torch.rand(3)])
    torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)


def test_products_that_do_not_fit_are_refused():
    with pytest.raises(jit.KernelError, match='cannot multiply'):
        products(draw(2, 3, 4), draw(2, 5, 6))


@examples(10)
@given(st.builds(Window, pairs(1, 4), pairs(1, 3), pairs(0, 2)), pairs(1, 7), st.integers(1, 40), THREADS)
@example(Window((3, 3), (2, 2), (1, 1)), (6, 5), 19, 1)
def test_max_pool(window, image, channels, count):
    assume(Window.of(image, *window))
    x = draw(2, *image, channels)
    x[0, 0, -1, 0], x[1, -1, 0] = torch.nan, -torch.inf
    planes = x.movedim(-1, 1).contiguous().requires_grad_()
    expected, places = F.max_pool2d(planes, *window, return_indices=True)
    with threads(count):
        y, winners = max_pool(window, x, with_winners=True)
        g = draw(*y.shape)
        dx = max_pool_backward(window, g, winners, image)
    theirs = expected, places.int(), *torch.autograd.grad(expected, planes, g.movedim(-1, 1))
    torch.testing.assert_close(
        [each.movedim(-1, 1) for each in (y, winners, dx)], theirs, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize('shape', [(2, 1), (300, 70), (1000, 64)])
def test_batch_norm_far_from_zero_and_on_any_number_of_threads(shape):
    x, g, weight, bias = 1000 + draw(*shape), draw(*shape).flip(0), draw(shape[1]), draw(shape[1]) + 1
    x[0], results = 1003, []
    for count in (1, 3):
        running = torch.ones(2, shape[1]).unbind()
        with threads(count):
            y, mean, inverse = batch_norm(x, weight, bias, running, 0.25, 0.5)
            results.append([y, *running, *batch_norm_backward(g, x, weight, mean, inverse)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    exact, running = [each.double().requires_grad_() for each in (x, weight, bias)], torch.ones(2, shape[1]).double()
    y = F.batch_norm(exact[0], *running, *exact[1:], True, 0.25, 0.5)
    expected = [y, *running, *torch.autograd.grad(y, exact, g.double())]
    torch.testing.assert_close(results[0], expected, rtol=1e-3, atol=1e-2, check_dtype=False)


LAYERS = st.tuples(st.integers(1, 19), st.integers(1, 19), pairs(1, 15), pairs(1, 5), pairs(0, 2)).map(
    lambda sizes: Layer(*sizes)
)


@examples(int(os.environ.get('FLING_KERNEL_EXAMPLES', 5)))
@given(LAYERS, st.booleans(), st.booleans(), st.sampled_from([(3, 3), (1, 3), (3, 1)]), DTYPES, THREADS)
@example(Layer(1, 6, (28, 28), (5, 5), (0, 0)), False, False, (3, 3), torch.float32, 1)
@example(Layer(6, 16, (12, 12), (5, 5), (0, 0)), True, True, (3, 3), torch.float32, 3)
@example(Layer(6, 16, (12, 12), (5, 5), (0, 0)), True, False, (3, 3), torch.float32, 1)
@example(Layer(3, 3, (7, 5), (3, 2), (1, 1)), True, False, (1, 3), torch.float32, 1)
def test_narrow_layers(layer, input_gradient, channels_last, clients, dtype, count):
    """``clients`` has those of the images and of the weights."""
    assume(min(layer.result) >= 2 and all(pad < size for pad, size in zip(layer.padding, layer.kernel, strict=True)))
    x = draw(clients[0], 2, *layer.image, layer.inputs, dtype=dtype).movedim(-1, 2)
    x, wanted = x if channels_last else draw(*x.shape, dtype=dtype), (input_gradient, True, True)
    weight = draw(clients[1], layer.outputs, layer.inputs, *layer.kernel, dtype=dtype)
    bias = draw(clients[1], layer.outputs, dtype=dtype)
    with threads(count):
        y, (pooled, winners) = convolve(layer, x, weight, bias), convolve_and_pool(layer, x, weight, bias)
        slopes = draw(*y.shape, dtype=dtype), draw(*pooled.shape, dtype=dtype)
        dense = convolve_backward(layer, slopes[0], x, weight, wanted)
        sparse = unpool_and_convolve(layer, slopes[1], winners, x, weight, wanted)
        positive, alive = convolve_and_pool(layer, x, weight, bias, relu=True)
        masked = unpool_and_convolve(layer, slopes[1], alive, x, weight, wanted)
        by_sheets = planar.filter_gradient(layer, slopes[1], alive, x, wanted)
        assert all(map(torch.equal, planar.convolve_and_pool(layer, True, x, weight, bias), (positive, alive)))
    assert torch.equal(positive, pooled.relu())
    assert (dense[0] is not None) == (sparse[0] is not None) == input_gradient
    for client in range(3):
        own = [each[client % len(each)].double().requires_grad_() for each in (x, weight, bias)]
        whole = F.conv2d(*own, padding=layer.padding)
        halved, places = F.max_pool2d(whole, 2, return_indices=True)
        assert all(map(torch.equal, (y[client], pooled[client], winners[client]), (whole, halved, places)))
        results = (whole, dense), (halved, sparse), (halved.relu(), masked), (halved.relu(), by_sheets)
        for result, gradients in results:
            g = slopes[result is not whole]
            expected = torch.autograd.grad(result, own, g[client].double(), retain_graph=True)
            assert all(a is None or torch.equal(a[client], b) for a, b in zip(gradients, expected, strict=True))


@pytest.mark.parametrize('bad', [torch.nan, torch.inf])
def test_scratch_memory_carries_nothing_to_the_next_client(bad):
    layer, results, wanted = Layer(3, 3, (7, 5), (3, 2), (1, 1)), [], (True, True, True)
    x, weight, g, whole = draw(2, 2, 3, 7, 5), draw(2, 3, 3, 3, 2), draw(2, 2, 3, 3, 3), draw(2, 2, 3, 7, 6)
    for _ in range(2):
        with threads(1):
            pooled, winners = convolve_and_pool(layer, x, weight, weight[:, :, 0, 0, 0])
            sparse = unpool_and_convolve(layer, g, winners, x, weight, wanted)
            sparse += planar.filter_gradient(layer, g, winners, x, wanted)[1:]
            results.append([pooled, *sparse, *convolve_backward(layer, whole, x, weight, wanted)])
        for each in (x, weight, g, whole):
            each[0] = bad
    for clean, beside in zip(*results, strict=True):
        assert torch.equal(clean[1], beside[1]) and not beside[0].isfinite().all()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != 'AVX512', reason='the tests above are that')
def test_the_same_with_half_the_lanes_and_registers():
    environment = {**os.environ, 'ATEN_CPU_CAPABILITY': 'avx2', 'FLING_KERNEL_EXAMPLES': '1'}
    subprocess.run(
        [sys.executable, '-m', 'pytest', '-xq', '-k', 'not the_same_with', __file__], env=environment, check=True
    )


def test_the_same_with_the_vectors_of_neon():
    options = '-xq', '-p', 'neon_vectors', '-k', 'not the_same_with'
    subprocess.run(
        [sys.executable, '-m', 'pytest', *options, __file__],
        env=os.environ | {'FLING_KERNEL_EXAMPLES': '1'},
        check=True,
    )
