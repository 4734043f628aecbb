"""The built-in tasks, and the class from which users derive their own."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fling.model.outputs import Part, call_model, logits_of
from fling.utils.errors import ConfigError
from fling.utils.losses import IGNORED, same_shape, squared_error
from fling.utils.registry_utils import TASK_REGISTRY


def count_targets(target: Tensor) -> Tensor:
    return (target != IGNORED).sum()


class Task:
    """What a model is trained to do. ``data.task`` names a registered subclass.

    Its methods run inside each step, so they are stacked under the same rules as a client's step hooks.

    Args:
        output: Which part of the model's output is the prediction; the config's ``learn.output``.

    Example:
        >>> @TASK_REGISTRY.register('counts')
        ... class Counts(Task):
        ...     metrics = ('mae',)
        ...
        ...     def loss(self, output, target):
        ...         return functional.poisson_nll_loss(output, target, log_input=False)
    """

    metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that are logged unless ``learn.metrics`` names others."""

    def __init__(self, output: Part | None = None) -> None:
        self.output = output

    def forward(self, model: Callable[..., Any], x: Any) -> Any:
        """The model's output for a batch's inputs. A dict of inputs is passed as keywords."""
        return call_model(model, x)

    def prediction(self, output: Any) -> Tensor:
        """The tensor that is scored, out of an output that may be a tensor, a tuple, a dict or have ``logits``."""
        return logits_of(output, self.output)

    def align(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction and the targets as every loss and metric gets them, also a registered one."""
        return output, target

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The 0-d loss of a batch: a mean over what ``count`` counts."""
        raise ConfigError(f'data.task: {type(self).__name__} has no loss; give it that method, or set learn.loss')

    def count(self, target: Tensor) -> Tensor:
        """The 0-d weight of a batch's loss in that of a whole set. By default, its targets other than -100."""
        return count_targets(target)


@TASK_REGISTRY.register('regression')
class Regression(Task):
    """One value for each target, in any shape. Squared error."""

    metrics = ('mae',)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return squared_error(output, target)


@TASK_REGISTRY.register('classification')
class Classification(Task):
    """A class for each sample or token, with the classes on the logits' last axis. Cross-entropy.

    Logits ``[n, C]`` take labels ``[n]`` or ``[n, 1]``, or probabilities ``[n, C]``. Logits ``[n, T, C]`` take labels
    ``[n, T]``, each scored against the logits at its own position. A single logit is that of class 1 against class 0.
    """

    metrics: ClassVar[tuple[str, ...]] = ('acc',)

    def rows(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Logits ``[N, C]`` with a row for each decision, and labels ``[N]`` or probabilities ``[N, C]``."""
        return self._class_axis_last(output if output.dim() > 1 else output.reshape(-1, 1), target, output)

    def labelled_rows(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """As ``rows``, with the likeliest class in place of probabilities."""
        logits, target = self.rows(output, target)
        if target.dim() == 1:
            return logits, target
        return logits, torch.where((target == IGNORED).any(1), IGNORED, target.argmax(1))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        logits, target = self.rows(output, target)
        if target.dim() == 1:
            loss = functional.cross_entropy(logits, target)  # NaN if all targets are ignored, as whole prompts may be
            return loss if output.dim() < 3 else torch.where(count_targets(target) > 0, loss, 0)
        counted = (target != IGNORED).all(1, keepdim=True)
        return functional.cross_entropy(logits, target * counted, reduction='sum') / counted.sum().clamp(min=1)

    def _class_axis_last(self, logits: Tensor, target: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """``output`` is what the model gave, for the error."""
        classes, floating = logits.shape[-1], target.is_floating_point()
        if classes > 1 and not floating and same_shape(logits.shape[:-1], target.shape):
            return logits.flatten(0, -2), (target if target.dim() == 1 else target.flatten()).long()
        if not same_shape(logits.shape, target.shape):
            raise self._misfit(output, target)
        if classes > 1:
            return logits.flatten(0, -2), target.reshape(-1, classes).to(logits.dtype if not floating else target.dtype)
        logits, target = logits.flatten(), target.flatten()
        if floating:
            target = torch.stack([torch.where(target == IGNORED, target, 1 - target), target], 1)
        return torch.stack([torch.zeros_like(logits), logits], 1), target if floating else target.long()

    def _misfit(self, output: Tensor, target: Tensor) -> ConfigError:
        return ConfigError(
            f'data.task: {shapes_of(output, target)} do not suit {type(self).__name__}. '
            + ' '.join((type(self).__doc__ or '').partition('\n\n')[0].split())
        )


@TASK_REGISTRY.register('multi_label')
class MultiLabel(Classification):
    """A logit and a target of 0 or 1 for each label: ``[n, L]``, ``[n, T, L]`` or ``[n, L, H, W]``. Sigmoid loss."""

    metrics = ('acc', 'f1')

    def label_axis(self, output: Tensor) -> int:
        """The axis of the logits along which the labels lie."""
        return 1 if output.dim() > 3 else -1

    def rows(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.dim() < 2 or not same_shape(output.shape, target.shape):
            raise self._misfit(output, target)
        logits, labels = (x.movedim(self.label_axis(output), -1) for x in (output, target.reshape(output.shape)))
        return self._class_axis_last(logits[..., None], labels, output)


@TASK_REGISTRY.register('segmentation')
class Segmentation(Classification):
    """Logits ``[n, C, H, W]`` and a class index for each pixel, ``[n, H, W]`` or ``[n, 1, H, W]``. Cross-entropy.

    There may be any number of spatial axes. A single channel is the logit of class 1 against class 0.
    """

    metrics = ('dice', 'iou', 'acc')

    def rows(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.dim() == 3 and same_shape(output.shape, target.shape):
            return self._class_axis_last(output[..., None], target, output)
        if output.dim() < 3 or not same_shape((len(output), *output.shape[2:]), target.shape):
            raise self._misfit(output, target)
        return self._class_axis_last(output.movedim(1, -1), target, output)


@TASK_REGISTRY.register('causal_lm')
class CausalLM(Classification):
    """Logits ``[n, T, V]`` and the unshifted tokens ``[n, T]``: position t is scored against token t + 1.

    Targets that the dataset has already shifted are ``classification``.
    """

    metrics = ('perplexity', 'acc')

    def align(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.dim() != 3 or output.shape[:2] != target.shape:
            raise self._misfit(output, target)
        return output, functional.pad(target[:, 1:], (0, 1), value=IGNORED)  # shifting the logits would copy them


@TASK_REGISTRY.register('auto')
class Auto(Task):
    """The task that the shapes and types of outputs and targets allow. Where they allow none or several, it asks."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        raise self.question(output, target)

    def question(self, output: Tensor, target: Tensor) -> ConfigError:
        choices = ' or '.join(map(repr, tasks_that_fit(output.shape, target)))
        advice = f'could be {choices}; set this key' if choices else 'fit no task; check the model, or set this key'
        return ConfigError(f'data.task: {shapes_of(output, target)} {advice}')


def tasks_that_fit(shape: Sequence[int], target: Tensor, loss: str = 'auto') -> list[str]:
    """The built-in tasks that outputs of this shape could serve. The name of a built-in loss narrows them down."""
    alike = same_shape(shape, target.shape)
    if loss in ('mse', 'mae') or (target.is_floating_point() and loss != 'cross_entropy'):
        return ['regression'] * alike
    last = same_shape(shape[:-1], target.shape) if len(shape) > 1 else alike
    second = len(shape) > 2 and same_shape((shape[0], *shape[2:]), target.shape)
    if last or second or not alike:
        return ['classification'] * last + ['segmentation'] * second
    if loss == 'cross_entropy':
        return ['classification'] * (len(shape) == 2)
    return ['multi_label'] + ['segmentation'] * (len(shape) == 3)


def shapes_of(output: Tensor, target: Tensor) -> str:
    kind = 'floating' if target.is_floating_point() else 'integer'
    return f'outputs {list(output.shape)} and {kind} targets {list(target.shape)}'
