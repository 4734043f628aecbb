"""The forward pass. With ``fold`` pixels in a vector, the kernel is ``fold - 1`` taps wider, and padded with zeros."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling import jit
from fling.engine.cohort.narrow import planar, reference
from fling.engine.cohort.narrow.layer import Layer, copy_image, inside, new_images, order_of, rectified, round_up
from fling.engine.cohort.rules import clients_in, spread_each
from fling.engine.kernels.pooling import best_of
from fling.jit import Array, Pairs, Run, Variable, dummy, kernel, loop, multiply_add, self_test, shared_loop


def convolve(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool = False) -> Tensor:
    """``flipped`` reads each filter backwards."""
    layer.require_operands(x, weight, bias)
    y = new_images(x, clients_in(x, weight, bias), layer.outputs, layer.result, joined=True)
    _convolve((layer, order_of(x), flipped, False), *spread_each(len(y), x, weight, bias), y, None)
    return y


def convolve_and_pool(
    layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False
) -> tuple[Tensor, ...]:
    """``max_pool2d_with_indices`` of the convolution, over whole 2x2 cells. The indices have 32 bits.

    With ``relu``, the results are ``rectified``.
    """
    if planar.suits(layer, x.dtype):
        return planar.convolve_and_pool(layer, relu, x, weight, bias)
    layer.require_operands(x, weight, bias)
    y = new_images(x, clients_in(x, weight, bias), layer.outputs, layer.pooled, joined=False)
    winners = torch.empty_like(y, dtype=torch.int32)
    _convolve((layer, order_of(x), False, relu), *spread_each(len(y), x, weight, bias), y, winners)
    return y, winners


class _Tile(NamedTuple):
    rows: int
    vectors: int


def _tile(rows: int, vectors: int, taps: int) -> _Tile:
    """The part of a result of ``rows`` by ``vectors`` that stays in registers, beside a row of ``taps`` filters."""
    registers = jit.REGISTERS - taps - 2

    def cost(tile: _Tile) -> float:
        return math.ceil(rows / tile.rows) * math.ceil(vectors / tile.vectors) * (max(math.prod(tile), 8) + 1)

    tiles = [_Tile(*sides) for sides in itertools.product(range(1, registers + 1), repeat=2)]
    return min((tile for tile in tiles if math.prod(tile) <= registers), key=cost)


@kernel
def _convolve(
    constants: tuple[Layer, str, bool, bool],
    x: Array,
    weight: Array,
    bias: Array | None,
    y: Array,
    winners: Array | None,
) -> None:
    layer, order, flipped, relu = constants
    (fold, pitch), (down, across) = layer.folding(x.lanes), layer.kernel
    tile = _tile(layer.result[0], math.ceil(layer.result[1] / fold), across + fold - 1)
    height, width = round_up(layer.result[0], tile.rows), round_up(layer.result[1], tile.vectors * fold)
    image, result = x.scratch(height + down - 1, width + across - 1, layer.inputs), x.scratch(height, width, pitch)
    filters, shifts = x.scratch(down, layer.inputs, across + fold - 1, fold * pitch), x.scratch(fold, pitch)
    for each in (image, filters, shifts):
        each.clear()
    for client in shared_loop(y.shape[0]):
        for output in loop(layer.outputs):
            for pixel in range(fold if bias else 0):
                shifts[pixel, output].store(bias[client, output].scalar())  # type: ignore[index]
            for i in loop(down):
                for channel in loop(layer.inputs):
                    for j in range(across):
                        tap = (down - 1 - i, across - 1 - j) if flipped else (i, j)
                        value = weight[client, output, channel, *tap].scalar()
                        for pixel in range(fold):
                            filters[i, channel, j + pixel, pixel * pitch + output].store(value)
        for sample in loop(y.shape[1]):
            copy_image(order, (layer.inputs, *layer.image), x[client, sample], inside(layer, image))
            for lane in loop(fold * pitch, step=x.lanes):
                for top in loop(height, step=tile.rows):
                    for left in loop(width, step=tile.vectors * fold):
                        corner = image[top, left].strided(*image.strides)
                        own = filters[0, 0, 0, lane].strided(*filters.strides)
                        for (row, vector), total in _sums(layer, tile, fold, corner, own, shifts[0, lane]).items():
                            result[top, left, lane].strided(*result.strides)[row, vector * fold].store(total)
            if winners:
                _pool(layer, relu, result, y[client, sample], winners[client, sample])
            else:
                copy_image('pixels', (layer.outputs, *layer.result), y[client, sample], result, outwards=True)


def _sums(
    layer: Layer, tile: _Tile, fold: int, image: Array, filters: Array, shifts: Array
) -> dict[tuple[int, ...], Variable]:
    """One tile. Each input is read once for a row of taps."""
    sums = {place: Variable(shifts.vector()) for place in itertools.product(*map(range, tile))}
    for i in loop(layer.kernel[0]):
        for channel in loop(layer.inputs):
            taps = [filters[i, channel, j].vector() for j in range(layer.kernel[1] + fold - 1)]
            inputs = image[i, 0, channel].strided(*image.strides)
            for row, column in itertools.product(range(tile.rows), range(tile.vectors * fold + layer.kernel[1] - 1)):
                value = image.repeat(inputs[row, column].scalar())
                for vector in range(tile.vectors):
                    if 0 <= column - vector * fold < len(taps):
                        sums[row, vector].set(multiply_add(value, taps[column - vector * fold], sums[row, vector]))
    return sums


def _pool(layer: Layer, relu: bool, result: Array, y: Array, winners: Array) -> None:
    height, width = layer.result
    for row in loop(height // 2):
        for column in loop(width // 2):
            first = winners.repeat(2 * row * width + 2 * column)
            for channel in range(0, layer.outputs, y.lanes):
                cell = result[2 * row, 2 * column, channel].strided(*result.strides)
                corners = [(cell[i, j].vector(), first + (i * width + j)) for i in (0, 1) for j in (0, 1)]
                pooled = best_of(corners)
                for target, value in zip((y, winners), rectified(*pooled) if relu else pooled, strict=True):
                    target[channel, row, column].store(value, layer.outputs - channel)


@self_test(_convolve)
def _test_convolve(run: Run, constants: Any, x: Tensor, weight: Tensor, bias: Any, y: Tensor, winners: Any) -> Pairs:
    layer, order, flipped, relu = constants
    x, weight = reference.images(x, layer.inputs, layer.image, order), reference.filters(weight, layer)
    bias = None if bias is None else dummy(bias, *weight.shape[:2])
    y = reference.images(y, layer.outputs, layer.result if winners is None else layer.pooled, 'pixels')
    winners = None if winners is None else torch.zeros_like(y, dtype=winners.dtype)
    run(x, weight, bias, y, winners)
    expected = reference.convolve(layer, x, weight.flip(3, 4) if flipped else weight, bias)
    return [(y, expected)] if winners is None else zip((y, winners), reference.pool(expected, relu), strict=True)
