"""Runs: start-up, evaluation, fine-tuning, checkpoints, logging, free-level code and the other pipelines."""

import contextlib
import functools
import heapq
import importlib.resources
import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from call import Call, case
from call._federation import DOMAINS, EPOCHS, LR, Plain, config, opened
from fling.component.client import BaseClient, get_client
from fling.component.client.stored import dump_state
from fling.component.group import get_group
from fling.component.server import get_server
from fling.config.dicts import merge
from fling.dataset import data_sampling, get_dataset
from fling.pipeline import Run, Simulation
from fling.pipeline.asynchronous import AsynchronousSimulation
from fling.pipeline.cross_domain import CrossDomainSimulation
from fling.pipeline.personalized import PersonalizedSimulation
from fling.utils import Logger, VariableMonitor, compile_config, get_launcher, get_optimizer
from fling.utils.registry_utils import CLIENT_REGISTRY

Pair = tuple[Call, Call | None]
NORMED = dict(name='normed')
CLIENTS = (8, 300)


@case('`fling run -c digits/fedavg`, the whole process', 'plain torch script', (1, 20), 'rounds')
def whole_process(size: int, folder: Path) -> Pair:
    digits = importlib.resources.files('fling.dataset.sources') / 'digits.npz'
    ours = ['-m', 'fling', 'run', '-c', 'digits/fedavg', '-e', f'global_eps:{size}']
    plain = [Path(__file__).with_name('_plain_digits.py'), digits, size]

    def run(arguments: list[Any]) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, check=True, capture_output=True)

    return lambda: run(ours), lambda: run(plain)


@case('`compile_config`', '', (30, 1_000_000), 'clients')
def compiling(size: int, folder: Path) -> Pair:
    return functools.partial(compile_config, config(folder, size, algorithm='scaffold')), None


def score_personal(plain: Plain, states: list[Any]) -> list[torch.Tensor]:
    scores = []
    for state, data in zip(states, plain.test_sets, strict=True):
        plain.model.load_state_dict(state, strict=False)
        scores.append(plain.test(data))
    plain.log(scores)
    return scores


def evaluation(title: str, model: dict[str, Any]) -> None:
    @case(f'Testing the global model, {title}', 'plain loop', (500, 100_000), 'samples')
    def server(size: int, folder: Path) -> Iterator[Pair]:
        with opened(config(folder, 4, model=model, extra=dict(test_size=size)), folder) as (ours, plain):
            yield ours.test_after_aggregation, lambda: plain.log([plain.test(plain.test_set)])

    @case(f"Testing each client's own model, {title}", 'plain loop', CLIENTS, 'clients')
    def personal(size: int, folder: Path) -> Iterator[Pair]:
        with opened(config(folder, size, model=model, algorithm='local'), folder) as (ours, plain):
            ours.play_round()
            states = [plain.state() for _ in plain.clients]
            yield ours.test_after_aggregation, lambda: score_personal(plain, states)

    @case(f'Testing the global model on each client, {title}', 'plain loop', CLIENTS, 'clients')
    def common(size: int, folder: Path) -> Iterator[Pair]:
        with opened(config(folder, size, model=model), folder, PersonalizedSimulation) as (ours, plain):
            yield ours.test_after_aggregation, lambda: plain.log(map(plain.test, [plain.test_set, *plain.test_sets]))

    @case(f'Fine-tuning, {title}', 'plain loop', CLIENTS, 'clients')
    def finetuning(size: int, folder: Path) -> Iterator[Pair]:
        def tune() -> None:
            scores = []
            for train, test in zip(plain.train_sets, plain.test_sets, strict=True):
                plain.model.load_state_dict(plain.weights)
                scores.append([torch.stack([plain.train(train, 1), plain.test(test)]) for _ in range(EPOCHS)])
            for epoch in zip(*scores, strict=True):
                plain.log(x[1] for x in epoch)

        with opened(config(folder, size, model=model), folder, PersonalizedSimulation) as (ours, plain):
            ours.round = 1
            yield ours.conclude, tune


evaluation('MLP', {})
evaluation('CNN with batch norm', NORMED)


def save_safely(state: Any, path: Path) -> None:
    with path.with_suffix('.part').open('wb') as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix('.part').replace(path)


def storage(title: str, sizes: tuple[int, int], unit: str, settings: Any) -> None:
    def plain_state(ours: Simulation, plain: Plain) -> dict[str, Any]:
        stateful = plain.clients if ours.federation.personalized else ()
        return {'round': 1, 'model': plain.weights, 'clients': [plain.state() for _ in stateful]}

    @case(f'A checkpoint, {title}', 'torch.save, fsync, rename', sizes, unit)
    def checkpoint(size: int, folder: Path) -> Iterator[Pair]:
        def save() -> None:
            for client in changed:
                ours.store.put(client.client_id, dump_state(ours.federation.clients.codec, client))
            ours.store.keep_round()
            ours.checkpoint()

        def save_plain() -> None:
            save_safely(state, folder / 'state.pt')
            save_safely(plain.weights, folder / 'model.ckpt')

        with opened(settings(size, folder), folder) as (ours, plain):
            ours.play_round()
            state = plain_state(ours, plain)
            changed = ours.group.clients[: len(state['clients'])]
            yield save, save_plain

    @case(f'Opening a run to continue it, {title}', 'plain set-up, torch.load', sizes, unit)
    def resume(size: int, folder: Path) -> Pair:
        args = settings(size, folder)
        with opened(args, folder) as (ours, plain):
            ours.play_round()
            ours.checkpoint()
            torch.save(state := plain_state(ours, plain), folder / 'state.pt')

        def reopen() -> None:
            with contextlib.closing(Simulation(merge(args, dict(other=dict(resume_path=folder / 'run'))))) as again:
                again.group.clients[: len(state['clients'])]

        def reopen_plain() -> None:
            with contextlib.closing(Plain(args, folder)) as again:
                again.model.load_state_dict(torch.load(folder / 'state.pt')['model'])

        return reopen, reopen_plain


def wide(size: int, folder: Path) -> dict[str, Any]:
    return config(folder, 2, model=dict(hidden_units=[size // 308]))


storage('stateless clients', (100_000, 10_000_000), 'parameters', wide)
storage('a model on each client', (30, 1000), 'clients', lambda size, folder: config(folder, size, algorithm='local'))


@case('`Logger.add_scalars_dict`, 8 values', 'SummaryWriter and a JSON line', (40, 2000), 'calls')
def logging(size: int, folder: Path) -> Iterator[Pair]:
    figures = {f'metric_{index}': index / 7 for index in range(8)}
    logger = Logger(folder / 'ours')

    def log_plain() -> None:
        for step in range(size):
            for name, value in figures.items():
                writer.add_scalar(f'train/{name}', value, step)
            print(json.dumps({'step': step, **figures}), file=lines, flush=True)
        writer.flush()

    with SummaryWriter(folder / 'plain') as writer, (folder / 'plain.jsonl').open('w') as lines:
        yield lambda: [logger.add_scalars_dict('train', figures, step) for step in range(size)], log_plain


@case('`Run.metrics`', 'json.loads of each line', (40, 4000), 'rounds')
def reading(size: int, folder: Path) -> Pair:
    with contextlib.closing(Simulation(config(folder, 30))) as ours:
        ours.play_round()
    path = ours.folder.path / 'metrics.jsonl'
    path.write_text(''.join(path.read_text().replace('"step":0', f'"step":{step}') for step in range(size)))

    def read_plain() -> None:
        curves: dict[str, dict[int, float]] = {}
        for row in map(json.loads, path.read_text().splitlines()):
            for name, value in row['values'].items() if 'prefix' in row else ():
                curves.setdefault(f'{row["prefix"]}/{name}', {})[row['step']] = value

    return lambda: Run(path.parent).metrics, read_plain


@CLIENT_REGISTRY.register('own_step_client')
class OwnStep(BaseClient):
    def train_step(self, batch_data: Any, criterion: Any, monitor: VariableMonitor, optimizer: Any) -> None:
        y = batch_data['y']
        loss = criterion(logits := self.model(batch_data['x']), y)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        optimizer.step()
        monitor.append({'train_loss': loss.item(), 'train_acc': (logits.argmax(1) == y).sum().item() / len(y)}, len(y))


@CLIENT_REGISTRY.register('own_loops_client')
class OwnLoops(OwnStep):
    def train(self, lr: float, device: str | None = None) -> dict[str, float]:
        self.model.train()
        optimizer, monitor = get_optimizer(self.model.parameters(), lr=lr), VariableMonitor()
        for _ in range(self.args.learn.local_eps):
            for data in self.train_dataloader:
                self.train_step(self.preprocess_data(data), self.criterion, monitor, optimizer)
        return monitor.variable_mean()

    @torch.no_grad()
    def test(self) -> dict[str, float]:
        self.model.eval()
        monitor = VariableMonitor()
        for batch in map(self.preprocess_data, self.test_dataloader):
            monitor.append(self.measure(self.model(batch['x']), batch['y'], 'test')[1], len(batch['y']))
        return monitor.variable_mean()


class Clipping(Plain):
    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()

    def tested_round(self) -> None:
        self.round()
        self.model.load_state_dict(self.weights)
        self.log(map(self.test, [self.test_set, *self.test_sets]))


def free_level(title: str, sizes: tuple[int, int], unit: str, **sections: Any) -> None:
    def sized(size: int, folder: Path) -> dict[str, Any]:
        clients, epochs = (size, EPOCHS) if unit == 'clients' else (2, size)
        learn = dict(local_eps=epochs, test_place='after_aggregation')
        return config(folder, clients, **sections, learn=learn, other=dict(test_freq=1))

    @case(f'A tested round, {title}, hand-written pipeline', 'plain loop, one module', sizes, unit)
    def by_hand(size: int, folder: Path) -> Iterator[Pair]:
        given = sized(size, folder)
        args = compile_config(given)
        logger, launcher = Logger(args.other.logging_path), get_launcher(args)
        group, sets = get_group(args, logger), [get_dataset(args, train) for train in (True, False)]
        group.server = get_server(args, sets[1])
        shards = data_sampling(sets[0], args, 0), data_sampling(sets[1], args, 0, train=False)
        for client_id, (train, test) in enumerate(zip(*shards, strict=True)):
            group.append(get_client(args, client_id, train, test))
        group.initialize()

        def log(results: list[dict[str, float]]) -> None:
            monitor = VariableMonitor()
            for result in results:
                monitor.append(result)
            logger.add_scalars_dict('clients', monitor.variable_mean(), 0)

        def tested_round() -> None:
            log(launcher.launch(clients=group.clients, task_name='train', lr=LR))
            group.aggregate(0)
            log(launcher.launch(clients=group.clients, task_name='test'))
            log([group.server.test(group.clients[0].model)])

        with contextlib.closing(Clipping(given, folder)) as plain:
            yield tested_round, plain.tested_round

    @case(f'A tested round, {title}, built-in pipeline', 'plain loop, one module', sizes, unit)
    def built_in(size: int, folder: Path) -> Iterator[Pair]:
        args = sized(size, folder)
        with contextlib.closing(PersonalizedSimulation(args)) as ours, contextlib.closing(Clipping(args, folder)) as x:
            yield ours.play_round, x.tested_round


free_level('own `train_step`, MLP', CLIENTS, 'clients', algorithm='own_step')
free_level('own `train` and `test`, CNN', (4, 100), 'clients', algorithm='own_loops', model=NORMED)
free_level('own `train_step`, MLP, longer training', (8, 80), 'epochs', algorithm='own_step')


@case('`asynchronous_pipeline`, a step of 10 arrivals', 'plain event loop', (10, 1000), 'running clients')
def asynchronous(size: int, folder: Path) -> Iterator[Pair]:
    def start(now: float) -> None:
        heapq.heappush(running, (now + random.lognormvariate(0, 0.5), random.randrange(size), len(versions) - 1))

    def step() -> None:
        total, scores = {name: x.clone() for name, x in versions[-1].items()}, []
        for _ in range(10):
            now, client_id, version = heapq.heappop(running)
            plain.model.load_state_dict(versions[version])
            scores.append(plain.train(plain.train_sets[client_id]))
            for name, x in plain.model.state_dict().items():
                total[name].add_(x - versions[version][name], alpha=(len(versions) - version) ** -0.5 / 10)
            start(now)
        versions.append(total)
        plain.log(scores)

    with opened(config(folder, size), folder, AsynchronousSimulation) as (ours, plain):
        running: list[tuple[float, int, int]] = []
        versions = [plain.weights]
        for _ in range(size):
            start(0)
        for _ in range(size // 10):  # until the arrivals come from many versions, as they do for the rest of a run
            ours.play_round()
        yield ours.play_round, step


@case('`cross_domain_pipeline`, a tested round of FedBN', 'plain loop', CLIENTS, 'clients')
def cross_domain(size: int, folder: Path) -> Iterator[Pair]:
    def tested_round() -> None:
        total, scores = {name: torch.zeros_like(plain.weights[name]) for name in shared}, []
        for own, data in zip(norms, plain.train_sets, strict=True):
            plain.model.load_state_dict(plain.weights | own)
            scores.append(plain.train(data))
            for name, x in plain.model.state_dict().items():
                own[name].copy_(x) if name in own else total[name].add_(x, alpha=1 / size)
        plain.log(scores)
        plain.weights |= total
        plain.model.load_state_dict(plain.weights)
        scores = score_personal(plain, norms)
        for domain in range(DOMAINS):
            plain.log(scores[domain::DOMAINS])

    tested = dict(learn=dict(test_place='after_aggregation'), other=dict(test_freq=1))
    args = config(folder, size, algorithm='fedbn', model=NORMED, **tested)
    with opened(args, folder, CrossDomainSimulation) as (ours, plain):
        shared = ours.group.broadcast.fed_keys
        norms = [{name: x for name, x in plain.state().items() if name not in shared} for _ in plain.clients]
        yield ours.play_round, tested_round
