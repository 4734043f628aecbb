"""The state of torch that a step depends on without naming it."""

from collections.abc import Hashable

import torch

from fling.utils import torch_internals


def in_autocast() -> bool:
    return torch.is_autocast_enabled('cpu') or torch.is_autocast_enabled('cuda')


def thread_state() -> Hashable:
    """Equal while this thread's hooks, modes and precision are."""
    return torch_internals.ambient_hooks(), in_autocast(), torch.get_default_dtype()
