"""What the kernels of batch norm and group norm share. Both take images whose channels are last in memory.

torch's kernels for that layout take the variance as ``mean(x ** 2) - mean(x) ** 2``, which cancels when the mean is
large beside the spread. In ours every square is of a difference from a nearby value.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fling import jit
from fling.jit.language import Array, Index, Number, Variable, strips

SIDE_BY_SIDE = 4
"""The vectors of a row that are handled together."""
_ROWS_AHEAD = 16


def suits(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether the kernels can take these images, and these vectors with a number for each channel."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.dim() < 3 or not jit.supports(x.dtype, x.device):
        return False
    wanted = x.shape[1:2], x.dtype, x.device
    return x.numel() > 0 and all(each is None or (each.shape, each.dtype, each.device) == wanted for each in vectors)


class Strip:
    """A few neighbouring vectors of every row."""

    def __init__(self, lanes: int, column: Index, count: Index, vectors: int) -> None:
        self._places = [(column + i * lanes, None if count is None else count - i * lanes) for i in range(vectors)]

    def read(self, row: Array) -> list[Number]:
        return [row.strided(1)[column].vector(count) for column, count in self._places]

    def prefetch(self, rows: Array, row: Index) -> None:
        """A strip skips through memory, which the processor does not foresee."""
        for column, _ in self._places:
            rows[row].strided(1)[column].prefetch(rows.strides[0] * _ROWS_AHEAD)

    def write(self, row: Array, vectors: list[Number]) -> None:
        for (column, count), vector in zip(self._places, vectors, strict=True):
            row.strided(1)[column].store(vector, count)


def strips_of(rows: Array, vectors: int) -> Iterator[Strip]:
    for column, count in strips(rows.shape[1], vectors * rows.lanes):
        yield Strip(rows.lanes, column, count, vectors)


def zeros(like: Array) -> list[Variable]:
    return [Variable(like.repeat(0)) for _ in range(SIDE_BY_SIDE)]
