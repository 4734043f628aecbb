"""A step of the geometric median in one pass over the updates, without a float64 copy of them."""

import torch
from torch import Tensor

from fling.jit import Array, Variable, kernel, lanes_of, loop, minimum, multiply_add, shared_loop, strips, supports

_TILE = 2048
"""Columns that stay in a core's cache from the blend to the distances. Tiles do not depend on the threads."""


def try_blend_and_distances(slabs: list[Tensor], shares: Tensor) -> tuple[Tensor, Tensor] | None:
    """``Matrix.blend_and_distances`` for contiguous slabs, if kernels can work on them."""
    first, length = slabs[0], slabs[0].shape[1]
    if not supports(first.dtype, first.device):
        return None
    tops = [(slab.data_ptr() - first.data_ptr()) // first.itemsize for slab in slabs]
    starts = [top + row * length for top, slab in zip(tops, slabs, strict=True) for row in range(len(slab))]
    point, squares = (
        shares.new_zeros(length),
        shares.new_empty(-(-length // _TILE), len(starts), lanes_of(shares.dtype)),
    )
    _step(None, point, squares, shares, first, torch.tensor(starts, device='cpu'))
    return point, squares.sum(0).sum(1).sqrt_()


@kernel
def _step(_: None, point: Array, squares: Array, shares: Array, first: Array, starts: Array) -> None:
    """Each row lies ``starts[row]`` entries from the ``first`` slab's beginning."""
    for tile in shared_loop(squares.shape[0]):
        left = tile * _TILE
        width, blend = minimum(point.shape[0] - left, _TILE), point.strided(1, 1)[left]
        for row in loop(starts.shape[0]):
            values, share = first.strided(1, 1)[starts[row].scalar() + left], shares[row].scalar()
            for column, count in strips(width, point.lanes):
                wide = point.repeat(values[column].vector(count))
                blend[column].store(multiply_add(wide, share, blend[column].vector(count)), count)
        for row in loop(starts.shape[0]):
            values, total = first.strided(1, 1)[starts[row].scalar() + left], Variable(point.repeat(0))
            for column, count in strips(width, point.lanes):
                apart = point.repeat(values[column].vector(count)) - blend[column].vector(count)
                total.set(multiply_add(apart, apart, total))
            squares[tile, row].store(total)
