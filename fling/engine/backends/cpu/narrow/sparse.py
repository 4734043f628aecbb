"""The backward pass of a convolution whose result was max-pooled.

The gradient that comes back through a 2x2 pool is three quarters zeros, so only its winners are visited. Each adds a
multiple of one patch of the image to a filter's gradient, and of the filter to that patch's gradient. An image of few
channels is first copied into upright strips as wide as the kernel, in which every patch is contiguous.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.backends.cpu.narrow import reference
from fling.engine.backends.cpu.narrow.layer import Layer, copy_image, inside, new_images, order_of, round_up
from fling.engine.trees import clients_in, spread, spread_each
from fling.jit.compiler import REGISTERS, Pairs, Run, kernel, require, self_test
from fling.jit.language import Array, Index, Number, Variable, loop, multiply_add, shared_loop, when, where


def unpool_and_convolve(
    layer: Layer, g: Tensor, winners: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """``convolution_backward`` of the gradient that ``g`` becomes on its way back through any max-pool.

    Winners are flat indices into the layer's result, and -1 stands for no gradient.
    """
    layer.require_operands(x, weight)
    layer.require_gradient(x, g.shape[3:], g, winners)
    require(g.dim() == 5 and g.shape[3] * g.shape[4] <= math.prod(layer.result), 'narrow convolution')
    clients, order, dx = clients_in(g, winners, x, weight), order_of(x), None
    if wanted[0] and order == 'planes':
        dx = x.new_empty(clients, *x.shape[1:])
    elif wanted[0]:
        dx = new_images(x, clients, layer.inputs, layer.image, joined=x.stride(0) < x.stride(3))
    dw, db = g.new_empty(clients, layer.outputs, *layer.kernel, layer.inputs), g.new_empty(clients, layer.outputs)
    filters = spread(weight.movedim(2, -1).contiguous(), clients) if wanted[0] else None
    planar = g.is_contiguous() and winners.is_contiguous()
    _backward((layer, order, planar), *spread_each(clients, g, winners, x), filters, dx, dw, db)
    return dx, dw.movedim(-1, 2), db


class _Shape(NamedTuple):
    pitch: int
    """The distance between the rows of a strip, and of a filter."""
    patch: int
    run: int
    """The vectors of a patch that are in registers together."""
    group: int
    """The filters that are."""
    planar: bool
    """Whether each channel's gradients and winners are contiguous."""
    in_strips: bool = True

    @classmethod
    def of(cls, layer: Layer, lanes: int, aligned: bool, planar: bool) -> '_Shape':
        pitch = round_up(layer.kernel[1] * layer.inputs, lanes if aligned else 1)
        vectors, most = math.ceil(layer.kernel[0] * pitch / lanes), (REGISTERS - 4) // 2
        if not layer.needs_strips(lanes):
            run = max(size for size in range(1, most + 1) if pitch // lanes % size == 0)
            return cls(pitch, vectors * lanes, run, 1, planar, in_strips=False)
        run = math.ceil(vectors / math.ceil(vectors / most))
        group = max(size for size in range(1, most // run + 1) if layer.outputs % size == 0)
        return cls(pitch, round_up(vectors, run) * lanes, run, group, planar)


class _Scratch(NamedTuple):
    """One set for values, and one for their gradients."""

    image: Array
    strips: Array
    filters: Array
    biases: Array

    @classmethod
    def of(cls, like: Array, layer: Layer, shape: _Shape) -> '_Scratch':
        """A patch's last vectors reach past it, so there are spare strips."""
        height, spare = layer.padded[0], math.ceil(shape.patch / shape.pitch / layer.padded[0])
        image, strips = (*layer.padded, layer.inputs), (layer.result[1] + spare, height, shape.pitch)
        sizes = image, strips if shape.in_strips else (1,), (layer.outputs, shape.patch), (layer.outputs, like.lanes)
        made = cls(*(like.scratch(*each) for each in sizes))
        for each in made:
            each.clear()
        return made


@kernel
def _backward(
    constants: tuple[Layer, str, bool],
    g: Array,
    winners: Array,
    x: Array,
    weight: Array,
    dx: Array | None,
    dw: Array,
    db: Array,
) -> None:
    (layer, order, planar), lanes = constants, x.lanes
    shape = _Shape.of(layer, lanes, dx is not None, planar)  # Adding to memory is far quicker in aligned vectors.
    sides, line = (layer.inputs, *layer.image), layer.kernel[1] * layer.inputs
    values, gradients = (_Scratch.of(x, layer, shape) for _ in range(2))
    starts, lists = winners.scratch(*layer.result), [each.scratch(math.prod(layer.result)) for each in (g, winners)]
    for row in loop(layer.result[0]):
        for column in loop(layer.result[1]):
            in_image = (row * layer.padded[1] + column) * layer.inputs
            starts[row, column].store((column * layer.padded[0] + row) * shape.pitch if shape.in_strips else in_image)
    for client in shared_loop(dw.shape[0]):
        gradients.filters.clear()
        gradients.biases.clear()
        for output, i, lane in _filter_pieces(layer, lanes) if dx else ():
            piece = weight[client, output, i].strided(1)[lane].vector(line - lane)
            values.filters[output, i * shape.pitch + lane].store(piece)
        for sample in loop(x.shape[1]):
            copy_image(order, sides, x[client, sample], inside(layer, values.image))
            for place in loop(math.prod(sides), step=lanes) if order == 'planes' else ():
                for each in (x, dx) if dx else (x,):
                    each[client, sample].prefetch(each.strides[1] + place)
            for source, target in _strip_pieces(layer, values, lanes) if shape.in_strips else ():
                target.store(source.vector())
            for first in loop(layer.outputs, step=shape.group):
                cells = _cells(shape, g[client, sample], winners[client, sample], first, lists)
                for part in loop(shape.patch, step=shape.run * lanes):
                    _visit_winners(shape, first, part, cells(), starts.strided(1), values, gradients, dx is not None)
            if dx:
                for target, source in _strip_pieces(layer, gradients, lanes) if shape.in_strips else ():
                    target.store(target.vector() + source.vector())
                order_of_dx = order if order == 'planes' else 'pixels'
                copy_image(order_of_dx, sides, dx[client, sample], inside(layer, gradients.image), outwards=True)
                gradients.image.clear()
                gradients.strips.clear()
        for output, i, lane in _filter_pieces(layer, lanes):
            piece = gradients.filters[output, i * shape.pitch + lane].vector()
            dw[client, output, i].strided(1)[lane].store(piece, line - lane)
        for output in loop(layer.outputs):
            db[client, output].store(gradients.biases[output].scalar())


_Cells = Iterator[list[tuple[Number, Number]]]
"""A loop over the cells of the pool. Each has a gradient and a winner for each filter of a group."""


def _visit_winners(
    shape: _Shape,
    first: Index,
    part: Index,
    cells: _Cells,
    starts: Array,
    values: _Scratch,
    gradients: _Scratch,
    both: bool,
) -> None:
    """One image's share in a ``part`` of the filters from ``first`` on; with ``both``, theirs in the image's too."""
    outputs, lanes = [first + index for index in range(shape.group)], values.image.lanes
    offsets = [part + vector * lanes for vector in range(shape.run)]
    sums = [[Variable(gradients.filters[output, at].vector()) for at in offsets] for output in outputs]
    filters = [[values.filters[output, at].vector() for at in offsets] for output in outputs]
    biases = [Variable(gradients.biases[output].vector()) for output in outputs]
    sources = [
        each.strips.strided(1)[part] if shape.in_strips else each.image[part // shape.pitch, 0, part % shape.pitch]
        for each in (values, gradients)
    ]
    for entries in cells:
        for (value, winner), own_sums, own_filters, bias in zip(entries, sums, filters, biases, strict=True):
            grad, start = values.image.repeat(value), starts[winner].scalar()
            patch, grad_patch = (each.strided(1)[start].strided(lanes) for each in sources)
            bias.set(bias + grad)
            for index, (total, piece) in enumerate(zip(own_sums, own_filters, strict=True)):
                total.set(multiply_add(grad, patch[index].vector(), total))
                if both:
                    grad_patch[index].store(multiply_add(grad, piece, grad_patch[index].vector()))
    for output, own_sums, bias in zip(outputs, sums, biases, strict=True):
        for at, total in zip(offsets, own_sums, strict=True):
            gradients.filters[output, at].store(total)
        with when(part < 1):
            gradients.biases[output].store(bias)


def _cells(shape: _Shape, g: Array, winners: Array, first: Index, lists: Sequence[Array]) -> Callable[[], _Cells]:
    """For the group of filters from ``first`` on. A filter that is alone has a long patch, so it pays to skip zeros."""

    def every_cell() -> _Cells:
        for row in loop(g.shape[1]):
            for column in loop(g.shape[2]):
                places = [(first + index, row, column) for index in range(shape.group)]
                cells = [(g[place].scalar(), winners[place].scalar()) for place in places]
                yield [(where(winner < 0, 0, value), where(winner < 0, 0, winner)) for value, winner in cells]

    if shape.group > 1:
        return every_cell
    count = _list_nonzeros(g[first], winners[first], lists, shape.planar)
    return lambda: ([(lists[0][index].scalar(), lists[1][index].scalar())] for index in loop(count))


def _list_nonzeros(g: Array, winners: Array, lists: Sequence[Array], planar: bool) -> Number:
    """Write one channel's gradients and winners to the lists, less those that a ReLU has zeroed, and count them."""
    count, cells = Variable(0), g.shape[0] * g.shape[1]
    for cell in loop(cells, step=g.lanes) if planar else ():
        value, winner = (each.strided(1)[cell].vector(cells - cell) for each in (g, winners))
        kept = value.differs(0) & (winner > -1)
        lists[0][count].pack(value, kept)
        count.set(count + lists[1][count].pack(winner, kept))
    for row in () if planar else loop(g.shape[0]):
        for column in loop(g.shape[1]):
            value, winner = g[row, column].scalar(), winners[row, column].scalar()
            lists[0][count].store(value)
            lists[1][count].store(winner)
            count.set(where(value.differs(0) & (winner > -1), count + 1, count))
    return count


def _filter_pieces(layer: Layer, lanes: int) -> Iterator[tuple[Index, Index, int]]:
    """The output channel, the row and the start of each vector of the filters."""
    for output in loop(layer.outputs):
        for row in loop(layer.kernel[0]):
            for lane in range(0, layer.kernel[1] * layer.inputs, lanes):
                yield output, row, lane


def _strip_pieces(layer: Layer, scratch: _Scratch, lanes: int) -> Iterator[tuple[Array, Array]]:
    """Each vector's place in the image and in the strips, ordered so that it overwrites the last one's excess."""
    for column in loop(layer.result[1]):
        for row in loop(layer.padded[0]):
            for lane in range(0, layer.kernel[1] * layer.inputs, lanes):
                yield scratch.image[row, column, lane], scratch.strips[column, row, lane]


@self_test(_backward)
def _test_backward(run: Run, constants: Any, g: Tensor, winners: Tensor, x: Tensor, filters: Any, *_: Any) -> Pairs:
    (layer, order, _planar), cells, both = constants, g.shape[3:], filters is not None
    g, x = reference.images(g, layer.outputs, cells), reference.images(x, layer.inputs, layer.image, order)
    winners = (torch.arange(g.numel()) * 7919 % (math.prod(layer.result) + 1) - 1).to(winners.dtype).view(g.shape)
    weight, (dw, db) = reference.filters(filters if both else x, layer), reference.blank_gradients(g, layer)
    dx = reference.images(x, layer.inputs, layer.image, order if order == 'planes' else 'pixels') if both else None
    run(g, winners, x, weight.movedim(2, -1).contiguous() if both else None, dx, dw, db)
    expected = reference.gradients(layer, reference.unpool(layer, g, winners), x, weight, both)
    return zip((dx, dw, db), expected, strict=True)
