"""Losses and metrics. Each maps a batch's ``(output, target)`` to a 0-d tensor: the mean over the batch."""

from torch import Tensor
from torch.nn import functional

from fling.utils.errors import ConfigError
from fling.utils.registry_utils import LOSS_REGISTRY, METRIC_REGISTRY


@LOSS_REGISTRY.register('cross_entropy')
def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """For logits with the classes on the last axis."""
    if output.dim() > 2:
        output, target = output.flatten(0, -2), target.flatten()
    return functional.cross_entropy(output, target)


def _shaped_like(output: Tensor, target: Tensor) -> Tensor:
    if target.numel() != output.numel():
        raise ConfigError(
            "learn.loss, learn.metrics: 'mse' and 'mae' need a target for each output, but a batch has outputs "
            f'{list(output.shape)} and targets {list(target.shape)}'
        )
    return target.to(output.dtype).reshape(output.shape)


@METRIC_REGISTRY.register('mse')
@LOSS_REGISTRY.register('mse')
def squared_error(output: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(output, _shaped_like(output, target))


@METRIC_REGISTRY.register('mae')
@LOSS_REGISTRY.register('mae')
def absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return functional.l1_loss(output, _shaped_like(output, target))


@LOSS_REGISTRY.register('auto')
def by_target(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy for integer targets, squared error for floating ones."""
    return squared_error(output, target) if target.is_floating_point() else cross_entropy(output, target)


@METRIC_REGISTRY.register('acc')
def accuracy(output: Tensor, target: Tensor) -> Tensor:
    return (output.argmax(-1) == target).double().mean()
