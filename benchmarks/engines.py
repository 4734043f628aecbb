"""Time a plain torch loop, and the loop engine, the cohort engine and 'auto' through the whole round loop.

They take turns, a round each. The data are random, which changes nothing about the time. By default everything runs in
this process on one thread. The plain loop is always FedAvg, so it does less than a case with another client.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import peer.user_code  # noqa: F401 (registers own_cnn and own_mlp)
import torch
from torch import nn

from fling.dataset.base import ArraySource
from fling.pipeline.simulation import Simulation
from fling.utils.options import BaseOptions
from fling.utils.registry_utils import DATASET_REGISTRY, MODEL_REGISTRY

ENGINES = ('plain', 'loop', 'cohort', 'auto')
SAMPLES, CLASSES, WORDS = 12_000, 10, 500


@DATASET_REGISTRY.register('noise')
class Noise(ArraySource):
    """Random images or signals of the given shape, or random sentences if it has one axis."""

    class Options(BaseOptions):
        shape: list[int]

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        generator, shape, count = np.random.default_rng(0), self.options['shape'], SAMPLES if train else 100
        if len(shape) == 1:
            self.vocab_size = WORDS
            inputs = generator.integers(1, WORDS, (count, *shape))
        else:
            inputs = generator.integers(0, 256, (count, *shape), dtype=np.uint8)
        self.hold(inputs, np.arange(count) % CLASSES)


@MODEL_REGISTRY.register('own_signal_cnn')
def own_signal_cnn(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES))


@MODEL_REGISTRY.register('own_gru')
class OwnGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.gru = nn.Embedding(WORDS, 64), nn.GRU(64, 256, 2, batch_first=True)
        self.head = nn.Linear(256, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.embedding(x))[0][:, -1])


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    shape: tuple[int, ...] = (1, 28, 28)
    cohort: int = 100
    samples: int = 60
    """A client's samples; on average, if ``unequal``."""
    batch_size: int = 10
    epochs: int = 2
    optimizer: dict[str, Any] = field(default_factory=lambda: {'lr': 0.01})
    client: str = 'base_client'
    unequal: bool = False

    def config(self, engine: str, folder: str, options: argparse.Namespace) -> dict[str, Any]:
        clients = SAMPLES // self.samples
        partition: dict[str, Any] = {'name': 'iid', 'train_num': self.samples, 'test_num': 1}
        if self.unequal:
            partition = {'name': 'dirichlet_by_class', 'alpha': 0.5, 'min_size': 2, 'test_num': 1}
        learn = {'engine': engine, 'device': options.device, 'optimizer': self.optimizer, 'global_eps': 10**6}
        learn |= {'local_eps': self.epochs, 'batch_size': self.batch_size, 'threads': 1}
        return {
            'data': {'dataset': 'noise', 'shape': list(self.shape), 'sample_method': partition},
            'model': self.model,
            'learn': learn,
            'client': {'name': self.client, 'client_num': clients, 'sample_rate': self.cohort / clients},
            'launcher': {'name': 'multiprocessing', 'num_proc': options.workers}
            if options.workers
            else {'name': 'serial'},
            'other': {'test_freq': 10**6, 'logging_path': f'{folder}/{engine}', 'quiet': True},
        }


MOMENTUM, ADAM = {'lr': 0.01, 'momentum': 0.9, 'weight_decay': 1e-4}, {'name': 'adam', 'lr': 0.001}
COLOUR = (3, 32, 32)
LENET = Case({'name': 'lenet'})
MLP = Case({'name': 'mlp', 'hidden_units': [200, 200], 'dropout': 0.0})
FEW = Case({}, COLOUR, cohort=2, samples=96, batch_size=16, epochs=1, optimizer=MOMENTUM)
TRANSFORMER = {'name': 'transformer_classifier', 'hidden_dim': 32, 'ffn_dim': 64, 'n_layers': 2}
CASES = {
    'lenet': LENET,
    'mlp': MLP,
    'lenet-unequal': replace(LENET, unequal=True),
    'mlp-unequal': replace(MLP, unequal=True),
    'lenet-unequal-32': replace(LENET, unequal=True, batch_size=32, optimizer=MOMENTUM),
    'lenet-colour': replace(LENET, shape=COLOUR, cohort=20, samples=100, batch_size=32, optimizer=MOMENTUM),
    'lenet-few': replace(LENET, cohort=4, samples=320, batch_size=64),
    'lenet-pair': replace(LENET, cohort=2, samples=120),
    'lenet-moon': replace(LENET, cohort=40, samples=200, epochs=1, batch_size=20, client='fedmoon_client'),
    'mlp-long': replace(MLP, cohort=10, samples=600, batch_size=50, optimizer=MOMENTUM),
    'mlp-pair': replace(MLP, cohort=2, samples=400, batch_size=32, optimizer=MOMENTUM),
    'mlp-few': replace(MLP, cohort=6, samples=512, batch_size=128, optimizer=ADAM),
    'mlp-adam': replace(MLP, cohort=30, optimizer=ADAM),
    'mlp-prox': replace(MLP, cohort=30, client='fedprox_client'),
    'mlp-dropout': Case({'name': 'mlp'}, cohort=40, batch_size=16, optimizer=MOMENTUM),
    'mlp-bn': Case({'name': 'own_mlp'}, cohort=40, samples=100, batch_size=16, epochs=3, optimizer=MOMENTUM),
    'cnn-bn': Case({'name': 'own_cnn', 'norm': 'batch'}, cohort=60, samples=48, batch_size=8, optimizer=MOMENTUM),
    'cnn-gn': Case({'name': 'own_cnn', 'norm': 'group'}, samples=30, batch_size=6, epochs=1, optimizer=MOMENTUM),
    'cnn-dropout': Case({'name': 'cnn'}, cohort=8, samples=32, batch_size=8, epochs=1),
    'logistic': Case({'name': 'logistic'}, batch_size=20, optimizer=MOMENTUM),
    'transformer': Case(TRANSFORMER, (24,), cohort=20, samples=32, batch_size=8, epochs=1, optimizer=ADAM),
    'fedavg-cnn': Case({'name': 'fedavg_cnn'}, cohort=16, epochs=1),
    'fedavg-cnn-50': Case({'name': 'fedavg_cnn'}, cohort=8, samples=150, batch_size=50, epochs=1),
    'resnet4-4': Case({'name': 'resnet4'}, COLOUR, cohort=12, samples=16, batch_size=4, epochs=1, optimizer=MOMENTUM),
    'resnet8-2': Case({'name': 'resnet8'}, COLOUR, cohort=12, samples=8, batch_size=2, epochs=1, optimizer=MOMENTUM),
    'resnet8-4': Case({'name': 'resnet8'}, COLOUR, cohort=8, samples=16, batch_size=4, epochs=1, optimizer=MOMENTUM),
    'resnet8-32': Case({'name': 'resnet8'}, COLOUR, cohort=6, samples=128, batch_size=32, epochs=1, optimizer=MOMENTUM),
    'lenet-one': replace(LENET, cohort=1, samples=1200, batch_size=32, epochs=1),
    'lenet-one-short': replace(LENET, cohort=1, samples=30, epochs=1),
    'mlp-one': replace(MLP, cohort=1, samples=1200, batch_size=32, epochs=1),
    'cnn-bn-pair': Case({'name': 'own_cnn', 'norm': 'batch'}, cohort=2, samples=320, batch_size=32, epochs=1),
    'cnn-bn-128': Case({'name': 'own_cnn', 'norm': 'batch'}, cohort=6, samples=256, batch_size=128, epochs=1),
    'lenet-256': replace(LENET, shape=COLOUR, cohort=4, samples=512, batch_size=256, epochs=1),
    'fedavg-cnn-colour': Case({'name': 'fedavg_cnn'}, COLOUR, cohort=4, samples=128, batch_size=32, epochs=1),
    'mlp-wide': replace(FEW, model={'name': 'mlp', 'hidden_units': [1024, 1024]}, samples=256, batch_size=64),
    'resnet18-cifar': replace(FEW, model={'name': 'resnet18', 'stem': 'cifar'}, samples=32),
    'resnet18-gn': replace(FEW, model={'name': 'resnet18', 'norm': 'group'}),
    'vgg11': replace(FEW, model={'name': 'torchvision', 'arch': 'vgg11_bn'}, samples=32),
    'mobilenet': replace(FEW, model={'name': 'torchvision', 'arch': 'mobilenet_v2'}, samples=32),
    'vit': replace(FEW, model={'name': 'vit', 'n_layers': 2}, samples=32, optimizer=ADAM),
    'lstm': replace(FEW, model={'name': 'char_lstm'}, shape=(40,), samples=32, batch_size=8),
    'gru': replace(FEW, model={'name': 'own_gru'}, shape=(40,), samples=64),
    'conv1d': Case({'name': 'own_signal_cnn', 'widths': [6, 16, 32]}, (6, 128), cohort=20, optimizer=MOMENTUM),
    'conv1d-wide': replace(FEW, model={'name': 'own_signal_cnn', 'widths': [12, 64, 128, 128]}, shape=(12, 500)),
    'efficientnet': replace(FEW, model={'name': 'torchvision', 'arch': 'efficientnet_b0'}),
    'lora-2': Case({'name': 'own_lora_transformer'}, cohort=12, samples=8, batch_size=2, epochs=1),
}


class Plain:
    """FedAvg on the model and the clients' sizes of ``like``: tensors in memory, one module, torch's optimizer."""

    def __init__(self, case: Case, like: Simulation, device: str) -> None:
        self.case, self.sizes = case, like.federation.factory.train_sets.sizes
        self.model = copy.deepcopy(like.group.broadcast.spec.model).train()
        self.frozen = {name for name, x in self.model.named_parameters() if not x.requires_grad}
        shape = (int(self.sizes.max()), *case.shape)
        self.x = (torch.randint(1, WORDS, shape) if len(case.shape) == 1 else torch.rand(shape)).to(device)
        self.y, self.generator = torch.randint(CLASSES, shape[:1]).to(device), np.random.default_rng(0)

    def play_round(self) -> None:
        case, options = self.case, {key: value for key, value in self.case.optimizer.items() if key != 'name'}
        live = {name: x for name, x in self.model.state_dict().items() if name not in self.frozen}
        start = copy.deepcopy(live)
        total = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in start.items()}
        sizes = self.generator.choice(self.sizes, case.cohort, replace=False).tolist()
        for size in sizes:
            self.model.load_state_dict(start, strict=False)
            optimizer = (torch.optim.Adam if case.optimizer is ADAM else torch.optim.SGD)(
                self.model.parameters(), **options
            )
            for _ in range(case.epochs):
                for rows in torch.randperm(size).split(case.batch_size):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(self.model(self.x[rows]), self.y[rows]).backward()
                    optimizer.step()
            for name, x in live.items():
                total[name].add_(x, alpha=size / sum(sizes))
        self.model.load_state_dict(total, strict=False)


def race(name: str, options: argparse.Namespace) -> None:
    seconds: dict[str, list[float]] = {engine: [] for engine in options.engines}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        runs: dict[str, Any] = {
            engine: stack.enter_context(contextlib.closing(Simulation(CASES[name].config(engine, folder, options))))
            for engine in options.engines
            if engine != 'plain'
        }
        runs['plain'] = Plain(CASES[name], next(iter(runs.values())), options.device)
        for number in range(options.warmup + options.rounds):
            for engine in options.engines[:: -1 if number % 2 else 1]:
                started = time.perf_counter()
                runs[engine].play_round()
                seconds[engine].append(time.perf_counter() - started)
        chosen = f'{runs["auto"].plan.engine}: {runs["auto"].plan.reason}' if 'auto' in runs else ''
    timed = [times[options.warmup :] for times in seconds.values()]
    ratios = [statistics.median(a / b for a, b in zip(timed[0], times, strict=True)) for times in timed]
    cells = [f'{statistics.median(times):9.3f}{ratio:6.1f}x' for times, ratio in zip(timed, ratios, strict=True)]
    print(f'{name:18}{"".join(cells)}  {chosen}', flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('cases', nargs='*', metavar='CASE', help=f'by default all of: {", ".join(CASES)}')
    parser.add_argument('--engines', nargs='+', choices=ENGINES, default=ENGINES)
    parser.add_argument('--device', default='cpu')
    parser.add_argument('--workers', type=int, default=0, help='worker processes for each engine (default: none)')
    parser.add_argument('--rounds', type=int, default=5, help='timed rounds (default: 5)')
    parser.add_argument('--warmup', type=int, default=2, help='rounds that are dropped first (default: 2)')
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f'unknown case {unknown[0]!r}; choose from {", ".join(CASES)}')
    if options.rounds < 1 or options.warmup < 1:
        parser.error('--rounds and --warmup must be at least 1')
    if options.device.startswith('cuda') and not torch.cuda.is_available():
        print('Skipped: there is no GPU.')
        return
    if set(options.engines) == {'plain'}:
        parser.error("--engines needs one of fling's")
    torch.set_num_threads(options.workers or 1)
    print(f'Median seconds a round, and speed against the first column; torch {torch.__version__}, {options.device}')
    print(f'{"":18}{"".join(f"{engine:>16}" for engine in options.engines)}')
    for name in options.cases or CASES:
        race(name, options)


if __name__ == '__main__':
    main()
