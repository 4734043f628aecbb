"""The weighted mean, as a running sum whose memory does not grow with the number of clients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fling.aggregation.base import Aggregator
from fling.aggregation.flat import pieces
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.torch_internals import foreach_add_
from fling.utils.weights import Weights, is_inexact

_LARGE = 2**19
"""From this many entries in an update, a compiled loop is worth the compiler's memory."""


@AGGREGATOR_REGISTRY.register('avg')
class Mean(Aggregator):
    """sum(weight * x) / sum(weight), accumulated in float64 in the order of arrival.

    Each tensor is averaged over the clients that sent it.
    """

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._weights: dict[str, float] = {}
        self._weight = 0.0

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        self._accumulate(tensors, weight, weight)

    def add_sum(self, sums: Mapping[str, Tensor], weight: float) -> None:
        """Take several clients at once: their weighted sum (for counters, their maximum) and their total weight."""
        self._accumulate(sums, 1.0, weight)

    def finish(self) -> Weights:
        if self._weight == 0:
            raise ValueError('cannot take a mean: the total weight is zero')
        return Weights((name, self._mean(name) if is_inexact(total) else total) for name, total in self._sums.items())

    def _mean(self, name: str) -> Tensor:
        total, weight, dtype = self._sums[name], self._weights[name], self._dtypes[name]
        if total.numel() < _LARGE or total.is_sparse:
            return (total / weight).to(dtype)
        mean = torch.empty_like(total, dtype=dtype)
        for part, sums in pieces(mean, total):
            part.copy_(sums / weight)
        return mean

    def _accumulate(self, tensors: Mapping[str, Tensor], factor: float, weight: float) -> None:
        self._weight += weight
        pairs: list[tuple[Tensor, Tensor]] = []
        entries = 0
        for name, tensor in tensors.items():
            self._weights[name] = self._weights.get(name, 0.0) + weight
            tensor = tensor.detach() if tensor.requires_grad else tensor
            total = self._sums.get(name)
            if not is_inexact(tensor):
                self._sums[name] = tensor.clone() if total is None else torch.maximum(total, tensor)
            elif total is None:
                self._dtypes[name] = tensor.dtype
                self._sums[name] = total = tensor.to(
                    torch.complex128 if tensor.is_complex() else torch.float64, copy=True
                )
                if factor != 1:
                    total.mul_(factor)
            elif tensor.is_sparse or tensor.is_complex():
                total.add_(tensor.to(total.dtype), alpha=factor)
            else:
                pairs.append((total, tensor))
                entries += total.numel()
        if entries >= _LARGE:
            _add_large(pairs, factor)
        elif pairs:
            foreach_add_(*zip(*pairs, strict=True), alpha=factor)


def _add_large(pairs: list[tuple[Tensor, Tensor]], factor: float) -> None:
    from fling.aggregation.fused import try_add

    for total, tensor in pairs:
        if not try_add(total, tensor, factor):
            for sums, values in pieces(total, tensor):  # torch first makes a float64 copy of the values.
                sums.add_(values, alpha=factor)
