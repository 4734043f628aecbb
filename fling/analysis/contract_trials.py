"""The tiny runs that the contract is made of."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fling.config.dicts import as_json, merge
from fling.dataset import subset
from fling.dataset.partitions import Listed, Pool
from fling.launcher import Launcher
from fling.model import Classifier
from fling.pipeline.run import Run
from fling.pipeline.simulation import Simulation
from fling.utils.registry_utils import MODEL_REGISTRY, PARTITION_REGISTRY

Config = dict[str, Any]
Result = dict[str, Tensor]
"""What a run ends with: the server's tensors, and the last figures overall and of each client, without timings."""

STAND_IN = 'contract_stand_in'
"""The name of the model and of the partition, which are registered only while trials are open."""
ROUNDS, BATCH_SIZE = 4, 4
EVEN, UNEVEN = [8], [9, 2, 6, 4, 10, 5]
"""Clients' sizes. The uneven ones have last batches of every awkward kind: single, short, and the only one."""
_CLIENT_TEST_SAMPLES, _COMMON_TEST_SAMPLES = 4, 16


class StandIn(Classifier):
    """A convolution and a hidden layer, with the layer names that selectors commonly use."""

    def __init__(self, input_channel: int, class_number: int, batch_norm: bool = True) -> None:
        super().__init__()
        self.pre_conv = nn.Conv2d(input_channel, 3, 4, stride=2, bias=False)
        self.pre_bn = nn.BatchNorm2d(3) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(27, 8), nn.Tanh())
        self.add_head(8, class_number)

    def encode(self, x: Tensor) -> Tensor:
        return self.layers(self.pre_bn(self.pre_conv(x)))


def tiny_shards(pool: Pool, sizes: Sequence[int]) -> Listed:
    """Random samples; the clients take turns at ``sizes``."""
    counts = np.resize(sizes, pool.clients)
    return Listed(pool, np.resize(pool.rng.permutation(pool.size), counts.sum()), counts, _CLIENT_TEST_SAMPLES)


tiny_shards.for_trials = True  # type: ignore[attr-defined]  # No trial is kept, so private clients' data may be mixed.


class Trials(contextlib.ExitStack):
    """Plays tiny runs in a temporary folder, and remembers their results."""

    def __init__(self, simulation: type[Simulation], seed: int) -> None:
        super().__init__()
        self._simulation, self._seed = simulation, seed
        self._results: dict[str, Result] = {}
        self._demotions: dict[str, str] = {}
        self._fallbacks: dict[str, list[str]] = {}
        root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix='fling-check-')))
        self._folders = (str(root / str(number)) for number in itertools.count())
        for registry, entry in ((MODEL_REGISTRY, StandIn), (PARTITION_REGISTRY, tiny_shards)):
            registry.own[STAND_IN] = entry
            self.callback(registry.own.pop, STAND_IN)

    def result(self, config: Config) -> Result:
        key = _key(config)
        if key not in self._results:
            self._results[key] = self.play(config)
        return self._results[key]

    def demotion(self, config: Config) -> str | None:
        """Why a run of this config left the engine that it asked for, if one did."""
        return self._demotions.get(_key(config))

    def fallbacks(self, config: Config) -> list[str]:
        """What the latest run of this config has logged about fast paths that it did not take."""
        return self._fallbacks[_key(config)]

    def play(self, config: Config, workers: Launcher | None = None, stop_after: int | None = None) -> Result:
        """One run: in this process or on ``workers``, and perhaps closed after some rounds and continued."""
        other = {}
        if stop_after:
            with self.opened(config) as simulation:
                for _ in range(stop_after):
                    simulation.play_round()
                simulation.checkpoint()
            other['resume_path'] = simulation.args.other.logging_path
        with self.opened(merge(config, {'other': other})) as simulation:
            if workers is not None:
                simulation.dispatcher.launcher = workers
                workers.objects.put(simulation.federation.objects)
            figures = _last_figures(simulation.run())
        if simulation.plan.engine != simulation.args.learn.engine:
            self._demotions[_key(config)] = simulation.plan.reason
        changed = [simulation.plan.reason] if 'plan' in simulation.memo else []
        self._fallbacks[_key(config)] = changed + simulation.memo.get('notes', [])
        values = {f"the server's {name}": tensor for name, tensor in simulation.group.server.glob_dict.items()}
        return values | {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}

    @contextlib.contextmanager
    def opened(self, config: Config) -> Iterator[Simulation]:
        """A run in a new folder, unless the config continues one."""
        config = merge(config, {'other': {'logging_path': next(self._folders)}})
        with contextlib.closing(self._simulation(config, self._seed)) as simulation:
            server = simulation.group.server
            server.test_dataset = subset(
                server.test_dataset, range(min(len(server.test_dataset), _COMMON_TEST_SAMPLES))
            )
            yield simulation


def _key(config: Config) -> str:
    return json.dumps(as_json(config))


def _last_figures(run: Run) -> dict[str, float]:
    figures = {tag: run.last(tag) for tag in run.metrics if not tag.startswith('time/')}
    for prefix in dict.fromkeys(tag.partition('/')[0] for tag in figures):
        for client_id, own in run.client_metrics(prefix).items():
            figures |= {f'{prefix}/{name} of client {client_id}': value for name, value in own.items()}
    return figures


def difference(first: Mapping[str, Tensor], second: Mapping[str, Tensor], tolerance: float = 0) -> str | None:
    """The first value that is not the same in both, in words. The tolerance is absolute, and relative above 1."""
    for name in {**first, **second}:
        if name not in first or name not in second:
            return f'{name} is missing from one run'
        a, b = first[name].cpu().double(), second[name].cpu().double()
        if not torch.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True):
            return f'{name} differs by {float((a - b).abs().max()):.2g}'
    return None
