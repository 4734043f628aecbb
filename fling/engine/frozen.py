"""Teachers: models that are only read."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine import kernels
from fling.engine.modules import frozen_tensors, instantiate
from fling.model import FEATURE_MODE, features_and_logits
from fling.model.features import takes_mode
from fling.utils.weights import Weights


class Frozen:
    """An architecture and weights. Calling it runs them in evaluation mode, without gradients, and changes nothing.

    It answers ``mode='compute-feature-logit'`` even if the architecture's ``forward`` has no such argument.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        self.model = model
        self.weights = weights if isinstance(weights, Weights) else Weights(weights)
        self._copies: dict[tuple[Any, ...] | None, nn.Module] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        by_head = kwargs.get('mode') == FEATURE_MODE and not takes_mode(self.model)
        if by_head:
            del kwargs['mode']
        module = self._module_for(args, kwargs)
        with torch.no_grad():
            return features_and_logits(module, *args or [kwargs]) if by_head else module(*args, **kwargs)

    @functools.cached_property
    def tensors(self) -> Weights:
        """Its weights, and the architecture's frozen parameters."""
        return Weights(frozen_tensors(self.model)) | self.weights

    def on(self, module: nn.Module) -> 'Frozen':
        """A teacher that runs on this very module, which holds the weights."""
        teacher = Frozen(self.model, self.weights)
        teacher._copies[None] = module
        return teacher

    def _module_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        """A private module. In an admitted step on the kernels, it is prepared for the path that the call takes."""
        simple = len(args) == 1 and isinstance(args[0], Tensor)
        simple = simple and all(isinstance(x, str | bool) for x in kwargs.values()) and kernels.in_use()
        key = tuple(kwargs.items()) if simple else None
        if key not in self._copies:
            self._copies[key] = module = instantiate(self.model, self.weights).eval()
            if simple:
                kernels.fold_batch_norms(module, self.model, kwargs)
            if kernels.suits(self.weights.values()):
                kernels.hold_constant(module)
        return self._copies[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.model, self.weights)
