"""Settles once, from real targets and a real output, what a config leaves to ``auto``: the task, and the prediction."""

import contextlib
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fling.dataset import Shard, labels_of, some_targets, subset
from fling.dataset.batches import Loader
from fling.dataset.loading import description_of
from fling.dataset.privacy import is_earlier
from fling.dataset.samples import spread
from fling.engine.modules import instantiate, weights_of
from fling.engine.process import autocast, device_of, dtype_of
from fling.engine.python.shared import SharedState
from fling.model.features import head_fault
from fling.model.outputs import Part, parts_of
from fling.task.scorer import Scorer, scorer_of
from fling.task.tasks import Classification
from fling.utils.errors import ConfigError, DataError
from fling.utils.losses import IGNORED
from fling.utils.registry_utils import CLIENT_REGISTRY, LOSS_REGISTRY, MODEL_REGISTRY, is_builtin
from fling.utils.selectors import NAME_THE_HEAD, head_modules
from fling.utils.streams import seeded

_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_TRIED_SAMPLES = 4
_EVIDENCE = 20
"""The fewest targets that must look like labels before the user is asked for ``data.task``."""


def infer_task(args: Any, model: nn.Module, dataset: Any, strict: bool = True) -> None:
    """Write the findings to ``args.other.inferred``, or ask for ``data.task`` where the targets' values leave doubt.

    If the model cannot take the dataset's samples as they are, each step goes by the shapes that it sees.
    With ``strict``, the head is checked too if a selector of the config names it.
    """
    args.other.inferred = {'task': args.data.task}
    dataset, scorer = dataset.dataset if type(dataset) is Shard else dataset, scorer_of(args)
    state = SharedState([], [*map(type, model.modules()), model, type(scorer.task), LOSS_REGISTRY.get(args.learn.loss)])
    inputs = target = output = None
    # Whatever is really wrong comes up again in the first step, with its client and its line.
    with contextlib.suppress(Exception), seeded(args.seed, 'task'), torch.enable_grad():
        inputs, target = _example(args, dataset)
        returned = _output(args, scorer, model, inputs, target)
        if args.learn.output is None and len(parts := parts_of(returned)) > 1:
            args.other.inferred['output'] = _only_prediction(scorer, parts, target, dataset)
        output = scorer_of(args).task.prediction(returned)
        args.other.inferred['task'] = scorer.task_name(output, target)
    state.restore()
    client = CLIENT_REGISTRY.get(args.client.name)
    try:
        if isinstance(target, Tensor) and is_builtin(client.preprocess_data) and not is_earlier(args):
            if args.data.task == 'auto':
                _ask_if_unsure(args, inputs, target, dataset)
            if output is not None and is_builtin(client.predict):
                _check_classes(args, output, target, dataset)
        for section, key in (('group', 'aggregation_parameters'), ('learn', 'finetune_parameters')):
            if strict and 'head' in args[section][key].get('roles', ()):
                check_head(args, model, dataset, f'{section}.{key}')
    except (ConfigError, DataError):
        args.other.inferred = {}  # so that the next client of this config asks too
        raise


def check_head(args: Any, model: nn.Module, dataset: Any, key: str = 'model') -> None:
    """Refuse a model that names no head, if its last linear layer does not give the prediction for ``dataset``."""
    if model in _checked or hasattr(model, 'head_modules') or not head_modules(model):
        return
    task, fault = scorer_of(args).task, None
    state = SharedState([], [*map(type, model.modules()), model, type(task)])
    with contextlib.suppress(Exception), seeded(args.seed, 'head'):  # as a client may prepare its inputs itself
        inputs, twin = _example(args, dataset)[0], instantiate(model, weights_of(model)).eval()
        with autocast(args):
            fault = head_fault(twin, lambda module: task.prediction(task.forward(module, inputs)))
    state.restore()
    if fault:
        raise ConfigError(f'{key}: {fault}; {NAME_THE_HEAD}')
    _checked.add(model)


def _example(args: Any, dataset: Any) -> tuple[Any, Tensor]:
    """The inputs and targets of a few samples."""
    count = min(args.learn.batch_size, args.learn.micro_batch_size or _TRIED_SAMPLES, _TRIED_SAMPLES)
    rows = spread(len(dataset), count)
    feed = Loader(subset(dataset, rows), len(rows), 0, train=False, device=device_of(args), dtype=dtype_of(args))
    batch = feed.first_batch()
    return batch['input'], batch['class_id']


def _output(args: Any, scorer: Scorer, model: nn.Module, inputs: Any, target: Tensor) -> Any:
    """The output of a copy of the model. Both modes are tried, since some models return more in one of them."""
    if is_builtin(MODEL_REGISTRY.get(args.model.name)) and 'class_number' in args.model and target[0].numel() == 1:
        return torch.zeros(len(target), args.model.class_number, device=target.device)
    model = instantiate(model, weights_of(model))
    with autocast(args):
        output = scorer.task.forward(model.eval(), inputs)
        with contextlib.suppress(ValueError):  # batch norm, on one sample
            return scorer.task.forward(model.train(), inputs) if isinstance(output, Tensor) else output
    return output


def _only_prediction(scorer: Scorer, parts: dict[Part, Tensor], target: Tensor, dataset: Any) -> Part | None:
    """The one part that fits the targets and has a logit for each class; ``None`` if that leaves several.

    Among several, a tuple's first entry is the prediction by convention, unless another is computed from it.
    """
    fitting, exact = [], []
    for key, part in parts.items():
        with contextlib.suppress(ConfigError, RuntimeError, ValueError, IndexError):
            scorer.measure(part, target, 'train', scorer.criterion)
            task = scorer.tasks[scorer.task_name(part, target)]
            fitting.append(key)
            labelled = isinstance(task, Classification) and not target.is_floating_point()
            if not labelled or task.rows(part, target)[0].shape[1] == max(2, description_of(dataset).class_number):
                exact.append(key)
    if len(exact or fitting) == 1:
        return (exact or fitting)[0]
    if 0 not in exact or not parts[0].requires_grad:
        return None
    others = [parts[key].sum() for key in exact[1:] if parts[key].requires_grad]
    return None if others and torch.autograd.grad(others, parts[0], allow_unused=True)[0] is not None else 0


def _some_values(dataset: Any, target: Tensor) -> np.ndarray:
    small = target[0].numel() < 1000
    values = some_targets(dataset, 256 if small else 16)
    return labels_of(dataset) if small and not values.any() else values  # positives may be rare


def _are_shares(values: np.ndarray) -> bool:
    rows = values[(values != IGNORED).all(-1)] if values.ndim > 1 and values.shape[-1] > 1 else None
    return rows is not None and bool((rows >= 0).all()) and np.allclose(rows.sum(-1), 1, atol=1e-3)


def _ask_if_unsure(args: Any, inputs: Any, target: Tensor, dataset: Any) -> None:
    """Shapes do not tell unshifted tokens from shifted ones, nor labels that are stored as floats from values."""
    tokens, floats = inputs.get('input_ids') if isinstance(inputs, dict) else inputs, target.is_floating_point()
    of_tokens = not floats and target.dim() == 2 and getattr(tokens, 'shape', None) == target.shape
    if of_tokens and target.shape[1] > 1 and ((tokens == target) | (target == IGNORED)).all():
        raise ConfigError(
            "data.task: the targets repeat the input tokens; set this to 'causal_lm' to predict each next token, "
            "or to 'classification' to score each position against its own target"
        )
    own_loss = not is_builtin(LOSS_REGISTRY.get(args.learn.loss))
    matters = args.learn.metrics is None if own_loss else args.learn.loss == 'auto'
    task = args.other.inferred.get('task')
    one_value = task == 'regression' and target[0].numel() == 1  # its errors are true figures, whatever its values
    if matters and not one_value and (floats or task == 'multi_label'):
        values = _some_values(dataset, target)
        counted, shares = values[values != IGNORED], _are_shares(values)
        if counted.size >= _EVIDENCE and (shares or (floats and np.array_equal(np.unique(counted), [0, 1]))):
            raise ConfigError(
                f'data.task: the targets, of shape {list(values.shape[1:])}, {"sum to 1" if shares else "are 0 or 1"}; '
                "set this key to 'classification', 'multi_label', 'segmentation' or 'regression'"
            )


def _check_classes(args: Any, output: Tensor, target: Tensor, dataset: Any) -> None:
    """Refuse what would pass through a loss and metrics for classes, and give figures without meaning."""
    scorer, name = scorer_of(args), args.other.inferred['task']
    task, alike = scorer.tasks[name], output.numel() == target.numel()
    if not (scorer.needs_classes(task) and (alike or not is_builtin(LOSS_REGISTRY.get(args.learn.loss)))):
        return  # torch's cross-entropy checks labels itself
    try:
        classes = task.rows(*task.align(output, target))[0].shape[1]  # type: ignore[attr-defined]
    except ConfigError:  # the first step raises it, unless the client's code changes the shapes
        return
    values, node = _some_values(dataset, target), output.grad_fn
    counted, largest = values[values != IGNORED], 1 if alike else classes - 1
    if ((counted < 0) | (counted > largest)).any():
        raise DataError(
            f'data.task: as {name!r}, this model takes targets from 0 to {largest}, or -100 to be ignored, but they go '
            f'from {counted.min()} to {counted.max()}; relabel them, or set this key to another task'
        )
    if alike and name == 'classification' and output[0].numel() > 1 < output.shape[-1] and not _are_shares(values):
        raise DataError("data.task: rows of targets that do not sum to 1 are no class probabilities; try 'multi_label'")
    while node and node.name().startswith(('View', 'Squeeze', 'Select')):
        node = node.next_functions[0][0]
    if alike and node and node.name().startswith('Sigmoid'):
        raise ConfigError(f'data.task: {name!r} takes logits, but the model ends in a sigmoid; leave that to the loss')
