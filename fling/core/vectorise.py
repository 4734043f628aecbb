"""One kernel for many clients at once.

This is ``torch.vmap`` without its handling of nested arguments, which takes longer than a small kernel does.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from fling.core.kernel import STACKED, Kernel
from fling.core.lanes import Stacked, as_stack
from fling.utils.torch_internals import (
    add_batch_dim,
    load_vmap_decompositions,
    remove_batch_dim,
    vmap_nesting,
    warn_of_vmap_loops,
)


def _broadcasts(kernel: Kernel, inputs: Sequence[Any]) -> bool:
    """Whether broadcasting alone keeps the clients apart, and gives the dtypes that each would get by itself."""
    rank = max([len(type_.shape) for type_ in kernel.input_types], default=0)
    for type_, value in zip(kernel.input_types, inputs, strict=True):
        if (type(value) is Stacked and len(type_.shape) < rank) or (rank == 0 and type_.dtype is not torch.float32):
            return False
    return True


def vectorised(kernel: Kernel, inputs: Sequence[Any], count: int) -> tuple[Stacked, ...]:
    """Each input is stacked or shared. A client gets random draws of its own, and a copy of what it changes."""
    if kernel.pointwise and _broadcasts(kernel, inputs):
        with contextlib.suppress(RuntimeError):  # A result of shared inputs alone has no axis for the clients.
            tensors = [value.tensor if type(value) is Stacked else value for value in inputs]
            return tuple(map(Stacked, kernel.function(STACKED)(*tensors)))
    load_vmap_decompositions()
    warn_of_vmap_loops(False)  # For an operator without a batching rule, a loop is all that we could do too.
    try:
        with vmap_nesting(count, 'different') as level:
            tensors = [
                add_batch_dim(as_stack(value, count), 0, level)
                if type(value) is Stacked or index in kernel.copied
                else value
                for index, value in enumerate(inputs)
            ]
            return tuple([Stacked(remove_batch_dim(result, level, count, 0)) for result in kernel.function()(*tensors)])
    finally:
        warn_of_vmap_loops(True)
