"""Copies and compares simple models in a few passes over flat lists, where a walk through their objects is slow.

A model is simple if it is a tree of layers that hold only their parameters, buffers and constants. Any other is left to
``copy_model`` and ``Comparison``, which define what these must give.
"""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fling.utils import recipes
from fling.utils.copying import closures_of, holding
from fling.utils.reach import ATOMS
from fling.utils.torch_internals import CHILDREN, TENSOR_HOOK_TABLES, missing, own_buffers, own_parameters, storage_id

_CONTAINERS = frozenset({dict, OrderedDict, set, list})
_FORM = operator.attrgetter('shape', 'dtype', 'device', 'layout', 'requires_grad', 'is_leaf')
_EXTRAS = operator.attrgetter('__dict__', 'is_nested', *TENSOR_HOOK_TABLES)
_STATE = operator.attrgetter('__dict__')
_chain = itertools.chain.from_iterable


class Parts(NamedTuple):
    """What a simple model consists of."""

    blueprint: 'Blueprint'
    layers: list[nn.Module]
    """Parents come before their children."""
    containers: list[Any]
    """The dicts, sets and lists among the layers' attributes."""
    tensors: dict[str, Tensor]


class NotSimple(Exception):
    """The model can have no blueprint."""


class Blueprint:
    """All of a simple model but its mode and the values of its tensors, which are ``named``. It holds no part of it."""

    def __init__(self, model: nn.Module, named: Mapping[str, Tensor]) -> None:
        self._count = sum(1 for _ in model.modules())
        layers = self._layers_of(model)
        if missing() or len(layers) != self._count or not all(map(_is_simple, layers)):
            raise NotSimple
        states = list(map(_STATE, layers))
        self._keys, values = list(_chain(states)), list(_chain(map(dict.values, states)))
        self._is_container = [type(x) in _CONTAINERS for x in values]
        pairs = zip(self._keys, self._is_container, strict=True)
        self._is_constant = [key != 'training' and not is_container for key, is_container in pairs]
        self._outline = _outline(layers, states, values)
        containers = list(itertools.compress(values, self._is_container))
        self._lengths, self._is_table = (
            list(map(len, containers)),
            [bool(x) and isinstance(x, dict) for x in containers],
        )
        self._constants, members = self._constants_in(values, containers), self._members_of(containers)
        self._kinds = list(map(type, members))
        places = {id(x): place for place, x in enumerate(members) if isinstance(x, Tensor)}
        if places.keys() != set(map(id, named.values())) or len(places) != sum(isinstance(x, Tensor) for x in members):
            raise NotSimple
        self._places = {name: places[id(x)] for name, x in named.items()}
        if not all(map(recipes.is_dense, named.values())):
            raise NotSimple
        self._forms = list(map(_FORM, named.values()))
        if self.parts_of(model) is None:
            raise NotSimple

    def _layers_of(self, model: nn.Module) -> list[Any]:
        """It stops soon after the expected number, since a model may contain itself."""
        layers = [model]
        for layer in itertools.islice(layers, self._count):
            layers += getattr(layer, '__dict__', {}).get(CHILDREN, {}).values()
        return layers

    def _constants_in(self, values: Iterable[Any], containers: Iterable[Any]) -> list[Any]:
        """With the items of lists, and the names in the tables of parameters, buffers and children."""
        return [*itertools.compress(values, self._is_constant), *_chain(filter(None, containers))]

    def _members_of(self, containers: Iterable[Any]) -> list[Any]:
        return list(_chain([table.values() for table in itertools.compress(containers, self._is_table)]))

    def parts_of(self, model: nn.Module) -> Parts | None:
        """``None`` unless the model is built to this blueprint, and has no ties."""
        layers = self._layers_of(model)
        if list(map(type, layers)) != self._outline[0]:
            return None
        states = list(map(_STATE, layers))
        values = list(_chain(map(dict.values, states)))
        if _outline(layers, states, values) != self._outline or list(_chain(states)) != self._keys:
            return None
        containers = list(itertools.compress(values, self._is_container))
        if list(map(len, containers)) != self._lengths or len(set(map(id, containers))) < len(containers):
            return None
        constants = self._constants_in(values, containers)
        if not (all(map(operator.is_, constants, self._constants)) or all(map(_same, constants, self._constants))):
            return None
        members = self._members_of(containers)
        if list(map(type, members)) != self._kinds:
            return None
        tensors = {name: members[place] for name, place in self._places.items()}
        return Parts(self, layers, containers, tensors) if self._are_as_drawn(list(tensors.values())) else None

    def _are_as_drawn(self, tensors: Sequence[Tensor]) -> bool:
        if any(_chain(map(_EXTRAS, tensors))) or any(map(Tensor.is_neg, tensors)) or any(map(Tensor.is_conj, tensors)):
            return False
        alike = list(map(_FORM, tensors)) == self._forms and all(map(Tensor.is_contiguous, tensors))
        return alike and len(set(map(storage_id, tensors))) == len(tensors)


def built_like(parts: Parts, values: Iterable[tuple[Tensor, Tensor]]) -> Any:
    """As ``copy_model`` of the model that has these parts, with a value for each of its tensors."""
    twins: dict[int, Any] = {id(x): type(x).__new__(type(x)) for x in parts.layers}
    twins |= {id(x): holding(value, x) for x, value in values}
    for layer in parts.layers:
        state = vars(twins[id(layer)])
        state.update(vars(layer))
        for key, x in vars(layer).items():
            if type(x) in _CONTAINERS:
                state[key] = copy = x.copy() if x else type(x)()
                if x and type(x) is not list:
                    copy.update({name: twins[id(member)] for name, member in x.items() if member is not None})
    return twins[id(parts.layers[0])]


def _outline(layers: Sequence[nn.Module], states: Sequence[dict[str, Any]], values: Sequence[Any]) -> list[list[Any]]:
    return [list(map(type, layers)), list(map(len, states)), list(map(type, values))]


def _is_simple(layer: Any) -> bool:
    if not isinstance(layer, nn.Module) or isinstance(layer, torch.jit.ScriptModule | fx.GraphModule):
        return False
    if recipes.is_parametrized(layer) or recipes.state_of(layer) is not vars(layer) or closures_of(type(layer)):
        return False
    if any(vars(base).get('__slots__') for base in type(layer).__mro__):
        return False
    tables = set(map(id, (own_parameters(layer), own_buffers(layer), vars(layer).get(CHILDREN))))
    for x in vars(layer).values():
        if type(x) not in _CONTAINERS:
            simple = _is_constant(x)
        else:
            simple = not x or id(x) in tables or (type(x) is list and all(map(_is_constant, x)))
        if not simple or (type(x) is OrderedDict and vars(x)):
            return False
    return True


def _same(ours: Any, theirs: Any) -> bool:
    """Unpickling makes constants anew."""
    if ours is theirs or type(ours) is not type(theirs) or not _is_constant(ours):
        return ours is theirs
    return ours == theirs and (type(ours) is frozenset or repr(ours) == repr(theirs))


def _is_constant(x: Any) -> bool:
    """Whether copies of a model can share it."""
    if type(x) in (tuple, frozenset):
        return all(map(_is_constant, x))
    if type(x) is FunctionType:  # such as an activation
        return not (x.__closure__ or x.__kwdefaults__ or vars(x)) and _is_constant(x.__defaults__)
    return type(x) in ATOMS or isinstance(x, type) or (type(x) is BuiltinFunctionType and x.__self__ is None)
