import pytest
import torch

from fling.aggregation import Mean
from fling.aggregation.mean import PIECE
from fling.aggregation.uploads import MEAN, Gathered, Term, UploadChain
from fling.utils.streams import torch_stream
from fling.utils.weights import Weights


def large_update(seed):
    def draw(*shape):
        return torch.randn(shape, generator=torch_stream(seed))

    layout = torch.channels_last if seed % 2 else torch.contiguous_format
    return {
        'long': draw(1, PIECE + 13),
        'channels_last': draw(65, 63, 3, 3).contiguous(memory_format=torch.channels_last),
        'mixed_layouts': draw(65, 63, 3, 3).contiguous(memory_format=layout),
        'gaps': draw(40_001, 2)[:, 0],
        'offset': draw(40_004)[3:].requires_grad_(),
        'repeated': draw(1).expand(40_001),
        'double': draw(40_001).double() / 3,
        'half': draw(40_001).bfloat16(),
        'scalar': draw(),
    }


def test_the_mean_of_large_updates_has_the_bits_of_a_plain_float64_sum():
    mean, weights, updates = Mean(), [1 / 3, 7, 0.7], [large_update(seed) for seed in range(3)]
    for update, weight in zip(updates, weights, strict=True):
        mean.add(update, weight)
    for name, result in mean.finish().items():
        total = updates[0][name].double() * weights[0]
        for update, weight in zip(updates[1:], weights[1:], strict=True):
            total = total.add(update[name].double(), alpha=weight)
        assert torch.equal(result, (total / sum(weights)).to(updates[0][name].dtype)), name
        assert result.dtype == updates[0][name].dtype and not result.requires_grad


def test_a_large_update_of_another_shape_is_refused():
    mean = Mean()
    mean.add({'w': torch.ones(PIECE + 1)})
    with pytest.raises(RuntimeError, match='size'):
        mean.add({'w': torch.ones(PIECE)})


@pytest.mark.parametrize('count', [1, 2, 5])
def test_a_rounds_large_updates_are_averaged_to_their_own_precision_and_left_alone(count):
    gathered, updates = Gathered(UploadChain(MEAN)), [large_update(seed) for seed in range(count)]
    updates[-1]['rare'] = torch.full((3,), 7.0)
    for weight, update in enumerate(updates, 1):
        gathered.add_term(Term('update', Weights(update), weight))
    assert gathered['update']['rare'].tolist() == [7, 7, 7]
    for name, like in large_update(0).items():
        expected = sum(x[name].double() * weight for weight, x in enumerate(updates, 1)) / sum(range(count + 1))
        bound = 4 * torch.finfo(like.dtype).eps
        torch.testing.assert_close(gathered['update'][name], expected.to(like.dtype), rtol=bound, atol=bound)
        gathered['update'][name].zero_()
        assert all(torch.equal(x[name], large_update(seed)[name]) for seed, x in enumerate(updates))


def test_a_large_attention_mask_keeps_its_infinities():
    gathered, mask = Gathered(UploadChain(MEAN)), torch.full((600, 600), -torch.inf).triu(1)
    for weight, value in ((1, 1.0), (1, 3.0), (2, 6.0)):
        gathered.add_term(Term('buffers', Weights({'mask': mask + value, 'same': mask}), weight))
    assert torch.equal(gathered['buffers']['mask'], mask + 4)
    assert torch.equal(gathered['buffers']['same'], mask)


def test_small_updates_are_summed_in_float64():
    gathered = Gathered(UploadChain(MEAN))
    for value in (2.0**30, 1.0, -(2.0**30), 0.0):
        gathered.add_term(Term('update', Weights({'w': torch.tensor([value])}), 1.0))
    assert gathered['update']['w'].item() == 0.25
