"""One direction of one recurrent layer, from the first time to the last and back.

``inputs`` is ``[times, batch, gates * units]``, the part of the gates that comes from the layer's input. A state is
``[1 or 2, batch, units]``. The weight and the bias are those that apply to the last output.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.matmul import matmul
from fling.engine.backends.cpu.products import copy_transposed
from fling.engine.backends.cpu.recurrent.cells import SAVED, Cell
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, lanes_of, self_test
from fling.jit.language import Array, Number, Variable, loop, minimum, multiply_add, shared_runs
from fling.utils.torch_internals import needs_torchs_backward

_MAX_ROWS = 8


class Recurrence(torch.autograd.Function):
    """Returns ``h`` at each time, and the last state."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, inputs: Tensor, first: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, ...]:
        ctx.tile = tile = _tile(cell, first.shape[1])
        saved, states = _run_forward(functools.partial(_forward, tile), cell, inputs, first, weight, bias)
        ctx.save_for_backward(inputs, first, weight, bias, saved, states)
        return states[0, 1:].clone(), states[:, -1].clone()  # copies, since the caller may write to them

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, first, weight, bias, saved, states), cell = ctx.saved_tensors, ctx.tile.cell
        if any(map(needs_torchs_backward, grads)):
            given = inputs, first, weight, *[bias] * (bias is not None)
            return None, *torch.func.vjp(functools.partial(_by_torch, cell), *given)[1](grads), *[None] * (bias is None)
        run, needs = functools.partial(_backward, ctx.tile), ctx.needs_input_grad
        grad_inputs, grad_first, grad_products = _run_backward(run, cell, grads, saved, states, weight)
        rows = grad_products.flatten(0, 1)
        grad_weight = matmul(rows.T, states[0, :-1].flatten(0, 1)) if needs[3] else None
        return None, grad_inputs, grad_first, grad_weight, rows.sum(0) if needs[4] else None


def _by_torch(cell: Cell, inputs: Tensor, first: Tensor, weight: Tensor, bias: Any = None) -> tuple[Tensor, Tensor]:
    state: Any = first
    outputs = []
    for now in inputs:
        state, _ = cell.forward(now.chunk(cell.gates, 1), F.linear(state[0], weight, bias).chunk(cell.gates, 1), state)
        outputs.append(state[0])
    return torch.stack(outputs), torch.stack(state)


class _Tile(NamedTuple):
    """The sums that stay in registers: so many rows, each with as many vectors as the cell has gates."""

    cell: Cell
    rows: int


@functools.cache
def _tile(cell: Cell, batch: int) -> _Tile:
    most = min(_MAX_ROWS, (REGISTERS - 1) // cell.gates - 1)
    return _Tile(cell, min(range(most, 1, -1), key=lambda rows: -(-batch // rows) * (rows + 0.25)))


def _run_forward(run: Run, cell: Cell, inputs: Tensor, first: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, ...]:
    """What the cell saves at each time, and the states from before the first time to after the last."""
    (times, batch, _), units, lanes = inputs.shape, weight.shape[1], lanes_of(weight.dtype)
    by_gate = _padded(weight.contiguous().view(-1, units, units), 1, lanes).view(cell.gates, -1, lanes, units)
    panels = weight.new_empty(by_gate.shape[1], units, cell.gates, lanes)
    for gate in range(cell.gates):
        copy_transposed(by_gate[gate].mT, panels[:, :, gate])
    saved, states = inputs.new_empty(times, batch, SAVED * units), first.new_empty(len(first), times + 1, batch, units)
    states[:, 0] = first
    run(
        inputs.contiguous(),
        panels.flatten(2),
        weight.new_zeros(len(weight)) if bias is None else bias.contiguous(),
        saved,
        states,
    )
    return saved, states


def _run_backward(
    run: Run, cell: Cell, grads: Any, saved: Tensor, states: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the inputs, the first state and the products, from those of the outputs and the last state."""
    width = cell.gates * lanes_of(weight.dtype)
    panels = _padded(weight, 1, width).unflatten(1, (-1, width)).transpose(0, 1).contiguous()
    grad_inputs = saved.new_empty(*saved.shape[:2], len(weight))
    grad_products = grad_inputs if cell.adds_parts else torch.empty_like(grad_inputs)
    grad_state = grads[1].clone(memory_format=torch.contiguous_format)
    run(grads[0].contiguous(), panels, saved, states, grad_inputs, grad_products, grad_state)
    return grad_inputs, grad_state, grad_products


def _padded(x: Tensor, axis: int, unit: int) -> Tensor:
    missing = -x.shape[axis] % unit
    return F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, missing)) if missing else x


def _in_turn(panels: Array, time: Number) -> Iterator[Number]:
    """To and fro, so that each time starts with those that are still in the cache."""
    for turn in loop(panels.shape[0]):
        yield turn + time % 2 * (panels.shape[0] - 1 - 2 * turn)


def _add_product(sums: list[list[Variable]], rows: list[Array], panel: Array) -> None:
    """Of each row with a panel, which is ``[depth, vectors * lanes]``."""
    width = len(sums[0]) * panel.lanes
    for k in loop(panel.shape[0]):
        vectors = panel.strided(width)[k].vectors(width)
        for totals, row in zip(sums, rows, strict=True):
            factor = row.repeat(row.strided(1)[k].scalar())
            for total, vector in zip(totals, vectors, strict=True):
                total.set(multiply_add(factor, vector, total))


@kernel
def _forward(tile: _Tile, inputs: Array, panels: Array, bias: Array, saved: Array, states: Array) -> None:
    """A panel has all gates of a vector of units. A tile's rows past the last are copies of the last.

    The products wait in ``saved`` until the cell takes them.
    """
    (times, batch, _), units, cell = inputs.shape, states.shape[3], tile.cell
    for start, stop in shared_runs(batch):
        for time in loop(times):
            for panel in _in_turn(panels, time):
                unit = panel * inputs.lanes
                count, places = units - unit, [unit + units * index for index in range(SAVED)]
                gates = places[: cell.gates]
                for top in loop(stop, start, tile.rows):
                    lines = [minimum(top + row, stop - 1) for row in range(tile.rows)]
                    sums = [[Variable(bias[gate].vector(count)) for gate in gates] for _ in lines]
                    for line, (array, gate) in itertools.product(lines, itertools.product((inputs, saved), gates)):
                        array[time, line, gate].prefetch(0)
                    _add_product(sums, [states[0, time, line] for line in lines], panels[panel])
                    for line, totals in zip(lines, sums, strict=True):
                        for gate, total in zip(gates, totals, strict=True):
                            saved[time, line, gate].store(total, count)
                for line in loop(stop, start):
                    parts = ([array[time, line, gate].vector(count) for gate in gates] for array in (inputs, saved))
                    state = [states[index, time, line, unit].vector(count) for index in range(cell.states)]
                    after, kept = cell.forward(*parts, state)  # type: ignore[call-arg]
                    for place, value in zip(places, kept, strict=True):
                        saved[time, line, place].store(value, count)
                    for index, value in enumerate(after):
                        states[index, time + 1, line, unit].store(value, count)


@kernel
def _backward(
    tile: _Tile,
    grad_outputs: Array,
    panels: Array,
    saved: Array,
    states: Array,
    grad_inputs: Array,
    grad_products: Array,
    grad_state: Array,
) -> None:
    """``grad_state`` carries the gradients back in time. A panel has several vectors of units."""
    (times, batch, units), lanes, cell = grad_outputs.shape, saved.lanes, tile.cell
    written = (grad_inputs,) if cell.adds_parts else (grad_inputs, grad_products)
    for start, stop in shared_runs(batch):
        for turn in loop(times):
            time = times - 1 - turn
            for line in loop(stop, start):
                for unit in loop(units, step=lanes):
                    count, places = units - unit, [unit + units * index for index in range(SAVED)]
                    for array, place in itertools.product((saved, *written), places):
                        array[time - 1, line, place].prefetch(0)
                    grads, state, after = (
                        [array[index, *at, line, unit].vector(count) for index in range(cell.states)]
                        for array, *at in ((grad_state,), (states, time), (states, time + 1))
                    )
                    grads[0] += grad_outputs[time, line, unit].vector(count)
                    kept = [saved[time, line, place].vector(count) for place in places]
                    *parts, before = cell.backward(grads, kept, state, after)
                    for array, part in zip(written, parts, strict=False):
                        for place, grad in zip(places, part, strict=False):
                            array[time, line, place].store(grad, count)
                    for index, grad in enumerate(before):
                        grad_state[index, line, unit].store(saved.repeat(0) if grad is None else grad, count)
            for panel in _in_turn(panels, time):
                columns = [(panel * cell.gates + index) * lanes for index in range(cell.gates)]
                for top in loop(stop, start, tile.rows):
                    lines = [minimum(top + row, stop - 1) for row in range(tile.rows)]
                    sums = [[Variable(grad_state[0, line, x].vector(units - x)) for x in columns] for line in lines]
                    _add_product(sums, [grad_products[time, line] for line in lines], panels[panel])
                    for line, totals in zip(lines, sums, strict=True):
                        for column, total in zip(columns, totals, strict=True):
                            grad_state[0, line, column].store(total, units - column)


def _example(like: Tensor, tile: _Tile) -> list[Tensor]:
    """The tensors that ``Recurrence`` takes, with a part of a tile and of a panel."""
    batch, units = tile.rows + 1, tile.cell.gates * lanes_of(like.dtype) + 3
    width = tile.cell.gates * units
    shapes = (3, batch, width), (tile.cell.states, batch, units), (width, units), (width,)
    return [dummy(like, *shape) / scale for shape, scale in zip(shapes, (2, 4, 16, 4), strict=True)]


@self_test(_forward)
def _test_forward(run: Run, tile: _Tile, like: Tensor, *_: Tensor) -> Pairs:
    given = _example(like, tile)
    _saved, states = _run_forward(run, tile.cell, *given)
    return zip((states[0, 1:], states[:, -1]), _by_torch(tile.cell, *map(Tensor.double, given)), strict=True)


@self_test(_backward)
def _test_backward(run: Run, tile: _Tile, like: Tensor, *_: Tensor) -> Pairs:
    given = _example(like, tile)
    saved, states = _run_forward(functools.partial(_forward, tile), tile.cell, *given)
    grads = dummy(like, *states[0, 1:].shape), dummy(like, *given[1].shape)
    exact = [x.double().requires_grad_() for x in given]
    with torch.enable_grad():
        wanted = *exact[:2], exact[3]
        expected = torch.autograd.grad(_by_torch(tile.cell, *exact), wanted, [x.double() for x in grads])
    grad_inputs, grad_first, grad_products = _run_backward(run, tile.cell, grads, saved, states, given[2])
    return zip((grad_inputs, grad_first, grad_products.sum((0, 1))), expected, strict=True)
