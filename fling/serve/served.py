"""What the server needs to know of a model, whichever format it is in."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pydantic
import torch
from torch import Tensor

from fling.utils.errors import ConfigError, DataError
from fling.utils.weights import Weights


class ServedModel(ABC):
    """A model zip, and the part of it that clients train."""

    kind: ClassVar[str]
    shared: Weights
    buffers: frozenset[str] = frozenset()
    """The tensors that are not parameters."""
    group: Mapping[str, Any] = {}
    """The ``group`` section of the config that the model was made for, if it has one."""

    @abstractmethod
    def encode(self) -> bytes:
        """The shared tensors, in the format of an upload."""

    @abstractmethod
    def archive(self) -> bytes:
        """The zip with today's shared tensors, and all else bit-identical to the one that was read."""

    @abstractmethod
    def _parse(self, upload: memoryview) -> Mapping[str, Tensor]:
        """An upload's tensors, which have the shared names and shapes."""

    @functools.cached_property
    def encoded(self) -> bytes:
        """One copy of ``encode()`` for all who download it."""
        return self.encode()

    def with_shared(self, shared: Weights) -> Self:
        following = copy.copy(self)
        vars(following).pop('encoded', None)
        following.shared = shared.only(self.shared)
        return following

    def decode(self, upload: memoryview, check_values: bool = True) -> Weights:
        """An upload in the model's own dtypes, or a ``DataError`` that says what is wrong with it.

        The tensors may be views of ``upload``, which torch wants to be writable.
        """
        sent = self._parse(upload)
        # Cast first: a finite double can be an infinite float. An idle `to` would still hand over the interpreter lock.
        update = Weights(
            (name, sent[name] if sent[name].dtype is own.dtype else sent[name].to(own.dtype))
            for name, own in self.shared.items()
        )
        if check_values:
            require_finite(update)
        return update


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        # NumPy makes one pass where torch makes four, but has no bfloat16.
        if not np.isfinite((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()).all():
            raise DataError(f'{name} holds NaN or infinity')


def check_layer_index(index: int, layers: Sequence[tuple[str, bool]]) -> None:
    """``layers`` gives each layer's name and whether it has weights."""
    if index >= len(layers) or not layers[index][1]:
        problem = f'is past the last of {len(layers)} layers' if index >= len(layers) else 'has no weights'
        choices = ', '.join(f'{number} ({name})' for number, (name, weighted) in enumerate(layers) if weighted)
        raise ConfigError(f'layer_index: layer {index} {problem}; choose from {choices}')


def first_problem(error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    return ascii(' '.join([*map(str, first['loc']), first['msg']]))[1:-1][:200]


def some(names: Iterable[str]) -> str:
    """The first few of ``names``, for a message."""
    quoted = [f'{name!a:.60}' for name in sorted(names)]
    return ', '.join(quoted[:4]) + (f' and {len(quoted) - 4} more' if len(quoted) > 4 else '')
