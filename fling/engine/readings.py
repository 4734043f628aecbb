"""Results that may still be on a GPU. Reading one makes the host wait, so it is put off while work can be queued."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.task.scores import pool
from fling.utils.monitor import VariableMonitor

Reading = Callable[[], dict[str, float]]
"""Gives metrics by name. It holds on to nothing but their values."""

_BACKLOG_BYTES = 2**30


def to_host(tensor: Tensor) -> np.ndarray:
    """The engines wait for a device nowhere else."""
    return tensor.cpu().numpy()


def mean_of(readings: Iterable[tuple[Reading, float]]) -> dict[str, float]:
    """Each metric's weighted mean over the readings that have it."""
    return pool((read(), weight) for read, weight in readings)


class Tally(VariableMonitor):
    """A monitor that leaves tensors on a GPU until the means are asked for, and then reads them all at once."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[tuple[str, Tensor, float]] = []

    def append(self, item: Mapping[str, Any], weight: float = 1) -> None:
        # Copies, since the caller may go on to change its tensors in place.
        far = {name: x.detach().clone() for name, x in item.items() if isinstance(x, Tensor) and not x.is_cpu}
        self._waiting += [(name, x, weight) for name, x in far.items()]
        super().append({**item, **dict.fromkeys(far, 0)} if far else item, weight)

    def variable_mean(self) -> dict[str, float]:
        if self._waiting:
            values = to_host(torch.stack([x.view(()).double() for _, x, _ in self._waiting])).tolist()
            for (name, _, weight), value in zip(self._waiting, values, strict=True):
                self._totals[name][0] += value * weight
            self._waiting.clear()
        return super().variable_mean()


class Backlog:
    """Chores that read from a device, done in order. On the CPU nothing is gained by waiting, and each is done at once.

    It belongs to one process, and arrives in any other as ``None``.
    """

    def __init__(self, device: str) -> None:
        self._room = 0 if device == 'cpu' else _BACKLOG_BYTES
        self._chores: deque[Callable[[], object]] = deque()
        self._held = 0

    def add(self, chore: Callable[[], object], nbytes: int = 0) -> None:
        """``nbytes`` is about how much of the device's memory the chore keeps in use."""
        self._chores.append(chore)
        self._held += nbytes
        if self._held >= self._room:
            self.clear()

    def clear(self) -> None:
        self._held = 0
        while self._chores:
            self._chores.popleft()()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
