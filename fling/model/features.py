"""The features of any model: what its head reads."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fling.model.classifier import FEATURE_MODE
from fling.utils.errors import ConfigError
from fling.utils.recipes import is_compiled, uncompiled
from fling.utils.selectors import NAME_THE_HEAD, head_modules, is_layer
from fling.utils.torch_internals import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)


@functools.lru_cache(maxsize=64)
def _keywords(forward: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether the function takes ``mode``, and whether it takes ``**kwargs``."""
    parameters = inspect.signature(forward).parameters
    return 'mode' in parameters, any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def takes_mode(model: nn.Module) -> bool:
    """Whether ``model(x, mode=...)`` works: ``forward`` takes it, or hands ``**kwargs`` to a child that does."""
    if isinstance(model, torch.jit.ScriptModule):
        return hasattr(model, 'forward') and any(x.name == 'mode' for x in _script_arguments(model))
    named, forwards = (False, True) if is_compiled(model) else _keywords(type(model).forward)
    return named or (forwards and any(map(takes_mode, model.children())))


def _script_arguments(model: Any) -> list[Any]:
    return getattr(getattr(model.forward, 'schema', None), 'arguments', [])


def head_of(model: nn.Module) -> str:
    """The name of the model's head; of several, the generic one."""
    heads = head_modules(model)
    if not heads:
        raise ConfigError(f'model: it has no linear layer to serve as its head; {NAME_THE_HEAD}')
    return heads[0]


def features_and_logits(model: Callable[..., Any], x: Tensor) -> tuple[Tensor, Tensor]:
    """Features ``[batch, d]`` and logits from one forward pass.

    A module whose ``forward`` takes ``mode``, and any callable that is not a module, is asked for both. Of any other
    module, the features are the input of its head.
    """
    if not isinstance(model, nn.Module) or takes_mode(model):
        both = model(x, mode=FEATURE_MODE)
        if isinstance(both, Tensor):
            raise ConfigError(f'model: it takes mode={FEATURE_MODE!r}, so it should return (features, logits) for that')
        features, logits = both
        return features.flatten(1), logits
    head = head_of(model)
    seen: list[Tensor] = []
    with _watching(model, head, seen), uncompiled(model):
        logits = model(x)
    if not seen:
        raise ConfigError(f'model: the forward pass never calls {head!r}, taken for its head; {NAME_THE_HEAD}')
    return seen[-1].reshape(len(x), -1) if _is_in_script(model, head) else seen[-1].flatten(1), logits


def linear_layers(model: nn.Module, name: str) -> list[nn.Module]:
    """Those of the submodule called ``name``, leaving out any that only compute another's weight."""
    inside = _submodule(model, name).named_modules()
    return [layer for path, layer in inside if is_layer(layer, 'linear') and 'parametrizations' not in path.split('.')]


def _submodule(model: nn.Module, name: str) -> nn.Module:
    """TorchScript modules refuse ``get_submodule``."""
    try:
        return functools.reduce(getattr, filter(None, name.split('.')), model)
    except AttributeError:
        raise ConfigError(f'model: head_modules names {name!r}, which is not one of its layers') from None


def _is_in_script(model: nn.Module, name: str) -> bool:
    return isinstance(_submodule(model, name), torch.jit.ScriptModule)


def _watching(model: nn.Module, head: str, seen: list[Tensor]) -> Any:
    """A context in which the head's inputs are added to ``seen``."""
    if not _is_in_script(model, head):
        return _submodule(model, head).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[:1]))
    layers = linear_layers(model, head)
    if not layers:
        raise ConfigError(f'model: the features of a TorchScript model can be read only at a linear head, not {head!r}')
    return _Products(layers[0].weight, seen)


class _Products(TorchDispatchMode):
    """Notes what is multiplied by a weight. TorchScript runs no hooks, but its operators pass through here."""

    def __init__(self, weight: Any, seen: list[Tensor]) -> None:
        super().__init__()
        self._address, self._seen = weight.data_ptr(), seen

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in _PRODUCTS and args[-1].data_ptr() == self._address:
            self._seen.append(args[-2])
        return operator(*args, **kwargs or {})
