"""Pooling a plane, and the way back, a row at a time."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fling.engine.backends.cpu.pooling import Window, best_of, pooled_sides
from fling.jit.language import Array, Index, Number, gathered, loop, minimum, where


class Pool(NamedTuple):
    window: Window
    image: tuple[int, ...]
    is_max: bool
    """Otherwise it takes the mean, to which the padding counts."""

    @property
    def result(self) -> tuple[int, ...]:
        return pooled_sides(self.window, *self.image)

    def forward(self, plane: Array, y: Array, winners: Array | None) -> None:
        """``plane`` has a vector's slack. For a maximum, a place in the padding stands for the nearest pixel."""
        (height, width), (rows, columns), lanes = self.image, self.result, plane.lanes
        kernel, stride, padding = self.window
        for row in loop(rows):
            wanted = [row * stride[0] + (i - padding[0]) for i in range(kernel[0])]
            nearest = [_within(each, height) if padding[0] else each for each in wanted]
            lines = [plane[each * width].vectors(-(-width // lanes) * lanes) for each in nearest]
            for left in range(0, columns, lanes):
                cells, taps = range(left, min(left + lanes, columns)), []
                for i, j in itertools.product(*map(range, kernel)):
                    places = [cell * stride[1] + j - padding[1] for cell in cells]
                    if winners:
                        places = [min(max(place, 0), width - 1) for place in places]
                        taps.append((gathered(lines[i], places), winners.constants(places) + nearest[i] * width))
                    else:
                        value = gathered(lines[i], [place if 0 <= place < width else None for place in places])
                        taps.append((where(nearest[i].differs(wanted[i]), 0, value), value))
                if winners:
                    best, winner = best_of(taps)
                    winners[row * columns + left].store(winner, len(cells))
                else:
                    best = sum((value for value, _ in taps[1:]), taps[0][0]) * (1 / len(taps))
                y[row * columns + left].store(best, len(cells))

    def backward(self, g: Array, winners: Array | None, plane: Array) -> None:
        """Each pixel asks the cells whose windows may hold it. ``plane`` has a vector's slack."""
        (height, width), (rows, columns), lanes = self.image, self.result, plane.lanes
        kernel, stride, padding = self.window
        for row in loop(height):
            lines = []
            for back in range(math.ceil(kernel[0] / stride[0])):
                cell = (row + padding[0]) // stride[0] - back
                holds = (cell > -1) & (cell < rows) & (row + padding[0] - cell * stride[0] < kernel[0])
                start = where(holds, cell * columns, 0)
                lines.append((holds, g[start].vectors(columns), winners and winners[start].vectors(columns)))
            for left in range(0, width, lanes):
                pixels, shares = range(left, min(left + lanes, width)), []
                for (holds, grads, won), back in itertools.product(lines, range(math.ceil(kernel[1] / stride[1]))):
                    places = [self._column_of(pixel, back) for pixel in pixels]
                    share = gathered(grads, places)
                    if winners and won:
                        own = winners.constants(pixels) + row * width
                        share = where(gathered(won, places).differs(own), 0, share)
                    shares.append(where(holds, share, 0))
                total = sum(shares[1:], shares[0])
                plane[row * width + left].store(total if self.is_max else total * (1 / math.prod(kernel)))

    def _column_of(self, pixel: int, back: int) -> int | None:
        """That of the cell so many before the last one that starts at or before the pixel, if its window holds it."""
        size, stride, padding = (each[1] for each in self.window)
        cell = (pixel + padding) // stride - back
        return cell if 0 <= cell < self.result[1] and pixel + padding - cell * stride < size else None

    def by_torch(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result for a stack, and the winners of a maximum."""
        if not self.is_max:
            return F.avg_pool2d(x.flatten(0, 1), *self.window).unflatten(0, x.shape[:2]), None
        y, winners = F.max_pool2d(x.flatten(0, 1), *self.window, return_indices=True)
        return y.unflatten(0, x.shape[:2]), winners.unflatten(0, x.shape[:2])

    def backward_by_torch(self, g: Tensor, winners: Tensor | None) -> Tensor:
        dx = g.new_zeros(*g.shape[:3], *self.image)
        if winners is not None:
            return dx.flatten(3).scatter_add_(3, winners.flatten(3).long(), g.flatten(3)).view(dx.shape)
        flat = g.flatten(0, 1), dx.flatten(0, 1)
        return torch.ops.aten.avg_pool2d_backward(*flat, *self.window, False, True, None).view(dx.shape)


def _within(index: Number, size: Index) -> Number:
    return where(index < 0, 0, minimum(index, size - 1))
