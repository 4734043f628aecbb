"""One parameter's gradient for each sample of a stack, in the form that is cheapest to measure and to add up."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fling.engine.backends.cpu.matmul import each_matmul


class Whole(NamedTuple):
    """The gradients themselves: ``[samples, entries]``."""

    gradients: Tensor

    def norms(self) -> Tensor:
        return vector_norm(self.gradients, dim=1)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        return factors.to(self.gradients.dtype) @ self.gradients

    def whole(self) -> 'Whole':
        return self


class Product(NamedTuple):
    """A matrix's gradients ``left.mT @ right``, from output gradients and inputs as ``[samples, places, width]``."""

    left: Tensor
    right: Tensor

    def norms(self) -> Tensor:
        """Without the gradients (Goodfellow, arXiv 1510.01799; Li et al., arXiv 2110.05679)."""
        largest = vector_norm(self.left, dim=(1, 2)) * vector_norm(self.right, dim=(1, 2))
        if self.left.shape[1] == 1:
            return largest
        squares = (each_matmul(self.left, self.left.mT) * each_matmul(self.right, self.right.mT)).sum((1, 2))
        # Where the places' terms cancel, rounding must not make the norm too small.
        return (squares.clamp(min=0) + torch.finfo(squares.dtype).eps * largest.square()).sqrt()

    def weighted_sum(self, factors: Tensor) -> Tensor:
        scaled = self.left * factors.to(self.left.dtype).view(-1, 1, 1)
        return scaled.flatten(0, 1).mT @ self.right.flatten(0, 1)

    def whole(self) -> Whole:
        return Whole(each_matmul(self.left.mT, self.right).flatten(1))


Term = Whole | Product


def cheaper(product: Product) -> Term:
    """As it is if its norms take fewer multiplications than its gradients."""
    (_, places, rows), columns = product.left.shape, product.right.shape[2]
    return product if places == 1 or places * (rows + columns) < rows * columns else product.whole()


def total(terms: Sequence[Term]) -> Term:
    """The sum over a parameter's uses."""
    return terms[0] if len(terms) == 1 else Whole(sum(term.whole().gradients for term in terms))  # type: ignore[arg-type]
