"""What a layer's units look for: their kernels, and the inputs that excite them most."""

import contextlib
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from fling.analysis.inspection.pictures import Normalization, Pictures, check_image_shape, normalizer, total_variation
from fling.engine.optimizers import local_optimizer
from fling.model.probing import channels_last, find_layer, frozen_copy, placed_for
from fling.utils.errors import ConfigError, DivergedError, suggest
from fling.utils.options import BaseOptions, Count, NonNegative, Positive, PositiveInt, check
from fling.utils.streams import torch_stream

DEFAULT_UNITS = 64
_UNITS_AT_ONCE = 64
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)
"""Other layers with three axes are taken to give ``[inputs, positions, units]``, as a transformer's do."""


class _Search(BaseOptions):
    steps: PositiveInt
    lr: Positive
    smoothness: NonNegative
    decay: NonNegative
    seed: Count


def _chosen(units: Sequence[int] | None, count: int, layer: str) -> list[int]:
    chosen = range(min(count, DEFAULT_UNITS)) if units is None else units
    if not (isinstance(chosen, Collection) and len(chosen) and all(unit in range(count) for unit in chosen)):
        raise ConfigError(f'units: {layer!r} has units 0 to {count - 1}; give a list of them, not {chosen!r:.80}')
    return [int(unit) for unit in chosen]


def conv_kernels(model: nn.Module, layer: str | None = None, units: Sequence[int] | None = None) -> Pictures:
    """The filters of a convolution, by default the first 64 of the first one.

    Each is scaled by its own largest magnitude, with zero at mid-grey, so that signs can be read off.

    Args:
        model: It is left unchanged.
        layer: The name of a ``Conv2d``.
        units: The output channels to show.

    Example:
        >>> conv_kernels(run.model()).plot('kernels.png')
    """
    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    if not convolutions:
        raise ConfigError('the model has no 2-D convolution whose kernels could be shown')
    layer = next(iter(convolutions)) if layer is None else layer
    if layer not in convolutions:
        raise ConfigError(f'layer: the model has no convolution {layer!r}; {suggest(layer, convolutions)}')
    chosen = _chosen(units, convolutions[layer].out_channels, layer)
    filters = convolutions[layer].weight.detach()[chosen].cpu()
    peaks = filters.abs().amax((1, 2, 3), keepdim=True).clamp_min(torch.finfo(filters.dtype).tiny)
    return Pictures(0.5 + filters / peaks / 2, [f'filter {unit}' for unit in chosen])


@torch.inference_mode(False)
def maximize_activation(
    model: nn.Module,
    layer: str,
    input_shape: Sequence[int],
    units: Sequence[int] | None = None,
    *,
    steps: int = 200,
    lr: float = 0.05,
    smoothness: float = 0.3,
    decay: float = 0.0,
    normalization: Normalization = None,
    seed: int = 0,
) -> Pictures:
    """For each of a layer's units, by default its first 64, an image in [0, 1] that excites it (Erhan et al., 2009).

    A unit is a channel, averaged over its positions, or one output of a linear layer; those of the head are the
    classes. The search is projected gradient ascent with Adam, from faint noise.

    Args:
        model: It is left unchanged.
        layer: A module's name.
        input_shape: ``[channels, height, width]``.
        units: The units' indices.
        steps: Of the search.
        lr: Adam's first learning rate, which falls to zero.
        smoothness: The weight of a total-variation penalty, relative to the size of the unit's own gradient.
        decay: Likewise for an L2 penalty, which darkens the pixels that matter little.
        normalization: The ``mean`` and ``std`` with which the model's inputs are normalised.
        seed: For the noise.

    Example:
        >>> maximize_activation(run.model(), 'fc', (1, 28, 28)).plot('classes.png')
    """
    check(_Search, dict(steps=steps, lr=lr, smoothness=smoothness, decay=decay, seed=seed), '')
    check_image_shape(input_shape)
    model = frozen_copy(model)
    blank = placed_for(model, torch.zeros(1, *input_shape))
    normalize, model = normalizer(blank, normalization), channels_last(model, blank.repeat(2, 1, 1, 1))
    probe = _Probe(model, layer, blank)
    chosen = _chosen(units, probe.activations(blank).shape[1], layer)
    found = []
    for start in range(0, len(chosen), _UNITS_AT_ONCE):
        some = chosen[start : start + _UNITS_AT_ONCE]
        noise = [torch.rand(*input_shape, generator=torch_stream(seed, 'activation', unit)) for unit in some]
        images = placed_for(model, 0.45 + torch.stack(noise) / 10).requires_grad_()
        own = torch.tensor(some, device=images.device)[:, None]
        optimizer = local_optimizer([images], 'adam', maximize=True, fused=True)
        for step in range(steps):
            (ascent,) = torch.autograd.grad(probe.activations(normalize(images)).gather(1, own).sum(), images)
            (roughness,) = torch.autograd.grad(total_variation(images), images)
            images.grad = _unit_length(ascent.contiguous()).sub_(_unit_length(roughness), alpha=smoothness)
            images.grad.sub_(images.detach(), alpha=decay / blank.numel() ** 0.5)
            optimizer.param_groups[0]['lr'] = lr * (1 - step / steps)
            optimizer.step()
            images.detach().clamp_(0, 1)
        found.append(images.detach().cpu())
        if found[-1].isnan().any():
            raise DivergedError(f'the gradient of {layer!r} holds NaN or infinity; check the weights')
    return Pictures(torch.cat(found), [f'unit {unit}' for unit in chosen])


class _Reached(Exception):
    """Ends a forward pass that has come far enough."""


class _Probe:
    """Runs a model up to the last call of one layer."""

    def __init__(self, model: nn.Module, layer: str, example: Tensor) -> None:
        self._model, self._module = model, find_layer(model, layer)
        calls: list[None] = []
        with self._module.register_forward_hook(lambda *_: calls.append(None)):
            model(example)
        if not calls:
            raise ConfigError(f'layer: the forward pass never calls {layer!r}; choose another')
        self._calls = len(calls)

    def activations(self, inputs: Tensor) -> Tensor:
        """``[inputs, units]``."""
        outputs = []

        def record(_: nn.Module, __: object, output: Tensor) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)
            if len(outputs) == self._calls:
                raise _Reached

        with self._module.register_forward_hook(record), contextlib.suppress(_Reached):
            self._model(inputs)
        output = outputs[-1]
        channels_first = isinstance(self._module, _CHANNELS_FIRST) or (
            output.dim() > 3 and not isinstance(self._module, nn.Linear | nn.LayerNorm)
        )
        by_unit = output if channels_first else output.movedim(-1, 1)
        return by_unit.mean(tuple(range(2, by_unit.dim()))) if by_unit.dim() > 2 else by_unit


def _unit_length(images: Tensor) -> Tensor:
    return nn.functional.normalize(images, dim=(1, 2, 3), eps=1e-30)  # type: ignore[arg-type]
