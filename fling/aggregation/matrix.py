"""A round's updates as the rows of a matrix, and what the robust rules compute from it.

All of it works on a few thousand columns at a time, and needs only some tens of megabytes beside the matrix.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ENTRIES = 2**21
GRAM_TILE = 128


class Matrix:
    """``[updates, coordinates]``, kept as slabs of neighbouring rows so that it is never copied whole."""

    def __init__(self, slabs: list[Tensor]) -> None:
        self.slabs = slabs
        self.heights = [len(slab) for slab in slabs]
        self._buffers: dict[torch.dtype, Tensor] = {}

    def __len__(self) -> int:
        return sum(self.heights)

    def only(self, kept: list[bool]) -> 'Matrix':
        """The rows that are marked, as views."""
        marks = iter(kept)
        slabs: list[Tensor] = []
        for slab in self.slabs:
            runs = [(mark, len(list(run))) for mark, run in itertools.groupby(itertools.islice(marks, len(slab)))]
            slabs += itertools.compress(slab.split([length for _, length in runs]), (mark for mark, _ in runs))
        return Matrix(slabs)

    def largest_entries(self) -> Tensor:
        """Each row's largest magnitude, or NaN if it holds one."""
        if not self.slabs[0].shape[1]:
            return self.slabs[0].new_zeros(len(self))
        return torch.cat([torch.maximum(slab.amax(1), slab.amin(1).neg_()) for slab in self.slabs])

    def _new_row(self) -> Tensor:
        return self.slabs[0].new_empty(self.slabs[0].shape[1], dtype=torch.float64)

    def _blocks(self, dtype: torch.dtype = torch.float64, transposed: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """Copies of some columns at a time. Each block overwrites the one before.

        Callers write into one result: small pieces kept between large temporaries would fragment the heap.
        """
        count, length = len(self), self.slabs[0].shape[1]
        width = min(length, max(BLOCK_ENTRIES // count, 1))
        if dtype not in self._buffers:
            self._buffers[dtype] = self.slabs[0].new_empty(count * width, dtype=dtype)
        for start in range(0, length, width):
            columns, used = slice(start, start + width), self._buffers[dtype][: count * min(width, length - start)]
            block = used.view(-1, count).T if transposed else used.view(count, -1)
            for part, slab in zip(block.split_with_sizes(self.heights), self.slabs, strict=True):
                part.copy_(slab[:, columns])
            yield columns, block

    def middle_mean(self, cut: int) -> Tensor:
        """For each column, the mean of its values without the ``cut`` smallest and the ``cut`` largest."""
        sums = self._new_row()
        for columns, block in self._blocks(torch.promote_types(self.slabs[0].dtype, torch.float32), transposed=True):
            if block.is_cpu:
                block.numpy().sort(axis=0)  # NumPy's vectorised sort is many times faster than torch's.
            else:
                block = block.sort(0).values
            sums[columns] = block[cut : len(self) - cut].sum(0, dtype=torch.float64)
        return sums.div_(len(self) - 2 * cut)

    def squared_distances(self) -> Tensor:
        """``[updates, updates]``, from float64 dot products, where whole float32 models lose nothing that matters."""
        gram = self.slabs[0].new_zeros(len(self), len(self), dtype=torch.float64)
        for _, block in self._blocks():
            for top in range(0, len(self), GRAM_TILE):  # The upper triangle is enough.
                gram[top : top + GRAM_TILE, top:].addmm_(block[top : top + GRAM_TILE], block[top:].T)
        squares = gram.diagonal()
        upper = (squares[:, None] + squares).sub_(gram, alpha=2).clamp_min_(0).triu_(1)
        return upper + upper.T

    def blend(self, shares: Tensor) -> Tensor:
        """sum(shares * rows)."""
        point = self._new_row()
        for columns, block in self._blocks():
            torch.mv(block.T, shares, out=point[columns])
        return point

    def blend_and_distances(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """``blend`` and each row's distance from it, in one pass."""
        point, squares = self._new_row(), torch.zeros_like(shares)
        for columns, block in self._blocks():
            block -= torch.mv(block.T, shares, out=point[columns])
            squares += torch.linalg.vector_norm(block, dim=1).square_()
        return point, squares.sqrt_()
