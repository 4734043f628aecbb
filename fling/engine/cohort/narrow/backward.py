"""The backward pass of a narrow convolution."""

import functools
import math
import operator
from collections.abc import Sequence

from torch import Tensor

from fling import jit
from fling.engine.cohort.narrow import reference
from fling.engine.cohort.narrow.forward import convolve
from fling.engine.cohort.narrow.layer import Layer, copy_image, inside, order_of, round_up
from fling.engine.cohort.rules import clients_in, spread
from fling.jit import Array, Pairs, Run, Variable, kernel, loop, multiply_add, self_test, shared_loop


def convolve_backward(
    layer: Layer, g: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """As ``convolution_backward``. The input's gradient is a convolution of ``g`` with the filters turned round."""
    layer.require_operands(x, weight)
    layer.require_gradient(x, layer.result, g)
    dx = dw = db = None
    if wanted[0]:
        padding = tuple(size - 1 - pad for size, pad in zip(layer.kernel, layer.padding, strict=True))
        reverse = Layer(layer.outputs, layer.inputs, layer.result, layer.kernel, padding)
        dx = convolve(reverse, g, weight.transpose(1, 2), None, flipped=True)
    if any(wanted[1:]):
        clients = clients_in(g, x)
        dw, db = g.new_empty(clients, layer.outputs, *layer.kernel, layer.inputs), g.new_empty(clients, layer.outputs)
        _filter_gradient((layer, order_of(g), order_of(x)), spread(g, clients), spread(x, clients), dw, db)
        dw = dw.movedim(-1, 2)
    return dx, dw, db


@kernel
def _filter_gradient(constants: tuple[Layer, str, str], g: Array, x: Array, dw: Array, db: Array) -> None:
    """The sums for some taps of the widened kernel stay in registers over an image, and are unfolded at the end."""
    layer, order_of_g, order_of_x = constants
    (fold, pitch), (down, across), registers = layer.folding(x.lanes), layer.kernel, jit.REGISTERS - 4
    height, width, taps = layer.result[0], round_up(layer.result[1], fold), (across + fold - 1) * layer.inputs
    rows, run = down if down * taps <= registers else 1, math.ceil(taps / math.ceil(taps / registers))
    image, slopes = x.scratch(height + down + 1, width + across - 1, layer.inputs), x.scratch(height, width, pitch)
    sums, totals = x.scratch(down, round_up(taps, run), fold * pitch), x.scratch(fold * pitch)
    image.clear()
    slopes.clear()
    for client in shared_loop(dw.shape[0]):
        sums.clear()
        totals.clear()
        for sample in loop(x.shape[1]):
            copy_image(order_of_x, (layer.inputs, *layer.image), x[client, sample], inside(layer, image))
            copy_image(order_of_g, (layer.outputs, *layer.result), g[client, sample], slopes)
            for lane in loop(fold * pitch, step=x.lanes):
                for top in loop(down, step=rows):
                    for first in loop(taps, step=run):
                        homes = {(i, j): sums[top + i, first + j, lane] for i in range(rows) for j in range(run)}
                        tile = {place: Variable(home.vector()) for place, home in homes.items()}
                        total = Variable(totals[lane].vector())
                        for row in loop(height):
                            for column in loop(width, step=fold):
                                slope = slopes[row, column, lane].vector()
                                patch = image[top + row, column, first].strided(image.strides[0], 1)
                                total.set(total + slope)
                                for place, value in tile.items():
                                    value.set(multiply_add(patch[place].scalar(), slope, value))
                        for place, home in homes.items():
                            home.store(tile[place])
                        with jit.when(top + first < 1):
                            totals[lane].store(total)
        for output in loop(layer.outputs):
            lanes = [(pixel, pixel * pitch + output) for pixel in range(fold)]
            db[client, output].store(functools.reduce(operator.add, [totals[lane].scalar() for _, lane in lanes]))
            for i in loop(down):
                for tap in loop(across * layer.inputs):
                    shares = [sums[i, tap + pixel * layer.inputs, lane].scalar() for pixel, lane in lanes]
                    dw[client, output, i].strided(1)[tap].store(functools.reduce(operator.add, shares))


@self_test(_filter_gradient)
def _test_filter_gradient(run: Run, constants: tuple[Layer, str, str], g: Tensor, x: Tensor, *_: Tensor) -> Pairs:
    layer, order_of_g, order_of_x = constants
    g = reference.images(g, layer.outputs, layer.result, order_of_g)
    x, results = reference.images(x, layer.inputs, layer.image, order_of_x), reference.blank_gradients(g, layer)
    run(g, x, *results)
    return zip(results, reference.gradients(layer, g, x, reference.filters(x, layer))[1:], strict=True)
