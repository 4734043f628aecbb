"""torch's SGD, Adam and AdamW for weights with a first axis of clients, and the form in which they hold a weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.backends.cpu.matmul import add_each_matmul
from fling.engine.cohort.linear import LowRank, SampleBasis, StepHistory
from fling.engine.cohort.program import Program
from fling.engine.cohort.rewrite import Terms
from fling.engine.cohort.schedule import equal_runs, repeats_its_samples
from fling.engine.job import Job
from fling.engine.plan import Unsupported
from fling.engine.trees import Columns, Path, spread
from fling.utils.torch_internals import fused_adam_, fused_adamw_

_HOW_TORCH_RUNS_IT = ('foreach', 'fused', 'capturable', 'differentiable')
_MIN_ENTRIES = 2**14
_MEMORY_PASS = 3
"""The cost of reading a client's own entry, in multiply-adds."""


class SGD(NamedTuple):
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        """What is kept for each weight, by torch's names. It starts at zero."""
        return ('momentum_buffer',) if self.momentum else ()

    @property
    def takes_terms(self) -> bool:
        return not self.nesterov

    def step(self, program: Program, values: Mapping[Path, Any], steps: Sequence[int]) -> None:
        """Update the weights and buffers in ``values``, which holds the step's outputs too.

        ``steps`` counts each client's earlier steps. Clients take their first step only with others that do.
        """
        gain = 1 - self.dampening if steps[0] else 1.0
        for name in program.gradients:
            self._apply(values['weights', name], values.get(('momentum_buffer', name)), values['gradient', name], gain)
        for name, terms in program.terms.items():
            self._apply_terms(values['weights', name], values.get(('momentum_buffer', name)), terms, values, gain)

    def _apply(self, weight: Tensor, velocity: Tensor | None, gradient: Tensor, gain: float) -> None:
        if self.weight_decay:
            gradient = torch.add(gradient, weight, alpha=self.weight_decay)
        if velocity is not None:
            torch.add(gradient if gain == 1 else gradient * gain, velocity, alpha=self.momentum, out=velocity)
            gradient = torch.add(gradient, velocity, alpha=self.momentum) if self.nesterov else velocity
        weight.add_(gradient, alpha=-self.lr)

    def _apply_terms(
        self, held: Tensor | LowRank, velocity: Tensor | None, terms: Terms, values: Mapping[Path, Any], gain: float
    ) -> None:
        """The terms go straight into the velocity, or without momentum into the weight."""
        weight = held if isinstance(held, Tensor) else held.coefficients
        target, scale, kept = (weight, -self.lr, 1.0) if velocity is None else (velocity, gain, self.momentum)
        decay, clients = terms.own + self.weight_decay, weight.shape[0]
        products = [(scale * factor, values[left], values[right]) for factor, left, right in terms.products]
        if decay and velocity is None:
            weight.add_(weight, alpha=scale * decay)  # as a factor, 1 - lr * decay would be rounded too coarsely
        if isinstance(held, Tensor):
            for factor, left, right in products:
                add_each_matmul(target, spread(left, clients).mT, spread(right, clients), beta=kept, alpha=factor)
                kept = 1.0
            for factor, path in terms.others:
                target.add_(values[path], alpha=scale * factor)
        else:
            of_base = decay + sum(factor for factor, _ in terms.others)  # every other term is the base
            held.add_to(target if kept == 1 else target.mul_(kept), products, scale * of_base)
        if velocity is not None:
            if decay:
                velocity.add_(weight, alpha=scale * decay)
            weight.add_(velocity, alpha=-self.lr)


class Adam(NamedTuple):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    decoupled_weight_decay: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        return ('exp_avg', 'exp_avg_sq', 'max_exp_avg_sq') if self.amsgrad else ('exp_avg', 'exp_avg_sq')

    @property
    def takes_terms(self) -> bool:
        return False

    def step(self, program: Program, values: Mapping[Path, Any], steps: Sequence[int]) -> None:
        """As ``SGD.step``. The fused kernel walks through memory, so a gradient must be laid out like its weight."""
        columns: list[list[Tensor]] = [[], [], [], [], []]
        counts, names = [], program.gradients
        gradients = [_laid_out_like(values['weights', name], values['gradient', name]) for name in names]
        for rows, count in equal_runs(steps):
            counts += [torch.full((), count + 1, dtype=torch.float32, device=gradients[0].device)] * len(names)
            for name, gradient in zip(names, gradients, strict=True):
                tensors = values['weights', name], gradient, *(values[buffer, name] for buffer in self.buffers)
                for column, tensor in zip(columns, tensors, strict=False):
                    column.append(tensor[rows])
        kernel = fused_adamw_ if self.decoupled_weight_decay else fused_adam_
        options = {'eps': self.eps, 'weight_decay': self.weight_decay, 'amsgrad': self.amsgrad, 'maximize': False}
        kernel(*columns, counts, lr=self.lr, beta1=self.betas[0], beta2=self.betas[1], **options)


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    if (gradient.shape, gradient.stride(), gradient.dtype) == (weight.shape, weight.stride(), weight.dtype):
        return gradient
    return torch.empty_like(weight).copy_(gradient)


Optimizer = SGD | Adam


def optimizer_of(settings: Mapping[str, Any]) -> Optimizer:
    options = {key: value for key, value in settings.items() if key not in _HOW_TORCH_RUNS_IT and value is not None}
    name = options.pop('name', 'sgd').lower()
    if name not in ('sgd', 'adam', 'adamw'):
        raise Unsupported(f'it has SGD, Adam and AdamW, but not the optimizer {name!r}')
    if options.pop('maximize', False):
        raise Unsupported("it does not have the optimizer's option 'maximize'")
    if name == 'adamw':
        options = {'weight_decay': 0.01, 'decoupled_weight_decay': True, **options}
    if 'betas' in options:
        options['betas'] = tuple(options['betas'])
    kind = SGD if name == 'sgd' else Adam
    for option in sorted(options.keys() - kind._fields):
        raise Unsupported(f"it does not have the optimizer's option {option!r}")
    optimizer = kind(**options)
    if not _is_valid(optimizer):
        raise Unsupported("torch's optimizer does not accept these options")
    return optimizer


def _is_valid(optimizer: Optimizer) -> bool:
    """Otherwise the job is left to torch's optimizer, which says what is wrong."""
    if isinstance(optimizer, Adam):
        usual = optimizer.eps >= 0 and all(0 <= beta < 1 for beta in optimizer.betas)
    else:
        usual = optimizer.momentum > 0 and not optimizer.dampening if optimizer.nesterov else optimizer.momentum >= 0
    return usual and optimizer.lr >= 0 and optimizer.weight_decay >= 0


class Form(NamedTuple):
    kind: type[LowRank] | None
    """``None`` for the matrices themselves."""
    rank: int
    entries: int
    """What a step reads of one client's."""


def best_form(program: Program, name: str, job: Job, columns: Columns, buffers: int) -> Form:
    """The cheapest way to hold a trained weight, for clients that are no larger than ``job``'s.

    A low-rank form needs clients that start alike, and a gradient whose other terms are multiples of that start.
    Costs are per sample. Each of the optimizer's ``buffers`` takes about two more passes over what it updates.
    """
    start, uses = job.weights[name], program.multiplications.get(name)
    entries = start.numel()
    dense = Form(None, 0, entries * (1 + buffers))
    if not uses or job.after_epoch or entries < _MIN_ENTRIES or (buffers and job.optimizer_state is not None):
        return dense
    if start.is_cuda:  # The low-rank forms change their shapes from step to step, which a CUDA graph cannot.
        return dense
    for path in (('weights', name), *(path for _, path in program.terms[name].others)):
        if len(columns.get(path, ())) != 1 or columns[path][0] is not start:
            return dense
    (outputs, inputs), samples = start.shape, len(job.loader.dataset)
    rank = math.ceil(program.products_per_sample(name)) * samples * job.epochs
    reading = _MEMORY_PASS / min(samples, job.loader.batch_size)
    small = 1 + reading
    history = Form(StepHistory, rank, rank * (outputs + inputs))
    costs = {
        dense: entries * ((uses + 1) * small + 2 * buffers * reading),
        history: entries * (uses + 1) + uses * history.entries / 2 * small,
    }
    if name in program.reading_samples and job.second_loader is None and repeats_its_samples(job.loader):
        once = 2 * entries + 1.5 * samples * inputs
        span = Form(SampleBasis, samples, samples * outputs * (2 + buffers))
        costs[span] = once / job.epochs + samples * outputs * (uses * small + (2 + 2 * buffers) * reading)
    return min(costs, key=costs.__getitem__)
