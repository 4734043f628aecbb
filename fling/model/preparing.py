"""Preparing a factory's module for training: its device and type, lazy layers, and exported graphs."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from fling.utils.errors import ConfigError, first_line
from fling.utils.recipes import strip_export
from fling.utils.selectors import is_layer

DRY_RUN = 'call the model once on an example in the function that builds it'


def placed(model: nn.Module, device: str, dtype: torch.dtype) -> nn.Module:
    """``model.to(device, dtype)``, but complex tensors stay complex, with parts of that type."""
    complex_tensors = [x for x in (*model.parameters(), *model.buffers()) if x.is_complex()]
    if not complex_tensors:
        return model.to(device, dtype)
    model = model.to(device).double() if dtype is torch.float64 else model.to(device).float()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_complex():
            tensor.data = tensor.data.to(dtype.to_complex())
    return model


@contextlib.contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer is in training or evaluation mode as it was before."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def lazy_names(model: nn.Module) -> list[str]:
    """The tensors that have no shape yet."""
    return [name for name, x in (*model.named_parameters(), *model.named_buffers()) if nn.parameter.is_lazy(x)]


def refuse_lazy(model: nn.Module, reason: str) -> None:
    if names := lazy_names(model):
        raise ConfigError(f'model: {names[0]} is lazy and has no shape, as {reason}; {DRY_RUN}')


@torch.no_grad()
def materialize(model: nn.Module, x: Tensor) -> None:
    """Give lazy layers their sizes and initial values by passing ``x`` through. Buffers keep their values."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}
    try:
        with modes_kept(model):
            model.eval()(x)
            if lazy_names(model):  # such as in an auxiliary head
                for layer in model.modules():
                    layer.training = not (is_layer(layer, 'norm') or isinstance(layer, nn.modules.lazy.LazyModuleMixin))
                model(x)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        cause = first_line(error)
        raise ConfigError(f'model: its lazy layers need a sample, and it fails on one ({cause}); {DRY_RUN}') from None
    refuse_lazy(model, 'the forward pass does not reach it')
    for name, buffer in model.named_buffers():
        buffer.data = buffers.get(name, buffer.data)


def allow_modes(model: nn.Module) -> None:
    """Restore ``train`` and ``eval`` on modules from ``torch.export``; an error if an operator depends on the mode."""
    for module in model.modules():
        if isinstance(module, fx.GraphModule) and _refuses_modes(module):
            for node in module.graph.nodes:
                if _has_mode(node, module):
                    raise ConfigError(
                        f'model: torch.export has fixed the mode of {node.target}, so the model cannot be both trained '
                        'and tested; give the module that it was exported from'
                    )
            del module.train, module.eval
            strip_export(module)


def _has_mode(node: fx.Node, root: nn.Module) -> bool:
    """Whether it is dropout that drops, or an operator with running statistics."""
    call = node.normalized_arguments(root, normalize_to_only_use_kwargs=True) if node.op == 'call_function' else None
    given = call.kwargs if call else {}
    drops = 'dropout' in str(node.target) and given.get('p')
    return bool(drops or given.get('dropout') or given.get('dropout_p') or given.get('running_mean') is not None)


def _refuses_modes(module: nn.Module) -> bool:
    if not vars(module).keys() >= {'train', 'eval'}:
        return False
    try:
        module.train(module.training)
    except NotImplementedError:
        return True
    return False
