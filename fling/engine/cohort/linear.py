"""Stacked matrix products."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from fling import jit
from fling.engine.cohort.graph import Node
from fling.engine.cohort.rules import aten, rule, spread
from fling.engine.kernels.linear import matmul
from fling.engine.kernels.products import products
from fling.jit import Array, Number, Pairs, Run, dummy, kernel, loop, multiply_add, self_test, shared_loop, strips

_MIN_KERNEL_WORK = 2**17
"""Multiply-adds below which a kernel of our own is not worth compiling."""


def _suits_kernel(left: Tensor, right: Tensor) -> bool:
    """It is about twice as fast as torch's batched product."""
    return left.numel() * right.shape[2] >= _MIN_KERNEL_WORK and jit.supports(left.dtype, left.device)


def each_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.bmm``, plus a row for each client."""
    start = None if bias is None else bias.unsqueeze(1)
    if _suits_kernel(left, right):
        return products(left, right, start=start)
    return torch.bmm(left, right) if start is None else torch.bmm(left, right).add_(start)


def add_each_matmul(total: Tensor, left: Tensor, right: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """``total.baddbmm_``."""
    if _suits_kernel(left, right) and total.stride(2) == 1:
        return products(left, right, out=total, start=total, alpha=alpha, beta=beta)
    return total.baddbmm_(left, right, beta=beta, alpha=alpha)


def add_to_rows(total: Tensor, places: Tensor, rows: Tensor, alpha: float) -> None:
    """``total[client, places[client, i]] += alpha * rows[client, i]``, for places that are in range."""
    if jit.supports(total.dtype, total.device) and total.stride(2) == rows.stride(2) == 1 and rows.dtype is total.dtype:
        _add_to_rows(None, total, places, rows, float(alpha))
    else:
        total.scatter_add_(1, places[..., None].expand_as(rows), rows * alpha)


@kernel
def _add_to_rows(_: None, total: Array, places: Array, rows: Array, alpha: Number) -> None:
    for client in shared_loop(rows.shape[0]):
        for row in loop(rows.shape[1]):
            target, source = total[client, places[client, row].scalar()], rows[client, row]
            for column, count in strips(rows.shape[2], rows.lanes):
                target[column].store(
                    multiply_add(source[column].vector(count), alpha, target[column].vector(count)), count
                )


@self_test(_add_to_rows)
def _test_add_to_rows(run: Run, _: None, total: Tensor, places: Tensor, rows: Tensor, alpha: float) -> Pairs:
    total, places, rows = dummy(total, 2, 4, 19), dummy(places, 2, 5).abs(), dummy(rows, 2, 5, 19)
    expected = total.scatter_add(1, places[..., None].expand_as(rows), rows * 0.5)
    run(total, places, rows, 0.5)
    return [(total, expected)]


class Implicit(ABC):
    """Several clients' weight matrices, held in a form that is quicker to train than the matrices themselves."""

    @abstractmethod
    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        """A new ``x @ weights``, or ``x @ weights.T``."""


def product(x: Tensor, weight: Tensor | Implicit, transposed: bool, bias: Tensor | None) -> Tensor:
    """Each client's ``x @ weight + bias``, or with ``weight.T``. A bias is ``[clients, columns]``."""
    if not isinstance(weight, Tensor):
        y = weight.multiply(x, transposed)
    elif weight.shape[0] == 1:
        common = bias[0] if bias is not None and bias.shape[0] == 1 else None
        y = matmul(x.flatten(0, 1), weight[0].mT if transposed else weight[0], common).unflatten(0, x.shape[:2])
        return y if bias is None or common is not None else y + bias[:, None]
    else:
        return each_matmul(spread(x, weight.shape[0]), weight.mT if transposed else weight, bias)
    return y if bias is None else y.add_(bias.unsqueeze(1))


@rule(aten.bmm.default)
def _bmm(node: Node, left: Tensor, right: Tensor) -> Any:
    return torch.matmul(left, right)
