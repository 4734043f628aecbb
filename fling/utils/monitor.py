"""Pooling metrics over batches, phases and clients.

Metrics are plain dicts. A value that is more than a mean over samples is a ``Score``, a float with its own state.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fling.utils.direction import higher_is_better

LazyMetrics = Callable[[], dict[str, float]]
"""A function that returns metrics by name, and may wait for a GPU to do so. It keeps no model or batch alive."""
_FINISHES = {'': float, 'sqrt': math.sqrt, 'exp': lambda mean: math.inf if mean > 709 else math.exp(mean)}


class Score(float):
    """A metric's value, with the ``statistic`` from which a ``VariableMonitor`` pools it with other sets' values.

    An undefined value, such as the AUROC of one class, is a NaN that is not ``defined``. Logs leave it out.
    """

    statistic: Any
    defined: bool

    @classmethod
    def of(cls, value: float | None, statistic: Any) -> 'Score':
        score = cls(math.nan if value is None else value)
        score.statistic, score.defined = statistic, value is not None
        return score


class Mean(NamedTuple):
    """The statistic of a mean over targets, such as tokens, of which a sample has ``density`` on average."""

    value: float
    density: float
    finish: str
    """What turns the mean into the metric: ``'sqrt'``, ``'exp'`` or nothing."""

    def add_to(self, monitor: 'VariableMonitor', name: str, weight: float) -> None:
        monitor.add_mean(name, self.value, self.density * weight, weight, self.finish)


def mean_score(total: float, count: float, weight: float, finish: str = '') -> float:
    """The metric of ``count`` targets in ``weight`` samples. With one target a sample, a plain float says it all."""
    if count == weight and not finish:
        return total / count
    mean = total / count if count else math.nan
    return Score.of(_FINISHES[finish](mean) if count else None, Mean(mean, count / weight, finish))


class VariableMonitor:
    """Pools named metrics. Each name is pooled over the items that had it.

    Plain numbers and 0-d tensors give a weighted mean. The values that ``measure``, ``train`` and ``test`` return give
    the metric of all their samples together, even where that is no mean, as with AUROC.

    Example:
        >>> monitor = VariableMonitor()
        >>> monitor.append({'loss': 1.0}, weight=3)
        >>> monitor.append({'loss': 5.0}, weight=1)
        >>> monitor.variable_mean()
        {'loss': 2.0}
    """

    def __init__(self) -> None:
        self.means: dict[str, list[Any]] = {}  # the arguments of `mean_score`
        self.states: dict[str, Any] = {}

    def append(self, item: Mapping[str, Any], weight: float = 1) -> None:
        """Add the metrics of a batch or a client. ``weight`` is its number of samples."""
        for name, value in item.items():
            if (statistic := getattr(value, 'statistic', None)) is None:
                self.add_mean(name, value, weight, weight)
            elif weight:
                statistic.add_to(self, name, weight)

    def add_mean(self, name: str, value: Any, count: Any, weight: float, finish: str = '') -> None:
        """Add a mean over ``count`` targets of ``weight`` samples."""
        sums = self.means.setdefault(name, [0.0, 0.0, 0.0, finish])
        if count := float(count):
            sums[0] += float(value.detach() if hasattr(value, 'detach') else value) * count
            sums[1] += count
        sums[2] += weight

    def add_state(self, name: str, state: Any, weight: float) -> None:
        """Add the state of a metric that is no mean; see ``fling.task.statistics.Collected``."""
        self.means.setdefault(name, [0.0, 0.0, 0.0, ''])
        own, before = self.states.get(name) or (state.empty(), 0)
        self.states[name] = own.merge(state), before + weight

    def variable_mean(self) -> dict[str, float]:
        """Each metric of all that has been appended."""
        results = {}
        for name, (total, count, weight, finish) in self.means.items():
            if name in self.states:
                state, share = self.states[name]
                score = state.score()
                results[name] = (total + score * share) / (count + share) if weight else score
            elif weight:
                results[name] = mean_score(total, count, weight, finish)
        return results


def pool(parts: Iterable[tuple[Mapping[str, Any] | None, float]]) -> dict[str, float]:
    """The metrics of all the parts together. Each comes with the number of samples behind it."""
    monitor = VariableMonitor()
    for scores, samples in parts:
        monitor.append(scores or {}, samples)
    return monitor.variable_mean()


def pool_lazy(lazy: Sequence[tuple[LazyMetrics, float]]) -> dict[str, float]:
    """As ``pool``, for metrics that have yet to be read."""
    return dict(lazy[0][0]()) if len(lazy) == 1 and lazy[0][1] else pool([(read(), weight) for read, weight in lazy])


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
