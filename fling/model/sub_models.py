"""Sub-models: a model with only some of each layer's hidden units."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fling.model.unit_tracing import UnitTracer, running_layers
from fling.utils.copying import copy_model
from fling.utils.errors import ConfigError, first_line
from fling.utils.weights import Weights, tensors_in

Forward = Callable[[nn.Module, Any], Any]
Place = dict[int, int | Tensor]
"""Where a tensor's part lies: for each axis that is cut, the number of its first positions, or a list of positions."""
Part = dict[str, Any]
"""A sub-model within a wider one, in a form that a step's context can hold."""


def kept_count(width: float, count: int) -> int:
    """ceil(width * count), without the rounding that makes 0.07 * 100 more than 7."""
    return max(1, math.ceil(Fraction(width).limit_denominator(10**6) * count))


def part_of(tensor: Tensor, place: Place) -> Tensor:
    for axis, kept in place.items():
        tensor = tensor.narrow(axis, 0, kept) if isinstance(kept, int) else tensor.index_select(axis, kept)
    return tensor


def add_at(total: Tensor, place: Place, part: Tensor | float) -> None:
    """Add to the entries that ``part_of`` takes."""
    index: list[Any] = [slice(None)] * total.dim()
    lists = [axis for axis, kept in place.items() if not isinstance(kept, int)]
    for axis, kept in place.items():
        index[axis] = slice(kept) if isinstance(kept, int) else kept[:, None] if axis in lists[:-1] else kept
    total[tuple(index)] += part


@contextlib.contextmanager
def narrowed(model: nn.Module, part: Part, buffers: Mapping[str, Tensor]) -> Iterator[None]:
    """For a while, the model computes with only a part of its parameters, and with these buffers in place of its own.

    Gradients reach the model's own parameters. An attribute of a layer hides its parameter or buffer of that name.
    """
    changes: list[tuple[nn.Module, str, Any]] = []
    for name, settings in part['settings'].items():
        changes += [(model.get_submodule(name), key, value) for key, value in settings.items()]
    for name, first in part['names'].items():
        if first in buffers or first in part['places']:
            path, _, key = name.rpartition('.')
            layer = model.get_submodule(path)
            value = buffers[first] if first in buffers else part_of(getattr(layer, key), part['places'][first])
            changes.append((layer, key, value))
    before = [(layer, key, vars(layer).get(key)) for layer, key, _ in changes]
    try:
        for layer, key, new in changes:
            vars(layer)[key] = new
        yield
    finally:
        for layer, key, old in before:
            if old is None:
                vars(layer).pop(key, None)
            else:
                vars(layer)[key] = old


class Units:
    """A model's hidden units, in groups: those of one layer, or of several whose outputs are added.

    Args:
        model: It is left as it is.
        forward: Calls a model on ``inputs``.
        inputs: A batch of at least two samples.
        fixed: Names of tensors that stay whole, with all units that they touch. Copies share such parameters.

    Raises:
        ConfigError: If a layer cannot be cut. The message names it.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> units = Units(model, nn.Module.__call__, torch.rand(2, 4))
        >>> units.cut(model.state_dict(), units.places(0.25))['2.weight'].shape
        torch.Size([2, 2])
    """

    def __init__(self, model: nn.Module, forward: Forward, inputs: Any, fixed: Collection[str] = ()) -> None:
        self._fixed = frozenset(fixed)
        twin = self._copy(model)
        tracer, self._device = UnitTracer(twin, fixed), next(model.parameters()).device
        for training in (False, True):
            twin.train(training)
            tracer.follow(forward, inputs)
        self._unit_maps = tracer.unit_maps()
        self.names = tuple(self._unit_maps)
        """The tensors that are cut."""
        groups = {
            int(x)
            for axes in self._unit_maps.values()
            for unit_map in axes.values()
            for x in np.unique(unit_map.groups)
        }
        self.sizes = {group: tracer.sizes[group] for group in sorted(groups - {0})}
        """The number of units in each group."""
        self.hidden_layers = tuple(name.rpartition('.')[0] for name, group in tracer.output_groups.items() if group)
        """The convolutions and linear layers whose outputs are cut."""
        self._model, self._norm_inputs, self._parts = model, tracer.norm_inputs, dict[tuple[float, float], Part]()
        first = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
        tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
        self._aliases = {name: first[id(x)] for name, x in tensors}
        if not self.sizes:
            raise ConfigError('the model has no hidden units to cut')

    def places(self, width: float, choose: Callable[[int, int, int], Any] | None = None) -> dict[str, Place]:
        """Where a sub-model's tensors lie in the model's.

        Args:
            width: The share of each group's units that it keeps, rounded up.
            choose: From (group, its size, the number to keep) to those units; by default the first ones.
        """
        masks = self._masks(width, choose)
        return {
            name: {axis: self._place(masks(x)) for axis, x in axes.items()} for name, axes in self._unit_maps.items()
        }

    def part(self, width: float, outer: float) -> Part:
        """For ``narrowed``: the first units of ``width``, within the sub-model of the first units of ``outer``."""
        if (width, outer) not in self._parts:  # the same object each time, so that a stack of clients holds it once
            ours, theirs = self._masks(width, None), self._masks(outer, None)
            places = {
                name: {axis: self._place(ours(x)[theirs(x)]) for axis, x in axes.items()}
                for name, axes in self._unit_maps.items()
                if width < outer
            }
            self._parts[width, outer] = {'names': self._aliases, 'places': places, 'settings': self._settings(width)}
        return self._parts[width, outer]

    def cut(self, weights: Mapping[str, Tensor], places: Mapping[str, Place]) -> Weights:
        """The parts of the model's ``weights`` that lie at these places."""
        return Weights((name, _packed(x, places[name]) if name in places else x) for name, x in weights.items())

    def _settings(self, width: float) -> dict[str, dict[str, Any]]:
        """By layer, the sizes that its forward pass reads from attributes."""
        masks, found = self._masks(width, None), dict[str, dict[str, Any]]()
        for name, (axis, unit_map) in self._norm_inputs.items():
            layer, count = self._model.get_submodule(name), int(masks(unit_map).sum())
            if isinstance(layer, nn.GroupNorm):
                one_each = layer.num_groups == layer.num_channels
                found[name] = {'num_groups': count if one_each else math.gcd(layer.num_groups, count)}
            elif getattr(layer, 'groups', 1) > 1:
                found[name] = {'groups': count}
            elif len(shape := list(getattr(layer, 'normalized_shape', ()))) >= -axis:
                shape[axis] = count
                found[name] = {'normalized_shape': tuple(shape)}
        return found

    def build(self, width: float, forward: Forward, inputs: Any) -> nn.Module:
        """A smaller copy of the model with its first units. It is tried on ``inputs``."""
        small, places = self._copy(model := self._model), self.places(width)
        for name, tensor in (*small.named_parameters(), *small.named_buffers()):
            if name in places:
                tensor.data = _packed(tensor.data, places[name])
        for name, settings in self._settings(width).items():
            vars(small.get_submodule(name)).update(settings)
        for layer in small.modules():
            _describe(layer)
        shapes = []
        for each in map(self._copy, (model, small)):
            with running_layers(each) as layers:
                try:
                    shapes.append([x.shape for x in tensors_in(forward(each.eval(), inputs))])
                except (RuntimeError, ValueError, AssertionError) as error:
                    raise ConfigError(
                        f'{layers[-1]} fails at width {width:g} ({first_line(error):.150}); a size that is '
                        'written into forward cannot be cut, so write x.flatten(1) for x.view(-1, 400)'
                    ) from None
        if shapes[0] != shapes[1]:
            raise ConfigError(f"at width {width:g} the model's output has another shape; is a size written into it?")
        return small

    def _copy(self, model: nn.Module) -> nn.Module:
        return copy_model(model, [(x, x.detach()) for name, x in model.named_parameters() if name in self._fixed])

    def _masks(self, width: float, choose: Callable[[int, int, int], Any] | None) -> Callable[[Any], np.ndarray]:
        """A function from a ``UnitMap`` to whether each of its positions is kept."""
        table = np.zeros((max(self.sizes) + 1, max(self.sizes.values())), bool)
        for group, size in self.sizes.items():
            count = kept_count(width, size)
            table[group, np.arange(count) if choose is None else choose(group, size, count)] = True
        table[0] = True
        return lambda unit_map: table[unit_map.groups, unit_map.units * (unit_map.groups > 0)]

    def _place(self, mask: np.ndarray) -> int | Tensor:
        kept = np.flatnonzero(mask)
        return len(kept) if kept[-1] == len(kept) - 1 else torch.from_numpy(kept).to(self._device)


def _packed(tensor: Tensor, place: Place) -> Tensor:
    """The part in memory of its own. ``contiguous`` would keep a view that has one row, with the whole's strides."""
    return part_of(tensor, place).clone(memory_format=torch.contiguous_format)


def _describe(layer: Any) -> None:
    """Have the sizes that one of torch's layers shows agree with its tensors."""
    own = dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))
    shape = own.get('weight', own.get('running_mean', torch.empty(()))).shape
    sizes = dict.fromkeys(('num_features', 'num_channels', 'num_parameters'), shape[0]) if len(shape) == 1 else {}
    if isinstance(layer, nn.Linear | nn.Embedding) and len(shape) == 2:
        sizes = {'out_features': shape[0], 'in_features': shape[1], 'embedding_dim': shape[1]}
    elif hasattr(layer, 'transposed') and len(shape) > 2:
        channels = shape[0], shape[1] * layer.groups
        sizes = dict(zip(('out_channels', 'in_channels')[:: -1 if layer.transposed else 1], channels, strict=True))
    vars(layer).update({name: size for name, size in sizes.items() if name in vars(layer)})
