"""A convolution and its 2x2 max-pool, with a vector of pooled pixels rather than of channels, so that no lane is idle.

An image is first dealt out into *sheets*. The sheet for ``(i, j)`` holds pixel ``(2 r + i, 2 c + j)`` of the padded
image for every pooled pixel ``(r, c)``. Tap ``(i, j)`` then reads that sheet for the first corner of every cell, and
its neighbours for the other three; and the pool compares four whole vectors.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.engine.backends.cpu.narrow import reference
from fling.engine.backends.cpu.narrow.layer import Layer, rectified, round_up
from fling.engine.backends.cpu.pooling import best_of
from fling.engine.trees import clients_in, spread_each
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, lanes_of, self_test
from fling.jit.language import Array, Index, Variable, loop, minimum, multiply_add, picked, shared_loop, where

_CORNERS = tuple(itertools.product((0, 1), repeat=2))
_MAX_SHEET_BYTES = 2**16


@functools.cache
def suits(layer: Layer, dtype: torch.dtype) -> bool:
    """Whether the sheets stay near the first-level cache, and fill their vectors about as well as channels would."""
    lanes, cells = lanes_of(dtype), math.prod(layer.pooled)
    fold, pitch = layer.folding(lanes)
    filled = layer.outputs / pitch * layer.kernel[1] / (layer.kernel[1] + fold - 1)
    small = math.prod(_Sheets.shape(layer, lanes)) * dtype.itemsize <= _MAX_SHEET_BYTES
    return small and cells > 0 and cells / round_up(cells, lanes) >= 0.9 * filled


def convolve_and_pool(layer: Layer, relu: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    """As the function of that name in ``dense``, with contiguous results."""
    layer.require_operands(x, weight, bias)
    clients = clients_in(x, weight, bias)
    y = x.new_empty(clients, x.shape[1], layer.outputs, *layer.pooled)
    winners = torch.empty_like(y, dtype=torch.int32)
    _forward((layer, relu, x.stride(4) == 1), *spread_each(clients, x, weight, bias), y, winners)
    return y, winners


def filter_gradient(
    layer: Layer, g: Tensor, winners: Tensor, x: Tensor, _: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """``unpool_and_convolve`` for a 2x2 pool, without the input's gradient."""
    layer.require_operands(x)
    layer.require_gradient(x, layer.pooled, g, winners)
    clients = clients_in(g, winners, x)
    dw, db = g.new_empty(clients, layer.outputs, *layer.kernel, layer.inputs), g.new_empty(clients, layer.outputs)
    inputs = spread_each(clients, g.contiguous(), winners.contiguous(), x)
    _filter_gradient((layer, x.stride(4) == 1), *inputs, dw, db)
    return None, dw.movedim(-1, 2), db


class _Sheets:
    """Those for ``i`` and ``i + 2`` share their memory: the one starts a row of cells after the other."""

    def __init__(self, like: Array, layer: Layer) -> None:
        self._layer, self._lanes = layer, like.lanes
        self._image = like.scratch(layer.inputs, layer.padded[0] + 1, round_up(layer.padded[1], like.lanes))
        self._sheets = like.scratch(*self.shape(layer, like.lanes))
        self._image.clear()
        self._sheets.clear()

    @staticmethod
    def shape(layer: Layer, lanes: int) -> tuple[int, ...]:
        rows, columns = layer.pooled
        return layer.inputs, 2, layer.kernel[1] + 1, round_up((rows + layer.kernel[0] // 2) * columns, lanes) + lanes

    def deal(self, planes: Array, by_rows: bool, ahead: Index) -> None:
        """``planes`` is one image, ``ahead`` the way to the next. Each store overwrites the last one's excess."""
        layer, lanes, (rows, columns) = self._layer, self._lanes, self._layer.pooled
        for channel in loop(layer.inputs):
            for row in loop(layer.image[0]):
                source, target = planes[channel, row], self._image[channel, row + layer.padding[0], layer.padding[1]]
                for left in range(0, layer.image[1], lanes) if by_rows else loop(layer.image[1]):
                    source[left].prefetch(ahead)
                    value = source[left].vector(layer.image[1] - left) if by_rows else source[left].scalar()
                    target.strided(1)[left].store(value, layer.image[1] - left if layer.padding[1] else None)
        for channel in loop(layer.inputs):
            for row in loop(2 * rows + layer.kernel[0] - 1):
                for left in range(0, columns, lanes):
                    count = min(lanes, 1 << (columns - left - 1).bit_length())
                    for j in range(layer.kernel[1] + 1):
                        even = j - j % 2 if 2 * count + j > lanes else 0  # Sheets share the loads that they can.
                        source = self._image[channel, row, 2 * left + even].strided(lanes)
                        places = range(j - even, j - even + 2 * count, 2)
                        dealt = picked(source[0].vector(), source[1].vector(), places)
                        self.at(channel, row, left)[j].store(dealt)

    def at(self, channel: Index, i: Index, cell: Index) -> Array:
        """For each ``j``, the sheet for ``(i, j)`` from that cell on."""
        return self._sheets[channel, i % 2, 0, i // 2 * self._layer.pooled[1] + cell].strided(self._sheets.strides[2])


def _first_corners(winners: Array, layer: Layer) -> Array:
    """The index of each cell's first corner."""
    firsts = winners.scratch(*layer.pooled)
    for row in loop(layer.pooled[0]):
        for column in loop(layer.pooled[1]):
            firsts[row, column].store(2 * row * layer.result[1] + 2 * column)
    return firsts.strided(1)


def _cells(layer: Layer, lanes: int) -> Iterator[tuple[Index, Index]]:
    """The first cell of each vector, and how many cells are left if that can be too few."""
    cells = math.prod(layer.pooled)
    for cell in loop(cells, step=lanes):
        yield cell, cells - cell if cells % lanes else None


@kernel
def _forward(
    constants: tuple[Layer, bool, bool], x: Array, weight: Array, bias: Array | None, y: Array, winners: Array
) -> None:
    """The corners' sums for a group of filters stay in registers. Filters past the last are copies of the last."""
    (layer, relu, by_rows), (down, across) = constants, constants[0].kernel
    size = min(range(1, (REGISTERS - 5) // 4 + 1), key=lambda each: math.ceil(layer.outputs / each) * (each + 1))
    groups = math.ceil(layer.outputs / size)
    sheets, firsts = _Sheets(x, layer), _first_corners(winners, layer)
    filters = x.scratch(groups, layer.inputs, down, across, size)

    def outputs_of(group: Index) -> list[Index]:
        return [minimum(group * size + place, layer.outputs - 1) for place in range(size)]

    for client in shared_loop(y.shape[0]):
        for group in loop(groups):
            for channel in loop(layer.inputs):
                for i in loop(down):
                    for (place, output), j in itertools.product(enumerate(outputs_of(group)), range(across)):
                        filters[group, channel, i, j, place].store(weight[client, output, channel, i, j].scalar())
        for sample in loop(y.shape[1]):
            sheets.deal(x[client, sample], by_rows, x.strides[1])
            for group in loop(groups):
                outputs = outputs_of(group)
                for cell, count in _cells(layer, x.lanes):
                    shifts = [x.repeat(bias[client, output].scalar() if bias else 0) for output in outputs]
                    sums = [[Variable(shift) for _ in _CORNERS] for shift in shifts]
                    for channel in loop(layer.inputs):
                        for i in loop(down):
                            lines = [sheets.at(channel, i + row, cell) for row in (0, 1)]
                            _add_row_of_taps(sums, lines, filters[group, channel, i], across)
                    places = [firsts[cell].vector() + (row * layer.result[1] + column) for row, column in _CORNERS]
                    for output, corners in zip(outputs, sums, strict=True):
                        pooled = best_of(list(zip(corners, places, strict=True)))
                        for target, value in zip((y, winners), rectified(*pooled) if relu else pooled, strict=True):
                            target[client, sample, output].strided(1)[cell].store(value, count)


def _add_row_of_taps(sums: list[list[Variable]], lines: list[Array], taps: Array, across: int) -> None:
    right = [line[0].vector() for line in lines]
    for j in range(across):
        left, right = right, [line[j + 1].vector() for line in lines]
        for place, corners in enumerate(sums):
            tap = taps.repeat(taps[j, place].scalar())
            for total, (row, column) in zip(corners, _CORNERS, strict=True):
                total.set(multiply_add(tap, (left, right)[column][row], total))


@kernel
def _filter_gradient(constants: tuple[Layer, bool], g: Array, winners: Array, x: Array, dw: Array, db: Array) -> None:
    """Each lane picks the column of its cell's winner, and has a gradient of zero in the row that did not win."""
    (layer, by_rows), (down, across) = constants, constants[0].kernel
    span = math.ceil(across / math.ceil(across / ((REGISTERS - 7) // down)))  # the columns of taps in registers
    sheets, firsts = _Sheets(x, layer), _first_corners(winners, layer)
    sums, totals = x.scratch(layer.outputs, layer.inputs, down, across, x.lanes), x.scratch(layer.outputs, x.lanes)
    for client in shared_loop(dw.shape[0]):
        sums.clear()
        totals.clear()
        for sample in loop(x.shape[1]):
            sheets.deal(x[client, sample], by_rows, x.strides[1])
            for output in loop(layer.outputs):
                grads, won = (each[client, sample, output].strided(1) for each in (g, winners))
                for cell, count in _cells(layer, x.lanes):
                    grad = where(won[cell].vector(count) < 0, g.repeat(0), grads[cell].vector(count))
                    totals[output].store(totals[output].vector() + grad)
                for channel in loop(layer.inputs):
                    for first in range(0, across, span):
                        columns, home = range(first, min(first + span, across)), sums[output, channel]
                        tile = {tap: Variable(home[tap].vector()) for tap in itertools.product(range(down), columns)}
                        for cell, count in _cells(layer, x.lanes):
                            offset = won[cell].vector(count) - firsts[cell].vector()
                            lower, grad = offset > 1, grads[cell].vector(count)
                            rows = where(lower | (offset < 0), g.repeat(0), grad), where(lower, grad, g.repeat(0))
                            later = where(lower, offset - layer.result[1], offset) > 0
                            for i in range(down + 1):
                                line = (sheets.at(channel, i, cell)[j].vector() for j in (*columns, columns.stop))
                                for j, (left, right) in zip(columns, itertools.pairwise(line), strict=True):
                                    value = where(later, right, left)
                                    for row in (row for row in (0, 1) if 0 <= i - row < down):
                                        tile[i - row, j].set(multiply_add(rows[row], value, tile[i - row, j]))
                        for tap, total in tile.items():
                            home[tap].store(total)
        for output in loop(layer.outputs):
            db[client, output].store(totals[output].vector().total())
            for channel in loop(layer.inputs):
                for top in loop(down):
                    for j in range(across):
                        dw[client, output, top, j, channel].store(sums[output, channel, top, j].vector().total())


@self_test(_forward)
def _test_forward(run: Run, constants: Any, x: Tensor, weight: Tensor, bias: Any, *results: Tensor) -> Pairs:
    layer, relu, by_rows = constants
    x = reference.images(x, layer.inputs, layer.image, 'planes' if by_rows else 'pixels')
    weight, ours = reference.filters(weight, layer), [reference.images(y, layer.outputs, layer.pooled) for y in results]
    bias = None if bias is None else dummy(bias, *weight.shape[:2])
    run(x, weight, bias, *ours)
    return zip(ours, reference.pool(reference.convolve(layer, x, weight, bias), relu), strict=True)


@self_test(_filter_gradient)
def _test_filter_gradient(run: Run, constants: Any, g: Tensor, winners: Tensor, x: Tensor, *_: Tensor) -> Pairs:
    layer, by_rows = constants
    x = reference.images(x, layer.inputs, layer.image, 'planes' if by_rows else 'pixels')
    winners = reference.pool(reference.images(g, layer.outputs, layer.result), relu=True)[1].to(winners.dtype)
    g, results = reference.images(g, layer.outputs, layer.pooled), reference.blank_gradients(g, layer)
    run(g, winners.contiguous(), x, *results)
    expected = reference.gradients(layer, reference.unpool(layer, g, winners), x, reference.filters(x, layer))
    return zip(results, expected[1:], strict=True)
