import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as reference

from fling.dataset import check_data, get_data_transform
from fling.utils.errors import ConfigError
from fling.utils.streams import child, children, uniforms

BYTES = torch.randint(1, 256, (12, 3, 20, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGES = BYTES / 255
KEYS = children(1, len(BYTES))


def run(train=True, **transforms):
    return get_data_transform(transforms, train).apply(BYTES.clone(), KEYS)


def test_draws_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert children(1234567, 3).tolist() == [child(1234567, i) for i in range(3)] == published


@pytest.mark.parametrize(('name', 'flip'), [('horizontal_flip', reference.hflip), ('vertical_flip', reference.vflip)])
def test_flips(name, flip):
    flipped = torch.from_numpy(uniforms(KEYS, 1) < 0.5).view(-1, 1, 1, 1)
    assert 0 < flipped.sum() < len(BYTES)
    assert torch.equal(run(**{name: {}}), torch.where(flipped, flip(IMAGES), IMAGES))


def test_rotation():
    angles = uniforms(KEYS, 1)[:, 0] * 80 - 40
    expected = torch.stack([reference.rotate(image, angle) for image, angle in zip(IMAGES, angles, strict=True)])
    # A source position within rounding of a pixel's edge may fall to either side.
    assert (run(random_rotation={'degree': 40}) != expected).float().mean() < 1e-3


def test_crop_pads_with_zeros_after_normalising():
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    padded = reference.pad(reference.normalize(IMAGES, mean, std), [3])
    corners = (uniforms(KEYS, 2) * [26 - 18 + 1, 30 - 22 + 1]).astype(int)
    expected = [reference.crop(image, *corner, 18, 22) for image, corner in zip(padded, corners, strict=True)]
    chain = {'Normalize': {'mean': mean, 'std': std}, 'random_crop': {'size': (18, 22), 'padding': 3}}
    torch.testing.assert_close(run(**chain), torch.stack(expected))
    torch.testing.assert_close(run(train=False, **chain), reference.center_crop(padded, [18, 22]))


@pytest.mark.parametrize('size', [7, 33, [9, 40]])
def test_resize(size):
    torch.testing.assert_close(run(resize={'size': size}), reference.resize(IMAGES, size))


def test_color_jitter():
    adjust = [reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation]
    found = run(color_jitter={'brightness': 0.4, 'contrast': 0.5, 'saturation': 1.5})
    for image, result, draws in zip(IMAGES, found, uniforms(KEYS, 6), strict=True):
        factors = np.array([0.6, 0.5, 0]) + draws[:3] * [0.8, 1, 2.5]
        for kind in draws[3:].argsort():
            image = adjust[kind](image, factors[kind])
        torch.testing.assert_close(result, image)


def test_resized_crops_are_distributed_like_torchvisions():
    ramps = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(32.0), indexing='ij'))
    ours = get_data_transform({'random_resized_crop': {'size': 4}}, True).apply(
        ramps.repeat(1000, 1, 1, 1), children(0, 1000)
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = torch.stack([RandomResizedCrop(4)(ramps) for _ in range(1000)])
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), atol=0.7, rtol=0)
    torch.testing.assert_close(ours.std(0), theirs.std(0), atol=0.5, rtol=0)
    central = reference.resize(reference.center_crop(IMAGES, [20, 20]), [8, 8])
    torch.testing.assert_close(run(train=False, random_resized_crop={'size': 8}), central)


def test_every_offset_of_a_crop_is_drawn():
    grid = torch.arange(16.0).view(1, 1, 4, 4).repeat(200, 1, 1, 1)
    corners = get_data_transform({'random_crop': {'size': 2}}, True).apply(grid, children(0, 200))[:, 0, 0, 0]
    assert set(corners.tolist()) == {4 * top + left for top, left in itertools.product(range(3), repeat=2)}


def test_one_image_in_any_form():
    pixels = BYTES[0].permute(1, 2, 0).numpy()
    chain = get_data_transform({'horizontal_flip': {'p': 1}}, True)
    for image in (Image.fromarray(pixels), pixels, BYTES[0], IMAGES[0]):
        assert torch.equal(chain(image), IMAGES[0].flip(-1))
    assert torch.equal(IMAGES, BYTES / 255)


def test_defaults_come_first_and_stay_untouched():
    given = {'resize': {'size': (8, 8)}, 'random_crop': {'padding': 2}, 'random_rotation': None}
    data = check_data({'dataset': 'cifar100', 'transforms': given})
    assert list(data['transforms']) == ['include_default', 'horizontal_flip', 'Normalize', 'random_crop', 'resize']
    assert data['transforms']['random_crop'] == {'size': 32, 'padding': 2}
    assert json.dumps(check_data(json.loads(json.dumps(data)))) == json.dumps(data)
    assert check_data({'dataset': 'cifar100'})['transforms']['random_crop']['padding'] == 4
    assert len(check_data({'dataset': 'cifar100', 'transforms': {'include_default': False}})['transforms']) == 1


@pytest.mark.parametrize(
    ('transforms', 'message'),
    [
        ({'normalize': {}}, "did you mean 'Normalize'"),
        ({'horizontal_flip': {'p': 2}}, 'horizontal_flip.p: should be less'),
        ({'horizontal_flip': 0.5}, 'horizontal_flip: should be a dict'),
        ({'random_rotation': {'degrees': 2}}, "did you mean 'degree'"),
        ({'Normalize': {'mean': [0, 0], 'std': 1}}, 'mean: 2 values for images of 3'),
        ({'random_crop': {'size': 30}}, 'random_crop.size: .* does not fit'),
    ],
)
def test_wrong_settings_name_their_key(transforms, message):
    with pytest.raises(ConfigError, match=f'^data.transforms.*{message}'):
        run(**transforms)


def test_colour_jitter_runs_before_a_default_normalize(config):
    transforms = config(
        'cifar100', transforms={'color_jitter': {'brightness': 1e-9}, 'random_rotation': None}
    ).data.transforms
    transforms['random_crop']['padding'] = 0
    black = get_data_transform(transforms, train=True)(torch.zeros(3, 32, 32))
    assert black[0, 0, 0] == pytest.approx(-0.507 / 0.267)
