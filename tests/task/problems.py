"""A small problem for each form of targets, and a way to run one."""

import torch
from support import tiny
from torch import nn

from fling.config.dicts import merge
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import DATASET_REGISTRY, MODEL_REGISTRY

SAMPLES = 24


def _hidden(y, generator):
    """About a quarter of the targets are ignored, and all of the first three samples'."""
    y = y.masked_fill(torch.rand(y.shape, generator=generator) < 0.25, -100)
    y[:3] = -100
    return y


def _tokens(generator):
    return torch.randint(6, (SAMPLES, 5), generator=generator)


def _rows(generator):
    return torch.randn(SAMPLES, 6, generator=generator)


def _images(generator, *size):
    return torch.randn(SAMPLES, 3, *(size or (4, 5)), generator=generator)


def linear(outputs):
    return lambda: nn.Linear(6, outputs)


PROBLEMS = {  # inputs, their targets, and a model
    'classes': (_rows, lambda x, g: x.argmax(1), linear(6)),
    'hidden classes': (_rows, lambda x, g: _hidden(x.argmax(1), g), linear(6)),
    'column of labels': (_rows, lambda x, g: x.argmax(1, keepdim=True), linear(6)),
    'soft labels': (_rows, lambda x, g: x.softmax(1), linear(6)),
    'two logits': (_rows, lambda x, g: (x[:, 0] > 0.3).long(), linear(2)),
    'one logit': (_rows, lambda x, g: _hidden((x[:, 0] > 0.3).long(), g), linear(1)),
    'one logit, floats': (_rows, lambda x, g: (x[:, :1] > 0.3).float(), linear(1)),
    'labels': (_rows, lambda x, g: _hidden((x[:, :3] > 0).long(), g), linear(3)),
    'labels, floats': (_rows, lambda x, g: (x[:, :3] > 0).float(), linear(3)),
    'signs': (_rows, lambda x, g: x[:, 0].sign().long(), linear(1)),
    'sigmoid': (_rows, lambda x, g: (x[:, 0] > 0).long(), lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())),
    'one-hot': (_rows, lambda x, g: torch.eye(6, dtype=torch.int64)[x.argmax(1)], linear(6)),
    'value': (_rows, lambda x, g: x.sum(1), linear(1)),
    'values': (_rows, lambda x, g: _hidden(x[:, :2] + 1, g), linear(2)),
    'pixels': (_images, lambda x, g: _hidden(x.argmax(1), g), lambda: nn.Conv2d(3, 3, 1)),
    'mask': (_images, lambda x, g: (x[:, :1] > 0.3).long(), lambda: nn.Conv2d(3, 1, 1)),
    'voxels': (lambda g: _images(g, 2, 3, 4), lambda x, g: x.argmax(1), lambda: nn.Conv3d(3, 3, 1)),
    'square': (lambda g: _images(g, 3, 3), lambda x, g: x.argmax(1), lambda: nn.Conv2d(3, 3, 1)),
    'tags': (_tokens, lambda x, g: _hidden((x + 1) % 6, g), lambda: nn.Embedding(6, 6)),
    'text': (_tokens, _hidden, lambda: nn.Embedding(6, 6)),
}


def data_of(name, train=False):
    inputs, targets, _ = PROBLEMS[name]
    generator = torch.Generator().manual_seed(int(train))
    x = inputs(generator)
    return x, targets(x, generator)


@DATASET_REGISTRY.register('problem')
def dataset(cfg, train):
    order = slice(None, None, -1 if cfg.extra.get('reverse') and not train else 1)
    return list(zip(*data_of(cfg.extra.problem, train), strict=True))[order]


@MODEL_REGISTRY.register('problem')
def model(problem):
    torch.manual_seed(0)
    return PROBLEMS[problem][2]()


def config(folder, name, task='auto', **sections):
    """Four clients share all the data. By default each takes one step a round, on all of its part."""
    base = tiny(
        folder,
        data=dict(dataset='problem', task=task, sample_method=dict(name='iid', train_num=0, test_num=0)),
        model=dict(name='problem', problem=name),
        learn=dict(global_eps=1, batch_size=SAMPLES, optimizer=dict(lr=0.5)),
        extra=dict(problem=name),
    )
    if 'name' in sections.get('model', {}):
        base['model'] = {}
    return merge(base, sections)


def run_problem(folder, name, task='auto', pipeline=generic_model_pipeline, **sections):
    return pipeline(config(folder, name, task, **sections))


def scores(run, prefix='after_aggregation_test/test_'):
    return {tag.removeprefix(prefix): run.last(tag) for tag in run.metrics if tag.startswith(prefix)}
