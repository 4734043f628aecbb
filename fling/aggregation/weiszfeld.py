"""A step of the geometric median in one pass over the updates, without a float64 copy of them."""

from typing import Any

import torch
from torch import Tensor

from fling.jit import (
    Array,
    Number,
    Pairs,
    Run,
    Variable,
    attempt,
    dummy,
    kernel,
    lanes_of,
    loop,
    minimum,
    multiply_add,
    self_test,
    shared_loop,
    strips,
    supports,
)

_TILE = 2048
"""Columns that stay in a core's cache from the blend to the distances. Tiles do not depend on the threads."""


def try_blend_and_distances(slabs: list[Tensor], shares: Tensor) -> tuple[Tensor, Tensor] | None:
    """``Matrix.blend_and_distances``, if the kernel can work on these slabs."""
    first, length = slabs[0], slabs[0].shape[1]
    alike = all(x.is_contiguous() and x.dtype == first.dtype and x.is_cpu and x.shape[1] == length for x in slabs)
    if not (alike and supports(first.dtype, first.device) and shares.shape == (sum(map(len, slabs)),)):
        return None
    tops = [(slab.data_ptr() - first.data_ptr()) // first.itemsize for slab in slabs]
    starts = [top + row * length for top, slab in zip(tops, slabs, strict=True) for row in range(len(slab))]
    point, squares = (
        shares.new_zeros(length),
        shares.new_empty(-(-length // _TILE), len(starts), lanes_of(shares.dtype)),
    )
    if not attempt(_step, None, point, squares, shares, first, torch.tensor(starts, device='cpu')):
        return None
    return point, squares.sum(0).sum(1).sqrt_()


@kernel
def _step(_: None, point: Array, squares: Array, shares: Array, first: Array, starts: Array) -> None:
    """Each row lies ``starts[row]`` entries from the ``first`` slab's beginning."""

    def row_from(row: Number, left: Number) -> Array:
        return first.strided(1, 1)[starts[row].scalar()].bounded(point.shape[0]).strided(1, 1)[left]

    for tile in shared_loop(squares.shape[0]):
        left = tile * _TILE
        width, blend = minimum(point.shape[0] - left, _TILE), point.strided(1, 1)[left]
        for row in loop(starts.shape[0]):
            values, share = row_from(row, left), shares[row].scalar()
            for column, count in strips(width, point.lanes):
                wide = point.repeat(values[column].vector(count))
                blend[column].store(multiply_add(wide, share, blend[column].vector(count)), count)
        for row in loop(starts.shape[0]):
            values, total = row_from(row, left), Variable(point.repeat(0))
            for column, count in strips(width, point.lanes):
                apart = point.repeat(values[column].vector(count)) - blend[column].vector(count)
                total.set(multiply_add(apart, apart, total))
            squares[tile, row].store(total)


@self_test(_step)
def _test_step(run: Run, _: None, point: Tensor, squares: Tensor, shares: Tensor, first: Tensor, *rest: Any) -> Pairs:
    rows, shares = dummy(first, 3, _TILE + 11), shares.new_tensor([0.5, 0.375, 0.125])
    point, squares = point.new_zeros(rows.shape[1]), dummy(squares, 2, 3, squares.shape[2])
    run(point, squares, shares, rows, torch.arange(3) * rows.shape[1])
    expected = shares.double() @ rows.double()
    return (point, expected), (squares.sum((0, 2)), (rows - expected).square().sum(1))
