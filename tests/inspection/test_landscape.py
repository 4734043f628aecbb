import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fling.analysis.inspection import Landscape, loss_landscape
from fling.dataset import get_dataset
from fling.model import get_model
from fling.model.landscape import random_direction
from fling.utils.errors import ConfigError, DivergedError
from fling.utils.streams import torch_stream

POINT = torch.ones(1, 1), torch.zeros(1)


def test_a_quadratic_by_hand():
    model = nn.Linear(1, 1)
    model.load_state_dict({'weight': torch.ones(1, 1), 'bias': torch.zeros(1)})
    directions = [{'weight': torch.ones(1, 1)}, {'bias': torch.tensor([3.0])}]
    landscape = loss_landscape(model, POINT, resolution=3, radius=2, directions=directions)
    assert landscape.steps.tolist() == [-2, 0, 2]
    assert landscape.losses.tolist() == [[(1 + a + 3 * b) ** 2 for b in (-2, 0, 2)] for a in (-2, 0, 2)]


def test_directions_have_each_filter_s_norm_and_leave_biases_alone():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    model[0].weight.data *= torch.tensor([0, 1, 100]).view(3, 1, 1, 1)
    direction = random_direction(model, torch_stream(0))
    assert list(direction) == ['0.weight']
    torch.testing.assert_close(direction['0.weight'].flatten(1).norm(dim=1), model[0].weight.flatten(1).norm(dim=1))


def test_the_centre_is_the_model_s_loss_and_nothing_is_disturbed():
    dataset = get_dataset({'data': {'dataset': 'digits'}}, train=False)
    model = get_model({'model': {'name': 'resnet4', 'input_channel': 1, 'class_number': 10, 'fedrod_head': True}})
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first, again, other = (loss_landscape(model, dataset, resolution=3, seed=seed).losses for seed in (0, 0, 1))
    assert model.training and torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(first, first.T)
    x = torch.stack([dataset[index]['input'] for index in range(len(dataset))])
    assert first[1, 1].item() == pytest.approx(
        F.cross_entropy(model.eval()(x)[0], torch.tensor(dataset.targets)).item()
    )


def test_the_picture_survives_an_overflow_at_the_rim(tmp_path):
    steps = torch.linspace(-1, 1, 5)
    losses = 1 + steps[:, None] ** 2 + steps**2
    losses[0, 0] = torch.inf
    Landscape(steps, losses).plot(tmp_path / 'new' / 'plane.pdf')
    assert (tmp_path / 'new' / 'plane.pdf').read_bytes().startswith(b'%PDF')
    with pytest.raises(DivergedError):
        Landscape(steps, losses * torch.nan).plot()


@pytest.mark.parametrize(
    'options', [{'resolution': 1}, {'radius': 0}, {'directions': [{}]}, {'directions': [{}, {'wieght': torch.ones(1)}]}]
)
def test_mistakes_name_the_option(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        loss_landscape(nn.Linear(1, 1), POINT, **options)


def test_a_convolution_by_hand():
    torch.manual_seed(0)
    model, x, y = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten()), torch.randn(5, 2, 3, 3), torch.arange(5)
    first, second = torch.randn(2, 3, 2, 2, 2)
    losses = loss_landscape(model, (x, y), resolution=2, directions=[{'0.weight': first}, {'0.weight': second}]).losses
    moved = F.conv2d(x, model[0].weight - first + second, model[0].bias)
    assert losses[0, 1].item() == pytest.approx(F.cross_entropy(moved.flatten(1), y).item(), rel=1e-5)
