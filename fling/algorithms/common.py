"""What several algorithms share: checks of the config, features, class counts, and arithmetic on ``Weights``."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fling.aggregation import Mean
from fling.component.client import BaseClient
from fling.component.client.state import state_of
from fling.component.group import ParameterServerGroup, Upload
from fling.component.inference import check_head
from fling.dataset import labels_of
from fling.engine.process import dtype_of
from fling.model.features import features_and_logits, head_of, linear_layers, takes_mode
from fling.task.tasks import CausalLM, Classification, MultiLabel, Segmentation, Task
from fling.utils.devices import sent_to
from fling.utils.errors import ConfigError
from fling.utils.losses import IGNORED
from fling.utils.registry_utils import CLIENT_REGISTRY, TASK_REGISTRY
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
    """Refuse any optimizer but SGD, and SGD with one of the ``refused`` keywords."""
    optimizer = args.learn.optimizer
    if optimizer.name != 'sgd':
        raise ConfigError(f"learn.optimizer.name: {args.client.name} needs 'sgd', not {optimizer.name!r}: {reason}")
    for key in refused:
        if optimizer.get(key):
            raise ConfigError(f'learn.optimizer.{key}: leave it out for {args.client.name}: {reason}')


def require_selector(args: Any, reason: str, *allowed: str) -> None:
    """Refuse a ``group.aggregation_parameters`` whose name is not among the ``allowed``."""
    if args.group.aggregation_parameters.name not in allowed:
        raise ConfigError(f'group.aggregation_parameters: leave it out for {args.client.name}: {reason}')


def checked_model(client: BaseClient) -> nn.Module:
    """The client's architecture, for an algorithm that relies on its head."""
    model = state_of(client).architecture
    if not takes_mode(model):
        check_head(client.args, model, client.train_dataset)
    return model


def features_of(client: BaseClient, model: Any, x: Any, pooled: bool = True) -> tuple[Tensor, Tensor]:
    """For step hooks: features ``[batch, d]``, and the logits out of whatever the model returns."""
    if type(client.task).forward is not Task.forward:
        raise ConfigError(f"data.task: {client.args.client.name} calls the model itself, not by the task's forward")
    features, output = features_and_logits(model, x, pooled)
    return features, client.task.prediction(output)


def head_shape(client: BaseClient) -> tuple[int, int]:
    """The number of the head's outputs, and the width of the features that it reads."""
    return head_shape_of(checked_model(client), client.args)


def common_head_shape(group: ParameterServerGroup) -> tuple[int, int]:
    """The ``head_shape`` of all clients. Refuses different models in which it differs."""
    shapes = [head_shape_of(x.model, group.args) for x in group.model_specs or (group.broadcast.spec,)]
    if len(set(shapes)) > 1:
        raise ConfigError(
            f'client.models: {group.args.client.name} needs heads of one shape, but their (outputs, features) are '
            f'{shapes}; for built-in models, give all the same linear_hidden_dims, such as [128]'
        )
    return shapes[0]


def head_shape_of(model: nn.Module, args: Any) -> tuple[int, int]:
    """As ``head_shape``, for any architecture."""
    name = head_of(model)
    layers = linear_layers(model, name)
    if not layers:
        raise ConfigError(f'model: {args.client.name} needs a linear head, which {name!r} is not')
    return _sizes(layers[-1])[0], _sizes(layers[0])[1]


def _sizes(layer: Any) -> tuple[int, int]:
    """(outputs, inputs). A traced layer lacks the attributes, and reading a parametrized weight may change state."""
    return (layer.out_features, layer.in_features) if hasattr(layer, 'in_features') else layer.weight.shape


def class_labels(client: BaseClient, per_token: bool = False) -> Tensor:
    """The client's training labels other than -100. Refuses any task but one class for each sample, or each token."""
    args, labels = client.args, torch.as_tensor(labels_of(client.train_dataset))
    name = args.data.get('task', 'auto')
    name = (args.other.get('inferred') or {}).get('task', name) if name == 'auto' else name
    kind, single, floating = TASK_REGISTRY.get(name), labels.numel() == len(labels), labels.is_floating_point()
    if issubclass(kind, Classification) and not issubclass(kind, MultiLabel | Segmentation | CausalLM):
        fits = (single and labels.eq(labels.round()).all()) if floating else single or per_token
    else:
        fits = name in ('auto', 'multi_label') and single and not floating
    if not fits:
        raise ConfigError(
            f'data.task: {args.client.name} needs class labels, one for each sample, not '
            f'{"floating" if floating else "integer"} targets {list(labels.shape)} under {name!r}'
        )
    return labels[labels != IGNORED].long()


def class_counts(client: BaseClient, device: str | None = None, per_token: bool = False) -> Tensor:
    """``[classes]``, in the model's type: how often each class occurs. A single logit stands for two classes."""
    labels, outputs = class_labels(client, per_token), head_shape(client)[0]
    counts = labels.bincount(minlength=max(outputs, 2))
    if len(counts) > max(outputs, 2):
        raise ConfigError(f'model.class_number: the model has {outputs} outputs, but a label is {int(labels.max())}')
    return sent_to(counts, device or client.device, dtype_of(client.args))


def for_logits(client: BaseClient, offsets: Tensor) -> Tensor:
    """Offsets ``[classes]`` to add to the logits. A single logit gets that of class 1 less that of class 0."""
    return offsets if head_shape(client)[0] > 1 else offsets.diff().clamp(-1e4, 1e4)  # an absent class is at -inf


def with_term(loss: Tensor, metrics: dict[str, Tensor], name: str, term: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """An objective's result with a term added to the loss. The term is logged by its name, and the sum too."""
    return loss + term, {**metrics, name: term, 'total_loss': loss.nan_to_num() + term}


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
