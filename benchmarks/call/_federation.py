"""One small federation, as a config for fling and as a plain torch program. Both compute on one core."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.tensorboard import SummaryWriter

from fling.config.dicts import merge
from fling.dataset import ArraySource
from fling.model import get_model
from fling.pipeline import Simulation
from fling.utils.registry_utils import DATASET_REGISTRY, MODEL_REGISTRY

SHAPE, CLASSES, DOMAINS = (3, 10, 10), 7, 4
TRAIN, TEST, BATCH, EPOCHS, LR = 48, 24, 12, 2, 0.03
"""Samples of a client, and how it trains."""
State = dict[str, Tensor]
Data = tuple[Tensor, Tensor]


def samples(count: int, seed: int) -> Data:
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (count,), generator=generator)
    return torch.randn(count, *SHAPE, generator=generator) + y.view(-1, 1, 1, 1) / 8, y


@DATASET_REGISTRY.register('blobs')
class Blobs(ArraySource):
    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        x, y = samples(cfg.client.client_num * TRAIN if train else cfg.extra.test_size, int(train))
        self.hold(x.numpy(), y.numpy())
        self.domain_ids, self.domain_names = np.arange(len(y)) % DOMAINS, list('abcd')


@MODEL_REGISTRY.register('normed')
def normed() -> nn.Module:
    body = nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.GELU(), nn.Conv2d(12, 14, 3, 2), nn.BatchNorm2d(14), nn.GELU()
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(126, CLASSES))


def config(folder: Path, clients: int, **sections: Any) -> dict[str, Any]:
    """An MLP of 31,000 parameters unless ``sections`` name a model; rounds that are never tested."""
    mlp = dict(name='mlp', input_dim=300, class_number=CLASSES, hidden_units=[88, 44], activation='silu', dropout=0)
    base = dict(
        data=dict(dataset='blobs', sample_method=dict(train_num=TRAIN, test_num=TEST)),
        model={} if 'name' in sections.get('model', {}) else mlp,
        learn=dict(global_eps=1000, local_eps=EPOCHS, batch_size=BATCH, optimizer=dict(lr=LR), threads=1),
        client=dict(client_num=clients),
        launcher=dict(name='serial'),
        other=dict(logging_path=str(folder / 'run'), quiet=True),
        extra=dict(test_size=clients * TEST),
    )
    return merge(merge(base, dict(learn=dict(test_place=[]))), sections)


@contextlib.contextmanager
def opened(args: dict[str, Any], folder: Path, kind: type[Simulation] = Simulation) -> Iterator[tuple[Any, 'Plain']]:
    """fling's simulation and the plain program, before their first rounds."""
    with contextlib.closing(kind(args)) as simulation, contextlib.closing(Plain(args, folder)) as plain:
        yield simulation, plain


class Plain:
    """FedAvg with one module and one optimizer for all clients, tensors for data, and curves in TensorBoard."""

    def __init__(self, args: dict[str, Any], folder: Path) -> None:
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)
        self.model = get_model({'model': {key: x for key, x in args['model'].items() if key != 'fedrod_head'}})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=LR)
        self.weights = self.state()
        self.epochs = args['learn']['local_eps']
        self.clients = range(args['client']['client_num'])
        self.train_sets = list(zip(*(x.split(TRAIN) for x in samples(len(self.clients) * TRAIN, 1)), strict=True))
        self.test_set = samples(args['extra']['test_size'], 0)
        self.test_sets = list(zip(*(x.split(TEST) for x in self.test_set), strict=True))
        self.writer = SummaryWriter(folder / 'plain')

    @functools.cached_property
    def teacher(self) -> nn.Module:
        return copy.deepcopy(self.model).eval()

    def close(self) -> None:
        self.writer.close()
        torch.set_num_threads(self._threads)

    def state(self) -> State:
        return {name: x.clone() for name, x in self.model.state_dict().items()}

    def train(self, data: Data, epochs: int | None = None, backward: int = 1, forward: int = 0) -> Tensor:
        """The mean loss and accuracy. Each step takes ``backward`` gradients and ``forward`` passes of a teacher."""
        self.model.train()
        (inputs, targets), totals, epochs = data, torch.zeros(2), epochs or self.epochs
        for _ in range(epochs):
            for rows in torch.randperm(len(targets)).split(BATCH):
                x, y = inputs[rows], targets[rows]
                for _ in range(forward):
                    with torch.no_grad():
                        self.teacher(x)
                for _ in range(backward):
                    self.optimizer.zero_grad()
                    loss = functional.cross_entropy(logits := self.model(x), y)
                    loss.backward()
                self.step()
                totals += torch.stack([loss.detach() * len(y), (logits.argmax(1) == y).sum()])
        return totals / (epochs * len(targets))

    def step(self) -> None:
        self.optimizer.step()

    @torch.no_grad()
    def test(self, data: Data) -> Tensor:
        self.model.eval()
        totals = torch.zeros(2)
        for x, y in zip(*(part.split(250) for part in data), strict=True):
            logits = self.model(x)
            totals += torch.stack([functional.cross_entropy(logits, y, reduction='sum'), (logits.argmax(1) == y).sum()])
        return totals / len(data[1])

    def log(self, scores: Iterable[Tensor]) -> None:
        for name, value in zip(('loss', 'acc'), torch.stack(list(scores)).mean(0).tolist(), strict=True):
            self.writer.add_scalar(name, value)

    def round(self, train: Callable[[Data], Tensor] | None = None) -> None:
        total, scores = {name: torch.zeros_like(x) for name, x in self.weights.items()}, []
        for data in self.train_sets:
            self.model.load_state_dict(self.weights)
            scores.append((train or self.train)(data))
            for name, x in self.model.state_dict().items():
                total[name] += x
        self.weights = {name: (x / len(scores)).to(x.dtype) for name, x in total.items()}
        self.log(scores)
