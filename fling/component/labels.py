"""What algorithms for label skew need to know of a client's classes."""

from typing import Any

import torch
from torch import Tensor

from fling.component.client import BaseClient
from fling.dataset import labels_of
from fling.engine.process import dtype_of
from fling.model.features import head_of, linear_layers
from fling.utils.errors import ConfigError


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
