"""The part of a client's samples that it validates on."""

from typing import Any

from fling.dataset.shard import subset
from fling.utils.streams import numpy_stream


def hold_out(dataset: Any, args: Any, client_id: int) -> tuple[Any, Any]:
    """The training part and the validation part. Each gets at least one sample, if there are two."""
    if not args.client.val_frac:
        return dataset, None
    size = len(dataset)
    held = min(max(1, round(size * args.client.val_frac)), max(size - 1, 0))
    order = numpy_stream(args.seed, 'validation', client_id).permutation(size)
    return subset(dataset, order[held:]), subset(dataset, order[:held], train=False)
