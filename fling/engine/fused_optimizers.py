"""SGD and Adam for the loop engine: torch's own classes, whose steps take torch's fused kernels where that is safe.

``fused=True`` alone would not be, since those kernels do not count their writes for autograd. On a CPU they also take
four times as long for tensors that are not contiguous.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.backends.cpu import sgd
from fling.engine.optimizers import local_optimizer
from fling.utils import torch_internals

Group = dict[str, Any]
States = list[dict[str, Any]]


def fused_optimizer(parameters: Iterable[Tensor], name: str = 'sgd', **keywords: Any) -> torch.optim.Optimizer:
    """The optimizer that ``local_optimizer`` gives, with faster steps that differ only by rounding."""
    optimizer: Any = local_optimizer(parameters, name, **keywords)
    optimizer.__class__ = _fused_class(optimizer.__class__)
    return optimizer


def _only_adds(group: Group) -> bool:
    """Such a step needs no fused kernel, and so takes tensors in any layout."""
    return group.get('momentum') == 0 and not (group['weight_decay'] or group['maximize'])


def _sgd(group: Group, weights: list[Tensor], gradients: list[Tensor], states: States) -> None:
    if _only_adds(group):
        return torch_internals.foreach_add_(weights, gradients, alpha=-group['lr'])
    options = {key: group[key] for key in ('lr', 'weight_decay', 'momentum', 'dampening', 'nesterov', 'maximize')}
    if first := bool(states) and not states[0]:
        for weight, state in zip(weights, states, strict=True):
            state['momentum_buffer'] = torch.empty_like(weight)
    columns = [_as_contiguous(x) for x in (weights, gradients, [state['momentum_buffer'] for state in states])]
    if states and not any(map(group.get, ('weight_decay', 'dampening', 'nesterov', 'maximize'))):
        large = list(map(sgd.suits, weights))
        for weight, gradient, velocity in itertools.compress(zip(*columns, strict=True), large):
            sgd.update(weight, gradient, velocity, group['lr'], group['momentum'], first)
        columns = [[x for x, is_large in zip(column, large, strict=True) if not is_large] for column in columns]
    if columns[0]:
        torch_internals.fused_sgd_(*columns, **options, is_first_step=first)


def _adam(group: Group, weights: list[Tensor], gradients: list[Tensor], states: States) -> None:
    steps, means, squares = ([state[key] for state in states] for key in ('step', 'exp_avg', 'exp_avg_sq'))
    options = {key: group[key] for key in ('lr', 'weight_decay', 'eps', 'amsgrad', 'maximize')}
    options['beta1'], options['beta2'] = group['betas']
    torch_internals.foreach_add_(steps, 1)
    update = torch_internals.fused_adamw_ if group['decoupled_weight_decay'] else torch_internals.fused_adam_
    update(*map(_as_contiguous, (weights, gradients, means, squares)), [], steps, **options)


def _as_contiguous(tensors: list[Tensor]) -> list[Tensor]:
    """Views of those that are channels-last."""
    return [x if x.is_contiguous() else x.permute(0, 2, 3, 1) for x in tensors]


_UPDATES: dict[Any, tuple[Callable[..., None], tuple[str, ...]]] = {
    torch.optim.SGD: (_sgd, ('momentum_buffer',)),
    torch.optim.Adam: (_adam, ('exp_avg', 'exp_avg_sq')),
    torch.optim.AdamW: (_adam, ('exp_avg', 'exp_avg_sq')),
}
"""With the keys of a weight's state that are shaped like it."""
_LEFT_TO_TORCH = 'foreach', 'fused', 'differentiable', 'capturable', 'amsgrad'


@functools.cache
def _fused_class(base: Any) -> Any:
    """Unless a hook or the profiler is watching, its methods also skip their labels for the profiler."""
    if base.__base__ not in _UPDATES:
        return base
    (update, keys), torchs_step = _UPDATES[base.__base__], base.step.__wrapped__

    def unwatched_step(self: Any, closure: Any = None) -> Any:
        operands = [None] if closure else [_operands(group, self.state, keys) for group in self.param_groups]
        if None in operands or torch_internals.ambient_hooks():
            return torchs_step(self, closure)
        with torch.no_grad():
            for group, each in zip(self.param_groups, operands, strict=True):
                assert each
                update(group, *each)
                torch.autograd.graph.increment_version(each[0])
        return None

    watched_step = base.profile_hook_step(unwatched_step)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (watched_step if torch_internals.is_watched(self) else unwatched_step)(self, *args, **kwargs)

    def zero_grad(self: Any, set_to_none: bool = True) -> None:
        if not set_to_none or torch_internals.is_profiling():
            return base.zero_grad(self, set_to_none)
        for group in self.param_groups:
            for weight in group['params']:
                weight.grad = None

    vars(step)['hooked'] = True  # or torch would wrap it too
    return type(base.__name__, (base,), {'step': step, 'zero_grad': zero_grad})


def _operands(group: Group, state: Any, keys: tuple[str, ...]) -> tuple[list[Tensor], list[Tensor], States] | None:
    """A group's weights, gradients and states, if the fused kernel can take them. torch makes Adam's first states."""
    numbers = group['lr'], group['weight_decay'], group.get('momentum', 0), *group.get('betas', ())
    if any(map(group.get, _LEFT_TO_TORCH)) or not {*map(type, numbers)} <= {int, float}:
        return None
    weights = [x for x in group['params'] if x.grad is not None]
    gradients = [x.grad for x in weights]
    if _only_adds(group) and {*map(type, weights), *map(type, gradients)} == {nn.Parameter, Tensor}:
        return weights, gradients, []
    states = [state[x] for x in weights] if group.get('momentum') != 0 else []
    has_states = any(states) or 'betas' in group
    columns = gradients, *([each.get(key) for each in states] for key in keys if has_states)
    return (weights, gradients, states) if weights and all(map(_lie_alike, weights, *columns)) else None


def _lie_alike(weight: Tensor, *others: Any) -> bool:
    if type(weight) is not nn.Parameter or not weight.is_cpu or weight.dtype not in (torch.float32, torch.float64):
        return False
    if weight.layout is not torch.strided:
        return False
    order = torch.contiguous_format if weight.is_contiguous() else torch.channels_last
    for x in others:
        if type(x) is not Tensor or x.layout is not torch.strided or not x.is_contiguous(memory_format=order):
            return False
        if x.shape != weight.shape or x.dtype is not weight.dtype or not (x.is_cpu and x.data_ptr()):
            return False
    return weight.is_contiguous(memory_format=order)
