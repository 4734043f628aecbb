"""Partitions without label skew."""

import numpy as np

from fling.dataset.draws import child
from fling.dataset.partitions.pool import Plan, Pool, Size, equal_sizes, stride
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import PARTITION_REGISTRY


class Dealt(Plan):
    """Clients take turns at a shuffled deck. Each further lap walks the deck with a step of its own."""

    def __init__(self, deck: np.ndarray, clients: int, each: int, key: int) -> None:
        self.deck, self.key = deck, key
        self.sizes = equal_sizes(len(deck), clients, each)
        self.smallest = int(self.sizes[-1])
        total = int(self.sizes.sum())
        self.larger = total - self.smallest * clients
        self.distinct = min(total, len(deck))

    def indices(self, client: int) -> np.ndarray:
        start, count = client * self.smallest + min(client, self.larger), len(self.deck)
        end = start + self.smallest + (client < self.larger)
        if end <= count:
            return self.deck[start:end].copy()
        lap, first = divmod(start, count)
        key = child(self.key, lap)
        step, shift = (stride(key, count), key >> 32) if lap else (1, 0)
        first = shift + first * step
        return self.deck[np.arange(first, first + (end - start) * step, step) % count]

    def arrays(self) -> list[np.ndarray]:
        return [self.deck]


class _Iid(Dealt):
    def __init__(self, pool: Pool, asked: int | None, test_num: int | None, reuse: bool) -> None:
        each = pool.each(asked, pool.size, pool.clients) if reuse or pool.size >= pool.clients else asked or 0
        if not reuse and pool.size and each * pool.clients > pool.size:
            raise ConfigError(
                f'data.sample_method.{"train_num" if pool.train else "test_num"}: {pool.clients:,} clients x {each:,} '
                f"is more than the {pool.size:,} samples there are; lower it, or use name='iid' to reuse samples"
            )
        super().__init__(pool.rng.permutation(pool.size), pool.clients, each, pool.key)
        self.test_num, self.reuse = test_num, reuse

    def for_test(self, pool: Pool) -> Plan:
        return _Iid(pool, self.test_num, 0, self.reuse)


@PARTITION_REGISTRY.register('iid')
def iid(pool: Pool, train_num: Size = None, test_num: Size = None) -> Plan:
    """Random samples for every client; one is reused only when the sizes asked for need more than there are."""
    return _Iid(pool, train_num, test_num, reuse=True)


@PARTITION_REGISTRY.register('uniform')
def uniform(pool: Pool, train_num: Size = None, test_num: Size = None) -> Plan:
    """Random, disjoint samples for every client; it refuses sizes that would need reuse."""
    return _Iid(pool, train_num, test_num, reuse=False)
