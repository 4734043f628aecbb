import functools
import re
import sys
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from torch import nn

from fling.analysis.source import open_source
from fling.analysis.sweep.cache import plan_runs
from fling.analysis.sweep.grid import expand, parse_axis, safe_name
from fling.component.client import BaseClient
from fling.config.code import Code
from fling.utils import BaseOptions
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY


def plan(grid, fixed=None, **sections):
    sources = [open_source(tiny('unused', **sections))]
    cells, remarks = expand(sources, grid, fixed or {}, 1)
    return {order.cell.name: order.cell.resolved for order in plan_runs(sources, cells, [0])}, remarks


def test_an_axis_as_typed():
    assert parse_axis('lr=0.1, 1e-2,') == ('lr', [0.1, 0.01])
    assert parse_axis('hidden_units:[16],[32, 32]') == ('hidden_units', [[16], [32, 32]])
    assert parse_axis("x={'a': 1, 'b': 2},'p,q',none,fedavg") == ('x', [{'a': 1, 'b': 2}, 'p,q', None, 'fedavg'])
    assert parse_axis('data_path=2024,a b') == ('data_path', ['2024', 'a b'])
    for text in ('lr', 'x=[1,2'):
        with pytest.raises(ConfigError):
            parse_axis(text)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.text() | st.integers() | st.floats(allow_nan=False) | st.lists(st.integers()), unique_by=repr))
def test_any_value_gets_a_safe_name_of_its_own(values):
    values = {repr(x): x for x in [*values, '../..', '.', '', 'A', 'a', 1, '1', True, 'true', 'x' * 300, 'x' * 301]}
    names = [safe_name(value) for value in values.values()]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r'(?!\.)[a-z0-9_.+~-]{1,47}', name) for name in names)


def test_the_files_own_keys_stay_with_its_algorithm():
    configs, remarks = plan({'algorithm': ['fedavg', 'fedprox', 'fedmoon']}, algorithm='fedprox', learn=dict(mu=0.3))
    assert [config.learn.get('mu') for config in configs.values()] == [None, 0.3, 1.0]
    assert len(remarks) == 1 and '-e fedmoon.mu=' in remarks[0]


def test_the_files_server_side_stays_with_its_algorithm():
    own = dict(aggregation_parameters=dict(name='except', keywords=['fc']))
    configs, _ = plan({'algorithm': ['fedavg', 'fedper']}, client=dict(name='fedper_client'), group=own)
    assert [config.group.aggregation_parameters.name for config in configs.values()] == ['all', 'except']
    assert configs['algorithm-fedper'].group.aggregation_parameters.keywords == ['fc']


def test_a_key_goes_only_where_it_is_taken():
    configs, _ = plan({'algorithm': ['fedavg', 'fedprox', 'fedmoon'], 'mu': [0.1, 2]}, {'fedmoon.mu': 5})
    assert {name: config.learn.get('mu') for name, config in configs.items()} == {
        'algorithm-fedavg': None,
        'algorithm-fedprox,mu-0.1': 0.1,
        'algorithm-fedprox,mu-2': 2,
        'algorithm-fedmoon': 5,
    }
    configs, _ = plan({'model.name': ['mlp', 'logistic']})
    assert [config.model.get('hidden_units') for config in configs.values()] == [[16], None]
    skewed = dict(sample_method=dict(name='dirichlet', alpha=1))
    configs, _ = plan({'sample_method.name': ['iid', 'dirichlet'], 'alpha': [0.1, 0.5]}, data=skewed)
    assert [config.data.sample_method.get('alpha') for config in configs.values()] == [None, 0.1, 0.5]
    configs, _ = plan({'algorithm': ['fedavg', 'fedadam', 'fedyogi'], 'server_optimizer.lr': [0.5]})
    assert [(config.group.server_optimizer or {}).get('lr') for config in configs.values()] == [None, 0.5, 0.5]


@pytest.mark.parametrize(
    'values',
    [
        [nn.ReLU, nn.Tanh],
        [nn.functional.relu, nn.functional.silu],
        [[abs], [round]],
        [functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)],
        [lambda x: x, lambda x: -x],
    ],
)
def test_objects_that_json_cannot_tell_apart_are_runs_of_their_own(values):
    sources = [open_source(tiny('unused'))]
    first, second = plan_runs(sources, expand(sources, {'extra.f': [*values, values[0]]}, {}, 1)[0], [0])
    assert first.name != second.name and '0x' not in first.name and first.manifest['code'] != second.manifest['code']


def test_an_option_is_not_taken_for_the_key_that_it_starts_with(monkeypatch):
    class Phones(BaseClient):
        class Options(BaseOptions):
            device_share: float = 1

    monkeypatch.setattr(CLIENT_REGISTRY, 'own', {'phones': Phones})
    assert list(plan({'device_share': [0.1, 0.2]}, algorithm='phones')[0]) == ['device_share-0.1', 'device_share-0.2']


def test_a_config_without_an_algorithm_is_fedavg():
    (config,) = plan({'fedavg.lr': [0.7]})[0].values()
    assert config.learn.optimizer.lr == 0.7


def test_an_algorithms_alpha_is_not_the_partitions():
    skewed = dict(sample_method=dict(name='dirichlet', alpha=1))
    configs, _ = plan({'algorithm': ['fedavg', 'feddyn'], 'alpha': [0.3], 'feddyn.alpha': [0.7]}, data=skewed)
    assert [(x.data.sample_method.alpha, x.learn.get('alpha')) for x in configs.values()] == [(0.3, None), (0.3, 0.7)]


@pytest.mark.parametrize(
    ('grid', 'sections', 'words'),
    [
        ({'algorithm': ['fedavg', 'fedproxx']}, {}, "did you mean 'fedprox'"),
        ({'algorithm': ['fedavg', 'fedprox'], 'learn.muu': [1]}, {}, 'learn.muu: unknown key'),
        ({'algorithm': ['fedavg', 'fedprox']}, dict(learn=dict(local_ep=2)), "did you mean 'local_eps'"),
        ({'mu': [1]}, {}, 'mu: no key'),
        ({'fedprox.lr': [1]}, {}, 'no run of this sweep has that algorithm'),
        ({'lr': [0.1, -1]}, {}, 'learn.optimizer.lr'),
        ({'name': ['a']}, {}, 'could be'),
        ({'lr': [1], 'optimizer.lr': [2]}, {}, 'given 2 times'),
        ({'lr': 0.1}, {}, 'list of values'),
        ({'lr': iter([1])}, {}, 'list of values'),
        ({'lr': []}, {}, 'list of values'),
        ({'seed': [0, 1]}, {}, '-s 0,1,2'),
        ({'lr': range(1000), 'batch_size': range(1000)}, {}, 'the limit is 100,000'),
    ],
)
def test_mistakes_are_refused_before_anything_runs(grid, sections, words):
    with pytest.raises(ConfigError, match=words):
        plan(grid, **sections)


CODE = """
import functools, types
import torch
from fling.utils import BaseOptions
SCALE = 2
TABLE = {'a': torch.ones(2)}
def helper(x, power=1):
    return x ** power * SCALE
twice = functools.partial(helper, power=2)
class Scaler(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
    def apply_to(self, x):
        return x * self.factor
class Noise:
    def __call__(self, x):
        return x + 0.25
LAYER, scaled = Scaler(4), Scaler(6).apply_to
AUGMENT = types.SimpleNamespace(steps=[Noise()])
DATA = torch.utils.data.TensorDataset(torch.arange(7))
def unused():
    return 1
class Parent:
    rate = 0.5
class Mine(Parent):
    class Options(BaseOptions):
        mu: float = 1
    def step(self, x):
        import late_helper
        from bare_package.inner import DEEP
        x = AUGMENT(LAYER(scaled(x.clamp(min=0)))) + DATA[0]
        return [twice(y) + TABLE['a'] for y in super().steps(x)]
"""


@pytest.mark.parametrize(
    ('old', 'new', 'matters'),
    [
        ('class Mine(Parent):', '# A remark.\n\n\nclass Mine(Parent):\n    """Words."""', False),
        ('def step(self, x):', 'def step(self, x):\n        """Words."""', False),
        ('return 1', 'return 2', False),
        ('SCALE = 2', 'SCALE = 3', True),
        ('x ** power', 'x * power', True),
        ('power=2', 'power=3', True),
        ('ones(2)', 'zeros(2)', True),
        ('rate = 0.5', 'rate = 0.6', True),
        ('min=0', 'max=0', True),
        ('(x, power=1)', '(power, x=1)', True),
        ('Scaler(4)', 'Scaler(5)', True),
        ('Scaler(6)', 'Scaler(5)', True),
        ('0.25', '0.5', True),
        ('arange(7)', 'arange(8)', True),
        ('DEEP = 1', 'DEEP = 2', True),
        ('LATE = 1', 'LATE = 2', True),
        ('LATE = 1', 'LATE = 1  # A remark.', False),
    ],
)
def test_the_digest_follows_what_the_code_uses(old, new, matters, tmp_path, monkeypatch):
    (tmp_path / 'bare_package').mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    def digest(edit):
        (tmp_path / 'late_helper.py').write_text(edit('LATE = 1'))
        (tmp_path / 'bare_package/inner.py').write_text(edit('DEEP = 1'))
        cell = types.ModuleType('notebook')
        monkeypatch.setitem(sys.modules, 'notebook', cell)
        exec(edit(CODE), vars(cell))
        before = Code({}, [cell.Mine]).values_digest()
        cell.Mine.Options()  # Being used changes nothing.
        assert Code({}, [cell.Mine]).values_digest() == before
        return before

    assert (digest(str) != digest(lambda text: text.replace(old, new))) == matters
