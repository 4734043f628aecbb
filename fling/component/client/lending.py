"""Taking lent weights out of a client's module, and putting them back."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from fling.engine.modules import is_placeholder, live_tensors, same_structure, set_extra_states
from fling.utils.errors import FlingError
from fling.utils.recipes import is_dense
from fling.utils.torch_internals import has_alias


def differs_in_weights_only(model: nn.Module, template: nn.Module) -> bool:
    """Whether a copy of ``template`` with the model's weights could take its place."""
    return same_structure(model, template) and all(
        ours.training == theirs.training for ours, theirs in zip(model.modules(), template.modules(), strict=True)
    )


def tensors_named(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """These tensors of a client's module, which must still have them."""
    tensors = live_tensors(model)
    try:
        return {name: tensors[name] for name in names}
    except KeyError as error:
        raise FlingError(
            f"a client's model no longer has the tensor {error}, which the server knows by that name: pruning, "
            'parametrizations and ties rename tensors. Apply them in the function that builds the model, or undo them '
            'before train returns (prune.remove, parametrize.remove_parametrizations)'
        ) from None


def hollow_out(model: nn.Module, names: Iterable[str]) -> None:
    """Empty these tensors. One with a layout of its own stays whole, as does one whose memory has another holder."""
    for tensor in tensors_named(model, names).values():
        if is_dense(tensor) and tensor.is_contiguous() and not has_alias(tensor):
            tensor.data, tensor.grad = tensor.new_empty(0), None


def fill(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy ``weights`` into the module's tensors, hollow or not."""
    with torch.no_grad():
        for name, tensor in tensors_named(model, weights).items():
            value = weights[name]
            if tensor.shape == value.shape:
                tensor.copy_(value)
            elif tensor.numel() == 0 or is_placeholder(tensor) or is_placeholder(value):
                tensor.data = value.to(tensor, memory_format=torch.contiguous_format, copy=True)
            else:
                raise FlingError(f"a client's {name} has shape {list(tensor.shape)}, and gets {list(value.shape)}")
    set_extra_states(model, weights)
