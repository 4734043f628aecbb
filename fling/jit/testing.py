"""What the kernels' tests of themselves are made of."""

import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from fling.jit.support import KernelError
from fling.utils.torch_internals import without_function_modes

Run = Callable[..., None]
"""A compiled variant of a kernel. It takes the kernel's arguments after the constants."""
Pairs = Iterable[tuple[Tensor | None, Tensor | None]]
"""A kernel's results, each with what torch computes. ``None`` stands for a result that the variant does not have."""

_TOLERANCE = 32
"""In rounding errors of the largest entry."""
_NUMBERS = np.random.default_rng(0).integers(-3, 4, 8191, np.int8)


def dummy(like: Tensor, *shape: int) -> Tensor:
    """Small whole numbers of that tensor's dtype, which depend only on the shape. Their sums are exact."""
    first = sum(itertools.accumulate(shape, lambda mixed, size: 31 * mixed + size)) % len(_NUMBERS)
    numbers = np.resize(_NUMBERS, first + math.prod(shape))[first:]
    return torch.from_numpy(numbers).to(like.dtype).view(shape)


def verify(name: str, test: Callable[[], Pairs]) -> None:
    """Raise a ``KernelError`` unless the results agree up to rounding.

    Torch function modes do not see the test. Autocast may be on, so torch's side of it should be in float64.
    """
    try:
        with without_function_modes(), torch.no_grad():
            agreed = [_agree(ours, theirs) for ours, theirs in test() if ours is not None and theirs is not None]
    except (RuntimeError, TypeError, ValueError) as error:
        raise KernelError(f'the kernel {name} failed its test: {error}') from error
    if not (agreed and all(agreed)):
        raise KernelError(f"the kernel {name} failed its test: its results are not torch's")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    error = _TOLERANCE * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    got, expected = ours.double().numpy(), theirs.double().numpy()
    return got.shape == expected.shape and bool(np.abs(got - expected).max() <= error * np.abs(expected).max())
