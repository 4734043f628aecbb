"""Batches, transforms, partitions and ``fling partition``. No cost here depends on the pixels, which are random."""

import collections
import contextlib
import functools
import gc
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset

from call import Call, case
from fling.dataset import ArraySource, data_sampling, subset
from fling.dataset.batches import Feed, stacked_batches
from fling.engine.process import Runtime
from fling.pipeline import Simulation
from fling.utils.registry_utils import DATASET_REGISTRY

RNG = np.random.default_rng(0)
Pair = tuple[Call, Call]


def drain(values: Iterable[Any]) -> None:
    collections.deque(values, 0)


def as_in_a_task(*calls: Call) -> Any:
    """The calls on one thread, as a run makes them."""
    return tuple(Runtime(1).applied('cpu')(call) for call in calls)


class Pixels(ArraySource):
    def __init__(self, shape: tuple[int, ...], classes: int = 10, transforms: Any = None) -> None:
        super().__init__({'data': {'transforms': transforms}}, train=True)
        self.hold(RNG.integers(0, 256, shape, np.uint8), RNG.integers(0, classes, shape[0]))


class InMemory(Dataset):
    def __init__(self, count: int) -> None:
        self.x, self.y = torch.rand(count, 1, 24, 24), RNG.integers(0, 10, count).tolist()

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {'input': self.x[index], 'class_id': self.y[index]}


def clients(size: int, folder: Path, own: bool, stacked: bool) -> Iterator[Pair]:
    data = InMemory(50 * size) if own else Pixels((50 * size, 1, 24, 24))
    shards = RNG.permutation(len(data)).reshape(size, 50)

    def ours() -> None:
        feeds = [Feed(subset(data, rows), 8, seed) for seed, rows in enumerate(shards)]
        stacks = (stacked_batches(feeds[start : start + 50], 0) for start in range(0, size, 50))
        drain(map(drain, stacks if stacked else feeds))

    def loaders() -> None:
        for rows in shards:
            drain(DataLoader(Subset(data, rows.tolist()), 8, shuffle=True))

    def indexing() -> None:
        x, y = torch.from_numpy(data.inputs), torch.from_numpy(data.targets)
        for rows in torch.from_numpy(shards):
            drain((x[part] / 255, y[part]) for part in rows[torch.randperm(50)].split(8))

    gc.freeze()  # As a run does, or a full collection walks all of torch.
    yield as_in_a_task(ours, loaders if own else indexing)
    gc.unfreeze()


def register(title: str, against: str, sizes: tuple[int, int], unit: str, prepare: Any, **options: Any) -> None:
    case(title, against, sizes, unit)(functools.update_wrapper(functools.partial(prepare, **options), prepare))


for own, stacked in ((False, False), (False, True), (True, False), (True, True)):
    name = (
        f'An epoch of {"a dataset class" if own else "a built-in set"}, {"stacked" if stacked else "client by client"}'
    )
    register(name, 'DataLoader' if own else 'indexing', (10, 1000), 'clients', clients, own=own, stacked=stacked)


class Photos(Dataset):
    """JPEG files under torchvision's random transforms, on a disk that takes ``latency`` seconds to answer."""

    def __init__(self, folder: Path, count: int, latency: float) -> None:
        from torchvision import transforms

        self.folder, self.count, self.latency, self.class_number = folder, count, latency, 10
        steps = [transforms.RandomResizedCrop(48), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform = transforms.Compose(steps)

    @property
    def read_ahead(self) -> bool | None:
        return False if (self.folder / 'in place').exists() else None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.latency:
            time.sleep(self.latency)
        with Image.open(self.folder / f'{index % 16}.jpg') as image:
            return {'input': self.transform(image), 'class_id': index % 10}


def write_photos(folder: Path) -> None:
    for index in range(16):
        Image.fromarray(RNG.integers(0, 256, (30, 40, 3), np.uint8)).resize((480, 360)).save(folder / f'{index}.jpg')


def in_place(folder: Path, call: Call) -> None:
    """The call, without reading ahead. A file tells the dataset so, since workers have to know it too."""
    (folder / 'in place').touch()
    call()
    (folder / 'in place').unlink()


def slow_epoch(size: int, folder: Path, latency: float, workers: int) -> Pair:
    """An epoch of SGD. The baseline is a DataLoader with that many workers, or else fling reading in place."""
    write_photos(folder)
    nn = torch.nn
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(batch['input']), batch['class_id']).backward()
            optimizer.step()

    data = Photos(folder, size, latency)
    ours, loader = functools.partial(train, Feed(data, 20, 0)), DataLoader(data, 20, True, num_workers=workers)
    return as_in_a_task(ours, lambda: train(loader) if workers else in_place(folder, ours))


@DATASET_REGISTRY.register('photos')
def photos(cfg: Any, train: bool) -> Photos:
    return Photos(Path(cfg.data.data_path), 600, cfg.extra.latency)


def slow_round(size: int, folder: Path, latency: float) -> Iterator[Pair]:
    """A round of the cohort engine with a worker on each core, so that no core is idle."""
    write_photos(folder)
    args = dict(
        data=dict(dataset='photos', data_path=str(folder), sample_method=dict(train_num=60)),
        model=dict(name='lenet'),
        client=dict(client_num=size),
        learn=dict(global_eps=100, local_eps=1, batch_size=10, engine='cohort', test_place=[]),
        launcher=dict(name='multiprocessing'),
        other=dict(logging_path=str(folder / 'run'), quiet=True),
        extra=dict(latency=latency),
    )
    with contextlib.closing(Simulation(args)) as simulation:
        yield simulation.play_round, lambda: in_place(folder, simulation.play_round)


for kind, latency in (('JPEG files', 0), ('JPEG files with 1 ms of latency', 1e-3)):
    for against, workers in (('reading in place', 0), ('DataLoader, 2 workers', 2)):
        name = f'Training on a dataset class of {kind}'
        register(name, against, (100, 600), 'images', slow_epoch, latency=latency, workers=workers)
    register(
        f'A round on a dataset class of {kind}', 'reading in place', (4, 24), 'clients', slow_round, latency=latency
    )

TRANSFORMS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    'resize': (dict(size=56), lambda v2: v2.Resize(56)),
    'Normalize': (dict(mean=[0.4, 0.5, 0.6], std=0.2), lambda v2: v2.Normalize([0.4, 0.5, 0.6], [0.2], inplace=True)),
    'horizontal_flip': ({}, lambda v2: v2.RandomHorizontalFlip()),
    'vertical_flip': ({}, lambda v2: v2.RandomVerticalFlip()),
    'random_rotation': (dict(degree=25), lambda v2: v2.RandomRotation(25)),
    'color_jitter': (dict(brightness=0.3, contrast=0.3, saturation=0.3), lambda v2: v2.ColorJitter(0.3, 0.3, 0.3)),
    'random_crop': (dict(size=36, padding=3), lambda v2: v2.RandomCrop(36, 3)),
    'random_resized_crop': (dict(size=36), lambda v2: v2.RandomResizedCrop(36)),
}


def transform(size: int, folder: Path, name: str) -> Pair:
    """Float batches from 3 x 40 x 40 bytes. torchvision gets whole batches unless each image needs its own draw."""
    from torchvision.transforms import v2

    options, make = TRANSFORMS[name]
    data, step = Pixels((size, 3, 40, 40), transforms={name: options}), make(v2)

    def plain(rows: torch.Tensor) -> torch.Tensor:
        images = torch.from_numpy(data.inputs)[rows]
        if data.transform.draws:
            return torch.stack([step(image) for image in images]) / 255
        return step(images / 255)

    return as_in_a_task(lambda: drain(Feed(data, 48, 0)), lambda: drain(map(plain, torch.randperm(size).split(48))))


for name in TRANSFORMS:
    register(f'Transform `{name}`', 'torchvision', (50, 5000), 'images', transform, name=name)


@case("CIFAR-100's default transforms", 'torchvision', (50, 5000), 'images')
def augmentation(size: int, folder: Path) -> Pair:
    from torchvision import transforms

    defaults = DATASET_REGISTRY['cifar100'].default_augmentation
    data = Pixels((size, 3, 32, 32), 100, defaults)
    steps = [transforms.RandomHorizontalFlip(), transforms.RandomRotation(15), transforms.ToTensor()]
    chain = transforms.Compose([*steps, transforms.Normalize(**defaults['Normalize']), transforms.RandomCrop(32, 4)])
    pictures = [Image.fromarray(image.transpose(1, 2, 0)) for image in data.inputs]
    return as_in_a_task(lambda: drain(Feed(data, 64, 0)), lambda: drain(map(chain, pictures)))


CLASSES, EACH = 20, 600


def by_group(groups: np.ndarray) -> list[np.ndarray]:
    order = RNG.permutation(len(groups))
    return np.split(order[np.argsort(groups[order], kind='stable')], np.bincount(groups).cumsum()[:-1])


def by_mix(data: Any, counts: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Each client takes its count of each class, in turn, from the class's shuffled samples."""
    queues, taken, shards = by_group(data.targets), np.zeros(CLASSES, int), []
    for row in counts:
        picks = [queues[k].take(np.arange(taken[k], taken[k] + row[k]), mode='wrap') for k in row.nonzero()[0]]
        shards.append(np.concatenate(picks))
        taken += row
    return shards


def plain_by_class(data: Any, count: int) -> list[np.ndarray]:
    """NIID-Bench's way, on arrays. One draw is enough at these sizes."""
    held, parts = np.zeros(count), []
    for queue in by_group(data.targets):
        shares = RNG.dirichlet(np.full(count, 0.8)) * (held < len(data) / count)
        parts.append(np.split(queue, (shares.cumsum() / shares.sum() * len(queue)).astype(int)[:-1]))
        held += list(map(len, parts[-1]))
    return [np.concatenate(own) for own in zip(*parts, strict=True)]


def plain_shards(data: Any, count: int) -> list[np.ndarray]:
    pieces = np.concatenate(by_group(data.targets)).reshape(3 * count, -1)
    return list(pieces[RNG.permutation(3 * count)].reshape(count, -1))


def plain_iid(data: Any, count: int) -> list[np.ndarray]:
    return np.array_split(RNG.permutation(len(data)), count)


PARTITIONS: dict[str, tuple[dict[str, Any], Callable[[Any, int], Any]]] = {
    'iid': (dict(train_num=EACH), plain_iid),
    'uniform': (dict(train_num=EACH), plain_iid),
    'dirichlet': (
        dict(alpha=0.8, train_num=EACH),
        lambda data, count: by_mix(data, RNG.multinomial(EACH, RNG.dirichlet(np.full(CLASSES, 0.8), count))),
    ),
    'pathological': (
        dict(alpha=3, train_num=EACH),
        lambda data, count: by_mix(data, ((RNG.permutation(CLASSES) < 3) * (EACH // 3) for _ in range(count))),
    ),
    'domain': (
        dict(train_num=0),
        lambda data, count: [np.array_split(rows, count // 5) for rows in by_group(data.domain_ids)],
    ),
    'dirichlet_by_class': (dict(alpha=0.8), plain_by_class),
    'shards': (dict(alpha=3), plain_shards),
    'quantity': (
        dict(alpha=0.8),
        lambda data, count: np.split(
            RNG.permutation(len(data)),
            (10 + RNG.multinomial(len(data) - 10 * count, RNG.dirichlet(np.full(count, 0.8)))).cumsum()[:-1],
        ),
    ),
    'natural': ({}, lambda data, count: by_group(data.client_ids)),
}


def partition(size: int, folder: Path, name: str) -> Pair:
    """Every client's training indices, 600 each."""
    (options, plain), data = PARTITIONS[name], Pixels((size * EACH, 1, 1, 1), CLASSES)
    data.client_ids, data.domain_ids = RNG.integers(0, size, len(data)), RNG.integers(0, 5, len(data))
    args = {'data': {'sample_method': {'name': name, **options}}, 'client': {'client_num': size}}
    return lambda: list(data_sampling(data, args, 0)), lambda: plain(data, size)


for name in PARTITIONS:
    register(f'Partition `{name}`', 'NumPy', (10, 1000), 'clients', partition, name=name)


@case('Set-up and 100 shards of `dirichlet`, on demand', '', (1000, 1_000_000), 'clients')
def population(size: int, folder: Path) -> tuple[Call, None]:
    data = Pixels((60_000, 1, 1, 1), 100)
    args = {'data': {'sample_method': dict(name='dirichlet', alpha=0.5, train_num=60)}, 'client': {'client_num': size}}
    return lambda: data_sampling(data, args, 0)[:: size // 100], None


@case('`fling partition`', 'the limit: importing torch and reading the file', (10, 1000), 'clients')
def command(size: int, folder: Path) -> Pair:
    file, config = folder / 'data.npz', folder / 'config.py'
    np.savez(file, x_train=RNG.random((size * EACH, 8), np.float32), y_train=RNG.integers(0, CLASSES, size * EACH))
    data = dict(dataset='npz', data_path=str(file), sample_method=dict(name='dirichlet', alpha=0.8))
    config.write_text(f"exp_args = dict(data={data}, model=dict(name='logistic'), client=dict(client_num={size}))")
    lines = ['-m', 'fling', 'partition', '-c', config], ['-c', f'import torch, numpy; dict(numpy.load({str(file)!r}))']
    ours, limit = (functools.partial(subprocess.check_output, [sys.executable, *line]) for line in lines)
    return ours, limit
