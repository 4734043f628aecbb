import pytest
import torch
from torch import nn

from fling.analysis.inspection import Pictures, conv_kernels, maximize_activation
from fling.utils.errors import ConfigError


def test_kernels_put_zero_at_mid_grey():
    model = nn.Sequential(nn.Conv2d(1, 2, (1, 3)), nn.Conv2d(2, 5, 3))
    model[0].weight.data = torch.tensor([[-4.0, 0, 2], [0, 0, 0]]).view(2, 1, 1, 3)
    assert conv_kernels(model).images.flatten(1).tolist() == [[0, 0.5, 0.75], [0.5, 0.5, 0.5]]
    assert conv_kernels(model, '1', units=[4]).images.shape == (1, 2, 3, 3)


def test_the_sheet_shows_colours_or_one_tile_for_each_channel():
    image = torch.rand(1, 4, 2, 2)
    assert Pictures(image[:, :3], ['$a^$']).plot().axes[0].images[0].get_array().shape == (2, 2, 3)
    tiles = Pictures(image, ['a']).plot().axes[0].images[0].get_array()
    assert tiles.shape == (5, 5)
    assert tiles[:2, 3:].tolist() == image[0, 1].tolist() and tiles[3:, :2].tolist() == image[0, 2].tolist()


@pytest.mark.parametrize('scale', [1e-6, 1e3])
def test_a_linear_unit_is_excited_most_by_the_signs_of_its_weights(scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3), nn.ReLU(inplace=True))
    model[1].weight.data = torch.randn(3, 16).sign() * scale
    found = maximize_activation(model, '1', (1, 4, 4), units=[2, 0], steps=40)
    assert torch.equal(found.images.flatten(1), (model[1].weight[[2, 0]] > 0).float())


def test_decay_balances_the_gradient():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    model[1].weight.data = torch.tensor([[1.0, 2, -2, 4]])  # Its norm is 5, and that of a white image is 2.
    found = maximize_activation(model, '1', (1, 2, 2), smoothness=0, decay=2)
    assert found.images.flatten().tolist() == pytest.approx([0.2, 0.4, 0, 0.8], abs=0.01)


def test_a_channel_is_averaged_over_its_positions_after_normalisation():
    class Peak(nn.Module):
        def forward(self, x):
            return -((x - 1) ** 2)

    normalization = {'mean': [0.1, 0.5], 'std': [0.2, 0.3]}
    found = maximize_activation(nn.Sequential(Peak(), nn.Conv2d(2, 1, 1)), '0', (2, 3, 3), normalization=normalization)
    torch.testing.assert_close(found.images[0, 0], torch.full((3, 3), 0.3), atol=0.01, rtol=0)
    torch.testing.assert_close(found.images[1, 1], torch.full((3, 3), 0.8), atol=0.01, rtol=0)


@pytest.mark.parametrize(('reshape', 'kind'), [(nn.Flatten(2), nn.Conv1d), (nn.Unflatten(1, (1, 1)), nn.Conv3d)])
def test_the_units_of_other_convolutions_are_channels_too(reshape, kind):
    model = nn.Sequential(reshape, kind(1, 2, 1))
    model[1].weight.data.view(-1)[:] = torch.tensor([1.0, -1])
    assert maximize_activation(model, '1', (1, 4, 4), steps=40).images.mean((1, 2, 3)).tolist() == [1, 0]


def test_mistakes():
    model = nn.ModuleDict({'conv1': nn.Conv2d(1, 2, 1)})
    with pytest.raises(ConfigError, match="did you mean 'conv1'"):
        conv_kernels(model, 'conv')
    with pytest.raises(ConfigError, match='units 0 to 1'):
        conv_kernels(model, units=[2])
    with pytest.raises(ConfigError, match='no 2-D convolution'):
        conv_kernels(nn.Linear(1, 1))
    with pytest.raises(ConfigError, match='channels, height, width'):
        maximize_activation(model, 'conv1', (8, 8))
    for key, value in (('steps', -1), ('lr', 0), ('decay', 'much')):
        with pytest.raises(ConfigError, match=f'^{key}: should be'):
            maximize_activation(model, 'conv1', (1, 8, 8), **{key: value})
    with pytest.raises(ConfigError, match='give a list'):
        conv_kernels(model, units=1)
    with pytest.raises(ConfigError, match='columns'):
        conv_kernels(model).plot(columns=0)
    with pytest.raises(ConfigError, match='cannot write'):
        conv_kernels(model).plot(f'{__file__}/sheet.png')


class Viewing(nn.Module):
    """It takes only contiguous images, and calls one layer twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.twice = nn.Conv2d(2, 2, 1, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.twice(self.twice(self.conv(x).view(len(x), -1)))


def test_a_model_that_views_its_images_and_the_last_call_of_a_layer():
    torch.manual_seed(0)
    model = Viewing()
    slopes = torch.autograd.functional.jacobian(model, torch.zeros(1, 2, 2, 2))[0, :, 0]
    found = maximize_activation(model, 'twice', (2, 2, 2), list(range(8)) * 9, steps=40, smoothness=0)
    assert torch.equal(found.images, (slopes > 0).float().repeat(9, 1, 1, 1))
