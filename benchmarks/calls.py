"""Time what a user can call, on a small input and on a large one, beside a baseline. The worst gap is printed first.

The two calls take turns, after one dropped call of each. Speed is the median of the baseline's time divided by fling's.
Growth is fling's time for each unit of the large input, divided by that of the small one: above 1 is worse than linear.
"""

import argparse
import contextlib
import importlib
import inspect
import pkgutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import call
from call import CASES, Call, Case

AREAS = [module.name for module in pkgutil.iter_modules(call.__path__) if not module.name.startswith('_')]
MOST_TURNS = 25


class Timing(NamedTuple):
    seconds: float
    speed: float | None


def clock(function: Call) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(calls: list[Call], seconds: float) -> Timing:
    """As many turns as fit into ``seconds``, and at least one."""
    turn = sum(map(clock, calls))
    times: list[list[float]] = [[] for _ in calls]
    for number in range(max(1, min(MOST_TURNS, int(seconds / turn)))):
        for function, taken in list(zip(calls, times, strict=True))[:: -1 if number % 2 else 1]:
            taken.append(clock(function))
    speeds = [theirs / ours for ours, theirs in zip(*times, strict=True)] if len(calls) == 2 else None
    return Timing(statistics.median(times[0]), speeds and statistics.median(speeds))


def measure(case: Case, size: int, seconds: float) -> Timing:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if inspect.isgeneratorfunction(case.prepare):
            calls = stack.enter_context(contextlib.contextmanager(case.prepare)(size, folder))
        else:
            calls = case.prepare(size, folder)
        return race([each for each in calls if each is not None], seconds)


def row(case: Case, small: Timing, large: Timing) -> str:
    growth = large.seconds / case.sizes[1] / (small.seconds / case.sizes[0])
    cells = [
        case.name,
        f'{case.sizes[0]:,} / {case.sizes[1]:,} {case.unit}',
        f'{small.seconds:.3g} / {large.seconds:.3g}',
        f'{growth:.2f}',
        case.against,
        f'{small.speed:.2f}x / {large.speed:.2f}x' if small.speed else '',
    ]
    return f'| {" | ".join(cells)} |'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('areas', nargs='+', choices=AREAS, metavar='AREA', help=', '.join(AREAS))
    parser.add_argument(
        '-k', nargs='+', default=[''], metavar='TEXT', help='only the cases whose names hold one of these'
    )
    parser.add_argument('--seconds', type=float, default=1, help='time to spend on the repeats of each size')
    options = parser.parse_args()
    for area in options.areas:
        importlib.import_module(f'call.{area}')
    rows = []
    for case in CASES:
        if case.area in options.areas and any(text in case.name for text in options.k):
            small, large = (measure(case, size, options.seconds) for size in case.sizes)
            rows.append((min(small.speed or float('inf'), large.speed or float('inf')), row(case, small, large)))
            print(rows[-1][1], file=sys.stderr, flush=True)
    print('\n| Call | Sizes | Seconds | Growth | Baseline | Speed |\n|---|---|---:|---:|---|---:|')
    print('\n'.join(text for _, text in sorted(rows)))


if __name__ == '__main__':
    main()
