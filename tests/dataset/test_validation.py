import numpy as np
import pytest
from easydict import EasyDict
from support import tiny

from fling.component.faults import with_flipped_labels
from fling.dataset import check_data, data_sampling, get_dataset
from fling.dataset.shard import hold_out
from fling.dataset.upgrade import keep_earlier_split
from fling.pipeline import generic_model_pipeline
from fling.utils.errors import ConfigError
from fling.utils.streams import numpy_stream

METHODS = [dict(name='iid'), dict(name='dirichlet', alpha=0.3), dict(name='pathological', alpha=2)]


def divided(method, clients=10, val_frac=0.2, train=True):
    data = check_data({'dataset': 'digits', 'sample_method': method})
    args = EasyDict(seed=3, data=data, client=dict(client_num=clients, val_frac=val_frac))
    return args, data_sampling(get_dataset(args, train), args, args.seed, train)


@pytest.mark.parametrize('size', [None, 0, 50, 500, 3000])
@pytest.mark.parametrize('method', METHODS)
def test_nobody_trains_on_what_anybody_validates_on(method, size):
    args, shards = divided(method | {'train_num': size})
    views = [with_flipped_labels(shard) if number % 3 == 0 else shard for number, shard in enumerate(shards)]
    parts = [hold_out(shard, args, number) for number, shard in enumerate(views)]
    trained, validated = (np.concatenate([part.indices for part in side]) for side in zip(*parts, strict=True))
    assert not set(trained) & set(validated) and len(trained) + len(validated) == shards.sizes.sum()
    assert len(validated) / shards.sizes.sum() == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize('clients', [2, 7, 100])
@pytest.mark.parametrize('method', [*METHODS, dict(name='uniform')])
def test_default_sizes_repeat_no_sample(method, clients):
    for train in (True, False):
        held = np.concatenate([shard.indices for shard in divided(method, clients, train=train)[1]])
        assert len(set(held)) == len(held) > 0
    shards = divided(method, clients)[1]
    if clients == 100:
        assert shards.sizes.sum() == 1442
    if method['name'] == 'pathological':
        assert np.count_nonzero(shards.label_counts(), axis=1).max() == 2


def test_more_clients_than_samples_need_a_size():
    with pytest.raises(ConfigError, match='set data.sample_method.train_num to reuse'):
        divided({}, clients=2000)


@pytest.mark.parametrize('launcher', [dict(name='serial'), dict(name='multiprocessing', num_proc=1)])
def test_coin_flips_score_as_coin_flips(tmp_path, launcher):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / 'd.npz', x_train=rng.normal(size=(400, 400)).astype('f4'), y_train=rng.integers(0, 2, 400))
    data = dict(dataset='npz', data_path=tmp_path / 'd.npz', sample_method=dict(train_num=300))
    config = tiny(tmp_path / 'run', data=data, client=dict(val_frac=0.3), learn=dict(local_eps=4), launcher=launcher)
    run = generic_model_pipeline(config)
    assert run.last('train/train_acc') > 0.9 and run.last('after_aggregation_val/val_acc') < 0.65


def test_a_run_of_0_3_keeps_its_split():
    method = dict(name='iid', seed=None, train_num=500, test_num=100)
    stored = dict(data=dict(sample_method=dict(method)), client=dict(val_frac=0.2), group={})
    keep_earlier_split(now := {'data': check_data({'dataset': 'digits'})}, stored)
    args, shards = divided(now['data']['sample_method'])
    assert args.data.sample_method == method | {'as_in': '0.3'}
    assert shards.fingerprint() == '420428b7e2d1a7a6' != divided(method)[1].fingerprint()  # as 0.3.0 recorded it
    expected = shards[4].indices[numpy_stream(3, 'validation', 4).permutation(500)[:100]]
    assert np.array_equal(hold_out(shards[4], args, 4)[1].indices, expected)


def test_the_datas_own_clients_are_used_unless_a_partition_is_named(tmp_path):
    (tmp_path / 'a.csv').write_text('site,x,label\n' + ''.join(f'{i < 4},{i % 3},{i % 2}\n' for i in range(10)))
    np.savez(tmp_path / 'a.npz', x_train=np.ones(10), y_train=np.arange(10) % 2, client_train=np.arange(10) < 4)
    for data in (dict(dataset='table', client_column='site'), dict(dataset='npz')):
        data |= dict(data_path=tmp_path / ('a.npz' if len(data) == 1 else 'a.csv'), test_frac=0)
        for method, sizes in (({}, [6, 4]), ({'name': 'iid'}, [5, 5])):
            args = dict(data=data | {'sample_method': method}, client=dict(client_num=2))
            assert data_sampling(get_dataset(args, True), args, 0).sizes.tolist() == sizes
