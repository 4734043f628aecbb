"""From each client's metrics to the figures of a round."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fling.runtime.chunks import Row
from fling.task.scores import pool
from fling.utils.direction import higher_is_better
from fling.utils.logger import finite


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
