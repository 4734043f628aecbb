"""Between modules and their weights."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fling.utils.weights import Weights

_ATOMS = frozenset({type(None), bool, int, float, str})
_COPY_HOOKS = ('__deepcopy__', '__reduce__', '__reduce_ex__', '__getstate__', '__new__', '__slots__', '__basicsize__')


def live_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and persistent buffers. A tied tensor appears once, under its first name."""
    names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names.setdefault(id(tensor), (name, tensor))
    return dict(names.values())


def weights_of(model: nn.Module) -> Weights:
    """The module's weights, sharing its memory."""
    return Weights((name, tensor.detach()) for name, tensor in live_tensors(model).items())


def instantiate(template: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A new module like ``template`` that holds copies of ``weights``."""
    copies: dict[int, Any] = {}
    for name, tensor in live_tensors(template).items():
        value = weights[name].detach().clone()
        copies[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    return _copy(template, copies)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """``deepcopy``, with a short way through ordinary modules and their dozen tables, most of which are empty."""
    if id(value) in copies:
        return copies[id(value)]
    kind: Any = type(value)
    if kind is not dict and not (_is_ordinary(kind) and '_compiled_call_impl' not in vars(value)):
        return value if kind is tuple and _ATOMS.issuperset(map(type, value)) else copy.deepcopy(value, copies)
    twin = copies[id(value)] = kind.__new__(kind)
    source, target = (value, twin) if kind is dict else (vars(value), vars(twin))
    for key, x in source.items():
        if type(x) in (OrderedDict, dict, set) and not x:
            x = copies.setdefault(id(x), type(x)())
        elif type(x) not in _ATOMS:
            x = _copy(x, copies)
        target[key if type(key) is str else _copy(key, copies)] = x
    return twin


@functools.lru_cache(maxsize=1024)
def _is_ordinary(kind: Any) -> bool:
    """Whether it is a module that is copied as its ``__dict__``. These two ``__setstate__`` only mend old pickles."""
    return (
        issubclass(kind, nn.Module)
        and kind.__setstate__ in (nn.Module.__setstate__, nn.Conv2d.__setstate__)
        and all(getattr(kind, name, None) == getattr(nn.Module, name, None) for name in _COPY_HOOKS)
    )


def set_mode(model: nn.Module, training: bool) -> None:
    """``model.train(training)``, which is slow even if it has nothing to change."""
    modules = list(model.modules())
    if all(map(_has_plain_mode, modules)):
        for module in modules:
            vars(module)['training'] = training
    else:
        model.train(training)


def _has_plain_mode(module: nn.Module) -> bool:
    """Whether its mode is only an entry in its ``__dict__``. A scripted module keeps it elsewhere."""
    state = vars(module)
    return type(module).train is nn.Module.train and 'train' not in state and 'training' in state


def _is_torchs(function: Any) -> bool:
    return (getattr(function, '__module__', None) or '').partition('.')[0] == 'torch'


def is_sealed(model: nn.Module) -> bool:
    """Whether no code of a user's runs during the model's forward and backward passes."""
    return all(
        type(module).__module__.startswith(('torch.nn.modules.', 'fling.model.'))
        and vars(module).keys().isdisjoint(('forward', 'encode'))
        and all(map(_is_torchs, filter(callable, vars(module).values())))  # such as a transformer's activation
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        for module in model.modules()
    )


def same_structure(model: nn.Module, template: nn.Module) -> bool:
    """Whether ``model`` still computes what ``template`` would with the same weights: no new layer, hook or setting."""
    if type(model) is not type(template) or vars(model).keys() != vars(template).keys():
        return False
    for key, ours in vars(model).items():
        theirs = vars(template)[key]
        if ours is theirs or (type(ours) is type(theirs) is OrderedDict and not ours and not theirs):
            continue
        if key == '_modules':
            same = ours.keys() == theirs.keys() and all(
                child is theirs[name] or same_structure(child, theirs[name]) for name, child in ours.items()
            )
        elif key in ('_parameters', '_buffers'):
            same = _shapes(ours) == _shapes(theirs)
        else:
            same = key == 'training' or _equal_settings(ours, theirs)
        if not same:
            return False
    return True


def _shapes(tensors: Mapping[str, Tensor | None]) -> list[tuple]:
    return [(name, x.shape, x.dtype, x.requires_grad) for name, x in tensors.items() if x is not None]


def _equal_settings(ours: object, theirs: object) -> bool:
    try:
        return bool(ours == theirs)
    except (RuntimeError, ValueError):  # tensors and arrays have no single truth value
        return False
