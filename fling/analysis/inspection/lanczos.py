"""The largest eigenvalues of a symmetric operator that is known only by its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fling.utils.console import notice

Multiply = Callable[[Tensor], Tensor]
"""The operator times each row, as a new tensor."""

_PIECE = 1 << 13
_CLOSE = 4
"""Eigenvalues within this many times the accepted error are taken for copies of one."""
_ROUNDINGS = 30
"""A vector that is no longer than this many rounding errors is taken for zero."""


class _Found(NamedTuple):
    values: Tensor
    vectors: Tensor
    errors: Tensor
    accepted: float


def top_eigenpairs(
    multiply: Multiply, draw: Callable[[int], Tensor], k: int, tolerance: float, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Values, vectors and residuals' norms. ``draw(count)`` gives random rows, and an iteration is up to k products.

    Power iteration would find the largest magnitude, which may be a negative eigenvalue. Lanczos from b random vectors
    finds up to b copies of an eigenvalue, so from one, as in ARPACK, it cannot tell whether there are more. From two it
    can, in far fewer products than from k. Those are needed only if a third copy could be among the largest.
    """
    found = _search(multiply, draw(min(k, 2)), k, tolerance, iterations * k)
    if len(found.values) < k or (found.values[:-1].diff() >= -_CLOSE * found.accepted).any():
        found = _search(multiply, draw(k), k, tolerance, iterations * k)
    if found.errors.max() > found.accepted:
        notice(f'The eigenvalues are still uncertain by {found.errors.max():.2g}; raise iterations or tolerance.')
    return found[:3]


def _search(multiply: Multiply, start: Tensor, k: int, tolerance: float, products: int) -> _Found:
    """Block Lanczos with thick restarts. It finds fewer than ``k`` if the products of ``start`` span too little.

    The orthonormal rows ``basis[:done]`` have been multiplied, and their products lie in the span of ``basis[:count]``.
    So a residual lies in that of ``basis[done:count]``, and its norm takes no pass over the vectors.
    """
    keep, limit, noise = 2 * k + 3, 4 * k + 12, _ROUNDINGS * torch.finfo(start.dtype).eps
    basis = start.new_empty(limit + len(start), start.shape[1])
    projected = torch.zeros(limit, limit, dtype=torch.float64, device='cpu')  # Only its lower triangle is read.
    count = _extend(basis, 0, start, 1)
    earlier = done = 0
    while True:
        rests, projected[done:count] = multiply(basis[done:count]), 0
        for first in (earlier, 0):  # Only rounding links a product to the rows before the previous block.
            dots = _dots(rests, basis[first:count])
            rests.addmm_(dots, basis[first:count], alpha=-1)
            projected[done:count, first:count] += dots.cpu()
        values, rotation = torch.linalg.eigh(projected[:count, :count])
        values, rotation = values.flip(0), rotation.flip(1).T
        scale = float(values.abs().max())
        earlier, done, count = done, count, _extend(basis, count, rests, scale or 1)
        coupling = _dots(rests, basis[done:count]).to(projected)
        errors = torch.linalg.vector_norm(rotation[:k, earlier:] @ coupling, dim=1).clamp_min_(noise * scale)
        accepted, products = max(tolerance, noise) * scale, products - len(rests)
        if count == done or (done >= k and (products <= 0 or errors.max() <= accepted)):
            return _Found(values[:k], rotation[:k].to(basis) @ basis[:done], errors, accepted)
        if count > limit:
            basis[:keep] = rotation[:keep].to(basis) @ basis[:done]
            basis[keep : keep + count - done] = basis[done:count]
            projected[:keep, :keep] = values[:keep].diag()
            earlier, done, count = 0, keep, keep + count - done


def _dots(first: Tensor, second: Tensor) -> Tensor:
    """``first @ second.T``, piece by piece: over millions of float32 terms, one running sum would drop the small."""
    count = first.shape[1] // _PIECE
    whole = count * _PIECE
    left, right = (rows[:, :whole].view(len(rows), count, _PIECE) for rows in (first, second))
    pieces = torch.bmm(left.transpose(0, 1), right.permute(1, 2, 0))
    return pieces.sum(0).addmm_(first[:, whole:], second[:, whole:].T)


def _norm(vector: Tensor) -> float:
    """``sum`` adds in pairs, so it stays accurate where ``norm`` does not."""
    return float(vector.square().sum()) ** 0.5


def _extend(basis: Tensor, count: int, rows: Tensor, scale: float) -> int:
    """Add what is new in ``rows``, which are orthogonal to the first ``count`` of the basis. Gives the new count.

    They are measured in units of ``scale``, in which their squares neither overflow nor vanish.
    """
    known = count
    for row in rows:
        new = torch.div(row, scale, out=basis[count])
        length = before = _norm(new)
        for first in (known, 0) if count > known else ():
            length = _norm(new.addmv_(basis[first:count].T, _dots(new[None], basis[first:count])[0], alpha=-1))
            if length > before / 2:  # One pass of Gram-Schmidt is not enough after heavy cancellation.
                break
        if length > _ROUNDINGS * torch.finfo(basis.dtype).eps and count < basis.shape[1]:
            new /= length
            count += 1
    return count
