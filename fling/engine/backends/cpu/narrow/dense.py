"""A convolution and its 2x2 max-pool, with channels in the vectors.

With ``fold`` pixels in a vector, the kernel is ``fold - 1`` taps wider, and padded with zeros.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.backends.cpu.narrow import planar, reference
from fling.engine.backends.cpu.narrow.layer import Layer, copy_image, inside, new_images, order_of, rectified, round_up
from fling.engine.backends.cpu.pooling import best_of
from fling.engine.trees import clients_in, spread_each
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, self_test
from fling.jit.language import Array, Variable, loop, multiply_add, shared_loop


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
    _convolve((layer, order_of(x), relu), *spread_each(len(y), x, weight, bias), y, winners)
    return y, winners


class _Tile(NamedTuple):
    rows: int
    vectors: int


def _tile(rows: int, vectors: int, taps: int) -> _Tile:
    """The part of a result of ``rows`` by ``vectors`` that stays in registers, beside a row of ``taps`` filters."""
    registers = REGISTERS - taps - 2

    def cost(tile: _Tile) -> float:
        return math.ceil(rows / tile.rows) * math.ceil(vectors / tile.vectors) * (max(math.prod(tile), 8) + 1)

    tiles = [_Tile(*sides) for sides in itertools.product(range(1, registers + 1), repeat=2)]
    return min((tile for tile in tiles if math.prod(tile) <= registers), key=cost)


@kernel
def _convolve(
    constants: tuple[Layer, str, bool], x: Array, weight: Array, bias: Array | None, y: Array, winners: Array
) -> None:
    layer, order, relu = constants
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
                        value = weight[client, output, channel, i, j].scalar()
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
            _pool(layer, relu, result, y[client, sample], winners[client, sample])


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
    layer, order, relu = constants
    x, weight = reference.images(x, layer.inputs, layer.image, order), reference.filters(weight, layer)
    bias = None if bias is None else dummy(bias, *weight.shape[:2])
    y = reference.images(y, layer.outputs, layer.pooled, 'pixels')
    run(x, weight, bias, y, winners := torch.zeros_like(y, dtype=winners.dtype))
    return zip((y, winners), reference.pool(reference.convolve(layer, x, weight, bias), relu), strict=True)
