import math
import pickle

import pytest
import torch

from fling.aggregation.compression import Quantize, TopK
from fling.utils.streams import torch_stream


def test_top_k_ranks_magnitudes_over_the_whole_model():
    codec = TopK(0.4)
    decoded = codec.decode(codec.encode({'a': torch.tensor([1.0, 2]), 'b': torch.tensor([[-5.0, 3, 0]])}))
    assert (decoded['a'].tolist(), decoded['b'].tolist()) == ([0, 0], [[-5, 3, 0]])


@pytest.mark.parametrize(
    ('fraction', 'dtype', 'kept', 'nbytes'),
    [
        (0.01, torch.float32, 10, 10 * 4 + 10 * 4),
        (0.01, torch.float16, 10, 10 * 2 + 10 * 4),
        (0.07, torch.float32, 70, 70 * 4 + 125),
        (1e-12, torch.float32, 1, 8),
        (1, torch.float32, 1000, 4125),
    ],
)
def test_top_k_bytes_and_values(fraction, dtype, kept, nbytes):
    values = (1 + torch.randperm(1000, generator=torch_stream(0))).to(dtype)
    codec = TopK(fraction)
    encoded = codec.encode({'w': values})
    assert encoded.nbytes == nbytes
    assert torch.equal(codec.decode(encoded)['w'], values * (values > 1000 - kept))


@pytest.mark.parametrize(('feedback', 'expected'), [(True, [[3, 0], [0, 4], [6, 0]]), (False, [[3, 0]] * 3)])
def test_error_feedback_sends_later_what_it_dropped(feedback, expected):
    codec, residual, received = TopK(0.5, feedback), None, []
    for _ in range(3):
        encoded, residual = codec.send({'w': torch.tensor([3.0, 2]), 'n': torch.tensor(1)}, residual)
        received.append(codec.decode(encoded)['w'].tolist())
    assert received == expected
    assert {name: tensor.tolist() for name, tensor in residual.items()} == ({'w': [0, 2]} if feedback else {})


def test_the_residual_of_a_tensor_that_sits_out_is_kept():
    _, residual = TopK(0.5).send({'b': torch.tensor([1.0, 5])}, {'a': torch.tensor([7.0])})
    assert {name: tensor.tolist() for name, tensor in residual.items()} == {'a': [7], 'b': [1, 0]}


@pytest.mark.parametrize('bits', range(1, 9))
def test_values_on_the_levels_survive_packing(bits):
    levels = torch.cat([torch.arange(2.0**bits), torch.tensor([1.0, 0, 1])]).double() - 7
    codec = Quantize(bits)
    encoded = codec.encode({'w': levels}, torch_stream(0))
    assert encoded.nbytes == math.ceil(len(levels) * bits / 8) + 2 * 8
    torch.testing.assert_close(codec.decode(encoded)['w'], levels)


def test_quantisation_is_unbiased_per_tensor_and_follows_its_generator():
    update = {'w': torch.tensor([0.0, 3] + [1.25] * 20_000), 'other': torch.tensor([-100.0, 100])}
    codec = Quantize(2)
    before = torch.get_rng_state()
    first, again, other = (codec.decode(codec.encode(update, torch_stream(seed)))['w'][2:] for seed in (0, 0, 1))
    assert first.unique().tolist() == pytest.approx([1, 2])
    assert first.mean().item() == pytest.approx(1.25, abs=0.01)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)
    assert update['w'][2] == 1.25


@pytest.mark.parametrize('codec', [TopK(1), Quantize(1)])
def test_counters_and_odd_tensors_arrive_intact(codec):
    update = {
        'n': torch.tensor(2**40 + 1),
        'constant': torch.full((2, 2), 0.3),
        'empty': torch.zeros(0),
        'half': torch.tensor(1.5, dtype=torch.bfloat16),
    }
    for sent in (update, {'n': update['n']}):
        decoded = codec.decode(pickle.loads(pickle.dumps(codec.encode(sent, torch_stream(0)))))
        assert list(decoded) == list(sent)
        torch.testing.assert_close(dict(decoded), sent, rtol=0, atol=0)
    assert codec.encode({'n': update['n']}).nbytes == 8


@pytest.mark.parametrize('codec', [TopK(0.25), Quantize(4)])
@pytest.mark.parametrize('bad', [math.nan, math.inf])
def test_divergence_is_not_hidden(codec, bad):
    decoded = codec.decode(codec.encode({'w': torch.tensor([1, bad, 2, 3])}, torch_stream(0)))
    assert not decoded['w'].isfinite().all()


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float32, torch.float64])
def test_top_k_gives_ties_to_the_first(dtype):
    codec, update = TopK(0.5), {'w': torch.tensor([1, -2, 2, 0, 2, -3], dtype=dtype)}
    assert codec.decode(codec.encode(update))['w'].tolist() == [0, -2, 2, 0, 0, -3]


def test_codes_are_one_stream_with_the_lowest_bits_first():
    encoded = Quantize(3).encode({'w': torch.tensor([7.0, 0, 7, 7])}, torch_stream(0))
    assert encoded.payload['codes'].tolist() == [0b11_000_111, 0b111_1]


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_a_long_tensor_is_decoded_to_its_levels(dtype):
    codec, update = Quantize(8), {'w': torch.linspace(-0.3, 0.9, 1_100_000, dtype=dtype)}
    encoded = codec.encode(update, torch_stream(0))
    expected = encoded.payload['codes'].to(dtype) * 1.2 / 255 - 0.3
    torch.testing.assert_close(codec.decode(encoded)['w'], expected)
