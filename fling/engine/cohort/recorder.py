"""Turns the operators that real tensors pass through into a ``Graph``.

Tensors are told apart by memory and geometry rather than by identity, since autograd hands back saved tensors as new
objects. A write gives its memory a new value, and the other views of that memory are read from it anew. Whatever does
not depend on an input or on a random draw is not recorded: it enters the graph as a constant.

A value has no layout, so a copy is no node. Each node keeps the strides that its arguments had instead.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tag, Tensor, nn

from fling.engine.backends.cpu.tape import ALLOCATIONS
from fling.engine.cohort.graph import Graph, Node, OnCopies, Value, flat_results, is_random, schema_of, substitute
from fling.engine.cohort.memory import Geometry, copy_with_strides, fills_memory, length_of, read_window, write_window
from fling.engine.cohort.rules import aten, is_stacked
from fling.engine.plan import Unsupported
from fling.engine.trees import Path
from fling.utils.streams import global_generator
from fling.utils.torch_internals import TorchDispatchMode, op_schema, storage_id, without_function_modes
from fling.utils.weights import tensors_in

_REAL_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}
_READ_MEMORY = {'as_strided_copy', 'as_strided_scatter', '_reshape_alias_copy', 'set', 'resize', 'resize_as'}
"""Their results depend on more of a memory than the entries of the tensor that they are given."""
_UNTAGGED_DYNAMIC_SHAPES = {'_pack_padded_sequence', 'histogramdd'}


def unmodelled(tensor: Tensor) -> str | None:
    """Why a graph cannot describe ``tensor``, if it cannot: its values have just a shape, a real type and a device."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return getattr(type(tensor), 'refused_as', f'a tensor of the subclass {type(tensor).__name__}')
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 'a sparse, nested or oneDNN tensor'
    if tensor.dtype not in _REAL_TYPES:
        kind = 'complex' if tensor.is_complex() else 'quantized' if tensor.is_quantized else tensor.dtype
        return f'a {kind} tensor'
    if tensor.is_neg():
        return 'a tensor whose negative bit is set'
    if any(getattr(tensor, 'names', ())):  # torch 2.14 has no named tensors
        return 'a named tensor'
    if not tensor.data_ptr() and tensor.numel() and not tensor.is_meta:
        return 'a tensor of zeros that has no memory'
    return None


def unrecordable(op: Any, given: Sequence[Any], varies: Callable[[Tensor], bool]) -> str | None:
    """Why an ATen operator cannot be replayed on other values. ``given`` holds all of its arguments."""
    schema, name = schema_of(op), op.overloadpacket.__name__
    if Tag.data_dependent_output in schema.tags:
        return "the step turns a tensor into a Python value, as .item() and 'if tensor:' do"
    if op is aten.index.Tensor:
        dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) and varies(i) for i in given[1])
    else:
        dynamic = Tag.dynamic_output_shape in schema.tags or name in _UNTAGGED_DYNAMIC_SHAPES
    if dynamic:
        return f'the step calls {op}, whose result has a shape that depends on the data, as with a boolean mask'
    if any(isinstance(arg, torch.Generator) for arg in given):
        return 'the step draws from a generator of its own'
    if name.removesuffix('_') in _READ_MEMORY:
        return f'the step calls {op}, which works on the memory behind a tensor'
    if 'running_mean' in schema.names and not (schema.written or 'backward' in name or name == 'native_batch_norm'):
        return f'the step calls {op}, which may write to its arguments without declaring it'
    return None


_READS_SHAPE_ONLY = ALLOCATIONS | {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full),
    aten.is_same_size,
}
_DRAWS_LIKE = {aten.rand_like, aten.randn_like, aten.randint_like}
_SAME_VALUE = {aten.detach.default, aten.alias.default, aten.clone.default}
_FILLS = {aten.zero_.default, aten.fill_.Scalar}
_COPIES = {aten.copy_.default, aten.fill_.Tensor}
_STRIDED = {aten.as_strided.default, aten.as_strided_.default}
_SEPARATE_PARTS = {aten.unsafe_split.Tensor: aten.split.Tensor}


@dataclass
class _Memory:
    length: int
    whole: Geometry
    views: dict[Geometry, Value]
    """The current value of ``whole``, and of the views taken since the last write."""


@functools.cache
def _functional_twin(op: Any) -> Any:
    """``add`` for ``add_``, if there is such an operator with the same arguments, and it is stacked."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix('_'), None)
    if packet is None or packet is op.overloadpacket or schema_of(op).written != (0,):
        return None
    kinds = [(argument.name, str(argument.type)) for argument in op_schema(op).arguments]
    for twin in (getattr(packet, overload) for overload in packet.overloads()):
        if [(argument.name, str(argument.type)) for argument in op_schema(twin).arguments] == kinds:
            return twin if is_stacked(twin) else None
    return None


def _has_layouts(tensor: Tensor) -> bool:
    """Whether its entries could lie otherwise in memory. Those of a number, or of a whole vector, cannot."""
    return bool(unmodelled(tensor)) or sum(size > 1 for size in tensor.shape) > 1 or not fills_memory(tensor)


class Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.graph = Graph()
        self.refusal: Unsupported | None = None
        """Kept in case the recorded code catches the exception."""
        self.operands: list[int] = []
        """The ``id`` of each tensor that an operator has been given, in order."""
        self.busy = False
        self.draws_in_memory_order = False
        """Whether other layouts would give a random operator's numbers to other entries. Dropout is exempt."""
        self._memories: dict[int, _Memory] = {}
        self._made_here: set[int] = set()
        self._alive: list[Any] = []  # so that no address is used twice
        self.device = device
        self._rng_state = np.empty(0)

    def __enter__(self) -> 'Recorder':
        self._rng_state = self._generator_state()
        return super().__enter__()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Around work that is no part of the step."""
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Unsupported(reason)
        raise self.refusal

    def check_rng(self) -> None:
        """A replay makes the recorded draws one after another, so nothing else may move the generator."""
        if not np.array_equal(self._generator_state(), self._rng_state):
            self.refuse("the step seeds or rewinds torch's generator")

    def _generator_state(self) -> np.ndarray:
        with self.aside():
            return global_generator(self.device).get_state().numpy()

    def add_input(self, path: Path, example: Tensor) -> Tensor:
        """A copy of ``example``, with its strides, which represents each client's tensor at ``path``."""
        with self.aside():
            self.admit(example)
            tensor = copy_with_strides(example.detach(), example.stride())
            self.graph.inputs[path] = self._bind(tensor, self._value_like(tensor))
        return tensor

    def admit(self, tensor: Tensor) -> None:
        """Refuse a tensor of a kind that a graph cannot describe."""
        if kind := unmodelled(tensor):
            self.refuse(f'the step uses {kind}')

    def varies(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` depends on an input or on a random draw."""
        with self.aside():
            return tensor.layout is torch.strided and storage_id(tensor) in self._memories

    def owns(self, tensor: Tensor) -> bool:
        """Whether nothing outside the step can see a write to ``tensor``. Memory that NumPy holds is not resizable."""
        with self.aside():
            key = storage_id(tensor)
            return key in self._memories or key in self._made_here and tensor.untyped_storage().resizable()

    def value_of(self, tensor: Tensor) -> Value:
        with self.aside():
            self._admit_operand(tensor)
            return self._value_of(tensor)

    def _admit_operand(self, tensor: Tensor) -> None:
        self.admit(tensor)
        if tensor.requires_grad and not (storage_id(tensor) in self._memories or storage_id(tensor) in self._made_here):
            self.refuse("the step uses a tensor that requires a gradient and is not one of the model's parameters")

    def _value_of(self, tensor: Tensor) -> Value:
        memory = self._memories.get(storage_id(tensor))
        if memory is None:
            return self._constant(tensor)
        window = Geometry.of(tensor)
        if window not in memory.views:
            whole, layout = memory.views[memory.whole], memory.whole
            if window.dtype != layout.dtype:
                self.refuse('the step reads one memory as two types')
            if tensor.numel() == math.prod(layout.shape) and window.is_packed(True) and layout.is_packed(True):
                memory.views[window] = self._emit(aten.view.default, (whole, window.shape), tensor)
            else:
                memory.views[window] = self._emit(read_window, (whole, memory.length, layout, window), tensor)
        return memory.views[window]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.busy:
            return op(*args, **(kwargs or {}))
        with self.aside(), without_function_modes():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace != 'aten':
            self.refuse(f"the step calls {op}, which is not one of ATen's operators and may do anything")
        schema, packet = schema_of(op), op.overloadpacket
        given = [*args, *map(kwargs.get, schema.names[len(args) :], schema.defaults[len(args) :])]
        tensors = tensors_in(given)
        self.operands += map(id, tensors)
        if is_random(op) and any(map(_has_layouts, positional := tensors_in(args))):
            self.draws_in_memory_order |= op is not aten.bernoulli_.float or not positional[0].is_contiguous()
        if packet in _READS_SHAPE_ONLY and not schema.written:
            return self._run_unrecorded(op, args, kwargs, [])
        for tensor in tensors:
            self._admit_operand(tensor)
        written = tensors_in([given[index] for index in schema.written])
        if op is aten.native_batch_norm.default and given[5]:
            written = tensors_in(given[3:5])  # its schema does not say so
        if not all(map(self.owns, written)):
            self.refuse('the step writes to a tensor that is neither in the state dict nor in the context')
        if not is_random(op) and not any(storage_id(tensor) in self._memories for tensor in tensors):
            return self._run_unrecorded(op, args, kwargs, tensors)
        if reason := unrecordable(op, given, self.varies):
            self.refuse(reason)
        if packet in _DRAWS_LIKE and not written:
            given[0] = tensors[0] = torch.zeros_like(given[0])
        strides = tuple([tensor.stride() for tensor in tensors])
        node = Node(op, substitute(given, Tensor, self._value_of), (), strides)
        if Tag.inplace_view not in schema.tags:
            for tensor in written:
                self._prepare_write(tensor, tensors)
        twin = _functional_twin(op) if written else None
        if twin is not None:  # It may give another type: ``lt`` returns booleans, and ``lt_`` keeps its argument's.
            node = node._replace(op=twin, outs=(self._value_like(self._run(twin, args, kwargs)),))
        result = self._draw(op, args, kwargs) if is_random(op) else self._run(op, args, kwargs)
        if op in _SEPARATE_PARTS:  # autograd treats the parts as unrelated tensors, and so may we
            node, result = node._replace(op=_SEPARATE_PARTS[op]), [part.clone() for part in result]
        self._record(op, node, written, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An error may be due to this client's values, so a step that catches it cannot stand for other clients."""
        try:
            return op(*args, **kwargs)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.refusal = self.refusal or Unsupported(f'the step raised {type(error).__name__}: {error}')
            raise

    def _draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.check_rng()
        result = self._run(op, args, kwargs)
        if flat_results(result)[0].device.type != self.device.type:
            self.refuse('the step draws random numbers on another device')
        self._rng_state = self._generator_state()
        return result

    def _run_unrecorded(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        result = op(*args, **kwargs)
        borrowed = set() if op is aten.lift_fresh.default else set(map(storage_id, tensors))
        for tensor in tensors_in(result):
            self.admit(tensor)
            if storage_id(tensor) not in borrowed:
                self._made_here.add(storage_id(tensor))
                self._alive.append(tensor.untyped_storage())
        return result.zero_() if op.overloadpacket in ALLOCATIONS else result

    def _prepare_write(self, tensor: Tensor, operands: list[Tensor]) -> None:
        """A replay reads all operands before it writes. torch does not, so the two agree only without overlap."""
        key, window = storage_id(tensor), Geometry.of(tensor)
        neighbours = {Geometry.of(other) for other in operands if storage_id(other) == key} - {window}
        whole = self._memories[key].whole if key in self._memories else window
        if window.may_overlap_itself() or whole.may_overlap_itself() or any(map(window.overlaps, neighbours)):
            self.refuse('the step writes to a tensor whose entries overlap each other or those of another operand')
        if window.dtype != whole.dtype:
            self.refuse('the step writes to one memory as two types')
        if key not in self._memories and not fills_memory(tensor):
            around = tensor.as_strided((length_of(tensor),), (1,), 0)
            self._bind(around, self._constant(around))

    def _record(self, op: Any, node: Node, written: list[Tensor], result: Any) -> None:
        """``node`` has its result already if it holds the functional twin of ``op``."""
        if op in _SAME_VALUE:
            self._bind(result, node.args[0])
        elif op in _STRIDED:  # read from the memory when it is needed
            memory = self._memories[storage_id(result)]
            if not memory.whole.is_packed(False) or math.prod(memory.whole.shape) != memory.length:
                self.refuse('the step calls as_strided on a tensor that does not fill its memory')
        elif Tag.inplace_view in schema_of(op).tags:
            if not node.outs:
                self.refuse(f'the step calls {op}, which changes the memory of a tensor')
            self._bind(result, self._append(node))
        elif op in _FILLS:
            self._write(result, self._constant(result))
        elif op in _COPIES:
            converted = self._converted(node.args[1], result)
            self._write(result, self._emit(aten.expand.default, (converted, tuple(result.shape), False), result))
        elif written and op is not aten.native_batch_norm.default:
            self._record_write(op, node, written, flat_results(result))
        else:
            results = flat_results(result)
            if not all(leaf is None or isinstance(leaf, Tensor) for leaf in results):
                self.refuse(f'the step calls {op}, which returns something other than tensors')
            for tensor in tensors_in(results):
                self.admit(tensor)
            outs = tuple(None if tensor is None else self._bind(tensor, self._value_like(tensor)) for tensor in results)
            statistics = tuple(map(self._value_like, written))
            self.graph.nodes.append(node._replace(outs=outs + statistics))
            for tensor, value in zip(written, statistics, strict=True):
                self._write(tensor, value)

    def _record_write(self, op: Any, node: Node, written: list[Tensor], results: list[Any]) -> None:
        if any(result is not None and all(result is not tensor for tensor in written) for result in results):
            self.refuse(f'the step calls {op}, which both writes to its arguments and returns new tensors')
        before = [node.args[index] for index in schema_of(op).written]
        if any(type(old) is Value and old.shape != new.shape for old, new in zip(before, written, strict=False)):
            self.refuse(f'the step calls {op}, which resizes its output')
        if node.outs:
            self._write(written[0], self._converted(self._append(node), written[0]))
            return
        outs = tuple(map(self._value_like, written))
        self.graph.nodes.append(node._replace(op=OnCopies(op), outs=outs))
        for tensor, value in zip(written, outs, strict=True):
            self._write(tensor, value)

    def _converted(self, source: Value, like: Tensor) -> Value:
        if (source.dtype, source.device) == (like.dtype, like.device):
            return source
        converted = self.graph.new_value(source.shape, like.dtype, like.device)
        return self._append(Node(Tensor.to, (source, like.device, like.dtype), (converted,)))

    def _write(self, tensor: Tensor, value: Value) -> None:
        key, window, length = storage_id(tensor), Geometry.of(tensor), length_of(tensor)
        self._alive.append(tensor.untyped_storage())
        if fills_memory(tensor):
            self._memories[key] = _Memory(length, window, {window: value})
            return
        memory = self._memories[key]
        before = memory.views[memory.whole]
        after = self.graph.new_value(before.shape, before.dtype, before.device)
        self.graph.nodes.append(Node(write_window, (before, length, memory.whole, window, value), (after,)))
        memory.views = {memory.whole: after, window: value}

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        key, geometry = storage_id(tensor), Geometry.of(tensor)
        if key not in self._memories:
            self._memories[key] = _Memory(length_of(tensor), geometry, {})
            self._alive.append(tensor.untyped_storage())
        self._memories[key].views.setdefault(geometry, value)
        return value

    def _append(self, node: Node) -> Value:
        self.graph.nodes.append(node)
        assert node.outs[0] is not None
        return node.outs[0]

    def _emit(self, op: Any, args: tuple[Any, ...], like: Tensor) -> Value:
        return self._append(Node(op, args, (self._value_like(like),)))

    def _constant(self, tensor: Tensor) -> Value:
        value = self._value_like(tensor)
        self.graph.constants[value] = tensor.detach().clone()
        return value

    def _value_like(self, tensor: Tensor) -> Value:
        return self.graph.new_value(tensor.shape, tensor.dtype, tensor.device)
