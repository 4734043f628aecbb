"""One time step of a recurrent layer, without its products. The gates are in torch's order.

``inputs`` and ``products`` have an entry for each gate: the parts that come from the layer's input and from its last
output. A state is ``(h, c)`` or ``(h,)``. Entries are a kernel's vectors, or in a forward pass whole tensors too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.jit import functions

Entries = Sequence[Any]
SAVED = 4
"""How many entries a forward pass keeps for the backward pass, beside the states."""


class Cell(NamedTuple):
    gates: int
    states: int
    adds_parts: bool
    """Whether a gate reads only the sum of its two parts, which then have the same gradient."""
    forward: Callable[[Entries, Entries, Entries], tuple[Entries, Entries]]
    """From the inputs, the products and the state to the next state, and what is saved."""
    backward: Callable[[Entries, Entries, Entries, Entries], tuple[Entries, Entries, Entries]]
    """From the next state's gradients, what was saved, the state and the next state to the gradients of the inputs,
    the products and the state. That of ``h`` lacks the share that goes through the products."""


def _sigmoid(x: Any) -> Any:
    return torch.sigmoid(x) if isinstance(x, Tensor) else functions.sigmoid(x)


def _tanh(x: Any) -> Any:
    return torch.tanh(x) if isinstance(x, Tensor) else functions.tanh(x)


def _lstm(inputs: Entries, products: Entries, state: Entries) -> tuple[Entries, Entries]:
    parts = zip((_sigmoid, _sigmoid, _tanh, _sigmoid), inputs, products, strict=True)
    i, f, g, o = gates = [activation(one + other) for activation, one, other in parts]
    c = f * state[1] + i * g
    return (o * _tanh(c), c), gates


def _lstm_backward(grads: Entries, saved: Entries, state: Entries, after: Entries) -> tuple[Entries, Entries, Entries]:
    (i, f, g, o), squashed = saved, _tanh(after[1])
    dc = grads[0] * o * (1 - squashed * squashed) + grads[1]
    gates = dc * g * i * (1 - i), dc * state[1] * f * (1 - f), dc * i * (1 - g * g), grads[0] * squashed * o * (1 - o)
    return gates, gates, (None, dc * f)


def _gru(inputs: Entries, products: Entries, state: Entries) -> tuple[Entries, Entries]:
    r, z = (_sigmoid(inputs[gate] + products[gate]) for gate in range(2))
    n = _tanh(inputs[2] + r * products[2])
    return ((state[0] - n) * z + n,), (r, z, n, products[2])


def _gru_backward(grads: Entries, saved: Entries, state: Entries, _: Entries) -> tuple[Entries, Entries, Entries]:
    (dh,), (r, z, n, product) = grads, saved
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * product * r * (1 - r), dh * (state[0] - n) * z * (1 - z)
    return (dr, dz, dn), (dr, dz, dn * r), (dh * z,)


LSTM, GRU = Cell(4, 2, True, _lstm, _lstm_backward), Cell(3, 1, False, _gru, _gru_backward)
