"""Selectors: which of a model's tensors are shared, or fine-tuned."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, check
from fling.utils.torch_internals import BatchNorm, InstanceNorm

BATCH_NORM = BatchNorm
NORMS = (BatchNorm, InstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_LAYERS: dict[str, tuple[Any, str]] = {
    'linear': (nn.Linear, '(Parametrized)?Linear'),
    'norm': (NORMS, r'(Batch|SyncBatch|Instance|Group|Layer|RMS)Norm(\dd)?'),
    'batch_norm': (BATCH_NORM, r'(Sync)?BatchNorm(\dd)?'),
}


class Selector(BaseOptions):
    name: Literal['all', 'none', 'contain', 'except'] = 'all'
    """`contain` takes the tensors that match a keyword or a role, `except` the others."""
    keywords: list[str] = []
    """Substrings of tensor names."""
    roles: list[Literal['head', 'norm', 'batch_norm']] = []
    """Layers by what they are: the last linear layer, every normalisation layer, or batch norm alone."""


def check_selector(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    selector = check(Selector, given, where)
    if (selector['name'] in ('contain', 'except')) != bool(selector['keywords'] or selector['roles']):
        raise ConfigError(f"{where}: 'contain' and 'except' need keywords or roles; 'all' and 'none' take neither")
    return selector


def is_layer(module: nn.Module, role: str) -> bool:
    """Whether it is a ``linear``, ``norm`` or ``batch_norm`` layer. TorchScript keeps only the name of the class."""
    kinds, pattern = _LAYERS[role]
    if isinstance(module, torch.jit.ScriptModule):
        return re.fullmatch(pattern, module.original_name) is not None
    return isinstance(module, kinds)


def head_modules(model: nn.Module) -> tuple[str, ...]:
    """The names in the model's ``head_modules`` attribute, or else that of its last linear layer.

    If that layer is inside a module that has the attribute, such as a wrapped model, the attribute decides.
    """
    if declared := _declared_heads(model):
        return declared
    modules = {name: module for name, module in model.named_modules() if 'parametrizations' not in name.split('.')}
    last = [name for name, module in modules.items() if is_layer(module, 'linear')][-1:]
    for name, module in modules.items():
        if name and all(layer.startswith(f'{name}.') for layer in last) and (declared := _declared_heads(module)):
            return tuple(f'{name}.{head}' for head in declared)
    return tuple(last)


def _declared_heads(module: nn.Module) -> tuple[str, ...]:
    """A wrapper that hands on its model's attributes does not have that model's layers under those names."""
    heads = tuple(getattr(module, 'head_modules', ()))
    children = dict(module.named_children()) if heads else {}
    if heads and heads[0].partition('.')[0] not in children:
        for child in children.values():
            if tuple(getattr(child, 'head_modules', ())) == heads:
                return ()
    return heads


def modules_in_role(model: nn.Module, role: str) -> tuple[str, ...]:
    if role == 'head':
        return head_modules(model)
    return tuple(name for name, module in model.named_modules() if is_layer(module, role))


def select(model: nn.Module, selector: Mapping[str, Any], where: str = 'selector') -> tuple[str, ...]:
    """The names in the model's state dict that ``selector`` picks. Matching nothing, or everything, is an error."""
    names, selector = tuple(model.state_dict()), check_selector(selector, where)
    if selector['name'] in ('all', 'none'):
        return names if selector['name'] == 'all' else ()
    keywords, roles = selector['keywords'], selector['roles']
    prefixes = tuple(f'{module}.' if module else '' for role in roles for module in modules_in_role(model, role))
    matched = {name for name in names if name.startswith(prefixes) or any(word in name for word in keywords)}
    if len(matched) in (0, len(names)):
        layers = ', '.join(dict.fromkeys(name.rpartition('.')[0] or name for name in names))
        amount = 'every tensor' if matched else 'nothing'
        raise ConfigError(f'{where}: {[*keywords, *roles]} matches {amount} in this model, whose layers are {layers}')
    return tuple(name for name in names if (name in matched) == (selector['name'] == 'contain'))


def get_weights(model: nn.Module, selector: Mapping[str, Any]) -> list[nn.Parameter]:
    """The parameters that ``selector`` picks, ready for an optimizer."""
    picked = set(select(model, selector))
    return [parameter for name, parameter in model.named_parameters() if name in picked]
