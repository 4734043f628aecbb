"""What several algorithms share: checks of the config, class counts, and arithmetic on ``Weights``."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fling.aggregation import Mean
from fling.component.client import BaseClient
from fling.component.group import ParameterServerGroup, Upload
from fling.dataset import labels_of
from fling.engine.process import dtype_of
from fling.model.features import head_of, linear_layers
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.weights import Weights


class PairedGroup(ParameterServerGroup):
    """A group that works only with the client of the algorithm ``for_algorithm``, or with a subclass of it."""

    for_algorithm: ClassVar[str]

    @classmethod
    def check(cls, args: Any) -> None:
        needed, client = cls.for_algorithm, args.client.name
        if not issubclass(CLIENT_REGISTRY.get(client), CLIENT_REGISTRY.get(f'{needed}_client')):
            raise ConfigError(
                f'group.name: {args.group.name!r} does not work with {client!r}; set algorithm={needed!r}'
            )


def require_sgd(args: Any, reason: str, *refused: str) -> None:
    """For a rule that holds for SGD alone, and only without the ``refused`` keywords."""
    optimizer = args.learn.optimizer
    if optimizer.name != 'sgd':
        raise ConfigError(f"learn.optimizer.name: {args.client.name} needs 'sgd', not {optimizer.name!r}: {reason}")
    for key in refused:
        if optimizer.get(key):
            raise ConfigError(f'learn.optimizer.{key}: leave it out for {args.client.name}: {reason}')


def require_selector(args: Any, reason: str, *allowed: str) -> None:
    """For an algorithm that needs some tensors, or all, to stay private."""
    if args.group.aggregation_parameters.name not in allowed:
        raise ConfigError(f'group.aggregation_parameters: leave it out for {args.client.name}: {reason}')


def head_shape(client: BaseClient) -> tuple[int, int]:
    """The number of classes, and the width of the features that the head reads."""
    model = client._architecture()
    name = head_of(model)
    layers = linear_layers(model, name)
    if not layers:
        raise ConfigError(f'model: {client.args.client.name} needs a linear head, which {name!r} is not')
    return _sizes(layers[-1])[0], _sizes(layers[0])[1]


def _sizes(layer: Any) -> tuple[int, int]:
    """A traced layer has only its tensors. Reading the weight of a parametrized one may change its state."""
    return (layer.out_features, layer.in_features) if hasattr(layer, 'in_features') else layer.weight.shape


def class_counts(client: BaseClient, device: str | None = None) -> Tensor:
    """``[classes]``, in the model's type: how often each class occurs in the client's training data."""
    labels, classes = torch.as_tensor(labels_of(client.train_dataset)), head_shape(client)[0]
    if labels.is_floating_point():
        raise ConfigError(f'data.dataset: {client.args.client.name} needs class labels, not numbers to regress on')
    if labels.max() >= classes:
        raise ConfigError(f'model.class_number: the model has {classes} outputs, but a label is {int(labels.max())}')
    return (
        labels.flatten()
        .bincount(minlength=classes)
        .to(device or client.device, dtype_of(client.args), non_blocking=True)
    )


def clipped(gradient: Weights, max_norm: float | None) -> Weights:
    """``gradient``, scaled down if its norm exceeds ``max_norm``."""
    return gradient * (max_norm / gradient.norm().clamp(min=max_norm)) if max_norm else gradient


def mean_of(uploads: Sequence[Upload], field: str, weights: Sequence[float] | None = None) -> Weights:
    """The mean of one field, by default with equal weights. It is empty if the clients did not send that field."""
    if field not in uploads[0].fields:
        return Weights()
    mean = Mean()
    for upload, weight in zip(uploads, weights or [1.0] * len(uploads), strict=True):
        mean.add(upload[field], weight)
    return mean.finish()
