"""torch's optimizers as the loop engine builds them: without torch's compiler, and with SGD in one pass over memory."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from fling.utils.errors import ConfigError
from fling.utils.optimizer import optimizer_class
from fling.utils.torch_internals import fused_sgd_, has_step_hooks, is_profiling, missing

_FUSED_DTYPES = (torch.float32, torch.float64)
_SGD_OPTIONS = ('lr', 'momentum', 'dampening', 'weight_decay', 'nesterov', 'maximize')


def local_optimizer(parameters: Iterable[Tensor], name: str = 'sgd', **keywords: Any) -> Optimizer:
    """An instance of the torch optimizer of that name."""
    kind = optimizer_class(name) if missing() else _eager(name)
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
    methods |= {'step': _watched_on_demand(step), 'zero_grad': _quick_to_drop(methods['zero_grad'])}
    return type(base.__name__, (base,), methods)


def _watched_on_demand(bare: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper for step hooks and the profiler, but only if there are any: it is 5% of a small model's step."""
    watched = Optimizer.profile_hook_step(torch.no_grad()(bare))  # A hook may take gradients.

    def step(self: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        if has_step_hooks(self) or is_profiling():
            return watched(self, *arguments, **keywords)
        with torch.no_grad():
            return bare(self, *arguments, **keywords)

    vars(step)['hooked'] = True  # so torch does not wrap it again
    return step


def _quick_to_drop(zero_grad: Callable[..., None]) -> Callable[..., None]:
    """Most of the time of torch's ``zero_grad`` goes to announcing it to a profiler that is not there."""

    def quick(self: Optimizer, set_to_none: bool = True) -> None:
        if not set_to_none or is_profiling():
            return zero_grad(self, set_to_none)
        for group in self.param_groups:
            for parameter in group['params']:
                parameter.grad = None

    return quick


def _fusing(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    """SGD's step by torch's fused kernel, if all tensors lie alike in the CPU's memory."""

    def step(self: SGD, closure: Callable[[], float] | None = None) -> float | None:
        group = self.param_groups[0]
        parameters = [parameter for parameter in group['params'] if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters]
        states = [self.state[parameter] for parameter in parameters] if group['momentum'] else []
        momenta = [state['momentum_buffer'] for state in states if state.get('momentum_buffer') is not None]
        usual = parameters and not closure and len(self.param_groups) == 1 and len(momenta) in (0, len(states))
        if not (
            usual and all(map(_is_dense, parameters)) and _alike(gradients, parameters) and _alike(momenta, parameters)
        ):
            return plain_step(self, closure)
        if first := len(momenta) < len(states):
            momenta = [torch.empty_like(parameter) for parameter in parameters]
            for state, momentum in zip(states, momenta, strict=True):
                state['momentum_buffer'] = momentum
        operands = parameters, gradients, momenta
        if not all(map(Tensor.is_contiguous, parameters)):
            operands = tuple([x.as_strided([x.numel()], [1]) for x in each] for each in operands)  # type: ignore[assignment]
        fused_sgd_(*operands, is_first_step=first, **{key: group[key] for key in _SGD_OPTIONS})
        return None

    return step


def _is_dense(tensor: Tensor) -> bool:
    usual = tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype in _FUSED_DTYPES
    return usual and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))


def _alike(tensors: list[Any], parameters: list[Tensor]) -> bool:
    """Whether each is laid out as its parameter. An axis of length 1 may have any stride."""
    return all(
        x.layout is torch.strided
        and x.dtype is like.dtype
        and (x.is_contiguous() if like.is_contiguous() else x.is_contiguous(memory_format=torch.channels_last))
        for x, like in zip(tensors, parameters, strict=False)
    )
