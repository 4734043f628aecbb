"""Pooling metrics over batches, epochs and clients."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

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
