import copy
import itertools

import numpy as np
import pytest
import torch
from easydict import EasyDict
from support import tiny

from fling.component.client import BaseClient
from fling.config import resolve_config, with_overrides
from fling.config.overrides import parse_override
from fling.pipeline import generic_model_pipeline
from fling.utils import BaseOptions, compile_config
from fling.utils.errors import ConfigError
from fling.utils.nested import flatten
from fling.utils.registry_utils import CLIENT_REGISTRY


def test_defaults():
    args = resolve_config(dict(data=dict(dataset='mnist'), model=dict(name='cnn')))
    assert (args.learn.local_eps, args.learn.global_eps, args.learn.batch_size) == (8, 40, 32)
    assert args.learn.optimizer == {'name': 'sgd', 'lr': 0.02}
    assert args.learn.test_place == ['after_aggregation']
    assert (args.client.name, args.client.client_num, args.client.sample_rate) == ('base_client', 30, 1)
    assert (args.group.aggregation_method, args.group.include_non_param, args.other.test_freq) == ('avg', True, 3)
    method = args.data.sample_method
    assert (method.name, method.train_num, args.launcher.name) == ('iid', None, 'auto')


def test_resolving_leaves_the_input_alone_and_is_idempotent(tmp_path):
    config = EasyDict(tiny(tmp_path, algorithm='fedadam', data=dict(transforms=dict(horizontal_flip=dict(p=0.2)))))
    before = copy.deepcopy(config)
    args = compile_config(config, seed=3)
    assert config == before
    assert resolve_config(args, seed=3) == args


def test_one_run_does_not_change_the_defaults_of_the_next():
    plain = dict(data=dict(dataset='cifar100'), model=dict(name='resnet8'), algorithm='fedper')
    first = resolve_config({**plain, 'data': dict(dataset='cifar100', transforms=dict(horizontal_flip=dict(p=1)))})
    first.learn.test_place.append('before_aggregation')
    first.group.aggregation_parameters.roles.append('norm')
    second = resolve_config(plain)
    assert second.data.transforms.horizontal_flip.p == 0.5
    assert second.learn.test_place == ['after_aggregation']
    assert second.group.aggregation_parameters.roles == ['head']


@pytest.mark.parametrize(
    ('sections', 'message'),
    [
        (dict(lern={}), "lern: unknown key; did you mean 'learn'"),
        (dict(learn=dict(local_ep=2)), "learn.local_ep: unknown key; did you mean 'local_eps'"),
        (dict(learn=dict(mu=1)), 'learn.mu: unknown key'),
        (dict(learn=dict(batch_size=0)), 'learn.batch_size: should be greater than 0, not 0'),
        (dict(learn=dict(batch_size=True)), 'learn.batch_size: should be a number'),
        (dict(learn=dict(engine='cohrt')), "learn.engine: .* did you mean 'cohort'"),
        (dict(learn=dict(test_place=['after'])), 'learn.test_place'),
        (dict(learn=dict(device='gpu')), 'learn.device'),
        (dict(learn=dict(optimizer=dict(name='adm'))), "learn.optimizer.name: .* did you mean 'adam'"),
        (dict(learn=dict(optimizer=dict(momentun=0.9))), "learn.optimizer.momentun: .* did you mean 'momentum'"),
        (dict(learn=dict(optimizer=dict(name='adam', momentum=0.9))), 'learn.optimizer.momentum: unknown key'),
        (dict(learn=dict(optimizer=dict(lr=float('nan')))), 'learn.optimizer.lr'),
        (dict(learn=dict(optimizer=dict(nesterov=True))), 'needs a momentum'),
        (dict(learn=dict(scheduler=dict(name='exp'))), 'learn.scheduler.decay_coefficient: this key is required'),
        (dict(learn=dict(scheduler=dict(name='linear', decay_coefficient=1))), 'negative by round 1'),
        (dict(learn=dict(patience=2)), 'client.val_frac'),
        (dict(learn=dict(optimizer=dict(lr=1e300))), 'learn.optimizer.lr: should be at most'),
        (dict(learn=dict(optimizer=dict(name='adadelta', rho=3))), 'learn.optimizer: .* Invalid rho'),
        (dict(other=dict(logging_path='')), 'other.logging_path'),
        (dict(other=dict(logging_path='a/' * 3000)), 'other.logging_path'),
        (dict(algorithm='ifca', learn=dict(clusters=10**9)), 'learn.clusters'),
        (dict(algorithm='fedpart', learn=dict(full_rounds=10**12)), 'learn.full_rounds'),
        (dict(algorithm='fedbuff', client=dict(client_num=10**8)), 'can run at once'),
        (dict(learn=7), 'learn: should be a valid dictionary'),
        (dict(client=dict(name='fedmon_client')), "client.name: .* did you mean 'fedmoon_client'"),
        (dict(client=dict(sample_rate=1.5)), 'client.sample_rate'),
        (dict(client=dict(client_num=10**12)), 'client.client_num'),
        (dict(algorithm='FedProx'), "algorithm: .* did you mean 'fedprox'"),
        (dict(algorithm='fedprox', learn=dict(mu=-1)), 'learn.mu: should be greater than or equal to 0'),
        (dict(algorithm='fedprox', client=dict(name='fedper_client')), 'contradicts'),
        (dict(algorithm='fedadam', group=dict(server_optimizer='yogi')), 'another algorithm'),
        (dict(algorithm='fedbuff', group=dict(name='base_group')), "needs 'fedbuff_group'"),
        (dict(group=dict(aggregation_parameters=dict(name='except'))), 'need keywords or roles'),
        (dict(launcher=dict(name='multiprocess')), "did you mean 'multiprocessing'"),
        (dict(data=dict(dataset='cifar1O')), "data.dataset: .* did you mean 'cifar10'"),
    ],
)
def test_a_mistake_is_one_line_with_its_key(tmp_path, sections, message):
    with pytest.raises(ConfigError, match=message) as caught:
        resolve_config(tiny(tmp_path, **sections))
    assert '\n' not in str(caught.value)


@pytest.mark.parametrize(
    ('sections', 'message'),
    [
        (dict(algorithm='fedbn'), 'matches nothing in this model, whose layers are .*fc'),
        (dict(group=dict(aggregation_parameters=dict(name='except', keywords=['head']))), 'matches nothing'),
        (dict(group=dict(aggregation_parameters=dict(name='except', keywords=['.']))), 'matches every tensor'),
        (dict(model=dict(class_number=5)), 'model.class_number: digits needs 10, not 5'),
        (dict(model=dict(name='cnn', input_channel=3)), 'model.input_channel: digits needs 1, not 3'),
    ],
)
def test_a_config_that_misfits_its_model_leaves_no_folder(tmp_path, sections, message):
    with pytest.raises(ConfigError, match=message):
        generic_model_pipeline(tiny(tmp_path / 'run', **sections))
    assert not list(tmp_path.iterdir())


def test_a_users_class_may_read_extra_keys_but_typing_errors_are_caught(tmp_path):
    @CLIENT_REGISTRY.register('reads_extra')
    class Reads(BaseClient):
        pass

    def resolve(**learn):
        return resolve_config(tiny(tmp_path, client=dict(name='reads_extra'), learn=learn))

    assert resolve(zeta=1).learn.zeta == 1
    with pytest.raises(ConfigError, match="did you mean 'batch_size'. If it is yours, declare it in Options"):
        resolve(batchsize=3)
    record = resolve()
    del record['learn']['finetune_lr']  # as fling 0.3.0 wrote it
    record['learn']['local_eps_2'] = 3
    assert resolve_config(record).learn.local_eps_2 == 3


def test_a_users_declared_options_are_checked_and_filled_in(tmp_path):
    @CLIENT_REGISTRY.register('declares')
    class Declares(BaseClient):
        class Options(BaseOptions):
            rho: float = 0.25

    assert resolve_config(tiny(tmp_path, algorithm='declares')).learn.rho == 0.25
    with pytest.raises(ConfigError, match='learn.zeta: unknown key'):
        resolve_config(tiny(tmp_path, algorithm='declares', learn=dict(zeta=1)))


def test_a_users_class_may_hide_a_builtin(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(CLIENT_REGISTRY, 'own', {})
    mine = CLIENT_REGISTRY.register('fedprox_client')(type('Mine', (BaseClient,), {'__module__': 'mine'}))
    assert CLIENT_REGISTRY.get('fedprox_client') is mine
    assert 'in place of the built-in' in capsys.readouterr().err


def test_devices(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    assert resolve_config(tiny(tmp_path, learn=dict(device='cuda:0'))).learn.device == 'cpu'
    assert 'running on the CPU' in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)
    assert resolve_config(tiny(tmp_path)).learn.device == 'cuda:0'
    assert resolve_config(tiny(tmp_path, learn=dict(device=['cuda', 'cuda:1']))).learn.device == ['cuda:0', 'cuda:1']
    with pytest.raises(ConfigError, match='there is no cuda:2'):
        resolve_config(tiny(tmp_path, learn=dict(device='cuda:2')))


@pytest.mark.parametrize(
    ('text', 'parsed'),
    [
        ('lr:0.1', ('lr', 0.1)),
        ('learn.optimizer.lr=1e-3', ('learn.optimizer.lr', 0.001)),
        ('device:cuda:1', ('device', 'cuda:1')),
        ('include_non_param=false', ('include_non_param', False)),
        ('hidden_units=[8, 4]', ('hidden_units', [8, 4])),
        ('logging_path:2024', ('logging_path', '2024')),
        ('name:__import__("os").getpid()', ('name', '__import__("os").getpid()')),
    ],
)
def test_reading_an_override(text, parsed):
    assert parse_override(text) == parsed


def test_an_override_takes_any_unambiguous_tail(tmp_path):
    config = with_overrides(
        tiny(tmp_path), {'mu': 2, 'lr': 0.3, 'momentum': 0.5, 'algorithm': 'fedprox', 'val_frac': 0.1}
    )
    args = resolve_config(config)
    assert (args.learn.mu, args.learn.optimizer.lr, args.learn.optimizer.momentum) == (2, 0.3, 0.5)
    assert args.client.val_frac == 0.1
    with pytest.raises(ConfigError, match='could be .*model.name'):
        with_overrides(tiny(tmp_path), {'name': 'x'})
    with pytest.raises(ConfigError, match="did you mean 'batch_size'"):
        with_overrides(tiny(tmp_path), {'batchsize': 1})


ODD = [-1, 0, 10**30, 1e30, float('nan'), 'x', '', 'a\0', 'x' * 300, None, True, [], [1], {}, {'x': 1}, {1: 2}, len]


def test_any_value_at_any_key_is_accepted_or_one_line(tmp_path):
    group = dict(server_optimizer='adam', compression='topk')
    base = resolve_config(tiny(tmp_path, group=group, client=dict(faults=dict(name='noise'))))
    keys = {key.rsplit('.', depth)[0] for key in flatten(base) for depth in range(3)} | {'algorithm'}
    crashes = []
    for key, value in itertools.product(sorted(keys), ODD):
        try:
            compile_config(with_overrides(base, {key: value}))
        except ConfigError as error:
            assert '\n' not in str(error)
        except Exception as error:
            crashes.append(f'{key}={value!r:.20}: {error!r:.80}')
    assert not crashes, '\n'.join(crashes)


def test_numpy_numbers_are_numbers(tmp_path):
    config = tiny(tmp_path, learn=dict(local_eps=np.int64(3)), group=dict(include_non_param=np.False_))
    args = resolve_config(config | dict(extra=dict(x=np.float32(0.5))))
    assert [repr(x) for x in (args.learn.local_eps, args.group.include_non_param, args.extra.x)] == [
        '3',
        'False',
        '0.5',
    ]


def test_an_override_may_mend_what_another_breaks(tmp_path):
    overrides = {'server_lr': 2, 'buffer_size': 3, 'algorithm': 'fedbuff', 'decay_coefficient': 0.5}
    learn = resolve_config(with_overrides(tiny(tmp_path), overrides | {'learn.scheduler.name': 'exp'})).learn
    assert (learn.server_lr, learn.buffer_size, learn.scheduler.decay_coefficient) == (2, 3, 0.5)
