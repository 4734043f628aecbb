"""`fling predict` reads a model's output as its run did."""

import types

import numpy as np
import pytest
import torch
from PIL import Image
from support import tiny
from torch import nn

from fling.pipeline import Run
from fling.serve.archive import read_zip
from fling.serve.bundle import FlingModel
from fling.serve.predict import Predictor
from fling.serve.pretrain import pretrain
from fling.serve.scoring import ServedScorer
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


@MODEL_REGISTRY.register('narrow_body')
class NarrowBody(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 16).bfloat16().requires_grad_(False), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.body(x.flatten(1).bfloat16()).float())


def test_pretraining_takes_whole_epochs_and_the_server_scores_a_narrow_body_as_it_is(tmp_path):
    config = tiny(tmp_path / 'run', model=dict(name='narrow_body'), learn=dict(local_steps=1))
    archive = pretrain(config, tmp_path / 'model', epochs=1, samples=20).read_bytes()
    run, served = Run(tmp_path / 'model/pretraining'), FlingModel(read_zip(archive), None, None)
    assert run.config.learn.local_steps is None
    (tmp_path / 'test.py').write_text(f'exp_args = {config!r}')
    scorer = ServedScorer(types.SimpleNamespace(test_images=None, test_config=tmp_path / 'test.py'), archive, served)
    assert scorer.score(served)['test_loss'] == pytest.approx(run.last('after_aggregation_test/test_loss'))
