"""Rules that withstand some arbitrary updates. They must see all updates at once, so they keep one copy of each."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fling.aggregation.base import Aggregator
from fling.aggregation.flat import Layout, counters
from fling.aggregation.matrix import Matrix
from fling.utils.errors import ConfigError, DivergedError
from fling.utils.options import Count, NonNegative, Positive, PositiveInt
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.weights import Weights

SLAB_ROWS = 64
SLAB_ENTRIES = 2**22
"""Room for updates is made a slab at a time, within both limits unless one update is larger."""
STEPS_A_WAIT = 8
"""How many steps of the geometric median a GPU takes before the host asks whether they have converged."""
LARGEST_ENTRY = 1e140
"""Beyond this a float64 entry is as bad as infinity, since distances would overflow."""


class RobustRule(Aggregator):
    """Collects updates as vectors for ``combine``.

    An update with NaN or infinity is known to be bad: it is left out whole, and uses up one of the bad updates that the
    rule tolerates. After ``finish``, ``rejected`` is the number of those.
    """

    tolerates_bad_values = True

    def __init__(self) -> None:
        self.begin()

    def check_count(self, count: int) -> None:
        """Raise a ``ConfigError`` if the rule, as configured, cannot do its job on ``count`` updates."""

    @abstractmethod
    def combine(self, rows: Matrix, weights: list[float], count: int) -> Tensor:
        """One vector from the finite updates ``rows``, out of ``count`` that were sent."""

    def begin(self) -> None:
        self.rejected = 0
        self._slabs: list[Tensor] = []
        self._free = 0
        self._weights: list[float] = []
        self._counters: list[dict[str, Tensor]] = []

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        if not self._weights:
            self._names, self._layout = dict.fromkeys(tensors), Layout.of(tensors)
            self._counter_names = list(counters(tensors))
        if odd := self._names.keys() ^ tensors:
            raise ValueError(f'{type(self).__name__} needs the same tensors from all clients; some lack {min(odd)}')
        if not self._free:
            self._free = max(1, min(SLAB_ROWS, SLAB_ENTRIES // max(1, sum(self._layout.sizes))))
            self._slabs.append(self._layout.empty(self._free))
        self._layout.flatten(tensors, out=self._slabs[-1][-self._free])
        self._free -= 1
        self._weights.append(weight)
        self._counters.append({name: tensors[name].clone() for name in self._counter_names})

    def finish(self) -> Weights:
        count = len(self._weights)
        if count == 0:
            raise ValueError('cannot aggregate: no update was added')
        rows = Matrix([*self._slabs[:-1], self._slabs[-1][: -self._free or None]])
        good = [size < LARGEST_ENTRY for size in rows.largest_entries().tolist()]  # The one wait for a GPU.
        self.rejected = count - sum(good)
        if self.rejected == count:
            raise DivergedError(f'all {count} updates hold NaN or infinity; try a lower learning rate')
        self.check_count(count)
        rows = rows.only(good) if self.rejected else rows
        weights, counted = list(itertools.compress(self._weights, good)), itertools.compress(self._counters, good)
        vector = self.combine(rows, weights, count) if sum(self._layout.sizes) else torch.empty(0)
        largest = functools.reduce(lambda a, b: {name: torch.maximum(a[name], b[name]) for name in a}, counted)
        return (self._layout.unflatten(vector) | largest).only(self._names)


@AGGREGATOR_REGISTRY.register('median')
class Median(RobustRule):
    """The coordinate-wise median, unweighted (Yin et al., arXiv 1803.01498); for even m, the middle two's mean."""

    def combine(self, rows: Matrix, weights: list[float], count: int) -> Tensor:
        return rows.middle_mean((len(rows) - 1) // 2)


@AGGREGATOR_REGISTRY.register('trimmed_mean')
class TrimmedMean(RobustRule):
    """For each coordinate, the unweighted mean without the floor(beta m) lowest and highest (arXiv 1803.01498)."""

    def __init__(self, beta: Annotated[NonNegative, Field(lt=0.5)] = 0.2) -> None:
        super().__init__()
        self.beta = beta

    def _cut(self, count: int) -> int:
        return min(math.floor(round(self.beta * count, 9)), (count - 1) // 2)  # 0.29 * 100 is 28.999...

    def check_count(self, count: int) -> None:
        if self.beta > 0 and self._cut(count) == 0:
            raise ConfigError(
                f'trimmed_mean with beta={self.beta:g} trims nothing from {count} updates; raise beta, or have '
                f'at least {max(math.ceil(round(1 / self.beta, 9)), 3)} clients take part in a round'
            )

    def combine(self, rows: Matrix, weights: list[float], count: int) -> Tensor:
        return rows.middle_mean(max(self._cut(count) - (count - len(rows)), 0))


@AGGREGATOR_REGISTRY.register('multi_krum')
class MultiKrum(RobustRule):
    """The unweighted mean of the ``k`` updates nearest to their m - f - 2 neighbours (arXiv 1703.02757).

    An update's score is the sum of those squared distances; ties go to the one added first. ``f`` is the number of bad
    updates to tolerate among the m of a round, and ``k`` defaults to m - f. In a config, ``f`` defaults to what
    ``client.faults`` calls for.
    """

    def __init__(self, f: Count = 1, k: PositiveInt | None = None) -> None:
        super().__init__()
        self.f, self.k = f, k

    def check_count(self, count: int) -> None:
        if count < 2 * self.f + 3:
            raise ConfigError(
                f'Krum with f={self.f} needs at least {2 * self.f + 3} updates a round, not {count}; '
                'lower f, or have more clients take part'
            )
        if self.k is not None and self.k > count:
            raise ConfigError(f'multi_krum cannot choose k={self.k} of {count} updates; lower k')

    def combine(self, rows: Matrix, weights: list[float], count: int) -> Tensor:
        distances = rows.squared_distances()
        nearest = distances.sort(1).values[:, 1 : count - self.f - 1]  # Column 0 is the update itself.
        chosen = nearest.sum(1).argsort(stable=True)[: self.k or count - self.f]
        return rows.blend(distances.new_zeros(len(rows)).index_fill_(0, chosen, 1)).div_(len(chosen))


@AGGREGATOR_REGISTRY.register('krum')
class Krum(MultiKrum):
    """The one update nearest to its m - f - 2 neighbours (Blanchard et al., arXiv 1703.02757)."""

    def __init__(self, f: Count = 1) -> None:
        super().__init__(f, k=1)


@AGGREGATOR_REGISTRY.register('geometric_median')
class GeometricMedian(RobustRule):
    """The x that minimises sum(p_i ||x - D_i||), by the smoothed Weiszfeld iteration (RFA, arXiv 1912.13445).

    From the weighted mean, repeat b_i = p_i / max(nu, ||x - D_i||) and x = sum(b_i D_i) / sum(b_i), until the norm of
    the objective's gradient is below ``tolerance``. The authors stop after 4 iterations, or when the objective barely
    changes; but one huge update dominates both the start and the objective, and would then drag the result with it.
    ``weighted=False`` makes all p_i equal, for clients that may lie about their size.
    """

    def __init__(
        self,
        iterations: Count = 300,
        nu: Annotated[Positive, Field(ge=1e-100)] = 1e-5,
        tolerance: NonNegative = 1e-5,
        weighted: bool = True,
    ) -> None:
        super().__init__()
        self.iterations, self.nu, self.tolerance, self.weighted = iterations, nu, tolerance, weighted

    def combine(self, rows: Matrix, weights: list[float], count: int) -> Tensor:
        shares = torch.tensor(weights if self.weighted else [1.0] * len(rows), dtype=torch.float64, device='cpu')
        if shares.sum() == 0:
            raise ValueError('cannot take a geometric median: the total weight is zero')
        mix = shares = (shares / shares.sum()).to(self._layout.device, non_blocking=True)
        point, distances = rows.blend_and_distances(mix)
        settled = shares.new_zeros((), dtype=torch.bool)
        for step in range(1, self.iterations + 1):
            pulls = shares / distances.clamp_min_(self.nu)
            total = pulls.sum()
            mix = torch.where(settled, mix, pulls.div_(total))  # Steps past the end repeat the last one.
            previous, (point, distances) = point, rows.blend_and_distances(mix)
            settled = previous.sub_(point).dot(previous).sqrt_().mul_(total) <= self.tolerance
            if (settled.is_cpu or step % STEPS_A_WAIT == 0) and settled:
                break
        return point
