"""The LoRA layers of a model, be they from ``model.lora`` or from a user's own call of peft."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fling.utils.devices import off_mps, sent_to
from fling.utils.errors import ConfigError, suggest

MODES = ('plain', 'frozen_a', 'private_b', 'merging')
"""``model.lora_mode``. `private_b` only checks that each layer has an A and a B to treat apart.

With `merging` each layer has a buffer that counts as added to its frozen weight.
"""
CHANGE = 'weight_change'


class Adapter(NamedTuple):
    """One adapted layer: the names of its tensors, and s in W + s B A."""

    a: str
    """``[rank, inputs]``."""
    b: str
    """``[outputs, rank]``."""
    change: str
    """``[outputs, inputs]``, whichever way the layer stores W. Only a model in the mode `merging` has it."""
    scale: float


def adapters_of(model: nn.Module) -> list[Adapter]:
    """The model's adapters, in the order of its layers.

    Example:
        >>> for a, b, _, scale in adapters_of(model):
        ...     change = scale * weights[b] @ weights[a]
    """
    return [
        Adapter(f'{name}.lora_A.{key}.weight', f'{name}.lora_B.{key}.weight', f'{name}.{CHANGE}', layer.scaling[key])
        for name, layer in lora_layers(model).items()
        for key in layer.lora_A
    ]


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if 'lora_A' in dict(x.named_children())}


def check_mode(mode: Any) -> str:
    if mode not in MODES:
        raise ConfigError(f'model.lora_mode: unknown mode {mode!r}; {suggest(mode, MODES)}')
    return mode


def set_mode(model: nn.Module, mode: str) -> None:
    """Prepare the adapters for an algorithm that treats A and B apart."""
    if not (layers := lora_layers(model)):
        raise ConfigError('model.lora: this algorithm trains adapters and the model has none; set model.lora=dict(r=8)')
    for name, layer in layers.items() if mode != 'plain' else ():
        a, _ = _only_adapter(name, layer, linear=mode == 'merging')
        if mode == 'frozen_a':
            a.requires_grad_(False)
        elif mode == 'merging':
            layer.register_buffer(CHANGE, a.weight.new_zeros(layer.out_features, layer.in_features))
            layer.register_forward_hook(add_change)


def require_factors(model: nn.Module) -> None:
    """Refuse adapters that are anything but one product B A on a linear layer."""
    for name, layer in lora_layers(model).items():
        _only_adapter(name, layer, linear=True)


def _only_adapter(name: str, layer: Any, linear: bool) -> tuple[Any, Any]:
    a, b = list(getattr(layer.lora_A, 'values', list)()), list(getattr(layer.lora_B, 'values', list)())
    if len(a) != 1 or (linear and not isinstance(a[0], nn.Linear)):
        kinds = 'linear layers' if linear else 'linear layers and convolutions'
        raise ConfigError(f'model.lora.targets: this algorithm needs one adapter each on {kinds}, which {name} is not')
    if getattr(layer, 'lora_variant', None) or b[0].bias is not None:
        raise ConfigError(f'model: this algorithm needs plain LoRA, and {name} has a variant such as DoRA, or a bias')
    return a[0], b[0]


def add_change(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook. Added to W itself, a small change would be lost to a base of 16 bits or fewer."""
    change = getattr(layer, CHANGE)
    return output if change is None else (output + F.linear(inputs[0].to(change.dtype), change)).to(output.dtype)


def drop_changes(model: nn.Module) -> None:
    """Take the buffers of the mode `merging` out of a model that will never need them."""
    for layer in lora_layers(model).values():
        setattr(layer, CHANGE, None)


def fresh_a(rank: int, like: Tensor) -> Tensor:
    """``[rank, inputs]``, drawn as for a new linear layer, from the CPU's global generator."""
    bound = 1 / math.sqrt(like.shape[1])
    return torch.empty(rank, like.shape[1]).uniform_(-bound, bound).to(like)


def set_rank(model: nn.Module, rank: int, same_alpha: bool = False) -> None:
    """Cut the adapters to a rank, or add new rows to A and zeros to B. s stays as it is, unless alpha is to."""
    for name, layer in lora_layers(model).items():
        (key,), (a, b) = layer.lora_A, (x.weight.detach() for x in _only_adapter(name, layer, linear=True))
        more, scale = max(0, rank - len(a)), layer.scaling[key] * (len(a) / rank if same_alpha else 1)
        set_factors(layer, torch.cat([a, fresh_a(more, a)])[:rank], F.pad(b, (0, more))[:, :rank], scale)


def set_factors(layer: Any, a: Tensor, b: Tensor, scale: float) -> None:
    (key,) = layer.lora_A
    for linear, value in ((layer.lora_A[key], a), (layer.lora_B[key], b)):
        linear.weight = nn.Parameter(value.clone(memory_format=torch.contiguous_format), linear.weight.requires_grad)
        linear.out_features, linear.in_features = value.shape
    layer.r[key], layer.lora_alpha[key], layer.scaling[key] = len(a), scale * len(a), scale


def factorize(b: Tensor, a: Tensor | None, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """U diag(sigma) and V^T of the product ``b a``, or of ``b`` alone, in float64.

    Singular values that are only rounding at that precision are left out. A row's largest entry in V^T is positive.
    """
    left, basis = off_mps(b).double(), None
    if a is not None:  # the decomposition then has only as many columns as the factors have rank
        basis, triangle = torch.linalg.qr(off_mps(a).double().T)
        left = left @ triangle.T
    u, sigma, rows = torch.linalg.svd(left, full_matrices=False)
    rows = rows if basis is None else rows @ basis.T
    rank = int((sigma > sigma[0] * max(1e-12, 8 * torch.finfo(precision).eps)).sum())
    signs = rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()
    return sent_to((u * sigma * signs.T)[:, :rank], b.device), sent_to((rows * signs)[:rank], b.device)
