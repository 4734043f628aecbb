"""Loading both splits of each dataset from files in its publisher's layout, made here with random contents.

Sets of image files are timed to the end of one epoch, since only some are decoded when they are loaded. The largest
sizes are below ten times the real sets', which would take minutes and more memory than a laptop has.
"""

import collections
import contextlib
import csv
import gzip
import io
import json
import pickle
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import fling.dataset
from call import Call, case
from fling.dataset.batches import Feed
from fling.dataset.sources.digits import _arrays as _digits
from fling.utils.registry_utils import DATASET_REGISTRY

RNG = np.random.default_rng(0)
Pair = tuple[Call, Call]


def source(name: str, against: str, sizes: tuple[int, int], unit: str = 'samples') -> Callable[[Any], Any]:
    return case(f'Dataset {name}', against, sizes, unit)


def loading(name: str, path: Path, epoch: bool = False, prepares: bool = False, **options: Any) -> Call:
    args = {'data': {'dataset': name, 'data_path': str(path), **options}}

    def load() -> None:
        for prepared in path.glob('fling-*.npz') if prepares else ():
            prepared.unlink()
        with contextlib.redirect_stderr(io.StringIO()):
            splits = [fling.dataset.get_dataset(args, train) for train in (True, False)]
        for split in splits * epoch:
            collections.deque(Feed(split, 32, 0, train=split.train), 0)

    return load


def splits(size: int, *names: str) -> list[tuple[str, int]]:
    return list(zip(names or ('train', 'test'), (size, size // 6), strict=True))


def pixels(*shape: int) -> np.ndarray:
    return np.resize(RNG.integers(0, 256, 100_003, np.uint8), shape)


@source('`digits`', 'numpy.load', (1, 10), 'loads')
def digits(size: int, folder: Path) -> Pair:
    ours, file = loading('digits', folder), Path(fling.dataset.__file__).parent / 'sources' / 'digits.npz'

    def afresh() -> None:
        _digits.cache_clear()
        ours()

    return lambda: [afresh() for _ in range(size)], lambda: [dict(np.load(file)) for _ in range(size)]


def idx_files(size: int, folder: Path, *prefixes: str) -> Callable[[], list[tuple[np.ndarray, np.ndarray]]]:
    """Write gzipped IDX files, four fifths black as MNIST's are; returns their plain reader."""
    piece = gzip.compress((pixels(100, 784) * (np.arange(784) % 28 < 6)).tobytes())
    for prefix, count in splits(size, *prefixes):
        images = gzip.compress(struct.pack('>4I', 0x803, count, 28, 28) + gzip.decompress(piece) * (count // 100), 1)
        (folder / f'{prefix}-images-idx3-ubyte.gz').write_bytes(images)
        labels = struct.pack('>2I', 0x801, count) + (pixels(count) % 10).tobytes()
        (folder / f'{prefix}-labels-idx1-ubyte.gz').write_bytes(gzip.compress(labels))

    def read(name: str, offset: int) -> np.ndarray:
        with gzip.open(folder / f'{name}-ubyte.gz') as file:
            return np.frombuffer(file.read(), np.uint8, offset=offset)

    return lambda: [
        (read(f'{prefix}-images-idx3', 16).reshape(-1, 1, 28, 28), read(f'{prefix}-labels-idx1', 8).astype(np.int64))
        for prefix in prefixes
    ]


@source('`mnist`, `fashion_mnist`', 'gzip and NumPy', (600, 120_000))
def mnist(size: int, folder: Path) -> Pair:
    return loading('mnist', folder), idx_files(size, folder, 'train', 't10k')


@source('`emnist`', 'gzip and NumPy', (600, 120_000))
def emnist(size: int, folder: Path) -> Pair:
    read = idx_files(size, folder, 'emnist-balanced-train', 'emnist-balanced-test')
    return loading('emnist', folder), lambda: [(x.swapaxes(2, 3).copy(), y) for x, y in read()]


@source('`rotated_fashion_mnist`', 'torchvision, a domain at once', (600, 60_000))
def rotated(size: int, folder: Path) -> Pair:
    from torchvision.transforms.v2.functional import rotate

    read = idx_files(size, folder, 'train', 't10k')
    return loading('rotated_fashion_mnist', folder, domains='0,25,50,75'), lambda: [
        torch.cat([rotate(torch.tensor(x[domain::4]), 25 * domain) for domain in range(4)]) for x, _ in read()
    ]


def cifar(name: str, size: int, folder: Path) -> Pair:
    kind = DATASET_REGISTRY[name]
    counts = {**dict.fromkeys(kind.train_files, size // len(kind.train_files)), kind.test_file: size // 5}
    for file, count in counts.items():
        content = {b'data': pixels(count, 3072), kind.labels_key.encode(): RNG.integers(0, 10, count).tolist()}
        (folder / file).write_bytes(pickle.dumps(content, 3))
    (folder / kind.meta_file).write_bytes(pickle.dumps({kind.names_key: list('abcdefghij')}))

    def plain(files: tuple[str, ...]) -> Any:
        parts = []
        for file in files:
            with (folder / file).open('rb') as stream:
                parts.append(pickle.load(stream, encoding='bytes'))
        images = np.concatenate([part[b'data'] for part in parts]) if len(parts) > 1 else parts[0][b'data']
        return images, np.concatenate([part[kind.labels_key.encode()] for part in parts])

    return loading(name, folder), lambda: (plain(kind.train_files), plain((kind.test_file,)))


source('`cifar10`', 'pickle', (500, 100_000))(lambda size, folder: cifar('cifar10', size, folder))
source('`cifar100`', 'pickle', (500, 100_000))(lambda size, folder: cifar('cifar100', size, folder))


@source('`svhn`', 'SciPy', (600, 60_000))
def svhn(size: int, folder: Path) -> Pair:
    from scipy.io import loadmat, savemat

    for split, count in splits(size):
        savemat(folder / f'{split}_32x32.mat', {'X': pixels(count, 3, 32, 32).T, 'y': 1 + pixels(count, 1) % 10})
    return loading('svhn', folder), lambda: [
        (content['X'].transpose(3, 2, 0, 1).copy(), content['y'].ravel() % 10)
        for content in map(loadmat, folder.glob('*.mat'))
    ]


def photos(folder: Path, names: list[str], side: int, steps: Callable[[Any], list[Any]]) -> Call:
    """Write JPEG files; returns an epoch over them by torchvision and a DataLoader, with workers if there are many."""
    from torchvision import datasets, transforms

    buffer = io.BytesIO()
    Image.fromarray(pixels(side // 8, side // 8, 3)).resize((side, side)).save(buffer, 'JPEG')
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(buffer.getvalue())

    def plain() -> None:
        data = datasets.ImageFolder(folder, transforms.Compose(steps(transforms)))
        collections.deque(torch.utils.data.DataLoader(data, 32, True, num_workers=2 * (len(data) > 200)), 0)

    return plain


def in_classes(size: int, *folders: str) -> list[str]:
    return [f'{split}/n{index % 5}/{index}.jpg' for split, count in splits(size, *folders) for index in range(count)]


@source('`image_folder`', 'torchvision and DataLoader', (60, 3000), 'images')
def image_folder(size: int, folder: Path) -> Pair:
    plain = photos(folder, in_classes(size), 160, lambda t: [t.Resize((48, 48)), t.ToTensor()])
    return loading('image_folder', folder, True, image_size=48), plain


@source('`tiny_imagenet`', 'torchvision and DataLoader', (60, 6000), 'images')
def tiny_imagenet(size: int, folder: Path) -> Pair:
    plain = photos(folder, in_classes(size, 'train', 'val'), 64, lambda t: [t.ToTensor()])
    return loading('tiny_imagenet', folder, True), plain


@source('`mini_imagenet`', 'torchvision and DataLoader', (60, 1200), 'images')
def mini_imagenet(size: int, folder: Path) -> Pair:
    for label, split in enumerate(('train', 'val', 'test')):
        rows = ''.join(f'{index}.jpg,n{label}\n' for index in range(label, size, 3))
        (folder / f'{split}.csv').write_text(f'filename,label\n{rows}')
    plain = photos(folder, [f'images/{i}.jpg' for i in range(size)], 400, lambda t: [t.Resize((84, 84)), t.ToTensor()])
    return loading('mini_imagenet', folder, True), plain


@source('`imagenet`', 'torchvision and DataLoader', (60, 600), 'images')
def imagenet(size: int, folder: Path) -> Pair:
    def steps(t: Any) -> list[Any]:
        return [t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(0.45, 0.22)]

    return loading('imagenet', folder, True), photos(folder, in_classes(size, 'train', 'val'), 400, steps)


@source('`domainnet`', 'torchvision and DataLoader', (60, 600), 'images')
def domainnet(size: int, folder: Path) -> Pair:
    names = {split: [f'real/c{i % 5}/{split}{i}.jpg' for i in range(count)] for split, count in splits(size)}
    for split, own in names.items():
        (folder / f'real_{split}.txt').write_text(''.join(f'{name} {name[6]}\n' for name in own))
    plain = photos(folder, sum(names.values(), []), 400, lambda t: [t.Resize((224, 224)), t.ToTensor()])
    return loading('domainnet', folder, True, domains='real'), plain


@source('`ag_news`, `sogou_news`, first load', 'csv, re and Counter', (120, 30_000), 'texts')
def news(size: int, folder: Path) -> Pair:
    words = np.array([f'w{rank:x}{"," * (rank % 9 == 0)}' for rank in range(50_000)])
    for split, count in splits(size):
        texts = words[RNG.zipf(1.2, (count, 40)) % len(words)].tolist()
        with (folder / f'{split}.csv').open('w', newline='') as file:
            csv.writer(file).writerows([1 + i % 4, ' '.join(x[:6]), ' '.join(x[6:])] for i, x in enumerate(texts))

    def read(split: str) -> tuple[list[list[str]], np.ndarray]:
        with (folder / f'{split}.csv').open(newline='') as file:
            rows, word = list(csv.reader(file)), re.compile(r'\w+|[^\w\s]')
        return [word.findall(f'{row[1]} {row[2]}'.lower())[:128] for row in rows], np.array([int(x[0]) for x in rows])

    def plain() -> None:
        train, test = read('train'), read('test')
        counts = collections.Counter(word for text in train[0] for word in text)
        ids = {word: rank for rank, (word, _) in enumerate(counts.most_common(29_998), 2)}
        for texts, _ in (train, test):
            x = np.zeros((len(texts), 128), np.int32)
            for row, text in zip(x, texts, strict=True):
                row[: len(text)] = [ids.get(word, 1) for word in text]

    return loading('ag_news', folder, prepares=True), plain


def leaf(name: str, size: int, folder: Path, x: list[Any], y: list[Any], convert: Callable[[Any], Any]) -> Pair:
    """Every owner has the samples ``x`` and ``y``."""
    for split, count in splits(size):
        (folder / split).mkdir()
        users = {f'u{user}': {'x': x, 'y': y} for user in range(count // len(y))}
        (folder / split / 'all.json').write_text(json.dumps({'users': list(users), 'user_data': users}))

    def plain() -> None:
        for file in folder.glob('*/all.json'):
            parts = [convert(own) for own in json.loads(file.read_bytes())['user_data'].values()]
            list(map(np.concatenate, zip(*parts, strict=True)))

    return loading(name, folder, prepares=True), plain


@source('`femnist`, first load', 'json and NumPy', (120, 6000))
def femnist(size: int, folder: Path) -> Pair:
    x = np.where(np.arange(784) % 28 < 6, pixels(20, 784) / 255, 1).tolist()
    return leaf('femnist', size, folder, x, [7] * 20, lambda own: (np.array(own['x'], np.float32), np.array(own['y'])))


@source('`shakespeare`, first load', 'json and NumPy', (1200, 600_000))
def shakespeare(size: int, folder: Path) -> Pair:
    text, ids = ''.join(RNG.choice(list('to be, or NOT.'), 280)), RNG.integers(0, 80, 256, np.int8)

    def convert(own: Any) -> list[np.ndarray]:
        return [ids[np.frombuffer(''.join(own[key]).encode(), np.uint8)].reshape(200, -1) for key in 'xy']

    return leaf('shakespeare', size, folder, [text[i : i + 80] for i in range(200)], list(text[80:]), convert)


@source('`synthetic`', 'NumPy', (10, 300), 'devices')
def synthetic(size: int, folder: Path) -> Pair:
    counts = np.bincount(
        np.concatenate(
            [
                fling.dataset.get_dataset({'data': {'dataset': 'synthetic', 'devices': size}}, x).client_ids
                for x in (1, 0)
            ]
        )
    )

    def plain() -> None:
        parts = []
        for count in counts:
            weights, centre = RNG.normal(RNG.normal(), 1, (61, 10)), RNG.normal(RNG.normal(), 1, 60)
            x = RNG.normal(centre, np.arange(1, 61) ** -0.6, (count, 60))
            y, cut = (x @ weights[:-1] + weights[-1]).argmax(1), count * 9 // 10
            parts.append((x[:cut].astype(np.float32), y[:cut], x[cut:].astype(np.float32), y[cut:]))
        list(map(np.concatenate, zip(*parts, strict=True)))

    return loading('synthetic', folder, devices=size), plain


def stratified(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Training and test rows, with a random fifth of each class held out."""
    test = np.zeros(len(y), bool)
    for label in range(y.max() + 1):
        rows = np.flatnonzero(y == label)
        test[RNG.choice(rows, len(rows) // 5, replace=False)] = True
    return np.flatnonzero(~test), np.flatnonzero(test)


@source('`npz`', 'NumPy: read, check, number the classes, split', (1000, 600_000))
def npz(size: int, folder: Path) -> Pair:
    np.savez(folder / 'own.npz', x_train=RNG.random((size, 100), np.float32), y_train=RNG.integers(1, 8, size))

    def plain() -> None:
        x, y = dict(np.load(folder / 'own.npz')).values()
        assert np.isfinite(x).all()
        y = np.unique(y, return_inverse=True)[1]
        [(x[rows], y[rows]) for rows in stratified(y)]

    return loading('npz', folder / 'own.npz'), plain


def table(size: int, path: Path, write: Any, read: Any) -> Pair:
    """18 numeric columns, a column of categories and a label."""
    import pyarrow as pa

    columns = {f'x{place}': RNG.normal(size=size).round(5) for place in range(18)}
    for name in ('colour', 'label'):
        columns[name] = pa.array(['red', 'green', 'blue']).take(RNG.integers(0, 3, size))
    write(pa.table(columns), path)

    def plain() -> None:
        rows = read(path)
        colour, y = (rows[name].combine_chunks().dictionary_encode().indices.to_numpy() for name in ('colour', 'label'))
        training, test = stratified(y)
        x = np.empty((21, len(y)), np.float32)
        for place in range(18):
            values = rows[place].to_numpy()
            known = values[training]
            x[place] = (values - known.mean()) / known.std()
        x[18:] = colour == np.arange(3)[:, None]
        [(np.ascontiguousarray(x.T[part]), y[part]) for part in (training, test)]

    return loading('table', path), plain


@source('`table`, CSV', 'pyarrow and NumPy: read, split, standardise', (1000, 1_000_000), 'rows')
def table_csv(size: int, folder: Path) -> Pair:
    import pyarrow.csv

    return table(size, folder / 'rows.csv', pyarrow.csv.write_csv, pyarrow.csv.read_csv)


@source('`table`, Parquet', 'pyarrow and NumPy: read, split, standardise', (1000, 1_000_000), 'rows')
def table_parquet(size: int, folder: Path) -> Pair:
    from pyarrow import parquet

    return table(size, folder / 'rows.parquet', parquet.write_table, parquet.read_table)
