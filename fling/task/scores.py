"""Metrics by name, which can be pooled over batches, phases and clients.

They are plain dicts. A value that is more than a mean over samples is a ``Score``, a float that carries its own state.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fling.utils.direction import higher_is_better
from fling.utils.logger import finite
from fling.utils.monitor import VariableMonitor


def pool(parts: Iterable[tuple[Mapping[str, Any] | None, float]]) -> dict[str, float]:
    """The metrics of all the parts together. Each comes with the number of samples behind it."""
    monitor = VariableMonitor()
    for scores, samples in parts:
        monitor.append(scores or {}, samples)
    return monitor.variable_mean()


def renamed(scores: Mapping[str, Any] | None, rename: Callable[[str], str]) -> dict[str, float]:
    """The same metrics under other names."""
    return {rename(name): value for name, value in (scores or {}).items()}


def joined(*parts: Mapping[str, Any]) -> dict[str, float]:
    """Metrics of different names, side by side."""
    return {name: value for scores in parts for name, value in scores.items()}


Row = tuple[int, int, Any]
"""A client's id, the number of its samples behind the result, and the result."""


def _defined(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: float(value) for name, value in (metrics or {}).items() if getattr(value, 'defined', True)}


def pooled(rows: Sequence[Row]) -> dict[str, float]:
    """Each metric of all the rows' samples together, as a plain float. Undefined ones are left out."""
    return _defined(pool((metrics, samples) for _, samples, metrics in rows))


def summarize(rows: Sequence[Row]) -> dict[str, float]:
    """Each test metric pooled, and over clients: its mean, its worst tenth's (rounded up), and its deviation.

    A client without data has no score: it is counted in ``clients_without_data``, and in nothing else. Nor does a
    client count for which the metric is undefined. A metric of unknown direction has no worst tenth.
    """
    figures = pooled(rows)
    for name in [name for name in figures if not name.startswith('train_')]:
        scores = [metrics[name] for _, samples, metrics in rows if samples and name in (metrics or ())]
        if not (values := [float(score) for score in scores if getattr(score, 'defined', True)]):
            continue
        figures[f'{name}_client_mean'] = sum(values) / len(values)
        if (rises := higher_is_better(name)) is not None:
            worst = sorted(values, reverse=not rises)[: math.ceil(len(values) / 10)]
            figures[f'{name}_worst_tenth'] = sum(worst) / len(worst)
        figures[f'{name}_client_std'] = float(np.std(values))
    skipped = sum(not samples for _, samples, _ in rows)
    return figures | ({'clients_without_data': skipped} if skipped else {})


def client_table(prefix: str, step: int, rows: Sequence[Row]) -> dict[str, Any]:
    """The line of ``metrics.jsonl`` that holds each client's figures, column by column."""
    results = [metrics or {} for _, _, metrics in rows]
    names = dict.fromkeys(name for metrics in results for name in metrics)
    return {
        'clients': prefix,
        'step': step,
        'ids': [client_id for client_id, _, _ in rows],
        'samples': [samples for _, samples, _ in rows],
        'values': {name: [finite(metrics.get(name)) for metrics in results] for name in names},
    }
