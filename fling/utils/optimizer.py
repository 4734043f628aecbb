"""torch's optimizers, by name."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import pydantic
import torch

from fling.utils.errors import ConfigError, suggest
from fling.utils.options import BaseOptions, NonNegative, check


def _within_float32(value: float) -> float:
    if value > 1e38:
        raise ValueError('should be at most 1e38')
    return value


_Beta = Annotated[float, pydantic.Field(ge=0, lt=1)]
_Float32 = Annotated[NonNegative, pydantic.AfterValidator(_within_float32)]
_UNUSABLE = ('Optimizer', 'LBFGS', 'SparseAdam')  # abstract; needs a closure; needs sparse gradients


def optimizer_class(name: str) -> type[torch.optim.Optimizer]:
    classes = {
        title.lower(): value
        for title, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and title not in _UNUSABLE
    }
    if str(name).lower() not in classes:
        raise ConfigError(f'learn.optimizer.name: unknown optimizer {name!r}; {suggest(name, classes)}')
    return classes[name.lower()]


def get_optimizer(weights: Iterable[torch.Tensor], name: str = 'sgd', **keywords: Any) -> torch.optim.Optimizer:
    return optimizer_class(name)(weights, **keywords)  # type: ignore[call-arg]


@functools.cache
def _schema(name: str) -> type[BaseOptions]:
    """Keywords take the type of their defaults. Building an optimizer to ask it would import torch's compiler."""
    kinds: dict[type, Any] = {bool: bool, int: _Float32, float: _Float32}
    fields: dict[str, Any] = {
        key: (tuple[_Beta, _Beta] if key == 'betas' else kinds.get(type(parameter.default), Any), None)
        for key, parameter in inspect.signature(optimizer_class(name)).parameters.items()
        if key != 'params'
    }
    return pydantic.create_model('Options', __base__=BaseOptions, **fields)


def check_optimizer(given: Mapping[str, Any]) -> dict[str, Any]:
    """``learn.optimizer`` with its name and rate; other keywords keep torch's defaults."""
    keywords = {'lr': 0.02, **given}
    name = keywords.pop('name', 'sgd')
    checked = check(_schema(str(name)), keywords, 'learn.optimizer', also=['name'])
    if name.lower() == 'sgd' and checked['nesterov'] and (not checked['momentum'] or checked['dampening']):
        raise ConfigError('learn.optimizer.nesterov: needs a momentum above 0 and no dampening')
    return {'name': name.lower(), **{key: checked[key] for key in keywords}}
