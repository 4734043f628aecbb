"""Results that may still be on a GPU. Reading one makes the host wait, so it is put off while work can be queued."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.utils.devices import widest_float
from fling.utils.monitor import VariableMonitor, pool

LazyMetrics = Callable[[], dict[str, float]]
"""A function that returns metrics by name, and may wait for a GPU to do so. It keeps no model or batch alive."""

_QUEUE_BYTES = 2**30


def to_host(tensor: Tensor) -> np.ndarray:
    """The one place where the engines wait for a device, unless a metric needs a step's outputs."""
    return tensor.cpu().numpy()


def mean_of(lazy: Sequence[tuple[LazyMetrics, float]]) -> dict[str, float]:
    """Each metric, pooled over those that have it. Each comes with its number of samples."""
    return dict(lazy[0][0]()) if len(lazy) == 1 and lazy[0][1] else pool([(read(), weight) for read, weight in lazy])


class DeviceMonitor(VariableMonitor):
    """A monitor that leaves tensors on a GPU until the means are asked for, and then reads them all at once."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[tuple[str, Tensor, Tensor, float, str]] = []

    def add_mean(self, name: str, value: Any, count: Any, weight: float, finish: str = '') -> None:
        if isinstance(value, Tensor) and not value.is_cpu:
            # Copies, since the caller may go on to change its tensors in place.
            value = value.detach().to(widest_float(value.device), copy=True).view(())
            count = count.to(value) if isinstance(count, Tensor) else torch.full_like(value, count)
            self._waiting.append((name, value, count, weight, finish))
            value = count = weight = 0
        super().add_mean(name, value, count, weight, finish)

    def variable_mean(self) -> dict[str, float]:
        if self._waiting:
            pairs = to_host(torch.stack([x for each in self._waiting for x in each[1:3]])).reshape(-1, 2).tolist()
            for (name, _, _, weight, finish), (value, count) in zip(self._waiting, pairs, strict=True):
                super().add_mean(name, value, count, weight, finish)
            self._waiting.clear()
        return super().variable_mean()


class SyncQueue:
    """Callbacks that read from a device, run in order. On the CPU waiting gains nothing, and each runs at once.

    It belongs to one process, and arrives in any other as ``None``.
    """

    def __init__(self, device: str) -> None:
        self._room = 0 if device == 'cpu' else _QUEUE_BYTES
        self._callbacks: deque[Callable[[], object]] = deque()
        self._held = 0

    def add(self, callback: Callable[[], object], nbytes: int = 0) -> None:
        """``nbytes`` is about how much of the device's memory the callback keeps in use."""
        self._callbacks.append(callback)
        self._held += nbytes
        if self._held >= self._room:
            self.clear()

    def clear(self) -> None:
        self._held = 0
        while self._callbacks:
            self._callbacks.popleft()()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
