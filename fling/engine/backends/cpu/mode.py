"""Sends the layers of unmodified modules to the faster kernels, by a torch function mode.

Convolutions leave their images pixels-first, so the layers between them have versions for that layout here.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fling import jit
from fling.engine.backends.cpu import batch_norm, norms, pooling
from fling.engine.backends.cpu.activations import gelu
from fling.engine.backends.cpu.attention import attention
from fling.engine.backends.cpu.convolution import conv2d
from fling.engine.backends.cpu.group_norm import group_norm
from fling.engine.backends.cpu.layouts import CHANNELS_LAST, PIXELS_FIRST, is_pixels_first, pixels_of
from fling.engine.backends.cpu.lstm import lstm
from fling.engine.backends.cpu.masks import dropout
from fling.engine.backends.cpu.matmul import linear
from fling.engine.interception import call_alone, intercepted
from fling.engine.modules import is_sealed
from fling.model.classifier import Classifier
from fling.utils import torch_internals
from fling.utils.torch_internals import needs_torchs_backward, version_of

aten = torch.ops.aten

_MIN_CONVOLUTION_WEIGHTS = 2**13
_MIN_MATRIX_WORK = 2**23
"""Without a convolution of that many weights, or this many weights in matrices times the batch size, the detour through
Python costs more than the kernels gain."""
_TOKENS = 16

IN_TORCHS_LAYOUTS: dict[Any, Callable[..., Tensor]] = {
    F.linear: linear,
    F.gelu: gelu,
    F.scaled_dot_product_attention: attention,
}
"""Faster versions that no caller can tell from torch's, but by their rounding."""
_VIEW_OR_COPY = {
    *(Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel, Tensor.contiguous),
    *(torch.reshape, torch.flatten, torch.ravel),
}
_DEPEND_ON_LAYOUT = {
    *(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, Tensor.numpy),
    torch.native_batch_norm,  # whose gradient can be wrong on these layouts
}
_DRAW_IN_PLACE = {Tensor.bernoulli_, torch.dropout, torch.dropout_, F.alpha_dropout, torch.alpha_dropout}
_BOUNDS: dict[Any, Callable[..., Any]] = {
    F.relu: lambda inplace: inplace and (0, math.nan),
    F.relu6: lambda inplace: inplace and (0, 6),
    F.hardtanh: lambda min_val, max_val, inplace: inplace and (min_val, max_val),
    **dict.fromkeys((Tensor.relu_, torch.relu_), lambda: (0, math.nan)),
}
"""From the other arguments of such a call: its bounds, if it clamps in place."""


def suits(weights: Iterable[Tensor], batch_size: int = 1) -> bool:
    """Whether the kernels are worth using for a model with these weights."""
    usable = [
        weight for weight in weights if weight.dtype == torch.float32 and jit.supports(weight.dtype, weight.device)
    ]
    convolves = any(weight.dim() == 4 and weight.numel() >= _MIN_CONVOLUTION_WEIGHTS for weight in usable)
    multiplies = batch_size * sum(x.numel() * _uses(x) for x in usable if x.dim() == 2) >= _MIN_MATRIX_WORK
    return (convolves or multiplies) and torch.backends.mkldnn.is_available() and not torch_internals.missing()


def _uses(matrix: Tensor) -> int:
    """A guess, for one sample. A matrix of ``[4n, n]`` is an LSTM's or a transformer's, and is used for each token."""
    return _TOKENS if len(matrix) == 4 * matrix.shape[1] else 1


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
        self._just_normalized: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_unusual_autograd():  # checkpointing repeats layers outside the mode, on what ours have saved
            raise RuntimeError('the step uses hooks for saved tensors, or forward derivatives')
        normalized, self._just_normalized = self._just_normalized, None
        fresh = func in _BOUNDS and args and args[0] is normalized and torch.is_grad_enabled()
        if fresh and (bounds := _BOUNDS[func](*args[1:], **kwargs)):
            func(args[0].detach(), *args[1:], **kwargs)
            return _BatchNorm.take_in_clamp(args[0], *bounds)
        if func is torch.conv2d:
            self._convolved = True
            return conv2d(*args, **kwargs)
        if func is torch.lstm:
            return lstm(*args, **kwargs)
        if func in IN_TORCHS_LAYOUTS:
            return IN_TORCHS_LAYOUTS[func](*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with FastKernels():
                return undispatched(func)(*args, **kwargs)
        if func is F.dropout:
            return dropout(func, self._convolved, *args, **kwargs)
        if func is torch.cat:
            return _cat(*args, **kwargs)
        if func is F.group_norm and self._convolved:
            return group_norm(*args, **kwargs)
        if func in _LAYERS and args and is_pixels_first(args[0]):
            y = _LAYERS[func](func, *args, **kwargs)
            self._just_normalized = y if hasattr(y.grad_fn, 'clamp') else None
            return y
        if _is_norm_of_one_sample(func, args, kwargs):
            return _contiguous_both_ways(func, *args, **kwargs)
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


def fast_builtin_models(weights: Iterable[Tensor], batch_size: int) -> contextlib.AbstractContextManager[None]:
    """If they suit such weights, use the kernels inside any built-in classifier that has no foreign layer or hook.

    This is for code that cannot be run a second time, on modules that a user holds. No module is changed, and only
    features and logits leave such a pass, so nothing outside it can tell the layout.
    """
    return intercepted(Classifier, _call_builtin) if suits(weights, batch_size) else contextlib.nullcontext()


def _call_builtin(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    usual = not (jit.is_turned_off() or _is_watched()) and args and isinstance(args[0], Tensor)
    usual = usual and args[0].is_contiguous()
    with FastKernels() if usual and is_sealed(module) else contextlib.nullcontext():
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


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: tuple[int, ...]) -> Tensor:
        ctx.inverse = [order.index(axis) for axis in range(len(order))]
        return x.permute(order).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.permute(ctx.inverse), None


def _result(y: Tensor, order: tuple[int, ...]) -> Tensor:
    """``y.permute(order)``, but not as a view: an in-place ReLU on one would have autograd copy it twice."""
    return _Permute.apply(y, order) if y.requires_grad else y.permute(order)


def _cat(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """``torch.cat``, which by itself would make images contiguous when it joins their channels."""
    if (args, kwargs) in (((1,), {}), ((), {'dim': 1})) and len(tensors) and all(map(is_pixels_first, tensors)):
        return _result(torch.cat([x.permute(PIXELS_FIRST) for x in tensors], 3), PIXELS_FIRST)
    return torch.cat(tensors, *args, **kwargs)


def _by_channel(layer: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a layer that treats all axes but the channels alike: ``[H, C, W, batch]`` is channels-last."""
    return _result(layer(x.permute(2, 1, 3, 0), *args, **kwargs), (3, 1, 0, 2))


def _by_map(layer: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a layer that treats each channel of each image on its own: ``[1, batch * C, H, W]`` is channels-last."""
    y = layer(x.permute(PIXELS_FIRST).view(1, *x.shape[2:], -1).permute(0, 3, 1, 2), *args, **kwargs)
    return _result(y.permute(CHANNELS_LAST).reshape(*y.shape[2:], *x.shape[:2]), PIXELS_FIRST)


def _batch_norm(
    layer: Callable[..., Tensor],
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    vectors = running_mean, running_var, weight, bias
    usual = all(isinstance(each, Tensor) and each.is_contiguous() for each in vectors) and norms.suits(x, *vectors)
    if usual and training and eps > 0 and x.numel() > x.shape[1]:
        return _BatchNorm.apply(x, weight, bias, (running_mean, running_var), momentum, eps)
    if usual and not training and eps > 0 and not torch.is_grad_enabled():
        y = batch_norm.normalize(_rows(x), weight, bias, running_mean, running_var, eps)  # type: ignore[arg-type]
        return y.as_strided(x.shape, x.stride()).detach()
    return _by_channel(layer, x, *vectors, training, momentum, eps)


def _rows(images: Tensor) -> Tensor:
    return pixels_of(images).flatten(0, 2)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: Any, momentum: float, eps: float) -> Tensor:
        y, mean, inverse = batch_norm.batch_norm(_rows(x), weight, bias, running, momentum, eps)
        ctx.save_for_backward(x, weight, mean, inverse)
        ctx.eps, ctx.affine, ctx.clamp = eps, (weight, bias), None
        return y.as_strided(x.shape, x.stride()).detach()

    @staticmethod
    def take_in_clamp(y: Tensor, low: float, high: float) -> Tensor:
        """The result has been clamped in place before anything else has read it, so one backward pass does for both."""
        ctx: Any = y.grad_fn
        ctx.clamp = batch_norm.Clamp(torch.stack([x.detach() for x in ctx.affine]), float(low), float(high))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, inverse), clamp = ctx.saved_tensors, ctx.clamp
        if needs_torchs_backward(grad):
            if clamp:
                y = (x.detach().movedim(1, -1) - mean) * (inverse * clamp.affine[0]) + clamp.affine[1]
                grad = grad.masked_fill(((y <= clamp.low) | (y >= clamp.high)).movedim(-1, 1), 0)
            saved = x, weight, None, None, mean, inverse
            return *aten.native_batch_norm_backward(grad, *saved, True, ctx.eps, [True] * 3), None, None, None
        dx, dw, db = batch_norm.batch_norm_backward(_rows(grad), _rows(x), weight, mean, inverse, clamp)
        return dx.as_strided(x.shape, x.stride()), dw, db, None, None, None


def _max_pool(layer: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    window = pooling.Window.of(x.shape[2:], *args, **kwargs) if jit.supports(x.dtype, x.device) else None
    return _MaxPool.apply(x, window) if window else _by_map(layer, x, *args, **kwargs)


def _as_one_image(images: Tensor) -> Tensor:
    """``[1, H, W, batch * C]``."""
    return pixels_of(images).flatten(2)[None]


def _as_images(image: Tensor, batch: int) -> Tensor:
    return image.view(*image.shape[1:3], batch, -1).permute(PIXELS_FIRST)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: pooling.Window) -> Tensor:
        y, ctx.winners = pooling.max_pool(window, _as_one_image(x), x.requires_grad)
        ctx.window, ctx.shape = window, x.shape
        return _as_images(y, len(x)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if needs_torchs_backward(grad):
            like, winners = grad.new_empty(ctx.shape), _as_images(ctx.winners, len(grad)).long()
            return aten.max_pool2d_with_indices_backward(grad, like, *ctx.window, 1, False, winners), None
        dx = pooling.max_pool_backward(ctx.window, _as_one_image(grad), ctx.winners, ctx.shape[2:])
        return _as_images(dx, len(grad)), None


def _channels_last(layer: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a layer that would make a slower copy by itself."""
    return layer(x.contiguous(memory_format=torch.channels_last), *args, **kwargs)


def _is_norm_of_one_sample(layer: Any, args: Any, kwargs: Any) -> bool:
    """Instance norm is one: a batch norm of a single image that has all the channels."""
    if layer is F.batch_norm or layer is torch.batch_norm:
        return (args[0] if args else kwargs['input']).shape[:1] == (1,)
    return layer is F.instance_norm or layer is torch.instance_norm


def _contiguous_both_ways(layer: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Given a pixels-first batch viewed as one image, torch's batch norm returns a wrong gradient without an error."""
    y = layer(input.contiguous(), *args, **kwargs)
    return y.view(-1).view(y.shape)


_LAYERS: dict[Any, Callable[..., Tensor]] = {
    F.batch_norm: _batch_norm,
    F.max_pool2d: _max_pool,
    F.avg_pool2d: _by_map,
    **dict.fromkeys((F.interpolate, F.conv_transpose2d), _channels_last),
}
"""``_LAYERS[layer](layer, x, ...)`` equals ``layer(x, ...)``, and is faster for a pixels-first ``x``."""
