"""Values on their way to and from a GPU. Reading one makes the host wait, so that is put off while work can be queued.

Apple's ``mps`` has no float64. A plain sum is taken in float32 there, and what needs more digits on the CPU.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.utils.monitor import VariableMonitor

_QUEUE_BYTES = 2**30


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == 'mps' else torch.float64


def widened(tensor: Tensor) -> Tensor:
    """In float64, if its device has that."""
    return tensor.to(widest_float(tensor.device))


def off_mps(tensor: Tensor) -> Tensor:
    """On a device that has float64."""
    return tensor.cpu() if tensor.is_mps else tensor


def sent_to(tensor: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """A CPU's tensor on that device, without a wait for the work that CUDA has queued. For mps, float64 is rounded.

    A copy to mps has to wait: otherwise torch may read the source after it has been freed.
    """
    device, dtype = torch.device(device), dtype or tensor.dtype
    dtype = widest_float(device) if dtype is torch.float64 else dtype
    return tensor.to(dtype).to(device, non_blocking=tensor.is_cpu and device.type != 'mps')


def to_host(tensor: Tensor) -> np.ndarray:
    """The one place where the engines wait for a device, unless a metric needs a step's outputs."""
    return tensor.cpu().numpy()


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
