"""Metrics by name, which can be pooled over batches, phases and clients.

They are plain dicts. A value that is more than a mean over samples is a ``Score``, a float that carries its own state.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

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
