"""Faster ``nn.Linear`` layers inside any model. Their results have torch's layout, so this needs no admission."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fling import jit
from fling.engine.backends.cpu.matmul import linear
from fling.engine.interception import Failures, intercepted
from fling.engine.modules import is_sealed
from fling.engine.plan import Demotion, supervisor
from fling.utils.recipes import is_dense
from fling.utils.torch_internals import ambient_hooks, plain_call

_MIN_WEIGHTS = 2**14
_TOLERANCE = 1e-4


@contextlib.contextmanager
def fast_linear_layers() -> Iterator[None]:
    with Failures() as failures, intercepted(nn.Linear, failures.watching(_call)):
        yield


def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    usual = type(layer) is nn.Linear and layer.in_features * layer.out_features >= _MIN_WEIGHTS
    x = args[0] if usual and len(args) == 1 and not kwargs and type(args[0]) is Tensor and is_dense(args[0]) else None
    if x is None or not jit.supports(x.dtype, x.device) or ambient_hooks() or not is_sealed(layer):
        return plain_call(layer)(*args, **kwargs)
    if (watch := supervisor()).audit and (kind := (linear, x.dim(), layer.weight.shape)) not in watch.audited:
        watch.audited.add(kind)
        _audit(x, layer.weight, layer.bias)
    return linear(x, layer.weight, layer.bias)


def _audit(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    def results(function: Any) -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [each.detach().requires_grad_() for each in (x, weight)]
            y = function(*inputs, None if bias is None else bias.detach())
            return [
                y.detach(),
                *torch.autograd.grad(y, inputs, torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)),
            ]

    for ours, theirs in zip(results(linear), results(F.linear), strict=True):
        if (size := theirs.norm()).isfinite() and not theirs.sub_(ours).norm() <= _TOLERANCE * size:
            raise Demotion("the audit found that a linear layer differs from the plain engine's; please report this")
