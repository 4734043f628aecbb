"""The state of a process that results depend on. Every task runs under the same, wherever it runs."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fling.engine.memory import reusing_memory


def devices_of(args: Mapping[str, Any]) -> list[str]:
    device = args['learn']['device']
    return [device] if isinstance(device, str) else list(device)


def device_of(args: Mapping[str, Any]) -> str:
    """The device that this process computes on. With a list of GPUs, the launcher has given it one of them."""
    device = args['learn']['device']
    if isinstance(device, str):
        return device
    current = f'cuda:{torch.cuda.current_device()}'
    return current if current in device else device[0]


def dtype_of(args: Mapping[str, Any]) -> torch.dtype:
    """The type of weights and inputs."""
    return torch.float64 if args['learn']['precision'] == 'float64' else torch.float32


@dataclass(frozen=True)
class Runtime:
    """Threads, and the global torch settings of the process that made it."""

    threads: int
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    matmul_precision: str = field(default_factory=torch.get_float32_matmul_precision)

    @contextlib.contextmanager
    def applied(self, device: str) -> Iterator[None]:
        before = Runtime(torch.get_num_threads())
        self._set()
        try:
            with reusing_memory(), torch.enable_grad(), _deterministic_on(device):
                yield
        finally:
            before._set()

    def _set(self) -> None:
        if self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        if self.matmul_precision != torch.get_float32_matmul_precision():
            torch.set_float32_matmul_precision(self.matmul_precision)


@contextlib.contextmanager
def _deterministic_on(device: str) -> Iterator[None]:
    """On a GPU: make it the current one, and choose kernels that give the same bits each time."""
    if device == 'cpu':
        yield
        return
    os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not enabled)
    try:
        with torch.cuda.device(device), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
