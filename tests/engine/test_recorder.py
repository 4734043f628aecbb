"""What the recorder admits replays as plain PyTorch would run it, and the rest is refused with a reason."""

import collections
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine.replaying import CPU, assert_replays, random_clients, record, replay, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fling.engine.cohort.program import Program
from fling.engine.cohort.recorder import Recorder
from fling.engine.plan import Unsupported


class Tagged(torch.Tensor):
    pass


class ReadsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * grad.tolist()[0][0]


LIBRARY = torch.library.Library('fling_test', 'DEF')
LIBRARY.define('halve(Tensor x) -> Tensor')
LIBRARY.impl('halve', lambda x: x / 2, 'CPU')
OUTSIDE = torch.zeros(4, 4, dtype=torch.float64)
LEARNED = torch.ones(4, dtype=torch.float64, requires_grad=True)
ARRAY = np.zeros((4, 4))


def shift_in_place(x):
    x[:, 1:] += x[:, :-1]
    return x


def write_after_numpy(x):
    own = torch.zeros(4, 4, dtype=torch.float64)
    array = own.numpy()
    own.copy_(x)
    return x * array[0, 0]


def write_as_integers(x):
    x.view(torch.int64)[0] = 0
    return x


def replace_outside_data(x):
    OUTSIDE.data = x
    return x


def catch_failure(x):
    try:
        return torch.linalg.cholesky(x - 9 * torch.eye(4))
    except RuntimeError:
        return x


def connectionist_loss(x):
    lengths = x.argmax(1)[:2].int() % 2 + 1
    logs = x.view(4, 2, 2).log_softmax(2)
    return F.ctc_loss(logs, torch.ones(2, 2, dtype=torch.int64), (4, 4), lengths)


def quantized(x):
    with warnings.catch_warnings(action='ignore'):
        return torch.quantize_per_tensor(x.float(), 0.1, 0, torch.qint8).dequantize()


REFUSED = {
    'complex': (lambda x: torch.fft.irfft(torch.fft.rfft(x)), 'complex'),
    'conjugate bit': (lambda x: x * torch.ones(4, dtype=torch.complex128).conj().imag, 'complex'),
    'negative bit': (lambda x: x * torch._neg_view(x), 'negative bit'),
    'quantized': (quantized, 'quantized'),
    'sparse result': (lambda x: x.to_sparse().to_dense(), 'sparse'),
    'sparse constant': (lambda x: torch.eye(4).double().to_sparse() @ x, 'sparse'),
    'subclass': (lambda x: x.as_subclass(Tagged) * 2, 'Tagged'),
    'zeros without memory': (lambda x: x + torch._efficientzerotensor(4), 'no memory'),
    'outside parameter': (lambda x: x * LEARNED, 'requires a gradient'),
    'outside parameter, detached': (lambda x: x * LEARNED.detach(), 'requires a gradient'),
    'outside parameter as the result': (lambda x: LEARNED, 'requires a gradient'),
    'overlapping operands': (shift_in_place, 'overlap'),
    'overlapping entries': (lambda x: x.unfold(1, 2, 1).mul_(2), 'overlap'),
    'two types': (write_as_integers, 'two types'),
    'outside tensor': (lambda x: OUTSIDE.add_(x), 'writes to a tensor'),
    'outside shape': (lambda x: x + OUTSIDE.t_(), 'writes to a tensor'),
    'outside data': (replace_outside_data, 'outlives'),
    'outside array': (lambda x: torch.from_numpy(ARRAY).add_(x), 'writes to a tensor'),
    'own array': (write_after_numpy, 'writes to a tensor'),
    'custom operator': (lambda x: torch.ops.fling_test.halve(x), "ATen's"),
    'custom operator on constants': (lambda x: x * torch.ops.fling_test.halve(OUTSIDE), "ATen's"),
    'undeclared write': (lambda x: torch.batch_norm_update_stats(x, x[0] * 1, x[1] * 1, 0.1)[0], 'declaring'),
    'memory behind a view': (lambda x: torch.as_strided_copy(x[1], (4,), (1,), 0), 'memory behind'),
    'caught error': (catch_failure, 'raised'),
    'stride': (lambda x: x * x.stride(0), 'stride'),
    'is_contiguous': (lambda x: x * x.is_contiguous(), 'is_contiguous'),
    'data_ptr': (lambda x: x * (x.data_ptr() % 7), 'data_ptr'),
    'storage': (lambda x: x * x.untyped_storage()[0], 'untyped_storage'),
    'storage_offset': (lambda x: x * x.storage_offset(), 'storage_offset'),
    'version': (lambda x: x * x._version, '_version'),
    'text': (lambda x: x * len(str(x)), '__repr__'),
    'array': (lambda x: x * np.asarray(x)[0, 0], '__array__'),
    'dlpack': (lambda x: x * np.from_dlpack(x)[0, 0], '__dlpack'),
    'apply_': (lambda x: x.apply_(abs), 'apply_'),
    'tensor_split': (lambda x: x.tensor_split(x.argmax(1)[:1])[0].sum(), 'sizes'),
    'tensor_split by keyword': (lambda x: x.tensor_split(tensor_indices_or_sections=x.argmax(1)[:1])[0].sum(), 'sizes'),
    'ctc_loss': (connectionist_loss, 'sizes'),
    'list as an index': (lambda x: x[[x[0].argmax(), x[1].argmax()], 0], 'torch.stack'),
    'tuple as an index': (lambda x: x[0, (x[0].argmax(), x[1].argmax())], 'torch.stack'),
    'list by keyword': (lambda x: torch.tensor(data=[x.sum()]), 'torch.stack'),
    'nested list': (lambda x: torch.as_tensor([[x.sum()], [x.max()]]), 'torch.stack'),
    'list for new_tensor': (lambda x: x.new_tensor([x.sum()]), 'torch.stack'),
    'list for new': (lambda x: x.new([x.sum()]), 'torch.stack'),
    'list for a legacy constructor': (lambda x: torch.DoubleTensor([x.sum()]), 'value'),
    'deque': (lambda x: torch.tensor(collections.deque([x.sum()])), 'deque'),
    'size from a tensor': (lambda x: torch.zeros(x.argmax() + 1).sum(), 'Python value'),
    'slice from a tensor': (lambda x: x[: x[0].argmax()].sum(), 'Python value'),
    'read in a backward pass': (with_gradients(lambda x: ReadsItsGradient.apply(x).square()), 'tolist'),
    'hook on a leaf': (lambda x: x.requires_grad_().register_hook(torch.neg) and x, 'hook'),
    'untracked views': (lambda x: x.unsafe_chunk(2)[0].zero_(), 'unsafe_chunk'),
}


@pytest.mark.parametrize('name', REFUSED)
def test_what_a_graph_cannot_describe_is_refused(name):
    function, words = REFUSED[name]
    with pytest.raises(Unsupported, match=f'^the step .*{words}'):
        record(lambda x: [function(x)], random_clients((4, 4))[0])
    assert not OUTSIDE.any() and OUTSIDE.stride() == (4, 1) and not ARRAY.any()


@pytest.mark.parametrize('example', [torch.ones(2, dtype=torch.complex64), torch.ones(2).as_subclass(Tagged)])
def test_such_an_input_is_refused(example):
    with pytest.raises(Unsupported, match='^the step uses'):
        Recorder(CPU).add_input(('context', 'x'), example)


def flash_attention(x):
    q = x.view(1, 2, 4, 2).transpose(2, 3).contiguous()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, q, q)


def hooked(x):
    hidden = x.tanh()
    hidden.register_hook(lambda grad: grad * grad.sum())
    return hidden * x


def questions(x):
    answers = len(x), x.size(1), x.dim(), x.numel(), x.is_floating_point(), x.is_cuda, x.dtype.itemsize
    return x * sum(answers) + OUTSIDE.type_as(x).view_as(x).to(x) + x.new_tensor([2.0]) + x.new_ones(x.shape)


DIFFERENTIATED = {
    'slogdet of a copied transpose': lambda x: torch.slogdet(x.T.contiguous())[1],
    'slogdet of a transpose': lambda x: torch.slogdet(x.T)[1],
    'solve': lambda x: torch.linalg.solve(x.T.contiguous(), x[0]),
    'flash attention': flash_attention,
    'trace': lambda x: x / torch.trace(x.T @ x),
    'roll of a number': lambda x: x * x.sum().roll(1),
    'dropout after a copy': lambda x: F.dropout(x.T.contiguous(), 0.5),
    'dropout of a transpose': lambda x: F.dropout(x.T, 0.5),
    'large dropout after a copy': lambda x: F.dropout(x.repeat(16, 16).T.contiguous(), 0.5),
    'large dropout of a transpose': lambda x: F.dropout(x.repeat(16, 16).T, 0.5),
    'noise like a transpose': lambda x: x.T * torch.randn_like(x.T),
    'noise into a copy': lambda x: x * x.detach().T.clone(memory_format=torch.contiguous_format).normal_(),
    'noise into every other column': lambda x: x * x.detach().repeat(2, 2)[:, ::2].normal_()[:4],
    'large mask into a slice': lambda x: x * x.detach().repeat(32, 32).T[:, ::2].bernoulli_(0.5)[:4, :4],
    'bernoulli of a copy': lambda x: x * torch.bernoulli(x.detach().T.contiguous().sigmoid()),
    'comparison in place': lambda x: x * (x.detach().clone().gt_(0) - x.detach().clone().lt_(x.T)),
    'wider operand in place': lambda x: x * x.detach().int().mul_(x.detach().long() + 2**32),
    'columns that do not overlap': lambda x: (y := x * 1, y[:, 0].add_(y[:, 1]))[0],
    'hook on an activation': hooked,
    'checkpoint': lambda x: checkpoint(lambda y: (y @ y).tanh(), x, use_reentrant=False, preserve_rng_state=False),
    'torch.func': lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().prod()))(x),
    'questions': questions,
}


@pytest.mark.parametrize('name', DIFFERENTIATED)
def test_a_replay_is_what_each_client_would_compute(name):
    assert_replays(with_gradients(DIFFERENTIATED[name]), random_clients((4, 4)))


def write_through_flatten(x):
    x.flatten()[0] = 7
    return [x, torch.rand_like(x)]


@pytest.mark.parametrize('view', [lambda x: x, torch.t, lambda x: x[:, :2], lambda x: x[:1].expand(4, 4)])
def test_an_input_keeps_its_strides(view):
    clients = [[view(x)] for (x,) in random_clients((4, 4))]
    assert Recorder(CPU).add_input(('x',), clients[0][0]).stride() == clients[0][0].stride()
    assert_replays(write_through_flatten, clients)


def test_a_check_that_only_another_client_fails_is_made():
    clients = [[torch.eye(2) * sign] for sign in (1, -1)]
    program = Program(record(lambda x: [torch.linalg.cholesky(x)], clients[0]), split=False)
    with pytest.raises(torch.linalg.LinAlgError):
        replay(program, clients)


@pytest.mark.parametrize(
    'use', [lambda x, c: x * c, lambda x, c: x.clamp(min=c), lambda x, c: x * torch.tensor([c], dtype=torch.float64)]
)
def test_graphs_are_the_same_only_bit_for_bit(use):
    def graph(constant):
        return record(lambda x: [use(x, constant)], [torch.ones(2)])

    assert graph(float('nan')).same_as(graph(float('nan'))) and graph(0.5).same_as(graph(0.5))
    assert not graph(0.0).same_as(graph(-0.0))


def test_graphs_tell_the_types_of_scalars_apart():
    graphs = [record(lambda x, c=constant: [x * c], [torch.ones(2)]) for constant in (1, 1.0, True)]
    assert [[one.same_as(other) for other in graphs] for one in graphs] == np.eye(3, dtype=bool).tolist()


@pytest.mark.parametrize('training', [False, True])
def test_a_fused_recurrent_layer_replays(training):
    def last_output(x, *weights):
        start = x.new_zeros(1, 2, 4)
        return torch.lstm(x, (start, start), weights, True, 1, 0.0, training, False, True)[0][:, -1]

    function = with_gradients(last_output) if training else torch.no_grad()(lambda *tensors: [last_output(*tensors)])
    assert_replays(function, random_clients((2, 3, 5), (16, 5), (16, 4), (16,), (16,), dtype=torch.float32), 1e-5)
