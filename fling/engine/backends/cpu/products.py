"""Many matrix products, or sums of them, in one call of a kernel that keeps a tile of the result in registers."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fling import jit
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, lanes_of, require, self_test
from fling.jit.language import (
    Array,
    Index,
    Number,
    Variable,
    loop,
    minimum,
    multiply_add,
    picked,
    shared_loop,
    strips,
    totals,
    transposed,
    when,
    where,
)

_TILES = [(6, 4), (5, 4), (4, 4), (8, 3), (10, 2), (8, 2), (10, 1)] if REGISTERS == 32 else [(6, 2), (5, 2), (4, 3)]
"""Rows and vectors."""
SKEW = 16
"""A gap between rows or matrices. At a distance of a large power of two, all would compete for a few cache lines."""
_MAX_PANEL_DEPTH = 2048
"""A panel is to stay in the second-level cache."""
_MIN_COPYING_ROWS, _MIN_COPYING_STRIDE = 48, 128
_MAX_LENGTH = 2**31
"""The mask of a vector is computed in 32 bits."""
_DOT_COLUMNS = 4
_MAX_DOT_ROWS, _MIN_DOT_DEPTH = 32, 64


class Sums(NamedTuple):
    """Which products make up each matrix of a result."""

    bounds: Tensor
    """Matrix ``i`` is the sum over ``pairs[bounds[i] : bounds[i + 1]]``."""
    pairs: Tensor
    """Each row names a left and a right matrix."""
    lefts: int
    rights: int
    """How many matrices each side must have."""

    @classmethod
    def of(cls, count: int, results: np.ndarray, lefts: np.ndarray, rights: np.ndarray) -> 'Sums':
        """For ``count`` matrices, from the three indices of each product."""
        order = np.argsort(results, kind='stable')
        bounds, pairs = np.searchsorted(results[order], np.arange(count + 1)), np.stack([lefts, rights], 1)[order]
        return cls(torch.from_numpy(bounds), torch.from_numpy(pairs), *(pairs.max(0, initial=-1) + 1).tolist())


def products(
    left: Tensor,
    right: Tensor,
    sums: Sums | None = None,
    *,
    out: Tensor | None = None,
    start: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """``beta * start + alpha * left @ right``, as ``torch.baddbmm``; with ``sums``, of the products that it names.

    The rows of ``out`` are contiguous. ``start`` may be ``out`` itself, or have axes of length 1.
    """
    (count, rows, depth), columns = left.shape, right.shape[2]
    shape = (sums.bounds.shape[0] - 1 if sums else count, rows, columns)
    out = left.new_empty(shape) if out is None else out
    if start is not None and start is not out:
        start = with_contiguous_rows(start.expand(shape))
    enough = sums.lefts <= count and sums.rights <= right.shape[0] if sums else right.shape[0] == count
    fitting = enough and out.shape == shape and right.shape[1] == depth and depth < _MAX_LENGTH > columns
    if not (fitting and _has_contiguous_rows(out) and left.dtype == right.dtype == out.dtype):
        raise jit.KernelError(f'the product kernel cannot multiply {left.shape} by {right.shape} into {out.shape}')
    if not sums and start is not out and _suits_dots(left, right):
        _dots(_dot_rows(rows), left, right, out, start, float(alpha), float(beta))
        return out
    panels = None if sums or depth > _MAX_PANEL_DEPTH else _panels(rows, right)
    right = right if panels else with_contiguous_rows(right)
    tiling = _tiling(rows, columns, lanes_of(out.dtype), panels)
    start, beta = (out, 0) if start is None else (start, beta)
    _products(tiling, left, right, out, start, float(alpha), float(beta), *(sums or (None, None))[:2])
    return out


def products_by_head(left: Tensor, right: Tensor, out: Tensor, alpha: float = 1.0) -> Tensor:
    """``alpha * left @ right``, for matrices along two axes. ``right`` has contiguous rows or columns."""
    fitting = left.dim() == 4 and (left.shape[:3], right.shape) == (
        out.shape[:3],
        (*out.shape[:2], left.shape[3], out.shape[3]),
    )
    panels = _panels(out.shape[2], right)
    readable = left.shape[3] <= _MAX_PANEL_DEPTH and (panels or _has_contiguous_rows(right))
    require(fitting and readable and _has_contiguous_rows(out) and left.dtype == right.dtype == out.dtype, 'product')
    _products(
        _tiling(*out.shape[2:], lanes_of(out.dtype), panels), left, right, out, out, float(alpha), 0.0, None, None
    )
    return out


def beats_onednn(left: Tensor, right: Tensor) -> bool:
    """By a fifth with AVX2. With AVX-512 for a small batch, and for a weight's gradient, whose left is transposed."""
    tall = len(left) >= _MIN_COPYING_ROWS and jit.supports(left.dtype, left.device)
    if REGISTERS == 32:
        small = jit.supports(left.dtype, left.device) and _suits_dots(left[None], right[None])
        return small or (tall and left.stride(0) == 1 and len(right) <= _MAX_PANEL_DEPTH // 2)
    whole_tiles = right.shape[1] % (2 * lanes_of(left.dtype)) == 0
    return tall and left.stride(1) == 1 and len(right) <= _MAX_PANEL_DEPTH and whole_tiles


def _panels(rows: int, right: Tensor) -> str | None:
    """Rows that lie far apart compete for a few cache lines. A copy of them pays if enough tiles read it."""
    if _has_contiguous_rows(right):
        return 'copied' if rows >= _MIN_COPYING_ROWS and right.stride(-2) >= _MIN_COPYING_STRIDE else None
    return 'transposed' if right.stride(-2) == 1 else None


def _has_contiguous_rows(matrices: Tensor) -> bool:
    return matrices.stride(-1) == 1 or matrices.shape[-1] == 1


def with_contiguous_rows(matrices: Tensor) -> Tensor:
    if _has_contiguous_rows(matrices):
        return matrices
    if matrices.stride(1) != 1:
        return matrices.contiguous()
    count, rows, columns = matrices.shape
    return copy_transposed(matrices, matrices.new_empty(count, rows, columns + SKEW)[..., :columns])


def copy_transposed(matrices: Tensor, out: Tensor) -> Tensor:
    """``out.copy_(matrices)``, from contiguous columns to contiguous rows."""
    require(matrices.shape == out.shape and matrices.stride(1) == out.stride(2) == 1, 'transposing')
    _transpose(None, matrices, out)
    return out


class _Tiling(NamedTuple):
    rows: int
    vectors: int
    ragged: bool
    """Whether the last tile reaches past the last column."""
    panels: str | None
    """Whether the right matrices' columns for a tile are first ``'copied'`` or ``'transposed'`` into one place."""


@functools.cache
def _tiling(rows: int, columns: int, lanes: int, panels: str | None) -> _Tiling:
    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        masks = vectors if REGISTERS == 16 and columns % (vectors * lanes) else 0  # AVX2 keeps them in vectors
        spills = (height + 1) * vectors + 1 + masks > REGISTERS
        each = (height * vectors + (height + vectors) / 2) * (2 if spills else 1)
        return -(-rows // height) * -(-columns // (vectors * lanes)) * each

    height, vectors = min(_TILES, key=cycles)
    return _Tiling(height, vectors, columns % (vectors * lanes) > 0, panels)


@kernel
def _products(
    tiling: _Tiling,
    left: Array,
    right: Array,
    out: Array,
    start: Array,
    alpha: Number,
    beta: Number,
    bounds: Array | None,
    pairs: Array,
) -> None:
    """A tile's rows past the last are copies of the last."""
    (count, rows, columns), depth, lanes = out.shape[-3:], left.shape[-1], out.lanes
    width, places = tiling.vectors * lanes, list(itertools.product(range(tiling.rows), range(tiling.vectors)))
    panels = (columns + width - 1) // width
    panel = out.scratch(_MAX_PANEL_DEPTH + lanes, width) if tiling.panels else out
    for turn in shared_loop(math.prod(out.shape[:-2]) * panels):
        if len(out.shape) > 3:
            left, right, out, start = (each[turn // (count * panels)] for each in (left, right, out, start))
            turn = turn % (count * panels)
        matrix, panel_index = (turn % count, turn // count) if bounds else (turn // panels, turn % panels)
        column = panel_index * width
        counts = [columns - column - vector * lanes if tiling.ragged else None for vector in range(tiling.vectors)]
        if tiling.panels == 'copied':
            for k in loop(depth):
                for index, each in enumerate(counts):
                    panel[k, index * lanes].store(right[matrix, k, column].strided(lanes)[index].vector(each))
        elif tiling.panels:
            for first in loop(minimum(width, columns - column), step=lanes):
                _transpose_columns(right[matrix], column + first, panel[0, first].strided(width), right.strides[0])
        for top in loop(rows, step=tiling.rows):
            lines = [minimum(top + row, rows - 1) for row in range(tiling.rows)]
            tile = {place: Variable(out.repeat(0)) for place in places}
            for term in loop(bounds[matrix + 1].scalar(), bounds[matrix].scalar()) if bounds else [None]:
                one, other = (pairs[term, side].scalar() for side in (0, 1)) if bounds else (matrix, matrix)
                factors = [left[one, line] for line in lines]
                source = panel if tiling.panels else right[other, 0, column].strided(right.strides[1], 1)
                for k in loop(depth):
                    vectors = [source[k, index * lanes].vector(each) for index, each in enumerate(counts)]
                    for index in range(0 if bounds or tiling.panels else tiling.vectors):
                        source[k, index * lanes].prefetch(right.strides[0])
                    for row, factor in enumerate(factors):
                        scale = out.repeat(factor[k].scalar())
                        for index, vector in enumerate(vectors):
                            tile[row, index].set(multiply_add(scale, vector, tile[row, index]))
            for value in tile.values():
                value.set(value * alpha)
            with when(beta.differs(0)):
                for row, index in places:
                    before = start[matrix, lines[row], column].strided(lanes)[index]
                    before.prefetch(start.strides[0])
                    tile[row, index].set(multiply_add(before.vector(counts[index]), beta, tile[row, index]))
            for row, index in places:
                out[matrix, lines[row], column].strided(lanes)[index].store(tile[row, index], counts[index])


def _suits_dots(left: Tensor, right: Tensor) -> bool:
    """For few rows, adding up the lanes of each result costs less than transposing the right matrices."""
    long = left.shape[2] >= _MIN_DOT_DEPTH and left.stride(2) == right.stride(1) == 1
    return long and left.shape[1] <= _MAX_DOT_ROWS and min(right.shape[2], lanes_of(left.dtype)) >= _DOT_COLUMNS


@functools.cache
def _dot_rows(rows: int) -> int:
    return min(range(1, (REGISTERS - 5) // _DOT_COLUMNS + 1), key=lambda each: -(-rows // each) * (each + 1))


@kernel
def _dots(height: int, left: Array, right: Array, out: Array, start: Array | None, alpha: Number, beta: Number) -> None:
    """Products whose vectors run along the depth. The last tile of a row overlaps the one before it."""
    (count, rows, columns), depth, lanes = out.shape, left.shape[2], out.lanes
    panels = (columns + _DOT_COLUMNS - 1) // _DOT_COLUMNS
    for turn in shared_loop(count * panels):
        matrix, column = turn // panels, minimum(turn % panels * _DOT_COLUMNS, columns - _DOT_COLUMNS)
        sources = [right[matrix, 0, column + index].strided(1) for index in range(_DOT_COLUMNS)]
        for top in loop(rows, step=height):
            lines = [minimum(top + row, rows - 1) for row in range(height)]
            tile = [[Variable(out.repeat(0)) for _ in sources] for _ in lines]
            for k, rest in strips(depth, lanes):
                vectors = [source[k].vector(rest) for source in sources]
                for source in sources:
                    source[k].prefetch(right.strides[2] * (4 * _DOT_COLUMNS))
                for line, running in zip(lines, tile, strict=True):
                    factor = left[matrix, line].strided(1)[k].vector(rest)
                    for total, vector in zip(running, vectors, strict=True):
                        total.set(multiply_add(factor, vector, total))
            sums = totals([total for line in tile for total in line])
            for row, line in enumerate(lines):
                which, first = divmod(row * _DOT_COLUMNS, lanes)
                result = sums[which] * alpha
                result = picked(result, result, range(first, first + _DOT_COLUMNS))
                if start:
                    before = start[matrix, line, column].vector(_DOT_COLUMNS)
                    before = picked(before, before, range(_DOT_COLUMNS))
                    result = where(beta.differs(0), multiply_add(before, beta, result), result)
                out[matrix, line, column].store(result)


@kernel
def _transpose(_: None, matrices: Array, out: Array) -> None:
    for matrix in shared_loop(out.shape[0]):
        for first in loop(out.shape[2], step=out.lanes):
            _transpose_columns(matrices[matrix], first, out[matrix, 0, first].strided(out.strides[1]), None)


def _transpose_columns(matrix: Array, first: Index, rows: Array, ahead: Index) -> None:
    """Copy a vector's worth of contiguous columns into ``rows``.

    With ``ahead``, the distance to the next matrix, ``rows`` is a panel, which has room for whole squares.
    """
    depth, columns = matrix.shape
    sources = [matrix[0, minimum(first + lane, columns - 1)].strided(1) for lane in range(matrix.lanes)]
    for top in loop(depth, step=matrix.lanes):
        for row, vector in enumerate(transposed([source[top].vector(depth - top) for source in sources])):
            if ahead is not None:
                sources[row][top].prefetch(ahead)
                rows[top + row].store(vector)
            else:
                with when(top + row < depth):
                    rows[top + row].store(vector, columns - first)


def _baddbmm(start: Tensor | None, products: Tensor) -> Tensor:
    """With the factors that the tests give to the kernels."""
    return -2 * products + (0 if start is None else 3 * start)


@self_test(_products)
def _test_products(run: Run, tiling: _Tiling, like: Tensor, *args: Any) -> Pairs:
    rows, depth, columns = tiling.rows + 2, 21, 2 * tiling.vectors * lanes_of(like.dtype) - 3 * tiling.ragged
    left, start, out = dummy(like, 2, rows, depth), dummy(args[2], 2, rows, columns), like.new_zeros(2, rows, columns)
    right = dummy(like, 2, columns, depth).mT if tiling.panels == 'transposed' else dummy(like, 2, depth, columns)
    sums = None if args[-1] is None else Sums.of(2, *np.array([[0, 1, 0], [0, 1, 1], [1, 1, 0]]))
    tensors = [each[:, None] if like.dim() > 3 else each for each in (left, right, out, start)]
    run(*tensors, -2.0, 3.0, *(sums or (None, None))[:2])
    every = left.double()[:, None] @ right.double()
    return [(out, _baddbmm(start, torch.stack([every[0, 1] + every[1, 0] if sums else every[0, 0], every[1, 1]])))]


@self_test(_dots)
def _test_dots(run: Run, height: int, like: Tensor, *args: Any) -> Pairs:
    left, right, out = dummy(like, 2, height + 1, 37), dummy(like, 2, 7, 37).mT, like.new_zeros(2, height + 1, 7)
    start = None if args[2] is None else dummy(args[2], *out.shape)
    run(left, right, out, start, -2.0, 3.0)
    return [(out, _baddbmm(start, left.double() @ right.double()))]


@self_test(_transpose)
def _test_transpose(run: Run, _: None, like: Tensor, out: Tensor) -> Pairs:
    matrices, out = dummy(like, 2, 19, 21).mT, like.new_zeros(2, 21, 19)
    run(matrices, out)
    return [(out, matrices)]


def add_to_rows(total: Tensor, places: Tensor, rows: Tensor, alpha: float) -> None:
    """``total[client, places[client, i]] += alpha * rows[client, i]``, for places that are in range."""
    if jit.supports(total.dtype, total.device) and total.stride(2) == rows.stride(2) == 1 and rows.dtype is total.dtype:
        _add_to_rows(None, total, places, rows, float(alpha))
    else:
        total.scatter_add_(1, places[..., None].expand_as(rows), rows * alpha)


@kernel
def _add_to_rows(_: None, total: Array, places: Array, rows: Array, alpha: Number) -> None:
    for client in shared_loop(rows.shape[0]):
        for row in loop(rows.shape[1]):
            target, source = total[client, places[client, row].scalar()], rows[client, row]
            for column, count in strips(rows.shape[2], rows.lanes):
                added = multiply_add(source[column].vector(count), alpha, target[column].vector(count))
                target[column].store(added, count)


@self_test(_add_to_rows)
def _test_add_to_rows(run: Run, _: None, total: Tensor, places: Tensor, rows: Tensor, alpha: float) -> Pairs:
    total, places, rows = dummy(total, 2, 4, 19), dummy(places, 2, 5).abs(), dummy(rows, 2, 5, 19)
    expected = total.scatter_add(1, places[..., None].expand_as(rows), rows * 0.5)
    run(total, places, rows, 0.5)
    return [(total, expected)]
