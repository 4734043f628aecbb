"""Straight-line tensor code: a list of steps with the types of its inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.core.steps import CUSTOM, CUT, FLOWS, SIZE_OPERATORS, Slot, Step, effects, gives_several, resolve
from fling.core.types import TensorType
from fling.utils.torch_internals import is_forward_ad_enabled, set_forward_ad_enabled

# vmap shifts each client's indices into one long table, where an index out of range would read a neighbour's row.
_ONE_CLIENT_ONLY = ('aten.embedding', 'aten._local_scalar_dense', 'aten.as_strided')
_NARROW = 16


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """CPU BLAS vectorises along a row of the result, so a tall, narrow product is computed as its transpose."""
    rows, columns = left.shape[0], right.shape[1]
    if type(rows) is int and type(columns) is int and 1 < columns < _NARROW and rows >= 4 * columns:
        return torch.mm(right.t(), left.t()).t()
    return torch.mm(left, right)


_IN_ANY_LAYOUT: dict[str, Callable[..., Any]] = {
    'aten.view.default': torch.reshape,
    'aten._unsafe_view.default': torch.reshape,
    'aten.mm.default': _matrix_product,
}
"""Stand-ins for a result that nothing writes to. With them, real memory layouts need not be the traced ones."""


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
        last = {slot: index for index, step in enumerate(steps) for slot in (*step.reads, *step.outputs)}
        self._last_used: list[list[int]] = [[] for _ in steps]
        for slot in last.keys() - set(outputs):
            self._last_used[last[slot]].append(slot)

    def run(self, *inputs: Tensor, tracing: bool = False) -> tuple[Tensor, ...]:
        """With ``tracing``, the steps join another trace, and gradients flow where they did in the original body."""
        slots = dict(enumerate(inputs))
        slots |= {index: inputs[index].clone(memory_format=torch.contiguous_format) for index in self.copied}
        for step, finished in zip(self.steps, self._last_used, strict=True):
            call = resolve(step.op)
            if self._fixed_layout.isdisjoint(step.outputs) or step.op == 'aten._unsafe_view.default':
                call = _IN_ANY_LAYOUT.get(step.op, call)
            args, kwargs = _filled(step.args, slots), {key: _filled(x, slots) for key, x in step.kwargs.items()}
            if tracing and step.gradient != FLOWS:  # so that `gradient_now` gives the same again
                with torch.no_grad(), set_forward_ad_enabled(step.gradient != CUSTOM):
                    result = call(*args, **kwargs)
            else:
                result = call(*args, **kwargs)
            if step.outputs:
                slots.update(zip(step.outputs, result if gives_several(step.op) else [result], strict=True))
            for slot in finished:
                del slots[slot]
        results = tuple(slots[slot] for slot in self.outputs)
        for result, type_ in () if tracing else zip(results, self.output_types, strict=True):
            if result.dtype is not type_.dtype or not type_.takes_shape(result.shape):
                raise RuntimeError(f'a result traced as {type_} came out as {result.dtype} {list(result.shape)}')
        return results


def _filled(argument: Any, slots: dict[int, Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_filled(item, slots) for item in argument]
    return slots[argument.index] if type(argument) is Slot else argument


def gradient_now() -> int:
    """torch turns off both modes of autograd inside a custom function's ``forward``, and nowhere else but inference."""
    if torch.is_grad_enabled():
        return FLOWS
    return CUT if is_forward_ad_enabled() or torch.is_inference_mode_enabled() else CUSTOM
