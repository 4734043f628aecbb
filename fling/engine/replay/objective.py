"""One call of a model, in the form of a step, so that it is admitted, recorded and audited as any step is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.job import Batch, Context
from fling.engine.plan import Unsupported
from fling.engine.replay.copies import flipped
from fling.task.statistics import MeanOf, Statistic


def results_of(output: Any) -> dict[Any, Tensor]:
    """The tensors that a model has returned, by their place or key."""
    kind = type(output)
    results = output if kind is dict else dict(enumerate(output if kind in (tuple, list) else [output]))
    if not results or any(type(x) is not Tensor for x in results.values()):
        raise Unsupported('the model returns something other than a tensor, or a tuple, list or dict of tensors')
    return results


def rebuilt(kind: type, results: dict[Any, Tensor]) -> Any:
    """The opposite of ``results_of``."""
    return results if kind is dict else results[0] if kind is Tensor else kind(results.values())


def called(model: nn.Module, tensors: dict[Any, Tensor], context: Context) -> Any:
    """``tensors`` are among the arguments, and the context has the others, by their place or keyword."""
    given = {key: tensors.get(key, value) for key, value in context['arguments'].items()}
    positional = [given.pop(key) for key in list(given) if type(key) is int]
    before = _set_modes(model, context['modes'])
    try:
        with flipped([x for x in map(model.get_parameter, context['frozen']) if x.requires_grad]):
            return model(*positional, **given)
    finally:
        _set_modes(model, before)


def call_as_step(_: Any, model: nn.Module, batch: Batch, context: Context) -> tuple[Any, dict[Any, Any]]:
    """The loss has a random gradient for each result. The metrics are the results and those gradients."""
    output = called(model, batch['x'], context)
    results = results_of(output)
    grad_outputs = {
        key: torch.randn(x.shape, dtype=x.dtype, device=x.device) for key, x in results.items() if x.requires_grad
    }
    metrics = {'kind': type(output), 'results': results, 'grad_outputs': grad_outputs}
    return sum((results[key] * grad_output).sum() for key, grad_output in grad_outputs.items()), metrics


def call_for_audit(*arguments: Any) -> tuple[Any, dict[Any, Any]]:
    """With metrics that the audit compares entry by entry."""
    loss, metrics = call_as_step(*arguments)
    return loss, {f'output {key!r}': Statistic(MeanOf(), (x, torch.ones(()))) for key, x in metrics['results'].items()}


def _set_modes(model: nn.Module, modes: Sequence[bool]) -> list[bool]:
    """Returns those that its layers were in."""
    before = [layer.training for layer in model.modules()]
    for layer, mode in zip(model.modules(), modes, strict=True):
        layer.training = mode
    return before
