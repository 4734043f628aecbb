"""Each task trains as plain PyTorch would, and whatever is unclear is asked about."""

import types

import numpy as np
import pytest
import torch
from support import tiny
from task.problems import PROBLEMS, config, data_of, model, run_problem, scores
from torch import nn
from torch.nn import functional as F
from toy import by_hand

from fling.component.client import BaseClient
from fling.dataset import get_dataset
from fling.pipeline import generic_model_pipeline, generic_model_visualization_pipeline
from fling.task import Classification, Task
from fling.utils import compile_config
from fling.utils.errors import ConfigError, FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY, TASK_REGISTRY


def binary(logits, y):
    return F.binary_cross_entropy_with_logits(logits.flatten()[y.flatten() != -100], y[y != -100].float())


@pytest.mark.parametrize(
    ('name', 'task', 'loss'),
    [
        ('soft labels', 'classification', F.cross_entropy),
        ('one logit', 'auto', binary),
        ('labels, floats', 'multi_label', binary),
        ('mask', 'auto', binary),
        ('value', 'auto', lambda z, y: F.mse_loss(z[:, 0], y)),
        ('values', 'auto', lambda z, y: F.mse_loss(z[y != -100], y[y != -100])),
        ('pixels', 'auto', F.cross_entropy),
        ('text', 'causal_lm', lambda z, y: F.cross_entropy(z[:, :-1].mT, y[:, 1:])),
    ],
)
def test_a_step_is_gradient_descent_on_the_usual_loss(tmp_path, name, task, loss):
    run = run_problem(tmp_path, name, task, client=dict(client_num=1), learn=dict(engine='cohort', metrics=[]))
    (x, y), start = data_of(name, train=True), model(name)
    loss(start(x), y).backward()
    for ours, theirs in zip(run.model().parameters(), start.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs - 0.5 * theirs.grad)


@pytest.mark.parametrize(
    ('name', 'task', 'learn', 'message'),
    [
        ('labels, floats', 'auto', {}, 'are 0 or 1'),
        ('soft labels', 'auto', {}, 'sum to 1'),
        ('text', 'auto', {}, "'causal_lm'"),
        ('square', 'auto', {}, "could be 'classification' or 'segmentation'"),
        ('pixels', 'classification', {}, 'do not suit Classification'),
        ('classes', 'regression', {}, 'one output for each target'),
        ('classes', 'causal_lm', {}, 'do not suit CausalLM'),
        ('value', 'classification', {}, 'takes targets from 0 to 1'),
        ('signs', 'auto', {}, 'takes targets from 0 to 1'),
        ('sigmoid', 'auto', {}, 'ends in a sigmoid'),
        ('one-hot', 'auto', {}, 'sum to 1'),
        ('labels', 'classification', {}, 'do not sum to 1'),
        ('value', 'auto', dict(metrics=['auroc']), "'auroc' needs classes"),
        ('value', 'regresion', {}, 'unknown task'),
    ],
)
def test_what_is_unclear_or_unfit_is_refused_by_name(tmp_path, name, task, learn, message):
    with pytest.raises(FlingError, match=f'data.task: .*{message}'):
        run_problem(tmp_path, name, task, learn=learn)


OUTPUTS = {
    'dict': lambda features, logits: {'hidden': logits * 2, 'logits': logits},
    'object': lambda features, logits: types.SimpleNamespace(logits=logits, hidden=features),
    'named otherwise': lambda features, logits: {'hidden': features, 'out': logits},
    'first': lambda features, logits: (logits, features),
    'last': lambda features, logits: (features, logits),
    'after a loss': lambda features, logits: (logits.sum(), logits),
    'with an auxiliary head': lambda features, logits: (logits, features[:, :6]),
    'two heads by name': lambda features, logits: {'aux': features[:, :6], 'out': logits},
}


@MODEL_REGISTRY.register('several_outputs')
class SeveralOutputs(nn.Module):
    def __init__(self, form, width=9):
        super().__init__()
        self.body, self.head, self.form = nn.Linear(6, width), nn.Linear(width, 6), form

    def forward(self, x):
        features = self.body(x)
        return OUTPUTS[self.form](features, self.head(features))


def assert_scores_the_head(run):
    net, (x, y) = run.model(), data_of('classes')
    assert scores(run)['loss'] == pytest.approx(F.cross_entropy(net.head(net.body(x)), y).item())


@pytest.mark.parametrize('form', list(OUTPUTS)[:-1])
def test_the_logits_are_found_in_any_output(tmp_path, form):
    run = run_problem(tmp_path, 'classes', model=dict(name='several_outputs', form=form), learn=dict(engine='cohort'))
    assert_scores_the_head(run)


@pytest.mark.parametrize(('form', 'width', 'part'), [('last', 6, 1), ('two heads by name', 9, 'out')])
def test_an_ambiguous_output_asks_for_the_key_that_settles_it(tmp_path, form, width, part):
    net = dict(name='several_outputs', form=form, width=width)
    with pytest.raises(ConfigError, match=r'learn\.output: the model returns a'):
        run_problem(tmp_path, 'classes', model=net)
    assert_scores_the_head(run_problem(tmp_path, 'classes', model=net, learn=dict(output=part)))


def test_a_hand_written_pipeline_finds_the_logits_too(tmp_path):
    settings = config(tmp_path, 'classes', model=dict(name='several_outputs', form='last'))
    data, (x, y) = get_dataset(compile_config(settings), train=False), data_of('classes')
    (client,) = by_hand(settings, [data], [data])[1].clients
    assert client.test()['test_loss'] == pytest.approx(F.cross_entropy(client.model(x)[1], y).item())


def test_an_objective_may_use_the_criterion_for_other_targets_than_the_datasets(tmp_path):
    @CLIENT_REGISTRY.register('reconstructing_client')
    class Reconstructing(BaseClient):
        def objective(self, model, batch, context):
            return self.measure(model(batch['x']), batch['x'])

    run, (x, _) = run_problem(tmp_path, 'classes', algorithm='reconstructing'), data_of('classes', train=True)
    assert run.last('train/train_loss') == pytest.approx(F.mse_loss(model('classes')(x), x).item())


@pytest.mark.parametrize(('name', 'given', 'width'), [('labels', {}, 3), ('one logit', dict(class_number=1), 1)])
def test_a_built_in_model_gets_as_many_outputs_as_the_task_needs(tmp_path, name, given, width):
    run = run_problem(tmp_path, name, model=dict(name='logistic', **given))
    x, y = data_of(name)
    assert run.model()(x).shape[1] == width
    assert scores(run)['loss'] == pytest.approx(binary(run.model()(x), y).item())


def test_tasks_of_ones_own_are_stacked(tmp_path):
    @TASK_REGISTRY.register('smoothed')
    class Smoothed(Classification):
        def loss(self, output, target):
            return F.cross_entropy(*self.rows(output, target), label_smoothing=0.2)

    @TASK_REGISTRY.register('summed_by_sample')
    class SummedBySample(Task):
        def loss(self, output, target):
            return F.cross_entropy(output.mT, target, reduction='sum') / len(target)

        def count(self, target):
            return len(target)

    x, y = data_of('tags')
    for task, options in (('smoothed', dict(label_smoothing=0.2)), ('summed_by_sample', dict(reduction='sum'))):
        run = run_problem(tmp_path / task, 'tags', task, learn=dict(engine='cohort', test_batch_size=5))
        expected = F.cross_entropy(run.model()(x).mT, y, **options).item() / (len(y) if 'reduction' in options else 1)
        assert scores(run)['loss'] == pytest.approx(expected)


@DATASET_REGISTRY.register('with_more_keys')
def with_more_keys(cfg, train):
    pairs = enumerate(zip(*data_of('classes', train), strict=True))
    return [{'input': {'a': x[:2], 'b': x[2:]}, 'class_id': y, 'weight': i / 8, 'name': 'n' * i} for i, (x, y) in pairs]


@MODEL_REGISTRY.register('two_inputs')
class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = PROBLEMS['classes'][2]()

    def forward(self, a, b):
        return self.linear(torch.cat([a, b], 1))


@pytest.mark.parametrize('engine', ['plain', 'loop', 'cohort', 'auto', 'free'])
def test_every_key_of_a_batch_reaches_the_hooks(tmp_path, engine):
    """Texts cannot be stacked. That stops only a step that reads them."""

    @CLIENT_REGISTRY.register('keyed_client')
    class Keyed(BaseClient):
        def objective(self, model, batch, context):
            loss, metrics = super().objective(model, batch, context)
            letters = sum(map(len, batch['name'])) / len(batch['y']) if engine != 'cohort' else 11.5
            return loss, metrics | {'weight': batch['weight'].mean(), 'letters': letters}

    if engine == 'free':
        Keyed.preprocess_data = lambda self, data: BaseClient.preprocess_data(self, data)
    data = dict(dataset='with_more_keys', sample_method=dict(name='iid', train_num=0, test_num=0))
    learn = dict(engine=engine.replace('free', 'auto'), batch_size=4)
    run = generic_model_pipeline(
        tiny(tmp_path, algorithm='keyed', data=data, model=dict(name='two_inputs'), learn=learn)
    )
    assert (run.last('train/weight'), run.last('train/letters')) == pytest.approx((11.5 / 8, 11.5))
    x, y = data_of('classes')
    assert scores(run)['loss'] == pytest.approx(F.cross_entropy(run.model().linear(x), y).item())


@pytest.mark.parametrize('algorithm', ['fedavg', 'fedmoon', 'fedproto', 'pfedsd', 'qfedavg'])
def test_a_client_whose_targets_are_all_ignored_has_not_diverged(tmp_path, monkeypatch, algorithm):
    x, y = data_of('classes')
    pairs = list(zip(x[:2], [-100, y[1]], strict=True))
    monkeypatch.setitem(DATASET_REGISTRY.own, 'problem', lambda cfg, train: pairs)
    sections = dict(algorithm=algorithm, client=dict(client_num=2), learn=dict(finetune_eps=1))
    run = run_problem(tmp_path, 'classes', 'classification', **sections)
    assert run.last('train/train_loss') == pytest.approx(F.cross_entropy(model('classes')(x[1]), y[1]).item())


def test_a_batch_of_ignored_tokens_has_a_loss_of_zero():
    assert Classification().loss(torch.randn(2, 3, 4), torch.full((2, 3), -100)) == 0


class Keywords(nn.Embedding):
    def forward(self, input_ids, attention_mask, decoder_input_ids):
        return super().forward(input_ids)


def test_the_landscape_takes_dicts_of_inputs_and_weighs_every_token_alike(tmp_path, monkeypatch):
    x, y = data_of('text')
    samples = [
        dict(input_ids=ids, attention_mask=[1] * 5, decoder_input_ids=[1] * (1 + i % 3), labels=labels)
        for i, (ids, labels) in enumerate(zip(x, y, strict=True))
    ]
    monkeypatch.setitem(DATASET_REGISTRY.own, 'problem', lambda cfg, train: samples)
    monkeypatch.setitem(MODEL_REGISTRY.own, 'problem', lambda problem: Keywords(6, 6))
    sections = dict(learn=dict(test_batch_size=2), extra=dict(landscape=dict(resolution=3)))
    run = run_problem(tmp_path, 'text', 'causal_lm', generic_model_visualization_pipeline, **sections)
    expected = F.cross_entropy(run.model().weight[x][:, :-1].mT, y[:, 1:]).item()
    assert np.load(run.path / 'landscape.npz')['losses'][1, 1] == pytest.approx(expected)
