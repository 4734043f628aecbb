"""How to rebuild the objects that torch's own pickling refuses, or strips of hooks.

A recipe is what ``__reduce__`` returns. The pickler and ``copy_model`` both follow these, so a copy made in this
process is the same as one sent to a worker. Stored clients name the functions of this file.
"""

import contextlib
import copy
import copyreg
import functools
import inspect
import io
import operator
import sys
import weakref
from collections import OrderedDict
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from fling.utils import torch_internals as internals
from fling.utils.torch_internals import CHILDREN, COMPILED_CALL, own_buffers, own_parameters

Recipe = tuple[Any, ...]

_CACHED: Any = type(functools.cache(len))
_INITIALIZED = weakref.WeakSet[type]()
_OWN_METHODS = '_methods_of_this_copy'


def with_state(function: Any, arguments: tuple, state: Any, setter: Any) -> Recipe:
    """The recipe ``setter(function(*arguments), state)``. The state may refer to the object itself."""
    return function, arguments, state, None, None, setter


def extras_of(tensor: Tensor) -> dict[str, Any]:
    """The gradient hooks and Python attributes of a tensor."""
    hooks = {name: table for name in internals.TENSOR_HOOK_TABLES if (table := getattr(tensor, name, None))}
    return hooks | vars(tensor)


def set_extras(tensor: Tensor, extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        setattr(tensor, name, value)


def as_kind(tensor: Tensor, kind: type, requires_grad: bool) -> Tensor:
    """A new leaf of this class on the same memory."""
    data = tensor.detach()
    if kind is nn.Parameter:
        return nn.Parameter(data, requires_grad)
    return (data if type(data) is kind else data.as_subclass(kind)).requires_grad_(requires_grad)


class Views:
    """Finds the tensors that are views of one seen earlier, such as ``self.transposed = self.weight.t()``."""

    def __init__(self) -> None:
        self._wholes: dict[tuple, Tensor] = {}

    def whole_of(self, tensor: Tensor) -> Tensor | None:
        """The earlier tensor that covers all of this one's storage, if there is one."""
        if not is_dense(tensor) or not tensor.numel():
            return None
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), tensor.dtype, tensor.device
        whole = self._wholes.get(key)
        if whole is None and tensor.nbytes == storage.nbytes() and tensor.is_contiguous():
            self._wholes[key] = tensor
        return None if whole is tensor else whole

    def recipe(self, tensor: Tensor) -> Recipe | None:
        whole = self.whole_of(tensor)
        if whole is None:
            return None
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _view_of, (whole, place, type(tensor), tensor.requires_grad, tensor.is_leaf)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is simply its elements in memory, unlike a sparse, quantized or lazily conjugated tensor."""
    return (
        (type(tensor) is Tensor or isinstance(tensor, nn.Parameter))
        and tensor.layout == torch.strided
        and not (nn.parameter.is_lazy(tensor) or tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _view_of(whole: Tensor, place: tuple, kind: type, requires_grad: bool, is_leaf: bool) -> Tensor:
    shape, strides, offset = place
    if not whole.is_contiguous():
        whole.data = whole.data.contiguous()
    with torch.enable_grad():
        view = whole.as_strided(shape, strides, whole.storage_offset() + offset)
    return as_kind(view, kind, requires_grad) if is_leaf else view


def hook_table(last_id: int) -> OrderedDict:
    """An empty table for hooks up to this id. A new process counts from 0, and would replace them with its own."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, last_id + 1)
    return OrderedDict()


def is_compiled(module: Any) -> bool:
    """Whether it is the wrapper that ``torch.compile`` puts around a module. Dynamo takes seconds to import."""
    return isinstance(module, getattr(sys.modules.get(internals.COMPILER_MODULE), 'OptimizedModule', ()))


def uncompiled(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """A context in which the model runs its Python. Compiled code would pass over a hook that was added later."""
    if internals.COMPILER_MODULE in sys.modules:
        for module in model.modules():
            if COMPILED_CALL in vars(module) or hasattr(
                getattr(module, 'forward', None), internals.UNCOMPILED_FUNCTION
            ):
                return torch.compiler.set_stance('force_eager')
    return contextlib.nullcontext()


def is_parametrized(module: nn.Module) -> bool:
    return 'parametrizations' in vars(module).get(CHILDREN, ()) and parametrize.is_parametrized(module)


def state_of(module: nn.Module) -> dict[str, Any]:
    """The module's ``__dict__``, less what ``torch.compile`` has bound to this very module."""
    state = vars(module)
    if COMPILED_CALL in state or is_compiled(module):
        dropped = (COMPILED_CALL, *(internals.MADE_BY_COMPILE if is_compiled(module) else ()))
        return {name: value for name, value in state.items() if name not in dropped}
    return state


def set_state(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state)


def set_methods(module: nn.Module, methods: dict[str, Any]) -> None:
    """Give the module a class of its own, with these methods."""
    base: Any = type(module)
    base = base.__base__ if _OWN_METHODS in vars(base) else base
    names = {'__module__': base.__module__, '__qualname__': base.__qualname__, _OWN_METHODS: methods}
    module.__class__ = type(base)(base.__name__, (base,), methods | names)


def _set_state_and_methods(module: nn.Module, both: tuple[dict[str, Any], dict[str, Any]]) -> None:
    set_state(module, both[0])
    set_methods(module, both[1])


def module_recipe(module: nn.Module) -> Recipe | None:
    """How to pickle a module, if its own way fails or loses something."""
    if isinstance(module, torch.jit.ScriptModule):
        return with_state(load_script, (saved_script(module),), script_state(module), set_script_state)
    if is_compiled(module):
        return compiled_recipe(module)
    if (methods := vars(type(module)).get(_OWN_METHODS)) is not None:
        base = type(module).__base__
        return with_state(object.__new__, (base,), (state_of(module), methods), _set_state_and_methods)
    return parametrized_recipe(module) if is_parametrized(module) else _transformer_recipe(module)


def _transformer_recipe(module: nn.Module) -> Recipe | None:
    library = sys.modules.get('transformers.modeling_utils')
    if not (library and isinstance(module, library.PreTrainedModel)):
        return None
    make, _, *rest = module.__reduce_ex__(4)
    return (_transformer, (type(module), module.config), *rest) if make is vars(copyreg)['__newobj__'] else None


def _transformer(kind: Any, config: Any) -> nn.Module:
    """An empty one. A class of transformers gives hidden states only in a process where it has been initialized."""
    if kind not in _INITIALIZED:
        base = sys.modules['transformers.modeling_utils'].PreTrainedModel
        base.__init__(kind.__new__(kind), copy.deepcopy(config))
        _INITIALIZED.add(kind)
    return kind.__new__(kind)


def parametrized_recipe(module: nn.Module) -> Recipe:
    """Each parametrized module has a class of its own, which changes when a parametrization is added or removed."""
    kind = parametrize.type_before_parametrizations(module)
    names = tuple(name for name, _ in module.get_submodule('parametrizations').named_children())
    return with_state(_parametrized, (kind, names), state_of(module), set_state)


def _parametrized(kind: Any, names: tuple[str, ...]) -> nn.Module:
    """An empty module of a new class that has a property for each of these tensors."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for name in names:
        module.register_buffer(name, torch.empty(0))
        parametrize.register_parametrization(module, name, nn.Identity(), unsafe=True)
    vars(module).clear()
    return module


def compiled_recipe(module: Any) -> Recipe:
    """torch's own recipe, with the hooks on the wrapper."""
    return with_state(
        type(module), (getattr(module, internals.UNCOMPILED_MODULE), module.dynamo_ctx), state_of(module), set_state
    )


def compiled_function_recipe(function: FunctionType) -> Recipe | None:
    """For the result of ``torch.compile(function)``, unless it can be imported by its name."""
    original = vars(function).get(internals.UNCOMPILED_FUNCTION)
    if original is None or function.__globals__.get('__name__') != internals.COMPILER_MODULE:
        return None
    with contextlib.suppress(KeyError, AttributeError):
        found = operator.attrgetter(function.__qualname__)(sys.modules[function.__module__])
        if found is function and function.__module__ != '__main__':
            return None
    settings = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get('self')
    return settings and (operator.call, (settings.cell_contents, original))


def is_compiler(value: Any) -> bool:
    """Whether it holds the settings of a ``torch.compile``. Copies share it, and with it the compiled code."""
    return type(value).__module__ == internals.COMPILER_MODULE and not isinstance(value, nn.Module)


def strip_export(module: fx.GraphModule) -> None:
    """Take from an exported module what cannot be pickled. Without its guards, a hook checks the inputs."""
    for node in module.graph.find_nodes(op='call_module'):
        if node.target == internals.EXPORT_GUARDS:
            module.graph.erase_node(node)
            module.delete_submodule(node.target)
    vars(module)[internals.FX_TRACER] = None
    module.recompile()


def referent(proxy: Any) -> Any:
    """The object behind a ``weakref.proxy``."""
    return proxy.__repr__.__self__


def indirect_recipe(value: Any) -> Recipe | None:
    """For a weak proxy, and for an ``lru_cache`` around a method or a closure, whose copy starts empty."""
    if type(value) in weakref.ProxyTypes:
        return weakref.proxy, (referent(value),)
    if type(value) is _CACHED and (inspect.ismethod(value.__wrapped__) or '<locals>' in value.__qualname__):
        return _cached, (value.__wrapped__, value.cache_parameters())
    return None


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def script_state(module: torch.jit.ScriptModule) -> dict[tuple[str, str], Any]:
    """The tensors of a TorchScript module and of those inside it, by (path, name)."""
    return {
        (path, name): tensor
        for path, part in module.named_modules()
        for table in (own_parameters(part), own_buffers(part))
        for name, tensor in table.items()
        if tensor is not None
    }


def set_script_state(module: torch.jit.ScriptModule, state: dict[tuple[str, str], Any]) -> None:
    parts = dict(module.named_modules())
    for (path, name), value in state.items():
        setattr(parts[path], name, value)


def saved_script(module: Any) -> bytes:
    try:
        return module.save_to_buffer()
    except RuntimeError as error:  # such as for a call of Python under torch.jit.ignore
        raise TypeError(f'TorchScript cannot save this module: {str(error).strip():.200}') from None


def load_script(data: bytes) -> torch.jit.ScriptModule:
    return torch.jit.load(io.BytesIO(data))
