"""torch's optimizers, without the import of torch's compiler.

Their methods are wrapped to hide them from ``torch.compile``, and the wrappers import ``torch._dynamo`` on first use.
That would add seconds to the start of every run and every worker.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from fling.utils.errors import ConfigError
from fling.utils.optimizer import optimizer_class

_WRAPPED = ('add_param_group', 'zero_grad', 'step', 'state_dict', 'load_state_dict')


def local_optimizer(parameters: Iterable[torch.Tensor], name: str = 'sgd', **keywords: Any) -> torch.optim.Optimizer:
    """An instance of the torch optimizer of that name."""
    try:
        return _unwrapped(name)(parameters, **keywords)
    except ValueError as error:  # such as Muon, which takes only matrices
        raise ConfigError(f'learn.optimizer: torch refuses to build {name!r}: {error}') from None


@functools.cache
def _unwrapped(name: str) -> Any:
    base = optimizer_class(name)
    methods = {each: inspect.unwrap(getattr(base, each)) for each in _WRAPPED}
    return type(base.__name__, (base,), methods | {'step': torch.no_grad()(methods['step'])})
