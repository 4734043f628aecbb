"""Pixels-first 3x3 convolutions of stride 1 and padding 1, with fewer multiplications.

Along one axis, 4 outputs are A^T [(G w) * (B x)] for the 3 weights w and a tile x of 6 inputs: 6 products in place of
12. Over both axes and all channels, the products are 36 matrix multiplications. This is F(4x4, 3x3) of Lavin and Gray,
Fast Algorithms for Convolutional Neural Networks, arXiv 1509.09308, which cuDNN uses too. Its rounding error is about
1e-6 of the result, twice that of the plain sums.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fling import jit
from fling.engine.kernels.direct import Pair, new_weight, taps_of
from fling.engine.kernels.products import SKEW, products, with_contiguous_rows
from fling.jit import Array, Number, kernel, loop, multiply_add, shared_runs

Matrix = tuple[tuple[float, ...], ...]

TILE = 4
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""With infinity, where the polynomials are evaluated."""
_BAND_ROWS = 128
"""The tiles are taken a few at a time, so that their points stay in the cache. This many rows pay for the filters."""


class _Scheme(NamedTuple):
    """B, A and G: from inputs, outputs and weights to points."""

    inputs: Matrix
    outputs: Matrix
    weights: Matrix


def _scheme_of_four() -> _Scheme:
    a, g, b = (np.vstack([np.vander(_POINTS, n, increasing=True), np.eye(n)[-1]]) for n in (TILE, 3, TILE + 2))
    return _Scheme(*(tuple(map(tuple, each.round(12).tolist())) for each in (np.linalg.inv(b).T, a, g)))


_FOUR = _scheme_of_four()
_TWO = _Scheme(((1, 0), (1, 1), (0, 1)), ((0, 1), (1, 1), (1, 0)), ((1, -1, 0), (0, 1, 0), (0, -1, 1)))
"""On a whole side of 2, three products do: (w0 - w1) x0, w1 (x0 + x1) and (w2 - w1) x1."""


class Winograd:
    """The methods of ``Direct``, for maps of one size."""

    stride = padding = (1, 1)

    def __init__(self, image: Pair) -> None:
        self._scheme = scheme = _TWO if image == (2, 2) else _FOUR
        self._inputs, self._outputs = (_tiles(image, len(scheme.outputs[0]), len(each[0])) for each in scheme[:2])
        self._taps = _tiles((3, 3), 3, 3)
        self._known_bands: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def filters(self, weight: Tensor) -> Tensor:
        """``[O, I, 3, 3]`` to ``[points, O, I]``."""
        return _spread(self._scheme.weights, taps_of(weight), self._taps)

    def packed(self, weight: Tensor, x: Tensor) -> Tensor:
        return with_contiguous_rows(self.filters(weight).mT).mT

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        y = x.new_empty(*x.shape[:3], filters.shape[1])
        for inputs, outputs in self._bands(x):
            points = _multiply(_spread(self._scheme.inputs, x.flatten(0, 1), inputs), filters.mT)
            _collect(self._scheme.outputs, points, y.flatten(0, 1), outputs, bias=bias)
        return y

    def backward(
        self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        overlapping = len(self._inputs) > 1
        to_x = (torch.zeros_like if overlapping else torch.empty_like)(x) if needs[0] else None
        to_filters = None
        for inputs, outputs in self._bands(x):
            points = _spread(self._scheme.outputs, grad.flatten(0, 1), outputs)
            if needs[1]:
                to_filters = _multiply(points.mT, _spread(self._scheme.inputs, x.flatten(0, 1), inputs), to_filters)
            if to_x is not None:
                _collect(self._scheme.inputs, _multiply(points, filters), to_x.flatten(0, 1), inputs, add=overlapping)
        if to_filters is None:
            return to_x, None
        to_weight, taps = new_weight(x, filters.shape[1], filters.shape[2], (3, 3))
        _collect(self._scheme.weights, to_filters, taps, self._taps)
        return to_x, to_weight

    def _bands(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        tiles = math.ceil(_BAND_ROWS / x.shape[2])
        if tiles not in self._known_bands:
            self._known_bands[tiles] = list(zip(self._inputs.split(tiles), self._outputs.split(tiles), strict=True))
        return self._known_bands[tiles]


def _tiles(image: Pair, step: int, side: int) -> Tensor:
    """For each tile, the flat indices of its pixels; -1 is outside the image."""
    rows, columns = (np.arange(0, size, step)[:, None] + np.arange(side) - (side - step) // 2 for size in image)
    y, x = rows[:, None, :, None], columns[None, :, None, :]
    inside = (y >= 0) & (y < image[0]) & (x >= 0) & (x < image[1])
    return torch.from_numpy(np.where(inside, y * image[1] + x, -1).reshape(-1, side * side))


def _new_points(like: Tensor, count: int, rows: int, columns: int) -> Tensor:
    return like.new_empty_strided((count, rows, columns), (rows * columns + SKEW, columns, 1))


def _multiply(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    out = _new_points(left, left.shape[0], left.shape[1], right.shape[2]) if total is None else total
    return products(left, right, out=out, start=total)


@functools.lru_cache(maxsize=64)
def _zeros(count: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(count, dtype=dtype, device='cpu')


def _spread(matrix: Matrix, pixels: Tensor, tiles: Tensor) -> Tensor:
    """``matrix`` along both axes of each tile: ``[pixels, rows, C]`` to ``[points, tiles * rows, C]``."""
    _, rows, channels = pixels.shape
    points = _new_points(pixels, len(matrix) ** 2, tiles.shape[0] * rows, channels)
    outside = _zeros(rows * channels, pixels.dtype)
    _transform(_Transform(matrix, False, False, _is_ragged(pixels)), pixels, outside, points, tiles, None)
    return points


def _collect(
    matrix: Matrix, points: Tensor, pixels: Tensor, tiles: Tensor, add: bool = False, bias: Tensor | None = None
) -> None:
    """The transpose of ``_spread``, into ``pixels``."""
    transform, outside = _Transform(matrix, True, add, _is_ragged(pixels)), pixels.new_empty(pixels.shape[1:])
    _transform(transform, pixels, outside, points, tiles, None if bias is None else bias.contiguous())


def _is_ragged(pixels: Tensor) -> bool:
    return pixels.shape[2] % jit.lanes_of(pixels.dtype) > 0


class _Transform(NamedTuple):
    matrix: Matrix
    to_pixels: bool
    add: bool
    ragged: bool


@kernel
def _transform(how: _Transform, pixels: Array, outside: Array, points: Array, tiles: Array, bias: Array | None) -> None:
    """``outside`` stands for each pixel beyond a contiguous image. Tiles overlap, so threads share out the rows."""
    _, rows, channels = pixels.shape
    matrix = tuple(zip(*how.matrix, strict=True)) if how.to_pixels else how.matrix
    sides = len(matrix[0]), len(matrix)
    pixel_count, point_count = (side**2 for side in (sides[::-1] if how.to_pixels else sides))
    for start, stop in shared_runs(rows):
        for tile in loop(tiles.shape[0]):
            indices = [tiles[tile, index].scalar() for index in range(pixel_count)]
            here = [pixels[index].unless(index < 0, outside) for index in indices]
            there = [points[index, tile * rows].strided(*points.strides[1:]) for index in range(point_count)]
            sources, targets = (there, here) if how.to_pixels else (here, there)
            for row in loop(stop, start):
                for channel in loop(channels, step=pixels.lanes):
                    count = channels - channel if how.ragged else None
                    square = [each[row].strided(1)[channel].vector(count) for each in sources]
                    for each, value in zip(targets, _along_both_axes(matrix, square), strict=True):
                        target = each[row].strided(1)[channel]
                        if how.add or bias:
                            value += (bias.strided(1)[channel] if bias else target).vector(count)
                        target.store(value, count)


def _along_both_axes(matrix: Matrix, square: Sequence[Number]) -> Iterator[Number]:
    side = len(matrix[0])
    for line in zip(*(_apply(matrix, square[column::side]) for column in range(side)), strict=True):
        yield from _apply(matrix, line)


def _apply(matrix: Matrix, vectors: Sequence[Number]) -> list[Number]:
    results = []
    for row in matrix:
        (factor, vector), *rest = [
            (float(factor), vector) for factor, vector in zip(row, vectors, strict=True) if factor
        ]
        results.append(
            functools.reduce(lambda total, term: multiply_add(term[0], term[1], total), rest, vector * factor)
        )
    return results
