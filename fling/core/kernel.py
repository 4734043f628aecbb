"""Straight-line tensor code: a list of steps with the types of its inputs and outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _is_fwd_grad_enabled, _set_fwd_grad_enabled

from fling.core.plan import DIRECT, IN_ANY_LAYOUT, Plan
from fling.core.steps import CUSTOM, CUT, FLOWS, SIZE_OPERATORS, Step, effects, resolve
from fling.core.types import TensorType

# vmap shifts each client's indices into one long table, where an index out of range would read a neighbour's row.
_ONE_CLIENT_ONLY = ('aten.embedding', 'aten._local_scalar_dense', 'aten.as_strided')


class Kernel:
    """Tensors in, tensors out. The inputs fill the first slots, and are copied first if a step would change them.

    ``working_bytes`` estimates the memory that one client's call needs.
    """

    def __init__(
        self,
        input_types: Sequence[TensorType],
        steps: Sequence[Step],
        outputs: Sequence[int],
        output_types: Sequence[TensorType],
        working_bytes: int,
    ) -> None:
        self.input_types = tuple(input_types)
        self.steps = tuple(steps)
        self.outputs = tuple(outputs)
        self.output_types = tuple(output_types)
        self.working_bytes = working_bytes
        tensor_ops = {step.op for step in steps if step.op not in SIZE_OPERATORS}
        self.reads_only_sizes = not tensor_ops and not outputs
        self.random = any(torch.Tag.nondeterministic_seeded in resolve(op).tags for op in tensor_ops)
        self.vectorisable = not any(op.startswith(_ONE_CLIENT_ONLY) for op in tensor_ops)

        owner: dict[int, int] = {}
        changed: set[int] = set()
        for step in steps:
            written, base = effects(step.op, step.args, step.kwargs)
            changed.update(owner.get(slot.index, slot.index) for slot in written)
            if base is not None:
                owner.update(dict.fromkeys(step.outputs, owner.get(base.index, base.index)))
        strided = any(op.startswith('aten.as_strided') for op in tensor_ops)  # It assumes the traced memory layout.
        self.copied = [index for index in range(len(input_types)) if strided or index in changed]

        self._fixed_layout = {
            slot for step in steps for slot in step.outputs if strided or owner.get(slot, slot) in changed
        }
        self._plans: dict[bool, Plan] = {}

    def _plan(self, tracing: bool) -> Plan:
        calls = []
        for step in self.steps:
            call = resolve(step.op) if tracing or 'out' in step.kwargs else DIRECT.get(step.op) or resolve(step.op)
            if self._fixed_layout.isdisjoint(step.outputs) or step.op == 'aten._unsafe_view.default':
                call = IN_ANY_LAYOUT.get(step.op, call)
            if tracing and step.gradient != FLOWS:
                call = functools.partial(_without_gradient, call, step.gradient)
            calls.append(call)
        return Plan(len(self.input_types), self.steps, calls, self.outputs)

    def run(self, inputs: Sequence[Tensor], tracing: bool = False) -> tuple[Tensor, ...]:
        """With ``tracing``, the steps join another trace, and gradients flow where they did in the original body."""
        if tracing not in self._plans:
            self._plans[tracing] = self._plan(tracing)
        if self.copied:
            inputs = list(inputs)
            for index in self.copied:
                inputs[index] = inputs[index].clone(memory_format=torch.contiguous_format)
        results = self._plans[tracing].run(inputs)
        if not tracing:
            for type_, result in zip(self.output_types, results, strict=True):
                if result.dtype is not type_.dtype or not type_.takes_shape(result.shape):
                    raise RuntimeError(f'a result traced as {type_} came out as {result.dtype} {list(result.shape)}')
        return results


def gradient_now() -> int:
    """torch turns off both modes of autograd inside a custom function's ``forward``, and nowhere else but inference."""
    if torch.is_grad_enabled():
        return FLOWS
    return CUT if _is_fwd_grad_enabled() or torch.is_inference_mode_enabled() else CUSTOM


def _without_gradient(call: Callable[..., Any], gradient: int, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator so that ``gradient_now`` gives ``gradient`` again."""
    with torch.no_grad(), _set_fwd_grad_enabled(gradient != CUSTOM):
        return call(*args, **kwargs)
