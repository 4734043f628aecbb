"""Faster layers inside any model. Their results have torch's layouts and draws, so this needs no admission.

A torch function mode would reach every layer, but torch's own modules take other paths under one. So that is used only
inside recurrent layers, ``nn.MultiheadAttention`` in training, and the models of ``transformers`` and ``timm``.
Elsewhere ``nn.Linear``, ``nn.Dropout`` and ``nn.GELU`` are taken.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fling import jit
from fling.engine.backends.cpu import masks
from fling.engine.backends.cpu.mode import IN_TORCHS_LAYOUTS, undispatched
from fling.engine.interception import Failures, call_alone, intercepted
from fling.engine.modules import is_sealed
from fling.engine.plan import Demotion, supervisor
from fling.utils.recipes import is_dense
from fling.utils.torch_internals import ambient_hooks, plain_call
from fling.utils.weights import tensors_in

_FUNCTIONS = IN_TORCHS_LAYOUTS | {F.dropout: functools.partial(masks.dropout, F.dropout, False)}
_LAYERS: dict[type, Callable[[Any, Tensor], Any]] = {
    nn.Linear: lambda layer, x: _fast(F.linear, (x, layer.weight, layer.bias), {}),
    nn.Dropout: lambda layer, x: _fast(F.dropout, (x, layer.p, layer.training, layer.inplace), {}),
    nn.GELU: lambda layer, x: _fast(F.gelu, (x,), {'approximate': layer.approximate}),
}
_LIBRARIES = ('transformers.models.', 'timm.models.')
_MIN_ENTRIES = 2**14
"""Of a layer's input or weight."""
_TOLERANCE = 1e-4
_NOISE = 1e-6
"""A little more than rounding. A long recurrence may amplify that much beyond the tolerance, or beyond any bound."""


@contextlib.contextmanager
def fast_layers() -> Iterator[None]:
    with Failures() as failures, intercepted(nn.Module, failures.watching(_call)):
        yield


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(module)
    single = kind in _LAYERS and len(args) == 1 and not kwargs
    if single and _suits(args[0], getattr(module, 'weight', None)) and is_sealed(module):
        return _LAYERS[kind](module, args[0])
    if _takes_a_mode(module) and not (ambient_hooks() or jit.is_turned_off()):
        with _FastFunctions():
            return call_alone(module, *args, **kwargs)
    return plain_call(module)(*args, **kwargs)


def _takes_a_mode(module: nn.Module) -> bool:
    """Whether it computes the same under one. In evaluation, torch's attention would leave its fused path."""
    kind = type(module)
    if kind in (nn.LSTM, nn.GRU) or (kind is nn.MultiheadAttention and module.training):
        return is_sealed(module)
    from_library = kind.__module__.startswith(_LIBRARIES)
    return from_library and not any(isinstance(x, nn.MultiheadAttention) for x in module.modules())


def _suits(x: Any, *others: Any) -> bool:
    if not isinstance(x, Tensor) or not is_dense(x) or not jit.supports(x.dtype, x.device):
        return False
    return max(map(Tensor.numel, tensors_in((x, others)))) >= _MIN_ENTRIES and not ambient_hooks()


class _FastFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward and {*types} <= {Tensor}:
            with _FastFunctions():
                return undispatched(func)(*args, **kwargs or {})
        usual = func in _FUNCTIONS and args and not torch.compiler.is_compiling()
        if usual and {*types} <= {Tensor} and _suits(*args[:3]):
            return _fast(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _fast(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Each kind of call is audited, but for dropout, whose very bits are compared when its kernel is compiled."""
    if function not in _FUNCTIONS:  # A user has put another in its place.
        return function(*args, **kwargs)
    if (watch := supervisor()).audit and function is not F.dropout:
        given = [_kind_of(x) for x in (*args[1:], *kwargs.values())]
        if (kind := (function, args[0].dim(), *given)) not in watch.audited:
            watch.audited.add(kind)
            _audit(function, args, kwargs)
    return _FUNCTIONS[function](*args, **kwargs)


def _kind_of(argument: Any) -> Hashable:
    """A weight's shape counts, and no length of a batch or a sequence."""
    if isinstance(argument, list | tuple):
        return tuple(map(_kind_of, argument))
    if not isinstance(argument, Tensor):
        return repr(argument)
    return argument.shape if isinstance(argument, nn.Parameter) else argument.dim()


def _audit(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Of the results, and the leading tensors' gradients. But for a product's, those count as one, as some cancel."""

    def as_leaf(x: Any, noise: float) -> Any:
        if isinstance(x, list | tuple):
            return [as_leaf(each, noise) for each in x]
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        x = x.clone() if x.is_inference() else x.detach()
        return (x * (1 + noise * normal(x)) if noise else x).requires_grad_()

    def normal(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)

    def joined(tensors: Any) -> Tensor:
        return torch.cat([x.flatten() for x in tensors_in(tensors)])

    def results(compute: Any, noise: float = 0.0) -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
            inputs = as_leaf(args[:3], noise)
            y = joined(compute(*inputs, *args[3:], **kwargs))
            gradients = torch.autograd.grad(y, [x for x in tensors_in(inputs) if x.requires_grad], normal(y))
            return [y.detach(), *(gradients if function in (F.linear, torch.addmm) else [joined(gradients)])]

    for place, (ours, theirs) in enumerate(zip(results(_FUNCTIONS[function]), results(function), strict=True)):
        size, gap = theirs.norm(), theirs.dist(ours)
        if not size.isfinite() or gap <= _TOLERANCE * size:
            continue
        moved = theirs.dist(results(function, _NOISE)[place])
        if moved < size / 10 and not gap <= 3 * moved:
            raise Demotion(f"the audit found that {function.__name__} differs from torch's; please report this")
