"""Calling any model, and finding the prediction in what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fling.utils.errors import ConfigError

Part = int | str
"""A position in a tuple, a key of a dict, or the name of an attribute."""


def call_model(model: Callable[..., Any], x: Any) -> Any:
    """``model(x)``, or ``model(**x)`` for a dict of inputs."""
    return model(**x) if isinstance(x, Mapping) else model(x)


def parts_of(output: Any) -> dict[Part, Tensor]:
    """The tensors in an output that could be its prediction: ``logits`` if it has those, else all but scalars."""
    if isinstance(logits := getattr(output, 'logits', None), Tensor):
        return {'logits': logits}
    named: Any = output if isinstance(output, Mapping) else getattr(output, '__dict__', {})
    items = enumerate(output) if isinstance(output, tuple | list) else named.items()
    parts = {key: value for key, value in items if isinstance(value, Tensor) and value.dim()}
    return {'logits': parts['logits']} if 'logits' in parts else parts


def logits_of(output: Any, part: Part | None = None) -> Tensor:
    """The prediction in a model's output.

    Args:
        output: A tensor, which is returned as it is, or a tuple, a dict or an object that holds tensors.
        part: Which of those to take. By default the one called ``logits``, or the only one.

    Raises:
        ConfigError: If there is no such part, or if several could be meant.
    """
    if isinstance(output, Tensor):
        return output
    if part is None:
        found = list(parts_of(output).values())
    elif isinstance(output, Mapping):
        found = [output.get(part)]  # type: ignore[list-item]
    elif isinstance(part, int):
        found = list(output[part:][:1]) if isinstance(output, tuple | list) else []
    else:
        found = [getattr(output, part, None)]  # type: ignore[list-item]
    if len(found) == 1 and isinstance(found[0], Tensor):
        return found[0]
    shapes = ', '.join(f'{key!r}: {list(value.shape)}' for key, value in parts_of(output).items())
    raise ConfigError(
        f'learn.output: the model returns a {type(output).__name__} ({shapes or "without tensors"}); set this key to '
        "the position or name of the prediction, or pick that in the client's predict hook"
    )
