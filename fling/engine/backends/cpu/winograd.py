"""Pixels-first 3x3 convolutions of stride 1 and padding 1, with fewer multiplications.

Along one axis, 4 outputs are A^T [(G w) * (B x)] for the 3 weights w and a tile x of 6 inputs: 6 products in place of
12. Over both axes and all channels, the products are 36 matrix multiplications. This is F(4x4, 3x3) of Lavin and Gray,
Fast Algorithms for Convolutional Neural Networks, arXiv 1509.09308, which cuDNN uses too. Its rounding error is about
1e-6 of the result, twice that of the plain sums.

That error is a share of the whole tile's size, and a NaN reaches the whole tile. So an output that is tiny for its
tile, or whose tile is not finite, is computed again as a plain sum. An exact zero then stays one, which matters to a
ReLU's gradient, and a huge pixel does not drown its neighbours.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.layouts import PIXELS_FIRST, Pair, new_weight, pixels_of, taps_of
from fling.engine.backends.cpu.products import SKEW, products
from fling.jit.compiler import Pairs, Run, dummy, kernel, lanes_of, require, self_test
from fling.jit.language import Array, Number, Variable, loop, minimum, multiply_add, shared_runs, when, where

Matrix = tuple[tuple[float, ...], ...]

TILE = 4
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""With infinity, where the polynomials are evaluated."""
_BAND_ROWS = 128
"""The tiles are taken a few at a time, so that their points stay in the cache. This many rows pay for the filters."""
_NOISE, _TINY = 2e-6, 1e-3
"""Shares of the summed sizes of a tile's points, of which a usual output is 2e-2. Rounding leaves a zero below the
first. If one output of a tile is that small, all that are below the second are computed again."""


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

    stride = padding = dilation = (1, 1)
    inputs = staticmethod(pixels_of)

    def __init__(self, image: Pair) -> None:
        self._image = image
        self._scheme = scheme = _TWO if image == (2, 2) else _FOUR
        self._inputs, self._outputs = (_tiles(image, len(scheme.outputs[0]), len(each[0])) for each in scheme[:2])
        self._taps = _tiles((3, 3), 3, 3)

    def filters(self, weight: Tensor) -> Tensor:
        """``[O, I, 3, 3]`` to ``[points, O, I]``."""
        require(weight.shape[2:] == (3, 3), 'Winograd')
        return _spread(self._scheme.weights, taps_of(weight), self._taps)

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        """``weight`` is the channels-last one that the filters were made from."""
        shape = filters.shape[1], x.shape[3], 3, 3
        fitting = weight.shape == shape and weight.stride(1) == 1 and (bias is None or bias.shape == shape[:1])
        self._require(fitting, x, filters)
        y, bias = x.new_empty(*x.shape[:3], filters.shape[1]), None if bias is None else bias.contiguous()
        for inputs, outputs in self._bands(x):
            points = _multiply(_spread(self._scheme.inputs, x.flatten(0, 1), inputs), filters.mT)
            _collect(self._scheme.outputs, points, y.flatten(0, 1), outputs, layer=(bias, x, weight))
        return y

    def backward(
        self, grad: Tensor, x: Tensor, filters: Tensor, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        self._require(grad.shape == (*x.shape[:3], filters.shape[1]) and grad.is_contiguous(), x, filters)
        overlapping = len(self._inputs) > 1
        grad_x = (torch.zeros_like if overlapping else torch.empty_like)(x) if needs[0] else None
        grad_filters = None
        for inputs, outputs in self._bands(x):
            points = _spread(self._scheme.outputs, grad.flatten(0, 1), outputs)
            if needs[1]:
                grad_filters = _multiply(points.mT, _spread(self._scheme.inputs, x.flatten(0, 1), inputs), grad_filters)
            if grad_x is not None:
                _collect(self._scheme.inputs, _multiply(points, filters), grad_x.flatten(0, 1), inputs, add=overlapping)
        if grad_filters is None:
            return grad_x, None
        grad_weight, taps = new_weight(x, filters.shape[1], filters.shape[2], (3, 3))
        _collect(self._scheme.weights, grad_filters, taps, self._taps)
        return grad_x, grad_weight

    def _require(self, condition: bool, x: Tensor, filters: Tensor) -> None:
        fitting = x.shape[:2] == self._image and filters.shape[::2] == (len(self._scheme.inputs) ** 2, x.shape[3])
        require(condition and fitting and x.is_contiguous(), 'Winograd')

    def _bands(self, x: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        tiles = math.ceil(_BAND_ROWS / x.shape[2])
        return zip(self._inputs.split(tiles), self._outputs.split(tiles), strict=True)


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
def _zeros(rows: int, channels: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(rows, channels, dtype=dtype, device='cpu')


def _spread(matrix: Matrix, pixels: Tensor, tiles: Tensor) -> Tensor:
    """``matrix`` along both axes of each tile: ``[pixels, rows, C]`` to ``[points, tiles * rows, C]``."""
    _, rows, channels = pixels.shape
    points = _new_points(pixels, len(matrix) ** 2, tiles.shape[0] * rows, channels)
    outside = _zeros(rows, channels, pixels.dtype)
    _transform(_Transform(matrix, False, False, _is_ragged(pixels)), pixels, outside, points, tiles, None, None, None)
    return points


def _collect(
    matrix: Matrix, points: Tensor, pixels: Tensor, tiles: Tensor, add: bool = False, layer: Sequence[Any] = (None,) * 3
) -> None:
    """The transpose of ``_spread``, into ``pixels``. For outputs, ``layer`` has the bias, the input and the weight."""
    transform, outside = _Transform(matrix, True, add, _is_ragged(pixels)), pixels.new_empty(pixels.shape[1:])
    _transform(transform, pixels, outside, points, tiles, *layer)


def _is_ragged(pixels: Tensor) -> bool:
    return pixels.shape[2] % lanes_of(pixels.dtype) > 0


class _Transform(NamedTuple):
    matrix: Matrix
    to_pixels: bool
    add: bool
    ragged: bool


@kernel
def _transform(
    how: _Transform,
    pixels: Array,
    outside: Array,
    points: Array,
    tiles: Array,
    bias: Array | None,
    x: Array | None,
    weight: Array,
) -> None:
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
                    square, sizes, least = [each[row].strided(1)[channel] for each in sources], [], None
                    halfway = []
                    for column in range(sides[0]):  # Only one column is in registers at a time.
                        line = [each.vector(count) for each in square[column :: sides[0]]]
                        halfway.append(_apply(matrix, line))
                        sizes += [_total(map(abs, line))] if x else []
                    values = (value for line in zip(*halfway, strict=True) for value in _apply(matrix, line))
                    size = _total(sizes) if x else None
                    for each, value in zip(targets, values, strict=True):
                        target = each[row].strided(1)[channel]
                        if x:
                            least = abs(value) if least is None else minimum(abs(value), least)
                        if how.add or bias:
                            value += (bias.strided(1)[channel] if bias else target).vector(count)
                        target.store(value, count)
                    if x and size is not None and least is not None:
                        with when(_is_doubtful(least - size * _NOISE).any()):
                            _recompute(size * _TINY, (tiles[tile], row, channel), pixels, bias, x, weight)


def _total(terms: Iterable[Number]) -> Number:
    return functools.reduce(operator.add, terms)


def _is_doubtful(margin: Number) -> Number:
    """Also if it is NaN, as infinity less infinity is."""
    return ~margin.at_least(0)


def _recompute(limits: Number, at: Sequence[Any], y: Array, bias: Array | None, x: Array, weight: Array) -> None:
    """Replace the outputs that are not clearly beyond their ``limits`` from the bias.

    ``at`` has a tile's pixels, a row of the batch, and the first of a vector of channels.
    """
    (places, row, first), margins = at, y.scratch(y.lanes)
    count = minimum(y.shape[2] - first, y.lanes)
    for place in loop(places.shape[0]):
        pixel = places[place].scalar()
        with when(pixel > -1):
            results = y[pixel, row, first].strided(1)
            margin = abs(results.vector(count) - (bias[first].vector(count) if bias else 0)) - limits
            margins.store(margin)
            for lane in loop(where(_is_doubtful(margin).any(), count, 0)):
                with when(_is_doubtful(margins[lane].scalar())):
                    total = _plain_sum(x, pixel, row, weight[first + lane])
                    results[lane].store(total + bias[first + lane].scalar() if bias else total)


def _plain_sum(x: Array, pixel: Number, row: Number, weight: Array) -> Number:
    """One output, from one ``[I, 3, 3]`` filter."""
    (height, width, _, channels), total = x.shape, Variable(x.repeat(0))
    down, across = pixel // width, pixel % width
    for i in loop(minimum(height + 1 - down, 3), 1 - minimum(down, 1)):
        for j in loop(minimum(width + 1 - across, 3), 1 - minimum(across, 1)):
            inputs, taps = x[down + i - 1, across + j - 1, row], weight[0, i, j].strided(1)
            for channel in loop(channels, step=x.lanes):
                count = channels - channel
                total.set(multiply_add(inputs[channel].vector(count), taps[channel].vector(count), total))
    return total.total()


def _apply(matrix: Matrix, vectors: Sequence[Number]) -> list[Number]:
    results = []
    for row in matrix:
        (factor, vector), *rest = [(float(each), x) for each, x in zip(row, vectors, strict=True) if each]
        total = vector * factor
        for factor, vector in rest:
            total = multiply_add(factor, vector, total)
        results.append(total)
    return results


@self_test(_transform)
def _test_transform(run: Run, how: _Transform, like: Tensor, *args: Tensor | None) -> Pairs:
    """On two tiles if they may overlap, and otherwise on one."""
    count, side, shape = len(how.matrix), len(how.matrix[0]), (2, 2 * lanes_of(like.dtype) - how.ragged)
    if args[-1] is not None:
        return _test_outputs(run, _FOUR if side == TILE else _TWO, shape[1], like, args[3])
    overlap = how.add or not how.to_pixels
    image = (TILE, TILE + 1 if overlap else TILE - 1) if side >= TILE else (side, side)
    tiles = _tiles(image, min(side, TILE), side)
    pixels, points = dummy(like, math.prod(image), *shape), dummy(like, count**2, 2 * len(tiles), shape[1])
    both, outside = _on_both_axes(how.matrix), like.new_zeros(shape)
    padded = torch.cat([pixels, outside[None]]).double()
    if not how.to_pixels:
        run(pixels, outside, points, tiles, None, None, None)
        return [(points, (both @ padded[tiles.T].flatten(1)).view(points.shape))]
    shares = (both.T @ points.double().flatten(1)).view(-1, *shape)
    expected = (padded * how.add).index_add_(0, tiles.T.flatten() % len(padded), shares)[:-1]
    run(pixels, outside, points, tiles, None, None, None)
    return [(pixels, expected)]


def _test_outputs(run: Run, scheme: _Scheme, channels: int, like: Tensor, bias: Tensor | None) -> Pairs:
    """The second image's points are NaN, so all its outputs must be computed again."""
    image = (TILE, TILE + 1) if scheme is _FOUR else (2, 2)
    x, weight = dummy(like, *image, 2, 19), dummy(like, channels, 3, 3, 19).movedim(-1, 1)
    inputs, outputs = (_tiles(image, len(scheme.outputs[0]), len(each[0])) for each in scheme[:2])
    padded = F.pad(x.double().flatten(0, 1), (0, 0, 0, 0, 0, 1))
    filters = _on_both_axes(scheme.weights) @ taps_of(weight).double().flatten(1)
    points = (_on_both_axes(scheme.inputs) @ padded[inputs.T].flatten(1)).view(len(filters), -1, 19)
    points = (points @ filters.view(-1, channels, 19).mT).to(like.dtype)
    points[:, 1::2] = math.nan
    y, bias = like.new_zeros(*image, 2, channels), None if bias is None else dummy(bias, channels)
    run(y.flatten(0, 1), like.new_zeros(2, channels), points, outputs, bias, x, weight)
    expected = F.conv2d(x.permute(PIXELS_FIRST).double(), weight.double(), padding=1).permute(PIXELS_FIRST)
    return [(y, expected if bias is None else expected + bias)]


def _on_both_axes(matrix: Matrix) -> Tensor:
    return torch.from_numpy(np.kron(matrix, matrix)).double()
