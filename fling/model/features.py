"""The head of any model, and its features: what the head reads."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fling.model.classifier import FEATURE_MODE
from fling.model.outputs import call_model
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


def features_and_logits(model: Callable[..., Any], x: Any, pooled: bool = False) -> tuple[Tensor, Any]:
    """A model's features and its output, from one forward pass.

    The features are the input of the model's head. A module whose ``forward`` takes ``mode``, and any callable that is
    not a module, is instead asked for both with ``mode='compute-feature-logit'``.

    Args:
        model: A module, or a teacher from a client's ``frozen``.
        x: A batch of inputs: a tensor, or a dict of tensors that the model takes as keywords.
        pooled: Whether to refuse a linear head that reads several positions of a sample, such as each token.

    Returns:
        The features, flattened to ``[batch, d]``, and the output as the model returns it. In a client,
        ``self.task.prediction(output)`` finds the logits in any output.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> features, logits = features_and_logits(model, torch.rand(5, 4))  # [5, 16] and [5, 3]
    """
    if not isinstance(model, nn.Module) or takes_mode(model):
        both = call_model(functools.partial(model, mode=FEATURE_MODE), x)
        if not isinstance(both, tuple | list) or len(both) != 2:
            raise ConfigError(f'model: it takes mode={FEATURE_MODE!r}, so it should return (features, logits) for that')
        return both[0].flatten(1), both[1]
    head = head_of(model)
    seen: list[Tensor] = []
    with _watching(model, head, seen), uncompiled(model):
        output = call_model(model, x)
    if not seen:
        raise ConfigError(f'model: the forward pass never calls {head!r}, taken for its head; {NAME_THE_HEAD}')
    features = seen[-1]
    if _is_in_script(model, head):  # it has merged the batch axis with any others
        inputs = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
        features = features.reshape(len(next(iter(inputs))), -1, features.shape[-1])
    if pooled and features.shape[1:-1].numel() > 1 and is_layer(_submodule(model, head), 'linear'):
        raise ConfigError(
            f'model: its head {head!r} reads {list(features.shape)}, but this algorithm needs one feature vector for '
            f'each sample; have forward return (pooled features, logits) for mode={FEATURE_MODE!r}'
        )
    return features.flatten(1), output


def head_fault(model: nn.Module, predict: Callable[[nn.Module], Tensor]) -> str | None:
    """Why the layer taken for the head does not give the prediction, or ``None`` if it does.

    It sets the head's parameters to NaN, so pass a copy. The NaN must reach the prediction through no other weight.
    """
    head, later = head_of(model), []
    for layer in _submodule(model, head).modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(torch.full_like(parameter, torch.nan)))
    weights = {x.data_ptr(): name for name, x in model.named_parameters() if x.dim() > 1 and not x.isnan().any()}

    def note(operator: Any, tensors: list[Tensor]) -> None:
        names = [weights[x.data_ptr()] for x in tensors if x.data_ptr() in weights]
        if names and torch.Tag.pointwise not in operator.tags and any(x.isnan().any() for x in tensors):
            later.extend(names)

    with _Operators(note), uncompiled(model):
        reached = predict(model).isnan().any()
    fault = f'its output passes through {later[-1]}' if later else 'the prediction does not depend on it'
    return None if reached and not later else f'the last linear layer, {head!r}, is not the head, as {fault}'


def linear_layers(model: nn.Module, name: str) -> list[nn.Module]:
    """The linear layers of the submodule called ``name``, except those inside parametrizations."""
    inside = _submodule(model, name).named_modules()
    return [layer for path, layer in inside if is_layer(layer, 'linear') and 'parametrizations' not in path.split('.')]


def _submodule(model: nn.Module, name: str) -> nn.Module:
    """``model.get_submodule(name)``, which TorchScript modules lack."""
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
    address = layers[0].weight.data_ptr()  # type: ignore[operator]

    def note(operator: Any, tensors: list[Tensor]) -> None:
        if operator in _PRODUCTS and tensors[-1].data_ptr() == address:
            seen.append(tensors[-2])

    return _Operators(note)


class _Operators(TorchDispatchMode):
    """Shows ``note`` each operator and its dense tensors. TorchScript runs no hooks, but its operators pass here."""

    def __init__(self, note: Callable[[Any, list[Tensor]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(operator, [x for x in args if isinstance(x, Tensor) and x.layout is torch.strided])
        return operator(*args, **kwargs or {})
