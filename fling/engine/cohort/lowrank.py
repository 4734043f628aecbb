"""A linear layer's weights after a little SGD, without ever writing the matrices.

The layer's gradient is a sum of one outer product per sample, and SGD only adds multiples of gradients and of the
weights. So a client's matrix is ``(1 + d) * base`` plus a few outer products, where ``base`` is the common start. All
clients then share one large product with ``base``, and their weighted sum is one product too. This is the same
arithmetic in another order: nothing is approximated.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fling.engine.cohort.linear import Implicit, add_each_matmul, add_to_rows, each_matmul
from fling.engine.cohort.program import Program
from fling.engine.cohort.rules import spread
from fling.engine.cohort.schedule import Resident, repeats_its_samples
from fling.engine.job import Job
from fling.engine.kernels.linear import matmul
from fling.engine.oversight import Unsupported
from fling.engine.trees import Columns

Products = Sequence[tuple[float, Tensor, Tensor]]
"""``(c, left, right)`` stands for each client's ``c * left.T @ right``."""

_MIN_ENTRIES = 2**14
_MEMORY_PASS = 3
"""The cost of reading a client's own entry, in multiply-adds."""


class LowRank(Implicit):
    """The optimizer treats ``coefficients`` as the weights. The first of each client is ``d``."""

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
    def _add_to(self, coefficients: Tensor, products: Products) -> None: ...

    @abstractmethod
    def _add_products(self, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def _all_products(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The two sides of every client's outer products, as rows; the left ones times their client's factor."""


class History(LowRank):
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


class Span(LowRank):
    """For a layer that reads the samples themselves: the products are ``outer(a[i], sample i)``, one for each sample.

    The samples' products with ``base`` and with each other are computed once, however many epochs follow. A step looks
    them up for the batch that ``resident`` has just served.
    """

    def __init__(self, base: Tensor, resident: Resident) -> None:
        self._resident, self._length = resident, max(resident.sizes)
        super().__init__(base, len(resident.sizes), self._length * base.shape[0])
        self._samples = resident.inputs.flatten(1)
        self._outputs = matmul(self._samples, base.mT)
        self._overlaps = base.new_zeros(len(self._samples), self._length)
        for rows, size, places in resident.runs():
            samples = self._samples[places].view(rows.stop - rows.start, size, -1)
            self._overlaps[places, :size] = each_matmul(samples, samples.mT).flatten(0, 1)

    def _by_sample(self, coefficients: Tensor) -> Tensor:
        return coefficients[:, 1:].view(-1, self._length, self.base.shape[0])

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        places = self._resident.places
        y = self._scale(self._outputs.index_select(0, places).view(*x.shape[:2], -1))
        overlaps = self._overlaps.index_select(0, places).view(*x.shape[:2], -1)
        return add_each_matmul(y, overlaps, self._by_sample(self.coefficients))

    def _add_to(self, coefficients: Tensor, products: Products) -> None:
        for factor, left, _ in products:
            add_to_rows(
                self._by_sample(coefficients), self._resident.positions, spread(left, len(coefficients)), factor
            )

    def _add_products(self, weights: Tensor) -> Tensor:
        left = self._by_sample(self.coefficients)
        for rows, size, places in self._resident.runs(self.rows):
            add_each_matmul(
                weights[rows], left[rows, :size].mT, self._samples[places].view(rows.stop - rows.start, size, -1)
            )
        return weights

    def _all_products(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        left = self._by_sample(self.coefficients) * factors[:, None, None]
        parts = [left[rows, :size].flatten(0, 1) for rows, size, _ in self._resident.runs()]
        return parts[0] if len(parts) == 1 else torch.cat(parts), self._samples


class Form(NamedTuple):
    kind: type[LowRank] | None
    """``None`` for the matrices themselves."""
    rank: int
    entries: int
    """What a step reads of one client's."""


def best_form(program: Program, name: str, job: Job, columns: Columns, buffers: int) -> Form:
    """The cheapest way to hold a trained weight, for clients that are no larger than ``job``'s.

    A low-rank form needs clients that start alike, and a gradient whose other terms are multiples of that start.
    Costs are per sample. Each of the optimizer's ``buffers`` takes about two more passes over what it updates.
    """
    start, uses = job.weights[name], program.multiplications.get(name)
    entries = start.numel()
    dense = Form(None, 0, entries * (1 + buffers))
    if not uses or job.after_epoch or entries < _MIN_ENTRIES:
        return dense
    for path in (('weights', name), *(path for _, path in program.terms[name].others)):
        if len(columns.get(path, ())) != 1 or columns[path][0] is not start:
            return dense
    (outputs, inputs), samples = start.shape, len(job.feed.dataset)
    rank = math.ceil(program.products_per_sample(name)) * samples * job.epochs
    reading = _MEMORY_PASS / min(samples, job.feed.batch_size)
    small = 1 + reading
    history = Form(History, rank, rank * (outputs + inputs))
    costs = {
        dense: entries * ((uses + 1) * small + 2 * buffers * reading),
        history: entries * (uses + 1) + uses * history.entries / 2 * small,
    }
    if name in program.reading_samples and job.second_feed is None and repeats_its_samples(job.feed):
        once = 2 * entries + 1.5 * samples * inputs
        span = Form(Span, samples, samples * outputs * (2 + buffers))
        costs[span] = once / job.epochs + samples * outputs * (uses * small + (2 + 2 * buffers) * reading)
    return min(costs, key=costs.__getitem__)
