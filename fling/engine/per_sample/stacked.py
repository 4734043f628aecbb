"""Many samples in one pass. ``vmap`` shows the model one sample, so no layer and no loss can mix them."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fling.dataset.collate import shapes
from fling.engine.job import Batch
from fling.engine.per_sample import plain
from fling.engine.per_sample.layers import FILTERS, DivergentBranch, Layers
from fling.engine.per_sample.plain import Sums, factors, rows, widened
from fling.engine.per_sample.terms import Term, Whole, total
from fling.engine.plan import Demotion, supervisor
from fling.engine.trees import leaves_of, replace_leaves
from fling.model.preparing import modes_kept
from fling.utils.streams import generators_kept, global_generator
from fling.utils.torch_internals import Vmap, own_buffers, own_parameters
from fling.utils.weights import Weights

_CACHE_BYTES = 2**24
_MAX_BYTES = 2**28
_DEVICE_BYTES = 2**31
_GOOD_WIDTH = 16
"""Samples enough to share the fixed cost of a pass."""
_MIN_WIDTH = 3
_AUDITED = 4
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2}


class Stacker:
    """For the steps of one job. If the step's Python does not run under ``vmap``, samples go one at a time."""

    def __init__(self, clip: float, audit: bool) -> None:
        self._clip, self._audit, self._works = clip, audit, True
        self._sample_bytes: dict[Any, int] = {}

    def add_clipped(self, sums: Sums, step: Any, batch: Batch) -> None:
        """As ``plain.add_clipped``, for the samples of a batch."""
        start, count, form = 0, len(batch['y']), shapes(rows(batch, slice(1)))
        while start < count:
            stacks = math.ceil((count - start) / self._width(step, form))
            stop = start + math.ceil((count - start) / stacks)
            self._add(sums, step, rows(batch, slice(start, stop)), form)
            start = stop

    def _width(self, step: Any, form: Any) -> int:
        """It follows from shapes alone. The first stack is small, and finds what a sample takes."""
        if form not in self._sample_bytes:
            return max(1, min(_GOOD_WIDTH, _MAX_BYTES // step.weights.nbytes))
        size = self._sample_bytes[form]
        if step.job.loader.device.type != 'cpu':
            return max(1, _DEVICE_BYTES // size)
        return max(1, _CACHE_BYTES * torch.get_num_threads() // size, min(_GOOD_WIDTH, _MAX_BYTES // size))

    def _add(self, sums: Sums, step: Any, batch: Batch, form: Any) -> None:
        if not self._works or len(batch['y']) < _MIN_WIDTH:
            return plain.add_clipped(sums, step, plain.singles(batch), self._clip)
        try:
            if self._audit:
                with contextlib.suppress(DivergentBranch):  # the whole stack then forks too
                    _audit(step, rows(batch, slice(_AUDITED)), self._clip)
                    self._audit = False
            self._sample_bytes[form] = _add_stack(sums, step, batch, self._clip)
        except DivergentBranch as fork:
            for side in fork.sides.unique():
                self._add(sums, step, rows(batch, fork.sides == side), form)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as error:  # if it is the step's own, it comes up again
            self._works = False
            supervisor().note(f"Samples' gradients are computed one at a time: {error}")
            self._add(sums, step, batch, form)


@contextlib.contextmanager
def _holding(model: nn.Module, values: dict[int, Tensor]) -> Iterator[None]:
    """For a while the model has these values for its parameters, by their ids. Its buffers must stay what they are."""
    modules = list(model.modules())
    parameters, buffers = (
        [(table, dict(table)) for table in map(x, modules) if table] for x in (own_parameters, own_buffers)
    )
    try:
        for table, before in parameters:
            table.update({key: values[id(x)] for key, x in before.items() if id(x) in values})
        yield
        if any(table.get(key) is not x for table, before in buffers for key, x in before.items()):
            raise RuntimeError('the model assigns to a buffer')
    finally:
        for table, before in (*parameters, *buffers):
            table.update(before)


def _terms(step: Any, batch: Batch) -> tuple[dict[str, Term], int]:
    """Each parameter's gradients, and the bytes that a sample has taken."""
    count, token = len(batch['y']), torch.zeros((), requires_grad=True)
    stacked = {name: x.expand(count, *x.shape).requires_grad_() for name, x in step.weights.items()}
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'There is a performance drop')
        with Vmap(count) as stack:
            weights = {name: stack.row(x) for name, x in stacked.items()}
            leaves = {path: stack.row(x).unsqueeze(0) for path, x in leaves_of(batch, ()).items()}
            layers = Layers(step.weights, weights, token, stack)
            with _holding(step.model, {id(x): weights[name] for name, x in step.parameters.items()}), layers:
                loss = step.loss(replace_leaves(batch, (), leaves), dict(step.context))
            losses = stack.rows(loss)
        wanted = *stacked.values(), token, *step.parameters.values()
        found = torch.autograd.grad(losses.view(count).sum(), wanted, allow_unused=True)
    if any(x is not None for x in found[len(stacked) + 1 :]):
        raise RuntimeError('the step reaches a parameter other than through its module')
    terms, size = layers.terms, layers.sample_bytes
    for name, gradients in zip(stacked, found, strict=False):
        if gradients is not None:
            gradients = gradients.permute(0, *(1 + axis for axis in FILTERS)) if gradients.dim() == 5 else gradients
            terms[name].append(Whole(widened(gradients).reshape(count, -1)))
    size += sum(x.nbytes for each in terms.values() for term in each for x in term) // count
    return {name: total(each) for name, each in terms.items()}, size


def _add_stack(sums: Sums, step: Any, batch: Batch, clip: float) -> int:
    """It changes ``sums`` only after the pass has succeeded. Returns the bytes that a sample has taken."""
    terms, size = _terms(step, batch)
    if not terms:
        return size
    norms = torch.linalg.vector_norm(torch.stack([term.norms() for term in terms.values()]), dim=0)
    if not (finite := norms.isfinite()).all():
        norms, terms = norms[finite], {name: type(term)(*(x[finite] for x in term)) for name, term in terms.items()}
    scales = factors(norms, clip)
    for name, part in {name: term.weighted_sum(scales) for name, term in terms.items()}.items():
        target = sums[name].permute(FILTERS) if sums[name].dim() == 4 else sums[name]
        target.add_(part.view(target.shape))
    if not finite.all():  # A factor's norm may overflow where the product's does not.
        plain.add_clipped(sums, step, plain.singles(rows(batch, ~finite)), clip)
    return size


def _audit(step: Any, batch: Batch, clip: float) -> None:
    """Raises ``Demotion`` unless a stack gives the plain engine's sum. Dropout is off, as their draws differ."""
    found, expected, generator = plain.zero_sums(step), plain.zero_sums(step), global_generator(step.job.loader.device)
    with modes_kept(step.model), generators_kept():
        for module in step.model.modules():
            module.training = False
        before = generator.get_state()
        _add_stack(found, step, batch, clip)
        plain.add_clipped(expected, step, plain.singles(batch), clip)
        draws = not torch.equal(before, generator.get_state())
    dtypes = {step.job.autocast or step.job.loader.dtype, *(x.dtype for x in step.model.parameters())}
    tolerance = max(_TOLERANCES.get(dtype, 0.2) for dtype in dtypes)
    gap, size = (Weights(found) - Weights(expected)).norm(), Weights(expected).norm()
    if gap > tolerance * size and not draws:
        raise Demotion("the audit found that the samples' clipped gradients differ from the plain engine's")
