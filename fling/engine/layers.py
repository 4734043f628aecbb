"""Faster layers inside any model. Their results have torch's layouts and draws, so this needs no admission.

A torch function mode would reach every layer, but torch's own modules take other paths under one. So that is used only
inside the models of ``transformers`` and ``timm``. Elsewhere ``nn.Linear``, ``nn.Dropout`` and ``nn.GELU`` are taken.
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
from fling.engine.backends.cpu.mode import IN_TORCHS_LAYOUTS
from fling.engine.interception import Failures, call_alone, intercepted
from fling.engine.modules import is_sealed
from fling.engine.plan import Demotion, supervisor
from fling.utils.recipes import is_dense
from fling.utils.torch_internals import ambient_hooks, plain_call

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


@contextlib.contextmanager
def fast_layers() -> Iterator[None]:
    with Failures() as failures, intercepted(nn.Module, failures.watching(_call)):
        yield


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(module)
    single = kind in _LAYERS and len(args) == 1 and not kwargs
    if single and _suits(args[0], getattr(module, 'weight', None)) and is_sealed(module):
        return _LAYERS[kind](module, args[0])
    usual = kind.__module__.startswith(_LIBRARIES) and not (ambient_hooks() or jit.is_turned_off())
    if usual and not any(isinstance(x, nn.MultiheadAttention) for x in module.modules()):
        with _FastFunctions():
            return call_alone(module, *args, **kwargs)
    return plain_call(module)(*args, **kwargs)


def _suits(x: Any, *others: Any) -> bool:
    if type(x) is not Tensor or not is_dense(x) or not jit.supports(x.dtype, x.device):
        return False
    return (
        max(each.numel() for each in (x, *others) if isinstance(each, Tensor)) >= _MIN_ENTRIES and not ambient_hooks()
    )


class _FastFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        usual = func in _FUNCTIONS and args and not torch.compiler.is_compiling()
        if usual and {*types} <= {Tensor} and _suits(*args[:3]):
            return _fast(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _fast(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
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
    if not isinstance(argument, Tensor):
        return repr(argument)
    return argument.shape if isinstance(argument, nn.Parameter) else argument.dim()


def _audit(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Of the result, and the leading tensors' gradients. Those of attention count as one, as some nearly cancel."""
    count = sum(isinstance(x, Tensor) for x in args[:3])

    def results(compute: Any) -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
            inputs = [x.clone() if x.is_inference() else x.detach() for x in args[:count]]
            y = compute(*(x.requires_grad_() for x in inputs), *args[count:], **kwargs)
            slope = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
            gradients = torch.autograd.grad(y, inputs, slope)
            return [
                y.detach(),
                *(gradients if function in (F.linear, torch.addmm) else [torch.cat([x.flatten() for x in gradients])]),
            ]

    for ours, theirs in zip(results(_FUNCTIONS[function]), results(function), strict=True):
        if (size := theirs.norm()).isfinite() and not theirs.sub_(ours).norm() <= _TOLERANCE * size:
            raise Demotion(f"the audit found that {function.__name__} differs from torch's; please report this")
