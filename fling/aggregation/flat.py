"""Named tensors as one vector and back, and large tensors in pieces."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fling.utils.weights import Weights, as_real, is_inexact

PIECE = 2**20
"""Entries whose temporaries stay in the processor's cache, and in memory that the allocator uses again."""


def pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape, about ``PIECE`` entries at a time, for arithmetic entry by entry.

    The pieces are equally long, so that each core finds its part of a temporary where it left it.
    """
    first = tensors[0]
    if first.numel() <= PIECE or not first.is_cpu:
        return [tensors]
    count = -(-first.numel() // PIECE)
    axis = next((axis for axis, size in enumerate(first.shape) if size >= count), 0)
    return zip(*(tensor.expand_as(first).tensor_split(count, axis) for tensor in tensors), strict=True)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks Linux for huge pages, which take a fraction of the time to touch for the first time."""
    if device.type != 'cpu' or math.prod(shape) <= PIECE:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, f'i{dtype.itemsize}')).view(dtype)


def empty_like(tensor: Tensor) -> Tensor:
    large = tensor.numel() > PIECE and tensor.is_contiguous()
    return empty(tensor.shape, tensor.dtype, tensor.device) if large else torch.empty_like(tensor)


def counters(tensors: Mapping[str, Tensor]) -> Weights:
    """The integer and boolean tensors, which no rule does arithmetic on."""
    return Weights((name, tensor) for name, tensor in tensors.items() if not is_inexact(tensor))


@dataclass(frozen=True)
class Layout:
    """Where each floating-point tensor lies in a vector. A complex one lies there as pairs of real numbers."""

    shapes: dict[str, torch.Size]
    dtypes: dict[str, torch.dtype]
    device: torch.device
    complex_names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> 'Layout':
        floats = {name: as_real(tensor) for name, tensor in tensors.items() if is_inexact(tensor)}
        return cls(
            {name: tensor.shape for name, tensor in floats.items()},
            {name: tensor.dtype for name, tensor in floats.items()},
            next((tensor.device for tensor in floats.values()), torch.device('cpu')),
            frozenset(name for name in floats if tensors[name].is_complex()),
        )

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes.values()]

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest type that holds all the tensors exactly."""
        return functools.reduce(torch.promote_types, self.dtypes.values()) if self.dtypes else torch.float32

    def empty(self, *rows: int) -> Tensor:
        """Room for a vector, or for rows of them."""
        return empty((*rows, sum(self.sizes)), self.dtype, self.device)

    def vectors(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Each tensor as a vector, which is a view where it can be."""
        parts = []
        for name, shape in self.shapes.items():
            tensor = as_real(tensors[name]) if name in self.complex_names else tensors[name]
            if tensor.shape != shape:
                raise ValueError(f'{name} has shape {list(tensor.shape)}, not {list(shape)}')
            tensor = tensor.detach() if tensor.requires_grad else tensor
            parts.append(tensor if len(shape) == 1 else tensor.flatten())
        return parts

    def flatten(self, tensors: Mapping[str, Tensor], out: Tensor | None = None) -> Tensor:
        """A new vector, or ``out`` filled."""
        parts, out = self.vectors(tensors), self.empty() if out is None else out
        return torch.cat(parts, out=out) if parts else out

    def views(self, vector: Tensor) -> Weights:
        """The vector's parts, with the original shapes; a complex tensor's has a last axis of 2."""
        parts = zip(self.shapes.items(), vector.split_with_sizes(self.sizes), strict=True)
        return Weights({name: part.view(tuple(shape)) for (name, shape), part in parts})  # Parsed faster than a Size.

    def unflatten(self, vector: Tensor) -> Weights:
        """New tensors with the original shapes, types and device."""
        parts = self.views(vector.to(self.device))
        return self.restored({name: parts[name].to(dtype, copy=True) for name, dtype in self.dtypes.items()})

    def restored(self, parts: dict[str, Tensor]) -> Weights:
        """With the pairs of real numbers made complex again."""
        return Weights(parts | {name: torch.view_as_complex(parts[name]) for name in self.complex_names})
