"""Records the ATen calls that a local body makes on fake tensors.

This module and ``sizes.py`` hold every use of torch's tracing internals. Recording happens below autograd, so a
gradient taken in the body is recorded as the plain operators that compute it.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.overrides import TorchFunctionMode

from fling.core import sizes
from fling.core.convert import ESCAPED, infer_type
from fling.core.errors import CoreTypeError
from fling.core.kernel import Kernel, gradient_now
from fling.core.program import Node
from fling.core.stand_ins import STAND_INS, SYMBOLS
from fling.core.steps import Slot, Step, effects, flatten, without_dead_steps
from fling.core.tracing import current_scope, literal
from fling.core.types import TYPICAL_SIZE, StructType
from fling.utils.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    aten_op,
    disable_current_modes,
    enable_python_dispatcher,
    op_schema,
    patch_shape_config,
    tree_map_only,
)

aten = torch.ops.aten
_ITEM = aten_op('_local_scalar_dense.default')
_SAME_TENSOR = (aten.alias.default, aten.detach.default, aten.detach_.default, aten.lift_fresh.default)
_RESHAPED_IN_PLACE = ('aten.squeeze_.', 'aten.unsqueeze_.', 'aten.t_.', 'aten.transpose_.', 'aten.as_strided_.')
_DETACHING = (Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__, aten.detach.default)  # type: ignore[attr-defined]
_NEEDS_TWO = (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm)
_CONSTANTS = bool | int | float | complex | str | torch.dtype | torch.memory_format | None
UNTRACEABLE = 'use tensor operations such as `torch.where`, or an `eager_computation`'


@dataclasses.dataclass(eq=False)
class Source:
    """Where a traced tensor comes from: a node, or a slot of a kernel. Views of one tensor share ``family``."""

    fake: Any
    node: Node | None = None
    segment: 'Segment | None' = None
    slot: int = 0
    family: list['Source'] = dataclasses.field(default_factory=list)
    stale: bool = False

    def as_node(self) -> Node:
        return self.node if self.segment is None else self.segment.export(self.slot, self.fake)  # type: ignore[return-value]


class Segment:
    """A kernel under construction. Its outputs are whatever later code turns out to read."""

    def __init__(self, scope: Any) -> None:
        self.node = Node('kernel', (), None, StructType([]), scope, scope.where)
        self.imported: dict[Source, int] = {}
        self._inputs: dict[int, Node] = {}
        self._exports: dict[int, Node] = {}
        self._steps: list[Step] = []
        self._slots = 0
        self.working_bytes = 0

    def slot_of(self, source: Source) -> Slot:
        if source.segment is self:
            return Slot(source.slot)
        if source not in self.imported:
            self.imported[source], self._inputs[self._slots] = self._slots, source.as_node()
            self._slots += 1
        return Slot(self.imported[source])

    def emit(self, op: str, args: Any, kwargs: Any = None, outputs: int = 1) -> tuple[int, ...]:
        slots = tuple(range(self._slots, self._slots + outputs))
        self._slots += outputs
        self._steps.append(Step(op, tuple(args), kwargs or {}, slots, gradient_now()))
        return slots

    def export(self, slot: int, fake: Any) -> Node:
        if not isinstance(fake, Tensor):
            raise CoreTypeError('a number from `.item()` cannot be carried past a sequence operation; keep the tensor')
        if slot not in self._exports:
            self._exports[slot] = Node('select', [self.node], len(self._exports), infer_type(fake), self.node.scope)
        return self._exports[slot]

    def seal(self) -> None:
        """Complete the node: drop what is unused, and number the slots with the inputs first."""
        steps = without_dead_steps(self._steps, list(self._exports))
        used = {*self._exports, *(slot for step in steps for slot in step.reads)}
        inputs = {slot: node for slot, node in self._inputs.items() if slot in used}
        number = {slot: new for new, slot in enumerate([*inputs, *(slot for step in steps for slot in step.outputs)])}

        def renumbered(step: Step) -> Step:
            args, kwargs = tree_map_only(Slot, lambda slot: Slot(number[slot.index]), (step.args, step.kwargs))
            return Step(step.op, args, kwargs, tuple(number[slot] for slot in step.outputs), step.gradient)

        input_types: list[Any] = [node.type for node in inputs.values()]
        output_types: list[Any] = [node.type for node in self._exports.values()]
        outputs = [number[slot] for slot in self._exports]
        self.node.attribute = Kernel(
            input_types, list(map(renumbered, steps)), outputs, output_types, self.working_bytes
        )
        self.node.inputs, self.node.type = tuple(inputs.values()), StructType(output_types)


class Recorder:
    """The tensors and kernels of one local body. ``parent`` is the recorder of an enclosing local body."""

    def __init__(self, scope: Any, parent: 'Recorder | None') -> None:
        self.scope = scope
        self.parent = parent
        shape_env = None if parent else ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self.fake_mode: Any = (
            parent.fake_mode if parent else FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
        )
        self.sizes: sizes.Sizes = sizes.Sizes(self.fake_mode.shape_env, parent.sizes if parent else None)
        self.segments = [Segment(scope)]
        self.detaching = False
        self.refusal: CoreTypeError | None = None
        self._sources: dict[int, tuple[Tensor, Source]] = {}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.parent is None:
                log = logging.getLogger(FakeTensor.__module__)  # It logs each error that it also raises.
                stack.callback(log.setLevel, log.level)
                log.setLevel(logging.CRITICAL)
                # Size-oblivious reasoning keeps torch from assuming that a ``?`` is neither 0 nor 1.
                stack.enter_context(patch_shape_config(backed_size_oblivious=True))
                # Otherwise an LSTM could be recorded as a private oneDNN call. Real runs use oneDNN as they please.
                stack.callback(setattr, torch.backends.mkldnn, 'enabled', torch.backends.mkldnn.enabled)
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
                for context in (enable_python_dispatcher(), self.fake_mode, _Dispatch(), _Functions()):
                    stack.enter_context(context)
            stack.callback(self._restore_gradients)
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    yield
            except TypeError as error:  # In ``a + b``, torch swaps any TypeError for "unsupported operand".
                if self.refusal is None or isinstance(error, CoreTypeError):
                    raise
                raise self.refusal from None

    def _restore_gradients(self) -> None:
        for tensor, gradient in self._gradients:  # ``backward()`` in the body leaves fake ones on captured parameters.
            tensor.grad = gradient

    def cut(self) -> None:
        """End the current kernel, because something that is not tensor code comes next."""
        self.segments.append(Segment(self.scope))

    def placeholder(self, node: Any) -> Tensor:
        """A fake tensor that stands for a node, with a fresh symbol for each ``?``."""
        shape = [TYPICAL_SIZE if size is None else size for size in node.type.shape]
        dynamic = [DimDynamic.DYNAMIC if size is None else DimDynamic.STATIC for size in node.type.shape]
        with disable_current_modes():
            example = debug_unwrap(torch.empty(shape, dtype=node.type.dtype, device='cpu'))
            fake = self.fake_mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(dynamic_sizes=dynamic))
        self._bind(fake, Source(fake, node))
        return fake

    def _bind(self, tensor: Any, source: Source) -> None:
        self._sources[id(tensor)] = tensor, source
        if source not in source.family:
            source.family.append(source)
            self.sizes.learn(source)

    def _find(self, tensor: Tensor) -> Source | None:
        found = self._sources.get(id(tensor))
        if found is not None:
            return found[1]
        return self.parent._find(tensor) if self.parent else None

    def source(self, tensor: Tensor) -> Source:
        """The origin of a tensor in the body. A real one becomes a constant, copied now."""
        tensor = debug_unwrap(tensor)
        source = self._find(tensor)
        if source is None:
            if isinstance(tensor, FakeTensor):
                raise CoreTypeError(ESCAPED)
            with disable_current_modes():
                copy = debug_unwrap(tensor.detach().to('cpu', memory_format=torch.contiguous_format, copy=True))
                source = Source(self.fake_mode.from_tensor(copy, static_shapes=True), literal(infer_type(copy), copy))
            self._bind(tensor, source)
            if tensor.requires_grad and tensor.is_leaf:
                self._gradients.append((tensor, tensor.grad))
        if source.stale:
            raise CoreTypeError('a view taken before a sequence operation was written to after it; `.clone()` it first')
        return source

    def _argument(self, value: Any) -> Any:
        segment = self.segments[-1]
        if isinstance(value, Tensor):
            return segment.slot_of(self.source(value))
        if isinstance(value, SYMBOLS):
            return self.sizes.argument(value, segment)
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if not isinstance(value, _CONSTANTS):
            raise CoreTypeError(f'cannot record a {type(value).__name__}; for a generator, use `fling.core.execution`')
        return value

    def _note_write(self, tensor: Tensor) -> None:
        """Kernels copy the inputs that they change, so later readers must get this kernel's copy."""
        segment = self.segments[-1]
        outside = [source for source in self.source(tensor).family if source.segment is not segment]
        imported = [source for source in outside if source in segment.imported]
        for source in outside:
            owner = (source.segment.node if source.segment else source.node).scope  # type: ignore[union-attr]
            if owner is not None and owner.local and owner is not self.scope:
                raise CoreTypeError(
                    'a nested function changes a tensor of the enclosing body; return a new one instead'
                )
            if [source] == imported:
                source.segment, source.slot = segment, segment.imported[source]
            else:
                source.stale = True
        self.source(tensor)

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(func)
        if func.namespace in ('prim', 'profiler') or name.startswith(('aten.sym_', 'aten.is_')):
            return func(*args, **kwargs)
        known = self.source(args[0]) if func is _ITEM else None
        if known and known.segment is None and known.as_node().op == 'literal':
            with disable_current_modes():
                return known.as_node().attribute[1].item()
        fakes, fake_kwargs = tree_map_only(Tensor, self._as_fake, (args, kwargs))
        shape = args[0].shape if name.startswith('aten.squeeze') else ()
        # A convolution looks at the batch size only to pick a backend, which it does again when it really runs.
        with self.fake_mode.shape_env.suppress_guards() if 'convolution' in name else contextlib.nullcontext():
            result = func(*fakes, **fake_kwargs)
        if func in _SAME_TENSOR and not self.detaching:  # Autograd's own detaching must not cut later gradients.
            self._bind(result, self.source(args[0]))
            return result
        outputs = [] if result is None else list(flatten([result]))
        if name.startswith((*_RESHAPED_IN_PLACE, 'aten.detach_.')):
            name, outputs = name.replace('_.', '.'), [args[0]]
        elif torch.Tag.inplace_view in func.tags:
            raise CoreTypeError(f"cannot record {name}, which changes a tensor's size or storage; {UNTRACEABLE}")
        if name.startswith('aten.squeeze.'):  # A ``?`` stays, even when it turns out to be 1.
            axes = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size == 1]
            chosen = [axis % max(1, len(shape)) for axis in flatten(args[1:])] if args[1:] else axes
            name, args = 'aten.squeeze.dims', (args[0], [axis for axis in axes if axis in chosen])
        self._emit(name, func, args, kwargs, outputs)
        return result

    def _as_fake(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.source(tensor).fake

    def _emit(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]) -> None:
        segment = self.segments[-1]
        options = {key: value for key, value in kwargs.items() if key not in ('device', 'layout', 'pin_memory')}
        is_factory = not any(isinstance(item, Tensor) for item in flatten(args))
        if is_factory and any(item.name == 'dtype' and item.kwarg_only for item in op_schema(func).arguments):
            options['dtype'] = outputs[0].dtype  # The default dtype may be another one when the program runs.
        recorded = self._argument(args), {key: self._argument(value) for key, value in options.items()}
        written, base = effects(name, args, kwargs)
        for tensor in written:
            self._note_write(tensor)
        slots = segment.emit(name, *recorded, outputs=len(outputs))
        family = None if base is None else self.source(base).family
        for output, slot in zip(outputs, slots, strict=True):
            if output is not None and not (written and base is not None):
                self._bind(output, Source(output, None, segment, slot, family or []))
                if base is None and isinstance(output, Tensor):
                    segment.working_bytes += sum(infer_type(output).tensor_bytes)

    def finish(self) -> Node | None:
        """Complete the kernels. If the trace holds only for some sizes, the kernel that checks them."""
        checks = Segment(self.scope)
        has_checks = self.sizes.emit_checks(checks)
        for segment in (*self.segments, checks):
            segment.seal()
        return checks.node if has_checks else None


def _recorder() -> Recorder:
    return current_scope().recorder  # type: ignore[union-attr]


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _recorder().record(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Sees what the dispatcher cannot: which detaching and size tests are the user's, and writes to ``.data``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = _recorder()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            recorder._bind(debug_unwrap(args[0]), recorder.source(args[1]))
            return None
        recorder.detaching = func in _DETACHING
        try:
            with contextlib.nullcontext() if func in _NEEDS_TWO else recorder.sizes.inside_torch():
                result = STAND_INS[func](*args, **(kwargs or {})) if func in STAND_INS else NotImplemented
                return func(*args, **(kwargs or {})) if result is NotImplemented else result
        except CoreTypeError as error:
            recorder.refusal = error
            raise
        finally:
            recorder.detaching = False
