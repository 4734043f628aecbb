"""What a partition is given, and what it gives back."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from fling.dataset.draws import shuffled_groups
from fling.dataset.shard import labels_of, some_targets
from fling.utils.errors import ConfigError, DataError
from fling.utils.losses import IGNORED
from fling.utils.options import Count, Positive
from fling.utils.streams import derive, numpy_stream


def _zero(value: int) -> int:
    if value:
        raise ValueError('this partition hands out every sample, so this should be left out or 0')
    return value


Samples = Annotated[Count, Field(le=10**8)]
"""How many a client holds; 0 shares out everything."""
Size = Samples | None
"""``Samples``, or ``None`` for the default: 500 to train on and 100 to test on, or fewer where those would repeat."""
Concentration = Annotated[Positive, Field(le=10**15)]
"""The alpha of a Dirichlet distribution. Far beyond this, its draws overflow."""
Everything = Annotated[Count, AfterValidator(_zero)]
"""The ``train_num`` of a partition that sets the sizes itself."""


class Pool:
    """The ``size`` samples of one split, to be divided over ``clients``."""

    def __init__(self, dataset: Any, clients: int, seed: int, train: bool, private: bool = False) -> None:
        self.dataset, self.clients, self.seed, self.train = dataset, clients, seed, train
        self.private = private
        """Whether one owner's samples may have no bearing on what another holds."""
        self.default_size = 500 if train else 100
        self.size = len(dataset)
        self.key = derive(seed, 'partition', int(train))
        self.rng = numpy_stream(self.key)

    @functools.cached_property
    def _targets(self) -> np.ndarray:
        return labels_of(self.dataset)

    @functools.cached_property
    def has_classes(self) -> bool:
        """Whether each sample's target is a single class."""
        first = some_targets(self.dataset, 1)
        return first.size <= 1 and self._targets.dtype.kind == 'i' and self._targets.size == self.size

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Each sample's class, or -100 for none. Data without classes, such as regression, counts as a single class."""
        if not self.has_classes:
            return np.zeros(self.size, np.int64)
        labels = self._targets.reshape(-1)
        if labels.min(initial=0) < 0 and len(wrong := labels[(labels < 0) & (labels != IGNORED)]):
            raise DataError(f"data.dataset: classes are numbered from 0, but a 'class_id' is {wrong.min()}")
        return labels

    def stock(self, classes: np.ndarray) -> np.ndarray:
        """How many samples each of those ascending classes has."""
        return np.bincount(self.labels - IGNORED, minlength=classes[-1] + 1 - IGNORED)[classes - IGNORED]

    def each(self, asked: int | None, stock: int, clients: int) -> int:
        """The size of so many clients that draw on ``stock`` samples; 0 shares those out.

        Test samples that are fewer than the clients are reused, since most clients would otherwise have no score.
        """
        if asked is not None:
            return asked
        enough = self.default_size * clients <= stock
        return self.default_size if enough or (not self.train and stock < clients) else 0

    def classes(self) -> np.ndarray:
        """The classes that occur, for a partition that makes no sense without any."""
        if not self.has_classes or self.labels.min(initial=0) == IGNORED:
            found = 'some targets are -100' if self.has_classes else 'the targets are numbers, rows, masks or sequences'
            raise ConfigError(
                f'data.sample_method.name: this partition needs one class for each sample, but {found}; '
                'choose iid, uniform, quantity or natural'
            )
        return np.unique(self.labels)

    def grouped(self, groups: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The samples sorted by group, in random order within each; where each wanted group starts; and its size."""
        order = shuffled_groups(self.key, groups)[0] if self.private else self.rng.permutation(self.size)
        shuffled = groups[order]
        ranks = np.argsort(shuffled, kind='stable')
        ranked = shuffled[ranks]
        starts = np.searchsorted(ranked, wanted)
        return order[ranks], starts, np.searchsorted(ranked, wanted, side='right') - starts


class Plan(ABC):
    """Who holds what in one split. It keeps no reference to the dataset."""

    sizes: np.ndarray
    distinct: int
    """How many different samples the clients hold together."""

    @abstractmethod
    def indices(self, client: int) -> np.ndarray:
        """The client's samples, as a new int64 array."""

    @abstractmethod
    def arrays(self) -> list[np.ndarray]:
        """Integer arrays that, with the config, determine the plan."""

    def for_test(self, pool: Pool) -> 'Plan':
        """The plan for the test split that gives each client the class mix it has here."""
        raise NotImplementedError


def equal_sizes(total: int, clients: int, each: int) -> np.ndarray:
    """``each`` samples a client, or if that is 0, ``total`` shared out as evenly as can be."""
    each, extra = (each, 0) if each and total else divmod(total, clients)
    return each + (np.arange(clients) < extra) if extra else np.broadcast_to(np.int64(each), clients)


def apportion(weights: np.ndarray, totals: np.ndarray | int, offsets: np.ndarray | float) -> np.ndarray:
    """Whole numbers in proportion to ``weights`` (last axis) that add up to ``totals``; zeros if all weights are.

    Systematic sampling: with ``offsets`` uniform on [0, 1), each number is its exact share rounded down or up,
    without bias, so no position collects the leftovers.
    """
    totals = np.asarray(totals)[..., None]
    edges = weights.cumsum(-1, dtype=np.float64)
    edges /= np.maximum(edges[..., -1:], np.finfo(np.float64).smallest_subnormal)
    counts = np.minimum((edges * totals + np.asarray(offsets)[..., None]).astype(np.int64), totals)
    counts[..., 1:] -= counts[..., :-1].copy()
    return counts


def runs(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """``arange(start, start + size)`` for each start and size, end to end."""
    return (starts + sizes - sizes.cumsum()).repeat(sizes) + np.arange(sizes.sum())


def stride(key: int, modulus: int) -> int:
    """A random step that visits every position of a cycle whose length divides ``modulus``."""
    step = key % 2**30 + 1
    while math.gcd(step, modulus) != 1:
        step += 1
    return step
