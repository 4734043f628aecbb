"""Stacks the operators that ``nn.LSTM`` comes down to on a CPU: one for each layer and direction, and its way back.

oneDNN's workspace passes from the first to the second, so the kernels' history takes its place.
"""

from typing import Any

import torch
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu.matmul import each_matmul
from fling.engine.backends.cpu.recurrent.cells import LSTM
from fling.engine.backends.cpu.recurrent.kernels import run_backward, run_forward, states_of
from fling.engine.cohort.graph import Node, schema_of
from fling.engine.cohort.linear import product
from fling.engine.cohort.rules import aten, one_by_one, rule, shape_of
from fling.engine.trees import clients_in, spread


def _options(node: Node) -> dict[str, Any] | None:
    """The arguments by their names, if the kernels can take the layer. The answer is the same for both directions."""
    given, x = dict(zip(schema_of(node.op).names, node.args, strict=True)), node.args[0]
    usual = given['has_biases'] and not given['batch_sizes'] and 0 not in x.shape
    return given if usual and jit.supports(x.dtype, x.device) else None


def _in_order(x: Tensor, options: dict[str, Any]) -> Tensor:
    """``[clients, times, ...]``, in the order in which the layer takes the times, or back."""
    return x.flip(1) if options['reverse'] else x


@rule(aten.mkldnn_rnn_layer.default)
def _layer(node: Node, *args: Any) -> Any:
    if not (options := _options(node)):
        return one_by_one(node, *args)
    x, from_input, from_state, first_bias, second_bias, h, c = args[:7]
    clients, (times, batch, _) = clients_in(*args), x.shape[1:]
    inputs = product(_in_order(x, options).flatten(1, 2), from_input, True, first_bias + second_bias)
    first = torch.stack([spread(h, clients), spread(c, clients)], 1).view(clients, 2, batch, -1)
    history = run_forward(LSTM, spread(inputs, clients).unflatten(1, (times, batch)), first, from_state, None)
    hs, cs = states_of(LSTM, history).unbind(1)
    last = (each[:, -1].view(clients, *shape_of(node, 1)) for each in (hs, cs))
    return _in_order(hs[:, 1:], options), *last, history


@rule(aten.mkldnn_rnn_layer_backward.default)
def _layer_backward(node: Node, *args: Any) -> Any:
    if not (options := _options(node)):
        return one_by_one(node, *args)
    (x, from_input, from_state), history, clients = args[:3], args[-1], clients_in(*args)
    grad_y, *grad_last = (
        spread(torch.zeros_like(result) if grad is None else grad, clients)
        for result, grad in zip(args[7:10], args[10:13], strict=True)
    )
    grads = _in_order(grad_y, options), torch.stack(grad_last, 1).view(clients, 2, *grad_y.shape[2:])
    x, history = spread(_in_order(x, options), clients), spread(history, clients)
    grad_inputs, grad_first, _ = run_backward(LSTM, history, from_state, *grads)
    rows, hs = grad_inputs.flatten(1, 2), states_of(LSTM, history)[:, 0, :-1]
    grad_x = _in_order(product(rows, from_input, False, None).view(x.shape), options)
    grad_weights = (each_matmul(rows.mT, each.flatten(1, 2)) for each in (x, hs))
    grad_bias = rows.sum(1)
    grad_h, grad_c = (each.view(clients, *shape_of(node, 5)) for each in grad_first.unbind(1))
    return grad_x, *grad_weights, grad_bias, grad_bias, grad_h, grad_c
