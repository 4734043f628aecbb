"""Reports, sweeps, ``fling check`` and ``fling list``. All but the planning are whole commands, start-up included."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from call import Call, _plain_sweep, case

HERE = Path(__file__).parent
PLAIN_REPORT = 'json, NumPy and matplotlib'
ALGORITHM = """
from fling.component.client import BaseClient
from fling.utils import BaseOptions
from fling.utils.registry_utils import CLIENT_REGISTRY

for number in range({classes}):
    @CLIENT_REGISTRY.register(f'shrink{{number}}')
    class Shrink(BaseClient):
        class Options(BaseOptions):
            pull: float = 0.01

        def gradient(self, step):
            return step.grad().add(step.weights, self.options.pull)

exp_args = dict(
    algorithm='shrink0', data=dict(dataset='digits'), model=dict(name='mlp'), client=dict(client_num={clients})
)
"""


def python(*arguments: object) -> Call:
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True)


def fling(*arguments: object) -> Call:
    return python('-m', 'fling', *arguments)


def write_runs(folder: Path, methods: int, settings: int, seeds: int, rounds: int) -> Path:
    """Runs of 100 clients, tested every third round. Their rows are a real personalized run's, with new scores."""
    from fling.pipeline import generic_model_pipeline

    real = generic_model_pipeline(
        dict(
            algorithm='fedper',
            data=dict(dataset='digits', sample_method=dict(name='dirichlet', alpha=0.5, train_num=20, test_num=20)),
            model=dict(name='mlp', hidden_units=[8]),
            learn=dict(global_eps=1, local_eps=1),
            client=dict(client_num=100),
            launcher=dict(name='serial'),
            other=dict(logging_path=folder / 'real', quiet=True),
        )
    )
    *rows, ending = map(json.loads, (real.path / 'metrics.jsonl').read_text().splitlines())
    record, rng, logs = real.record, np.random.default_rng(0), []
    for _ in range(seeds):
        lines = []
        for step, row in itertools.product(range(rounds), rows):
            if step % 3 == 0 or not row.get('prefix', row.get('clients')).endswith('test'):
                new = {'test_acc': 0.9 - 3 / (step + 4) + rng.normal(0, 0.01), 'simulated_time(s)': step + 1.0}
                values = row['values'] | {key: x for key, x in new.items() if 'prefix' in row and key in row['values']}
                lines.append(row | {'step': step, 'values': values})
        logs.append(''.join(json.dumps(line, separators=(',', ':')) + '\n' for line in (*lines, ending)))
    for method, setting, seed in itertools.product(range(methods), range(settings), range(seeds)):
        copy = folder / f'runs/{method}/{setting}/{seed}'
        copy.mkdir(parents=True)
        record['seed'], record['config']['learn']['optimizer']['lr'] = seed, (method + 1) / 100
        record['config']['data']['sample_method']['alpha'] = (setting + 1) / 10
        (copy / 'config.json').write_text(json.dumps(record, indent=2))
        (copy / 'metrics.jsonl').write_text(logs[seed])
    return folder / 'runs'


def reports(runs: Path, what: str) -> tuple[Call, Call]:
    out = runs.with_name('ours')
    outputs = [out] if what == 'all' else [out / f'table.{suffix}' for suffix in ('md', 'tex', 'csv')]
    ours = fling('report', runs, *(word for output in outputs for word in ('-o', output)))
    return ours, python(HERE / '_plain_report.py', runs, runs.with_name('plain'), what)


def many_runs(count: int, folder: Path) -> Path:
    side = round((count / 5) ** 0.5)
    return write_runs(folder, methods=side, settings=side, seeds=5, rounds=100)


@case('`fling report`, tables', PLAIN_REPORT, (20, 500), 'runs')
def tables(count: int, folder: Path) -> tuple[Call, Call]:
    return reports(many_runs(count, folder), 'tables')


@case('`fling report`, with all figures and the page', PLAIN_REPORT, (20, 500), 'runs')
def everything(count: int, folder: Path) -> tuple[Call, Call]:
    return reports(many_runs(count, folder), 'all')


@case('`fling report`, the same for 12 long runs', PLAIN_REPORT, (20, 5000), 'rounds')
def long_runs(rounds: int, folder: Path) -> tuple[Call, Call]:
    return reports(write_runs(folder, methods=4, settings=1, seeds=3, rounds=rounds), 'all')


@case('`fling sweep`', 'plain torch on a process pool', (2, 60), 'runs')
def sweep(count: int, folder: Path) -> tuple[Call, Call]:
    rng, data, plain = np.random.default_rng(0), folder / 'data.npz', _plain_sweep
    x = rng.normal(size=(2000, 40)).astype(np.float32)
    y = (x @ rng.normal(size=(40, 7))).argmax(1)
    np.savez(data, x_train=x[:1536], y_train=y[:1536], x_test=x[1536:], y_test=y[1536:])
    config = dict(
        data=dict(dataset='npz', data_path=str(data), sample_method=dict(name='iid', train_num=1536 // plain.CLIENTS)),
        model=dict(name='mlp', hidden_units=[plain.HIDDEN], dropout=0),
        learn=dict(global_eps=plain.ROUNDS, local_eps=1, batch_size=plain.BATCH, optimizer=dict(name='sgd', lr=0.1)),
        client=dict(client_num=plain.CLIENTS),
        other=dict(test_freq=1),
    )
    (folder / 'config.json').write_text(json.dumps(config))
    rates, outputs = [str((n + 1) / 500) for n in range(count)], (folder / f'out{n}' for n in itertools.count())
    command = ('sweep', '-c', folder / 'config.json', '-p', 'generic', '-g', f'lr={",".join(rates)}')
    return (
        lambda: fling(*command, '-o', next(outputs))(),
        lambda: python(HERE / '_plain_sweep.py', data, next(outputs), *rates)(),
    )


@case('`run_sweep`, checking and planning', '', (24, 2400), 'runs')
def planning(count: int, folder: Path) -> tuple[Call, None]:
    from fling.analysis import run_sweep

    grid = {'algorithm': ['fedavg', 'fedprox', 'scaffold', 'fedadam'], 'lr': np.linspace(0.01, 1, count // 12)}
    return lambda: run_sweep('digits/fedavg', grid, [0, 1, 2], folder, dry_run=True, quiet=True), None


@case('`fling check`', '', (10, 1000), 'clients')
def check(clients: int, folder: Path) -> tuple[Call, None]:
    (folder / 'mine.py').write_text(ALGORITHM.format(classes=1, clients=clients))
    return fling('check', '-c', folder / 'mine.py'), None


@case('`fling list algorithms`', 'the limit: `import torch`', (1, 50), 'own classes')
def listing(classes: int, folder: Path) -> tuple[Call, Call]:
    (folder / 'mine.py').write_text(ALGORITHM.format(classes=classes, clients=10))
    return fling('list', 'algorithms', '-c', folder / 'mine.py'), python('-c', 'import torch')
