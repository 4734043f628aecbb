"""Dividing a dataset over the clients."""

import hashlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fling.dataset.loading import get_dataset
from fling.dataset.partitions import Listed, Plan, Pool
from fling.dataset.shard import Shard
from fling.dataset.transforms import check_transforms
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, Count, check, signature_options
from fling.utils.registry_utils import DATASET_REGISTRY, PARTITION_REGISTRY

_WHERE = 'data.sample_method'
_last_training_plan: dict[str, Plan] = {}


class _Shared(BaseOptions):
    name: str = 'iid'
    seed: Count | None = None
    """The partition's own seed; by default the run's."""


def _check_method(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | str | None):
        raise ConfigError(f"{_WHERE}: should be a dict such as dict(name='iid'), not {given!r}")
    options = {'name': given} if isinstance(given, str) else dict(given or {})
    shared = check(_Shared, {key: options.pop(key) for key in ('name', 'seed') if key in options}, _WHERE)
    schema = signature_options(PARTITION_REGISTRY.get(shared['name'], f'{_WHERE}.name'), 1)
    return {**shared, **check(schema, options, _WHERE, also=shared)}


def check_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """``data`` with ``sample_method`` and ``transforms`` checked and complete. No data is loaded.

    The dataset's default transforms are written out, so the order of the keys of ``transforms`` matters.
    """
    factory = DATASET_REGISTRY.get(data['dataset'], 'data.dataset') if data.get('dataset') else None
    return {
        **data,
        'sample_method': _check_method(data.get('sample_method')),
        'transforms': check_transforms(data.get('transforms'), getattr(factory, 'default_augmentation', None)),
    }


class Partition(Sequence[Shard]):
    """One shard for each client, made when it is asked for."""

    def __init__(self, pool: Pool, plan: Plan, method: Mapping[str, Any]) -> None:
        self.dataset, self._pool, self._plan, self._method = pool.dataset, pool, plan, method

    def __len__(self) -> int:
        return self._pool.clients

    def __getitem__(self, client: Any) -> Any:
        if isinstance(client, slice):
            return [self[each] for each in range(len(self))[client]]
        return Shard(self.dataset, self._plan.indices(range(len(self))[operator.index(client)]), self._pool.train)

    def __iter__(self) -> Iterator[Shard]:
        dataset, indices, train = self.dataset, self._plan.indices, self._pool.train
        return (Shard(dataset, indices(client), train) for client in range(len(self)))

    @property
    def sizes(self) -> np.ndarray:
        """Every client's number of samples."""
        return self._plan.sizes

    def size(self, client: int) -> int:
        return int(self._plan.sizes[client])

    def label_counts(self, ids: Iterable[int] | None = None) -> np.ndarray:
        """``[len(ids), classes]``: how many samples of each class those clients hold; by default all clients."""
        labels = self._pool.labels
        named = getattr(self.dataset, 'class_names', None)
        classes = max(int(labels.max(initial=0)) + 1, 0 if named is None or not self._pool.has_classes else len(named))
        ids = range(len(self)) if ids is None else ids
        rows = [np.bincount(labels[self[client].indices], minlength=classes) for client in ids]
        return np.array(rows, dtype=np.int64).reshape(-1, classes)

    def fingerprint(self) -> str:
        """A short hash that two runs share if their clients hold the same samples."""
        digest = hashlib.sha256(json.dumps([self._method, len(self), self._pool.size], default=repr).encode())
        for array in self._plan.arrays():
            digest.update(np.ascontiguousarray(array, dtype='<i8').tobytes())
        return digest.hexdigest()[:16]

    def summary(self) -> str:
        """One line for the log."""
        sizes, distinct = self.sizes, self._plan.distinct
        low, high, total = int(sizes.min()), int(sizes.max()), int(sizes.sum())
        each = f'{low:,}' if low == high else f'{low:,} to {high:,}'
        overlap = (
            f'overlap {1 - distinct / total:.1%} ({total - distinct:,} repeats)' if total > distinct else 'no overlap'
        )
        empty = f'; {len(self) - np.count_nonzero(sizes):,} clients have none' if low == 0 else ''
        return (
            f'{"Training" if self._pool.train else "Test"} data, {self._method["name"]}: {len(self):,} clients with '
            f'{each} samples each, using {distinct:,} of {self._pool.size:,}; {overlap}{empty}.'
        )


def _training_plan(pool: Pool, method: Mapping[str, Any]) -> Plan:
    options = {key: value for key, value in method.items() if key not in _Shared.model_fields}
    plan = PARTITION_REGISTRY.build(method['name'], pool, **options)
    if not isinstance(plan, Plan):
        plan = Listed.of(pool, plan, options.get('test_num', 0))
    if not plan.sizes.all():
        raise ConfigError(
            f'{_WHERE}: client {plan.sizes.argmin()} would get none of the {pool.size:,} training samples; '
            f'lower client.client_num from {pool.clients:,}'
        )
    return plan


def data_sampling(dataset: Any, args: Any, seed: int, train: bool = True) -> Partition:
    """Divide ``dataset`` over the clients as ``args.data.sample_method`` says.

    Test shards follow the training shards: those last made from the same config and seed, or else new ones.
    """
    method = _check_method(args['data'].get('sample_method'))
    if method['seed'] is None:
        method['seed'] = int(seed)
    clients = args['client']['client_num']
    pool = Pool(dataset, clients, method['seed'], train)
    key = json.dumps([args['data'], method, clients], default=repr)
    plan = None if train else _last_training_plan.get(key)
    if plan is None:
        plan = _training_plan(pool if train else Pool(get_dataset(args, True), clients, pool.seed, True), method)
        _last_training_plan.clear()
        _last_training_plan[key] = plan
    return Partition(pool, plan if train else plan.for_test(pool), method)
