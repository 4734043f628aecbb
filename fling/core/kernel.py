"""Straight-line tensor code: a list of steps with the types of its inputs and outputs."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.core.plan import DIRECT, IN_ANY_LAYOUT, OVERWRITING, plan
from fling.core.script import Prepared
from fling.core.steps import CUSTOM, CUT, FLOWS, SIZE_OPERATORS, Step, effects, resolve
from fling.core.types import TensorType
from fling.utils.torch_internals import is_forward_ad_enabled, set_forward_ad_enabled

# vmap shifts each client's indices into one long table, where an index out of range would read a neighbour's row.
_ONE_CLIENT_ONLY = ('aten.embedding', 'aten._local_scalar_dense', 'aten.as_strided')
PLAIN, STACKED, TRACING = range(3)
"""The ways to run a kernel. ``STACKED`` results have a first axis over the clients. With ``TRACING``, the steps join
another trace, and gradients flow where they did in the original body."""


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
        self.fresh = {slot for step in steps if step.op in DIRECT for slot in step.outputs if slot not in owner}
        """Slots that are known to get new memory."""
        self.pointwise = not changed and all(
            step.op in DIRECT and torch.Tag.pointwise in resolve(step.op).tags for step in steps
        )
        self._prepared = Prepared()

    def function(self, way: int = PLAIN) -> Callable[..., tuple[Tensor, ...]]:
        """The function from the inputs, one argument each, to the outputs."""
        if way not in self._prepared:
            types = () if way == TRACING else self.output_types
            if way == STACKED:
                types = tuple(TensorType(type_.dtype, (None, *type_.shape)) for type_ in types)
            run = plan(len(self.input_types), self.steps, self._calls(way == TRACING), self.outputs, types)
            self._prepared[way] = functools.partial(_on_copies, run, self.copied) if self.copied else run
        return self._prepared[way]

    def _calls(self, tracing: bool) -> list[Callable[..., Any]]:
        readers = collections.Counter([*self.outputs, *(slot for step in self.steps for slot in step.reads)])
        spare = {slot for slot in self.fresh if readers[slot] == 1}
        calls = []
        for step in self.steps:
            call = resolve(step.op)
            if not tracing and 'out' not in step.kwargs:
                call = DIRECT.get(step.op, call)
                if step.op in OVERWRITING and spare.issuperset(step.reads) and not step.kwargs:
                    call = OVERWRITING[step.op]
            if self._fixed_layout.isdisjoint(step.outputs) or step.op == 'aten._unsafe_view.default':
                call = IN_ANY_LAYOUT.get(step.op, call)
            if tracing and step.gradient != FLOWS:
                call = functools.partial(_without_gradient, call, step.gradient)
            calls.append(call)
        return calls


def _on_copies(run: Callable[..., Any], copied: Sequence[int], *inputs: Tensor) -> Any:
    own = list(inputs)
    for index in copied:
        own[index] = own[index].clone(memory_format=torch.contiguous_format)
    return run(*own)


def gradient_now() -> int:
    """torch turns off both modes of autograd inside a custom function's ``forward``, and nowhere else but inference."""
    if torch.is_grad_enabled():
        return FLOWS
    return CUT if is_forward_ad_enabled() or torch.is_inference_mode_enabled() else CUSTOM


def _without_gradient(call: Callable[..., Any], gradient: int, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator so that ``gradient_now`` gives ``gradient`` again."""
    with torch.no_grad(), set_forward_ad_enabled(gradient != CUSTOM):
        return call(*args, **kwargs)
