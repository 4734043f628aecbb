"""Named tensors that add, subtract and scale as one vector, so that code reads like a paper's update rule."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any

import torch
from torch import Tensor

from fling.utils.devices import sent_to

LARGE_BYTES = 2**28
"""Above this size, a run gives up some speed to hold fewer copies of a model."""


def is_inexact(tensor: Tensor) -> bool:
    """Whether it is floating-point, real or complex."""
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers, along a new last axis. Any other stays as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def nbytes_of_tensor(tensor: Tensor) -> int:
    """Of a sparse tensor, those of its indices and values."""
    if not tensor.is_sparse:
        return tensor.nbytes
    tensor = tensor.coalesce()
    return tensor.indices().nbytes + tensor.values().nbytes


def is_large(tensors: Iterable[Tensor]) -> bool:
    """Whether they take more than ``LARGE_BYTES`` together."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) > LARGE_BYTES


def nbytes_of(value: Any) -> int:
    """The size of the tensors and numbers in a message."""
    if isinstance(value, Mapping | list | tuple):
        return sum(map(nbytes_of, value.values() if isinstance(value, Mapping) else value))
    return nbytes_of_tensor(value) if isinstance(value, Tensor) else 8 * isinstance(value, int | float)


def tensors_in(tree: Any) -> list[Tensor]:
    """Those in nested tuples, lists and dicts, such as a call's arguments or results."""
    if isinstance(tree, tuple | list | dict):
        return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in tensors_in(part)]
    return [tree] if isinstance(tree, Tensor) else []


def first_non_finite(tensors: Mapping[str, Tensor], initial: Mapping[str, Tensor] | None = None) -> str | None:
    """The name of a tensor that holds NaN or infinity. A sum is a cheap first look, with one wait for the device.

    An entry that was the same infinity in ``initial``, as in an attention mask, does not count.
    """
    sums = [as_real(tensor).sum() for tensor in tensors.values() if is_inexact(tensor)]
    if not sums or torch.stack(sums).isfinite().all():
        return None
    for name, tensor in tensors.items():
        values, start = tensor.to_dense(), (initial or {}).get(name)
        good = values.isfinite()
        if start is not None and start.shape == values.shape:
            good |= values == start.to_dense()
        if not good.all():
            return name
    return None


class Weights(Mapping[str, Tensor]):
    """A read-only mapping from names to tensors.

    In ``a + b`` and the like, the result has the names of ``a``; ``b`` is a number, a 0-d tensor, or a mapping with at
    least those names. No operation writes to its inputs, so several ``Weights`` may share tensors.
    """

    def __init__(self, tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()) -> None:
        self._tensors: dict[str, Tensor] = dict(tensors._tensors if isinstance(tensors, Weights) else tensors)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def __repr__(self) -> str:
        return f'Weights({", ".join(self)})'

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self._tensors,)

    def only(self, names: Iterable[str]) -> 'Weights':
        """The tensors of these names."""
        return Weights((name, self[name]) for name in names)

    def map(self, function: Callable[..., Tensor], *others: Any) -> 'Weights':
        """Apply ``function`` name by name, to these tensors and those of ``others``."""
        return Weights(
            (name, function(tensor, *(other[name] if isinstance(other, Mapping) else other for other in others)))
            for name, tensor in self._tensors.items()
        )

    def add(self, other: Mapping[str, Tensor], alpha: float) -> 'Weights':
        """``self + alpha * other`` in one pass."""
        return self.map(lambda a, b: torch.add(a, b, alpha=alpha), other)

    def zeros(self) -> 'Weights':
        """Zeros of the same names, shapes and types."""
        return self.map(torch.zeros_like)

    def clone(self) -> 'Weights':
        """Detached copies."""
        return self.map(lambda tensor: tensor.detach().clone())

    def dot(self, other: Mapping[str, Tensor]) -> Tensor:
        """The inner product of all entries taken as one real vector, so that ``w.dot(w)`` is ``w.norm() ** 2``."""
        products = ((x.conj() * other[name]).real if x.is_complex() else x * other[name] for name, x in self.items())
        return torch.stack([product.sum() for product in products]).sum()

    def norm(self) -> Tensor:
        """The Euclidean norm of all entries taken as one vector."""
        return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(tensor) for tensor in self.values()]))

    @property
    def nbytes(self) -> int:
        """The size of all tensors."""
        return sum(map(nbytes_of_tensor, self.values()))

    def __or__(self, other: Mapping[str, Tensor]) -> 'Weights':
        return Weights({**self._tensors, **other})

    def __add__(self, other: Any) -> 'Weights':
        return self.map(operator.add, other)

    def __sub__(self, other: Any) -> 'Weights':
        return self.map(operator.sub, other)

    def __mul__(self, other: Any) -> 'Weights':
        return self.map(operator.mul, other)

    def __truediv__(self, other: Any) -> 'Weights':
        return self.map(operator.truediv, other)

    def __neg__(self) -> 'Weights':
        return self.map(operator.neg)

    __rmul__ = __mul__


class Stack(ABC):
    """The weights of several clients that were trained together, with the clients along a first axis."""

    names: tuple[str, ...]
    size: int

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """``[clients, *shape]``, in any memory layout."""

    def weighted_sum(self, name: str, factors: Tensor, base: Tensor | None) -> Tensor:
        """sum(factors[i] * (row i - base)) for a floating tensor; exactly zero where no row has left ``base``."""
        rows = self.tensor(name) if base is None else self.tensor(name) - base
        return torch.tensordot(sent_to(factors, rows.device, rows.dtype), rows, dims=1)


class Row(Weights):
    """One client's part of a ``Stack``, less ``base`` if given. It is copied out only if somebody looks at it."""

    def __init__(
        self, stack: Stack, index: int, names: Iterable[str] | None = None, base: Mapping[str, Tensor] | None = None
    ) -> None:
        self.stack, self.index, self.base = stack, index, base
        self.names = stack.names if names is None else tuple(names)

    def __getattr__(self, attribute: str) -> Any:
        if attribute != '_tensors':
            raise AttributeError(attribute)
        self._tensors = {name: self._copy_out(name) for name in self.names}
        return self._tensors

    def _copy_out(self, name: str) -> Tensor:
        row = self.stack.tensor(name)[self.index].clone(memory_format=torch.contiguous_format)
        return row if self.base is None else row.sub_(self.base[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def only(self, names: Iterable[str]) -> 'Row':
        return Row(self.stack, self.index, names, self.base)

    def __sub__(self, other: Any) -> Weights:
        if self.base is None and isinstance(other, Mapping):
            return Row(self.stack, self.index, self.names, other)
        return super().__sub__(other)
