"""The seconds that admission and the audit take in a run of each workload of ``peers.py``, in one process."""

import argparse
import collections
import contextlib
import tempfile
import time
from typing import Any
from unittest import mock

import peer.user_code  # noqa: F401 (registers its models)
from peer.export import fling_config
from peer.workloads import WORKLOADS

from fling.engine import audit
from fling.engine.cohort import cache, stack_audit
from fling.engine.python.shared import SharedState
from fling.pipeline import Simulation
from fling.runtime import supervision

PARTS = {
    'recording': [(cache, 'record')],
    'cache key': [(cache, 'entry_of'), (cache.CacheKey, 'groups'), (supervision, 'shared_state')],
    'shared state': [(SharedState, 'change')],
    'audit': [(x, name) for x in (audit.Audit, stack_audit.StackAudit) for name in ('__init__', 'start', 'finish')]
    + [(stack_audit.StackAudit, 'note')],
}


def timed(function: Any, part: str, seconds: collections.Counter[str], active: list[str]) -> Any:
    """Time within a part that another has called counts for the inner one alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        active.append(part)
        try:
            return function(*args, **kwargs)
        finally:
            took = time.perf_counter() - started
            seconds[active.pop()] += took
            seconds[active[-1]] -= took

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('workloads', nargs='+', choices=[name for name, x in WORKLOADS.items() if not x.own_dataset])
    parser.add_argument('--rounds', type=int, default=20)
    parser.add_argument('--cifar100', default='./data/CIFAR100', metavar='DIR')
    parser.add_argument('--fashion-mnist', default='./data/FashionMNIST', metavar='DIR')
    options = parser.parse_args()
    for name in options.workloads:
        seconds, active = collections.Counter[str](), ['run']
        config = fling_config(WORKLOADS[name], vars(options)[WORKLOADS[name].dataset])
        config['learn'] |= {'global_eps': options.rounds, 'threads': 1}
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            for part, places in PARTS.items():
                for owner, method in places:
                    stack.enter_context(
                        mock.patch.object(owner, method, timed(getattr(owner, method), part, seconds, active))
                    )
            other = {'logging_path': folder, 'quiet': True, 'test_freq': options.rounds}
            started = time.perf_counter()
            run = Simulation(config | {'launcher': {'name': 'serial'}, 'other': other}).run()
            total, engine = time.perf_counter() - started, run.record['engine']
        parts = ', '.join(f'{part} {seconds[part]:.2f}' for part in PARTS)
        print(f'{name} ({engine}): {-seconds["run"]:.2f} s of {total:.1f} s; {parts}', flush=True)


if __name__ == '__main__':
    main()
