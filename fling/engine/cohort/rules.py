"""How each operator is applied to all clients at once.

Every tensor gets a first axis, of one entry per client, or of length 1 if the clients share it. Beyond that its memory
layout is free: each rule takes what it is given and returns what is quickest to produce. A rule is a function of the
node and of the node's arguments in that form, and it writes to none of them.

An operator is stacked only if it has a rule here, or is on a list in ``operators``. Any other runs client by client.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.engine.backends.cpu.matmul import each_matmul, matmul
from fling.engine.cohort.graph import Node, OnCopies, Value, flat_results, is_aten, schema_of, substitute
from fling.engine.cohort.memory import stack_with_strides
from fling.engine.cohort.operators import BY_VMAP, POINTWISE
from fling.engine.plan import Unsupported
from fling.engine.trees import clients_in, spread, spread_each
from fling.utils.torch_internals import (
    add_batch_dim,
    aten_op,
    enter_vmap,
    has_kernel_for_key,
    leave_vmap,
    op_function,
    remove_batch_dim,
)

aten = torch.ops.aten

Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}

MEAN = 1
"""The code of a loss's reduction; 0 is none, and 2 the sum."""

_VECTOR_LENGTH = 16


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


@functools.cache
def is_pointwise(op: Any) -> bool:
    """Whether ``op`` needs no rule once its arguments have one rank and one type."""
    return is_aten(op) and name_of(op) in POINTWISE


def is_stacked(op: Any) -> bool:
    return op in RULES or is_pointwise(op) or has_vmap_rule(op)


def name_of(op: Any) -> str:
    """``add.Tensor``, or ``relu`` for a default overload."""
    return op.name().removeprefix('aten::')


def shape_of(node: Node, index: int = 0) -> tuple[int, ...]:
    value = node.outs[index]
    assert value is not None
    return value.shape


@functools.cache
def by_position(op: Any) -> Callable[..., Any]:
    """``op`` as a function that takes all of a node's arguments by position."""
    if not is_aten(op):
        return op
    names, _, positional, _, _ = schema_of(op)
    function, keywords = op_function(op), names[positional:]
    if not keywords:
        return function
    return lambda *args: function(*args[:positional], **dict(zip(keywords, args[positional:], strict=True)))


def stacked_form(node: Node) -> Callable[..., Any]:
    """The function that computes ``node`` for a cohort."""
    if is_pointwise(node.op):
        images = [index for index, arg in enumerate(node.args) if type(arg) is Value and _is_image(arg, node)]
        function = by_position(node.op)
        return functools.partial(_in_one_layout, function, images) if len(images) > 1 else function
    if node.op in RULES:
        return functools.partial(RULES[node.op], node)
    if is_aten(node.op):
        return functools.partial(by_vmap if has_vmap_rule(node.op) else one_by_one, node)
    return functools.partial(one_by_one, node) if isinstance(node.op, OnCopies) else node.op


def _is_image(value: Value, node: Node) -> bool:
    return len(value.shape) == 4 and value.shape == shape_of(node) and value.device.type == 'cpu'


def _in_one_layout(function: Callable[..., Any], images: list[int], *args: Any) -> Any:
    """A pointwise operator on images of different layouts is not vectorised, and far slower than a copy."""
    given = list(args)
    model = min((args[index] for index in images), key=lambda x: (0 in x.stride(), x.stride(2), x.stride(0)))
    for index in images:
        if args[index].stride(2) != model.stride(2) and args[index].shape == model.shape:
            given[index] = torch.empty_like(model, dtype=args[index].dtype).copy_(args[index])
    return function(*given)


@functools.cache
def has_vmap_rule(op: Any) -> bool:
    return name_of(op) in BY_VMAP and has_kernel_for_key(op.name(), 'FuncTorchBatched')


def one_by_one(node: Node, *args: Any) -> Any:
    """Right for any operator, and no faster than a loop."""
    clients = clients_in(*args)
    return client_by_client(node, args, clients, range(clients))


def client_by_client(node: Node, args: Sequence[Any], clients: int, turns: Iterable[int]) -> list[Tensor | None]:
    """Run the operator for each client that ``turns`` names, on tensors with the strides that it was recorded with.

    Some depend on them: ``slogdet`` factors the transpose of a contiguous matrix, and its backward pass knows that.
    """
    op, written = (node.op.op, schema_of(node.op.op).written) if isinstance(node.op, OnCopies) else (node.op, ())
    function, recorded = by_position(op), iter(node.strides)

    def as_recorded(x: Tensor, copy: bool) -> Tensor:
        strides = next(recorded, None)
        if strides is None:
            return x.contiguous()
        if copy:
            return stack_with_strides(spread(x, clients), strides)
        return x if x.stride()[1:] == strides else stack_with_strides(x, strides)

    stacks = [
        substitute([arg], Tensor, functools.partial(as_recorded, copy=index in written))[0]
        for index, arg in enumerate(args)
    ]
    with torch.enable_grad():  # or oneDNN's LSTM keeps nothing for its backward pass
        rows = [function(*substitute(stacks, Tensor, lambda x: x[client % len(x)])) for client in turns]  # noqa: B023
    if written:
        return [x for x in flat_results([stacks[index] for index in written]) if x is not None]
    columns = list(zip(node.outs, zip(*map(flat_results, rows), strict=True), strict=True))
    if any(value and (x is None or x.shape != value.shape) for value, column in columns for x in column):
        raise Unsupported(f'the step calls {op}, whose result has a shape that depends on the data')
    return [value and (torch.stack(column) if clients > 1 else column[0][None]) for value, column in columns]


def by_vmap(node: Node, *args: Any) -> Any:
    """torch's own batching rule, called as ``torch.vmap`` does but without its import time and bookkeeping."""
    clients = clients_in(*args)
    if clients == 1:
        return one_by_one(node, *args)
    level = enter_vmap(clients, 'error')
    try:
        batched = substitute(args, Tensor, lambda x: add_batch_dim(x, 0, level) if len(x) > 1 else x[0])
        result = by_position(node.op)(*batched)
        return substitute([result], Tensor, lambda x: remove_batch_dim(x, level, clients, 0))[0]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        pass  # the rule does not cover these arguments
    finally:
        leave_vmap()
    return one_by_one(node, *args)


def _past_clients(dim: int) -> int:
    return dim if dim < 0 else dim + 1


@rule(aten.view.default, aten_op('_unsafe_view.default'), aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _reshape(node: Node, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(x.shape[0], *shape_of(node))


@rule(aten.expand.default)
def _expand(node: Node, x: Tensor, *_: Any) -> Tensor:
    shape = shape_of(node)
    if x.dim() <= len(shape):
        x = x.view(x.shape[0], *[1] * (len(shape) + 1 - x.dim()), *x.shape[1:])
    return x.expand(-1, *shape)


@rule(aten.t.default)
def _t(node: Node, x: Tensor) -> Tensor:
    return x.mT if x.dim() == 3 else x


@rule(aten.permute.default)
def _permute(node: Node, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute([0, *map(_past_clients, dims)])


@rule(aten.transpose.int)
def _transpose(node: Node, x: Tensor, first: int, second: int) -> Tensor:
    return x.transpose(_past_clients(first), _past_clients(second)) if x.dim() > 1 else x


@rule(aten_op('_to_copy.default'))
def _convert(node: Node, x: Tensor, *_: Any) -> Tensor:
    assert node.outs[0] is not None
    return x.to(node.outs[0].device, node.outs[0].dtype)


@rule(aten.cat.default, aten.stack.default)
def _join(node: Node, tensors: Sequence[Tensor], dim: int) -> Tensor:
    clients = clients_in(tensors)
    kept = [x for x in tensors if x.shape[1:] != (0,)] if node.op is aten.cat.default else tensors  # as cat skips them
    return node.op([spread(x, clients) for x in kept or tensors], _past_clients(dim))


@rule(aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
def _along_one_axis(node: Node, *args: Any) -> Any:
    given, place = list(args), schema_of(node.op).names.index('dim')
    given[place] = _past_clients(given[place])
    return node.op(*given)


@rule(aten_op('_softmax.default'), aten_op('_safe_softmax.default'), aten_op('_log_softmax.default'))
@rule(aten_op('_softmax_backward_data.default'), aten_op('_log_softmax_backward_data.default'))
def _softmax(node: Node, *args: Any) -> Any:
    *tensors, dim, option = args
    if tensors[0].dim() == 1:
        return one_by_one(node, *args)
    clients, dim = max(x.shape[0] for x in tensors), _past_clients(dim)
    if tensors[0].shape[dim] < _VECTOR_LENGTH and tensors[0].is_cpu:  # vectorise across the samples instead
        return node.op(*(spread(x, clients).movedim(dim, 0) for x in tensors), 0, option).movedim(0, dim)
    return node.op(*(spread(x, clients) for x in tensors), dim, option)


@rule(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)
def _reduce_axes(node: Node, x: Tensor, dims: Sequence[int] | None, *rest: Any) -> Tensor:
    if x.dim() == 1:
        return by_position(node.op)(x[:, None], [1], *rest).view(-1)
    return by_position(node.op)(x, [*map(_past_clients, dims or range(x.dim() - 1))], *rest)


@rule(aten.sum.default, aten.mean.default)
def _reduce_all(node: Node, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    reduce = torch.sum if node.op is aten.sum.default else torch.mean
    return reduce(x, [*range(1, x.dim())], dtype=dtype) if x.dim() > 1 else reduce(x[:, None], 1, dtype=dtype)


@rule(aten.argmax.default)
def _argmax(node: Node, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or x.dim() == 1:
        return one_by_one(node, x, dim, keepdim)
    return x.max(_past_clients(dim), keepdim).indices  # the first maximum as well, and quicker than argmax


@rule(aten.embedding.default)
def _embedding(node: Node, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """``gather`` checks the range. Offsets into one long table would let a bad index read a neighbour's row."""
    if len(table) == 1:
        return torch.embedding(table[0], indices)
    rows = spread(indices, len(table)).reshape(len(table), -1, 1).expand(-1, -1, table.shape[2])
    return table.gather(1, rows).view(len(table), *shape_of(node))


@rule(aten.nll_loss_forward.default)
def _nll_loss(node: Node, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """The clients join the batch. torch's kernel checks the targets, which are then safe to look up weights with."""
    if x.dim() != 3 or target.dtype is not torch.int64:
        return one_by_one(node, x, target, weight, reduction, ignored)
    clients = clients_in(x, target, weight)
    x, target = spread(x, clients), spread(target, clients)
    losses = node.op(x.flatten(0, 1), target.flatten(), None, 0, ignored)[0].view(target.shape)
    shares = target != ignored if weight is None else _weights_of(target, weight, ignored)
    losses = losses if weight is None else losses.mul_(shares)
    if not reduction:
        return losses, losses.new_zeros(1)
    total, count = losses.sum(1), shares.sum(1, dtype=x.dtype)
    return total.div_(count) if reduction == MEAN else total, count


def _weights_of(target: Tensor, weight: Tensor, ignored: int) -> Tensor:
    counted = target != ignored
    return spread(weight, len(target)).gather(1, target * counted).where(counted, 0)


@rule(aten.nll_loss_backward.default)
def _nll_loss_backward(
    node: Node, g: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, count: Tensor
) -> Any:
    if x.dim() != 3 or target.dtype is not torch.int64:
        return one_by_one(node, g, x, target, weight, reduction, ignored, count)
    clients = clients_in(g, x, target, weight, count)
    x, target = spread(x, clients), spread(target, clients)
    each = (g / count if reduction == MEAN else g).view(-1, 1) if reduction else g
    each = each.expand(target.shape) if weight is None else each * _weights_of(target, weight, ignored)
    return node.op(each.flatten(), x.flatten(0, 1), target.flatten(), None, 0, ignored, count[0]).view(x.shape)


@rule(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(node: Node, *tensors: Tensor) -> Tensor:
    """torch makes the result in the gradient's shape, and warns if it then has to broadcast that."""
    return node.op(*spread_each(clients_in(*tensors), *tensors))


@rule(aten.bmm.default)
def _bmm(node: Node, left: Tensor, right: Tensor) -> Any:
    """``right`` is one repeated matrix if it is a linear layer's weight, whose input is not contiguous."""
    if not left.is_cpu or 0 in (*left.shape, *right.shape):
        return torch.matmul(left, right)
    left = spread(left, clients_in(left, right))
    if len(right) == 1 and not right.stride(1):
        return matmul(left.flatten(0, 2), right[0, 0]).unflatten(0, left.shape[:3])
    return each_matmul(left.flatten(0, 1), spread(right, len(left)).flatten(0, 1)).unflatten(0, left.shape[:2])
