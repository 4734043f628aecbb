"""Taking lent weights out of a client's module, and putting them back."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from fling.engine.modules import live_tensors, same_structure
from fling.utils.torch_internals import has_alias


def differs_in_weights_only(model: nn.Module, template: nn.Module) -> bool:
    """Whether a copy of ``template`` with the model's weights could take its place."""
    return same_structure(model, template) and all(
        ours.training == theirs.training for ours, theirs in zip(model.modules(), template.modules(), strict=True)
    )


def hollow_out(model: nn.Module, names: Iterable[str]) -> None:
    """Empty these tensors. One whose memory is also held by another name, such as ``parameter.data``, stays whole."""
    tensors = live_tensors(model)
    for tensor in (tensors[name] for name in names if not has_alias(tensors[name])):
        tensor.data, tensor.grad = tensor.new_empty(0), None


def fill(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy ``weights`` into the module's tensors, hollow or not."""
    tensors = live_tensors(model)
    with torch.no_grad():
        for name, value in weights.items():
            if tensors[name].numel() == 0:
                tensors[name].data = value.clone()
            else:
                tensors[name].copy_(value)
