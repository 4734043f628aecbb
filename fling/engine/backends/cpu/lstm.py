"""``torch.lstm``. The inputs' products are taken for all times at once, and one kernel then goes through the times.

Sequences do not depend on each other, so the threads share out the batch. The gates are in torch's order: input,
forget, cell, output.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.masks import dropout
from fling.engine.backends.cpu.matmul import are_ordinary, linear, matmul
from fling.engine.backends.cpu.products import copy_transposed
from fling.jit.compiler import REGISTERS, Pairs, Run, dummy, kernel, lanes_of, self_test
from fling.jit.functions import sigmoid, tanh
from fling.jit.language import Array, Number, Variable, loop, minimum, multiply_add, shared_runs
from fling.utils.torch_internals import needs_torchs_backward

_GATES = 4
_MIN_WORK = 2**23 if REGISTERS == 32 else math.inf
"""The multiply-adds of a layer's recurrence, below which oneDNN is as fast. So it is with AVX2, and in evaluation."""


def lstm(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """It leaves to torch what ``nn.LSTM`` passes for packed sequences or with ``proj_size``."""
    if kwargs or len(args) != 9 or not _suits(*args):
        return torch.lstm(*args, **kwargs)
    x, (first_h, first_c), weights, biased, layers, p, training, bidirectional, batch_first = args
    x, directions, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, 4 if biased else 2
    last_h, last_c = [], []
    for layer in range(layers):
        x, outputs = dropout(F.dropout, False, x, p, training, False) if layer else x.contiguous(), []
        for index in range(layer * directions, (layer + 1) * directions):
            from_input, from_state, *biases = weights[index * each : (index + 1) * each]
            backwards = index % directions
            sums = linear(x.flip(0) if backwards else x, from_input, biases[0] + biases[1] if biases else None)
            h, c = _Recurrence.apply(sums, first_h[index], first_c[index], from_state)
            outputs.append(h.flip(0) if backwards else h)
            last_h.append(h[-1])
            last_c.append(c)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, torch.stack(last_h), torch.stack(last_c)


def _suits(x: Tensor, state: Any, weights: Sequence[Tensor], biased: bool, layers: int, *options: Any) -> bool:
    if (
        isinstance(state, Tensor)
        or x.dim() != 3
        or not torch.is_grad_enabled()
        or not are_ordinary(x, *state, *weights)
    ):
        return False
    (_, _, bidirectional, batch_first), units = options, state[0].shape[-1]
    count, each = layers * (1 + bidirectional), 4 if biased else 2
    shapes = [x.shape for x in (*state, *weights[1::each])]
    fitting = shapes == [(count, x.shape[0 if batch_first else 1], units)] * 2 + [(_GATES * units, units)] * count
    fitting = fitting and len(weights) == count * each and all(len(x) == _GATES * units for x in weights)
    return fitting and x.shape[0] * x.shape[1] * weights[1].numel() >= _MIN_WORK and jit.supports(x.dtype, x.device)


def _by_torch(sums: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """What ``_Recurrence`` computes: ``h`` at each time, and the last ``c``."""
    outputs = []
    for now in sums:
        i, f, g, o = torch.addmm(now, h, weight.T).chunk(_GATES, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs), c


class _Recurrence(torch.autograd.Function):
    """``sums`` is ``[times, batch, 4 * units]``: the inputs' part of the gates."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        states = _run_forward(functools.partial(_forward, _height(len(h))), sums, h, c, weight)
        ctx.save_for_backward(sums, h, c, weight, *states)
        return states[1][1:].detach(), states[2][-1].clone()

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor, grad_last_c: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, gates, hs, cs), needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs_torchs_backward(grad_outputs) or needs_torchs_backward(grad_last_c):
            return torch.func.vjp(_by_torch, *inputs)[1]((grad_outputs, grad_last_c))
        run, weight = functools.partial(_backward, _height(len(grad_last_c))), inputs[3]
        grad_sums, grad_h, grad_c = _run_backward(run, grad_outputs, grad_last_c, gates, cs, weight)
        return grad_sums, grad_h, grad_c, matmul(grad_sums.flatten(0, 1).T, hs[:-1].flatten(0, 1)) if needs[3] else None


@functools.cache
def _height(batch: int) -> int:
    """The rows of a tile, which has four vectors in each."""
    return min((6, 5, 4, 3, 2), key=lambda rows: -(-batch // rows) * (rows + 0.25))


def _run_forward(run: Run, sums: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gates after their activations, and ``h`` and ``c`` from before the first time to after the last."""
    units, lanes = weight.shape[1], lanes_of(weight.dtype)
    by_gate = _padded(weight.contiguous().view(_GATES, units, units), 1, lanes).view(_GATES, -1, lanes, units)
    panels = weight.new_empty(by_gate.shape[1], units, _GATES, lanes)
    for gate in range(_GATES):
        copy_transposed(by_gate[gate].mT, panels[:, :, gate])
    gates, (hs, cs) = sums.new_empty(sums.shape), (h.new_empty(len(sums) + 1, *h.shape) for _ in range(2))
    hs[0], cs[0] = h, c
    run(sums.contiguous(), panels.flatten(2), gates, hs, cs)
    return gates, hs, cs


def _run_backward(
    run: Run, grad_outputs: Tensor, grad_last_c: Tensor, gates: Tensor, cs: Tensor, weight: Tensor
) -> Any:
    """The gradients of the sums, and of the first ``h`` and ``c``."""
    width = _GATES * lanes_of(weight.dtype)
    panels = _padded(weight, 1, width).unflatten(1, (-1, width)).transpose(0, 1).contiguous()
    grad_sums, grad_h = torch.empty_like(gates), grad_last_c.new_zeros(grad_last_c.shape)
    grad_c = grad_last_c.clone(memory_format=torch.contiguous_format)
    run(grad_outputs.contiguous(), panels, gates, cs, grad_sums, grad_h, grad_c)
    return grad_sums, grad_h, grad_c


def _padded(x: Tensor, axis: int, unit: int) -> Tensor:
    missing = -x.shape[axis] % unit
    return F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, missing)) if missing else x


def _in_turn(panels: Array, time: Number) -> Iterator[Number]:
    """To and fro, so that each time starts with those that are still in the cache."""
    for turn in loop(panels.shape[0]):
        yield turn + time % 2 * (panels.shape[0] - 1 - 2 * turn)


def _add_product(tile: list[list[Variable]], rows: list[Array], panel: Array) -> None:
    """Of each row with a panel, ``[depth, 4 vectors]``."""
    for k in loop(panel.shape[0]):
        vectors = [panel.strided(_GATES * panel.lanes, panel.lanes)[k, index].vector() for index in range(_GATES)]
        for totals, row in zip(tile, rows, strict=True):
            factor = row.repeat(row.strided(1)[k].scalar())
            for total, vector in zip(totals, vectors, strict=True):
                total.set(multiply_add(factor, vector, total))


@kernel
def _forward(height: int, sums: Array, panels: Array, gates: Array, hs: Array, cs: Array) -> None:
    """A panel has the four gates of a vector of units. A tile's rows past the last are copies of the last."""
    (times, batch, _), units = sums.shape, hs.shape[2]
    for start, stop in shared_runs(batch):
        for time in loop(times):
            for panel in _in_turn(panels, time):
                unit = panel * sums.lanes
                count, columns = units - unit, [unit + units * gate for gate in range(_GATES)]
                for top in loop(stop, start, height):
                    lines = [minimum(top + row, stop - 1) for row in range(height)]
                    tile = [[Variable(sums[time, line, x].vector(count)) for x in columns] for line in lines]
                    for line, column in itertools.product(lines, columns):
                        sums[time, line, column].prefetch(sums.strides[0])
                        gates[time, line, column].prefetch(0)
                    _add_product(tile, [hs[time, line] for line in lines], panels[panel])
                    for line, totals in zip(lines, tile, strict=True):
                        for column, total in zip(columns, totals, strict=True):
                            gates[time, line, column].store(total, count)
                for line in loop(stop, start):
                    places = [gates[time, line, column] for column in columns]
                    activations = zip((sigmoid, sigmoid, tanh, sigmoid), places, strict=True)
                    i, f, g, o = values = [activation(place.vector(count)) for activation, place in activations]
                    for place, value in zip(places, values, strict=True):
                        place.store(value, count)
                    c = multiply_add(f, cs[time, line, unit].vector(count), i * g)
                    cs[time + 1, line, unit].store(c, count)
                    hs[time + 1, line, unit].store(o * tanh(c), count)


@kernel
def _backward(
    height: int,
    grad_outputs: Array,
    panels: Array,
    gates: Array,
    cs: Array,
    grad_sums: Array,
    grad_h: Array,
    grad_c: Array,
) -> None:
    """``grad_h`` and ``grad_c`` carry the gradients back in time. A panel has four vectors of units."""
    (times, batch, units), lanes = grad_outputs.shape, gates.lanes
    for start, stop in shared_runs(batch):
        for turn in loop(times):
            time = times - 1 - turn
            for line in loop(stop, start):
                for unit in loop(units, step=lanes):
                    count, columns = units - unit, [unit + units * gate for gate in range(_GATES)]
                    i, f, g, o = (gates[time, line, column].vector(count) for column in columns)
                    for array, column in itertools.product((gates, grad_sums), columns):
                        array[time - 1, line, column].prefetch(0)
                    squashed = tanh(cs[time + 1, line, unit].vector(count))
                    dh = grad_outputs[time, line, unit].vector(count) + grad_h[line, unit].vector(count)
                    dc = multiply_add(dh * o, 1 - squashed * squashed, grad_c[line, unit].vector(count))
                    grad_c[line, unit].store(dc * f, count)
                    before = cs[time, line, unit].vector(count)
                    grads = dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g)
                    for column, grad in zip(columns, (*grads, dh * squashed * o * (1 - o)), strict=True):
                        grad_sums[time, line, column].store(grad, count)
            for panel in _in_turn(panels, time):
                columns = [(panel * _GATES + index) * lanes for index in range(_GATES)]
                for top in loop(stop, start, height):
                    lines = [minimum(top + row, stop - 1) for row in range(height)]
                    tile = [[Variable(gates.repeat(0)) for _ in columns] for _ in lines]
                    _add_product(tile, [grad_sums[time, line] for line in lines], panels[panel])
                    for line, totals in zip(lines, tile, strict=True):
                        for column, total in zip(columns, totals, strict=True):
                            grad_h[line, column].store(total, units - column)


def _example(like: Tensor, height: int) -> list[Tensor]:
    """The arguments of ``_Recurrence``, with a part of a tile and of a panel."""
    batch, units = height + 1, _GATES * lanes_of(like.dtype) + 3
    shapes = (3, batch, _GATES * units), (batch, units), (1, batch, units), (_GATES * units, units)
    return [dummy(like, *shape).squeeze(0) / scale for shape, scale in zip(shapes, (2, 4, 4, 16), strict=True)]


@self_test(_forward)
def _test_forward(run: Run, height: int, like: Tensor, *_: Tensor) -> Pairs:
    inputs = _example(like, height)
    _gates, hs, cs = _run_forward(run, *inputs)
    return zip((hs[1:], cs[-1]), _by_torch(*map(Tensor.double, inputs)), strict=True)


@self_test(_backward)
def _test_backward(run: Run, height: int, like: Tensor, *_: Tensor) -> Pairs:
    inputs = _example(like, height)
    gates, hs, cs = _run_forward(functools.partial(_forward, height), *inputs)
    grads = dummy(like, *hs[1:].shape), dummy(like, *cs[0].shape)
    exact = [x.double().requires_grad_() for x in inputs]
    with torch.enable_grad():
        expected = torch.autograd.grad(_by_torch(*exact), exact[:3], [x.double() for x in grads])
    return zip(_run_backward(run, *grads, gates, cs, inputs[3]), expected, strict=True)
