"""Sends the large layers of unmodified modules to the faster kernels."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from fling import jit
from fling.engine.backends.cpu.convolution import conv2d
from fling.engine.backends.cpu.layers import LAYERS, cat, contiguous_both_ways, is_norm_of_one_sample
from fling.engine.backends.cpu.layouts import is_pixels_first
from fling.engine.backends.cpu.linear import linear
from fling.engine.backends.cpu.masks import dropout
from fling.engine.backends.cpu.norms import group_norm
from fling.engine.modules import is_sealed
from fling.model.classifier import Classifier
from fling.utils import torch_internals
from fling.utils.torch_internals import version_of

_MIN_CONVOLUTION_WEIGHTS = 2**13
_MIN_MATRIX_WORK = 2**23
"""Without a convolution of that many weights, or this many weights in matrices times the batch size, the detour through
Python costs more than the kernels gain."""

_VIEW_OR_COPY = {
    *(Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel, Tensor.contiguous),
    *(torch.reshape, torch.flatten, torch.ravel),
}
_DEPEND_ON_LAYOUT = {
    *(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, Tensor.numpy),
    torch.native_batch_norm,  # whose gradient can be wrong on these layouts
}
_DRAW_IN_PLACE = {Tensor.bernoulli_, torch.dropout, torch.dropout_, F.alpha_dropout, torch.alpha_dropout}


def suits(weights: Iterable[Tensor], batch_size: int = 1) -> bool:
    """Whether the kernels are worth using for a model with these weights."""
    usable = [
        weight for weight in weights if weight.dtype == torch.float32 and jit.supports(weight.dtype, weight.device)
    ]
    convolves = any(weight.dim() == 4 and weight.numel() >= _MIN_CONVOLUTION_WEIGHTS for weight in usable)
    multiplies = batch_size * sum(weight.numel() for weight in usable if weight.dim() == 2) >= _MIN_MATRIX_WORK
    return (convolves or multiplies) and torch.backends.mkldnn.is_available() and not torch_internals.missing()


class FastKernels(TorchFunctionMode):
    """Within it ``conv2d`` and ``linear`` are the faster ones, and so images are not contiguous.

    It is for admitted steps and built-in models. What could tell the layouts from torch's raises a ``RuntimeError``.
    Reshaping may make a copy where torch's layout gives a view, which is as good while neither side is written to; if
    one is, leaving the mode raises the error.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reshaped: list[tuple[Tensor, int]] = []
        self._convolved = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_unusual_autograd():  # checkpointing repeats layers outside the mode, on what ours have saved
            raise RuntimeError('the step uses hooks for saved tensors, or forward derivatives')
        if func is torch.conv2d:
            self._convolved = True
            return conv2d(*args, **kwargs)
        if func is F.linear:
            return linear(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with FastKernels():
                return undispatched(func)(*args, **kwargs)
        if func is F.dropout:
            return dropout(func, self._convolved, *args, **kwargs)
        if func is torch.cat:
            return cat(*args, **kwargs)
        if func is F.group_norm and self._convolved:
            return group_norm(*args, **kwargs)
        if func in LAYERS and args and is_pixels_first(args[0]):
            return LAYERS[func](func, *args, **kwargs)
        if is_norm_of_one_sample(func, args, kwargs):
            return contiguous_both_ways(func, *args, **kwargs)
        if func in _DEPEND_ON_LAYOUT or (func in _DRAW_IN_PLACE and self._convolved and not args[0].is_contiguous()):
            raise RuntimeError(f'the step calls {func.__name__}, whose result depends on the layout')
        if func in _VIEW_OR_COPY or 'memory_format' in kwargs:
            return self._reshape(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _reshape(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as):
                raise
            result = func(args[0].contiguous(), *args[1:], **kwargs)
        tensors = [x for x in (*args[:1], *kwargs.values(), result) if isinstance(x, Tensor)]
        self._reshaped += [(x, version_of(x)) for x in tensors if not x.is_inference()]
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        reshaped, self._reshaped = self._reshaped, []
        if error[0] is None and any(version_of(tensor) != version for tensor, version in reshaped):
            raise RuntimeError('a tensor is written to after reshaping, which may have made a copy')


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

    def enter(module: nn.Module, inputs: Any) -> None:
        ours = isinstance(module, Classifier) and threading.current_thread() is thread
        ours = ours and bool(inputs) and isinstance(inputs[0], Tensor) and inputs[0].is_contiguous()
        if ours and not (_is_unusual_autograd() or _is_watched()) and is_sealed(module):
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
    return torch_internals.saved_tensor_hooks() is not None or torch_internals.forward_ad_level() >= 0


def _is_watched() -> bool:
    """Whether the kernels are on already, or a tracer is, which would not see what a compiled kernel computes."""
    in_use = any(isinstance(x, FastKernels) for x in torch_internals.function_modes())
    return in_use or torch.jit.is_tracing() or bool(torch_internals.dispatch_modes())


@functools.cache
def undispatched(function: Any) -> FunctionType:
    """One of torch's Python functions without its detour to ``__torch_function__``, so a mode sees the calls in it."""
    never = dict.fromkeys(('has_torch_function', 'has_torch_function_unary'), lambda _: False)
    return FunctionType(function.__code__, function.__globals__ | never, argdefs=function.__defaults__)
