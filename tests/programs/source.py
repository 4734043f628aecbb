"""Joins random pieces into the source of a program."""

import random
import textwrap

from programs import hooks, models
from programs.piece import Piece

_PROGRAM = """\
import collections, contextlib, dataclasses, functools, itertools, math, random, types

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from fling import pipeline
from fling.component.client import BaseClient, Phase, get_client
from fling.component.group import ParameterServerGroup, get_group
from fling.component.server import get_server
from fling.dataset import get_dataset
from fling.dataset.base import Source
from fling.utils import Logger, compile_config, get_launcher
from fling.utils.data_utils import data_sampling
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, GROUP_REGISTRY, MODEL_REGISTRY

FAST, DTYPE, SIZES = {fast!r}, torch.{precision}, {sizes}
CONFIG = {config}
{top}


@DATASET_REGISTRY.register('generated')
class Data({base}):
    def __init__(self, cfg, train):
        self.client_ids = [i for i, size in enumerate(SIZES) for _ in range(size if train else 2)]
        n = len(self.client_ids)
        with torch.random.fork_rng([]):
            torch.manual_seed({seed} + train)
            self.x = torch.{inputs}.tolist()
{reading}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{init}
        self.head = nn.Linear(6, 3)

    def forward(self, x):
{forward}
        return self.head(h)


@MODEL_REGISTRY.register('generated')
def build(noise: float = 0.0):
    with torch.random.fork_rng([]):
        torch.manual_seed({seed})
        model = Net().to(DTYPE)
        for parameter in model.parameters():
            parameter.data.mul_(1 + noise * torch.randn_like(parameter))
    return model


@CLIENT_REGISTRY.register('generated_client')
class Client(BaseClient):
{client}


@GROUP_REGISTRY.register('generated_group')
class Group(ParameterServerGroup):
    def combine(self, gathered):
        super().combine(gathered)
{server}


def final_state():
    state = dict()
{final}
    return state


def main(config):
{main}
"""

_ONE_BY_ONE = """
    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return dict(input=torch.tensor(self.x[i]), class_id=i % 3)
"""
_IN_BLOCKS = """\
        super().__init__(cfg, train)
        self.client_ids, self.targets = np.array(self.client_ids), np.arange(n) % 3

    def read(self, rows, device):
        return torch.tensor(self.x)[rows]
"""
_OBJECTIVE = """
def objective(self, model, batch, context):
    out = model(batch['x'])
    loss, metrics = self.measure(out, batch['y'])
{objective}
    return loss, metrics
"""
_GRADIENT = '\ndef gradient(self, step):\n    g = step.grad()\n{gradient}\n    return g\n'
_TRAIN = """
def train(self, lr, device=None):
    with contextlib.ExitStack() as undo:
{train}
        return super().train(lr)
"""
_ROUND_HOOKS = """
def before_train(self):
    super().before_train()
{before}

def context(self):
    context = dict()
{context}
    self.given = context
    return context

def after_train(self, outcome):
    context = vars(self).pop('given')
{after}
"""
_PHASES = """
def phases(self, lr):
    def after_epoch(outcome):
{epoch}

    self.before_train()
    {first}
    outcome = yield Phase(context=self.context(), {keywords})
    self.after_train(outcome)
"""
_FIRST_PHASES = [
    "yield Phase(context=self.context(), trainable=['head.weight', 'head.bias'], epochs=1, prefix='head_')",
    "yield Phase(train=False, data=self.train_dataset, prefix='before_')",
    'side = yield Phase(weights=self.weights, context=self.context(), epochs=1, lr=lr / 2, stream=1, prefix=None)\n'
    "    self.model.head.bias.data.copy_(side.weights['head.bias'])",
]

_PIPELINE = """
run = pipeline.{name}_model_pipeline(config, seed=0)
state = final_state()
weights = dict(torch.load(run.path / 'model.ckpt'))
for i in {personal}:
    weights |= {{f'{{i}}/{{name}}': x for name, x in run.client_model(i).state_dict().items()}}
return weights, run.metrics, state
"""
_BY_HAND = """
args = compile_config(config, seed=0)
group, launcher = get_group(args, Logger(args.other.logging_path, quiet=True)), get_launcher(args)
group.server = get_server(args, test_dataset=get_dataset(args, train=False))
for i, shard in enumerate(data_sampling(get_dataset(args, train=True), args, seed=0)):
    group.append(get_client(args, i, train_dataset=shard))
group.initialize()
weights, curves = dict(), collections.defaultdict(dict)
for r in range(args.learn.global_eps):
    cohort = list(group.clients)[r % 2 :]
    for client, metrics in zip(cohort, launcher.launch(clients=cohort, task_name='train', lr=0.05 / (1 + r))):
        weights |= {f'{client.client_id}/{name}': x.clone() for name, x in client.model.state_dict().items()}
        for name, value in metrics.items():
            curves[f'{client.client_id}/{name}'][r] = value
    group.aggregate(r)
return weights | dict(group.server.glob_dict), curves, final_state()
"""

_OPTIMIZERS = [
    *[dict(name='sgd', lr=0.05)] * 3,
    dict(name='sgd', lr=0.03, momentum=0.9, weight_decay=0.01),
    dict(name='sgd', lr=0.03, momentum=0.8, nesterov=True),
    dict(name='sgd', lr=0.03, momentum=0.8, dampening=0.3),
    dict(name='adam', lr=0.01, eps=1e-4, weight_decay=0.01),
    dict(name='adam', lr=0.01, eps=1e-4, amsgrad=True),
    dict(name='adamw', lr=0.01, eps=1e-4),
]
_OTHER_OPTIMIZERS = [dict(name='rmsprop', lr=0.003, eps=1e-4), dict(name='adagrad', lr=0.02, eps=1e-4)]
_DEPTHS = dict(top=0, client=0, init=2, forward=2, epoch=2, train=2, server=2)


def source_of(seed):
    """A module whose ``main(config)`` returns weights, curves and the final values of its shared state."""
    rng = random.Random(seed)
    wide = rng.random() < 0.08
    inputs, features = _features(rng, wide)
    text = {place: _lines(features, place) for place in Piece._fields}
    text['client'] = textwrap.indent(_client(rng, text), '    ')
    config, main = _experiment(rng, wide)
    sizes = rng.choices(rng.choice([[4, 8], [4, 6, 6], [2, 6, 10]]), k=config['client']['client_num'])
    in_blocks = rng.random() < 0.3  # Such samples are known to repeat, so what no step changes is computed once.
    if in_blocks and rng.random() < 0.7:
        frozen = f'[*self.parameters()][:-1][: {rng.choice([2, 4, None])}]'
        text['init'] += f'\n        for x in {frozen}:\n            x.requires_grad_(False)'
    return _PROGRAM.format(
        base='Source' if in_blocks else 'torch.utils.data.Dataset',
        reading=_IN_BLOCKS if in_blocks else _ONE_BY_ONE,
        **text,
        fast=rng.choice(['auto', 'loop', 'loop']) if wide else 'auto',
        precision=config['learn']['precision'],
        main=textwrap.indent(main.strip(), '    '),
        seed=seed,
        inputs=inputs,
        sizes=sizes,
        config=config,
    )


def _features(rng, wide):
    """The inputs, and the pieces of each feature."""
    inputs, stem = rng.choice(models.STEMS)
    pieces = [stem]
    if wide:
        middle = rng.sample(models.ON_WIDE_IMAGES, rng.randint(1, 2))
        inputs, pieces = models.IMAGE, [models.WIDE_STEM, *middle, models.WIDE_END]
    elif inputs is models.IMAGE and rng.random() < 0.7:
        middle = rng.sample(models.IN_BLOCKS, rng.randint(2, 5))
        inputs, pieces = models.LARGE_IMAGE, [models.BLOCK_STEM, *middle, models.BLOCK_END]
    body = [] if wide else rng.sample(models.FORMULAS, rng.randint(0, 2)) + rng.sample(models.LAYERS, rng.randint(0, 2))
    body += rng.sample(hooks.HOOKS, rng.randint(0, 2))
    if rng.random() < 0.12:
        body.append(rng.choice(hooks.AWKWARD_HOOKS + ([] if wide else models.AWKWARD_LAYERS)))
    features = [[piece] for piece in body] + [
        hooks.state(rng) for _ in range(rng.choices([0, 1, 2], [30 if wide else 13, 9, 1])[0])
    ]
    rng.shuffle(features)
    return inputs, [[piece] for piece in pieces] + features


def _lines(features, place):
    parts = [getattr(piece, place).replace('$', str(i)) for i, pieces in enumerate(features) for piece in pieces]
    return textwrap.indent('\n'.join(filter(None, parts)), '    ' * _DEPTHS.get(place, 1))


def _client(rng, text):
    methods = {'objective': _OBJECTIVE, 'gradient': _GRADIENT, 'train': _TRAIN}
    body = ''.join(method.format(**text) for place, method in methods.items() if text[place])
    first = rng.choice(_FIRST_PHASES) if rng.random() < 0.12 else ''
    if first or any(text[place] for place in ('before', 'context', 'after', 'epoch')):
        body += _ROUND_HOOKS.format(**text)
    if first or text['epoch']:
        keywords = 'after_epoch=after_epoch' if text['epoch'] else ''
        body += _PHASES.format(epoch=text['epoch'] or '        pass', first=first, keywords=keywords)
    return text['client'] + body or 'pass'


def _experiment(rng, wide):
    optimizer = rng.choice(_OPTIMIZERS[:6] if wide else _OTHER_OPTIMIZERS if rng.random() < 0.04 else _OPTIMIZERS)
    config = dict(
        data=dict(dataset='generated', sample_method=dict(name='natural')),
        model=dict(name='generated'),
        client=dict(name='generated_client', client_num=4),
        group=dict(name='generated_group'),
        learn=dict(
            global_eps=2 if wide else rng.choice([2, 2, 3]),
            local_eps=1 if wide else rng.choice([1, 2]),
            batch_size=4,
            optimizer=optimizer,
            precision='float32' if wide else 'float64',
        ),
        launcher=dict(name='serial'),
    )
    kind = rng.choices(['generic', 'personalized', 'by hand'], [4, 1, 7])[0]
    if kind == 'by hand':
        return config, _BY_HAND
    if rng.random() < 0.25:
        config['client'] |= dict(client_num=5, sample_rate=0.8)
    if kind == 'personalized':
        config['learn']['finetune_eps'] = rng.randint(0, 1)
        config['group']['aggregation_parameters'] = dict(name='except', keywords=['head'])
    return config, _PIPELINE.format(name=kind, personal='(0, 3)' if kind == 'personalized' else '()')
