"""For every data source: one client's data moves the clipped sum within the bound, and reaches no file otherwise."""

import contextlib
import functools
import io
import json
import pickle
import re
import shutil
import sqlite3
import struct

import datasets
import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from support import saved_weights
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tiny_text import save_tokenizer

from fling.config.dicts import merge
from fling.dataset import data_sampling, get_dataset, loading
from fling.dataset.sources import digits, synthetic
from fling.pipeline import generic_model_pipeline
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import DATASET_REGISTRY, MODEL_REGISTRY, is_builtin

CLIENTS, CLIP, ROWS = 3, 0.01, 12
PUBLIC = [(9, 20 * row, row % 3) for row in range(6)]
NATURAL = dict(sample_method=dict(name='natural'), public_test=True)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def picture(value, side=4):
    file = io.BytesIO()
    Image.new('L', (side, side), value).save(file, 'PNG')
    return file.getvalue()


def pixels(rows, *shape):
    return np.stack([np.full(shape, value, np.uint8) for _, value, _ in rows])


def labels(rows):
    return np.array([label for *_, label in rows], np.uint8)


# Each of these writes samples (owner, value, label) and PUBLIC in a source's layout, and returns its keys of `data`.


def table(folder, rows, patch):
    def lines(rows):
        return 'x,town,label,site\n' + ''.join(f'{value**3},t{value % 7},{y},s{owner}\n' for owner, value, y in rows)

    put(folder / 'a.csv', lines(rows))
    put(folder / 'b.csv', lines(PUBLIC))
    return dict(data_path=str(folder / 'a.csv'), test_path=str(folder / 'b.csv'), client_column='site', **NATURAL)


def text(folder, rows, patch, **keys):
    def lines(rows):
        words = ((owner, ' '.join('abcdefgh'[value % 8] * (1 + value // 30)), y) for owner, value, y in rows)
        return ''.join(json.dumps(dict(text=x, label=y, site=owner)) + '\n' for owner, x, y in words)

    put(folder / 'a.jsonl', lines(rows))
    put(folder / 'b.jsonl', lines(PUBLIC))
    patch.setitem(MODEL_REGISTRY.own, 'probe', TokenProbe)
    files = dict(data_path=str(folder / 'a.jsonl'), test_path=str(folder / 'b.jsonl'), client_column='site')
    return dict(dataset='text', tokenizer=save_tokenizer(folder / 'words'), max_length=6, **files, **NATURAL, **keys)


def hub(column):
    def write(folder, rows, patch):
        def split(rows):
            owners, values, y = map(list, zip(*rows, strict=True))
            return datasets.Dataset.from_dict(dict(x=list(map(column, values)), label=y, site=owners))

        datasets.DatasetDict(train=split(rows), test=split(PUBLIC)).save_to_disk(folder)
        return dict(dataset='hub', client_column='site', **NATURAL)

    return write


def heart_disease(folder, rows, patch):
    def hospital(self, number):
        own = [row for row in rows if row[0] == number]
        return [(np.sin(pixels(some, 13) * np.arange(13)), labels(some) % 2) for some in (own, PUBLIC)]

    patch.setattr(DATASET_REGISTRY['heart_disease'], 'hospital', hospital)
    patch.setattr(DATASET_REGISTRY['heart_disease'], 'checksums', range(CLIENTS))
    return NATURAL


def npz(folder, rows, patch):
    (owners, x, y), (_, x_test, y_test) = np.transpose(rows), np.transpose(PUBLIC)
    np.savez(folder / 'a.npz', x_train=x, y_train=y, client_train=owners, x_test=x_test, y_test=y_test)
    return dict(data_path=str(folder / 'a.npz'), **NATURAL)


def image_folder(folder, rows, patch):
    for split, some in (('train/{}', rows), ('test', PUBLIC)):
        for number, (owner, value, label) in enumerate(some):
            put(folder / split.format(owner) / str(label) / f'{number:02}.png', picture(value, 2 + value // 60))
    return dict(folders='clients', **NATURAL)


def leaf(encode):
    def write(folder, rows, patch):
        for split, some in (('train', rows), ('test', PUBLIC)):
            users = {f'u{owner}': {'x': [], 'y': []} for owner, _, _ in some}
            for owner, value, label in some:
                for key, entry in zip('xy', encode(value, label), strict=True):
                    users[f'u{owner}'][key].append(entry)
            put(folder / split / '0.json', json.dumps({'user_data': users}))
        return NATURAL

    return write


def synthetic_devices(folder, rows, patch):
    def device(self, number):
        own = [row for row in rows if row[0] == number]
        return [(pixels(some, 60).astype(np.float32), labels(some)) for some in (own, PUBLIC)]

    patch.setattr(synthetic.Synthetic, '_device', device)
    return NATURAL


def own_class(folder, rows, patch):
    class Own(torch.utils.data.Dataset):
        def __init__(self, cfg, train):
            self.rows = rows if train else PUBLIC
            self.client_ids = np.array([owner for owner, _, _ in rows]) if train else None

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return torch.full((2,), float(self.rows[index][1])), self.rows[index][2]

    patch.setitem(DATASET_REGISTRY.own, 'own_class', Own)
    return dict(sample_method=dict(name='natural'))


def idx_files(*prefixes):
    def write(folder, rows, patch):
        for prefix, some in zip(prefixes, (rows, PUBLIC), strict=True):
            for kind, array in (('images-idx3', pixels(some, 28, 28)), ('labels-idx1', labels(some))):
                header = bytes([0, 0, 8, array.ndim]) + struct.pack(f'>{array.ndim}I', *array.shape)
                put(folder / f'{prefix}-{kind}-ubyte', header + array.tobytes())

    return write


def bundled_digits(folder, rows, patch):
    arrays = dict(x_train=pixels(rows, 8, 8), y_train=labels(rows), x_test=pixels(PUBLIC, 8, 8), y_test=labels(PUBLIC))
    patch.setattr(digits, '_arrays', lambda: arrays)


def cifar(name):
    def write(folder, rows, patch):
        kind = DATASET_REGISTRY[name]
        parts = np.array_split(np.array(rows), len(kind.train_files))
        for file, some in zip((*kind.train_files, kind.test_file), (*parts, PUBLIC), strict=True):
            put(folder / file, pickle.dumps({'data': pixels(some, 3072), kind.labels_key: labels(some).tolist()}))
        put(folder / kind.meta_file, pickle.dumps({kind.names_key: list('abc')}))

    return write


def svhn(folder, rows, patch):
    for split, some in (('train', rows), ('test', PUBLIC)):
        scipy.io.savemat(folder / f'{split}_32x32.mat', {'X': pixels(some, 3, 32, 32).T, 'y': labels(some)})


def news(folder, rows, patch):
    """The vocabulary is declared public, so it is the same for any data: each text has the words a, b and c once."""
    orders = ['a b c', 'b c a', 'c a b', 'c b a']
    for split, some in (('train', rows), ('test', PUBLIC)):
        put(folder / f'{split}.csv', ''.join(f'{y + 1},a b c,{orders[value % 4]}\n' for _, value, y in some))
    return dict(public_statistics=True, max_length=6)


# In the next three a class is a folder or a sorted list, so a sample keeps the class of its place.


def class_folders(folder, rows, patch):
    for split, some in (('train', rows), ('val', PUBLIC)):
        for number, (_, value, _) in enumerate(some):
            put(folder / split / f'n{3 * number // len(some)}' / f'{number:02}.png', picture(value))
    return dict(transforms=dict(include_default=False, resize=dict(size=[4, 4])))


def mini_imagenet(folder, rows, patch):
    for label, name in enumerate(('train', 'val')):
        some = [*rows[6 * label : 6 * label + 6], PUBLIC[label]]  # the last of each class is for testing
        for number, (_, value, _) in enumerate(some):
            put(folder / 'images' / f'{label}{number}.png', picture(value))
        put(folder / f'{name}.csv', 'filename,label\n' + ''.join(f'{label}{i}.png,n{label}\n' for i in range(7)))
    put(folder / 'test.csv', 'filename,label\n')


def domainnet(folder, rows, patch):
    for split, some in (('train', rows), ('test', PUBLIC)):
        names = [f'real/c{label}/{split}{number}.png' for number, (_, _, label) in enumerate(some)]
        for name, (_, value, _) in zip(names, some, strict=True):
            put(folder / name, picture(value))
        put(folder / f'real_{split}.txt', ''.join(f'{name} {name[6]}\n' for name in names))
    return dict(domains='real', image_size=4)


WITH_OWNERS = {
    'table': table,
    'text': text,
    'language': functools.partial(text, task='causal_lm'),
    'hub': hub(lambda value: Image.new('L', (2 + value // 60,) * 2, value)),
    'hub_numbers': hub(lambda value: [value / 7, value**3 / 7]),
    'heart_disease': heart_disease,
    'npz': npz,
    'image_folder': image_folder,
    'femnist': leaf(lambda value, label: ([value / 255] * 784, label)),
    'shakespeare': leaf(lambda value, label: (chr(97 + value % 26) * 80, 'abc'[label])),
    'synthetic': synthetic_devices,
    'own_class': own_class,
}
DEALT = {
    **dict.fromkeys(['mnist', 'fashion_mnist', 'rotated_fashion_mnist'], idx_files('train', 't10k')),
    'emnist': idx_files('emnist-balanced-train', 'emnist-balanced-test'),
    'digits': bundled_digits,
    'cifar10': cifar('cifar10'),
    'cifar100': cifar('cifar100'),
    'svhn': svhn,
    **dict.fromkeys(['ag_news', 'sogou_news'], news),
    **dict.fromkeys(['imagenet', 'tiny_imagenet'], class_folders),
    'mini_imagenet': mini_imagenet,
    'domainnet': domainnet,
}


class Probe(torch.nn.Module):
    """A linear model on any input, whose size follows from the data's description."""

    def __init__(self, input_dim: int, class_number: int):
        super().__init__()
        self.fc = torch.nn.Linear(input_dim, class_number)

    def forward(self, x):
        return self.fc(x.flatten(1).to(self.fc.weight.dtype) / 100)


class TokenProbe(torch.nn.Module):
    """Logits for each token if the classes are tokens, and otherwise those of the first."""

    def __init__(self, vocab_size: int, class_number: int):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, class_number)

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids if self.table.embedding_dim == self.table.num_embeddings else input_ids[:, 0])


def hyper_parameters(value):
    return HParamsPluginData.FromString(value.metadata.plugin_data.content)


def contents(folder):
    """Every file of a run, but for the moment of its start."""
    found, times = {}, set()
    for path in filter(lambda path: path.is_file(), folder.rglob('*')):
        name = re.sub(r'\.\d+', '', str(path.relative_to(folder)))
        if 'tfevents' in name:
            events = list(LegacyEventFileLoader(str(path)).Load())
            times |= {event.wall_time for event in events}
            values = [(event.step, value) for event in events for value in event.summary.value]
            found[name] = [(step, x.tag, x.simple_value, hyper_parameters(x), x.ByteSize()) for step, x in values]
        elif path.suffix == '.sqlite':  # which names the file of events
            with contextlib.closing(sqlite3.connect(path)) as file:
                states = file.execute('SELECT * FROM state').fetchall()
            found[name] = path.stat().st_size, [(*at, re.sub(rb'tfevents[.\d]{21}', b'', x)) for *at, x in states]
        elif name == 'log.txt':
            lines = path.read_text().splitlines()
            found[name] = len({line[:19] for line in lines}), [line[19:] for line in lines]
        else:
            found[name] = path.read_bytes()
    assert len(times) == 1 and found['log.txt'][0] == 1
    assert all(abs(path.stat().st_mtime - min(times)) < 1e-3 for path in folder.glob('[!.]*'))
    return found


def test_every_source_is_covered():
    assert {name for name in DATASET_REGISTRY.names() if is_builtin(DATASET_REGISTRY[name])} <= {*WITH_OWNERS, *DEALT}


@pytest.mark.parametrize('name', [*WITH_OWNERS, *DEALT])
def test_one_clients_data(tmp_path, monkeypatch, name):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'probe', Probe)
    rng = np.random.default_rng(list(name.encode()))
    first = [(row % CLIENTS, int(rng.integers(100)), row // 4) for row in range(ROWS)]

    def config(rows, rounds=1, section='group', **privacy):
        for folder in ('data', 'run'):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        (tmp_path / 'data').mkdir()
        loading._descriptions.clear()
        keys = (WITH_OWNERS | DEALT)[name](tmp_path / 'data', rows, monkeypatch) or {}
        args = dict(
            data=dict(dataset=name, data_path=str(tmp_path / 'data'), sample_method=dict(name='iid')) | keys,
            model=dict(name='probe'),
            learn=dict(global_eps=rounds, local_eps=1, batch_size=8, optimizer=dict(lr=1)),
            client=dict(client_num=CLIENTS),
            launcher=dict(name='serial'),
            other=dict(logging_path=str(tmp_path / 'run'), quiet=True, test_freq=1),
        )
        return merge(args, {section: dict(privacy=dict(seed=0, **privacy))})

    def sample(owner):
        return owner, int(rng.integers(100, 256)), int(rng.integers(3))

    if name in WITH_OWNERS:  # client 0 gets other samples, and many more of them
        second = [row for row in first if row[0]]
        for _ in range(rng.integers(10, 30)):
            second.insert(rng.integers(len(second)), sample(0))
    else:
        args = config(first)
        held = data_sampling(get_dataset(args, True), args, 0)[0].indices
        second = [sample(0) if number in held else row for number, row in enumerate(first)]

    # Both runs have the same noise, so the models differ as the sums do. One update is replaced, which is two steps.
    a, b = (saved_weights(generic_model_pipeline(config(rows, clip=CLIP))) for rows in (first, second))
    moved = CLIENTS * torch.cat([(a[key] - b[key]).flatten() for key in a]).norm()
    assert 0.01 * CLIP < moved <= 2.001 * CLIP

    # Under a clip that rounds every update to nothing, the model is noise alone, and no file may differ at all.
    drowned = dict(rounds=2, clip=1e-60, noise_multiplier=1e58)
    a, b = (contents(generic_model_pipeline(config(rows, **drowned)).path) for rows in (first, second))
    assert [file for file in a | b if a.get(file) != b.get(file)] == []
    assert {'config.json', 'metrics.jsonl', 'model.ckpt', 'checkpoint/state.sqlite', 'log.txt'} <= set(a)

    if name == 'heart_disease':  # Each hospital scales its rows by them all, which DP-SGD's bound does not cover.
        with pytest.raises(ConfigError, match='public_statistics'):
            generic_model_pipeline(config(first, section='learn', clip=CLIP))
        return

    # DP-SGD takes the clients' sizes for public, so one sample is replaced. All are in the one step, at rate 1.
    third = [sample(0), *first[1:]]
    if name in WITH_OWNERS:
        bound = dict(section='learn', clip=CLIP)
        a, b = (saved_weights(generic_model_pipeline(config(rows, **bound))) for rows in (first, third))
        assert 0 < ROWS * torch.cat([(a[key] - b[key]).flatten() for key in a]).norm() <= 2.001 * CLIP
    a, b = (contents(generic_model_pipeline(config(rows, section='learn', **drowned)).path) for rows in (first, third))
    assert [file for file in a | b if a.get(file) != b.get(file)] == []
