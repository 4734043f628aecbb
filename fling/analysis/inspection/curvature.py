"""The largest eigenvalues of the loss's Hessian, from Hessian-vector products alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fling.aggregation.flat import Layout
from fling.analysis.inspection.lanczos import top_eigenpairs
from fling.model.probing import Loss, find_layer, frozen_copy, predict, twice_differentiable, weighted_batches
from fling.utils.errors import ConfigError, DivergedError
from fling.utils.losses import by_target
from fling.utils.options import BaseOptions, Count, NonNegative, PositiveInt, check
from fling.utils.streams import torch_stream
from fling.utils.weights import Weights

Batches = list[tuple[Tensor, Tensor, float]]

MAX_EIGENVALUES = 200
GRAPH_BYTES = 1 << 30
"""The most memory for the graphs that are kept from one product to the next. Results do not depend on it."""


class _Search(BaseOptions):
    k: Annotated[PositiveInt, Field(le=MAX_EIGENVALUES)]
    tolerance: NonNegative
    iterations: PositiveInt
    seed: Count


@dataclass(frozen=True)
class Curvature:
    """Eigenvalues, largest first, and their unit eigenvectors. A true eigenvalue lies within each of ``errors``."""

    values: list[float]
    vectors: list[Weights]
    errors: list[float]


@torch.inference_mode(False)
def hessian_eigenvalues(
    model: nn.Module,
    data: Any,
    k: int = 1,
    *,
    layer: str | None = None,
    loss: Loss = by_target,
    tolerance: float = 1e-3,
    iterations: int = 200,
    seed: int = 0,
) -> Curvature:
    """The ``k`` largest (most positive) eigenvalues of the Hessian of the mean loss on ``data``, in evaluation mode.

    With ``layer``, it is the Hessian for that module's parameters while all others stay fixed: the exact diagonal block
    of the whole. The search ends when every error is below ``tolerance`` times the largest magnitude found.
    """
    search = check(_Search, dict(k=k, tolerance=tolerance, iterations=iterations, seed=seed), '')
    model = _precise_copy(model)
    inside = set(find_layer(model, layer or '').parameters())
    return _curvature(model, inside, weighted_batches(model, data), loss, **search)


@torch.inference_mode(False)
def curvature_by_layer(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss = by_target,
    tolerance: float = 1e-3,
    iterations: int = 200,
    seed: int = 0,
) -> dict[str, float]:
    """For each module that has parameters of its own, the top eigenvalue of their block of the Hessian."""
    search = check(_Search, dict(k=1, tolerance=tolerance, iterations=iterations, seed=seed), '')
    model = _precise_copy(model)
    batches = weighted_batches(model, data)
    layers = {name: set(module.parameters(recurse=False)) for name, module in model.named_modules()}
    return {name: _curvature(model, own, batches, loss, **search).values[0] for name, own in layers.items() if own}


def _precise_copy(model: nn.Module) -> nn.Module:
    """In half precision, the products' own errors would be larger than those that are reported."""
    model = frozen_copy(model)
    return model.float() if any(parameter.itemsize < 4 for parameter in model.parameters()) else model


def _curvature(
    model: nn.Module,
    chosen: set[nn.Parameter],
    batches: Batches,
    loss: Loss,
    k: int,
    tolerance: float,
    iterations: int,
    seed: int,
) -> Curvature:
    model.requires_grad_(False)
    parameters = {
        name: parameter.requires_grad_() for name, parameter in model.named_parameters() if parameter in chosen
    }
    layout = Layout.of(parameters)
    size = sum(layout.sizes)
    if k > size:
        raise ConfigError(f'k: cannot find {k} eigenvalues of a Hessian over {size} parameters')

    def draw(count: int) -> Tensor:
        rows = torch.randn(count, size, generator=torch_stream(seed, 'hessian'), device='cpu')
        return rows.to(layout.device, layout.dtype)

    hessian = _Hessian(model, parameters, batches, loss)
    with twice_differentiable(model):
        values, vectors, errors = top_eigenpairs(hessian.multiply, draw, k, tolerance, iterations)
    return Curvature(values.tolist(), [layout.unflatten(vector) for vector in vectors], errors.tolist())


class _Hessian:
    """Of the mean loss. A batch's gradient is differentiated once more; its graph is kept while memory allows."""

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor], batches: Batches, loss: Loss) -> None:
        self._model, self._batches, self._loss = model, batches, loss
        self._parameters, self._layout = list(parameters.values()), Layout.of(parameters)
        self._kept: dict[int, Sequence[Tensor | None]] = {}
        self._room = GRAPH_BYTES

    def multiply(self, vectors: Tensor) -> Tensor:
        """The Hessian times each row of ``vectors``."""
        products = torch.zeros_like(vectors)
        factors, sums = ([[*self._layout.views(row).values()] for row in rows] for rows in (vectors, products))
        for number, (_, _, share) in enumerate(self._batches):
            gradient = self._kept.get(number) or self._gradient(number)
            curved = {i: part for i, part in enumerate(gradient) if part is not None and part.requires_grad}
            for factor, totals in zip(factors, sums, strict=True) if curved else ():
                along = [factor[i] for i in curved]
                parts = torch.autograd.grad([*curved.values()], self._parameters, along, True, allow_unused=True)
                for total, part in zip(totals, parts, strict=True):
                    if part is not None:
                        total.add_(part, alpha=share)
        if not products.sum().isfinite():
            raise DivergedError('the Hessian holds NaN or infinity; check the weights and the data')
        return products

    def _gradient(self, number: int) -> Sequence[Tensor | None]:
        x, y, _ = self._batches[number]
        held = {}

        def weigh(tensor: Tensor) -> Tensor:
            held[id(tensor) if tensor.is_sparse else tensor.data_ptr()] = tensor.numel() * tensor.element_size()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(weigh, lambda tensor: tensor):
            loss = self._loss(predict(self._model, x), y)
            if not loss.requires_grad:
                return ()
            gradient = torch.autograd.grad(loss, self._parameters, create_graph=True, allow_unused=True)
        self._room -= sum(held.values())
        if self._room >= 0:
            self._kept[number] = gradient
        return gradient
