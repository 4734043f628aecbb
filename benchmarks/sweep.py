"""Time a sweep against the same runs as separate commands.

    python benchmarks/sweep.py [--data DIR]     DIR holds Fashion-MNIST; without it, the bundled digits

Every time is that of a whole command, start-up included. The sweep runs before and after the separate commands, and
its models must be theirs bit for bit.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ALGORITHMS, ALPHAS, SEEDS = ('fedavg', 'fedprox', 'scaffold', 'fedadam'), (0.1, 1), (0, 1, 2)


def fling(*arguments: object) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, '-m', 'fling', *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def write_config(folder: Path, data: str | None) -> Path:
    source = dict(dataset='fashion_mnist', data_path=data) if data else dict(dataset='digits')
    config = dict(
        data=dict(**source, sample_method=dict(name='dirichlet', alpha=0.5, train_num=100, test_num=20)),
        learn=dict(global_eps=10, local_eps=1, batch_size=20, optimizer=dict(lr=0.05)),
        model=dict(name='mlp', hidden_units=[64], dropout=0),
        client=dict(client_num=10),
    )
    (folder / 'small.json').write_text(json.dumps(config))
    return folder / 'small.json'


def time_sweep(folder: Path, data: str | None) -> None:
    config = ('-c', write_config(folder, data), '-p', 'generic')
    axes = {'algorithm': ALGORITHMS, 'alpha': ALPHAS}
    grid = [word for key, values in axes.items() for word in ('-g', f'{key}={",".join(map(str, values))}')]
    sweep = ('sweep', *config, *grid, '-s', ','.join(map(str, SEEDS)), '-o')
    swept, separate = [fling(*sweep, folder / 'first')], 0.0
    for algorithm, alpha, seed in itertools.product(ALGORITHMS, ALPHAS, SEEDS):
        name = f'small/algorithm-{algorithm},alpha-{alpha}/seed_{seed}'
        changes = (f'algorithm={algorithm}', f'alpha={alpha}', f'other.logging_path={folder / "alone" / name}')
        separate += fling('run', *config, '-s', seed, *(word for change in changes for word in ('-e', change)))
        if len({(folder / way / name / 'model.ckpt').read_bytes() for way in ('first', 'alone')}) > 1:
            sys.exit(f'{name}: the sweep and the separate command disagree')
    swept.append(fling(*sweep, folder / 'second'))
    print(f'24 separate commands: {separate:.1f} s')
    print(f'one sweep: {swept[0]:.1f} s and {swept[1]:.1f} s, {separate / statistics.mean(swept):.1f}x as fast')
    print(f'the sweep again, with nothing to do: {fling(*sweep, folder / "second"):.1f} s')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--data')
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_sweep(Path(scratch), options.data)
