"""In evaluation mode a batch norm scales and shifts each channel, which the convolution before it can do for free."""

import collections
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_weights

from fling.utils.copying import copy_model
from fling.utils.streams import seeded
from fling.utils.torch_internals import has_hooks

Pairs = list[tuple[str, str]]
_known: weakref.WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], Pairs]] = weakref.WeakKeyDictionary()


def fold_batch_norms(model: nn.Module, template: nn.Module, keywords: Mapping[str, Any]) -> None:
    """Alter ``model``, a private copy of ``template`` in evaluation mode, for calls with one tensor and keywords."""
    known = _known.setdefault(template, {})
    key = (*keywords.items(), *((name, type(module), _unaltered(module)) for name, module in model.named_modules()))
    if key not in known:
        known[key] = _pairs(copy_model(model), keywords)
    for conv, norm in ([model.get_submodule(name) for name in pair] for pair in known[key]):
        statistics: Any = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
        norm.__class__ = nn.Identity  # In place, because the model may know it under several names.


def _unaltered(module: nn.Module) -> bool:
    """Whether it has no hook or patch, and if it is a batch norm, uses stored statistics."""
    patched = has_hooks(module) or 'forward' in vars(module)
    return not patched and not module.training and getattr(module, 'running_var', ()) is not None


class _Call(nn.Module):
    def __init__(self, model: nn.Module, keywords: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, x: Tensor) -> Any:
        return self.model(x, **self.keywords)


def _pairs(model: nn.Module, keywords: Mapping[str, Any]) -> Pairs:
    """The convolutions that only a batch norm reads, where each is called once and nothing else touches either."""
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    try:
        with seeded(0):
            graph = tracer.trace(_Call(model, keywords))
    except Exception:  # A forward pass that depends on its data can fail in any way on stand-ins.
        return []
    uses = collections.Counter(node.target for node in graph.nodes if node.op == 'call_module')
    uses.update(node.target.rpartition('.')[0] for node in graph.nodes if node.op == 'get_attr')

    def plain(node: fx.Node, kind: type) -> str | None:
        if node.op != 'call_module' or uses[node.target] != 1:
            return None
        name = str(node.target).removeprefix('model.')
        module = model.get_submodule(name)
        return name if type(module) is kind and _unaltered(module) else None

    read_once = [(node, *node.users) for node in graph.nodes if len(node.users) == 1]
    named = [(plain(node, nn.Conv2d), plain(user, nn.BatchNorm2d)) for node, user in read_once]
    return [(conv, norm) for conv, norm in named if conv and norm]
