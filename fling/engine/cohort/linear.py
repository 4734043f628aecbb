"""Stacked linear layers, whose weights may be held in a low-rank form instead of as matrices.

The layer's gradient is a sum of one outer product per sample, and SGD only adds multiples of gradients and of the
weights. So a client's matrix is ``(1 + d) * base`` plus a few outer products, where ``base`` is the common start. All
clients then share one large product with ``base``, and their weighted sum is one product too. This is the same
arithmetic in another order: nothing is approximated.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fling.engine.backends.cpu.matmul import add_each_matmul, each_matmul, matmul
from fling.engine.backends.cpu.products import add_to_rows
from fling.engine.cohort.schedule import StackedSamples
from fling.engine.plan import Unsupported
from fling.engine.trees import spread

Products = Sequence[tuple[float, Tensor, Tensor]]
"""``(c, left, right)`` stands for each client's ``c * left.T @ right``."""


class LowRank(ABC):
    """Several clients' matrices. The optimizer treats ``coefficients`` as the weights; each client's first is ``d``."""

    def __init__(self, base: Tensor, clients: int, coefficients: int) -> None:
        self.base = base
        self.coefficients = base.new_zeros(clients, 1 + coefficients)
        self.rows = slice(0, clients)
        self._scaled = [False]  # whether d may differ from 0; a list, so that slices share it

    def __getitem__(self, rows: slice) -> Self:
        part = copy.copy(self)
        part.rows, part.coefficients = rows, self.coefficients[rows]
        return part

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.coefficients), *self.base.shape

    def add_to(self, coefficients: Tensor, products: Products, of_base: float) -> None:
        """Add ``products + of_base * base`` to the weights or the velocity that ``coefficients`` stand for."""
        self._add_to(coefficients, products)
        if of_base:
            coefficients[:, 0] += of_base
            self._scaled[0] = True

    def dense(self) -> Tensor:
        return self._add_products(torch.addcmul(self.base, self.base, self.coefficients[:, :1, None]))

    def one(self, row: int) -> Tensor:
        """One client's matrix. Looking changes nothing for the steps that follow."""
        return self[row : row + 1].dense()[0]

    def weighted_change(self, factors: Tensor) -> Tensor:
        """sum(factors[i] * (weights of client i - base))."""
        left, right = self._all_products(factors)
        change = matmul(left.mT, right)
        return change.addcmul_(self.base, factors @ self.coefficients[:, 0]) if self._scaled[0] else change

    def _scale(self, y: Tensor) -> Tensor:
        return y.addcmul_(y, self.coefficients[:, :1, None]) if self._scaled[0] else y

    @abstractmethod
    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        """A new ``x @ weights``, or ``x @ weights.T``."""

    @abstractmethod
    def _add_to(self, coefficients: Tensor, products: Products) -> None: ...

    @abstractmethod
    def _add_products(self, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def _all_products(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The two sides of every client's outer products, as rows; the left ones times their client's factor."""


class StepHistory(LowRank):
    """The products are ``c[r] * outer(left[r], right[r])``, one for each sample at each step so far."""

    def __init__(self, base: Tensor, clients: int, capacity: int) -> None:
        super().__init__(base, clients, capacity)
        self._left = base.new_empty(clients, capacity, base.shape[0])
        self._right = base.new_empty(clients, capacity, base.shape[1])
        self._filled = [0] * clients

    def _rank(self) -> int:
        """The length of the longest list among the rows, to which the others are padded with zeros."""
        filled = self._filled[self.rows]
        rank = max(filled)
        if min(filled) < rank:
            for row, length in enumerate(filled, self.rows.start):
                if length < rank:
                    self._left[row, length:rank] = 0
                    self._right[row, length:rank] = 0
                    self._filled[row] = rank
        return rank

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        rank, x = self._rank(), spread(x, self.coefficients.shape[0])
        y = self._scale(matmul(x.flatten(0, 1), self.base.mT if transposed else self.base).view(*x.shape[:2], -1))
        if rank:
            near, far = (self._right, self._left) if transposed else (self._left, self._right)
            overlaps = each_matmul(x, near[self.rows, :rank].mT).mul_(self.coefficients[:, None, 1 : 1 + rank])
            add_each_matmul(y, overlaps, far[self.rows, :rank])
        return y

    def _add_to(self, coefficients: Tensor, products: Products) -> None:
        stop = self._rank()
        for factor, left, right in products:
            start, stop = stop, stop + left.shape[1]
            if stop > self._left.shape[1]:
                raise Unsupported('the step adds more products to a weight than its first batch did for each sample')
            self._left[self.rows, start:stop], self._right[self.rows, start:stop] = left, right
            coefficients[:, 1 + start : 1 + stop] = factor  # these were 0
        self._filled[self.rows] = [stop] * self.coefficients.shape[0]

    def _add_products(self, weights: Tensor) -> Tensor:
        rank = self._rank()
        left = self._left[self.rows, :rank] * self.coefficients[:, 1 : 1 + rank, None]
        return add_each_matmul(weights, left.mT, self._right[self.rows, :rank])

    def _all_products(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        rank = self._rank()
        left = self._left[:, :rank] * (self.coefficients[:, 1 : 1 + rank] * factors[:, None])[..., None]
        return left.flatten(0, 1), self._right[:, :rank].flatten(0, 1)


class SampleBasis(LowRank):
    """For a layer that reads the samples themselves: the products are ``outer(a[i], sample i)``, one for each sample.

    The samples' products with ``base`` and with each other are computed once, however many epochs follow. A step looks
    them up for the batch that ``data`` has just served.
    """

    def __init__(self, base: Tensor, data: StackedSamples) -> None:
        self._data, self._length = data, max(data.sizes)
        super().__init__(base, len(data.sizes), self._length * base.shape[0])
        self._samples = data.inputs.flatten(1)
        self._outputs = matmul(self._samples, base.mT)
        self._overlaps = base.new_zeros(len(self._samples), self._length)
        for rows, size, places in data.runs():
            samples = self._samples[places].view(rows.stop - rows.start, size, -1)
            self._overlaps[places, :size] = each_matmul(samples, samples.mT).flatten(0, 1)

    def _by_sample(self, coefficients: Tensor) -> Tensor:
        return coefficients[:, 1:].view(-1, self._length, self.base.shape[0])

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        places = self._data.places
        y = self._scale(self._outputs.index_select(0, places).view(*x.shape[:2], -1))
        overlaps = self._overlaps.index_select(0, places).view(*x.shape[:2], -1)
        return add_each_matmul(y, overlaps, self._by_sample(self.coefficients))

    def _add_to(self, coefficients: Tensor, products: Products) -> None:
        for factor, left, _ in products:
            add_to_rows(self._by_sample(coefficients), self._data.positions, spread(left, len(coefficients)), factor)

    def _add_products(self, weights: Tensor) -> Tensor:
        left = self._by_sample(self.coefficients)
        for rows, size, places in self._data.runs(self.rows):
            samples = self._samples[places].view(rows.stop - rows.start, size, -1)
            add_each_matmul(weights[rows], left[rows, :size].mT, samples)
        return weights

    def _all_products(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        left = self._by_sample(self.coefficients) * factors[:, None, None]
        parts = [left[rows, :size].flatten(0, 1) for rows, size, _ in self._data.runs()]
        return parts[0] if len(parts) == 1 else torch.cat(parts), self._samples


def product(x: Tensor, weight: Tensor | LowRank, transposed: bool, bias: Tensor | None) -> Tensor:
    """Each client's ``x @ weight + bias``, or with ``weight.T``. A bias is ``[clients, columns]``."""
    if not isinstance(weight, Tensor):
        y = weight.multiply(x, transposed)
    elif weight.shape[0] == 1:
        common = bias[0] if bias is not None and bias.shape[0] == 1 else None
        y = matmul(x.flatten(0, 1), weight[0].mT if transposed else weight[0], common).unflatten(0, x.shape[:2])
        return y if bias is None or common is not None else y + bias[:, None]
    else:
        return each_matmul(spread(x, weight.shape[0]), weight.mT if transposed else weight, bias)
    return y if bias is None else y.add_(bias.unsqueeze(1))
