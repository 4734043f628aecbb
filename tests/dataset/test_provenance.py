import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fling.dataset import describe, digests, get_dataset, images, loading
from fling.dataset.provenance import complete_record, data_differences, data_record, described
from fling.utils.errors import DataError
from fling.utils.streams import seeded

OTHER = 'the {} data has other samples or labels, or another order'


def record(dataset, path='.', complete=False, seed=0, **data):
    args = {'data': {'dataset': dataset, 'data_path': str(path), **data}, 'seed': seed}
    with seeded(seed):
        splits = get_dataset(args, True), get_dataset(args, False)
    made = data_record(args, *splits)
    assert json.loads(json.dumps(made)) == made and described(made) == describe(args)
    return complete_record(made, *splits) if complete else made


def photos(folder):
    for number in range(20):
        (folder / 'ab'[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new('L', (4, 4), number).save(folder / 'ab'[number % 2] / f'{number}.bmp')
    return folder


def test_a_table_and_its_test_file(tmp_path):
    for name in ('a.csv', 'b.csv', 'test.csv'):
        (tmp_path / name).write_text('x,label\n1.5,no\n2.5,yes\n0.5,no\n')
    first = record('table', tmp_path / 'a.csv', test_path=tmp_path / 'test.csv')
    assert first == record('table', tmp_path / 'b.csv', test_path=tmp_path / 'test.csv')
    assert str(tmp_path) not in json.dumps(first)
    (tmp_path / 'test.csv').write_text('x,label\n1.5,yes\n2.5,yes\n0.5,no\n')
    now = record('table', tmp_path / 'a.csv', test_path=tmp_path / 'test.csv')
    assert data_differences(first, now) == [OTHER.format('test')] and data_differences(None, now) == []
    with pytest.raises(DataError, match='version 2'):
        data_differences(first | {'version': 2}, now)


@pytest.mark.parametrize('streams', [False, True])
def test_any_one_image_counts_but_not_the_folders_place(tmp_path, monkeypatch, streams):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    monkeypatch.setattr(images, '_RESIDENT_BYTES', 0 if streams else 2**20)
    monkeypatch.setattr(digests, '_READ_FILES', 1)
    first = record('image_folder', photos(tmp_path / 'here'), streams, test_frac=0)
    there = shutil.copytree(tmp_path / 'here', tmp_path / 'there', copy_function=shutil.copy)
    assert record('image_folder', there, streams, test_frac=0) == first
    Image.new('L', (4, 4), 200).save(there / 'b/7.bmp')
    assert data_differences(first, record('image_folder', there, streams, test_frac=0)) == [OTHER.format('training')]
    (there / 'b').rename(there / 'c')
    assert "classes was ['a', 'b'] and is now ['a', 'c']" in data_differences(first, record('image_folder', there))[0]


def test_a_users_files_and_arrays(tmp_path, monkeypatch):
    class Own(torch.utils.data.Dataset):
        def __init__(self, cfg, train):
            self.files = [(file, file.parent.name == 'a') for file in sorted(tmp_path.glob(cfg['data']['data_path']))]
            self.weights, self.cache = np.ones(20), {}
            self.weights[7] = cfg['data'].get('weight', 1)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            file, label = self.files[index]
            self.cache[file] = np.asarray(Image.open(file))
            return torch.randn(4, 4) + torch.tensor(self.cache[file] * self.weights[index]), int(label)

    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'own', Own)
    photos(tmp_path / 'here'), photos(tmp_path / 'there')
    first = record('own', 'here/*/*')
    assert first == record('own', 'there/*/*', seed=1)
    assert OTHER.format('test') in data_differences(first, record('own', 'here/*/*', weight=2))
    Image.new('L', (4, 4), 200).save(tmp_path / 'there/a/10.bmp')
    assert OTHER.format('training') in data_differences(first, record('own', 'there/*/*'))


def test_data_drawn_from_the_seed_is_compared_within_a_seed(monkeypatch):
    def drawn(cfg, train):
        return torch.utils.data.TensorDataset(torch.randn(9, 2) * cfg['data']['scale'], torch.arange(9) % 2)

    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'drawn', drawn)
    assert not data_differences(record('drawn', scale=1), record('drawn', scale=1, seed=1))
    assert data_differences(record('drawn', scale=1), record('drawn', scale=2))
