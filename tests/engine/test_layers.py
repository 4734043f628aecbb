"""Attention, GELU and dropout that keep torch's layouts and draws, alone and inside models that are not admitted."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fling import jit
from fling.engine.backends.cpu import attention as attention_module
from fling.engine.backends.cpu import matmul
from fling.engine.backends.cpu.activations import gelu
from fling.engine.backends.cpu.attention import attention
from fling.engine.backends.cpu.recurrent import layers as recurrent
from fling.engine.layers import fast_layers
from fling.engine.loop import fast_calls
from fling.engine.plan import Demotion, Supervisor
from fling.jit.compiler import checking_bounds
from fling.model import get_model

pytestmark = pytest.mark.skipif(
    not jit.supports(torch.float32, torch.device('cpu')), reason='there are no kernels here'
)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def results(function, inputs, *args, twice=False, **kwargs):
    """The result, its strides, its gradients and the generator's next draw."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        y = function(*inputs, *args, **kwargs)
        wanted = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(
            y, wanted, randn(*y.shape[::-1]).permute(*range(y.dim())[::-1]), create_graph=twice
        )
        if twice:
            gradients = torch.autograd.grad(sum(x.sin().sum() for x in gradients), wanted)
        return y, y.stride(), gradients, torch.rand(1)


def heads(rows=37, columns=49, width=56, wanted=(True, True, True)):
    tensors = (
        randn(3, 4, rows, width),
        randn(4, columns, 3, width).transpose(0, 2).transpose(1, 2),
        randn(3, columns, 4, width).transpose(1, 2),
    )
    return [x.requires_grad_(want) for x, want in zip(tensors, wanted, strict=True)]


PADDING = (torch.arange(49) < torch.tensor([49, 20, 0])[:, None])[:, None, None]


@pytest.mark.parametrize(
    ('inputs', 'options'),
    [
        (heads(), {}),
        (heads()[2:] * 3, dict(scale=0.5)),
        (heads()[2:] * 3, dict(dropout_p=0.2, twice=True)),
        (heads(wanted=(False, False, True)), dict(dropout_p=0.3, attn_mask=PADDING)),
        (heads(wanted=(False, True, False)), dict(attn_mask=PADDING)),
        (heads(), dict(attn_mask=randn(49, 37).T * 50)),
        (heads(), dict(attn_mask=torch.zeros(3, 1, 1, 49).masked_fill(~PADDING, torch.finfo().min), dropout_p=0.1)),
        (heads(64, 16, 128), dict(is_causal=True)),
        (heads(1, 2048, 48), dict(dropout_p=0.5)),
    ],
)
def test_attention(inputs, options):
    with checking_bounds():
        found = results(attention, inputs, **options)
    assert type(found[0].grad_fn).__name__ == '_AttentionBackward'
    torch.testing.assert_close(found, results(F.scaled_dot_product_attention, inputs, **options), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize('place', range(3))
@pytest.mark.parametrize('bad', [math.nan, math.inf])
def test_attention_spreads_nan_as_torch_does(place, bad):
    inputs = heads()
    inputs[place].data[1, 2, 3, 4] = bad
    found, expected = (results(each, inputs, dropout_p=0.1) for each in (attention, F.scaled_dot_product_attention))
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    assert not found[0].isfinite().all()


@pytest.mark.parametrize(
    ('inputs', 'options'),
    [
        ([heads()[0], *(x[:, :2] for x in heads()[1:])], dict(enable_gqa=True)),
        ([*heads()[:2], heads()[2][..., :8]], {}),
        (heads(), dict(attn_mask=randn(37, 49).requires_grad_())),
        (heads(), dict(attn_mask=randn(4, 37, 49))),
        (heads(), dict(dropout_p=1.0)),
        (heads(columns=129), {}),
    ],
)
def test_other_attention_is_torchs(inputs, options):
    expected = results(F.scaled_dot_product_attention, inputs, **options)
    torch.testing.assert_close(results(attention, inputs, **options), expected, rtol=0, atol=0)


@pytest.mark.parametrize('twice', [False, True])
@pytest.mark.parametrize('approximate', ['none', 'tanh'])
def test_gelu(approximate, twice):
    x, threads = (randn(7, 9473) * 2).requires_grad_(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with checking_bounds():
            found = results(gelu, [x], approximate=approximate, twice=twice)
    finally:
        torch.set_num_threads(threads)
    assert type(found[0].grad_fn).__name__ == '_GeluBackward'
    torch.testing.assert_close(found, results(F.gelu, [x], approximate=approximate, twice=twice), rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings('ignore::FutureWarning')
@pytest.mark.parametrize('checkpointing', [False, True])
def test_inside_a_model_of_transformers(checkpointing, monkeypatch):
    transformers = pytest.importorskip('transformers')
    sizes = dict(hidden_size=128, intermediate_size=512, num_attention_heads=4, num_hidden_layers=1, vocab_size=50)
    model, calls, apply = (
        transformers.BertModel(transformers.BertConfig(**sizes)),
        [],
        attention_module._Attention.apply,
    )
    monkeypatch.setattr(attention_module._Attention, 'apply', lambda *args: calls.append(1) or apply(*args))
    if checkpointing:
        model.gradient_checkpointing_enable({'use_reentrant': False})
    tokens, weights = randn(6, 40).abs().mul(9).long(), [*model.encoder.parameters()]

    def call(*_):
        return model(tokens, attention_mask=tokens > 1).last_hidden_state

    with fast_layers():
        found = results(call, weights)
    torch.testing.assert_close(found, results(call, weights), rtol=1e-3, atol=1e-4)
    assert bool(calls) != checkpointing


def test_inside_any_other_model():
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU('tanh'), nn.Dropout(0.3, inplace=True), nn.Linear(512, 8))
    inputs = [randn(150, 64), *model.parameters()]
    with fast_layers():
        found = results(lambda x, *_: model(x), inputs)
        assert type(model[:2](inputs[0]).grad_fn).__name__ == '_GeluBackward'
    torch.testing.assert_close(found, results(lambda x, *_: model(x), inputs), rtol=1e-4, atol=1e-4)


def test_a_function_that_a_user_has_replaced_is_the_one_that_runs(monkeypatch):
    monkeypatch.setattr(F, 'gelu', lambda x, approximate: x + 1)
    with fast_layers():
        assert nn.GELU()(torch.zeros(2**16)).eq(1).all()


@pytest.mark.filterwarnings('ignore::FutureWarning')
def test_gpt2s_layers_get_the_faster_product(monkeypatch):
    transformers = pytest.importorskip('transformers')
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=50, n_embd=128, n_layer=1, n_head=4))
    tokens, weights, calls, apply = randn(6, 40).abs().mul(9).long(), [*model.h.parameters()], [], matmul._Linear.apply
    monkeypatch.setattr(matmul._Linear, 'apply', lambda *args: calls.append(1) or apply(*args))
    with fast_layers():
        found = results(lambda *_: model(tokens).last_hidden_state, weights)
    assert len(calls) == 4
    torch.testing.assert_close(
        found, results(lambda *_: model(tokens).last_hidden_state, weights), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize('kind', [nn.GRU, nn.LSTM])
@pytest.mark.parametrize('packed', [False, True])
def test_recurrent_layers_inside_any_model(kind, packed, monkeypatch):
    layer, x, calls, apply = kind(9, 80, 2, dropout=0.2), randn(12, 5, 9), [], recurrent.Recurrence.apply
    monkeypatch.setattr(recurrent.Recurrence, 'apply', lambda *args: calls.append(1) or apply(*args))
    monkeypatch.setattr(recurrent, '_MIN_LSTM_WORK', 0)

    def call(*_):
        y = layer(nn.utils.rnn.pack_padded_sequence(x, [12, 9, 9, 2, 1]))[0].data if packed else layer(x)[0]
        return y.mul_(2) if kind is nn.GRU else y

    with Supervisor(audit=True).applied(), fast_layers():
        found = results(call, [*layer.parameters()])
    assert len(calls) == (0 if packed else 4)  # two layers, each for the audit and for the call
    torch.testing.assert_close(found, results(call, [*layer.parameters()]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize('times', [40, 300])
def test_the_audit_tells_a_chaotic_recurrence_from_a_wrong_one(times, monkeypatch):
    layer, x, apply = nn.GRU(64, 128), randn(times, 8, 64), recurrent.Recurrence.apply
    layer.weight_hh_l0.data = randn(384, 128) / 2
    with Supervisor(audit=True).applied(), fast_layers():
        layer(x)
    layer.weight_hh_l0.data /= 8
    monkeypatch.setattr(recurrent.Recurrence, 'apply', lambda *args: [1.01 * y for y in apply(*args)])
    with pytest.raises(Demotion, match='gru differs'), Supervisor(audit=True).applied(), fast_layers():
        layer(x)


@pytest.mark.parametrize('weights_needed', [False, True])
def test_torchs_attention_layer_in_training(weights_needed, monkeypatch):
    layer, x = nn.MultiheadAttention(128, 4, 0.2, batch_first=True), randn(6, 40, 128)
    calls, apply = [], matmul._Linear.apply
    monkeypatch.setattr(matmul._Linear, 'apply', lambda *args: calls.append(1) or apply(*args))

    def call(*_):
        return F.dropout(layer(x, x, x, x[..., 0] > 1, weights_needed)[0], 0.3)

    with fast_layers():
        found = results(call, [*layer.parameters()])
    assert len(calls) == 2
    torch.testing.assert_close(found, results(call, [*layer.parameters()]), rtol=1e-3, atol=1e-4)


def test_a_builtin_model_with_layers_of_torchvision_gets_the_faster_ones(monkeypatch):
    model = get_model({'model': {'name': 'vit', 'n_layers': 1, 'input_channel': 3, 'class_number': 4}})
    x, calls, apply = randn(4, 3, 32, 32), [], matmul._Linear.apply
    monkeypatch.setattr(matmul._Linear, 'apply', lambda *args: calls.append(1) or apply(*args))
    with fast_calls(model.parameters(), 4):
        found = results(lambda *_: model(x), [*model.parameters()])
    assert len(calls) == 4
    torch.testing.assert_close(found, results(lambda *_: model(x), [*model.parameters()]), rtol=1e-3, atol=1e-4)
