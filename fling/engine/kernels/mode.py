"""Sends the large layers of unmodified modules to the faster kernels."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from fling import jit
from fling.engine.kernels.convolution import conv2d
from fling.engine.kernels.layers import LAYERS, cat, contiguous_both_ways, is_norm_of_one_sample
from fling.engine.kernels.layouts import is_pixels_first
from fling.engine.kernels.linear import linear
from fling.engine.kernels.masks import dropout
from fling.engine.modules import is_sealed
from fling.model.classifier import Classifier

_MIN_CONVOLUTION_WEIGHTS = 2**13
_MIN_MATRIX_WORK = 2**23
"""Without a convolution of that many weights, or this many weights in matrices times the batch size, the detour through
Python costs more than the kernels gain."""

_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {'has_torch_function': lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
"""torch's own function, but a mode sees the layers inside it rather than the one call."""


def suits(weights: Iterable[Tensor], batch_size: int = 1) -> bool:
    """Whether the kernels are worth using for a model with these weights."""
    usable = [
        weight for weight in weights if weight.dtype == torch.float32 and jit.supports(weight.dtype, weight.device)
    ]
    convolves = any(weight.dim() == 4 and weight.numel() >= _MIN_CONVOLUTION_WEIGHTS for weight in usable)
    multiplies = batch_size * sum(weight.numel() for weight in usable if weight.dim() == 2) >= _MIN_MATRIX_WORK
    return (convolves or multiplies) and torch.backends.mkldnn.is_available()


class FastKernels(TorchFunctionMode):
    """Within it ``conv2d`` and ``linear`` are the faster ones, and so images are not contiguous.

    Code written for contiguous tensors may ``view`` them in ways that other layouts do not allow, and gets a copy. That
    is as good as a view while neither side is written to. If one is, leaving the mode raises a ``RuntimeError``.
    So does activation checkpointing: it repeats layers outside the mode, and would hand torch's saved tensors to ours.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copied: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_unusual_autograd():
            raise RuntimeError('the kernels cannot be used under hooks for saved tensors, nor for forward derivatives')
        if func is torch.native_batch_norm:
            raise RuntimeError('its gradient can be wrong on these layouts')
        if func is torch.conv2d:
            return conv2d(*args, **kwargs)
        if func is F.linear:
            return linear(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with FastKernels():
                return _attention(*args, **kwargs)
        if func is F.dropout:
            return dropout(func, *args, **kwargs)
        if func is torch.cat:
            return cat(*args, **kwargs)
        if func in LAYERS and args and is_pixels_first(args[0]):
            return LAYERS[func](func, *args, **kwargs)
        if is_norm_of_one_sample(func, args, kwargs):
            return contiguous_both_ways(func, *args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as):
                raise
        copy = args[0].contiguous()
        self._copied += [(args[0], args[0]._version), (copy, copy._version)]
        return func(copy, *args[1:], **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        copied, self._copied = self._copied, []
        if error[0] is None and any(tensor._version != version for tensor, version in copied):
            raise RuntimeError('a view that had to be a copy was written to')


@contextlib.contextmanager
def fast_builtin_models(weights: Iterable[Tensor], batch_size: int) -> Iterator[None]:
    """If they suit such weights, use the kernels inside any built-in classifier that has no foreign layer or hook.

    This is for code that cannot be run a second time, on modules that a user holds. No module is changed, and only
    features and logits leave such a pass, so nothing outside it can tell the layout.
    """
    if not suits(weights, batch_size):
        yield
        return
    thread = threading.current_thread()
    inside: dict[nn.Module, FastKernels] = {}

    def enter(module: nn.Module, _: Any) -> None:
        ours = isinstance(module, Classifier) and threading.current_thread() is thread
        if ours and not (_already_fast() or _is_unusual_autograd() or _is_traced()) and is_sealed(module):
            inside[module] = FastKernels().__enter__()

    def leave(module: nn.Module, *_: Any) -> None:
        if isinstance(module, Classifier) and module in inside:
            inside.pop(module).__exit__(None, None, None)

    try:
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield
    finally:
        for module in list(inside):  # Ctrl-C skips the hook.
            leave(module)


def _is_unusual_autograd() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None or forward_ad._current_level >= 0


def _is_traced() -> bool:
    """A tracer or a counter of operators would not see what a compiled kernel computes."""
    return torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def _already_fast() -> bool:
    return any(isinstance(mode, FastKernels) for mode in _get_current_function_mode_stack())
