"""The state of a process that results depend on. Every task runs under the same, wherever it runs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fling.engine.memory import reusing_memory
from fling.engine.settings import Settings, repeatable_on_gpu, set_torch_settings, torch_settings
from fling.utils.environment import default_variables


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
    settings: Settings = field(default_factory=torch_settings)

    @contextlib.contextmanager
    def applied(self, device: str) -> Iterator[None]:
        """Afterwards the process is as before, whatever the code within has set."""
        before = Runtime(torch.get_num_threads())
        with contextlib.ExitStack() as stack:
            stack.callback(before._set)
            wanted = self if device == 'cpu' else replace(self, settings=repeatable_on_gpu(self.settings))
            wanted._set(before.settings)
            if device != 'cpu':
                stack.enter_context(default_variables({'CUBLAS_WORKSPACE_CONFIG': ':4096:8'}))
                stack.enter_context(torch.cuda.device(device))
            for kind in filter(torch.is_autocast_enabled, ('cpu', 'cuda')):  # Its cache lasts as long as a context.
                stack.enter_context(torch.autocast(kind))
            # TorchScript would rewrite a model after its first calls, so the bits would depend on what ran before.
            with reusing_memory(), torch.enable_grad(), torch.jit.optimized_execution(False):
                yield

    def _set(self, current: Settings | None = None) -> None:
        if self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        if self.settings != (current or torch_settings()):
            set_torch_settings(self.settings)
