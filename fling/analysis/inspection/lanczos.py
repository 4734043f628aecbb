"""The largest eigenvalues of a symmetric operator that is known only by its products with vectors."""

from collections.abc import Callable

import torch
from torch import Tensor

from fling.utils.console import notice

_PIECE = 1 << 15


def top_eigenpairs(
    multiply: Callable[[Tensor], Tensor], start: Tensor, tolerance: float, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Block Lanczos with thick restarts, from the rows of ``start [k, size]``: values, vectors and residuals' norms.

    Power iteration would find the largest magnitude, which may be a negative eigenvalue, and a single Lanczos vector,
    as in ARPACK, may report a repeated eigenvalue once.
    """
    k, size = start.shape
    keep, limit = 2 * k + 3, 4 * k + 12
    basis, products = start.new_empty(2, limit, size)
    projected = start.new_zeros(limit, limit, dtype=torch.float64)  # the lower triangle of basis @ products.T
    count, candidates = 0, start
    for _ in range(iterations):
        known, count = count, _extend(basis, count, candidates)
        products[known:count] = multiply(basis[known:count])
        projected[known:count, :count] = _dots(products[known:count], basis[:count])
        values, rotation = torch.linalg.eigh(projected[:count, :count])
        values, rotation = values.flip(0), rotation.flip(1).T.to(basis)
        vectors = rotation[:k] @ basis[:count]
        residuals = (vectors * -values[:k, None].to(basis)).addmm_(rotation[:k], products[:count])
        errors = _norms(residuals)
        unsettled = errors > tolerance * values.abs().max()
        if not unsettled.any() or count == size:
            break
        candidates = residuals if unsettled.all() else residuals[unsettled]
        if count + len(candidates) > limit:
            for rows in (basis, products):
                rows[:keep] = rotation[:keep] @ rows[:count]
            projected[:keep, :keep], count = values[:keep].diag(), keep
    else:
        notice(f'The eigenvalues are still uncertain by {errors.max():.2g}; raise iterations or tolerance.')
    return values[:k], vectors, errors


def _dots(first: Tensor, second: Tensor) -> Tensor:
    """``first @ second.T``, piece by piece: over millions of float32 terms, one running sum would drop the small."""
    pieces = zip(first.split(_PIECE, 1), second.split(_PIECE, 1), strict=True)
    return torch.stack([a @ b.T for a, b in pieces]).sum(0)


def _norms(rows: Tensor) -> Tensor:
    """``sum`` adds in pairs, so it stays accurate where ``norm`` does not."""
    return rows.square().sum(-1).sqrt()


def _extend(basis: Tensor, count: int, candidates: Tensor) -> int:
    """Add whatever is new in ``candidates`` to the first ``count`` rows, which are orthonormal. Gives the new count."""
    known, old = count, basis[:count]
    rests = candidates.addmm(_dots(candidates, old), old, alpha=-1)
    for rest, before in zip(rests, _norms(candidates), strict=True):
        rest.addmv_(basis[known:count].T, _dots(rest[None], basis[known:count])[0], alpha=-1)
        if (length := _norms(rest)) < before / 2:  # One pass of Gram-Schmidt is not enough after heavy cancellation.
            length = _norms(rest.addmv_(basis[:count].T, _dots(rest[None], basis[:count])[0], alpha=-1))
        if length > 100 * torch.finfo(basis.dtype).eps * before and count < basis.shape[1]:
            torch.div(rest, length, out=basis[count])
            count += 1
    return count
