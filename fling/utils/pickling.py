"""The one pickler, for workers, spilled state and checkpoints.

Classes from a script or a notebook travel by value. Large objects that the other side already has (config, datasets,
the architecture) travel by name. A tensor travels as its own elements, so a row never drags its stack along.
Two tensors that are the same elements, as a parameter and its entry in ``state_dict()`` are, come back so; and so does
a view of a module's tensor. Tensors keep their hooks and attributes, but not their gradients or history.
"""

import functools
import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from fling.utils import recipes
from fling.utils.devices import sent_to
from fling.utils.origin import is_installed
from fling.utils.stored_names import PREFIX, find, stored_name
from fling.utils.streams import uses_mps

_CODE = (type, FunctionType)
_SCALARS = frozenset({int, float, str, bool, type(None)})
_BESIDE_BYTES = 2**16
ALIGNMENT = 64
"""torch's own alignment, in bytes. BLAS results can depend on it, so loaded tensors have it too."""


class Serialized(NamedTuple):
    """A pickle with its arrays beside it. They are not copies, so they must stay as they are until they are sent."""

    data: Any
    buffers: Sequence[Any] = ()


def _tensor(
    raw: np.ndarray,
    dtype: torch.dtype,
    shape: tuple,
    strides: tuple,
    cuda: bool | None,
    kind: type,
    requires_grad: bool,
    *,
    device: str | None = None,
) -> Tensor:
    """``cuda`` is ``None`` for a tensor that a run on a GPU kept on the host. ``device`` is the reading codec's."""
    raw = raw if raw.flags.writeable else raw.copy()
    data = torch.from_numpy(raw).view(dtype) if raw.size else torch.empty(0, dtype=dtype)
    if device is None:
        device = 'cuda' if cuda and torch.cuda.is_available() else 'mps' if cuda and uses_mps() else 'cpu'
    elif cuda is None or (not cuda and dtype == torch.uint8 and len(shape) == 1):  # such as a generator's state
        device = 'cpu'
    if device != 'cpu' and not (device == 'mps' and dtype is torch.float64):
        data = sent_to(data, device)
    elif data.data_ptr() % ALIGNMENT or len(data) == 1:  # an observer resizes those, and NumPy's memory cannot grow
        data = data.clone()
    return _view(data.as_strided(shape, strides), kind, requires_grad)


def _view(tensor: Tensor, kind: type, requires_grad: bool) -> Tensor:
    return recipes.as_kind(tensor, kind, requires_grad)


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _elements(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _GlobalsOf(NamedTuple):
    """Is loaded as the module's own ``__dict__``."""

    module: ModuleType

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return vars, (self.module,)


def _library_of(function: FunctionType) -> ModuleType | None:
    """The installed module whose globals it reads, which the other side can import."""
    name = function.__globals__.get('__name__', '__main__')
    module = sys.modules.get(name)
    by_value = name == '__main__' or name.partition('.')[0] in cloudpickle.list_registry_pickle_by_value()
    is_its = not by_value and getattr(module, '__dict__', None) is function.__globals__
    return module if is_its and is_installed(function.__globals__.get('__file__') or '') else None


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, known: Mapping[str, Any], buffer_callback: Any, device: str | None = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._names = {id(value): name for name, value in known.items() if value is not None}
        self._seen = {_elements(value): value for value in known.values() if type(value) is Tensor}
        self._cells: dict[int, tuple[CellType, CellType]] = {}
        self._views: recipes.Views | None = None
        self._sends = buffer_callback is not None
        self._on_host = False if device in (None, 'cpu') else None

    def persistent_id(self, value: Any) -> Any:
        """Long ``bytes``, such as a client's state, travel beside a pickle as arrays do."""
        if type(value) in _SCALARS:
            return None
        if type(value) is bytes and self._sends and len(value) >= _BESIDE_BYTES:
            return pickle.PickleBuffer(value)
        if isinstance(value, _CODE) and str(value.__module__).startswith('fling.') and id(value) not in self._names:
            return stored_name(value)
        return self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is OrderedDict and not vars(value):
            if not value:  # a module has a dozen, and their way is slow
                return OrderedDict, ()
            if all(type(key) is int and callable(hook) for key, hook in value.items()):
                return recipes.hook_table, (max(value),), None, None, iter(value.items())
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # such as torch.backends.mkldnn
        if type(value) is CodeType:  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is torch.jit.ScriptFunction:  # it comes back as a module, which is called the same way
            return recipes.load_script, (recipes.saved_script(value),)
        if recipe := recipes.indirect_recipe(value):
            return recipe
        if type(value) is weakref.ref and isinstance(value(), nn.Module | Tensor):
            return weakref.ref, (value(),)
        if isinstance(value, Tensor) and (recipe := self._tensor_recipe(value)):
            extras = value.is_leaf and recipes.extras_of(value)
            return recipes.with_state(recipe[0], recipe[1], extras, recipes.set_extras) if extras else recipe
        if isinstance(value, nn.Module):
            self._views = self._views or recipes.Views()
            return recipes.module_recipe(value) or NotImplemented
        if type(value) is FunctionType:
            return recipes.compiled_function_recipe(value) or self._function_recipe(value)
        return super().reducer_override(value)

    def _function_recipe(self, function: FunctionType) -> Any:
        """cloudpickle's, but functions that share a variable of their enclosing function go on sharing it.

        A library's inner function keeps the library's globals, not copies: transformers' hooks collect outputs there.
        """
        recipe = super().reducer_override(function)
        if recipe is NotImplemented:
            return recipe
        make, (code, scope, *arguments, _), (attributes, slots), *rest = recipe
        if library := _library_of(function):
            scope, slots = _GlobalsOf(library), slots | {'__globals__': {}}
        cells = tuple(self._cells.setdefault(id(cell), (cell, CellType()))[1] for cell in function.__closure__ or ())
        return make, (code, scope, *arguments, cells or None), (attributes, slots), *rest

    def _tensor_recipe(self, value: Tensor) -> recipes.Recipe | None:
        if not recipes.is_dense(value):
            resolves = type(value) is Tensor and (value.is_conj() or value.is_neg())
            return self._reduce_tensor(value.resolve_conj().resolve_neg()) if resolves else None
        if self._views and (view := self._views.recipe(value)):
            return view
        first = self._seen.setdefault(_elements(value), value)
        if first is not value and value.data_ptr():
            return _view, (first, type(value), _trains(value))
        return self._reduce_tensor(value)

    def _reduce_tensor(self, value: Tensor) -> tuple[Any, ...]:
        dense = value.detach().cpu()
        dense = dense if dense.is_contiguous() else dense.clone()  # closes gaps, and keeps channels-last
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        layout = (value.dtype, tuple(value.shape), dense.stride(), value.is_cuda or value.is_mps or self._on_host)
        return _tensor, (raw, *layout, type(value), _trains(value))


class _Copier(_Pickler):
    """Leaves tensors out of the pickle: it names copies of them, made on their own devices."""

    def __init__(self, file: Any, known: Mapping[str, Any]) -> None:
        super().__init__(file, known, None)
        self.copies: dict[int, Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        return id(value) if id(value) in self.copies else super().persistent_id(value)

    def _reduce_tensor(self, value: Tensor) -> tuple[Any, ...]:
        copy = value.detach().clone()
        self.copies[id(copy)] = copy
        return _view, (copy, type(value), _trains(value))


class _Unpickler(pickle.Unpickler):
    known: Mapping[Any, Any]

    find_moved: Callable[[str, str], Any] | None = None
    device: str | None = None

    def persistent_load(self, name: Any) -> Any:
        if type(name) not in (str, int):  # long bytes
            return bytes(name)
        return self.known[name] if name in self.known or not name.startswith(PREFIX) else self._placing(find(name))

    def find_class(self, module: str, name: str) -> Any:
        return self._placing((self.find_moved and self.find_moved(module, name)) or super().find_class(module, name))

    def _placing(self, found: Any) -> Any:
        return functools.partial(_tensor, device=self.device) if found is _tensor and self.device else found


class _KeepingClasses(_Unpickler):
    """Keeps the script's classes that this process has. cloudpickle would give them methods with frozen globals."""

    _live: set[int] | None = None

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not module.startswith('cloudpickle'):
            return found
        if self._live is None:
            self._live = set(map(id, cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.values()))
        live = self._live
        return (
            (lambda kind, state: kind if id(kind) in live else found(kind, state))
            if name == '_class_setstate'
            else found
        )


class Codec:
    """Pickles with the objects in ``known`` replaced by their names. A known tensor's elements are never written.

    ``device`` is where the run computes in this process. Tensors are loaded onto it, whichever device they were saved
    from, except those that a run on a GPU kept on the host. Without it, a GPU's tensors go to the thread's GPU.
    """

    def __init__(self, known: Mapping[str, Any] | None = None, device: str | None = None) -> None:
        self.known, self.device = dict(known or {}), device
        self.find_class: Callable[[str, str], Any] | None = None
        """For old pickles: from a module and a name to what is there now, if it has moved."""

    def knowing(self, more: Mapping[str, Any]) -> 'Codec':
        return Codec({**self.known, **more}, self.device)

    def dumps(self, value: Any) -> bytes:
        return b''.join(self._parts(value))

    def _parts(self, value: Any, buffer_callback: Any = None) -> list[Any]:
        """The pickle, among whose parts large arrays and ``bytes`` stand uncopied."""
        parts: list[Any] = []
        _Pickler(SimpleNamespace(write=parts.append), self.known, buffer_callback, self.device).dump(value)
        return parts

    def serialize(self, value: Any, least: int = _BESIDE_BYTES) -> Serialized:
        """As ``dumps``, but arrays of at least that many bytes stay outside the pickle."""
        buffers: list[memoryview] = []

        def is_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= least:
                buffers.append(raw)
            return raw.nbytes < least

        return Serialized(b''.join(self._parts(value, is_inside)), buffers)

    def copy(self, value: Any, instead: Mapping[str, Any] | None = None) -> Any:
        """What ``loads`` would make of ``dumps``, but no tensor leaves its device. ``instead`` redefines some names."""
        return self.knowing(instead or {}).joined(*self.split(value))

    def split(self, value: Any) -> tuple[bytes, dict[int, Tensor]]:
        """A pickle without the tensors, and copies of those on their own devices."""
        file = io.BytesIO()
        copier = _Copier(file, self.known)
        copier.dump(value)
        return file.getvalue(), copier.copies

    def joined(self, data: bytes, tensors: dict[int, Tensor]) -> Any:
        """The opposite of ``split``. The result holds these very tensors."""
        unpickler = _KeepingClasses(io.BytesIO(data))
        unpickler.known = ChainMap(tensors, self.known)  # type: ignore[arg-type]
        return unpickler.load()

    def pieces(self, value: Any) -> list[bytes]:
        """``dumps`` in parts, among which the large ``bytes`` of ``value`` stand uncopied."""
        return list(map(bytes, self._parts(value)))

    def loads(self, data: bytes | bytearray, buffers: Iterable[Any] | None = None, renew: bool = False) -> Any:
        """With ``renew``, classes that were pickled by value replace this process's copies of them."""
        unpickler = (_Unpickler if renew else _KeepingClasses)(io.BytesIO(data), buffers=buffers)
        unpickler.known, unpickler.find_moved, unpickler.device = self.known, self.find_class, self.device
        return unpickler.load()
