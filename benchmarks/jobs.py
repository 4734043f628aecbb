"""Time whole jobs that users wait for, as commands with their start-up: a run, its resume, a sweep and a report.

A hand-written replacement for a library call stays only if one of these, or a workload of ``peers.py``, takes 5% longer
without it. With ``--commit``, fling as of that commit takes turns with the working tree.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from peer.commits import ROOT, unpack

JOBS = {
    'run': 'run -c digits/fedavg -e global_eps={rounds} -e other.logging_path=one',
    'resume': 'resume one -e global_eps={more}',
    'sweep': 'sweep -c digits/fedavg -e global_eps={rounds} -g algorithm=fedavg,fedprox,scaffold -s 0,1,2 -o many',
    'report': 'report many -o report',
}


def timed(arguments: str, package: Path, folder: str | Path, *flags: str) -> tuple[float, str]:
    """A fling command's seconds, and what it has written to stderr. ``flags`` are Python's."""
    command, started = [sys.executable, *flags, '-m', 'fling', *arguments.split()], time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {'PYTHONPATH': str(package)}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - started, done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--commit', help='the commit to compare with')
    parser.add_argument('--repeats', type=int, default=3)
    parser.add_argument('--rounds', type=int, default=20, help='of each run; the resume adds one')
    options = parser.parse_args()
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as old:
        packages = {'working tree': ROOT}
        if options.commit:
            packages[options.commit] = unpack(options.commit, Path(old))
        for name in [*packages] * options.repeats:
            with tempfile.TemporaryDirectory() as folder:
                for job, arguments in JOBS.items():
                    arguments = arguments.format(rounds=options.rounds, more=options.rounds + 1)
                    times[job, name].append(timed(arguments, packages[name], folder)[0])
    print(f'| Median seconds | {" | ".join(packages)} |\n|---|{"---:|" * len(packages)}')
    for job in JOBS:
        print(f'| {job} |', *(f'{statistics.median(times[job, name]):.2f} |' for name in packages))


if __name__ == '__main__':
    main()
