"""Reading any map-style dataset, one sample at a time."""

import contextlib
import copy
import gc
import random
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fling.dataset.transforms.chain import random_transforms
from fling.utils.console import notice
from fling.utils.errors import DataError
from fling.utils.pickling import Codec
from fling.utils.streams import seeded

Batch = dict[str, Any]
Fact = TypeVar('Fact')

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_OTHER_SEEDS = 24
_SEQUENCES, _MAPPINGS, _NUMBERS = (tuple, list), (dict, Mapping), (int, float, np.ndarray, np.number)

_unsteady: weakref.WeakSet[type] = weakref.WeakSet()


class _NotASample(DataError):
    """An item that fling cannot batch."""


def remember(dataset: Any, name: str, find: Callable[[], Fact]) -> Fact:
    """Work out a fact about a dataset once. It is kept on the dataset, so it travels to the workers with it."""
    store, key = getattr(dataset, '__dict__', {}), f'_fling_{name}'
    if key not in store:
        store[key] = find()
    return store[key]


def as_sample(item: Any) -> Mapping[str, Any]:
    """A dataset's item as ``{'input', 'class_id', ...}``; a pair stands for those two."""
    if isinstance(item, _SEQUENCES) and len(item) == 2:
        return {'input': item[0], 'class_id': item[1]}
    if isinstance(item, _MAPPINGS) and 'input' in item and 'class_id' in item:
        return item
    found = f'the keys {list(item)}' if isinstance(item, Mapping) else f'a {type(item).__name__}'
    raise _NotASample(f"data.dataset: __getitem__ should return {{'input': ..., 'class_id': ...}}, but gave {found}")


def peek(dataset: Any, rows: Iterable[int], pick: Callable[[Mapping[str, Any]], Fact]) -> list[Fact]:
    """``pick`` of some samples, without random transforms and without disturbing the global generators."""
    with seeded(0, 'peek'), random_transforms(False):
        return [pick(as_sample(dataset[int(row)])) for row in rows]


def _map_values(change: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        changed = copy.copy(item)
        changed.update({name: _map_values(change, value) for name, value in item.items()})
        return changed
    if isinstance(item, tuple | list):
        values = [_map_values(change, value) for value in item]
        return getattr(item, '_make', type(item))(values)
    return change(item)


def own_copy(item: Any) -> Any:
    """A dataset's item that shares no memory with the dataset."""
    return _map_values(lambda value: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value), item)


def content(item: Any) -> Any:
    """Equal for items that have the same bits."""
    return _map_values(lambda value: Codec().dumps(value), item)


def needs_gradient(item: Any) -> bool:
    flags: list[bool] = []
    _map_values(lambda value: flags.append(isinstance(value, Tensor) and value.requires_grad), item)
    return any(flags)


def parts_of(dataset: Any, kinds: tuple[type, ...]) -> list[Any]:
    """The objects of those kinds within a few references of it. Of a long list or dict, only the ends count."""
    found, layer = {id(dataset): dataset}, [dataset]
    for _ in range(12):
        inner = (each for part in layer for each in _referents(part))
        new = {id(part): part for part in inner if not isinstance(part, type | types.ModuleType | types.FunctionType)}
        layer = [found.setdefault(key, part) for key, part in new.items() if key not in found]
    return [part for part in found.values() if isinstance(part, kinds)]


def _referents(part: Any) -> list[Any]:
    held = gc.get_referents(part)
    return held if len(held) < 1000 else [held[0], held[-1]]


def outline(dataset: Any, other_seeds: int = 0) -> tuple[int, bool]:
    """How many numbers the first sample holds, and whether its target is a value rather than a class."""

    def find() -> tuple[int, bool]:
        first = _first_sample(dataset, other_seeds)
        values = sum(int(np.prod(getattr(value, 'shape', 1))) for value in first.values())
        return max(1, values), isinstance(first['class_id'], float | np.floating)

    return remember(dataset, 'outline', find)


def refuse_writing(dataset: Any) -> None:
    """Find a dataset that reading changes, if only now and then, as a random transform that works in place does."""
    with contextlib.suppress(_NotASample):  # Clients that do their own batching may take any item.
        outline(dataset, 0 if parts_of(dataset, GENERATORS) else _OTHER_SEEDS)


def _first_sample(dataset: Any, other_seeds: int) -> Mapping[str, Any]:
    """It is read twice from one seed, with random reads in between, to find a dataset that reading changes.

    Each process would change its copy differently. Filling a cache is a write too, but leaves the sample as it was.
    """

    def bits(sample: Mapping[str, Any]) -> Any:
        return content([sample['input'], sample['class_id']])

    ((first, before),) = peek(dataset, [0], lambda sample: (sample, bits(sample)))
    stores = parts_of(dataset, (Tensor, np.ndarray)) if other_seeds else []
    kept = _first_rows(stores)
    for seed in range(other_seeds if stores else 0):
        with seeded(seed, 'other reads'):
            dataset[0]
    (again,), name = peek(dataset, [0], bits), type(dataset).__name__
    if bits(first) != before or (again != before and _first_rows(stores) != kept):
        raise self_write(dataset)
    if again != before and type(dataset) not in _unsteady:
        _unsteady.add(type(dataset))
        notice(
            f'{name}.__getitem__ gives two results from one seed, so reruns may differ. Draw from the global '
            'generators of Python, NumPy or torch, and do not write into data that it keeps.'
        )
    return first


def self_write(dataset: Any) -> DataError:
    return DataError(
        f'data.dataset: {type(dataset).__name__}.__getitem__ writes into data that it keeps, so each reading changes '
        'it; work on a copy, as in x = x / 255 rather than x /= 255, and give no transform inplace=True'
    )


def _first_rows(stores: list[Any]) -> Any:
    return content([store[:1] for store in stores if store.ndim and not getattr(store, 'is_sparse', False)])


def _column(name: str, values: list[Any]) -> Any:
    """One key's values as a batch. Tensors, arrays and numbers of one shape take a shorter way than torch's."""
    first = values[0]
    try:
        if isinstance(first, Tensor):
            return torch.stack(values)
        if isinstance(first, _NUMBERS):
            return torch.from_numpy(np.array(values))
    except (RuntimeError, TypeError, ValueError):
        pass
    try:
        return default_collate(values)
    except (RuntimeError, TypeError) as error:
        raise DataError(f'data.dataset: cannot batch the {name!r} of its samples: {error}') from None


def collate(items: list[Any], device: torch.device, dtype: torch.dtype, regression: bool) -> Batch:
    """The items as one batch, in new memory. ``regression`` keeps targets floating where all happen to be whole."""
    first = as_sample(items[0])
    samples = items if first is items[0] else [as_sample(item) for item in items]
    batch = {}
    for name in first:
        try:
            value = _column(name, [sample[name] for sample in samples])
        except KeyError:
            raise DataError(f'data.dataset: only some of its samples have the key {name!r}') from None
        if isinstance(value, Tensor):
            if name == 'class_id':
                wanted = dtype if regression or value.is_floating_point() else torch.int64
            else:
                wanted = dtype if name == 'input' and value.is_floating_point() else value.dtype
            value = value if value.dtype is wanted and value.device == device else value.to(device, wanted)
        batch[name] = value
    return batch
