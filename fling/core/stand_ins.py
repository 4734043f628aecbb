"""Common torch functions written again for tracing, because torch's own need a number for every size.

Each takes the original's arguments and gives its result, or ``NotImplemented`` where the original will do.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fling.core.errors import CoreTypeError
from fling.core.steps import flatten

SYMBOLS = torch.SymInt | torch.SymFloat | torch.SymBool


def _length(tensor: Tensor) -> Any:
    if tensor.ndim and not isinstance(tensor.shape[0], int):
        raise CoreTypeError('len() cannot return a `?` size; use `.shape[0]`')
    return NotImplemented


def _tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Any:
    items = list(flatten([data]))
    if not any(isinstance(item, SYMBOLS) for item in items):
        return NotImplemented
    dtype = dtype or (torch.float32 if any(isinstance(item, float | torch.SymFloat) for item in items) else torch.int64)
    scalars = [torch.scalar_tensor(item, dtype=dtype) for item in items]
    return torch.stack(scalars) if isinstance(data, list | tuple) else scalars[0]


def _get_item(tensor: Tensor, index: Any) -> Any:
    if isinstance(index, Tensor) and index.ndim == 0 and index.dtype in (torch.int32, torch.int64):
        return tensor.select(0, index.item())  # type: ignore[arg-type]
    return NotImplemented


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if input.ndim <= 2:
        return NotImplemented
    rows = functional.linear(input.flatten(0, -2), weight, bias)
    return rows.reshape(*input.shape[:-1], *rows.shape[1:])


def _dropout(shared_axes: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """One draw covers the last ``shared_axes`` axes."""
    if not 0 <= p <= 1 or (shared_axes and input.ndim != shared_axes + 2):
        return NotImplemented
    if not training or p == 0:
        return input
    mask = input.new_empty([*input.shape[:2], *[1] * shared_axes]) if shared_axes else torch.empty_like(input)
    mask.bernoulli_(1 - p)
    mask = mask / (1 - p) if p < 1 else mask
    return input.mul_(mask) if inplace else input * mask


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None or input.ndim != indices.ndim:
        return NotImplemented
    dim %= input.ndim
    others = torch.broadcast_shapes(*([*item.shape[:dim], *item.shape[dim + 1 :]] for item in (input, indices)))
    shape = [*others[:dim], -1, *others[dim:]]
    return input.expand(shape).gather(dim, torch.where(indices < 0, indices + input.shape[dim], indices).expand(shape))


STAND_INS: dict[Any, Callable[..., Any]] = {
    Tensor.__len__: _length,
    Tensor.__getitem__: _get_item,
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
    functional.linear: _linear,
    functional.dropout: functools.partial(_dropout, 0),
    functional.dropout1d: functools.partial(_dropout, 1),
    functional.dropout2d: functools.partial(_dropout, 2),
    functional.dropout3d: functools.partial(_dropout, 3),
}
