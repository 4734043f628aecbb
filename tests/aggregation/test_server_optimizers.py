import math
import pickle

import pytest
import torch

from fling.utils.errors import ConfigError
from fling.utils.options import build_named, check_named
from fling.utils.registry_utils import SERVER_OPTIMIZER_REGISTRY as REGISTRY


def optimizer(name, **options):
    return build_named(REGISTRY, check_named(REGISTRY, {'name': name, **options}, 'optimizer'))


def changes(server, updates):
    return [server.step({'w': torch.tensor(update, dtype=torch.float64)})['w'].item() for update in updates]


@pytest.mark.parametrize(
    ('name', 'options', 'updates', 'expected'),
    [
        ('sgd', {}, [1, -2], [1, -2]),
        ('sgd', {'lr': 0.1, 'momentum': 0.9}, [1, 1], [0.1, 0.19]),
        ('sgd', {'momentum': 0.5, 'nesterov': True}, [1, 1], [1.5, 1.75]),
        ('adagrad', {'lr': 1, 'tau': 3}, [4, -12], [4 / (5 + 3), -12 / (13 + 3)]),
        ('adam', {'lr': 1, 'beta2': 0.5, 'tau': 1}, [1, 0], [0.1 / 2, 0.09 / (math.sqrt(0.5) + 1)]),
        # v goes from 1 up to 1 + 9/3 = 4, then down to 4 - 1/3.
        ('yogi', {'lr': 1, 'beta1': 0, 'beta2': 2 / 3, 'tau': 1}, [3, 1], [1, 1 / (math.sqrt(11 / 3) + 1)]),
        ('adam', {'lr': 0.002, 'beta1': 0, 'beta2': 1}, [1, -2], [1, -2]),
        ('yogi', {'lr': 0.002, 'beta1': 0, 'beta2': 1}, [1, -2], [1, -2]),
    ],
)
def test_steps_by_hand(name, options, updates, expected):
    assert changes(optimizer(name, **options), updates) == pytest.approx(expected)


@pytest.mark.parametrize(
    'spec', [{'name': 'sgd', 'momentum': 0.9}, *({'name': n} for n in ('adam', 'yogi', 'adagrad'))]
)
def test_saved_state_continues_exactly(spec):
    first, loaded = optimizer(**spec), optimizer(**spec)
    changes(first, [1, 2])
    state, copied = first.state_dict(), pickle.loads(pickle.dumps(first))
    expected = changes(first, [3, 4])
    loaded.load_state_dict(state)
    assert changes(loaded, [3, 4]) == changes(copied, [3, 4]) == expected != changes(optimizer(**spec), [3, 4])


def test_counters_pass_half_precision_works_and_absent_tensors_wait():
    server = optimizer('adam')
    first = server.step({'n': torch.tensor(4), 'a': torch.tensor(1e-4, dtype=torch.float16)})
    assert (first['n'], first['n'].dtype, first['a'].dtype) == (4, torch.int64, torch.float16)
    assert first['a'].item() == pytest.approx(0.01 * 1e-5 / (math.sqrt(0.99e-6 + 1e-10) + 1e-3), rel=0.01)
    before = server.state_dict()['u/a'].clone()
    assert list(server.step({'b': torch.ones(2)})) == ['b']
    assert server.state_dict()['u/a'] == before


def test_options_of_another_optimizer_are_refused():
    with pytest.raises(ConfigError, match='optimizer.beta2'):
        optimizer('adagrad', beta2=0.9)
