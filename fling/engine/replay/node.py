"""Puts a result that was computed without gradients into autograd's graph."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fling.engine.process import in_autocast
from fling.utils.errors import first_line
from fling.utils.torch_internals import ambient_hooks, storage_id

GiveUp = Callable[[str], NoReturn]


class Backward(NamedTuple):
    """``function(*saved, grad_output)`` gives the gradients of the result's inputs."""

    function: Callable[..., Sequence[Tensor]]
    saved: Sequence[Tensor]


def attached(
    result: Tensor, inputs: Iterable[Tensor], backward: Backward, read: Collection[Tensor], give_up: GiveUp
) -> Tensor:
    """``result`` as the output of one node. ``read`` are the tensors whose data must stay where it is until then."""
    return _Node.apply((result, backward, read, give_up), *inputs)


def in_own_memory(tensors: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """Each is contiguous, shares its memory with no other, and is no view, which ``detach_`` would refuse."""
    held, results = set(map(storage_id, others)), []
    for x in tensors:
        own = storage_id(x) not in held and x.is_contiguous()
        held.add(storage_id(x))
        results.append(x.detach() if own else x.detach().clone(memory_format=torch.contiguous_format))
    return results


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tensor, Backward, Collection[Tensor], GiveUp], *_: Tensor) -> Tensor:
        result, backward, read, give_up = call
        ctx.save_for_backward(*backward.saved)
        ctx.call = backward.function, read, list(map(Tensor.data_ptr, read)), give_up
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        function, read, addresses, give_up = ctx.call
        if torch.is_grad_enabled() or in_autocast() or ambient_hooks():
            give_up('the step takes a second derivative, or watches its backward pass')
        if addresses != list(map(Tensor.data_ptr, read)):
            give_up("the step replaces a tensor's data between the forward and the backward pass")
        try:
            return None, *function(*ctx.saved_tensors, grad_output)
        except RuntimeError as error:  # If torch's own backward pass has it too, it comes up again.
            return give_up(f'its backward pass raised {first_line(error)}')
