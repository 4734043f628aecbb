"""The weighted mean, as a running sum whose memory does not grow with the number of clients."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fling.aggregation.base import Aggregator
from fling.utils.devices import widest_float
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.torch_internals import foreach_add_
from fling.utils.weights import Weights, is_inexact

PIECE = 2**20
"""The most entries that are added at once on the CPU."""
_SMALL_BYTES = 2**20


@AGGREGATOR_REGISTRY.register('avg')
class Mean(Aggregator):
    """sum(weight * x) / sum(weight), accumulated in float64 in the order of arrival.

    Each tensor is averaged over the clients that sent it.

    Example:
        >>> mean = Mean()
        >>> mean.add({'w': torch.zeros(1)}, weight=1)
        >>> mean.add({'w': torch.ones(1)}, weight=3)
        >>> mean.finish()['w']
        tensor([0.7500])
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
        return Weights((name, self._mean(name)) for name in self._sums)

    def _mean(self, name: str) -> Tensor:
        total = self._sums[name]
        return (total / self._weights[name]).to(self._dtypes[name]) if is_inexact(total) else total

    def _accumulate(self, tensors: Mapping[str, Tensor], factor: float, weight: float) -> None:
        self._weight += weight
        pairs: list[tuple[Tensor, Tensor]] = []
        for name, tensor in tensors.items():
            self._weights[name] = self._weights.get(name, 0.0) + weight
            tensor = tensor.detach() if tensor.requires_grad else tensor
            total = self._sums.get(name)
            if not is_inexact(tensor):
                self._sums[name] = tensor.clone() if total is None else torch.maximum(total, tensor)
            elif total is None:
                self._dtypes[name] = tensor.dtype
                wide = torch.promote_types(tensor.dtype, widest_float(tensor.device))
                self._sums[name] = total = tensor.to(wide, copy=True)
                if factor != 1:
                    total.mul_(factor)
            elif tensor.is_sparse or tensor.is_complex():
                total.add_(tensor.to(total.dtype), alpha=factor)
            else:
                pairs += _pieces(total, tensor)
        if pairs:
            foreach_add_(*zip(*pairs, strict=True), alpha=factor)


class RunningMean(Aggregator):
    """The same mean of dense floating tensors, kept in float32 or wider, with one pass for each input but the first.

    The first input is not copied, so it must stay as it is until the second comes.
    """

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._means: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._weights: dict[str, float] = {}
        self._own: set[str] = set()
        self._finite: set[str] = set()

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        for name, tensor in tensors.items() if weight else ():
            self._weights[name] = total = self._weights.get(name, 0.0) + weight
            wide = torch.promote_types(self._dtypes.setdefault(name, tensor.dtype), torch.float32)
            tensor = tensor.detach().to_dense().to(wide)
            if (mean := self._means.get(name)) is None:
                self._means[name] = tensor
                continue
            if name not in self._own and mean.is_cpu and mean.sum().isfinite():  # Asking a GPU would wait for it.
                self._finite.add(name)
            if name in self._finite:
                self._means[name] = (mean.lerp_ if name in self._own else mean.lerp)(tensor, weight / total)
            else:  # `lerp` would make NaN of infinities, such as those of an attention mask.
                self._means[name] = mean.lerp(tensor, weight / total).where(mean.isfinite(), mean + tensor)
            self._own.add(name)

    def finish(self) -> Weights:
        if not self._weights:
            raise ValueError('cannot take a mean: the total weight is zero')
        own, self._own = self._own, set()
        return Weights((name, x.to(self._dtypes[name], copy=name not in own)) for name, x in self._means.items())


def mean_for(first: Weights) -> Aggregator:
    """An empty mean for tensors like these. Above a megabyte, float64 would cost as much as a training step."""
    dense = all(x.is_floating_point() and x.layout is torch.strided for x in first.values())
    return RunningMean() if dense and first.nbytes > _SMALL_BYTES else Mean()


def _pieces(total: Tensor, tensor: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Matching views of both. torch adds through a float64 copy, which for a large tensor takes longer than the sum."""
    if total.numel() <= PIECE or not total.is_cpu:
        return [(total, tensor)]
    count, axis = -(-total.numel() // PIECE), total.shape.index(max(total.shape))
    return zip(total.tensor_split(count, axis), tensor.expand_as(total).tensor_split(count, axis), strict=True)
