"""Sends the layers of unmodified modules to the faster kernels, by a torch function mode."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fling import jit
from fling.engine.backends.cpu import image_layers, sequences
from fling.engine.backends.cpu.activations import gelu
from fling.engine.backends.cpu.attention import attention
from fling.engine.backends.cpu.convolution import conv2d, conv3d
from fling.engine.backends.cpu.group_norm import group_norm
from fling.engine.backends.cpu.layouts import is_pixels_first
from fling.engine.backends.cpu.masks import dropout
from fling.engine.backends.cpu.matmul import addmm, linear
from fling.engine.backends.cpu.recurrent.layers import gru, lstm
from fling.engine.interception import call_alone, intercepted
from fling.engine.modules import is_sealed
from fling.model.classifier import Classifier
from fling.utils import torch_internals
from fling.utils.torch_internals import version_of

_MIN_CONVOLUTION_WEIGHTS = 2**13
_MIN_MATRIX_WORK = 2**23
"""Without a convolution of that many weights, or this many weights in matrices times the batch size, the detour through
Python costs more than the kernels gain."""
_TOKENS = 16
"""The assumed length of a sequence. For a GRU it counts four times, since torch's own GRU is slow."""

IN_TORCHS_LAYOUTS: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    torch.addmm: addmm,
    torch.lstm: lstm,
    torch.gru: gru,
    F.gelu: gelu,
    F.scaled_dot_product_attention: attention,
}
"""Faster versions that no caller can tell from torch's, but by their rounding."""
_MAKE_CONTIGUOUS = {Tensor.contiguous, Tensor.ravel, torch.ravel}
_VIEW_OR_COPY = {
    *(Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, torch.reshape, torch.flatten),
    *_MAKE_CONTIGUOUS,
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
    convolves = any(weight.dim() > 2 and weight.numel() >= _MIN_CONVOLUTION_WEIGHTS for weight in usable)
    multiplies = batch_size * sum(x.numel() * _uses(x) for x in usable if x.dim() == 2) >= _MIN_MATRIX_WORK
    return (convolves or multiplies) and torch.backends.mkldnn.is_available() and not torch_internals.missing()


def _uses(matrix: Tensor) -> int:
    """A guess, for one sample: an LSTM or a transformer has matrices of ``[4n, n]``, and a GRU of ``[3n, n]``."""
    return {4 * matrix.shape[1]: _TOKENS, 3 * matrix.shape[1]: 4 * _TOKENS}.get(len(matrix), 1)


class FastKernels(TorchFunctionMode):
    """Within it convolutions and linear layers are the faster ones, and so images are not contiguous.

    It is for admitted steps and built-in models. What could tell the layouts from torch's raises a ``RuntimeError``.
    Reshaping may make a copy where torch's layout gives a view, which is as good while neither side is written to; if
    one is, leaving the mode raises the error.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reshaped: list[tuple[Tensor, int]] = []
        self._convolved = False
        self._just_normalized: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_unusual_autograd():  # checkpointing repeats layers outside the mode, on what ours have saved
            raise RuntimeError('the step uses hooks for saved tensors, or forward derivatives')
        normalized, self._just_normalized = self._just_normalized, None
        fresh = func in image_layers.BOUNDS and args and args[0] is normalized and torch.is_grad_enabled()
        if fresh and (bounds := image_layers.BOUNDS[func](*args[1:], **kwargs)):
            func(args[0].detach(), *args[1:], **kwargs)
            return image_layers.fuse_clamp(args[0], *bounds)
        if convolve := {torch.conv1d: sequences.conv1d, torch.conv2d: conv2d, torch.conv3d: conv3d}.get(func):
            self._convolved = True
            return convolve(*args, **kwargs)
        if func in IN_TORCHS_LAYOUTS:
            return IN_TORCHS_LAYOUTS[func](*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with FastKernels():
                return undispatched(func)(*args, **kwargs)
        if func is F.dropout:
            return dropout(func, self._convolved, *args, **kwargs)
        if func is torch.cat:
            return image_layers.cat(*args, **kwargs)
        if func is F.group_norm and self._convolved:
            return group_norm(*args, **kwargs)
        in_our_layout = func in image_layers.LAYERS and args and is_pixels_first(args[0])
        normalizes = func is F.batch_norm and (self._convolved or in_our_layout)
        if normalizes and (y := image_layers.try_batch_norm(*args, **kwargs)) is not None:
            self._just_normalized = y if image_layers.can_fuse_clamp(y) else None
            return y
        if in_our_layout:
            return image_layers.LAYERS[func](func, *args, **kwargs)
        if func in sequences.POOLS and self._convolved and args and sequences.are_pixels_first(args[0]):
            return sequences.POOLS[func](*args, **kwargs)
        if image_layers.is_norm_of_one_sample(func, args, kwargs):
            return image_layers.contiguous_both_ways(func, *args, **kwargs)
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
        reshapes = func in _VIEW_OR_COPY and func not in _MAKE_CONTIGUOUS and args
        if reshapes and _long_axes(args[0]) == _long_axes(result):  # That is a view in any layout.
            return result
        tensors = [x for x in (*args[:1], *kwargs.values(), result) if isinstance(x, Tensor)]
        self._reshaped += [(x, version_of(x)) for x in tensors if not x.is_inference()]
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        reshaped, self._reshaped = self._reshaped, []
        if error[0] is None and any(version_of(tensor) != version for tensor, version in reshaped):
            raise RuntimeError('a tensor is written to after reshaping, which may have made a copy')


def _long_axes(x: Tensor) -> list[int]:
    return [size for size in x.shape if size != 1]


def fast_builtin_models(weights: Iterable[Tensor], batch_size: int) -> contextlib.AbstractContextManager[None]:
    """If they suit such weights, use the kernels inside any built-in classifier that has no foreign layer or hook.

    This is for code that cannot be run a second time, on modules that a user holds. No module is changed, and only
    features and logits leave such a pass, so nothing outside it can tell the layout.
    """
    return intercepted(Classifier, _call_builtin) if suits(weights, batch_size) else contextlib.nullcontext()


def _call_builtin(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    usual = not (jit.is_turned_off() or _is_watched()) and args and isinstance(args[0], Tensor)
    if not (usual and args[0].is_contiguous() and is_sealed(module)):
        return torch_internals.plain_call(module)(*args, **kwargs)  # Its single layers may still be made faster.
    with FastKernels():
        return call_alone(module, *args, **kwargs)


def _is_unusual_autograd() -> bool:
    return torch_internals.saved_tensor_hooks() is not None or torch_internals.forward_ad_level() >= 0


def _is_watched() -> bool:
    """Whether the kernels are on already, or a hook or tracer is, which would see their layouts or miss their work."""
    harmless = 'a global optimizer hook', 'the profiler'
    return any(name not in harmless for name, _ in torch_internals.ambient_hooks())


@functools.cache
def undispatched(function: Any) -> FunctionType:
    """One of torch's Python functions without its detour to ``__torch_function__``, so a mode sees the calls in it."""
    never = dict.fromkeys(('has_torch_function', 'has_torch_function_unary'), lambda _: False)
    return FunctionType(function.__code__, function.__globals__ | never, argdefs=function.__defaults__)
