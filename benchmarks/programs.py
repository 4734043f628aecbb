"""Compares the fast engines with the plain one on generated programs. Exits with 1 if any differ.

python benchmarks/programs.py 0 5000 --jobs 2   # the seeds from 0 to 4999
python benchmarks/programs.py 7 8 --keep found  # also writes each program that fails to that folder
"""

import argparse
import collections
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests'))

from programs.comparison import ROUTES, Verdict, compare
from programs.source import source_of


def check(taped: bool, eager: bool, seed: int) -> Verdict:
    torch.set_num_threads(1)
    return compare(source_of(seed), taped, eager)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('start', type=int)
    parser.add_argument('stop', type=int)
    parser.add_argument('--jobs', type=int, default=1, help='the number of processes')
    parser.add_argument('--keep', type=Path, help='a folder for the programs that fail')
    parser.add_argument('--taped', action='store_true', help="run all on the loop engine's kernels, from tapes")
    parser.add_argument('--eager', action='store_true', help='speed up only the calls of the model, as in a train_step')
    options = parser.parse_args()
    seeds, counts = range(options.start, options.stop), collections.Counter[str]()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context('spawn')) as pool:
        verdicts = pool.map(functools.partial(check, options.taped, options.eager), seeds)
        for seed, verdict in zip(seeds, verdicts, strict=True):
            counts.update(
                {verdict.route: 1, 'ill-conditioned': verdict.ill_conditioned, 'failed': bool(verdict.failure)}
            )
            if verdict.failure or verdict.error:
                label = 'FAILED' if verdict.failure else 'on both engines'
                print(f'seed {seed} ({verdict.route}) {label}: {verdict.failure or verdict.error}', flush=True)
            if verdict.failure and options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                (options.keep / f'seed_{seed}.py').write_text(source_of(seed))
    print(f'{len(seeds)} programs:', ', '.join(f'{counts[x]:d} {x}' for x in ROUTES))
    print(f'{counts["ill-conditioned"]:d} were judged by disturbing the plain run; {counts["failed"]:d} failed')
    return int(counts['failed'] > 0)


if __name__ == '__main__':
    sys.exit(main())
