import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from fling.dataset import check_data, data_sampling, get_dataset, labels_of, subset
from fling.dataset.batches import Loader
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import PARTITION_REGISTRY


class Labelled:
    def __init__(self, targets, **columns):
        self.targets = np.asarray(targets)
        vars(self).update(columns)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return {'input': torch.tensor([float(index)]), 'class_id': self.targets[index]}


def balanced(classes, each):
    return Labelled(np.random.default_rng(0).permutation(classes * each) % classes)


@pytest.fixture
def divide(config):
    def run(train, clients, name, test=None, run_seed=0, **options):
        args = config(clients=clients, sample_method={'name': name, **options})
        shards = data_sampling(train, args, run_seed)
        return shards if test is None else (shards, data_sampling(test, args, run_seed, train=False))

    return run


def held(shards):
    return np.concatenate([shard.indices for shard in shards])


def shares(shards):
    counts = shards.label_counts()
    return counts / counts.sum(1, keepdims=True)


SIZED = {'iid': {}, 'uniform': {}, 'dirichlet': {'alpha': 0.3}, 'pathological': {'alpha': 3}}
WHOLE = {'dirichlet_by_class': {'alpha': 0.3}, 'shards': {}, 'quantity': {'alpha': 2, 'min_size': 300}}
ALL = SIZED | WHOLE


@pytest.mark.parametrize('name', ALL)
def test_shards_depend_on_the_seed_alone(divide, name):
    data = balanced(10, 600)
    first, again, other = (divide(data, 7, name, run_seed=seed, **ALL[name]) for seed in (1, 1, 2))
    backwards = [again[client].indices for client in reversed(range(7))][::-1]
    assert np.array_equal(held(first), np.concatenate(backwards))
    assert np.array_equal(held(first), held(pickle.loads(pickle.dumps(first))))
    assert np.array_equal(held(first), held(divide(data, 7, name, run_seed=5, seed=1, **ALL[name])))
    assert not np.array_equal(held(first), held(other))
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert [len(shard) for shard in first] == first.sizes.tolist()
    assert f'using {len(set(held(first))):,} of 6,000' in first.summary()


@pytest.mark.parametrize('test_num', [0, 200])
@pytest.mark.parametrize('name', ALL)
def test_test_shards_have_the_training_mix(divide, name, test_num):
    train, test = divide(balanced(10, 600), 7, name, balanced(10, 300), test_num=test_num, **ALL[name])
    assert np.abs(shares(train) - shares(test)).max() < (0.1 if name in ('iid', 'uniform') else 0.02)
    assert (test.sizes == 200).all() if test_num else test.sizes.sum() == 3000


def test_test_shards_made_first_are_the_same(config):
    args = config(sample_method={'name': 'dirichlet_by_class', 'alpha': 0.2, 'seed': 77})
    test = get_dataset(args, False)
    alone = held(data_sampling(test, args, 0, train=False))
    data_sampling(get_dataset(args, True), args, 0)
    assert np.array_equal(alone, held(data_sampling(test, args, 0, train=False)))


@pytest.mark.parametrize('name', [*WHOLE, 'iid', 'uniform'])
def test_every_sample_is_handed_out_once(divide, name):
    shards = divide(balanced(10, 600), 7, name, train_num=0, **ALL[name])
    assert sorted(held(shards)) == list(range(6000))
    assert 'no overlap' in shards.summary()


def test_iid_reuses_only_when_it_must_and_uniform_refuses(divide):
    data = balanced(2, 50)
    shards = divide(data, 40, 'iid', train_num=30)
    assert len(set(held(shards[:3]))) == 90 and len(set(held(shards[:4]))) == 100
    assert all(len(set(shard.indices)) == 30 for shard in shards)
    assert len({frozenset(shard.indices) for shard in shards}) == 40
    assert '1,100 repeats' in shards.summary()
    with pytest.raises(ConfigError, match='train_num: 4 clients x 30 is more than the 100'):
        divide(data, 4, 'uniform', train_num=30)


@pytest.mark.parametrize('alpha', [0.001, 100])
def test_a_sample_is_reused_only_once_its_class_has_run_out(divide, alpha):
    data = balanced(2, 10)
    for seed in range(10):
        shards = divide(data, 4, 'dirichlet', run_seed=seed, alpha=alpha, train_num=5)
        assert [len(set(shard.indices)) for shard in shards] == [5] * 4
        for label in (0, 1):
            own = held(shards)[data.targets[held(shards)] == label]
            assert len(set(own)) == min(len(own), 10)


def test_no_class_collects_the_rounding(divide):
    _, test = divide(balanced(200, 5), 300, 'dirichlet', balanced(200, 5), alpha=1000, train_num=500, test_num=100)
    counts = test.label_counts()
    assert counts.max() == 1 and (counts.sum(1) == 100).all()
    assert counts.sum(0).min() > 100 and counts.sum(0).max() < 200


@pytest.mark.parametrize(('alpha', 'low', 'high'), [(0.01, 0.8, 1), (1000, 0.1, 0.12)])
def test_the_skew_is_there_in_the_batches(divide, alpha, low, high):
    shards = divide(balanced(10, 1000), 10, 'dirichlet', alpha=alpha)
    seen = [torch.cat([batch['class_id'] for batch in Loader(shard, 64, 0)]).bincount(minlength=10) for shard in shards]
    assert np.array_equal(seen, shards.label_counts())
    assert low <= shares(shards).max(1).mean() <= high


def test_mixes_have_the_dirichlet_variance(divide):
    found = shares(divide(balanced(5, 200), 1500, 'dirichlet', alpha=0.5, train_num=200))
    assert found.var() == pytest.approx(0.2 * 0.8 / (5 * 0.5 + 1), rel=0.06)


@pytest.mark.parametrize(('clients', 'alpha'), [(5, 2), (4, 3), (30, 7), (3, 10)])
def test_pathological_uses_every_class_evenly(divide, clients, alpha):
    counts = divide(balanced(10, 50), clients, 'pathological', alpha=alpha, train_num=21).label_counts()
    assert ((counts > 0).sum(1) == alpha).all()
    assert np.ptp((counts > 0).sum(0)) <= 1 and counts.sum(0).all()
    assert np.ptp(counts[counts > 0]) <= 1


def test_a_class_missing_from_the_test_split_is_not_replaced(divide):
    train, test = divide(balanced(3, 9), 3, 'pathological', Labelled([0, 2] * 4), alpha=1, train_num=3, test_num=2)
    for own, tested in zip(train, test, strict=True):
        assert tested.targets.tolist() == ([] if own.targets[0] == 1 else [own.targets[0]] * 2)
    assert '1 clients have none' in test.summary()


def test_sizes_are_right_for_late_clients_when_the_test_split_lacks_classes(divide):
    _, test = divide(balanced(100, 3), 600, 'dirichlet', balanced(5, 2), alpha=0.001, train_num=4, test_num=3)
    assert [len(shard) for shard in test] == test.sizes.tolist() and set(test.sizes) == {0, 3}


@pytest.mark.parametrize('name', ALL)
def test_an_empty_test_split_gives_empty_shards(divide, name):
    _, test = divide(balanced(10, 600), 7, name, Labelled(np.zeros(0, int)), **ALL[name])
    assert [len(shard) for shard in test] == [0] * 7 == test.sizes.tolist()


def test_by_class_ends_when_no_draw_meets_the_minimum(divide, capsys):
    shards = divide(balanced(3, 200), 50, 'dirichlet_by_class', alpha=0.001, min_size=10)
    assert shards.sizes.min() == 10 and sorted(held(shards)) == list(range(600))
    assert 'topped up' in capsys.readouterr().err


def test_by_class_closes_clients_that_have_their_share(divide):
    for seed in range(5):
        counts = divide(balanced(10, 100), 5, 'dirichlet_by_class', run_seed=seed, alpha=0.2).label_counts()
        assert not counts[counts.cumsum(1) - counts >= 200].any()


def test_shards_hold_whole_pieces(divide):
    counts = divide(balanced(10, 60), 10, 'shards').label_counts()
    assert set(counts.ravel()) <= {0, 30, 60} and (counts.sum(1) == 60).all()


@pytest.mark.parametrize('name', ['iid', 'dirichlet', 'pathological'])
def test_a_million_clients_cost_little_memory(divide, name):
    data = balanced(10, 600)
    labels_of(data)
    tracemalloc.start()
    train, test = divide(data, 10**6, name, data, train_num=60, test_num=60, **ALL[name])
    train.summary(), train.fingerprint()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert len(set(train[-1].indices)) == train.sizes[999_999] == 60
    assert len({frozenset(train[i].indices) for i in range(0, 10**6, 5000)}) == 200
    if name != 'iid':
        assert np.abs(train.label_counts([777_777]) - test.label_counts([777_777])).max() <= 1


def test_natural_follows_the_owners(divide, capsys):
    train = Labelled([0, 1, 0, 1, 0, 1], client_ids=[7, 3, 7, 9, 7, 3])
    shards, tests = divide(train, 3, 'natural', Labelled([0, 1, 1], client_ids=[9, 7, 5]))
    assert [sorted(shard.indices) for shard in shards] == [[1, 5], [0, 2, 4], [3]]
    assert [shard.indices.tolist() for shard in tests] == [[], [1], [0]]
    assert divide(train, 3, 'natural', train_num=2).sizes.tolist() == [2, 2, 1]
    assert len(divide(train, 2, 'natural')) == 2 and "2 of the data's 3" in capsys.readouterr().err
    with pytest.raises(ConfigError, match='client_num: the data has 3 clients'):
        divide(train, 4, 'natural')


def test_each_client_has_one_domain(divide):
    data = Labelled(np.arange(60) % 2, domain_ids=np.arange(60) // 20)
    for shards in divide(data, 5, 'domain', data, train_num=0, test_num=4):
        assert [set(shard.indices // 20) for shard in shards] == [{0}, {1}, {2}, {0}, {1}]
        assert len(set(held(shards))) == len(held(shards))


def test_a_users_partition_gets_matching_test_shards(divide, monkeypatch):
    def by_label(pool):
        return [np.flatnonzero(pool.labels == client) for client in range(pool.clients)]

    monkeypatch.setitem(PARTITION_REGISTRY.own, 'by_label', by_label)
    _, test = divide(balanced(3, 10), 3, 'by_label', balanced(3, 4))
    assert np.array_equal(test.label_counts(), 4 * np.eye(3))


def test_regression_can_be_divided_but_not_by_class(divide):
    data = Labelled(np.linspace(0, 1, 100))
    train, test = divide(data, 4, 'quantity', data, alpha=1)
    assert np.abs(train.sizes - test.sizes).max() <= 1
    with pytest.raises(ConfigError, match='choose iid'):
        divide(data, 4, 'dirichlet', alpha=1)


def test_an_empty_client_is_refused(divide):
    with pytest.raises(ConfigError, match='client 4 would get none of the 4'):
        divide(balanced(2, 2), 5, 'iid', train_num=0)


def test_stale_targets_are_not_believed():
    class Shifted(Labelled):
        def __getitem__(self, index):
            return {'input': 0, 'class_id': self.targets[index] + 1}

    assert labels_of(subset(subset(Shifted([0, 1, 2, 3]), [3, 1, 0]), [0, 1])).tolist() == [4, 2]


@pytest.mark.parametrize(
    ('method', 'message'),
    [
        ({'name': 'dirichlit'}, "name: unknown partition 'dirichlit'; did you mean 'dirichlet'"),
        ({'name': 'dirichlet'}, 'alpha: this key is required'),
        ({'name': 'dirichlet', 'alpha': 0}, 'alpha: should be greater than 0'),
        ({'name': 'pathological', 'alpha': 0.5}, 'alpha: should be a valid integer'),
        ({'alpha': 0.5}, 'alpha: unknown key'),
        ({'sead': 1}, "did you mean 'seed'"),
        ({'name': 'shards', 'train_num': 500}, 'train_num: this partition hands out every sample'),
        (3, 'should be a dict'),
    ],
)
def test_wrong_settings_name_their_key(method, message):
    with pytest.raises(ConfigError, match=f'^data.sample_method.*{message}'):
        check_data({'dataset': 'digits', 'sample_method': method})


def test_a_write_to_a_shards_targets_is_refused_since_it_would_change_no_sample():
    shard = subset([{'input': 0.0, 'class_id': label} for label in (4, 5, 6)], [2, 0])
    with pytest.raises(ValueError, match='read-only'):
        shard.targets[0] = 1
    assert shard.targets.tolist() == [6, 4]
