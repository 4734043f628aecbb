"""Which entries of a model's tensors belong to which hidden unit, found by following a forward pass.

Each convolution or linear layer makes a *group* of units. Groups that meet in a sum become one, and group 0 holds
whatever must stay whole: the model's inputs and outputs, and all that is tied to them.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fling.utils.errors import ConfigError
from fling.utils.weights import tensors_in

_CONVOLUTION = re.compile(r'conv(_transpose)?\dd')
_NORM = re.compile(r'(batch|instance|group)_norm|prelu')
_SPATIAL = re.compile(r'(adaptive_|fractional_)?(max|avg|lp)_pool\dd(_with_indices)?|interpolate')
_REDUCTION = re.compile(r'mean|sum|a?max|a?min|var|std|norm|logsumexp')
_REARRANGING = re.compile(r'(view|reshape|expand)(_as)?|(un)?(flatten|squeeze)|permute|transpose|movedim|getitem|flip')
_ENTRYWISE = re.compile(  # besides those that torch marks as pointwise
    r'(feature_)?(alpha_)?dropout(\dd)?|(leaky_|r)?relu6?|[cgs]?elu|silu|mish|hard(swish|sigmoid|tanh)|softplus|softsign'
    r'|log_?sigmoid|(log_)?softmax|normalize|clone|contiguous|detach|to|type(_as)?|float|double|pad|\w+_like|masked_fill'
    r'|[ri]?(add|sub|mul|div|truediv|pow)'
)


class UnitMap(NamedTuple):
    """For each position along one axis of a tensor: its group, and its unit within that group."""

    groups: np.ndarray
    units: np.ndarray


class Layer(NamedTuple):
    name: str
    kind: str

    def __str__(self) -> str:
        return f'{self.name} ({self.kind})' if self.name else f'the forward of {self.kind}'


class _UnitAxis(NamedTuple):
    """A tensor that has units along one axis, counted from the last."""

    axis: int
    unit_map: UnitMap


@dataclass
class _Opaque:
    """The model's input, or a tensor in which these groups' units can no longer be told apart, for that reason."""

    lost: dict[int, str]


@contextlib.contextmanager
def running_layers(model: nn.Module) -> Iterator[list[Layer]]:
    """Gives a list of the layers whose ``forward`` is running. After an error, the last one has raised it."""
    stack = [Layer('', type(model).__name__)]
    with contextlib.ExitStack() as hooks:
        for name, layer in list(model.named_modules())[1:]:
            label = Layer(name, type(layer).__name__)
            if isinstance(layer, torch.jit.ScriptModule):
                raise ConfigError(f'{label} is TorchScript, which cannot be cut')
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_, label=label: stack.append(label)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: stack.pop() and None))
        yield stack


class UnitTracer(TorchFunctionMode):
    """Call ``follow`` for each forward pass, and then ``unit_maps``. The tensors named in ``fixed`` stay whole."""

    def __init__(self, model: nn.Module, fixed: Collection[str]) -> None:
        super().__init__()
        self.sizes = [0]
        """The number of units in each group."""
        self.output_groups: dict[str, int] = {}
        """The group that each convolution's or linear layer's weight makes."""
        self.norm_inputs: dict[str, tuple[int, UnitMap]] = {}
        """For each norm and each depthwise convolution, the axis of its input that has units, and their map."""
        self._model, self._fixed, self._parents, self._real = model, frozenset(fixed), [0], {0}
        self._names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
        self._unit_maps: dict[str, dict[int, UnitMap]] = {}
        self._tags: dict[int, tuple[Tensor, _UnitAxis | _Opaque]] = {}
        self._refusals: dict[int, str] = {}
        self._read: set[int] = set()
        self._layers: list[Layer] = []

    def follow(self, forward: Callable[[nn.Module, Any], Any], inputs: Any) -> None:
        self._tags = {id(x): (x, _Opaque({})) for x in tensors_in(inputs)}
        with running_layers(self._model) as self._layers, torch.enable_grad(), self:
            output = forward(self._model, inputs)
        for tensor in tensors_in(output):
            self._keep_whole(tensor)

    def unit_maps(self) -> dict[str, dict[int, UnitMap]]:
        """For each tensor that can be cut, the ``UnitMap`` of each such axis. Units that nothing reads are outputs."""
        real = set(map(self._root, self._real)) & set(map(self._root, (*self._read, *self._refusals)))
        roots = np.array([root * (root in real) for root in map(self._root, range(len(self.sizes)))])
        for group, reason in self._refusals.items():
            if roots[group]:
                raise ConfigError(reason)
        self.output_groups = {name: int(roots[group]) for name, group in self.output_groups.items()}
        self.norm_inputs = {
            name: (axis, UnitMap(roots[x.groups], x.units)) for name, (axis, x) in self.norm_inputs.items()
        }
        found = {
            name: {axis: UnitMap(roots[x.groups], x.units) for axis, x in sorted(axes.items()) if roots[x.groups].any()}
            for name, axes in self._unit_maps.items()
        }
        return {name: axes for name, axes in found.items() if axes}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, '__name__', '').strip('_')
        result = function(*args, **kwargs)
        given, made = tensors_in((args, kwargs)), tensors_in(args[0] if name == 'setitem' else result)
        if given and made and not name.startswith('new_'):
            tag = self._rule(name, given, made[0], lambda x: function(x, *args[1:], **kwargs), args, kwargs)
            for tensor in made if tag is not None else ():
                if id(tensor) not in self._names:
                    self._tags[id(tensor)] = tensor, tag
        return result

    def _rule(self, name: str, given: list[Tensor], out: Tensor, again: Callable, args: Any, kwargs: Any) -> Any:
        x, own = given[0], [tensor for tensor in given[1:] if id(tensor) in self._names]
        if name in ('linear', 'embedding') or _CONVOLUTION.fullmatch(name):
            return self._layer(name, given, out)
        if _NORM.fullmatch(name) or name in ('layer_norm', 'rms_norm'):
            return self._norm(name, given, own)
        if name in ('cat', 'concat', 'concatenate'):
            return self._joined(given, out, kwargs.get('dim', kwargs.get('axis', args[1] if args[1:] else 0)))
        flow, reduces = self._tag(x), _REDUCTION.fullmatch(name) and len(given) == 1
        if not reduces and (_ENTRYWISE.fullmatch(name) or _is_pointwise(name)):
            if name != 'pad' or not isinstance(flow, _UnitAxis) or x.shape[flow.axis] == out.shape[flow.axis]:
                return self._entrywise(given[:1] if name in ('to', 'type_as') else given, out)
        elif not isinstance(flow, _UnitAxis):
            if _REARRANGING.fullmatch(name) and not isinstance(flow, _Opaque) and len(given) == 1:
                return None
        elif _SPATIAL.fullmatch(name):
            if flow.axis == 1 - x.dim() < -1:
                return flow
        elif reduces:
            return _reduced(flow, x, out, kwargs.get('dim', kwargs.get('axis', args[1] if args[1:] else None)))
        elif _REARRANGING.fullmatch(name) and (moved := _rearranged(flow, x, again)):
            return moved
        for tensor in given:
            if isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and self._names.get(id(tensor)) not in self._fixed:
                self._refuse(f'it uses {self._names.get(id(tensor), "a parameter")} in {name}')
        return self._opaque(given, f'{name} mixes or selects hidden units')

    def _layer(self, name: str, given: list[Tensor], out: Tensor) -> _UnitAxis | _Opaque | None:
        x, weight, *bias = given
        axis, (outer, inner) = -1 if 'conv' not in name else 1 - x.dim(), (0, 1)
        if any(id(tensor) not in self._names for tensor in given[1:]):
            if any(tensor.requires_grad for tensor in given[1:]):
                self._refuse('its weight is computed, as by a parametrization')
            return self._keep_whole(x)
        if name == 'embedding' or 'transpose' in name:
            outer, inner = inner, outer
        unit_map, count = None if name == 'embedding' else self._entering(x, axis), out.shape[axis]
        if 'conv' in name and weight.shape[inner] * weight.shape[outer] != x.shape[axis] * count:  # it has groups
            if weight.shape[1] > 1 or 'transpose' in name:
                if self._names[id(weight)] not in self._fixed:
                    self._refuse('its channels are in groups')
                return self._keep_whole(x)
            if unit_map is None:
                return self._keep_whole(x)
            self.norm_inputs[self._layers[-1].name] = axis, unit_map
            made = UnitMap(*(part.repeat(count // x.shape[axis]) for part in unit_map))
        else:
            if unit_map is not None:
                self._mark(weight, inner, unit_map)
                self._read.update(np.unique(unit_map.groups).tolist())
            made = self._new_group(count)
            self._real.add(group := int(made.groups[0]))
            if name != 'embedding':
                self.output_groups.setdefault(self._names[id(weight)], group)
        self._mark(weight, outer, made)
        for tensor in bias:
            self._mark(tensor, 0, made)
        return _UnitAxis(axis, made)

    def _norm(self, name: str, given: list[Tensor], own: list[Tensor]) -> Any:
        x, flow = given[0], self._tag(given[0])
        if not isinstance(flow, _UnitAxis):
            return flow
        if len(own) < len(given) - 1:
            self._refuse('its weight is computed, as by a parametrization')
        self.norm_inputs[self._layers[-1].name] = flow
        for tensor in own:
            axis = flow.axis if name in ('layer_norm', 'rms_norm') else flow.axis + x.dim() - 2
            if -tensor.dim() <= axis < 0 and tensor.shape[axis] > 1:
                self._mark(tensor, axis + tensor.dim(), flow.unit_map)
        return flow

    def _entrywise(self, given: list[Tensor], out: Tensor) -> Any:
        tags = [None if id(x) in self._names else self._tag(x) for x in given]
        flows = [tag for tag in tags if isinstance(tag, _UnitAxis)]
        if not flows:
            if any(tags):
                return self._opaque(given, 'it mixes hidden units')
            flows = [tag for tag in map(self._tag, given) if isinstance(tag, _UnitAxis)]
            if not flows:
                return None
        axis, unit_map = flows[0]
        if any(flow.axis != axis for flow in flows):
            return self._opaque(given, 'it combines hidden units along different axes')
        for x, tag in zip(given, tags, strict=True):
            if isinstance(tag, _Opaque):
                self._refusals |= tag.lost
            if x.dim() < -axis or x.shape[axis] == 1:
                continue
            if id(x) in self._names:
                self._mark(x, axis + x.dim(), unit_map)
            elif tag is not None:
                self._match(unit_map, tag.unit_map if isinstance(tag, _UnitAxis) else _whole(x.shape[axis]))
        return flows[0]

    def _joined(self, given: list[Tensor], out: Tensor, dim: int) -> Any:
        axis, tags = dim % out.dim() - out.dim(), list(map(self._tag, given))
        if not any(isinstance(tag, _UnitAxis) and tag.axis == axis for tag in tags):
            return self._entrywise(given, out)
        unit_maps = [self._entering(x, axis) or _whole(x.shape[axis]) for x in given]
        return _UnitAxis(axis, UnitMap(*map(np.concatenate, zip(*unit_maps, strict=True))))

    def _entering(self, x: Tensor, axis: int) -> UnitMap | None:
        """The units of a tensor that a layer reads along that axis."""
        tag = self._tag(x)
        if isinstance(tag, _UnitAxis) and tag.axis == axis:
            return tag.unit_map
        self._refusals |= self._opaque([x], 'it reads another axis than that of the hidden units').lost
        return None

    def _keep_whole(self, x: Tensor) -> _Opaque:
        """Nothing of ``x`` is cut, nor of what is computed from it alone."""
        for group in self._groups_in(self._tag(x)):
            self._unite(0, group)
        return _Opaque({})

    def _tag(self, x: Tensor) -> _UnitAxis | _Opaque | None:
        """A vector of the model's own, such as a gain, has a group that is cut only if it meets a layer's."""
        if id(x) not in self._tags and id(x) in self._names and 1 < x.numel() in x.shape:
            axis = x.shape.index(x.numel())
            self._mark(x, axis, unit_map := self._new_group(x.numel()))
            self._tags[id(x)] = x, _UnitAxis(axis - x.dim(), unit_map)
        return self._tags[id(x)][1] if id(x) in self._tags else None

    def _opaque(self, given: list[Tensor], cause: str) -> _Opaque:
        lost: dict[int, str] = {}
        for tag in map(self._tag, given):
            reason = f'{self._layers[-1]} cannot be cut: {cause}'
            lost |= tag.lost if isinstance(tag, _Opaque) else dict.fromkeys(self._groups_in(tag), reason)
        return _Opaque(lost)

    def _groups_in(self, tag: _UnitAxis | _Opaque | None) -> list[int]:
        return np.unique(tag.unit_map.groups).tolist() if isinstance(tag, _UnitAxis) else list(tag.lost if tag else ())

    def _new_group(self, count: int) -> UnitMap:
        if count == 1:
            return _whole(1)
        self._parents.append(len(self.sizes))
        self.sizes.append(count)
        return UnitMap(np.full(count, len(self.sizes) - 1), np.arange(count))

    def _mark(self, tensor: Tensor, axis: int, unit_map: UnitMap) -> None:
        name = self._names[id(tensor)]
        first = _whole(len(unit_map.units)) if name in self._fixed else unit_map
        self._match(self._unit_maps.setdefault(name, {}).setdefault(axis, first), unit_map)

    def _match(self, first: UnitMap, second: UnitMap) -> None:
        """The two must keep the same positions."""
        if len(first.units) != len(second.units):  # one is a single unit that is broadcast
            return
        for a, b in set(zip(first.groups.tolist(), second.groups.tolist(), strict=True)):
            both = (first.groups == a) & (second.groups == b)
            if a and b and (self.sizes[a] != self.sizes[b] or (first.units[both] != second.units[both]).any()):
                self._refuse('it adds up hidden units that do not match one to one')
            self._unite(a, b)

    def _root(self, group: int) -> int:
        while self._parents[group] != group:
            group = self._parents[group]
        return group

    def _unite(self, a: int, b: int) -> None:
        low, high = sorted((self._root(a), self._root(b)))
        self._parents[high] = low

    def _refuse(self, cause: str) -> NoReturn:
        raise ConfigError(f'{self._layers[-1]} cannot be cut: {cause}')


def _whole(count: int) -> UnitMap:
    return UnitMap(np.zeros(count, int), np.zeros(count, int))


def _is_pointwise(name: str) -> bool:
    operator: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = operator.overloads() if hasattr(operator, 'overloads') else ()
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in overloads)


def _reduced(flow: _UnitAxis, x: Tensor, out: Tensor, dims: Any) -> _UnitAxis | None:
    """A mean or the like over the units themselves is that over the units that are left."""
    if not out.dim():
        return None
    axes = [dim % x.dim() - x.dim() for dim in (dims if isinstance(dims, list | tuple) else [dims or 0])]
    if dims is None or flow.axis in axes:
        return None
    return (
        flow if out.dim() == x.dim() else _UnitAxis(flow.axis + sum(axis > flow.axis for axis in axes), flow.unit_map)
    )


def _rearranged(flow: _UnitAxis, x: Tensor, again: Callable[[Tensor], Tensor]) -> _UnitAxis | None:
    """Do the same to each entry's position. All positions must come out equally often, along one axis."""
    count = x.shape[flow.axis]
    if count == 1:
        return _UnitAxis(-1, flow.unit_map)
    positions = again(torch.arange(count, device=x.device).view(-1, *[1] * (-flow.axis - 1)).expand_as(x).contiguous())
    for axis in range(-positions.dim(), 0):
        rows = positions.movedim(axis, -1).reshape(-1, positions.shape[axis]).cpu().numpy()
        if (rows == rows[0]).all() and np.ptp(np.bincount(rows[0], minlength=count)) == 0:
            return _UnitAxis(axis, UnitMap(*(part[rows[0]] for part in flow.unit_map)))
    return None
