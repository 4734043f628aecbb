"""Checks the calls of torch's functions that a recorded step makes, for what no operator shows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fling.engine.cohort.graph import flat_results
from fling.engine.cohort.recorder import Recorder

_LEAVES_TORCH = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__}
_COPIES_NUMBERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class ValueGuard(TorchFunctionMode):
    """Refuses the ways of reading a tensor's values that pass no operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _LEAVES_TORCH and self.recorder.varies(args[0]):
            self.recorder.refuse(f"the step reads a tensor's values with {function.__name__}")
        if function in _COPIES_NUMBERS:
            listed = flat_results([arg for arg in args if isinstance(arg, list | tuple)])
            if any(isinstance(item, Tensor) and self.recorder.varies(item) for item in listed):
                self.recorder.refuse(f'the step gives {function.__name__} a list of tensors; use torch.stack')
        return (_one_hot if function is F.one_hot else function)(*args, **(kwargs or {}))


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the labels to check their range, which ``scatter`` does as well."""
    if num_classes < 0:
        return F.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)
