"""Copies of models that are independent of the original and compute the same.

``copy.deepcopy`` falls short of that. Its copy of a lambda still calls the original's layers. It drops the hooks and
attributes of parameters, refuses the tensors that pruning leaves, and copies a whole client to copy one of its methods.
"""

import contextlib
import copy
import copyreg
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from fling.utils import recipes
from fling.utils.errors import FlingError
from fling.utils.reach import ATOMS, CALLABLES, Outsider, held_by, parts_of, reachable
from fling.utils.streams import generators_kept
from fling.utils.torch_internals import own_buffers, own_parameters

Model = TypeVar('Model', bound=nn.Module)
_TABLES = frozenset({OrderedDict, dict, set})


class NotCopyable(FlingError):
    """A model holds something that cannot be copied."""


def copy_model(model: Model, values: Iterable[tuple[Tensor, Tensor]] = ()) -> Model:
    """An independent copy. For each (tensor of the model, value) in ``values``, the copy takes over that value."""
    return _Copier(model, values).run()


def holding(value: Tensor, like: Tensor) -> Tensor:
    """``value`` as a tensor of the other's class, which takes a gradient if that does."""
    plain = type(like) is Tensor and not like.requires_grad
    return value if plain else recipes.as_kind(value, type(like), like.requires_grad)


def closures_of(kind: type) -> dict[str, FunctionType]:
    """The methods of a class that use variables of a function in which it was defined."""
    local = (base for base in reversed(kind.__mro__) if '<locals>' in base.__qualname__)
    methods = {name: x for base in local for name, x in vars(base).items() if type(x) is FunctionType}
    return {name: x for name, x in methods.items() if name != '__init__' and {*x.__code__.co_freevars} - {'__class__'}}


class _Copier:
    def __init__(self, model: nn.Module, values: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._model = model
        self._memo: dict[int, Any] = {}
        self._kept: list[Any] = []  # an id in the memo must not pass to another object
        self._given: list[Tensor] = []
        for tensor, value in values:
            self._memo[id(tensor)] = holding(value, tensor)
            self._given.append(tensor)

    def run(self) -> Any:
        if len({tensor.data_ptr() for tensor in self._given if not tensor.is_sparse}) < len(self._given):
            self._share_memory()
        twin = self.copy(self._model)
        for tensor in self._given:
            self._copy_extras(tensor, self._memo[id(tensor)])
        return twin

    def _share_memory(self) -> None:
        """Keep a tie that was made as ``a.data = b.data``."""
        for tensor in self._given:
            if recipe := self._views.recipe(tensor):
                self._memo[id(tensor)] = recipe[0](*map(self.copy, recipe[1]))

    @functools.cached_property
    def _parts(self) -> dict[int, Any]:
        return parts_of(self._model)

    @functools.cached_property
    def _views(self) -> recipes.Views:
        views = recipes.Views()
        for tensor in self._given:
            views.whole_of(tensor)
        return views

    def copy(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)]
        if kind in _TABLES and not value and not getattr(value, '__dict__', None):  # A module has a dozen of these.
            return self._note(value, kind())
        if kind in (dict, OrderedDict) and not getattr(value, '__dict__', None):
            return self._fill(self._note(value, kind()), value)
        if kind is tuple:
            items = tuple(map(self.copy, value))
            return self._memo.get(id(value), items)  # An item may have led back to it.
        if recipe := recipes.indirect_recipe(value):
            return self._follow(value, *recipe) if self._reaches_model(recipe[1]) else value
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, CALLABLES):
            return self._callable(value)
        return value if isinstance(value, Outsider) or recipes.is_compiler(value) else self._by_own_rules(value)

    def _note(self, value: Any, twin: Any) -> Any:
        self._kept.append(value)
        return self._memo.setdefault(id(value), twin)

    def _fill(self, target: dict, source: dict) -> dict:
        for key, x in source.items():
            target[key if type(key) is str else self.copy(key)] = x if type(x) in ATOMS else self.copy(x)
        return target

    def _module(self, module: Any) -> Any:
        if isinstance(module, torch.jit.ScriptModule):
            return self._script(module)
        if recipes.is_compiled(module):
            return self._follow(module, *recipes.compiled_recipe(module))
        if recipes.is_parametrized(module):
            return self._follow(module, *recipes.parametrized_recipe(module))
        kind: Any = type(module)
        known = len(self._memo)
        try:
            twin = self._note(module, kind.__new__(kind))
            self._fill(vars(twin), recipes.state_of(module))
        except NotCopyable:  # its own way of being copied may leave that attribute out
            while len(self._memo) > known:
                self._memo.popitem()
            return self._install_tensors(module, self._by_own_rules(module))
        if isinstance(state := object.__getstate__(module), tuple):  # It has slots.
            _set_attributes(twin, (None, self.copy(state[1])))
        if methods := {name: x for name, x in closures_of(kind).items() if self._reaches_model(x)}:
            recipes.set_methods(twin, self.copy(methods))
        if isinstance(module, fx.GraphModule):
            twin.graph = twin.graph  # writes ``forward`` into the class that each of these modules has to itself
        return twin

    def _install_tensors(self, module: nn.Module, twin: nn.Module) -> nn.Module:
        """A module's own ``__deepcopy__`` may have made new tensors in place of ours."""
        for path, part in module.named_modules():
            target = twin.get_submodule(path)
            self._fill(own_parameters(target), own_parameters(part))
            self._fill(own_buffers(target), own_buffers(part))
        return twin

    def _script(self, module: torch.jit.ScriptModule) -> Any:
        with torch.no_grad():
            twin = copy.deepcopy(module)
        for ours, theirs in zip(module.modules(), twin.modules(), strict=False):
            self._note(ours, theirs)
        recipes.set_script_state(twin, self.copy(recipes.script_state(module)))
        return twin

    def _tensor(self, tensor: Tensor) -> Tensor:
        if recipe := self._views.recipe(tensor):
            twin = self._follow(tensor, *recipe)
        elif nn.parameter.is_lazy(tensor):
            kind: Any = type(tensor)
            twin = self._note(tensor, kind(tensor.requires_grad, tensor.device, tensor.dtype))
        else:
            trains = tensor.requires_grad and tensor.is_leaf
            twin = self._note(tensor, recipes.as_kind(tensor.detach().clone(), type(tensor), trains))
        if tensor.is_leaf:
            self._copy_extras(tensor, twin)
        return twin

    def _copy_extras(self, tensor: Tensor, twin: Tensor) -> None:
        if extras := recipes.extras_of(tensor):
            recipes.set_extras(twin, self.copy(extras))

    def _reaches_model(self, value: Any) -> bool:
        return id(value) in self._memo or any(id(x) in self._parts for x in reachable(value, ()))

    def _rebound(self, value: Any) -> Any:
        """What a function holds is copied only if it leads to a part of the model."""
        return self.copy(value) if self._reaches_model(value) else value

    def _callable(self, value: Any) -> Any:
        if isinstance(value, weakref.ref):
            target = value()
            return weakref.ref(self.copy(target)) if id(target) in self._memo or id(target) in self._parts else value
        if isinstance(value, MethodType | BuiltinMethodType):
            return self._method(value)
        if not (isinstance(value, CellType) or any(held_by(value))) or not self._reaches_model(value):
            return value
        if isinstance(value, CellType):
            return self._cells([value], lambda cells: cells[0])
        return self._cells(value.__closure__ or (), functools.partial(self._function, value))

    def _method(self, method: Any) -> Any:
        owner = method.__self__
        if not (owner is None or isinstance(owner, Outsider)):
            if id(owner) in self._memo or id(owner) in self._parts:
                owner = self.copy(owner)
            elif isinstance(owner, nn.Module | Tensor | list | dict | tuple):
                owner = self._rebound(owner)
        if type(method) is MethodType:
            return self._note(method, MethodType(self.copy(method.__func__), owner))
        return method if owner is method.__self__ else getattr(owner, method.__name__)

    def _cells(self, cells: Iterable[CellType], make: Callable[[list[CellType]], Any]) -> Any:
        """Make something of copies of closure cells. They are filled afterwards, as they may lead back to it."""
        new = [cell for cell in cells if id(cell) not in self._memo and self._reaches_model(cell)]
        for cell in new:
            self._note(cell, CellType())
        made = make([self._memo.get(id(cell), cell) for cell in cells])
        for cell in new:
            self._memo[id(cell)].cell_contents = self.copy(cell.cell_contents)
        return made

    def _function(self, function: Any, cells: list[CellType]) -> Any:
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(cells) or None)
        self._note(function, twin)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(twin, name, getattr(function, name))
        twin.__defaults__ = function.__defaults__ and tuple(map(self._rebound, function.__defaults__))
        twin.__kwdefaults__ = {name: self._rebound(x) for name, x in (function.__kwdefaults__ or {}).items()} or None
        vars(twin).update({name: self._rebound(x) for name, x in vars(function).items()})
        return twin

    def _by_own_rules(self, value: Any) -> Any:
        """As ``deepcopy`` would copy it, but what it holds is copied by our rules."""
        kind = type(value)
        guard = generators_kept if isinstance(value, nn.Module) else contextlib.nullcontext
        try:
            with guard():
                if hasattr(kind, '__deepcopy__'):
                    return self._by_deepcopy(value)
                reduce = copyreg.dispatch_table.get(kind)
                recipe = reduce(value) if reduce else value.__reduce_ex__(4)
                return value if isinstance(recipe, str) else self._follow(value, *recipe)
        except TypeError as error:
            raise NotCopyable(
                f'model: each client needs a copy of it, but it holds a {kind.__name__} that cannot be copied '
                f'({error}); keep that outside the model, or leave it out in __getstate__'
            ) from error

    def _by_deepcopy(self, value: Any) -> Any:
        """Its ``__deepcopy__`` finds our copies of the functions that it holds in the memo."""
        held = () if isinstance(value, fx.Graph) else reachable(value, CALLABLES)
        for function in [x for x in held if type(x) in (FunctionType, MethodType)]:
            self._note(function, self.copy(function))
        return self._memo[id(value)] if id(value) in self._memo else self._note(value, value.__deepcopy__(self._memo))

    def _follow(
        self,
        value: Any,
        function: Any,
        arguments: tuple,
        state: Any = None,
        items: Any = None,
        pairs: Any = None,
        setter: Any = None,
    ) -> Any:
        """Carry out a recipe, in the sense of ``__reduce__``, on copies of its ingredients."""
        twin = self._note(value, function(*map(self.copy, arguments)))
        if state is not None:
            (setter or getattr(type(twin), '__setstate__', _set_attributes))(twin, self.copy(state))
        for item in items or ():
            twin.append(self.copy(item))
        for key, item in pairs or ():
            twin[self.copy(key)] = self.copy(item)
        return twin


def _set_attributes(target: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)
