"""The part of a client's samples that it validates on. No client trains on a sample that any client validates on."""

from typing import Any

import numpy as np

from fling.dataset.draws import uniforms
from fling.dataset.shard import Shard, subset
from fling.utils.errors import ConfigError
from fling.utils.streams import derive, numpy_stream

_REPEATS = '_fling_repeats'


def note_repeats(dataset: Any, repeats: bool) -> None:
    """Tell ``hold_out`` whether the shards just made of ``dataset`` share samples. The note travels to the workers."""
    getattr(dataset, '__dict__', {})[_REPEATS] = repeats


def _repeats(dataset: Any) -> bool:
    if isinstance(dataset, Shard):
        root = dataset.dataset  # A faulty client's view of the data has the data itself as its ``root``.
        return getattr(root, _REPEATS, False) or getattr(getattr(root, 'root', None), _REPEATS, False)
    return False


def hold_out(dataset: Any, args: Any, client_id: int) -> tuple[Any, Any]:
    """The training part and the validation part.

    Where shards are disjoint, each part gets at least one sample, if there are two. Where they share samples, a draw
    for each sample decides for all who hold it, so a client's share is ``val_frac`` only on average.
    """
    fraction, size = args.client.val_frac, len(dataset)
    if not fraction:
        return dataset, None
    if _repeats(dataset):
        held = uniforms(dataset.indices + derive(args.seed, 'validation') // 2, 1)[:, 0] < fraction
        if held.all():
            raise ConfigError(
                f"client.val_frac: all of client {client_id}'s {size} samples are held out for validation; "
                'lower it, or raise data.sample_method.train_num'
            )
        return subset(dataset, np.flatnonzero(~held)), subset(dataset, np.flatnonzero(held), train=False)
    count = min(max(1, round(size * fraction)), max(size - 1, 0))
    order = numpy_stream(args.seed, 'validation', client_id).permutation(size)
    return subset(dataset, order[count:]), subset(dataset, order[:count], train=False)
