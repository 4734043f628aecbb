"""One direction of one recurrent layer, from the first time to the last and back, for a stack of clients.

A client's ``inputs`` are ``[times, batch, gates * units]``, the part of the gates that comes from the layer's input.
Its state is ``[1 or 2, batch, units]``. The weight and the bias are those that apply to the last output.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.matmul import matmul
from fling.engine.backends.cpu.products import copy_transposed
from fling.engine.backends.cpu.recurrent.cells import SAVED, Cell
from fling.engine.trees import spread, spread_each
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, lanes_of, require, self_test
from fling.jit.language import Array, Index, Number, Variable, loop, minimum, multiply_add, shared_runs
from fling.utils.torch_internals import needs_torchs_backward

_MAX_ROWS = 8


class Recurrence(torch.autograd.Function):
    """For one client, without the axis of clients. Returns ``h`` at each time, and the last state."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, inputs: Tensor, first: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, ...]:
        history = run_forward(cell, inputs[None], first[None], weight[None], None if bias is None else bias[None])
        ctx.cell, (states,) = cell, states_of(cell, history)
        ctx.save_for_backward(inputs, first, weight, bias, history)
        return states[0, 1:].clone(), states[:, -1].clone()  # copies, since the caller may write to them

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, first, weight, bias, history), cell, needs = ctx.saved_tensors, ctx.cell, ctx.needs_input_grad
        if any(map(needs_torchs_backward, grads)):
            given = inputs, first, weight, *[bias] * (bias is not None)
            return None, *torch.func.vjp(functools.partial(_by_torch, cell), *given)[1](grads), *[None] * (bias is None)
        (grad_inputs,), (grad_first,), (grad_products,) = run_backward(
            cell, history, weight[None], *(x[None] for x in grads)
        )
        rows = grad_products.flatten(0, 1)
        grad_weight = matmul(rows.T, states_of(cell, history)[0, 0, :-1].flatten(0, 1)) if needs[3] else None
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


def run_forward(
    cell: Cell, inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None, *, run: Run | None = None
) -> Tensor:
    """Each client's *history*: its states from before the first time to after the last, and what the cell saves."""
    (clients, times, batch, width), units, lanes = inputs.shape, weight.shape[2], lanes_of(weight.dtype)
    shapes = first.shape[1:], weight.shape[1:], (width,) if bias is None else bias.shape[1:], width
    require(shapes == ((cell.states, batch, units), (width, units), (width,), cell.gates * units), 'recurrent')
    by_gate = _padded(weight.contiguous().view(-1, cell.gates, units, units), 2, lanes).unflatten(2, (-1, lanes))
    panels = weight.new_empty(len(weight), by_gate.shape[2], units, cell.gates, lanes)
    for gate in range(cell.gates):
        copy_transposed(by_gate[:, gate].flatten(0, 1).mT, panels[:, :, :, gate].flatten(0, 1))
    history = inputs.new_empty(clients, cell.states + SAVED, times + 1, batch, units)
    states_of(cell, history)[:, :, 0] = first
    bias = weight.new_zeros(1, width) if bias is None else bias.contiguous()
    given = inputs.contiguous(), *spread_each(clients, panels.flatten(3), bias), *_parts(cell, history)
    (run or functools.partial(_forward, _tile(cell, batch)))(*given)
    return history


def run_backward(
    cell: Cell, history: Tensor, weight: Tensor, grad_outputs: Tensor, grad_last: Tensor, *, run: Run | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the inputs, the first state and the products, from those of the outputs and the last state."""
    (clients, times, batch, units), width = grad_outputs.shape, cell.gates * lanes_of(weight.dtype)
    shapes = history.shape, grad_last.shape, weight.shape[1:]
    wanted = (clients, cell.states + SAVED, times + 1, batch, units), (clients, cell.states, batch, units)
    require(shapes == (*wanted, (cell.gates * units, units)), 'recurrent')
    panels = _padded(weight, 2, width).unflatten(2, (-1, width)).transpose(1, 2).contiguous()
    grad_inputs = history.new_empty(clients, times, batch, weight.shape[1])
    grad_products = grad_inputs if cell.adds_parts else torch.empty_like(grad_inputs)
    grad_state = grad_last.clone(memory_format=torch.contiguous_format)
    given = grad_outputs.contiguous(), spread(panels, clients), *_parts(cell, history.contiguous())
    (run or functools.partial(_backward, _tile(cell, batch)))(*given, grad_inputs, grad_products, grad_state)
    return grad_inputs, grad_state, grad_products


def states_of(cell: Cell, history: Tensor) -> Tensor:
    """``[clients, 1 or 2, times + 1, batch, units]``."""
    return history[:, : cell.states]


def _parts(cell: Cell, history: Tensor) -> tuple[Tensor, Tensor]:
    """What the cell saves lies side by side, as ``[clients, times + 1, batch, SAVED * units]``. Then the states."""
    return history[:, cell.states :].view(len(history), *history.shape[2:4], -1), states_of(cell, history)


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


def _shares(batch: Index, arrays: Sequence[Array]) -> Iterator[tuple[Number, Number, list[Array]]]:
    """The start and the stop of a thread's part of the batch, with each client's arrays in turn."""
    for start, stop in shared_runs(batch):
        for client in loop(arrays[0].shape[0]):
            yield start, stop, [each[client] for each in arrays]


@kernel
def _forward(tile: _Tile, *arrays: Array) -> None:
    """A panel has all gates of a vector of units. A tile's rows past the last are copies of the last.

    The products wait in ``saved`` until the cell takes them.
    """
    (_, times, batch, _), units, cell = arrays[0].shape, arrays[-1].shape[4], tile.cell
    for start, stop, (inputs, panels, bias, saved, states) in _shares(batch, arrays):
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
def _backward(tile: _Tile, *arrays: Array) -> None:
    """``grad_state`` carries the gradients back in time. A panel has several vectors of units."""
    (_, times, batch, units), lanes, cell = arrays[0].shape, arrays[0].lanes, tile.cell
    for start, stop, (grad_outputs, panels, saved, states, *results) in _shares(batch, arrays):
        grad_inputs, grad_products, grad_state = results
        written = (grad_inputs,) if cell.adds_parts else (grad_inputs, grad_products)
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
    (states,) = states_of(tile.cell, run_forward(tile.cell, *(x[None] for x in given), run=run))
    return zip((states[0, 1:], states[:, -1]), _by_torch(tile.cell, *map(Tensor.double, given)), strict=True)


@self_test(_backward)
@torch.inference_mode(False)
def _test_backward(run: Run, tile: _Tile, like: Tensor, *_: Tensor) -> Pairs:
    given = _example(like, tile)
    stacked = [x[None] for x in given]
    history = run_forward(tile.cell, *stacked, run=functools.partial(_forward, tile))
    grads = dummy(like, len(given[0]), *given[1].shape[1:]), dummy(like, *given[1].shape)
    exact = [x.double().requires_grad_() for x in given]
    with torch.enable_grad():
        wanted = *exact[:2], exact[3]
        expected = torch.autograd.grad(_by_torch(tile.cell, *exact), wanted, [x.double() for x in grads])
    grad_inputs, grad_first, grad_products = run_backward(
        tile.cell, history, stacked[2], grads[0][None], grads[1][None], run=run
    )
    return zip((grad_inputs[0], grad_first[0], grad_products.sum((0, 1, 2))), expected, strict=True)
