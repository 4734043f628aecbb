"""`fling predict` reads a model's output as its run did."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import tiny
from torch import nn

from fling.pipeline import Run
from fling.serve.predict import Predictor
from fling.serve.pretrain import pretrain
from fling.utils.registry_utils import DATASET_REGISTRY, MODEL_REGISTRY


@MODEL_REGISTRY.register('features_then_logits')
class FeaturesThenLogits(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.body, self.head = nn.Linear(16, 7), nn.Linear(7, outputs)

    def forward(self, x):
        features = self.body(x.flatten(1))
        return features, self.head(features)


@pytest.mark.parametrize('outputs', [1, 3])
def test_one_logit_and_several_labels_are_predicted_by_a_sigmoid(tmp_path, outputs):
    generator = np.random.default_rng(0)
    images, labels = generator.integers(256, size=(40, 4, 4), dtype=np.uint8), generator.integers(2, size=(40, outputs))
    samples = list(zip(torch.from_numpy(images[:, None]) / 255, torch.from_numpy(labels), strict=True))
    DATASET_REGISTRY.register('labelled_photos')(lambda cfg, train: samples)
    Image.fromarray(images[0]).save(tmp_path / 'photo.png')
    data = dict(dataset='labelled_photos')
    config = tiny(tmp_path / 'run', data=data, model=dict(name='features_then_logits', outputs=outputs))
    pretrain(config, tmp_path / 'model', epochs=1, samples=20)
    logits = Run(tmp_path / 'model/pretraining').model()(torch.from_numpy(images[:1]) / 255)[1][0]
    shares = logits.sigmoid().tolist()
    expected = dict(zip('012', shares if outputs > 1 else [1 - shares[0], shares[0]], strict=False))
    for source in ('model', 'model/pretraining'):
        (found,) = Predictor(tmp_path / source, only_transforms=True)([tmp_path / 'photo.png'])
        assert dict(found) == pytest.approx(expected, abs=1e-6)
