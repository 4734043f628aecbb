"""The kernels against torch's own convolution in float64."""

import contextlib
import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fling.engine.backends.cpu import FastKernels, batch_norm, fast_builtin_models, suits
from fling.engine.backends.cpu.convolution import conv2d
from fling.engine.backends.cpu.layouts import laid_out
from fling.engine.backends.cpu.matmul import matmul
from fling.engine.backends.cpu.recurrent import layers as recurrent
from fling.jit.compiler import checking_bounds
from fling.model import get_model

pytestmark = [
    pytest.mark.skipif(not suits([torch.empty(64, 64, 3, 3)]), reason='there are no kernels here'),
    pytest.mark.filterwarnings("ignore:Using padding='same' with even"),
]

GEOMETRIES = {
    'stem': ((8, 3, 12, 12), (32, 3, 7, 7), {'stride': 2, 'padding': 3}),
    'uneven stem': ((5, 4, 6, 11), (33, 4, 2, 5), {'stride': (1, 3), 'padding': (1, 0)}),
    'stem wider than the map': ((3, 3, 4, 2), (32, 3, 3, 5), {'padding': (0, 2)}),
    'one channel': ((8, 1, 6, 6), (1, 1, 3, 3), {}),
    'short rows': ((8, 64, 4, 4), (35, 64, 3, 3), {'stride': 2, 'padding': 1}),
    'short rows, odd batch': ((9, 64, 4, 4), (35, 64, 3, 3), {'stride': 2, 'padding': 1}),
    'unequal sides': ((10, 64, 3, 4), (35, 64, 2, 3), {'stride': (1, 2), 'padding': (0, 1)}),
    'kernel larger than the map': ((8, 64, 1, 2), (32, 64, 5, 3), {'padding': (2, 1)}),
    'long rows': ((8, 2, 3, 20), (4, 2, 3, 3), {}),
    'small batch': ((1, 64, 2, 2), (35, 64, 3, 3), {'padding': 1}),
    'blocks of pixels': ((40, 80, 9, 9), (64, 80, 2, 2), {}),
    'winograd in bands': ((48, 32, 9, 13), (33, 32, 3, 3), {'padding': 1}),
    'winograd 2': ((17, 64, 2, 2), (65, 64, 3, 3), {'padding': 1}),
    'winograd 4': ((48, 65, 4, 4), (64, 65, 3, 3), {'padding': 1}),
    'winograd 7': ((12, 64, 7, 7), (66, 64, 3, 3), {'padding': 1}),
    'winograd 8': ((13, 64, 8, 8), (64, 64, 3, 3), {'padding': 1}),
    'one pixel': ((8, 64, 1, 1), (35, 64, 3, 3), {'padding': 1}),
    'one position': ((8, 64, 2, 2), (35, 64, 3, 3), {'stride': 2, 'padding': 1}),
    'pixels left over': ((8, 64, 5, 3), (35, 64, 3, 3), {'stride': 3}),
    'shortcut': ((8, 64, 5, 4), (35, 64, 1, 1), {'stride': 2}),
    'padded shortcut': ((8, 64, 2, 2), (35, 64, 1, 1), {'stride': 2, 'padding': 1}),
    'groups': ((8, 64, 2, 2), (32, 32, 3, 3), {'padding': 1, 'groups': 2}),
    'depthwise': ((5, 83, 6, 7), (83, 1, 3, 3), {'padding': 1, 'groups': 83}),
    'depthwise, strided': ((3, 16, 8, 5), (16, 1, 5, 3), {'stride': (2, 3), 'padding': (2, 0), 'groups': 16}),
    'depthwise on one pixel': ((4, 96, 1, 1), (96, 1, 3, 3), {'padding': 1, 'groups': 96}),
    'two filters for each channel': ((4, 16, 3, 3), (32, 1, 3, 3), {'groups': 16}),
    'dilation': ((8, 64, 2, 2), (35, 64, 3, 3), {'padding': 2, 'dilation': 2}),
    'same': ((8, 64, 2, 2), (35, 64, 3, 3), {'padding': 'same'}),
    'same, with an even kernel': ((8, 64, 3, 3), (35, 64, 2, 3), {'padding': 'same'}),
    'uneven dilation': ((4, 3, 7, 9), (32, 3, 3, 2), {'padding': (4, 1), 'dilation': (2, 3), 'stride': (2, 1)}),
    'dilation beyond the map': ((4, 32, 1, 1), (32, 32, 2, 2), {'padding': 2, 'dilation': 3}),
    'depthwise, dilated': ((3, 16, 6, 5), (16, 1, 3, 3), {'padding': 'same', 'dilation': 2, 'groups': 16}),
    'no batch axis': ((64, 2, 2), (35, 64, 3, 3), {'padding': 1}),
}


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_near(ours, exact, tolerance=1e-5):
    assert ours.shape == exact.shape
    assert (ours.double() - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize(('name', 'biased'), list(itertools.product(GEOMETRIES, (False, True))))
def test_values_and_two_derivatives(name, biased):
    image, kernel, options = GEOMETRIES[name]

    def derive(function, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in draw(image, kernel, kernel[:1])[: 2 + biased]]
        y = function(*inputs, **options).mul_(2)
        first = torch.autograd.grad(y.square().sum(), inputs, retain_graph=True)
        again = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().sum() for g in again), inputs)

    ours = derive(conv2d, torch.float32)
    for value, exact in zip(ours, derive(F.conv2d, torch.float64), strict=True):
        assert_near(value, exact)
    assert all(gradient.is_contiguous() for gradient in ours[1 : 3 + biased])


@pytest.mark.parametrize('name', GEOMETRIES)
@pytest.mark.parametrize('bfloat16', [False, True])
def test_no_gradient_at_changing_batch_sizes(name, bfloat16):
    image, kernel, options = GEOMETRIES[name]
    x, weight, bias = draw(image, kernel, kernel[:1])
    for batch in (x, x[:1], x[:2], x.repeat(2, 1, 1, 1), x) if len(image) == 4 else (x,):
        with torch.no_grad(), torch.autocast('cpu', enabled=bfloat16):
            ours = conv2d(batch, weight, bias, **options)
        assert ours.dtype == (torch.bfloat16 if bfloat16 else torch.float32)
        assert_near(
            ours, F.conv2d(batch.double(), weight.double(), bias.double(), **options), 0.02 if bfloat16 else 1e-5
        )


@pytest.mark.parametrize('name', [name for name in GEOMETRIES if 'stem' in name or 'depthwise' in name])
def test_a_first_layer_whose_input_takes_no_gradient(name):
    image, kernel, options = GEOMETRIES[name]

    def derive(function, dtype):
        x, *weights = (x.to(dtype) for x in draw(image, kernel, kernel[:1]))
        y = function(x, *(each.requires_grad_() for each in weights), **options)
        return y, *torch.autograd.grad(y.square().sum(), weights)

    with checking_bounds():
        ours = derive(conv2d, torch.float32)
    for value, exact in zip(ours, derive(F.conv2d, torch.float64), strict=True):
        assert_near(value, exact)


def test_a_batch_of_gradients():
    convolutions = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.GroupNorm(2, 32)
    model, (x, slopes) = (
        nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 512)),
        draw((16, 3, 14, 14), (2, 16, 512)),
    )

    def derive():
        return torch.autograd.grad(y, [model[0].weight, model[-1].weight], slopes, is_grads_batched=True)

    with FastKernels():
        y = model(x)
    ours, y = derive(), model(x)
    for value, expected in zip(ours, derive(), strict=True):
        assert_near(value, expected.double(), 1e-4)


@pytest.mark.parametrize(
    ('batch', 'units', 'options'),
    [
        (1, 5, {}),
        (7, 67, {'num_layers': 2, 'batch_first': True}),
        (16, 64, {'num_layers': 3, 'dropout': 0.3, 'bidirectional': True}),
        (3, 20, {'bias': False, 'bidirectional': True, 'batch_first': True}),
    ],
)
@pytest.mark.parametrize('twice', [False, True])
@pytest.mark.parametrize('kind', [nn.LSTM, nn.GRU])
def test_recurrent_layers(monkeypatch, kind, batch, units, options, twice):
    def results():
        torch.manual_seed(0)
        y, *last = tree_leaves(layer(x, state if kind is nn.LSTM else state[0]))
        wanted, loss = [x, *state, *layer.parameters()], y.sin().sum() + last[0].cos().sum() + last[-1].square().sum()
        gradients = torch.autograd.grad(loss, wanted, create_graph=twice)
        second = torch.autograd.grad(gradients[0].square().sum(), wanted) if twice else ()
        return y, *last, *gradients, *second, torch.rand(1)

    monkeypatch.setattr(recurrent, '_MIN_LSTM_WORK', 0)
    layer = kind(9, units, **options)
    states = [(layer.num_layers * (1 + layer.bidirectional), batch, units)] * (1 + (kind is nn.LSTM))
    x, *state = draw((batch, 6, 9) if layer.batch_first else (6, batch, 9), *states)
    x, state = (3 * x).requires_grad_(), tuple(each.requires_grad_() for each in state)
    expected = results()
    with checking_bounds(), FastKernels():
        found = results()
    assert 'Recurrence' in found[1].grad_fn.next_functions[0][0].next_functions[0][0].name()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert found[0].stride() == expected[0].stride()


def test_a_gru_without_gradients_or_on_a_packed_sequence():
    layer, (x,) = nn.GRU(9, 20, batch_first=True), draw((3, 6, 9))
    inputs = x, x[0], nn.utils.rnn.pack_padded_sequence(x, [6, 4, 1], batch_first=True)
    with torch.no_grad():
        expected = [layer(each)[1] for each in inputs]
        with FastKernels():
            torch.testing.assert_close([layer(each)[1] for each in inputs], expected)


LAYERS_OF_OTHER_RANKS = {
    'sequences': lambda: [nn.Conv1d(5, 32, 9), nn.BatchNorm1d(32), nn.ReLU(True), nn.MaxPool1d(2), nn.Dropout(0.2)],
    'causal': lambda: [nn.Conv1d(5, 33, 3, 1, 8, 4), nn.ReLU(True), nn.AvgPool1d(3, 2, 1, True, False)],
    'separable': lambda: [nn.Conv1d(5, 16, 1), nn.Conv1d(16, 16, 5, padding='same', groups=16), nn.GroupNorm(2, 16)],
    'global pool': lambda: [nn.Conv1d(5, 32, (4,), (2,)), nn.BatchNorm1d(32, affine=False), nn.MaxPool1d(9)],
    'dilated pool': lambda: [nn.Conv1d(5, 32, 2), nn.MaxPool1d(2, 3, 1, 2, ceil_mode=True), nn.InstanceNorm1d(32)],
    'few channels': lambda: [nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)],
    'volumes': lambda: [nn.Unflatten(2, (2, 2, 5)), nn.Conv3d(5, 8, 3, 1, 1), nn.BatchNorm3d(8), nn.ReLU(True)],
    'groups': lambda: [nn.Unflatten(2, (4, 5)), nn.Conv2d(5, 10, 3, groups=5), nn.BatchNorm2d(10), nn.Dropout(0.2)],
}


@pytest.mark.parametrize('name', LAYERS_OF_OTHER_RANKS)
@pytest.mark.parametrize('batch', [1, 4])
def test_sequences_volumes_and_channels_last_norms(name, batch):
    def results(model, x):
        torch.manual_seed(0)
        y = model(x.requires_grad_())
        loss = (y * draw(y.shape)[0]).sum() + y.square().sum()
        gradients = torch.autograd.grad(loss, [x, *model.parameters()])
        with torch.no_grad():
            return y, torch.cat([each.flatten() for each in gradients]), model.eval()(x), torch.rand(1)

    model, (x,) = nn.Sequential(*LAYERS_OF_OTHER_RANKS[name]()), draw((batch, 5, 20))
    expected = results(copy.deepcopy(model).double(), x.double())
    with FastKernels():
        found = results(model, x)
    for ours, exact in zip(found, expected, strict=True):
        assert_near(ours, exact.double())
    assert found[0].is_contiguous() or name != 'few channels'
    assert found[0].stride(1) == 1 or name not in ('sequences', 'causal', 'volumes') or batch == 1


def test_a_product_with_transposed_weights_as_in_gpt2():
    def results(dtype):
        inputs = [each.to(dtype).requires_grad_() for each in draw((300,), (64, 256), (256, 300))]
        y = torch.addmm(*inputs)
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    with FastKernels():
        found = results(torch.float32)
    assert 'Linear' in found[0].grad_fn.name() and all(each.is_contiguous() for each in found)
    for ours, exact in zip(found, results(torch.float64), strict=True):
        assert_near(ours, exact)


def test_an_lstm_keeps_nan_to_its_sequence_and_gives_the_same_bits_on_more_threads(monkeypatch):
    monkeypatch.setattr(recurrent, '_MIN_LSTM_WORK', 0)
    layer, (x,) = nn.LSTM(9, 128), draw((12, 11, 9))
    x[4, 2], x[:, 3] = torch.nan, 1e30
    with FastKernels():
        alone = layer(x)[0]
        torch.set_num_threads(3)
        try:
            together = layer(x)[0]
        finally:
            torch.set_num_threads(1)
    assert alone[4:, 2].isnan().all() and alone.isnan().sum() == 8 * 128
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize('shape', [(80, 48, 3, 3), (41, 32, 5, 5), (200, 64, 1, 3), (99, 40, 3, 3)])
def test_weights_change_their_layout_and_nothing_else(shape):
    (weight,) = draw(shape)
    with checking_bounds():
        last = laid_out(torch.channels_last, weight)
        back = laid_out(torch.contiguous_format, last)
    assert last.is_contiguous(memory_format=torch.channels_last) and back.is_contiguous()
    assert torch.equal(last, weight) and torch.equal(back, weight)


def without_gradient(y):
    with torch.no_grad():
        y.relu_()
    return y


@pytest.mark.parametrize(
    ('after', 'shared'),
    [
        (nn.ReLU(inplace=True), True),
        (nn.ReLU6(inplace=True), True),
        (lambda y: F.relu6(y, True).add_(1), True),
        (lambda y: F.hardtanh(y, -1.5, 2, inplace=True), True),
        (torch.relu_, True),
        (lambda y: F.relu(y) + y, False),
        (lambda y: 2 * y + y.relu_(), False),
        (without_gradient, False),
    ],
)
@pytest.mark.parametrize('twice', [False, True])
def test_a_clamp_in_place_shares_the_backward_pass_of_the_batch_norm_before_it(monkeypatch, after, shared, twice):
    made, clamp = [], batch_norm.Clamp
    monkeypatch.setattr(batch_norm, 'Clamp', lambda *args: made.append(1) or clamp(*args))

    def results(x, weight, bias, slope):
        inputs = [each.requires_grad_() for each in (x, weight, bias)]
        y = after(F.batch_norm(x, torch.zeros_like(bias), torch.ones_like(bias), 4 * weight, bias, True))
        return y, *torch.autograd.grad(y, inputs, slope, create_graph=twice)

    x, *others = draw((5, 6, 7, 83), (83,), (83,), (7, 83, 5, 6))
    given = [each.double() for each in (x.permute(2, 3, 0, 1), *others)]
    expected = results(given[0].contiguous(), *given[1:])
    with FastKernels():
        found = results(*given)
    torch.testing.assert_close(found, expected)
    assert bool(made) == shared


def test_batch_norm_of_a_teacher():
    model = nn.Sequential(nn.Conv2d(3, 36, 3), nn.BatchNorm2d(36)).eval()
    for tensor, value in zip(model[1].state_dict().values(), draw(*[(36,)] * 4), strict=False):
        tensor.copy_(value.abs())
    with torch.no_grad():
        with FastKernels():
            ours = model(x := draw((8, 3, 7, 6))[0])
        assert_near(ours, model.double()(x.double()))


def sparse_pixels(x, weight):
    return x * (torch.rand(len(x), 1, *x.shape[2:], generator=torch.Generator().manual_seed(1)) < 0.1), weight


def identity_filters(x, weight):
    return x, nn.init.dirac_(weight)


def pruned_filters(x, weight):
    return x, weight * (weight > 2.6)


@pytest.mark.parametrize('change', [sparse_pixels, identity_filters, pruned_filters])
@pytest.mark.parametrize('side', [2, 9])
@pytest.mark.parametrize('shift', [None, 0.0, 1e-9])
def test_winograd_keeps_exact_zeros(change, side, shift):
    """Where every product of a sum is zero, the output is the bias; a ReLU's gradient depends on that."""
    x, weight = draw((40, 35, side, side), (37, 35, 3, 3))
    (x, weight), bias = change(x.relu(), weight), None if shift is None else torch.full((37,), shift)
    ours, zero = conv2d(x, weight, bias, padding=1), F.conv2d(x.double(), weight.abs().double(), padding=1) == 0
    assert zero.any() and (ours[zero] == (shift or 0)).all()
    assert_near(ours, F.conv2d(x.double(), weight.double(), padding=1) + (shift or 0))


@pytest.mark.parametrize('value', [torch.nan, torch.inf, 1e8])
@pytest.mark.parametrize('side', [2, 9])
def test_winograd_keeps_a_wild_pixel_from_the_rest_of_its_tile(value, side):
    x, weight = draw((40, 35, side, side), (37, 35, 3, 3))
    x[::2, 3, 0, 0] = x[1::4, 34, side // 2, -1] = value
    ours, exact = conv2d(x, weight, padding=1), F.conv2d(x.double(), weight.double(), padding=1)
    torch.testing.assert_close(ours.double(), exact, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize('bfloat16', [False, True])
def test_turning_onednn_off_turns_it_off_here_too(bfloat16):
    def operators():
        with torch.autograd.profiler.profile() as profile, torch.autocast('cpu', enabled=bfloat16):
            matmul(*draw((32, 256), (256, 256)))
            conv2d(*draw((8, 64, 4, 4), (35, 64, 3, 3)))
        return [event.name for event in profile.function_events if 'mkldnn' in event.name]

    assert operators()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not operators()


class InstanceNormByHand(nn.Module):
    def forward(self, x):
        return F.batch_norm(x.reshape(1, -1, *x.shape[2:]), None, None, training=True).view(x.shape)


@pytest.mark.parametrize(
    'layer',
    [
        nn.BatchNorm2d(36),
        nn.BatchNorm2d(36, affine=False),
        nn.BatchNorm2d(36).eval(),
        nn.BatchNorm2d(36, track_running_stats=False),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, return_indices=True),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(2),
        nn.GroupNorm(2, 36),
        nn.InstanceNorm2d(36),
        nn.Upsample(scale_factor=2, mode='bilinear'),
        nn.ConvTranspose2d(36, 2, 2, 2),
        nn.Conv2d(36, 4, 3, groups=2),
        nn.Flatten(),
        nn.InstanceNorm2d(36, affine=True, track_running_stats=True),
        InstanceNormByHand(),
        nn.LayerNorm((5, 4)),
        nn.LocalResponseNorm(3),
        nn.AdaptiveMaxPool2d(3),
        nn.LPPool2d(1, 2),
        nn.PixelShuffle(2),
        nn.ChannelShuffle(3),
        nn.PReLU(36),
        nn.GLU(1),
        nn.Softmax2d(),
        nn.ReflectionPad2d(1),
        nn.ReplicationPad2d(1),
        nn.Upsample(scale_factor=2),
    ],
    ids=repr,
)
def test_layers_between_convolutions(layer):
    (x,) = draw((8, 3, 7, 6))
    model = nn.Sequential(nn.Conv2d(3, 36, 3), nn.ReLU(inplace=True), layer)

    def derive():
        own = copy.deepcopy(model)
        y, weights = own(x), [each for name, each in own.named_parameters() if name != '0.bias']
        y = y[0] if isinstance(y, tuple) else y
        y = F.conv2d(y, draw((32, y.shape[1], 1, 1))[0] / 8) if y.dim() == 4 else y
        first = torch.autograd.grad(y.sin().sum(), weights, retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), weights[0], create_graph=True)
        return y, first, torch.autograd.grad(again.square().mean(), weights[0]), list(own.buffers())

    with FastKernels():
        assert model[0](x).permute(2, 3, 0, 1).is_contiguous()
        ours = derive()
    for value, expected in zip(tree_leaves(ours), tree_leaves(derive()), strict=True):
        assert_near(value, expected.double(), 1e-4)


@pytest.mark.parametrize('dim', [0, 1, 2])
def test_joining_images(dim):
    parts = [pixels.permute(2, 3, 0, 1) for pixels in draw((2, 3, 8, 4), (2, 3, 8, 4))]
    with FastKernels():
        joined = torch.cat(parts, dim=dim)
    assert torch.equal(joined, torch.cat(parts, dim))


@pytest.mark.parametrize('training', [True, False])
def test_large_linear_layers_and_attention(training, monkeypatch):
    calls = []
    monkeypatch.setattr('fling.engine.backends.cpu.matmul.matmul', lambda *args: calls.append(1) or matmul(*args))
    model = nn.TransformerEncoderLayer(128, 2, 192, 0, nn.ReLU(inplace=True), batch_first=True).train(training)
    (x,) = draw((8, 33, 128))

    def derive(model, x):
        with sdpa_kernel(SDPBackend.MATH):
            y = model(x)
        first = torch.autograd.grad(y.sin().sum(), list(model.parameters()), retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), model.linear1.weight, create_graph=True)
        return y, *first, *torch.autograd.grad(again.square().sum(), model.self_attn.in_proj_weight)

    with FastKernels():
        ours = derive(model, x)
    assert len(calls) == 4 + 2 * 7  # four layers; in a backward pass two products each, but one for the first
    for value, exact in zip(ours, derive(model.double(), x.double()), strict=True):
        assert_near(value, exact, 1e-3)


def test_a_wrong_shape_gets_torchs_own_error():
    x, weight = draw((8, 64, 2, 2), (32, 65, 3, 3))
    with pytest.raises(RuntimeError, match=r'expected input\[8, 64, 2, 2\] to have 65 channels'):
        conv2d(x, weight, padding=1)
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        conv2d(x, weight[:, :64])


@pytest.mark.parametrize('bias', [torch.ones(1), torch.ones(5), torch.ones(32).double()])
@pytest.mark.parametrize('size', [1, 3])
def test_a_wrong_bias_gets_torchs_own_error(bias, size):
    with pytest.raises(RuntimeError, match='bias'):
        conv2d(*draw((4, 32, 8, 8), (32, 32, size, size)), bias, padding=size // 2)


def test_sizes_that_only_torch_converts_or_refuses():
    x, weight = draw((4, 32, 8, 8), (32, 32, 3, 3))
    with FastKernels():
        y = F.conv2d(x, weight)
        pooled = F.max_pool2d(y, np.int64(2))
        for wrong in (lambda: F.max_pool2d(y, 2, 0), lambda: F.conv2d(x, weight, stride=(1, 1, 1))):
            with pytest.raises(RuntimeError, match='stride'):
                wrong()
    assert_near(pooled, F.max_pool2d(F.conv2d(x.double(), weight.double()), 2))


def test_a_gradient_without_memory_is_refused():
    x, weight = draw((4, 32, 1, 1), (32, 32, 1, 1))
    with pytest.raises(RuntimeError, match='without memory'):
        conv2d(x, weight.requires_grad_()).sgn().sum().backward()


def test_a_view_of_the_result_has_the_usual_order():
    x, weight = draw((2, 3, 5, 5), (4, 3, 3, 3))
    with FastKernels():
        y = F.conv2d(x, weight)
        flat = y.view(2, -1)
        with pytest.raises(RuntimeError, match='invalid for input of size'):
            y.view(7, -1)
    assert not y.is_contiguous()
    assert_near(flat, F.conv2d(x.double(), weight.double()).view(2, -1))


@pytest.mark.parametrize('side', [0, 1])
def test_a_write_that_a_view_would_share_is_noticed(side):
    x, weight = draw((2, 3, 5, 5), (4, 3, 3, 3))
    with pytest.raises(RuntimeError, match='written to'), FastKernels():
        y = F.conv2d(x, weight)
        (y, y.view(2, -1))[side].zero_()


@pytest.fixture
def resnet():
    return get_model({'model': {'name': 'resnet4', 'input_channel': 3, 'class_number': 5}}).eval()


def test_builtin_models_use_the_kernels_unless_a_hook_could_tell(resnet, monkeypatch):
    calls, layouts = [], []
    monkeypatch.setattr('fling.engine.backends.cpu.mode.conv2d', lambda *args: calls.append(1) or conv2d(*args))
    (x,) = draw((8, 3, 8, 8))
    with fast_builtin_models(resnet.parameters(), 8):
        resnet(x)
        assert len(calls) == 3
        assert resnet.pre_conv(x).is_contiguous()
        with pytest.raises(ValueError, match='mode'):
            resnet(x, mode='none')
        resnet.pre_bn.register_forward_hook(lambda module, inputs, output: layouts.append(output.is_contiguous()))
        resnet(x)
    assert (len(calls), layouts) == (3, [True])


def test_tracers_see_all_of_a_builtin_model(resnet):
    def flops():
        with FlopCounterMode(display=False) as counter:
            resnet(x)
        return counter.get_total_flops()

    x, other = draw((8, 3, 8, 8))[0], torch.randn(8, 3, 8, 8)
    with fast_builtin_models(resnet.parameters(), 8), warnings.catch_warnings(action='ignore'):
        counted, traced = flops(), torch.jit.trace(resnet, x)
    assert counted == flops()
    torch.testing.assert_close(traced(other), resnet(other))


def test_builtin_models_still_run_under_vmap(resnet):
    (x,) = draw((2, 8, 3, 8, 8))
    per_batch = torch.func.vmap(lambda batch: resnet(batch).sum())
    with fast_builtin_models(resnet.parameters(), 8):
        (ours,) = torch.autograd.grad(per_batch(x)[1], resnet.pre_conv.weight)
    assert_near(ours, torch.autograd.grad(resnet.double()(x[1].double()).sum(), resnet.pre_conv.weight)[0], 1e-4)


@pytest.mark.parametrize(('side', 'allowed'), [(1, True), (2, False)])
def test_dropout_in_place_after_flattening_a_pooled_image(side, allowed):
    layers = nn.Conv2d(3, 32, 3), nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.Dropout(inplace=True)
    model, (x,) = nn.Sequential(*layers), draw((4, 3, 6, 6))
    expected = torch.manual_seed(0) and model(x)
    with contextlib.nullcontext() if allowed else pytest.raises(RuntimeError, match='after reshaping'), FastKernels():
        torch.testing.assert_close(torch.manual_seed(0) and model(x), expected)
