"""How a model's output becomes a loss and metrics, for clients and servers alike."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fling.engine.job import Batch, Context, as_batch
from fling.engine.process import device_of, dtype_of
from fling.task.scorer import Scorer, scorer_of
from fling.task.tasks import Task
from fling.utils.overriding import from_config


class Scoring:
    """The hooks that turn a batch into metrics."""

    args: Any

    @from_config
    def options(self) -> Any:
        """``args.learn``, which holds the keys that the class declares in its ``Options``."""
        return self.args.learn

    @from_config
    def device(self) -> str:
        """Where this computes, such as ``cpu`` or ``cuda:0``."""
        return device_of(self.args)

    @from_config
    def _scorer(self) -> Scorer:
        return scorer_of(self.args)

    @from_config
    def task(self) -> Task:
        """The task that ``data.task`` names. ``task.prediction(output)`` finds the logits in any model's output."""
        return self._scorer.task

    @from_config
    def criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss of ``(output, target)``: the task's, or the one that ``learn.loss`` names."""
        return self._scorer.criterion

    def task_for(self, output: Tensor, y: Tensor) -> Task:
        """As ``task``, but in place of ``auto`` the built-in task that a batch's logits and targets call for."""
        return self._scorer.tasks[self._scorer.task_name(output, y)]

    def predict(self, model: Any, x: Any, context: Context) -> Tensor:
        """Step hook: the output that is scored.

        Args:
            model: The module to call.
            x: A batch's inputs: a tensor, or a dict of tensors that the model takes as keywords.
            context: The phase's values for the step hooks.

        Returns:
            By default the model's output, or the part of it that is its prediction.
        """
        task = self._scorer.task
        return task.prediction(task.forward(model, x))

    def measure(self, output: Any, y: Tensor, split: str = 'train') -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the config's metrics for one batch.

        Args:
            output: What ``predict`` or the model has returned.
            y: The targets.
            split: The first word of the metrics' names.

        Returns:
            The 0-d loss, and the metrics under names such as ``train_acc`` and ``train_loss``. Each value carries what
            it takes to compute the metric of the whole set, so pass it on as it is, under any name. A number that you
            make from it is averaged over batches instead.

        Example:
            >>> loss, metrics = self.measure(model(batch['x']), batch['y'])
            >>> return loss + penalty, {**metrics, 'penalty': penalty}
        """
        return self._scorer.measure(output, y, split, self.criterion)

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """Step hook: the loss to minimise on one batch, and 0-d tensors to log.

        Args:
            model: The module that is being trained.
            batch: The inputs ``x``, the targets ``y``, and the samples' other keys.
            context: The phase's values for the step hooks.
        """
        return self.measure(self.predict(model, batch['x'], context), batch['y'])

    def score(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """Step hook: as ``objective``, for one batch of an evaluation."""
        return self.measure(self.predict(model, batch['x'], context), batch['y'], 'test')

    def preprocess_data(self, data: Mapping[str, Any]) -> Batch:
        """A loader's ``{'input', 'class_id', ...}`` as ``{'x', 'y', ...}`` on the device."""
        dtype = dtype_of(self.args)

        def placed(value: Any, convert: bool) -> Any:
            if type(value) is dict:
                return {name: placed(x, convert) for name, x in value.items()}
            if not torch.is_tensor(value):
                return value
            return value.to(self.device, dtype if convert and value.is_floating_point() else None)

        return {key: placed(value, key in ('x', 'y')) for key, value in as_batch(data).items()}
