"""From each client's metrics to the figures of a round."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fling.runtime.chunks import Row
from fling.task.scores import pool
from fling.utils.direction import higher_is_better
from fling.utils.logger import finite


def pooled(rows: Sequence[Row]) -> dict[str, float]:
    """Each metric's mean over samples."""
    return pool((metrics, samples) for _, samples, metrics in rows)


def summarize(rows: Sequence[Row]) -> dict[str, float]:
    """Each test metric pooled, and over clients: its mean, its worst tenth's (rounded up), and its deviation.

    A client without data has no score: it is counted in ``clients_without_data``, and in nothing else.
    """
    figures = pooled(rows)
    for name in [name for name in figures if not name.startswith('train_')]:
        values = [float(metrics[name]) for _, samples, metrics in rows if samples and name in metrics]
        worst = sorted(values, reverse=not higher_is_better(name))[: math.ceil(len(values) / 10)]
        figures[f'{name}_client_mean'] = sum(values) / len(values)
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
