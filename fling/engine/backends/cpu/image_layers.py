"""The layers between convolutions, in versions for the pixels-first images that those leave."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fling import jit
from fling.engine.backends.cpu import batch_norm, norms, pooling
from fling.engine.backends.cpu.layouts import CHANNELS_LAST, PIXELS_FIRST, is_pixels_first, pixels_of
from fling.utils.torch_internals import in_functorch_transform, needs_torchs_backward

aten = torch.ops.aten
View = Callable[[Tensor], Tensor]

BOUNDS: dict[Any, Callable[..., Any]] = {
    F.relu: lambda inplace: inplace and (0, math.nan),
    F.relu6: lambda inplace: inplace and (0, 6),
    F.hardtanh: lambda min_val, max_val, inplace: inplace and (min_val, max_val),
    **dict.fromkeys((Tensor.relu_, torch.relu_), lambda: (0, math.nan)),
}
"""From the other arguments of such a call: its bounds, if it clamps in place."""


class _Viewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: View, back: View) -> Tensor:
        ctx.back = back
        return there(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def viewed(y: Tensor, there: View, back: View) -> Tensor:
    """``there(y)``, which autograd does not see as a view: an in-place ReLU on one would have it copied twice."""
    return _Viewed.apply(y, there, back) if y.requires_grad else there(y)


def _result(y: Tensor, order: tuple[int, ...]) -> Tensor:
    return viewed(y, lambda x: x.permute(order), lambda grad: grad.permute([*map(order.index, range(len(order)))]))


def cat(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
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


def try_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    """As ``F.batch_norm``, if the channels are last in memory and the kernels can take the call. Otherwise ``None``."""
    x, vectors = input, (running_mean, running_var, weight, bias)
    usual = all(isinstance(each, Tensor) and each.is_contiguous() for each in vectors) and norms.suits(x, *vectors)
    if not (usual and eps > 0 and x.permute(_memory_order(x)).is_contiguous()) or in_functorch_transform():
        return None
    if training and x.numel() > x.shape[1]:
        return _BatchNorm.apply(x, weight, bias, (running_mean, running_var), momentum, eps)
    if training or torch.is_grad_enabled():
        return None
    y = batch_norm.normalize(_rows(x, x), weight, bias, running_mean, running_var, eps)  # type: ignore[arg-type]
    return y.as_strided(x.shape, x.stride()).detach()


def _memory_order(x: Tensor) -> list[int]:
    """The other axes from the outermost on, and then the channels."""
    return [*sorted((0, *range(2, x.dim())), key=x.stride, reverse=True), 1]


def _rows(images: Tensor, like: Tensor) -> Tensor:
    """``[positions, C]``, with the positions in the order that ``like`` has in memory."""
    ordered = pixels_of(images) if is_pixels_first(like) else images.permute(_memory_order(like)).contiguous()
    return ordered.view(-1, like.shape[1])


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: Any, momentum: float, eps: float) -> Tensor:
        y, mean, inverse = batch_norm.batch_norm(_rows(x, x), weight, bias, running, momentum, eps)
        ctx.save_for_backward(x, weight, mean, inverse)
        ctx.eps, ctx.affine, ctx.clamp = eps, (weight, bias), None
        return y.as_strided(x.shape, x.stride()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, inverse), clamp = ctx.saved_tensors, ctx.clamp
        if needs_torchs_backward(grad):
            if clamp:
                y = (x.detach().movedim(1, -1) - mean) * (inverse * clamp.affine[0]) + clamp.affine[1]
                grad = grad.masked_fill(((y <= clamp.low) | (y >= clamp.high)).movedim(-1, 1), 0)
            saved = x.contiguous(), weight, None, None, mean, inverse
            return (
                *aten.native_batch_norm_backward(grad.contiguous(), *saved, True, ctx.eps, [True] * 3),
                None,
                None,
                None,
            )
        dx, dw, db = batch_norm.batch_norm_backward(_rows(grad, x), _rows(x, x), weight, mean, inverse, clamp)
        return dx.as_strided(x.shape, x.stride()), dw, db, None, None, None


def can_fuse_clamp(y: Tensor) -> bool:
    return hasattr(y.grad_fn, 'clamp')


def fuse_clamp(y: Tensor, low: float, high: float) -> Tensor:
    """A batch norm's result has been clamped in place before any other use, so one backward pass does for both."""
    ctx: Any = y.grad_fn
    ctx.clamp = batch_norm.Clamp(torch.stack([x.detach() for x in ctx.affine]), float(low), float(high))
    return y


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


def is_norm_of_one_sample(layer: Any, args: Any, kwargs: Any) -> bool:
    """Instance norm is one: a batch norm of a single image that has all the channels."""
    if layer is F.batch_norm or layer is torch.batch_norm:
        return (args[0] if args else kwargs['input']).shape[:1] == (1,)
    return layer is F.instance_norm or layer is torch.instance_norm


def contiguous_both_ways(layer: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Given a pixels-first batch viewed as one image, torch's batch norm returns a wrong gradient without an error."""
    y = layer(input.contiguous(), *args, **kwargs)
    return y.view(-1).view(y.shape)


LAYERS: dict[Any, Callable[..., Tensor]] = {
    F.batch_norm: _by_channel,
    F.max_pool2d: _max_pool,
    F.avg_pool2d: _by_map,
    **dict.fromkeys((F.interpolate, F.conv_transpose2d), _channels_last),
}
"""``LAYERS[layer](layer, x, ...)`` equals ``layer(x, ...)``, and is faster for a pixels-first ``x``."""
