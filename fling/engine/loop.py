"""The loop engine: one client at a time, on an ordinary module, with faster kernels where no code can tell."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fling.dataset.batches import Loader
from fling.engine import plain
from fling.engine.audit import Audit
from fling.engine.backends import cpu
from fling.engine.backends.cpu.layouts import laid_out
from fling.engine.frozen import Frozen
from fling.engine.fused_optimizers import fused_optimizer
from fling.engine.job import Batch, Context, Job, Outcome, as_batch
from fling.engine.layers import fast_layers
from fling.engine.modules import frozen_tensors, instantiate, is_sealed, weights_of
from fling.engine.plan import Demotion, Unsupported, supervisor
from fling.engine.step import PureStep, apply
from fling.model import features_and_logits
from fling.model.classifier import Classifier
from fling.utils.devices import DeviceMonitor
from fling.utils.streams import generators_kept
from fling.utils.weights import Weights, is_large


def run(job: Job) -> Outcome:
    """Do a job by its hooks. All of a step runs on the kernels only if it is admitted; else the model's call may."""
    if job.is_plain():
        return plain.run(job)
    weights = [*job.weights.values(), *frozen_tensors(job.model).values()]
    if cpu.suits(weights, job.loader.batch_size):
        try:
            return _run_on_kernels(job)
        except Unsupported as refusal:
            supervisor().note(f"Some steps run on torch's own kernels, except inside the model: {refusal}")
        audit_builtin_model(job)
    with fast_calls(weights, job.loader.batch_size):
        return plain.run(job, fused_optimizer)


def run_epochs(job: Job, model: nn.Module, take_step: plain.TakeStep) -> Outcome:
    """As ``plain.run_epochs``, for steps that may be any Python."""
    if job.is_plain():
        return plain.run_epochs(job, model, take_step)
    with fast_calls(model.parameters(), getattr(job.loader, 'batch_size', None) or 1):
        return plain.run_epochs(job, model, take_step, fused_optimizer)


@contextlib.contextmanager
def fast_calls(weights: Iterable[Tensor], batch_size: int) -> Iterator[None]:
    """Around steps that may be any Python: calls of a model with such weights are faster where no code can tell."""
    weights, template = list(weights), supervisor().template
    heavy = cpu.suits(weights, batch_size)
    with contextlib.ExitStack() as stack:
        if heavy:
            stack.enter_context(fast_layers())
        if not is_large(weights):  # Only single layers can be audited without copies of the whole model.
            stack.enter_context(cpu.fast_builtin_models(weights, batch_size))
            if template is not None:
                from fling.engine.replay.calls import replaying  # A plain run must not depend on this import.

                stack.enter_context(replaying(template, weights, heavy, batch_size))
        yield


def audit_builtin_model(job: Job) -> None:
    """A step that may be any Python cannot be repeated. The kernels that it gets are audited on the model alone."""
    built_in = isinstance(job.model, Classifier) and is_sealed(job.model) and isinstance(job.loader, Loader)
    if job.is_plain() or not (built_in and len(job.loader) and cpu.suits(job.weights.values(), job.loader.batch_size)):
        return
    job = dataclasses.replace(job, objective=_squared_output, gradient=None, context={}, optimizer=None)
    if not is_large(job.weights.values()) and job.is_audit_due():
        audit = Audit(job)
        model, batch = instantiate(job.model, job.weights), {'x': job.loader.first_batch()['input']}
        audit.start(job.weights, {}, batch, None)
        with generators_kept(), plain.prepared(model, job):
            step = PureStep(job, model, batch, None, 0.0)
            try:
                with cpu.FastKernels():
                    gradients = step.take()
            except (RuntimeError, TypeError, AttributeError, ValueError):
                return  # The client has its own preprocessing.
        audit.finish(gradients, step.metrics, weights_of(model), {})


def _squared_output(_: Any, model: nn.Module, batch: Batch, __: Context) -> tuple[Tensor, dict[str, Tensor]]:
    loss = features_and_logits(model, batch['x'])[1].square().mean()
    return loss, {'output': loss.detach()}


def _run_on_kernels(job: Job) -> Outcome:
    """On copies. The step is pure, so if it turns out to depend on a layout, the job can start again unnoticed."""
    from fling.engine.kernel_steps import KernelSteps  # A plain run must not depend on this import.

    steps, reported = KernelSteps(job), False
    own, given = dict(job.context), _laid_out(job.context, torch.channels_last)
    context = dict(given)

    def in_torchs_layouts(outcome: Outcome) -> Outcome:
        """What the steps have not replaced is the client's own object again."""
        carried = {key: value for key, value in context.items() if value is not given.get(key)}
        weights, carried = _laid_out((outcome.weights, carried), torch.contiguous_format)
        return dataclasses.replace(outcome, weights=weights, context=own | carried)

    def after_epoch(outcome: Outcome) -> None:
        nonlocal steps, own, given, reported
        assert job.after_epoch
        reported, outcome = True, in_torchs_layouts(outcome)
        job.after_epoch(outcome)
        steps = KernelSteps(dataclasses.replace(job, context=outcome.context))
        own, given = outcome.context, _laid_out(outcome.context, torch.channels_last)
        context.clear()
        context.update(given)

    loaders: dict[str, Any] = {'loader': copy.copy(job.loader), 'second_loader': copy.copy(job.second_loader)}
    fast = dataclasses.replace(job, context=context, after_epoch=job.after_epoch and after_epoch, **loaders)
    model = instantiate(job.model, job.weights, functools.partial(laid_out, torch.channels_last, copy=True))
    named = list(model.named_parameters())
    audit = Audit(job) if job.is_audit_due() else None

    def take_step(data: Any, second: Any, monitor: DeviceMonitor, optimizer: Any) -> None:
        nonlocal audit
        lr = optimizer.param_groups[0]['lr'] if job.schedule else job.rate
        step = PureStep(fast, model, as_batch(data), second and as_batch(second), lr, named)
        if audit:
            audit.start(weights_of(model), _laid_out(context, torch.contiguous_format), step.batch, step.second_batch)
        try:
            gradients = steps.take(step, data, second or None)
        except (RuntimeError, AssertionError) as error:  # if the error is the step's own, it comes up again
            raise Unsupported(str(error)) from error
        apply(step, gradients, monitor, optimizer)
        if audit:
            audit.finish(step.without_unused(gradients), step.metrics, weights_of(model), context)
            audit = audit if audit.steps < Audit.STEPS else None

    try:
        return in_torchs_layouts(plain.run_epochs(fast, model, take_step, fused_optimizer))
    except Unsupported as refusal:
        if reported:
            raise Demotion(f'after an epoch on the kernels, {refusal}') from refusal
        raise


def _laid_out(tree: Any, layout: torch.memory_format) -> Any:
    """``Weights``, or a context with some in it, with the convolutions' weights in that layout."""
    if isinstance(tree, Weights):
        return tree.map(functools.partial(laid_out, layout))
    if type(tree) is Frozen:
        return Frozen(tree.model, _laid_out(tree.weights, layout))
    if type(tree) is dict:
        return {key: _laid_out(value, layout) for key, value in tree.items()}
    return type(tree)(_laid_out(value, layout) for value in tree) if type(tree) in (list, tuple) else tree
