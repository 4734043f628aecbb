"""What an engine is asked to do, and what it hands back. Engines know jobs, not clients."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fling.dataset.batches import Loader
from fling.engine.plan import supervisor
from fling.engine.trees import leaves_of
from fling.utils import torch_internals
from fling.utils.monitor import LazyMetrics
from fling.utils.streams import seeded
from fling.utils.weights import Weights

Batch = dict[str, Any]
"""The inputs ``x``, the targets ``y``, and whatever other keys the samples have."""
Context = dict[str, Any]
"""One client's values for the step hooks: tensors, ``Weights``, ``Frozen`` models, plain numbers, and lists of these.

A hook carries state to the next step by assigning an existing key a new value of the same shape.
"""
OptimizerState = Mapping[str, Mapping[str, Any]]
"""For each parameter's name, what a torch optimizer's ``state`` has for it."""


class Step(ABC):
    """One optimizer step of one client, as the ``gradient`` hook sees it.

    Attributes:
        weights: The parameters being trained, by name, as they are before this step.
        batch: The inputs ``x`` and targets ``y``, each with the samples on its first axis, and any other keys.
        second_batch: A batch of the same size from an independent shuffle, if the phase asked for one.
        context: The client's values for the step hooks.
        lr: The learning rate.

    Example:
        FedProx, in a subclass of ``BaseClient`` whose context has an ``anchor``::

            def gradient(self, step):
                drift = step.weights - step.context['anchor']
                step.log(drift=drift.norm())
                return step.grad() + 0.01 * drift
    """

    weights: Weights
    batch: Batch
    second_batch: Batch | None
    context: Context
    lr: float

    @abstractmethod
    def grad(
        self, weights: Mapping[str, Tensor] | None = None, batch: Batch | None = None, track: bool = True
    ) -> Weights:
        """The objective's gradient, from one forward and backward pass.

        Args:
            weights: A value for each trained parameter; by default ``self.weights``.
            batch: By default ``self.batch``.
            track: If false, the pass's metrics and its changes to buffers and to the context are dropped.

        Returns:
            A gradient for each trained parameter, of its shape; zeros where the loss does not depend on it.
        """

    @abstractmethod
    def log(self, **metrics: Tensor) -> None:
        """Log 0-d tensors beside the objective's metrics, as in ``step.log(grad_norm=gradient.norm())``."""


@dataclass
class Outcome:
    """The result of a phase, or of its epochs so far.

    Attributes:
        weights: Every parameter and buffer that is not frozen, by name, in the model's shapes.
        context: The context as the last step left it.
        steps: The number of batches.
        samples: The number of samples behind ``metrics``, counted once for each epoch.
        optimizer_state: Under ``learn.keep_optimizer``, the optimizer's state for each trained parameter.

    Example:
        >>> outcome = yield Phase(train=False, data=self.train_dataset)
        >>> self.send(loss=outcome.metrics['test_loss'])
    """

    weights: Weights
    context: Context
    steps: int
    read: LazyMetrics
    samples: int
    optimizer_state: OptimizerState | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """Each metric over all the batches that reported it. Asking waits for a GPU."""
        return self.read()


@dataclass
class Job:
    """Some epochs of training, or one pass of evaluation, for one client."""

    model: nn.Module
    """The architecture, shared by many jobs. Engines leave it as they found it."""
    weights: Weights
    """Every parameter and buffer to start from; never written to. Clients that start alike share tensors."""
    loader: Loader
    hooks: Any
    """The ``self`` of the step hooks."""
    objective: Callable[[Any, Any, Batch, Context], tuple[Tensor, dict[str, Tensor]]]
    """``(hooks, model, batch, context)`` to the loss and 0-d metrics."""
    context: Context
    seed: int
    """Seeds the randomness inside the model, such as dropout."""
    train: bool = True
    """If false: one pass in evaluation mode, without gradients; the fields below up to ``after_epoch`` are unused."""
    epochs: int = 1
    trainable: tuple[str, ...] = ()
    """The parameters to train. The rest get no gradient and no weight decay."""
    optimizer: Mapping[str, Any] | None = None
    """``name``, ``lr`` and torch's keywords."""
    optimizer_state: OptimizerState | None = None
    """What the optimizer starts from; never written to. Unless it is ``None``, the outcome has the state after."""
    schedule: tuple[float, ...] = ()
    """What ``lr`` is multiplied by in each step. The last factor holds for all further steps."""
    gradient: Callable[[Any, Step], Mapping[str, Tensor]] | None = None
    """``(hooks, step)`` to what the optimizer gets; ``None`` stands for ``step.grad()``."""
    micro_batch: int | None = None
    """The most samples in one forward and backward pass; a larger batch's gradient is accumulated."""
    second_loader: Loader | None = None
    after_epoch: Callable[[Outcome], None] | None = None
    """Called with the state after each epoch and that epoch's metrics. It may assign to the outcome's context."""
    autocast: torch.dtype | None = None
    plain: bool = False
    """Whether the config asks for the plain engine."""
    own_module: Callable[[], AbstractContextManager[nn.Module]] | None = None
    """Gives the client's own module, which holds ``weights``, to an engine that runs the step's Python each time."""
    module_is_seen: bool = False
    """Whether the client's code or a later job may look at what the steps leave on that module."""
    alone: str | None = None
    """Why no copy of ``model`` can take the place of that module, if none can."""

    @property
    def rate(self) -> float:
        return self.optimizer.get('lr', 0.0) if self.train and self.optimizer else 0.0

    def rate_at(self, step: int) -> float:
        return self.rate * self.schedule[min(step, len(self.schedule) - 1)] if self.schedule else self.rate

    @property
    def passes(self) -> int:
        return self.epochs if self.train else 1

    def is_plain(self) -> bool:
        return self.plain or supervisor().plain or bool(torch_internals.missing())

    def is_audit_due(self) -> bool:
        """In an audited chunk of clients, true for the first job of each kind."""
        if not (watch := supervisor()).audit or self.loader.device.type == 'meta':
            return False
        kind = self.objective, self.gradient, self.train, self.trainable, len(leaves_of(self.context, ()))
        is_new = kind not in watch.audited
        watch.audited.add(kind)
        return is_new

    def report_epoch(self, epoch: int, outcome: Outcome) -> None:
        """Call ``after_epoch``, on random streams of its own."""
        assert self.after_epoch
        with seeded(self.seed, 'after epoch', epoch):
            self.after_epoch(outcome)


def as_batch(data: Mapping[str, Any]) -> Batch:
    """A loader's batch as the hooks get it: ``x``, ``y``, and the samples' other keys."""
    others = {key: value for key, value in data.items() if key not in ('input', 'class_id', 'x', 'y')}
    return {'x': data['input'], 'y': data['class_id'], **others}
