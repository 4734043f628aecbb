"""What this machine gives fling, whether the fast paths are right on it, and what they gain."""

import contextlib
import functools
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fling import __version__, jit
from fling.analysis.contract import ENGINE_TOLERANCE, Breach, Finding, judge, require_same
from fling.analysis.contract_trials import STAND_IN, Config, Trials
from fling.component.client import BaseClient
from fling.config.dicts import merge
from fling.config.resolve import resolve_config
from fling.dataset.batches import Loader
from fling.engine.backends import cuda
from fling.engine.process import Runtime
from fling.launcher import Launcher, open_launcher, usable_cores
from fling.model import get_model
from fling.pipeline.simulation import Simulation
from fling.utils import torch_internals
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY

_OWN_STEP = 'doctor_own_step'
_TRIAL: Config = {
    'data': {'dataset': 'digits', 'sample_method': {'name': STAND_IN, 'sizes': [20, 20, 18]}},
    'learn': {'global_eps': 2, 'local_eps': 1, 'batch_size': 4, 'threads': 1, 'optimizer': {'momentum': 0.9}},
    'client': {'client_num': 6},
    'launcher': {'name': 'serial'},
    'other': {'quiet': True},
}
_CNN = {'name': 'cnn', 'hidden_dims': [8, 8], 'kernel_sizes': [3, 3], 'paddings': [1, 1], 'pool': True, 'dropout': 0.1}
_CASES: dict[str, Config] = {
    'stacked steps': {'model': _CNN, 'learn': {'engine': 'cohort'}},
    'a ResNet on the loop engine': {
        'model': {'name': 'resnet4'},
        'learn': {'engine': 'loop'},
        'client': {'client_num': 2},
    },
    'your own train_step': {'model': _CNN, 'learn': {'engine': 'loop'}, 'client': {'name': _OWN_STEP}},
}
_TIMED: Config = {
    'data': {'sample_method': {'sizes': [60]}},
    'model': _CNN | {'dropout': 0.0},
    'learn': {'global_eps': 100, 'batch_size': 10, 'threads': None},
    'client': {'client_num': 100},
    'launcher': {'name': 'auto'},
    'other': {'test_freq': 100},
}
_WARM_UP, _TIMED_ROUNDS = 5, 3


class _OwnStep(BaseClient):
    def train_step(self, batch_data: Any, criterion: Any, monitor: Any, optimizer: Any) -> None:
        loss = criterion(self.model(batch_data['x']), batch_data['y'])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        monitor.append({'train_loss': loss.item()}, weight=len(batch_data['y']))


def device_for(asked: str) -> str:
    """What ``learn.device`` resolves to. A run would go on without the GPU that it asks for, but a check must not."""
    device = resolve_config({'data': {'dataset': 'digits'}, 'model': _CNN, 'learn': {'device': asked}}).learn.device
    if device == 'cpu' and asked not in ('auto', 'cpu'):
        raise ConfigError(f'--device: torch {torch.__version__} finds no {asked} device to check')
    return device


def describe(device: str) -> list[str]:
    """The versions, the device, the back end and the default launcher."""
    on_cuda, cores = device.startswith('cuda'), usable_cores()
    hardware = torch.cuda.get_device_name(device) if on_cuda else platform.machine()
    backend = "torch's own operators"
    if missing := torch_internals.missing():
        backend = f'the plain engine alone, as this torch lacks {", ".join(missing)}'
    elif device == 'mps':
        backend = 'the plain engine alone'
    elif on_cuda and cuda.turned_off():
        backend = f'CUDA {torch.version.cuda}, without graphs or merged draws ({cuda.SWITCH}=0)'
    elif on_cuda:
        lacking = cuda.why_no_triton(torch.device(device))
        draws = f'but no merged draws, as {lacking}' if lacking else 'and merged draws'
        backend = f'CUDA {torch.version.cuda}, with graphs {draws}'
    elif jit.supports(torch.float32, torch.device(device)):
        backend = f"fling's CPU kernels, for {jit.CAPABILITY}"
    elif device == 'cpu' and (lacking := jit.unavailable()):
        backend += f', as {lacking}'
    processes = f'up to {cores} process{"es" * (cores > 1)}' if device == 'cpu' else 'one process for each GPU'
    return [
        f'fling {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {platform.system()}',
        f'Device:   {device} ({hardware})',
        f'Back end: {backend}',
        f'Launcher: auto, with {processes}',
    ]


def findings(device: str) -> Iterator[Finding]:
    """The checks, each as soon as it is done."""
    with Trials(Simulation, 0) as trials:
        CLIENT_REGISTRY.own[_OWN_STEP] = _OwnStep
        trials.callback(CLIENT_REGISTRY.own.pop, _OWN_STEP)
        workers = open_launcher({'name': 'multiprocessing', 'num_proc': 1}, [device])
        trials.enter_context(contextlib.closing(workers))
        plain_only = device == 'mps'
        for name, case in ({x['model']['name']: x for x in _CASES.values()} if plain_only else _CASES).items():
            config = _learning(merge(_TRIAL, case), device=device)
            if not plain_only:
                yield judge(f'{name}: as on the plain engine', functools.partial(_agrees, trials, config))
            clause = f'{name}: the same bits on a rerun, on a worker and across a resume'
            yield judge(clause, functools.partial(_repeats, trials, config, workers))
        for precision in ('float16', 'bfloat16')[: 1 + torch.cuda.is_bf16_supported()] if 'cuda' in device else ():
            config = _learning(merge(_TRIAL, _CASES['stacked steps']), device=device, precision=precision)
            yield judge(
                f'stacked steps in {precision}: as on the plain engine', functools.partial(_stays_fast, trials, config)
            )


def _learning(config: Config, **learn: Any) -> Config:
    return merge(config, {'learn': learn})


def _stays_fast(trials: Trials, config: Config) -> None:
    """The run's audit compares its steps with the plain engine's. Falling back is safe, but here it is a failure.

    The lack of Triton is none, and ``describe`` tells of it.
    """
    trials.result(config)
    fallbacks, device = trials.fallbacks(config), torch.device(config['learn']['device'])
    if fallbacks and device.type == 'cuda' and cuda.why_no_triton(device):
        fallbacks = [text for text in fallbacks if 'Triton' not in text]
    if fallbacks:
        raise Breach('; '.join(fallbacks))


def _agrees(trials: Trials, config: Config) -> None:
    """Step by step in float32, and over a whole run in float64, where training does not amplify the rounding."""
    _stays_fast(trials, config)
    _stays_fast(trials, exact := _learning(config, precision='float64'))
    require_same(trials.result(_learning(exact, engine='plain')), trials.result(exact), ENGINE_TOLERANCE)


def _repeats(trials: Trials, config: Config, workers: Launcher) -> None:
    for again in (trials.play(config), trials.play(config, workers=workers), trials.play(config, stop_after=1)):
        require_same(trials.result(config), again)


def timings(device: str) -> Iterator[str]:
    """Rounds of FedAvg under the default settings, and then of a plain loop on the same clients."""
    config = _learning(merge(_TRIAL, _TIMED), device=device)
    with Trials(Simulation, 0) as trials, trials.opened(config) as simulation:
        ours, plain = _seconds(simulation.play_round, device, _WARM_UP), math.inf
        for threads in {1, usable_cores()} if device == 'cpu' else {1}:  # small steps may be faster on one
            with Runtime(threads).applied('cpu'):  # which leaves a GPU on torch's default settings
                plain = min(plain, _seconds(_plain_loop(simulation, device), device, 1))
    yield f'A round of {config["client"]["client_num"]} clients with a small CNN, as the median of {_TIMED_ROUNDS}:'
    yield f'  a plain PyTorch loop  {plain:.3f} s'
    yield f'  fling                 {ours:.3f} s on the {simulation.plan.engine} engine: {plain / ours:.1f}x the speed'


def _seconds(play: Callable[[], None], device: str, warm_up: int) -> float:
    times = []
    for _ in range(warm_up + _TIMED_ROUNDS):
        started = time.perf_counter()
        play()
        torch.zeros((), device=device).item()  # which waits for a GPU
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def _plain_loop(simulation: Simulation, device: str) -> Callable[[], None]:
    """A function that plays a round with one reused model, on data that lies on the device."""
    learn, model = simulation.args.learn, get_model(simulation.args).to(device)
    shards = simulation.federation.factory.train_sets
    clients = [Loader(shards[i], len(shards[i]), 0, device=device).first_batch() for i in range(len(shards))]
    weights = {name: x.clone() for name, x in model.state_dict().items()}

    def play() -> None:
        mean = {name: torch.zeros_like(x) for name, x in weights.items()}
        for data in clients:
            model.load_state_dict(weights)
            optimizer = torch.optim.SGD(model.parameters(), learn.optimizer.lr, learn.optimizer.momentum)
            for rows in torch.randperm(len(data['input']), device=device).split(learn.batch_size):
                optimizer.zero_grad()
                F.cross_entropy(model(data['input'][rows]), data['class_id'][rows]).backward()
                optimizer.step()
            for name, x in model.state_dict().items():
                mean[name].add_(x, alpha=1 / len(clients))
        weights.update(mean)

    return play
