"""Every logged score is that of the whole set, as scikit-learn computes it."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from support import python
from task.problems import config, data_of, run_problem, scores
from torch.nn import functional as F

from fling import jit
from fling.component.client import get_client
from fling.engine.backends.cpu import scores as kernels
from fling.engine.cohort.program import Program
from fling.pipeline import personalized_model_pipeline
from fling.task import statistics
from fling.utils import VariableMonitor, compile_config
from fling.utils.errors import ConfigError
from fling.utils.monitor import summarize
from fling.utils.registry_utils import LOSS_REGISTRY, METRIC_REGISTRY

OF_CLASSES = ['acc', 'balanced_acc', 'f1', 'dice', 'iou', 'auroc', 'auprc', 'perplexity']
OF_VALUES = ['mae', 'mse', 'rmse', 'r2']
pytestmark = pytest.mark.filterwarnings('ignore:y_pred contains classes')


def of_classes(logits, y):
    """For logits ``[N, C]`` or ``[N]``."""
    logits, y = logits[y != -100].double(), y[y != -100].long()
    shares = torch.stack([1 - logits.sigmoid(), logits.sigmoid()], 1) if logits.dim() == 1 else logits.softmax(1)
    binary, guess = shares.shape[1] == 2, shares.argmax(1)
    average, ranked = ('binary', [1]) if binary else ('macro', y.unique().tolist())
    loss = sk.log_loss(y, shares, labels=range(shares.shape[1]))
    return {
        'acc': sk.accuracy_score(y, guess),
        'balanced_acc': sk.balanced_accuracy_score(y, guess),
        'f1': sk.f1_score(y, guess, average=average),
        'dice': sk.f1_score(y, guess, average=average),
        'iou': sk.jaccard_score(y, guess, average=average),
        'auroc': np.mean([sk.roc_auc_score(y == k, shares[:, k]) for k in ranked]),
        'auprc': np.mean([sk.average_precision_score(y == k, shares[:, k]) for k in ranked]),
        'perplexity': math.exp(loss),
        'loss': loss,
    }


def of_labels(logits, y):
    each = [of_classes(logits[:, k], y[:, k]) for k in range(y.shape[1])]
    together = of_classes(logits.flatten(), y.flatten())
    means = {name: np.mean([x[name] for x in each]) for name in together}
    return means | {name: together[name] for name in ('acc', 'perplexity', 'loss')}


def of_values(output, y):
    y = y.view(output.shape)
    mse, columns = sk.mean_squared_error(y[y != -100], output[y != -100]), zip(y.T, output.T, strict=True)
    return {
        'mae': sk.mean_absolute_error(y[y != -100], output[y != -100]),
        'mse': mse,
        'rmse': math.sqrt(mse),
        'r2': np.mean([sk.r2_score(a[a != -100].numpy(), b[a != -100].numpy()) for a, b in columns]),
        'loss': mse,
    }


def of_soft_labels(logits, y):
    loss = F.cross_entropy(logits, y).item()
    return of_classes(logits, y.argmax(1)) | {'loss': loss, 'perplexity': math.exp(loss)}


def of_pixels(logits, y):
    return of_classes(logits.movedim(1, -1).flatten(0, -2), y.flatten())


def of_one_logit(logits, y):
    return of_classes(logits.flatten(), y.flatten())


REFERENCES = {  # what the config says, the task that it comes to, and the scores
    'classes': ('auto', 'classification', of_classes),
    'hidden classes': ('auto', 'classification', of_classes),
    'column of labels': ('auto', 'classification', lambda z, y: of_classes(z, y[:, 0])),
    'soft labels': ('classification', 'classification', of_soft_labels),
    'two logits': ('auto', 'classification', of_classes),
    'one logit': ('auto', 'classification', of_one_logit),
    'one logit, floats': ('classification', 'classification', of_one_logit),
    'labels': ('auto', 'multi_label', of_labels),
    'labels, floats': ('multi_label', 'multi_label', of_labels),
    'value': ('auto', 'regression', of_values),
    'values': ('auto', 'regression', of_values),
    'pixels': ('auto', 'segmentation', of_pixels),
    'mask': ('auto', 'segmentation', of_one_logit),
    'voxels': ('auto', 'segmentation', of_pixels),
    'square': ('segmentation', 'segmentation', of_pixels),
    'tags': ('auto', 'classification', lambda z, y: of_classes(z.flatten(0, 1), y.flatten())),
    'text': ('causal_lm', 'causal_lm', lambda z, y: of_classes(z[:, :-1].flatten(0, 1), y[:, 1:].flatten())),
}


def output_of(run, x):
    return run.model()(x).detach()


@pytest.mark.parametrize('name', REFERENCES)
def test_scores_are_scikit_learns_on_every_engine_batch_size_and_order(tmp_path, name):
    given, task, reference = REFERENCES[name]
    (x, y), trainings = data_of(name), []
    for engine, size, reverse in (('plain', 100, False), ('loop', 1, False), ('cohort', 5, True)):
        metrics = OF_VALUES if task == 'regression' else OF_CLASSES
        learn = dict(engine=engine, test_batch_size=size, metrics=metrics, batch_size=4, local_eps=2)
        run = run_problem(tmp_path / engine, name, given, learn=learn, extra=dict(reverse=reverse))
        assert scores(run) == pytest.approx(reference(output_of(run, x), y), rel=1e-5)
        assert run.config.other.inferred.task == task
        assert (run.record['engine'], run.record.get('engine_notes', [])) == (engine, [])
        trainings.append(scores(run, 'train/train_'))
    assert trainings[1:] == [pytest.approx(trainings[0], rel=1e-4)] * 2


@pytest.mark.parametrize('name', ['hidden classes', 'labels', 'values', 'pixels', 'text'])
def test_clients_scores_are_pooled_in_training_testing_and_fine_tuning(tmp_path, name, monkeypatch):
    """At a rate of almost 0 the model stays as it is, so each pooled score is that of one model on all the data."""
    monkeypatch.setattr(statistics, '_REDUCE_AT_BYTES', 200)
    given, task, reference = REFERENCES[name]
    metrics = OF_VALUES if task == 'regression' else OF_CLASSES
    learn = dict(metrics=metrics, batch_size=4, test_batch_size=4, local_eps=2, optimizer=dict(lr=1e-12))
    run = run_problem(tmp_path, name, given, personalized_model_pipeline, learn=learn)
    for prefix in ('train/train_', 'after_aggregation_test/test_', 'global_test/test_', 'finetune/test_'):
        x, y = data_of(name, train='train' in prefix)
        expected = reference(output_of(run, x), y)
        assert {key: scores(run, prefix)[key] for key in expected} == pytest.approx(expected, rel=1e-5), prefix


def client_with(tmp_path, x, y, name='two logits', **learn):
    args = compile_config(config(tmp_path, name, learn=learn))
    data = list(zip(x, y, strict=True))
    return get_client(args, 0, data, data)


def test_a_client_with_one_class_has_no_auroc_but_counts_in_the_pooled_one(tmp_path):
    x, y = data_of('two logits')
    parts = [y == 0, y == 1, y >= 0]
    clients = [client_with(tmp_path, x[part], y[part], metrics=['auroc']) for part in parts]
    figures = summarize([(i, len(client.test_dataset), client.test()) for i, client in enumerate(clients)])
    whole = of_classes(clients[0].model(x).detach(), y)['auroc']
    assert [figures[f'test_auroc{end}'] for end in ('', '_client_mean', '_worst_tenth')] == pytest.approx([whole] * 3)
    assert 'test_auroc' not in summarize([(0, 5, clients[0].test())])
    monitor = VariableMonitor()  # as a hand-written pipeline does it
    for client in clients[:2]:
        monitor.append({**client.test()})
    assert monitor.variable_mean()['test_auroc'] == pytest.approx(whole)


@pytest.mark.parametrize('scale', [1e-9, 1e3])
def test_auroc_keeps_the_order_of_tiny_and_of_saturated_logits(tmp_path, scale):
    x, y = data_of('two logits')
    client, monitor = client_with(tmp_path, x, y, metrics=['auroc', 'auprc']), VariableMonitor()
    logits = scale * (x[:, :1] + x[:, 1:2])
    monitor.append(client.measure(logits, y, 'test')[1], len(y))
    found = monitor.variable_mean()
    assert found['test_auroc'] == pytest.approx(sk.roc_auc_score(y, logits))
    assert found['test_auprc'] == pytest.approx(sk.average_precision_score(y, logits))


@pytest.fixture
def registered(monkeypatch):
    """What a test registers is gone after it."""
    for registry in (METRIC_REGISTRY, LOSS_REGISTRY):
        monkeypatch.setattr(registry, 'own', dict(registry.own))


@pytest.mark.parametrize('launcher', [dict(name='serial'), dict(name='multiprocessing', num_proc=1)])
def test_registered_losses_and_metrics_get_the_whole_set(tmp_path, registered, launcher):
    from torchmetrics.classification import BinaryAUROC, BinaryMatthewsCorrCoef

    def weighted(output, y):
        return F.cross_entropy(output, y, torch.tensor([1.0, 9.0]))

    LOSS_REGISTRY.register('weighted')(weighted)
    METRIC_REGISTRY.register('median')(lambda output, y: np.median(output.numpy()))
    METRIC_REGISTRY.register('ones', per_batch=True)(lambda output, y: y.float().mean())
    METRIC_REGISTRY.register('mcc')(BinaryMatthewsCorrCoef)
    METRIC_REGISTRY.register('area')(BinaryAUROC())
    learn = dict(loss='weighted', metrics=['median', 'ones', 'mcc', 'area', 'acc'], test_batch_size=2, engine='cohort')
    pipeline, (x, y) = personalized_model_pipeline, data_of('two logits')
    run = run_problem(tmp_path, 'two logits', pipeline=pipeline, learn=learn | dict(finetune_eps=0), launcher=launcher)
    logits = output_of(run, x)
    expected = {
        'loss': weighted(logits, y).item(),
        'median': np.median(logits),
        'ones': y.float().mean().item(),
        'mcc': sk.matthews_corrcoef(y, logits.argmax(1)),
        'area': sk.roc_auc_score(y, logits[:, 1] - logits[:, 0]),
    }
    for prefix in ('after_aggregation_test/test_', 'global_test/test_'):
        assert {key: scores(run, prefix)[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert run.record['higher_is_better'].items() >= {'median': None, 'mcc': True}.items()
    assert 'mcc_worst_tenth' in scores(run)
    assert 'median_worst_tenth' not in scores(run)


def test_a_registered_loss_of_pixels_does_not_depend_on_the_batch_size(tmp_path, registered):
    def soft_dice(output, y):
        return 1 - 2 * (output.sigmoid() * y).sum() / (output.sigmoid() + y).sum()

    LOSS_REGISTRY.register('soft_dice')(soft_dice)
    x, y = data_of('mask')
    for size in (5, 100):
        run = run_problem(tmp_path / str(size), 'mask', learn=dict(loss='soft_dice', test_batch_size=size))
        assert scores(run)['loss'] == pytest.approx(np.mean(list(map(soft_dice, output_of(run, x), y))))


def test_top5_and_a_torchmetrics_perplexity_skip_ignored_tokens(tmp_path, registered):
    from torchmetrics.text import Perplexity

    METRIC_REGISTRY.register('theirs')(Perplexity())
    learn = dict(metrics=['top5', 'theirs', 'perplexity'], test_batch_size=7)
    run, (x, y) = run_problem(tmp_path, 'tags', learn=learn), data_of('tags')
    logits = output_of(run, x)[y != -100]
    assert scores(run)['top5'] == pytest.approx(sk.top_k_accuracy_score(y[y != -100], logits, k=5, labels=range(6)))
    assert scores(run)['theirs'] == pytest.approx(F.cross_entropy(logits, y[y != -100]).exp().item(), rel=1e-5)


def test_memory_stays_bounded_where_the_metric_allows(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, '_REDUCE_AT_BYTES', 500)
    monkeypatch.setattr(statistics, '_MAX_BYTES', 1000)
    x, y = data_of('tags')
    found = client_with(tmp_path, x, y, 'tags', metrics=['acc', 'perplexity', 'f1'], test_batch_size=2).test()
    assert found['test_f1'].statistic.batches == []
    with pytest.raises(ConfigError, match="'auroc' needs all outputs at once"):
        client_with(tmp_path, x, y, 'tags', metrics=['auroc']).test()


@pytest.mark.parametrize('rises', [None, True, False])
def test_patience_follows_the_declared_direction_and_asks_for_an_unknown_one(tmp_path, registered, rises):
    METRIC_REGISTRY.register('val_error', higher_is_better=rises)(lambda output, y: (output[:, 0] - y).square().mean())
    learn = dict(metrics=['val_error'], patience=1, global_eps=4, optimizer=dict(lr=0.02))
    sections = dict(learn=learn, client=dict(val_frac=0.4), other=dict(test_freq=1))
    if rises is None:
        with pytest.raises(ConfigError, match='higher_is_better'):
            run_problem(tmp_path, 'value', **sections)
    else:
        assert len(run_problem(tmp_path, 'value', **sections).metrics['train/lr']) == (2 if rises else 4)


def test_a_figure_that_a_hook_logs_has_a_worst_tenth_once_it_has_a_direction(registered):
    rows = [(0, 1, {'test_gap_loss': 1.0}), (1, 1, {'test_gap_loss': 3.0})]
    assert 'test_gap_loss_worst_tenth' not in summarize(rows)
    METRIC_REGISTRY.register('gap_loss', higher_is_better=True)
    assert summarize(rows)['test_gap_loss_worst_tenth'] == 1


def test_a_default_run_does_not_import_torchmetrics(tmp_path):
    settings = dict(
        data=dict(dataset='digits'),
        model=dict(name='logistic'),
        learn=dict(global_eps=1, local_eps=1, engine='plain'),
        client=dict(client_num=2),
        launcher=dict(name='serial'),
    )
    code = (
        f'import sys, fling.pipeline as p; p.generic_model_pipeline({settings}); print("torchmetrics" in sys.modules)'
    )
    assert python('-c', code, cwd=tmp_path).stdout.split()[-1] == 'False'


@pytest.mark.skipif(bool(jit.unavailable()), reason='needs the CPU kernels')
def test_the_default_loss_and_accuracy_take_one_kernel_each(tmp_path, monkeypatch):
    programs, build = [], Program.__init__
    monkeypatch.setattr(Program, '__init__', lambda self, *parts: build(self, *parts) or programs.append(self))
    run_problem(tmp_path, 'hidden classes', learn=dict(engine='cohort'))
    assert programs
    for program in programs:
        operators = {node.op for node in program.graph.nodes}
        assert operators >= {kernels.accuracy, kernels.cross_entropy}
        assert not operators & {torch.ops.aten.ne.Scalar, torch.ops.aten.argmax.default, torch.ops.aten.sum.default}
