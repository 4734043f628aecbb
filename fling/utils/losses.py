"""The losses that ``learn.loss`` can name. Each maps a batch's ``(output, target)`` to the mean over its targets."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fling.utils.errors import ConfigError
from fling.utils.registry_utils import LOSS_REGISTRY

IGNORED = -100
"""A target of this value counts in no loss and no metric."""


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes differ only by axes of length 1, or because one is the other flattened."""
    if first == second:
        return True
    short, long = sorted(([*shape[:1], *[n for n in shape[1:] if n != 1]] for shape in (first, second)), key=len)
    flattened = len(short) < 2 or (len(short) == 2 and short[0] == long[0])
    return math.prod(short) == math.prod(long) and (short == long or flattened)


def paired_values(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Predictions and targets of one shape and type. An ignored target gets a prediction equal to itself."""
    if not same_shape(output.shape, target.shape):
        raise ConfigError(
            'data.task: regression, mse and mae need one output for each target, but a batch has outputs '
            f'{list(output.shape)} and targets {list(target.shape)}'
        )
    dtype = torch.promote_types(output.dtype, torch.float32)
    target = target.to(dtype).reshape(output.shape)
    return torch.where(target == IGNORED, target, output.to(dtype)), target


def _mean_error(loss: Callable[[Tensor, Tensor], Tensor], output: Tensor, target: Tensor) -> Tensor:
    output, target = paired_values(output, target)
    ignored = (target == IGNORED).sum().to(output.dtype)
    return loss(output, target) * (1 + ignored / (target.numel() - ignored).clamp(min=1))


@LOSS_REGISTRY.register('cross_entropy')
def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy of logits. The task says which axis holds the classes; without one, it is the last."""
    if output.dim() > 2:
        output, target = output.flatten(0, -2), target.flatten()
    return functional.cross_entropy(output, target)


@LOSS_REGISTRY.register('mse')
def squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Mean squared error."""
    return _mean_error(functional.mse_loss, output, target)


@LOSS_REGISTRY.register('mae')
def absolute_error(output: Tensor, target: Tensor) -> Tensor:
    """Mean absolute error."""
    return _mean_error(functional.l1_loss, output, target)


@LOSS_REGISTRY.register('auto')
def by_target(output: Tensor, target: Tensor) -> Tensor:
    """The task's own loss. Without a task, cross-entropy for integer targets and squared error for floating ones."""
    return squared_error(output, target) if target.is_floating_point() else cross_entropy(output, target)
