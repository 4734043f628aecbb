"""A write into a dataset stops the run, wherever the dataset keeps its samples."""

import types

import numpy as np
import pytest
import scipy.sparse
import torch
from PIL import Image
from support import tiny

from fling.component.group import ParameterServerGroup
from fling.component.server import BaseServer
from fling.dataset import loading, stores, subset
from fling.dataset.batches import Loader
from fling.pipeline import generic_model_pipeline
from fling.pipeline.simulation import Simulation
from fling.runtime.guard import read_only
from fling.utils.errors import FlingError
from fling.utils.registry_utils import GROUP_REGISTRY, SERVER_REGISTRY

SIZE = 200
KEPT = {
    'tensor': (lambda: torch.ones(SIZE, 2), lambda kept, row: kept[row]),
    'list of arrays': (lambda: [np.ones(2) for _ in range(SIZE)], lambda kept, row: kept[row]),
    'list of lists': (lambda: [[1.0, 1.0] for _ in range(SIZE)], lambda kept, row: kept[row]),
    'records': (lambda: [{'x': torch.ones(2)} for _ in range(SIZE)], lambda kept, row: kept[row]['x']),
    'columns': (lambda: {'x': np.ones((SIZE, 2))}, lambda kept, row: kept['x'][row]),
    'inner object': (lambda: types.SimpleNamespace(x=np.ones((2 * SIZE, 2))), lambda kept, row: kept.x[2 * row]),
}


def dataset_of(kind, writes=()):
    make, entry = KEPT[kind]

    class Own(torch.utils.data.Dataset):
        def __init__(self, cfg=None, train=True):
            self.kept, self.cache, self.reads = make(), {}, 0

        def __len__(self):
            return SIZE

        def __getitem__(self, row):
            x = entry(self.kept, row)
            if row in writes:
                x[0] *= 2
            self.reads += 1
            self.cache[row] = row % 2
            return torch.as_tensor(x).float().clone(), row % 2

    return Own


def guard(shard):
    return read_only(dict, {}, [], [shard])


@pytest.fixture(autouse=True)
def every_store_is_large(monkeypatch):
    monkeypatch.setattr(stores, '_SMALL_BYTES', 0)
    monkeypatch.setattr(stores, '_SMALL_LIST', 0)


@pytest.mark.parametrize('kind', KEPT)
def test_a_datasets_own_write(monkeypatch, kind):
    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'own', dataset_of(kind, range(1, SIZE)))
    with pytest.raises(FlingError, match='Own.__getitem__ writes into data that it keeps'):
        loading.get_dataset({'data': {'dataset': 'own'}}, True)
    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'own', dataset_of(kind, [103]))
    data = loading.get_dataset({'data': {'dataset': 'own'}}, False)
    with pytest.raises(FlingError, match='Own.__getitem__ writes into data that it keeps'):
        list(Loader(data, 50, 0, train=False))
    shard = subset(torch.utils.data.Subset(data, range(100, 200)), range(5))
    with pytest.raises(FlingError, match=r'wrote into Subset\.dataset\.kept'), guard(shard):
        list(Loader(shard, 5, 0))


@pytest.mark.parametrize('kind', KEPT)
def test_a_clients_write_into_another_clients_sample(kind):
    shard = subset(dataset_of(kind)(), range(10))
    with guard(shard):
        list(Loader(shard, 5, 0))
    for _ in range(2):
        with pytest.raises(FlingError, match=r'wrote into Own\.kept'), guard(shard):
            KEPT[kind][1](shard.dataset.kept, 150)[0] += 1
    with guard(shard):
        assert len(list(Loader(shard, 5, 0))) == 2 and len(shard.dataset) == SIZE


def test_images_and_settings_count_too():
    data = dataset_of('tensor')()
    data.images, data.gain = [Image.new('L', (2, 2)) for _ in range(SIZE)], 1
    shard = subset(data, range(10))
    with pytest.raises(FlingError, match=r'Own\.images'), guard(shard):
        shard.dataset.images[99].putpixel((0, 0), 9)
    with pytest.raises(FlingError, match=r'Own\.gain'), guard(shard):
        shard.dataset.gain = 2


def test_arrays_inside_a_librarys_object_count_too():
    data = dataset_of('tensor')()
    data.graph = scipy.sparse.eye(SIZE, format='csr')
    shard = subset(data, range(10))
    with guard(shard):
        assert shard.dataset.graph[3].sum() == 1
    with pytest.raises(FlingError, match=r'Own\.graph'), guard(shard):
        shard.dataset.graph[3, 3] = 2


WRITES_IN_THE_DRIVER = {
    'test labels': lambda group: group.server.test_dataset.targets.__setitem__(0, 9),
    'test inputs': lambda group: group.server.test_dataset.inputs.__setitem__(7, 0),
    'train labels': lambda group: group.clients[0].train_dataset.dataset.targets.__setitem__(slice(None), 0),
}


@pytest.mark.parametrize('write', WRITES_IN_THE_DRIVER)
def test_a_groups_write_stops_the_run(tmp_path, monkeypatch, write):
    class Writing(ParameterServerGroup):
        def sample(self, train_round):
            if train_round:
                WRITES_IN_THE_DRIVER[write](self)
            return super().sample(train_round)

    monkeypatch.setitem(GROUP_REGISTRY.own, 'writing', Writing)
    with pytest.raises(FlingError, match=r'your code wrote into \w+\.(targets|inputs) during the rounds'):
        generic_model_pipeline(tiny(tmp_path, group=dict(name='writing')))


def test_a_servers_write_while_it_scores_stops_the_run(tmp_path, monkeypatch):
    class Writing(BaseServer):
        def predict(self, model, x, context):
            self.test_dataset.targets[0] += 1
            return model(x)

    monkeypatch.setitem(SERVER_REGISTRY.own, 'writing', Writing)
    with pytest.raises(FlingError, match=r'Writing wrote into \w+\.targets'):
        generic_model_pipeline(tiny(tmp_path, server=dict(name='writing')))


def test_a_write_by_a_name_of_the_users_own_stops_the_run_and_another_test_set_does_not(tmp_path, monkeypatch):
    kept = np.ones((SIZE, 2))
    monkeypatch.setitem(KEPT, 'global', (lambda: kept, lambda kept, row: kept[row]))
    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'own', dataset_of('global'))
    config = tiny(tmp_path / 'written', data=dict(dataset='own'))
    with pytest.raises(FlingError, match=r'your code wrote into Own\.kept'):
        Simulation(config, callbacks=[lambda *_: kept.__setitem__(101, 5)]).run()
    simulation = Simulation(tiny(tmp_path / 'replaced', data=dict(dataset='own')))
    server = simulation.group.server
    server.test_dataset = subset(server.test_dataset, [0])
    assert set(simulation.run().metrics['after_aggregation_test/test_acc'].values()) <= {0, 1}


def test_a_rare_write_stops_a_run(tmp_path, monkeypatch):
    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'own', dataset_of('records', [103]))
    with pytest.raises(FlingError, match="the dataset's __getitem__"):
        generic_model_pipeline(tiny(tmp_path, data=dict(dataset='own', sample_method=dict(train_num=0))))


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_a_single_entry_of_a_column_can_be_watched(dtype):
    dataset = dataset_of('tensor')()
    dataset.targets = torch.ones(1, 3, dtype=dtype)[:, 2]  # torch takes it for contiguous, though its stride is 3
    with guard(subset(dataset, [0])):
        pass
    with pytest.raises(FlingError, match='targets'), guard(subset(dataset, [0])):
        dataset.targets += 1
