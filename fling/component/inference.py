"""Settles once, from real targets and a real output, what a config leaves to ``auto``: the task, and the prediction."""

import contextlib
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fling.dataset import Shard, labels_of, some_targets, subset
from fling.dataset.batches import Feed
from fling.dataset.loading import description_of
from fling.dataset.privacy import is_earlier
from fling.engine.modules import instantiate, weights_of
from fling.engine.process import device_of, dtype_of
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
"""So many targets must look like labels before that is a reason to ask."""


def infer_task(args: Any, model: nn.Module, dataset: Any) -> None:
    """Write the findings to ``args.other.inferred``, or ask for ``data.task`` where the targets' values leave doubt.

    If the model cannot take the dataset's samples as they are, each step goes by the shapes that it sees.
    """
    args.other.inferred = {}
    dataset, scorer = dataset.dataset if type(dataset) is Shard else dataset, scorer_of(args)
    state = SharedState([], [*map(type, model.modules()), model, type(scorer.task), LOSS_REGISTRY.get(args.learn.loss)])
    try:
        with seeded(args.seed, 'task'):
            inputs, target = _example(args, dataset)
            output = _output(args, scorer, model, inputs, target)
            if args.learn.output is None and len(parts := parts_of(output)) > 1:
                args.other.inferred['output'] = _only_prediction(scorer, parts, target, dataset)
            output = scorer_of(args).task.prediction(output)
            args.other.inferred['task'] = name = scorer.task_name(output, target)
    except Exception:  # whatever is really wrong comes up again in the first step, with its client and line
        return
    finally:
        state.restore()
    if is_builtin(CLIENT_REGISTRY.get(args.client.name).preprocess_data) and not is_earlier(args):
        _check_values(args, name, inputs, output, target, dataset)


def check_head(args: Any, model: nn.Module, dataset: Any, key: str = 'model') -> None:
    """Refuse a model that names no head, if its last linear layer does not give the prediction for ``dataset``."""
    if model in _checked or hasattr(model, 'head_modules') or not head_modules(model):
        return
    task, fault = scorer_of(args).task, None
    state = SharedState([], [*map(type, model.modules()), model, type(task)])
    with contextlib.suppress(Exception), seeded(args.seed, 'head'):  # as a client may prepare its inputs itself
        inputs, twin = _example(args, dataset)[0], instantiate(model, weights_of(model)).eval()
        with torch.autocast(torch.device(device_of(args)).type, torch.bfloat16, args.learn.precision == 'bfloat16'):
            fault = head_fault(twin, lambda module: task.prediction(task.forward(module, inputs)))
    state.restore()
    if fault:
        raise ConfigError(f'{key}: {fault}; {NAME_THE_HEAD}')
    _checked.add(model)


def _example(args: Any, dataset: Any) -> tuple[Any, Tensor]:
    """The inputs and targets of a few samples."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _TRIED_SAMPLES).astype(int))
    feed = Feed(subset(dataset, rows), len(rows), 0, train=False, device=device_of(args), dtype=dtype_of(args))
    batch = feed.first_batch()
    return batch['input'], batch['class_id']


def _output(args: Any, scorer: Scorer, model: nn.Module, inputs: Any, target: Tensor) -> Any:
    """That of a copy. Some models return more while they train, or while they do not."""
    if is_builtin(MODEL_REGISTRY.get(args.model.name)) and 'class_number' in args.model:
        return torch.zeros(len(target), args.model.class_number, device=target.device)
    model = instantiate(model, weights_of(model))
    with torch.autocast(target.device.type, torch.bfloat16, args.learn.precision == 'bfloat16'):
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


def _check_values(args: Any, name: str, inputs: Any, output: Tensor, target: Tensor, dataset: Any) -> None:
    """Shapes do not tell labels that are stored as floats from values, nor shifted tokens from unshifted ones."""
    learn, task = args.learn, scorer_of(args).tasks[name]
    own_loss = not is_builtin(LOSS_REGISTRY.get(learn.loss))
    unsure = args.data.task == 'auto' and (learn.loss == 'auto' or (own_loss and learn.metrics is None))
    tokens = inputs.get('input_ids') if isinstance(inputs, dict) else inputs
    of_tokens = output.dim() == 3 and getattr(tokens, 'shape', None) == target.shape and not target.is_floating_point()
    if args.data.task == 'auto' and of_tokens and ((tokens == target) | (target == IGNORED)).all():
        raise ConfigError(
            "data.task: the targets repeat the input tokens; set this to 'causal_lm' to predict each next token, "
            "or to 'classification' to score each position against its own target"
        )
    binary = scorer_of(args).needs_classes(task) and output.numel() == target.numel()
    if not (binary or (unsure and name == 'regression')):
        return
    small = target[0].numel() < 1000
    values = some_targets(dataset, 256 if small else 16)
    values = labels_of(dataset) if small and not values.any() else values  # positives may be rare
    counted = values[values != IGNORED]
    inside = bool(((counted >= 0) & (counted <= 1)).all())
    if binary and not inside:
        raise DataError(
            f'data.task: under {name!r}, a logit for each target takes targets of 0 or 1, but these go from '
            f"{counted.min()} to {counted.max()}; relabel them, or set this key to 'regression'"
        )
    shares = values.ndim > 1 and values.shape[-1] > 1 and np.allclose(values.sum(-1), 1, atol=1e-3)
    labels = name == 'regression' and np.array_equal(np.unique(counted), [0, 1])
    if unsure and inside and counted.size >= _EVIDENCE and (shares or labels):
        raise ConfigError(
            f'data.task: the targets, of shape {list(values.shape[1:])}, {"sum to 1" if shares else "are 0 or 1"}; set '
            "this key to say which they are for: 'classification', 'multi_label', 'segmentation' or 'regression'"
        )
