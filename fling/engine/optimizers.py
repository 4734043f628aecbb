"""torch's optimizers as the loop engine builds them: without torch's compiler, and with SGD in one pass over memory."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fling.utils.errors import ConfigError
from fling.utils.optimizer import optimizer_class

_FUSED_DTYPES = (torch.float32, torch.float64)


def local_optimizer(parameters: Iterable[Tensor], name: str = 'sgd', **keywords: Any) -> Optimizer:
    """An instance of the torch optimizer of that name."""
    kind = _eager(name)
    try:
        return kind(parameters, **keywords)
    except ValueError as error:  # such as Muon, which takes only matrices
        raise ConfigError(f'learn.optimizer: torch refuses to build {name!r}: {error}') from None


@functools.cache
def _eager(name: str) -> Any:
    """A subclass without the wrappers that hide these methods from ``torch.compile``, which takes seconds to import."""
    base = optimizer_class(name)
    methods = {each: inspect.unwrap(getattr(base, each)) for each in ('add_param_group', 'zero_grad', 'step')}
    step = _fusing(methods['step']) if base is SGD else methods['step']
    return type(base.__name__, (base,), {**methods, 'step': _watched_on_demand(torch.no_grad()(step))})


def _watched_on_demand(bare: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper for step hooks and the profiler, but only if there are any: it is 5% of a small model's step."""
    watched = Optimizer.profile_hook_step(bare)

    def step(self: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        common = _global_optimizer_pre_hooks or _global_optimizer_post_hooks or torch.autograd._profiler_enabled()
        return (watched if own or common else bare)(self, *arguments, **keywords)

    vars(step)['hooked'] = True  # so torch does not wrap it again
    return step


def _fusing(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    """SGD's step by torch's fused kernel, once every momentum exists and if all tensors are laid out alike."""

    def step(self: SGD, closure: Callable[[], float] | None = None) -> float | None:
        group = self.param_groups[0]
        parameters = [parameter for parameter in group['params'] if parameter.grad is not None]
        momenta = [self.state[parameter].get('momentum_buffer') for parameter in parameters if group['momentum']]
        operands = [_in_memory_order(each, parameters) for each in (parameters, [p.grad for p in parameters], momenta)]
        if closure or len(self.param_groups) > 1 or not parameters or any(each is None for each in operands):
            return plain_step(self, closure)
        options = {key: group[key] for key in ('lr', 'momentum', 'dampening', 'weight_decay', 'nesterov', 'maximize')}
        torch._fused_sgd_(*operands, is_first_step=False, **options)  # type: ignore[arg-type]
        return None

    return step


def _in_memory_order(tensors: list[Any], parameters: list[Tensor]) -> list[Tensor] | None:
    """Contiguous views of tensors that lie in the CPU's memory as their parameters do; ``None`` if one does not."""
    views = []
    for tensor, parameter in zip(tensors, parameters, strict=False):
        if tensor is None or not tensor.is_cpu or tensor.layout != torch.strided or tensor.dtype not in _FUSED_DTYPES:
            return None
        views.append(tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 and not parameter.is_contiguous() else tensor)
        if not views[-1].is_contiguous():
            return None
    return views
