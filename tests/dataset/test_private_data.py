"""Under privacy, one client's data bears on nothing but that client's own samples."""

import numpy as np
import pytest
import torch
from PIL import Image

from fling.dataset import data_sampling, get_dataset, loading
from fling.dataset.provenance import data_record
from fling.utils.errors import ConfigError

PRIVATE = {'group': {'privacy': {}}, 'client': {'client_num': 3}}


def samples(seed):
    """(owner, value, label) for three owners, of whom the middle one follows ``seed``; and public ones."""
    rng, own = np.random.default_rng(0), np.random.default_rng(seed)
    rows = [(owner, int(rng.integers(50)), int(rng.integers(2))) for owner in (0, 2) * 9]
    for _ in range(own.integers(2, 30)):
        rows.insert(own.integers(len(rows)), (1, int(own.integers(256)), int(own.integers(3))))
    return rows, [(9, 7 * row % 40, row % 3) for row in range(12)]


def table(folder, private, public):
    lines = [f'{value},town{value % 7},{label},{owner}' for owner, value, label in private]
    (folder / 'a.csv').write_text('\n'.join(['x,town,label,site', *lines]))
    lines = [f'{value},town{value % 4},{label}' for _, value, label in public]
    (folder / 'b.csv').write_text('\n'.join(['x,town,label', *lines]))
    return dict(dataset='table', data_path=folder / 'a.csv', test_path=folder / 'b.csv', client_column='site')


def arrays(folder, private, public):
    (owners, x, y), (_, x_test, y_test) = np.transpose(private), np.transpose(public)
    np.savez(folder / 'a.npz', x_train=x, y_train=y, client_train=owners, x_test=x_test, y_test=y_test)
    return dict(dataset='npz', data_path=folder / 'a.npz')


def images(folder, private, public):
    for split, rows in (('train/{}', private), ('test', public)):
        for number, (owner, value, label) in enumerate(rows):
            path = folder / split.format(owner) / str(label) / f'{number:02}.png'
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new('L', (2 + value // 30, 2), value).save(path)
    return dict(dataset='image_folder', data_path=folder, folders='clients')


@pytest.mark.parametrize('source', [table, arrays, images])
def test_another_clients_data_changes_nothing(tmp_path, source):
    seen, changed = [], set()
    for seed in range(1, 6):
        (folder := tmp_path / str(seed)).mkdir()
        args = PRIVATE | {'data': source(folder, *samples(seed)) | {'public_test': True}}
        train, test = get_dataset(args, True), get_dataset(args, False)
        shards = data_sampling(train, args, 0)
        held = [[(x['input'].tolist(), x['class_id']) for x in shard] for shard in shards]
        seen.append((held[0], held[2], data_record(args, train, test), shards.fingerprint(), shards.summary()))
        changed.add(repr(held[1]))
    assert all(each == seen[0] for each in seen) and len(changed) == 5 and seen[0][2]['train'] is None


def test_nor_which_rows_are_held_out(tmp_path):
    kept = []
    for seed in (1, 2, 3):
        private, _ = samples(seed)
        owners, x, y = np.transpose(private)
        np.savez(tmp_path / f'{seed}.npz', x_train=x, y_train=y, client_train=owners)
        data = dict(dataset='npz', data_path=tmp_path / f'{seed}.npz', public_test=True, public_statistics=True)
        train = get_dataset(PRIVATE | {'data': data}, True)
        kept.append(train.inputs[train.client_ids == 2].tolist())
    assert kept[0] == kept[1] == kept[2] and len(kept[0]) == 7


@pytest.mark.parametrize(
    ('keys', 'message'),
    [
        ({}, 'data.public_test=True'),
        ({'test_path': None, 'public_statistics': True}, "cut from the clients' samples"),
        ({'test_path': None, 'public_test': True}, 'data.public_statistics=True'),
        ({'public_test': True, 'sample_method': 'iid'}, "spread an owner's samples"),
        ({'public_test': True, 'sample_method': {'name': 'iid', 'train_num': 99}}, 'clients share samples'),
        ({'public_test': True, 'client_column': None, 'ignore_columns': 'site', 'sample_method': 'shards'}, "'shards'"),
        ({'dataset': 'synthetic'}, 'data.public_test=True'),
        ({'dataset': 'ag_news'}, 'the vocabulary .* data.public_statistics=True'),
        ({'dataset': 'uncounted'}, 'the number of classes .* class_number'),
    ],
)
def test_what_is_not_declared_public_is_refused(tmp_path, monkeypatch, keys, message):
    def uncounted(cfg, train):
        return torch.utils.data.TensorDataset(torch.ones(9, 2), torch.arange(9) % (2 + train))

    monkeypatch.setitem(loading.DATASET_REGISTRY.own, 'uncounted', uncounted)
    args = PRIVATE | {'data': table(tmp_path, *samples(1)) | keys}
    with pytest.raises(ConfigError, match=f'group.privacy: .*{message}'):
        data_sampling(get_dataset(args, True), args, 0), get_dataset(args, False)
