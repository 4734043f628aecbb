import pytest
import torch

from fling.aggregation import Mean
from fling.aggregation.mean import PIECE
from fling.utils.streams import torch_stream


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
