"""Defaults that follow from other keys, those of stored runs, and models that are wrapped or complex."""

import json
from fractions import Fraction
from math import comb

import pytest
import torch
from support import same_bits, saved_weights, tiny
from torch import nn

from fling.config import resolve_config
from fling.config.implied import most_faulty
from fling.model import get_model
from fling.pipeline import generic_model_pipeline, resume
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import MODEL_REGISTRY


def rule(method, fraction=0.2, **client):
    client = dict(client_num=30, faults=dict(name='sign_flip', fraction=fraction)) | client
    return resolve_config(tiny('unused', client=client, group=dict(aggregation_method=method))).group.aggregation_method


@pytest.mark.parametrize(
    'method, settings, expected',
    [
        ('krum', {}, dict(f=6)),
        ('multi_krum', dict(fraction=0.4), dict(f=12, k=None)),
        ('multi_krum', dict(faults=None), dict(f=1, k=None)),
        ('krum', dict(fraction=0), dict(f=1)),
        (dict(name='krum', f=2), {}, dict(f=2)),
        ('krum', dict(client_num=20, sample_rate=0.5), dict(f=3)),  # all 4 may be drawn, but 10 updates allow only 3
        ('krum', dict(client_num=100, sample_rate=0.2, dropout_rate=0.2), dict(f=4)),  # 11 updates still do
        ('trimmed_mean', dict(fraction=0.4), dict(beta=0.4)),
        ('trimmed_mean', dict(fraction=0.1), dict(beta=0.2)),
        ('trimmed_mean', dict(client_num=20, sample_rate=0.5), dict(beta=0.4)),
        (dict(name='trimmed_mean', beta=0.1), {}, dict(beta=0.1)),
    ],
)
def test_a_robust_rule_is_set_for_the_faulty_clients(method, settings, expected):
    assert {key: value for key, value in rule(method, **settings).items() if key != 'name'} == expected


@pytest.mark.parametrize('method, key', [('krum', 'f'), ('trimmed_mean', 'beta')])
def test_more_faulty_clients_than_a_rule_can_withstand_are_refused(method, key):
    with pytest.raises(ConfigError, match=f'about 15 of the 30 .* group.aggregation_method.{key}'):
        rule(method, 0.5)


@pytest.mark.parametrize(
    'population, faulty, cohort', [(20, 4, 10), (1000, 200, 50), (30, 6, 30), (9, 8, 5), (50, 0, 5)]
)
def test_most_faulty_is_a_quantile_of_the_hypergeometric_distribution(population, faulty, cohort):
    ways = [comb(faulty, k) * comb(population - faulty, cohort - k) for k in range(cohort + 1)]
    enough = [k for k in range(cohort + 1) if Fraction(sum(ways[k + 1 :]), sum(ways)) <= Fraction(1, 1000)]
    assert most_faulty(population, faulty, cohort) == enough[0]


@pytest.mark.parametrize('algorithm', ['krum', 'multi_krum', 'trimmed_mean'])
def test_by_default_no_faulty_update_reaches_the_model(tmp_path, algorithm):
    """At a rate of 0 every honest update is 0."""

    def weights(name, **client):
        client = dict(client_num=10, **client)
        config = tiny(tmp_path / name, algorithm=algorithm, client=client, learn=dict(optimizer=dict(lr=0)))
        return saved_weights(generic_model_pipeline(config))

    assert same_bits(weights('faulty', faults=dict(name='noise', fraction=0.3)), weights('honest'))


@pytest.mark.parametrize(
    'algorithm, earlier',
    [
        ('fedbabu', dict(finetune_lr=None)),
        ('feddyn', dict(clip_all=True)),
        ('fedexp', dict(eps_factor=1)),
        ('fedmoon', dict(initial_negative=False)),
        ('qfedavg', dict(by_size=False)),
    ],
)
def test_a_record_without_the_later_options_keeps_its_rule(tmp_path, algorithm, earlier):
    path = generic_model_pipeline(tiny(tmp_path, algorithm=algorithm, learn=dict(global_eps=1, **earlier))).path
    record = json.loads((path / 'config.json').read_text())
    for key in {*earlier, 'finetune_lr'}:
        del record['config']['learn'][key]
    (path / 'config.json').write_text(json.dumps(record))
    (key,) = earlier
    with pytest.raises(ConfigError, match=f'learn.{key}'):
        generic_model_pipeline(tiny(tmp_path, algorithm=algorithm, other=dict(resume_path=str(path))))
    assert resume(path, {'learn.global_eps': 2}).config.learn[key] == earlier[key]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **keywords):
        return self.inner(x, **keywords)


@pytest.mark.parametrize('wrapper, engine', [(nn.DataParallel, 'auto'), (Wrapper, 'cohort')])
def test_fedrod_looks_through_a_wrapper(tmp_path, monkeypatch, wrapper, engine):
    def trained(name, wrap):
        def model(fedrod_head):
            return wrap(get_model({'model': dict(name='mlp', input_dim=64, class_number=10, fedrod_head=fedrod_head)}))

        monkeypatch.setitem(MODEL_REGISTRY.own, 'own', model)
        config = tiny(tmp_path / name, algorithm='fedrod', learn=dict(engine=engine)) | {'model': dict(name='own')}
        return list(generic_model_pipeline(config).client_model(1).parameters())

    torch.testing.assert_close(trained('wrapped', wrapper), trained('bare', lambda model: model))


class Waves(nn.Module):
    def __init__(self, as_pairs):
        super().__init__()
        pairs = torch.randn(64, 10, 2) / 8
        self.w = nn.Parameter(pairs if as_pairs else torch.view_as_complex(pairs))

    def forward(self, x):
        w = self.w if self.w.is_complex() else torch.view_as_complex(self.w)
        return x.flatten(1) @ w.real + x.flatten(1) ** 2 @ w.imag


def test_fedcac_marks_the_parts_of_a_complex_entry_apart(tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'waves', Waves)

    def trained(as_pairs):
        config = tiny(tmp_path / str(as_pairs), algorithm='fedcac', learn=dict(precision='float64'))
        return generic_model_pipeline(config | {'model': dict(name='waves', as_pairs=as_pairs)}).client_model(1).w

    torch.testing.assert_close(torch.view_as_real(trained(False)), trained(True))
