"""Checks the calls of torch's functions that a recorded step makes, for what no operator shows.

A call that is given a tensor that varies is admitted in two cases. It asks one of the listed questions, whose answers
are the same for all clients. Or it returns nothing but tensors, and has handed each tensor that varies to an operator,
where the recorder saw it. Any other call may have read values, a layout or an address into Python or C++.
"""

import enum
import numbers
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fling.engine.backends.cpu.mode import undispatched
from fling.engine.cohort.graph import flat_results
from fling.engine.cohort.recorder import Recorder

_QUESTIONS = frozenset(
    """
    shape size dim ndim ndimension numel nelement __len__ is_same_size names __hash__
    dtype type element_size itemsize nbytes is_floating_point is_complex is_signed is_conj is_neg result_type
    device get_device is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia
    layout is_sparse is_sparse_csr is_mkldnn is_nested is_quantized
    requires_grad is_leaf grad grad_fn retains_grad
    """.split()  # noqa: SIM905
)
_AUTOGRAD_SETTINGS = frozenset(
    {'requires_grad_', 'detach_', 'retain_grad', 'register_hook', 'requires_grad=', 'grad=', 'data='}
)
"""They change the tensor object itself, so it must be one of the step's own."""
_READS_FORM_OF = {
    **dict.fromkeys(('view_as', 'reshape_as', 'expand_as', 'type_as', 'to'), (1, 'other', 'tensor')),
    **dict.fromkeys(('new', 'new_tensor'), (0,)),
}
"""The positions and keywords of the arguments from which these take only a shape, a type or a device."""
_READS_VALUES_OF = {
    'tensor_split': (1, 'tensor_indices_or_sections'),
    'ctc_loss': (2, 3, 'input_lengths', 'target_lengths'),
}
"""These may convert a tensor with an operator, and then read the result behind the recorder's back."""
_UNTRACKED_VIEWS = frozenset({'unsafe_split', 'unsafe_chunk', 'unsafe_split_with_sizes'})
_PLAIN = (
    *(NoneType, EllipsisType, numbers.Number, str, range, type, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator),
)


_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class ValueGuard(TorchFunctionMode):
    """Refuses the ways of reading a tensor that pass no operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self.recorder
        if recorder.busy:
            return function(*args, **kwargs)
        if function in _BACKWARD_PASSES:
            with self:  # torch leaves a mode during a call, but a backward pass runs the user's hooks and functions
                return undispatched(function)(*args, **kwargs)
        name = _name_of(function)
        if name == 'grad' and isinstance(args[0], torch.nn.Parameter):
            recorder.refuse("the step reads a parameter's .grad; step.grad() gives the gradients")
        if name in _QUESTIONS and not (name == 'type' and (args[1:] or kwargs)):
            return function(*args, **kwargs)
        if name in _AUTOGRAD_SETTINGS:
            self._check_setting(name, args[0])
            return function(*args, **kwargs)
        varying = self._varying_arguments(name, args, kwargs)
        start = len(recorder.operands)
        result = (_one_hot if function is F.one_hot else function)(*args, **kwargs)
        if varying and result is not NotImplemented:
            self._check_result(name, result, varying, set(recorder.operands[start:]))
        return result

    def _check_setting(self, name: str, tensor: Tensor) -> None:
        self.recorder.admit(tensor := torch.func.debug_unwrap(tensor))
        if not self.recorder.owns(tensor):
            self.recorder.refuse(f'the step changes a tensor that outlives it, with {name}')
        if name == 'register_hook' and tensor.is_leaf:
            self.recorder.refuse('the step registers a hook on a leaf tensor, where it would stay for later steps')

    def _varying_arguments(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that vary and whose values the call may need. Refuses what is known before the call."""
        varying, refuse = [], self.recorder.refuse
        may_decline = name.startswith('__') and not name.endswith('item__')  # as in ``tensor * weights``
        for place, argument in (*enumerate(args), *kwargs.items()):
            for leaf in flat_results(argument):
                if not isinstance(leaf, Tensor):
                    if not (_is_plain(leaf) or may_decline):
                        refuse(f'the step gives {name} an object of type {type(leaf).__name__}')
                    continue
                self.recorder.admit(leaf := torch.func.debug_unwrap(leaf))
                if self.recorder.varies(leaf) and place not in _READS_FORM_OF.get(name, ()):
                    if place in _READS_VALUES_OF.get(name, ()):
                        refuse(f'the step gives {name} a tensor from which it reads sizes')
                    varying.append(leaf)
        if name in _UNTRACKED_VIEWS and varying:
            refuse(f'the step calls {name}, whose views are not tracked')
        return varying

    def _check_result(self, name: str, result: Any, varying: list[Tensor], seen: set[int]) -> None:
        leaves = [leaf for leaf in flat_results(result) if leaf is not None]
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            self.recorder.refuse(f"the step reads a tensor's values, layout or address with {name}")
        seen.update(id(torch.func.debug_unwrap(leaf)) for leaf in leaves)
        if not seen.issuperset(map(id, varying)):
            self.recorder.refuse(
                f'the step gives {name} a tensor that reaches no operator, as when a list of tensors is read as '
                'numbers; torch.stack makes a tensor of such a list'
            )


def _name_of(function: Any) -> str:
    """``shape`` for reading that attribute, and ``data=`` for assigning this one."""
    name = getattr(function, '__name__', repr(function))
    if name not in ('__get__', '__set__'):
        return name
    attribute = getattr(function.__self__, 'fget', function.__self__).__name__
    return attribute if name == '__get__' else f'{attribute}='


def _is_plain(leaf: Any) -> bool:
    """Whether ``leaf`` can neither hold a tensor nor run code."""
    return isinstance(leaf, _PLAIN) or isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the labels to check their range, which ``scatter`` does as well."""
    if num_classes < 0 or input.dtype is not torch.int64:
        return F.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)
