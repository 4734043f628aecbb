"""Teachers: models that are only read."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.modules import frozen_tensors, instantiate
from fling.model import FEATURE_MODE, features_and_logits
from fling.model.features import takes_mode
from fling.utils.weights import Weights


class Frozen:
    """A model that is only read, such as a teacher. A client's ``frozen`` method makes one, to put in its context.

    Calling it runs the model in evaluation mode, without gradients, and changes nothing. With
    ``mode='compute-feature-logit'`` it returns features ``[batch, width]`` and logits ``[batch, classes]``, even if
    the architecture's ``forward`` has no such argument.

    Attributes:
        model: The architecture. Its own weights are not used.
        weights: The parameters and buffers that it runs with.

    Example:
        In a subclass of ``BaseClient``::

            def context(self):
                return {'teacher': self.frozen(self.global_weights)}

            def objective(self, model, batch, context):
                loss = F.mse_loss(model(batch['x']), context['teacher'](batch['x']))
                return loss, {'distance': loss.detach()}
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor], module: nn.Module | None = None) -> None:
        """``module`` is a copy of the architecture that already holds the weights. By default a call makes one."""
        self.model, self._module = model, module
        self.weights = weights if isinstance(weights, Weights) else Weights(weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        by_head = kwargs.get('mode') == FEATURE_MODE and not takes_mode(self.model)
        if by_head:
            del kwargs['mode']
        if (module := self._module) is None:
            module = self._module = instantiate(self.model, self.weights).eval()
        with torch.no_grad():
            return features_and_logits(module, *args or [kwargs]) if by_head else module(*args, **kwargs)

    @functools.cached_property
    def tensors(self) -> Weights:
        """Its weights, and the architecture's frozen parameters."""
        return Weights(frozen_tensors(self.model)) | self.weights

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.model, self.weights)
