"""A convolution with pixels in the vectors, and its backward pass. Each channel of an image is a contiguous plane.

For each column of the kernel, a plane is copied into a *sheet*: shifted by that column, and as wide as the result. A
tap's share in the whole result is then one contiguous run of a sheet, so few lanes are idle whatever the channels. With
a stride, the rows are dealt out to that many sheets, one for each *phase*.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fling.engine.backends.cpu.narrow import reference
from fling.engine.backends.cpu.narrow.layer import Layer, in_planes, round_up
from fling.engine.trees import clients_in, spread_each
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, self_test
from fling.jit.language import (
    Array,
    Index,
    Number,
    Variable,
    gathered,
    loop,
    minimum,
    multiply_add,
    picked,
    shared_loop,
    strips,
    totals,
)

_MAX_POINTERS = 9
"""The rows of a tile whose addresses stay in registers."""
_BUSY = 8
"""The independent sums that keep a core's arithmetic busy."""
_SUMMED_VECTORS = 64
_MAX_SUMMED_NUMBERS = 2**16
"""The filters' gradient takes so many images at once that adding up the lanes is rare, if their sheets are no more."""


def convolve(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer.require_operands(x, weight, bias)
    clients = clients_in(x, weight, bias)
    y = x.new_empty(clients, x.shape[1], weight.shape[1], *layer.result)
    _forward(layer, *spread_each(clients, in_planes(x), weight, bias), y)
    return y


def convolve_backward(
    layer: Layer, g: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """As ``convolution_backward``."""
    layer.require_operands(x, weight)
    layer.require_gradient(x, layer.result, g)
    clients, dw, db = clients_in(g, x, weight), None, None
    dx = x.new_empty(clients, *x.shape[1:]) if wanted[0] else None
    if any(wanted[1:]):
        dw, db = g.new_empty(clients, g.shape[2], *layer.kernel, layer.inputs), g.new_empty(clients, g.shape[2])
    _backward(layer, *spread_each(clients, in_planes(g), in_planes(x), weight), dx, dw, db)
    return dx, None if dw is None else dw.movedim(-1, 2), db


def _from(first: Index, array: Array) -> Array:
    """The array from that place of its first axis on."""
    return array[first].strided(*array.strides)


def _pitch(length: int, lanes: int) -> int:
    """Room for a run and a vector's excess. An odd number of vectors keeps the runs out of each other's cache lines."""
    return (math.ceil(length / lanes) + 1 | 1) * lanes


def _sheets_shape(layer: Layer, lanes: int) -> tuple[int, ...]:
    length = math.ceil(layer.padded[0] / layer.stride[0]) * layer.result[1]
    return layer.stride[0], layer.kernel[1], layer.inputs, _pitch(length, lanes)


def _tap(layer: Layer, sheets: Array, i: Index, j: Index) -> Array:
    """For each channel, the run that this tap multiplies."""
    return sheets[i % layer.stride[0], j, 0, i // layer.stride[0] * layer.result[1]].strided(*sheets.strides[2:])


def _deal(layer: Layer, image: Array, sheets: Array) -> None:
    """The padding is never written. Each store's excess is zeros, which the next row overwrites."""
    lanes, width, columns = image.lanes, layer.image[1], layer.result[1]
    for channel in loop(layer.inputs):
        for row in loop(layer.image[0]):
            vectors = image[channel, row].vectors(width)
            for j, left in itertools.product(range(layer.kernel[1]), range(0, columns, lanes)):
                places = [q * layer.stride[1] + j - layer.padding[1] for q in range(left, min(left + lanes, columns))]
                dealt = gathered(vectors, [place if 0 <= place < width else None for place in places])
                short = picked(dealt, dealt, range(max(2, 1 << (len(places) - 1).bit_length())))
                _tap(layer, sheets, row + layer.padding[0], j)[channel, left].store(short)


def _collect(layer: Layer, sheets: Array, image: Array) -> None:
    """The way back: each pixel is the sum of its places in the sheets."""
    lanes, width, columns = image.lanes, layer.image[1], layer.result[1]
    for channel in loop(layer.inputs):
        for row in loop(layer.image[0]):
            runs = (_tap(layer, sheets, row + layer.padding[0], j)[channel] for j in range(layer.kernel[1]))
            lines = [run.vectors(round_up(columns, lanes)) for run in runs]
            for left in range(0, width, lanes):
                shares = []
                for j, line in enumerate(lines):
                    places = [divmod(q + layer.padding[1] - j, layer.stride[1]) for q in range(left, left + lanes)]
                    shares.append(gathered(line, [q if 0 <= q < columns and not rest else None for q, rest in places]))
                image[channel, row].strided(1)[left].store(sum(shares[1:], shares[0]), width - left)


@functools.cache
def _tile(broadcast: int, loaded: int) -> tuple[int, int]:
    """How many of each side's rows to multiply at once, with all their sums in registers."""

    def cycles(tile: tuple[int, int]) -> float:
        rows, columns = tile
        each = max(rows * columns, _BUSY, rows + 2 * columns) + (rows + 2 * columns) / 4
        return math.ceil(broadcast / rows) * math.ceil(loaded / columns) * each

    tiles = itertools.product(range(1, _MAX_POINTERS + 1), repeat=2)
    return min(((a, b) for a, b in tiles if a * b + min(a, b) + 2 <= REGISTERS), key=cycles)


def _tiles(outputs: int, pixels: int, lanes: int) -> Iterator[tuple[list[Index], Index, int]]:
    """Each tile's outputs, its first pixel and its vectors. Outputs past the last are copies of the last."""
    vectors = math.ceil(pixels / lanes)
    height, most = _tile(outputs, vectors)
    count = math.ceil(vectors / most)
    width, wider = divmod(vectors, count)
    for size, start, stop in ((width + 1, 0, wider * (width + 1)), (width, wider * (width + 1), vectors)):
        for first in loop(stop * lanes, start * lanes, size * lanes) if start < stop else ():
            for top in loop(outputs, step=height):
                yield [minimum(top + row, outputs - 1) for row in range(height)], first, size


def _add_products(sums: list[list[Variable]], factors: list[Array], runs: Array, depth: int) -> None:
    """``sums[a][b] += factors[a][k] * (vector b of runs[k])``, for each ``k``."""
    for k in loop(depth):
        vectors = runs[k].vectors(len(sums[0]) * runs.lanes)
        for factor, line in zip(factors, sums, strict=True):
            scale = runs.repeat(factor[k].scalar())
            for total, vector in zip(line, vectors, strict=True):
                total.set(multiply_add(scale, vector, total))


@kernel
def _forward(layer: Layer, x: Array, weight: Array, bias: Array | None, y: Array) -> None:
    lanes, pixels, batch = x.lanes, math.prod(layer.result), y.shape[1]
    sheets = x.scratch(*_sheets_shape(layer, lanes))
    sheets.clear()
    for turn in shared_loop(y.shape[0] * batch * layer.groups):
        client, sample, group = turn // layer.groups // batch, turn // layer.groups % batch, turn % layer.groups
        _deal(layer, _from(group * layer.inputs, x[client, sample]), sheets)
        for own, first, size in _tiles(layer.outputs, pixels, lanes):
            outputs = [group * layer.outputs + output for output in own]
            shifts = [x.repeat(bias[client, output].scalar() if bias else 0) for output in outputs]
            sums = [[Variable(shift) for _ in range(size)] for shift in shifts]
            for i in loop(layer.kernel[0]):
                for j in loop(layer.kernel[1]):
                    factors = [weight[client, output, 0, i, j].strided(weight.strides[2]) for output in outputs]
                    runs = _tap(layer, sheets, i, j)[0, first].strided(sheets.strides[2])
                    _add_products(sums, factors, runs, layer.inputs)
            for output, line in zip(outputs, sums, strict=True):
                for index, total in enumerate(line):
                    start, ragged = first + index * lanes, index == size - 1 and pixels % lanes
                    y[client, sample, output].strided(1)[start].store(total, pixels - start if ragged else None)


@kernel
def _backward(layer: Layer, g: Array, x: Array, weight: Array, dx: Array | None, dw: Array | None, db: Array) -> None:
    """The gradients are copied between zeros, which stand for the rows above and below the result."""
    lanes, pixels, shape = x.lanes, math.prod(layer.result), _sheets_shape(layer, x.lanes)
    margin = round_up((layer.kernel[0] - 1) // layer.stride[0] * layer.result[1], lanes) if dx else 0
    pitch = _pitch(margin + shape[-1] if dx else pixels, lanes)
    room = _MAX_SUMMED_NUMBERS // (math.prod(shape) + layer.outputs * pitch)
    together = max(1, min(_SUMMED_VECTORS * lanes // pixels, room)) if dw else 1
    padded = x.scratch(together, layer.outputs, pitch)
    padded.clear()
    grads = padded[0, 0, margin].strided(*padded.strides)
    spare, filters = x.scratch(*shape), _FilterSums(layer, x, together) if dw else None
    for turn in shared_loop(g.shape[0] * layer.groups):
        client, inputs, outputs = turn // layer.groups, *(turn % layer.groups * n for n in layer[:2])
        if filters:
            filters.clear()
        for start in loop(g.shape[1], step=together):
            count = minimum(g.shape[1] - start, together)
            for index in loop(count):
                for output in loop(layer.outputs):
                    source, total = g[client, start + index, outputs + output].strided(1), Variable(x.repeat(0))
                    for pixel, rest in strips(pixels, lanes):
                        grads[index, output, pixel].store(grad := source[pixel].vector(rest))
                        total.set(total + grad)
                    if filters:
                        filters.biases[output].store(filters.biases[output].vector() + total)
                if dx:
                    _spread(layer, grads[index], _from(outputs, weight[client]), spare)
                    _collect(layer, spare, _from(inputs, dx[client, start + index]))
                if filters:
                    _deal(layer, _from(inputs, x[client, start + index]), filters.sheets[index])
            if filters:
                filters.add(grads, count)
        if filters and dw:
            filters.write(_from(outputs, dw[client]), _from(outputs, db[client]))


def _spread(layer: Layer, grads: Array, weight: Array, sheets: Array) -> None:
    """The gradient of those rows of the sheets that hold the image."""
    step, columns, lanes = layer.stride[0], layer.result[1], grads.lanes
    top, bottom = layer.padding[0] // step, (layer.padding[0] + layer.image[0] - 1) // step + 1
    for phase in loop(step):
        for rows, first, size in _tiles(layer.kernel[1] * layer.inputs, (bottom - top) * columns, lanes):
            places, start = [(row // layer.inputs, row % layer.inputs) for row in rows], top * columns + first
            sums = [[Variable(grads.repeat(0)) for _ in range(size)] for _ in rows]
            for i in loop(layer.kernel[0], phase, step):
                factors = [weight[0, channel, i, j].strided(weight.strides[0]) for j, channel in places]
                runs = grads[0, start - i // step * columns].strided(grads.strides[0])
                _add_products(sums, factors, runs, layer.outputs)
            for place, line in zip(places, sums, strict=True):
                for index, total in enumerate(line):
                    sheets[phase, *place, start + index * lanes].store(total)


class _FilterSums:
    """The gradients of one group's filters and biases: dot products of the result's gradient and runs of a sheet."""

    def __init__(self, layer: Layer, like: Array, together: int) -> None:
        self._layer, self._taps = layer, layer.inputs * math.prod(layer.kernel)
        self._tile = _tile(layer.outputs, self._taps)
        self._counts = math.ceil(layer.outputs / self._tile[0]), math.ceil(self._taps / self._tile[1])
        self._sums = like.scratch(*self._counts, round_up(math.prod(self._tile), like.lanes))
        self.biases = like.scratch(layer.outputs, like.lanes)
        self.sheets = like.scratch(together, *_sheets_shape(layer, like.lanes))
        self.sheets.clear()

    def clear(self) -> None:
        self._sums.clear()
        self.biases.clear()

    def _place(self, tap: Index) -> tuple[Index, ...]:
        """The channel, row and column of a tap. Those that read one sheet are neighbours."""
        down, across = self._layer.kernel
        return tap // (down * across), tap % down, tap // down % across

    def add(self, grads: Array, count: Number) -> None:
        """The share of the first ``count`` images."""
        layer, (height, width), lanes = self._layer, self._tile, grads.lanes
        for a in loop(self._counts[0]):
            outputs = [minimum(a * height + row, layer.outputs - 1) for row in range(height)]
            for b in loop(self._counts[1]):
                places = [self._place(minimum(b * width + column, self._taps - 1)) for column in range(width)]
                sums = {place: Variable(grads.repeat(0)) for place in itertools.product(range(height), range(width))}
                for index in loop(count):
                    runs = [_tap(layer, self.sheets[index], i, j)[channel] for channel, i, j in places]
                    for pixel, rest in strips(math.prod(layer.result), lanes):
                        left = functools.cache(lambda row: grads[index, outputs[row], pixel].vector())  # noqa: B023
                        right = functools.cache(lambda column: runs[column][pixel].vector(rest))  # noqa: B023
                        for row, column in sorted(sums, key=lambda place: place[height < width]):
                            sums[row, column].set(multiply_add(left(row), right(column), sums[row, column]))
                for part, total in enumerate(totals(list(sums.values()))):
                    home = self._sums[a, b, part * lanes]
                    home.store(home.vector() + total)

    def write(self, dw: Array, db: Array) -> None:
        height, width = self._tile
        for output in loop(self._layer.outputs):
            db[output].store(self.biases[output].vector().total())
            sums = self._sums[output // height, 0, output % height * width].strided(*self._sums.strides[1:])
            for tap in loop(self._taps):
                channel, i, j = self._place(tap)
                dw[output, i, j, channel].store(sums[tap // width, tap % width].scalar())


def _example(layer: Layer, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Images before and after the layer, and its filters."""
    x = reference.images(like, layer.groups * layer.inputs, layer.image)
    return x, reference.images(like, layer.groups * layer.outputs, layer.result), reference.filters(like, layer)


@self_test(_forward)
def _test_forward(run: Run, layer: Layer, like: Tensor, _: Tensor, bias: Tensor | None, __: Tensor) -> Pairs:
    x, y, weight = _example(layer, like)
    bias = None if bias is None else dummy(bias, *weight.shape[:2])
    run(x, weight, bias, y)
    return [(y, reference.convolve(layer, x, weight, bias))]


@self_test(_backward)
def _test_backward(run: Run, layer: Layer, like: Tensor, *args: Any) -> Pairs:
    x, g, weight = _example(layer, like)
    blanks = x.clone(), *reference.blank_gradients(g, layer)
    results = [None if wanted is None else blank for wanted, blank in zip(args[2:], blanks, strict=True)]
    run(g, x, weight, *results)
    return zip(results, reference.gradients(layer, g, x, weight, of_input=True), strict=True)
