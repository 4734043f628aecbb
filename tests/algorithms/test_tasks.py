"""Every algorithm on every kind of target, output and model: the right result, or a refusal."""

import math
import types

import pytest
import torch
from support import LORA_METHODS, needs, tiny
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fling.component.client import BaseClient, Phase, get_client
from fling.config import resolve_config
from fling.config.dicts import merge
from fling.pipeline import Simulation, generic_model_pipeline
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY, is_builtin

ALGORITHMS = [x[:-7] for x in CLIENT_REGISTRY.names() if is_builtin(CLIENT_REGISTRY[x]) and x != 'base_client']
BY_HEAD = ['fedmoon', 'fedproto', 'fedrod', 'fedlc', 'pfedsd', 'fedrep', 'fedbabu', 'fedper', 'lgfedavg']
X = torch.randn(30, 4, 3, generator=torch.Generator().manual_seed(0))  # [samples, positions, values]
CLASSES, TAGS = X.mean(1).argmax(1), X.argmax(2).masked_fill(X[..., 0] > 0.8, -100)
PER_SAMPLE = {'fedproto', 'fedrod', 'fedlc', 'ccvr', 'feddf', 'fedgh', 'fedtgp'}
BY_VECTORS = PER_SAMPLE | {'feddecorr', 'fedmd', 'fedkd'}  # of features or of logits, one for each sample
MASKED = {'heterofl', 'fedrolex', 'federated_dropout'}  # unless `label_mask` is off
TASKS = {  # data.task, the targets, the model's options, and the algorithms that refuse
    'classes': ('auto', CLASSES, dict(outputs=3), set()),
    'column': ('auto', CLASSES[:, None], dict(outputs=3), set()),
    'one logit': ('auto', (CLASSES > 0).long(), dict(outputs=1), set()),
    'one logit, floats': ('classification', (CLASSES[:, None] > 0).float(), dict(outputs=1), set()),
    'multi-label': ('multi_label', (X.mean(1) > 0).long(), dict(outputs=3), PER_SAMPLE | MASKED),
    'regression': ('auto', X.mean((1, 2)), dict(outputs=1), PER_SAMPLE | {'pfedsd', 'fedntd', 'fml', 'fedkd'}),
    'segmentation': ('segmentation', TAGS, dict(outputs=3, axis=1), BY_VECTORS | MASKED),
    'tokens': ('classification', TAGS, dict(outputs=3, axis=2), BY_VECTORS - {'fedlc'}),
}
FORMS = {
    'tensor': lambda logits, z: logits,
    'tuple': lambda logits, z: (z, logits),
    'dict': lambda logits, z: {'hidden': z, 'logits': logits},
    'object': lambda logits, z: types.SimpleNamespace(logits=logits, hidden=z),
}


@DATASET_REGISTRY.register('any_task')
def dataset(cfg, train):
    pairs = TensorDataset(X, TASKS[cfg.extra.task][1])
    if cfg.extra.get('keywords'):
        return [{'x': x, 'scale': torch.ones(()), 'y': y, 'weight': 1.0, 'id': 'text'} for x, y in pairs]
    return pairs


@MODEL_REGISTRY.register('any_task')
class Net(nn.Module):
    """With ``axis`` it classifies each position, and has the classes on that axis."""

    def __init__(self, outputs, axis=None, form='tensor', fedrod_head=False, norm=False, frozen=False):
        super().__init__()
        self.axis, self.form = axis, form
        self.base = nn.Linear(3, 3).requires_grad_(not frozen)
        self.norm = nn.BatchNorm1d(4) if norm else nn.Identity()
        self.adapter, self.fc = nn.Linear(3, 5), nn.Linear(5, outputs)
        if fedrod_head:
            self.fedrod_p_head, self.head_modules = nn.Linear(5, outputs), ('fc', 'fedrod_p_head')

    def forward(self, x, scale=None):
        z = self.adapter(self.norm(self.base(x if scale is None else x * scale[:, None, None]))).tanh()
        z = z if self.axis else z.mean(1)
        logits = self.fc(z).movedim(-1, self.axis or -1)
        if hasattr(self, 'fedrod_p_head'):
            return logits, self.fedrod_p_head(z.detach()).movedim(-1, self.axis or -1)
        return FORMS[self.form](logits, z)


def config(folder, algorithm, task='classes', keywords=False, engine='plain', learn=None, **model):
    keys = dict(input_key=['x', 'scale'], target_key='y', public_statistics=True) if keywords else {}
    own = {'dpfedavg': dict(group=dict(privacy=dict(seed=0))), 'fedbuff': dict(learn=dict(buffer_size=2))}
    own |= dict.fromkeys(['dp_adaptive_clip', 'dp_ftrl'], dict(group=dict(privacy=dict(seed=0, noise_multiplier=0.1))))
    own['dp_sgd'] = dict(learn=dict(privacy=dict(seed=0)))
    base = tiny(
        folder,
        algorithm=algorithm,
        learn=dict(global_eps=2, batch_size=4, engine=engine, **learn or {}),
        other=dict(test_freq=9),
        client=dict(client_num=5),
        extra=dict(task=task, keywords=keywords),
    )
    base['data'] = dict(
        dataset='any_task', task=TASKS[task][0], sample_method=dict(name='iid', train_num=0, test_num=0), **keys
    )
    base['model'] = dict(name='any_task', norm=algorithm == 'fedbn', **TASKS[task][2], **model)
    return merge(base, own.get(algorithm, needs(algorithm)))


def result(args):
    """All logged figures but the timings, and the tensors of a scored model."""
    run = generic_model_pipeline(args)
    model = run.client_model(1) if run.record['personalized'] else run.model()
    figures = {tag: run.last(tag) for tag in run.metrics if not tag.startswith('time/')}
    return figures, model.state_dict()


@pytest.mark.parametrize('task', [x for x in TASKS if x not in ('classes', 'column')])
@pytest.mark.parametrize('algorithm', ALGORITHMS)
def test_it_trains_or_refuses(tmp_path, algorithm, task):
    if algorithm in TASKS[task][3]:
        with pytest.raises(ConfigError, match='data.task: |one feature vector for each sample'):
            generic_model_pipeline(config(tmp_path, algorithm, task))
    else:
        run = generic_model_pipeline(config(tmp_path, algorithm, task))
        assert math.isfinite(run.last('after_aggregation_test/test_loss'))


@pytest.mark.parametrize('algorithm', ALGORITHMS)
def test_a_column_of_labels_and_a_dict_of_inputs_change_nothing(tmp_path, algorithm):
    unusual = config(tmp_path / 'a', algorithm, 'column', keywords=True, form='dict')
    torch.testing.assert_close(result(unusual), result(config(tmp_path / 'b', algorithm)))


@pytest.mark.parametrize('form, engine', [('tuple', 'plain'), ('object', 'auto')])
@pytest.mark.parametrize('algorithm', BY_HEAD)
def test_the_form_of_the_output_changes_nothing(tmp_path, algorithm, form, engine):
    learn = dict(output=1) if form == 'tuple' and algorithm != 'fedrod' else {}
    unusual = config(tmp_path / 'a', algorithm, keywords=True, form=form, engine=engine, learn=learn)
    torch.testing.assert_close(result(unusual), result(config(tmp_path / 'b', algorithm)), atol=1e-5, rtol=1e-5)


def objective(algorithm, task, y, context=None):
    """A client that holds ``X`` and ``y``, and its objective's value on all of them."""
    client = get_client(resolve_config(config('unused', algorithm, task)), 0, list(zip(X, y, strict=True)))
    context = context(client) if context else client.context()
    return client.model, *client.objective(client.model, {'x': X, 'y': y}, context)


@pytest.mark.parametrize('algorithm', ['fedlc', 'fedrod'])
def test_a_single_logit_is_shifted_by_the_difference_of_its_two_classes(algorithm):
    y = (CLASSES > 0).long().masked_fill(torch.arange(30) < 4, -100)
    model, loss, metrics = objective(algorithm, 'one logit', y)
    zeros, ones = int((y == 0).sum()), int((y == 1).sum())
    if algorithm == 'fedlc':
        logits = model(X) - ones**-0.25 + zeros**-0.25
    else:
        logits, loss = model(X)[0] + math.log(ones / zeros), metrics['generic_loss']
    torch.testing.assert_close(loss, functional.binary_cross_entropy_with_logits(logits[4:, 0], y[4:].float()))


@pytest.mark.parametrize('task', ['one logit', 'multi-label', 'segmentation', 'tokens'])
def test_pfedsd_distils_each_labelled_decision(task):
    teacher, y = Net(**TASKS[task][2]), TASKS[task][1]
    model, _, metrics = objective('pfedsd', task, y, lambda client: {'teacher': teacher})
    theirs, ours = (x(X) / 3 for x in (teacher, model))
    if task in ('one logit', 'multi-label'):
        pair = (torch.distributions.Bernoulli(logits=x) for x in (theirs, ours))
    else:
        pair = (torch.distributions.Categorical(logits=x.movedim(model.axis, 2)[y >= 0]) for x in (theirs, ours))
    torch.testing.assert_close(metrics['pfedsd_loss'], 0.5 * 9 * torch.distributions.kl_divergence(*pair).mean())


def test_fedproto_passes_over_samples_without_a_label():
    y, prototypes = CLASSES.masked_fill(torch.arange(30) < 9, -100), torch.rand(3, 5)
    context = dict(prototypes=prototypes, known=torch.ones(3), sums=torch.zeros(3, 5), counts=torch.zeros(3))
    model, _, metrics = objective('fedproto', 'classes', y, lambda client: context)
    features, y = model.adapter(model.base(X)).tanh().mean(1)[9:], y[9:]
    torch.testing.assert_close(metrics['fedproto_loss'], functional.mse_loss(features, prototypes[y]))
    torch.testing.assert_close(context['sums'], torch.stack([features[y == c].sum(0) for c in range(3)]))
    assert context['counts'].tolist() == y.bincount().tolist()


def test_fedproto_s_means_do_not_depend_on_how_often_a_sample_is_seen(tmp_path):
    def prototypes(name, **learn):
        simulation = Simulation(config(tmp_path / name, 'fedproto', learn=dict(optimizer=dict(lr=0), **learn)))
        simulation.run()
        return dict(simulation.group.prototypes)

    torch.testing.assert_close(prototypes('steps', local_steps=3), prototypes('epoch'))  # twice through 6 samples


def test_fedrod_refuses_a_model_without_its_heads(tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'any_task', lambda: nn.Linear(3, 3))
    with pytest.raises(ConfigError, match="does not offer FedRoD's two heads"):
        resolve_config(config(tmp_path, 'fedrod') | {'model': dict(name='any_task')})


def test_moon_refuses_features_that_could_hold_padding(tmp_path):
    with pytest.raises(ConfigError, match='one feature vector for each sample'):
        result(config(tmp_path, 'fedmoon', 'tokens', keywords=True))


class Backbone(Net):
    """As ``Net`` with a frozen base, which is here a constant and no tensor of the model."""

    def __init__(self, outputs, fedrod_head=False, norm=False, frozen=True):
        super().__init__(outputs, fedrod_head=fedrod_head, norm=norm)
        weight, bias = (x.detach() for x in self.base.parameters())
        del self.base
        self.base = lambda x: functional.linear(x, weight, bias)


@pytest.mark.parametrize('algorithm', [x for x in ALGORITHMS if x not in LORA_METHODS])  # they would adapt the base
def test_a_frozen_base_is_as_good_as_a_constant(tmp_path, monkeypatch, algorithm):
    args = config(tmp_path / 'a', algorithm, frozen=True, learn=dict(clusters=1) if algorithm == 'ifca' else {})
    if 'widths' in args['client']:  # the clock counts the work of layers, and a constant is none
        args['client']['timing'] = dict(sample_seconds=0)
    figures, tensors = result(args)
    monkeypatch.setitem(MODEL_REGISTRY.own, 'any_task', Backbone)
    del tensors['base.weight'], tensors['base.bias']
    torch.testing.assert_close(
        (figures, tensors), result(merge(args, dict(other=dict(logging_path=str(tmp_path / 'b')))))
    )


class Misleading(nn.Module):
    """Its last linear layer is not the one that gives the logits, unless ``kind`` is ``functional``."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.out, self.last = kind, nn.Conv1d(3, 3, 1), nn.Linear(3, 3)

    def forward(self, x):
        if self.kind == 'hidden':
            return self.out(self.last(x).mT).mean(2)
        z = self.out(x.mT).mean(2)
        if self.kind == 'auxiliary':
            return {'logits': z, 'aux': self.last(z)}
        return functional.linear(z, self.last.weight, self.last.bias).log_softmax(1)


class SelectsHead(BaseClient):
    def phases(self, lr):
        yield Phase(trainable=self.select(name='contain', roles=['head']))


@pytest.mark.parametrize(
    'kind, fault', [('hidden', 'passes through out.weight'), ('auxiliary', 'does not depend on it')]
)
@pytest.mark.parametrize('algorithm', ['fedper', 'fedmoon', 'fedlc', 'selects_head', 'fedavg'])
def test_a_last_linear_layer_that_is_not_the_head_is_refused(tmp_path, monkeypatch, algorithm, kind, fault):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'any_task', Misleading)
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'selects_head', SelectsHead)
    learn = dict(finetune_parameters=dict(name='contain', roles=['head'])) if algorithm == 'fedavg' else {}
    with pytest.raises(ConfigError, match=f"'last', is not the head, as .*{fault}.*head_modules"):
        result(config(tmp_path, algorithm, learn=learn) | {'model': dict(name='any_task', kind=kind)})


def test_a_head_may_be_applied_as_a_function(tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'any_task', Misleading)
    run = generic_model_pipeline(config(tmp_path, 'fedper') | {'model': dict(name='any_task', kind='functional')})
    first, second = run.client_model(0), run.client_model(1)
    assert torch.equal(first.out.weight, second.out.weight) and not torch.equal(first.last.weight, second.last.weight)
