"""Samples as batches. A model sees padding only if it gets a mask, is causal, or the config asks for it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.dataset.samples import Batch, CausalSample, format_of, map_values, peek, remember
from fling.utils.errors import DataError
from fling.utils.losses import IGNORED

Samples = Sequence[Mapping[str, Any]]
_NUMERIC = (Tensor, np.ndarray, int, float, np.number, np.bool_)


class Ragged(DataError):
    """Values that differ in shape, and may not be padded."""


class Collator:
    """Makes batches of one dataset's samples, in new memory on ``device``."""

    def __init__(self, dataset: Any, device: torch.device, dtype: torch.dtype, train: bool) -> None:
        self.form, self.device, self.dtype, self.train = format_of(dataset), device, dtype, train
        self.regression = outline(dataset)[1]

    def __call__(self, samples: Samples | Mapping[str, Any]) -> list[Batch]:
        """One batch; in evaluation, one for each shape of inputs whose padding would reach the scores.

        A mapping is a batch that the dataset's own ``collate`` has made.
        """
        if isinstance(samples, Mapping):
            return [self._placed({**samples, 'class_id': torch.as_tensor(samples['class_id'])}, copy=True)]
        try:
            return [self.stack(samples, None)]
        except Ragged:
            causal = self.form.causal or isinstance(samples[0], CausalSample)
            groups = [samples] if causal else _alike(samples)
            if self.train and len(groups) > 1 and self.form.pad_value is None:
                raise
        return [self.stack(group, self.form.pad_value or 0) for group in ([samples] if self.train else groups)]

    def stack(self, samples: Samples, fill: float | None, pad_others: bool = True) -> Batch:
        """Inputs are padded with ``fill``, targets with ``IGNORED`` and other keys with 0; or it raises ``Ragged``."""
        fills = {'input': fill, 'class_id': IGNORED if pad_others else None}
        batch = {}
        for name in samples[0]:
            try:
                values = [sample[name] for sample in samples]
                batch[name] = column(name, values, fills.get(name, 0 if pad_others else None))
            except KeyError as error:
                raise DataError(f'data.dataset: only some of its samples have the key {error}') from None
        return self._placed(batch)

    def _placed(self, batch: Mapping[str, Any], copy: bool = False) -> Batch:
        """Targets become int64 or ``dtype``, and floating inputs ``dtype``. Regression targets may be whole numbers."""

        def place(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                if isinstance(value, Mapping | list | tuple):
                    inner = dict(value) if isinstance(value, Mapping) else value
                    return map_values(functools.partial(place, name), inner)
                if not (isinstance(value, np.ndarray) and _is_numeric(value)):
                    return value.to(self.device) if hasattr(value, 'to') else value
                value = torch.tensor(value)
            if name == 'class_id':
                wanted = self.dtype if self.regression or value.is_floating_point() else torch.int64
            else:
                wanted = self.dtype if name == 'input' and value.is_floating_point() else value.dtype
            return value.to(self.device, wanted, copy=copy)

        return {name: place(name, value) for name, value in batch.items()}


def _alike(samples: Samples) -> list[Samples]:
    """The samples in groups whose inputs differ in shape only along the axes that an ``attention_mask`` covers."""
    inputs = [sample['input'] for sample in samples]
    if isinstance(inputs[0], Mapping) and 'attention_mask' in inputs[0]:
        masks, columns = [shapes(each['attention_mask']) for each in inputs], []
        for key in inputs[0].keys() - {'decoder_input_ids'}:  # a decoder cannot see padding that follows
            found = [shapes(each[key]) for each in inputs]
            covered = all(shape[: len(mask)] == mask for shape, mask in zip(found, masks, strict=True))
            columns.append([shape[len(masks[0]) * covered :] for shape in found])
    else:
        columns = [list(map(shapes, inputs))]
    groups: dict[Any, Any] = {}
    for sample, *visible in zip(samples, *columns, strict=True):
        groups.setdefault(tuple(visible), []).append(sample)
    return list(groups.values())


def outline(dataset: Any) -> tuple[int, bool]:
    """How many numbers the first sample holds, and whether its target is a value rather than a class."""

    def size(value: Any) -> int:
        if isinstance(value, Mapping):
            return sum(map(size, value.values()))
        return math.prod(getattr(value, 'shape', [len(value) if isinstance(value, list) else 1]))

    def find(first: Mapping[str, Any]) -> tuple[int, bool]:
        return max(1, size(first)), isinstance(first['class_id'], float | np.floating)

    return remember(dataset, 'outline', lambda: peek(dataset, [0], find)[0])


def _is_numeric(value: Any) -> bool:
    """A list of numbers, as Hugging Face's datasets and tokenizers give, stands for an array."""
    if isinstance(value, list):
        return not value or (not isinstance(value[0], Tensor | np.ndarray) and _is_numeric(value[0]))
    return isinstance(value, _NUMERIC) and not (isinstance(value, np.ndarray) and value.dtype.kind not in 'biufc')


def shapes(value: Any) -> tuple[Any, ...]:
    """Equal for two samples, or two batches, that can be stacked."""
    if isinstance(value, Mapping | list | tuple) and not _is_numeric(value):
        return tuple(map(shapes, value.values() if isinstance(value, Mapping) else value))
    return tuple(np.shape(value) if _is_numeric(value) else ())


def column(name: str, values: list[Any], fill: float | None) -> Any:
    """One key's values along a new first axis, padded at their ends with ``fill``. What is not numeric stays a list."""
    first, needed = values[0], name in ('input', 'class_id')
    if _is_numeric(first):
        try:
            return torch.stack(values) if isinstance(first, Tensor) else torch.from_numpy(np.array(values))
        except (RuntimeError, TypeError, ValueError):
            pass
        try:
            return _padded(name, [x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in values], fill)
        except (RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, Ragged):
                raise
    elif isinstance(first, Mapping):
        fills = {key: 0 if fill and str(key).endswith('mask') else fill for key in first}
        return {key: column(name, [value[key] for value in values], fills[key]) for key in first}
    elif isinstance(first, (tuple, list) if needed else tuple) and len(set(map(len, values))) == 1:
        parts = [column(name, list(part), fill) for part in zip(*values, strict=True)]
        return getattr(first, '_make', list)(parts)
    if needed and not isinstance(first, str | bytes):
        raise unusable(name, first)
    return values


def unusable(name: str, value: Any) -> DataError:
    """The error for an input or a target that cannot become a tensor."""
    advice = 'return numbers, arrays or tensors with one number of axes, or give the dataset a collate(samples) method'
    if hasattr(value, 'getpixel'):
        advice = 'pass the image through ' + (
            'get_data_transform(cfg.data.transforms, train)' if name == 'input' else 'numpy.asarray'
        )
    elif isinstance(value, str):
        advice = 'number the classes from 0, and list their names in an attribute class_names'
    role = 'inputs' if name == 'input' else 'targets'
    return DataError(
        f'data.dataset: cannot batch its {role}, the first of which has the type {type(value).__name__}; {advice}'
    )


def _padded(name: str, tensors: list[Tensor], fill: float | None) -> Tensor:
    found = list(dict.fromkeys(tensor.shape for tensor in tensors))
    size = [max(lengths) for lengths in zip(*found, strict=True)]
    if len(found) > 1 and fill is None:
        raise Ragged(
            f'data.dataset: the {name} of its samples differs in shape ({list(found[0])}, {list(found[1])}), and the '
            'model would see any padding; set data.pad_value to pad training batches, or add an attention_mask to the '
            'inputs, or give the dataset a collate(samples) method'
        )
    kinds = {tensor.dtype for tensor in tensors if tensor.numel()}
    dtype = functools.reduce(torch.promote_types, kinds, torch.int64 if fill == IGNORED else torch.bool)
    padded = torch.full((len(tensors), *size), fill or 0, dtype=dtype)
    for row, tensor in enumerate(tensors):
        padded[row][tuple(slice(length) for length in tensor.shape)] = tensor
    return padded
