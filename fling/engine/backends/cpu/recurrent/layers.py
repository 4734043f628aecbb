"""The functions that ``nn.LSTM`` and ``nn.GRU`` call. Packed sequences and ``proj_size`` are left to torch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.masks import dropout
from fling.engine.backends.cpu.matmul import are_ordinary, linear
from fling.engine.backends.cpu.recurrent.cells import GRU, LSTM, Cell
from fling.engine.backends.cpu.recurrent.kernels import Recurrence
from fling.jit.compiler import REGISTERS

_MIN_LSTM_WORK = 2**20 if REGISTERS == 32 else math.inf
"""The multiply-adds of a layer's recurrence, below which oneDNN is as fast. So it is with AVX2, and in evaluation."""


def lstm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if kwargs or len(args) != 9 or isinstance(args[1], Tensor) or not _suits(LSTM, *args):
        return torch.lstm(*args, **kwargs)
    worthwhile = torch.is_grad_enabled() and math.prod(args[0].shape[:2]) * args[2][1].numel() >= _MIN_LSTM_WORK
    return _layers(LSTM, *args) if worthwhile else torch.lstm(*args)


def gru(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if kwargs or len(args) != 9 or not _suits(GRU, args[0], args[1:2], *args[2:]):
        return torch.gru(*args, **kwargs)
    return _layers(GRU, args[0], args[1:2], *args[2:])


def _suits(
    cell: Cell, x: Tensor, state: Sequence[Tensor], weights: Any, biased: bool, layers: int, *options: Any
) -> bool:
    if x.dim() != 3 or not (x.numel() and are_ordinary(x, *state, *weights) and jit.supports(x.dtype, x.device)):
        return False
    (_, _, bidirectional, batch_first), units = options, state[0].shape[-1]
    count, each, width = layers * (1 + bidirectional), 4 if biased else 2, cell.gates * units
    shapes = [x.shape for x in (*state, *weights[1::each])]
    fitting = shapes == [(count, x.shape[0 if batch_first else 1], units)] * cell.states + [(width, units)] * count
    return fitting and len(weights) == count * each and all(len(x) == width for x in weights)


def _layers(
    cell: Cell, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    biased, layers, p, training, bidirectional, batch_first = options
    x, directions, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, 4 if biased else 2
    firsts, lasts = torch.stack(list(state), 1), []
    for layer in range(layers):
        x, outputs = dropout(F.dropout, False, x, p, training, False) if layer else x.contiguous(), []
        for index in range(layer * directions, (layer + 1) * directions):
            from_input, from_state, *biases = weights[index * each : (index + 1) * each]
            bias, state_bias = (biases[0] + biases[1], None) if biases and cell.adds_parts else biases or (None, None)
            backwards = index % directions
            inputs = linear(x.flip(0) if backwards else x, from_input, bias)
            h, last = Recurrence.apply(cell, inputs, firsts[index], from_state, state_bias)
            outputs.append(h.flip(0) if backwards else h)
            lasts.append(last)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))
