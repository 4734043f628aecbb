"""The items of any map-style dataset as samples: dicts of ``input``, ``class_id`` (the target) and any other keys."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from fling.dataset.transforms.chain import random_transforms
from fling.utils.errors import DataError
from fling.utils.losses import IGNORED
from fling.utils.pickling import Codec
from fling.utils.streams import seeded

Batch = dict[str, Any]
Fact = TypeVar('Fact')

FORMAT_KEYS = ('input_key', 'target_key', 'pad_value')
_TARGETS = ('class_id', 'label', 'labels', 'target', 'targets', 'y')
_INPUTS = ('input', 'inputs', 'x', 'img', 'image', 'features')
_HUB_INPUTS = ('input_ids', 'pixel_values', 'input_values', 'input_features')
_HUB_COMPANIONS = ('attention_mask', 'pixel_mask', 'token_type_ids', 'position_ids', 'decoder_input_ids')
_SEQUENCES, _MAPPINGS = (tuple, list), (dict, Mapping)


class CausalSample(dict):
    """A sample whose tokens are their own target. A causal language model cannot see padding that follows them."""


class Format(NamedTuple):
    """What the config and the dataset say about how its items are read and batched."""

    input_key: Any = None
    target_key: Any = None
    pad_value: float | None = None
    causal: bool = False
    collate: Callable[[list[Any]], Any] | None = None


def remember(dataset: Any, name: str, find: Callable[[], Fact]) -> Fact:
    """Work out a fact about a dataset once. It is kept on the dataset, so it travels to the workers with it."""
    store, key = getattr(dataset, '__dict__', {}), f'_fling_{name}'
    if key not in store:
        store[key] = find()
    return store[key]


def recall(dataset: Any, name: str) -> Any:
    """What ``remember`` has kept under that name, or ``None``."""
    return getattr(dataset, '__dict__', {}).get(f'_fling_{name}')


def with_format(dataset: Any, data: Mapping[str, Any]) -> Any:
    """The dataset, with the config's ``data.input_key``, ``target_key`` and ``pad_value`` noted on it."""
    given: dict[str, Any] = {key: data.get(key) for key in FORMAT_KEYS} | {'causal': data.get('task') == 'causal_lm'}
    if not hasattr(dataset, '__dict__') and Format(**given) != Format():
        dataset = Subset(dataset, range(len(dataset)))  # A list takes no note.
    getattr(dataset, '__dict__', {})['_fling_format'] = given
    return dataset


def format_of(dataset: Any) -> Format:
    """A shard, a ``Subset``, a ``ConcatDataset`` and a wrapper of a shard have the format of what they hold."""
    members = getattr(dataset, '__dict__', {})
    if isinstance(dataset, ConcatDataset):
        inner = dataset.datasets
    else:
        inner = [members['dataset']] if _is_view(dataset) else list(filter(_is_view, members.values()))[:1]
    first, *others = list(map(format_of, inner)) or [Format()]
    found = first._replace(**recall(dataset, 'format') or {})
    if callable(collate := getattr(dataset, 'collate', None)):
        return found._replace(collate=collate)
    if any((other.collate is None) != (first.collate is None) for other in others):
        raise DataError('data.dataset: only some parts of this ConcatDataset have a collate method; give it its own')
    return found


def _is_view(dataset: Any) -> bool:
    members = getattr(dataset, '__dict__', {})
    return 'dataset' in members and 'indices' in members


def as_sample(item: Any, form: Format = Format()) -> Mapping[str, Any]:  # noqa: B008
    """An item, or what a dataset's ``collate`` made of several, with its ``input`` and ``class_id`` under those names.

    Several inputs become a dict. Tokens without a target are their own target, unshifted and ignored where masked.
    """
    if form.input_key is None and form.target_key is None:
        if isinstance(item, _SEQUENCES) and len(item) == 2:
            return {'input': item[0], 'class_id': item[1]}
        if isinstance(item, _MAPPINGS) and 'input' in item and 'class_id' in item:
            return item
    if not isinstance(item, _SEQUENCES + _MAPPINGS):
        raise DataError(f'data.dataset: a sample should be a pair or a dict, not a {type(item).__name__}')
    fields = dict(enumerate(item) if isinstance(item, _SEQUENCES) else item)
    inputs, target = _roles(tuple(fields), _named(form.input_key), form.target_key)
    given, wanted = {name: fields[key] for name, key in inputs}, fields[target]
    if target in dict(inputs).values() and 'attention_mask' in given:
        wanted = torch.as_tensor(wanted).long().masked_fill(torch.as_tensor(given['attention_mask']) == 0, IGNORED)
    used = {target, *(key for _, key in inputs)}
    others = {str(key): value for key, value in fields.items() if key not in used}
    kind = CausalSample if target == 'input_ids' and 'input_ids' in given else dict
    return kind(others, input=given if len(given) > 1 else fields[inputs[0][1]], class_id=wanted)


def _named(keys: Any) -> tuple[tuple[str, Any], ...]:
    """``data.input_key`` as pairs of the model's keyword and the sample's key."""
    if isinstance(keys, Mapping):
        return tuple(keys.items())
    return () if keys is None else tuple((str(key), key) for key in (keys if isinstance(keys, _SEQUENCES) else [keys]))


@functools.lru_cache(maxsize=64)
def _roles(keys: tuple[Any, ...], inputs: tuple[tuple[str, Any], ...], target: Any) -> tuple[Any, Any]:
    """The inputs and the target of a sample with these keys, where the config or the usual names leave no doubt."""
    chosen = [key for _, key in inputs]
    for option, key in [*(('input_key', key) for key in chosen), ('target_key', target)]:
        if key is not None and key not in keys:
            raise DataError(f'data.{option}: a sample has no {key!r}; its keys or positions are {list(keys)}')
    if not inputs:
        rest = [key for key in keys if key != target and key not in _TARGETS]
        if any(key in keys for key in _HUB_INPUTS):
            chosen = [key for key in keys if key in _HUB_INPUTS + _HUB_COMPANIONS]
        elif len(usual := [key for key in rest if key in _INPUTS] or rest) == 1:
            chosen = usual
    rest = [key for key in keys if key not in chosen]
    targets = [target] if target is not None else [key for key in rest if key in _TARGETS]
    if not targets and (inputs or not rest):
        targets = rest or [key for key in chosen if key == 'input_ids']
    if not chosen or len(targets) != 1:
        missing = ['data.input_key'] * (not chosen) + ['data.target_key'] * (len(targets) != 1)
        raise DataError(
            f"data.dataset: it is unclear which of a sample's keys or positions {list(keys)} are the input and the "
            f'target; set {" and ".join(missing)}'
        )
    return inputs or _named(chosen), targets[0]


def spread(size: int, count: int) -> np.ndarray:
    """At most ``count`` evenly spread rows of ``size``."""
    return np.unique(np.linspace(0, size - 1, min(size, count)).astype(np.int64))


def peek(dataset: Any, rows: Iterable[int], pick: Callable[[Mapping[str, Any]], Fact]) -> list[Fact]:
    """``pick`` of some samples, without random transforms and without disturbing the global generators."""
    form = format_of(dataset)

    def sample(item: Any) -> Mapping[str, Any]:
        if form.collate is None:
            return as_sample(item, form)
        batch = as_sample(form.collate([item]), form)
        batch = {**batch, 'class_id': torch.as_tensor(batch['class_id'])}
        return map_values(lambda value: value[0] if getattr(value, 'ndim', 0) and len(value) == 1 else value, batch)

    with seeded(0, 'peek'), random_transforms(False):
        return [pick(sample(dataset[int(row)])) for row in rows]


def map_values(change: Callable[[Any], Any], item: Any) -> Any:
    """``item`` with ``change`` applied to everything inside its dicts, lists and tuples."""
    if isinstance(item, dict):
        changed = copy.copy(item)
        changed.update({name: map_values(change, value) for name, value in item.items()})
        return changed
    if isinstance(item, _SEQUENCES):
        return getattr(item, '_make', type(item))([map_values(change, value) for value in item])
    return change(item)


def own_copy(item: Any) -> Any:
    """A dataset's item that shares no memory with the dataset."""
    return map_values(lambda value: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value), item)


def content(item: Any) -> Any:
    """Equal for items that have the same bits."""
    return map_values(lambda value: Codec().dumps(value), item)
