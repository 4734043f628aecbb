"""Every private name of torch that fling uses. A release of torch may rename any of them.

Importing this module never fails. ``missing`` lists what this torch lacks; a run then uses the plain engine. What the
plain engine needs too has a slower replacement here. Anything else that is missing raises an error when it is called.
"""

import contextlib
import functools
import importlib
import operator
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fling.utils.errors import FlingError

_MISSING: list[str] = []


def missing() -> tuple[str, ...]:
    """The private names that the fast engines need and this torch lacks."""
    return tuple(_MISSING)


def _lacking(path: str) -> FlingError:
    return FlingError(f'torch {torch.__version__} has no {path}, which this version of fling needs here')


def _report(path: str) -> Any:
    """Note that a name is missing. The result can be a base class or a key in a table, but refuses to be called."""

    def refuse(*_: Any, **__: Any) -> None:
        raise _lacking(path)

    if path not in _MISSING:
        _MISSING.append(path)
    return type('Missing', (), {'__new__': refuse})


def _resolve(path: str) -> Any:
    """``module:attribute.attribute``."""
    module, _, attributes = path.partition(':')
    return operator.attrgetter(attributes)(importlib.import_module(module))


def _find(path: str, replacement: Any = None) -> Any:
    try:
        return _resolve(path)
    except (ImportError, AttributeError):
        refusing = _report(path.replace(':', '.'))
        return refusing if replacement is None else replacement


def _reader(example: Any, name: str, replacement: Any = None) -> Callable[[Any], Any]:
    """A function that reads this attribute of objects like ``example``."""
    if hasattr(example, name):
        return operator.attrgetter(name)
    refusing = _report(f'{type(example).__name__}.{name}')
    return replacement or refusing


# Operators.


def aten_op(name: str) -> Any:
    """An ATen operator whose name is private, such as ``'_softmax.default'``. One that is missing equals no other."""
    return _find(f'torch:ops.aten.{name}')


def _onednn_op(name: str) -> Any:
    return _find(f'torch:ops.mkldnn.{name}') if torch.backends.mkldnn.is_available() else None


def _one_by_one(method: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    """A ``foreach`` operator as a loop."""

    def each(tensors: Sequence[Tensor], others: Any, **keywords: Any) -> list[Tensor]:
        others = others if isinstance(others, Sequence) else [others] * len(tensors)
        return [method(tensor, other, **keywords) for tensor, other in zip(tensors, others, strict=True)]

    return each


def _norms(tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


foreach_add_ = _find('torch:_foreach_add_', _one_by_one(Tensor.add_))
foreach_copy_ = _find('torch:_foreach_copy_', _one_by_one(Tensor.copy_))
foreach_div_ = _find('torch:_foreach_div_', _one_by_one(Tensor.div_))
foreach_sub = _find('torch:_foreach_sub', _one_by_one(Tensor.sub))
foreach_norm = _find('torch:_foreach_norm', _norms)
fused_sgd_ = _find('torch:_fused_sgd_')
fused_adam_ = _find('torch:_fused_adam_')
fused_adamw_ = _find('torch:_fused_adamw_')

onednn_linear = _onednn_op('_linear_pointwise.default')

log_api_usage = getattr(torch._C, '_log_api_usage_once', None)
"""torchvision's functions call it, and nothing here does."""
assertion = getattr(torch, '_assert', None)
"""Models that are written to be traced call it, and nothing here does."""
OpOverload = _find('torch:_ops.OpOverload')
op_schema = _reader(torch.ops.aten.add.Tensor, '_schema')
op_function = _reader(torch.ops.aten.add.Tensor, '_op')
"""The compiled function behind an operator, which is quicker to call than the operator."""
has_kernel_for_key = _find('torch:_C._dispatch_has_kernel_for_dispatch_key')

add_batch_dim = _find('torch:_C._functorch._add_batch_dim')
remove_batch_dim = _find('torch:_C._functorch._remove_batch_dim')
enter_vmap = _find('torch:_C._functorch._vmap_increment_nesting')
leave_vmap = _find('torch:_C._functorch._vmap_decrement_nesting')

library_path = _find('torch:_C.__file__')
"""The shared library through which torch's OpenMP can be found."""
set_cudnn_enabled = _find('torch:_C._set_cudnn_enabled', functools.partial(setattr, torch.backends.cudnn, 'enabled'))

_pop_transform = _find('torch:_C._functorch.pop_dynamic_layer_stack')
_push_transform = _find('torch:_C._functorch.push_dynamic_layer_stack')


class TorchDispatchMode(_find('torch.utils._python_dispatch:TorchDispatchMode')):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To hide the mode from torch's compiler, torch would import that, which takes seconds.


class Vmap:
    """``torch.vmap`` over ``size`` rows as a block, which a function can step out of. Each row has its own draws."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __enter__(self) -> 'Vmap':
        self._level = enter_vmap(self._size, 'different')
        return self

    def __exit__(self, *_: Any) -> None:
        leave_vmap()

    def row(self, rows: Tensor) -> Tensor:
        return add_batch_dim(rows, 0, self._level)

    def rows(self, row: Tensor) -> Tensor:
        return remove_batch_dim(row, self._level, self._size, 0)

    def outside(self, function: Callable[[Tensor], Tensor], row: Tensor) -> Tensor:
        """Call a function on all the rows, as ordinary tensors."""
        if _functorch_level() != self._level:
            raise RuntimeError('the step has a torch.func transform of its own')
        rows, transform = self.rows(row), _pop_transform()
        try:
            result = function(rows)
        finally:
            _push_transform(transform)
        return self.row(result)


# Tensors.


def _checksum(tensor: Tensor) -> int:
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().flatten()
    return zlib.crc32(values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)


with torch.inference_mode(False):
    _TENSOR = torch.empty(0, device='cpu')
_UNKNOWN_HOOKS = {-1: 'hooks that cannot be listed'}

version_of = _reader(_TENSOR, '_version', _checksum)
"""A number that changes when the tensor is written to."""
_storage_address = _reader(_TENSOR.untyped_storage(), '_cdata')
_storage_users = _find('torch:_C._storage_Use_Count')
TENSOR_HOOK_TABLES = '_backward_hooks', '_post_accumulate_grad_hooks'
_TENSOR_HOOKS = [_reader(_TENSOR, name, lambda _: _UNKNOWN_HOOKS) for name in TENSOR_HOOK_TABLES]


def storage_id(tensor: Tensor) -> int:
    """The same for all tensors that share a storage, even an empty one."""
    return _storage_address(tensor.untyped_storage())


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor may hold the same storage."""
    storage = tensor.untyped_storage()
    try:
        return _storage_users(_storage_address(storage)) > 2  # the tensor, and the object above
    except FlingError:
        return True


def tensor_hooks(tensor: Tensor) -> tuple[Any, ...]:
    """Its gradient hooks, then its post-accumulate hooks. If they cannot be listed, the result is not empty."""
    return tuple(hook for table in _TENSOR_HOOKS for hook in (table(tensor) or {}).values())


# Modules and optimizers.

_MODULE = nn.Module()
CHILDREN, COMPILED_CALL = '_modules', '_compiled_call_impl'
"""Keys of a module's ``__dict__``. Only a module whose ``compile`` has been called has the last."""
_reader(_MODULE, CHILDREN)
_reader(_MODULE, COMPILED_CALL)
plain_call = _reader(_MODULE, '_call_impl')
"""Gives what calling a module does unless it has a ``COMPILED_CALL``."""

own_parameters = _reader(
    _MODULE, '_parameters', lambda module: dict(module.named_parameters(recurse=False, remove_duplicate=False))
)
own_buffers = _reader(
    _MODULE, '_buffers', lambda module: dict(module.named_buffers(recurse=False, remove_duplicate=False))
)
"""These two give a module's own tables, whose values may be ``None``. Their replacements give copies."""
forward_pre_hooks, forward_hooks, backward_pre_hooks, backward_hooks = (
    _reader(_MODULE, f'_{name}_hooks', lambda _: _UNKNOWN_HOOKS)
    for name in ('forward_pre', 'forward', 'backward_pre', 'backward')
)
"""Each gives one of a module's tables of hooks. If the hooks cannot be listed, the table is not empty."""


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook of the module's own may run in its forward or backward pass."""
    return bool(
        forward_hooks(module) or forward_pre_hooks(module) or backward_hooks(module) or backward_pre_hooks(module)
    )


BatchNorm = _find(
    'torch.nn.modules.batchnorm:_BatchNorm', nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
)
InstanceNorm = _find(
    'torch.nn.modules.instancenorm:_InstanceNorm', nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d
)
"""For ``isinstance``."""

_OPTIMIZER_HOOKS: list[Mapping[int, Any]] = [
    _find(f'torch.optim.optimizer:_global_optimizer_{when}_hooks', _UNKNOWN_HOOKS) for when in ('pre', 'post')
]


def is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler may see its steps."""
    own = vars(optimizer).get
    hooks = own('_optimizer_step_pre_hooks', True), own('_optimizer_step_post_hooks', True), *_OPTIMIZER_HOOKS
    return any(hooks) or is_profiling()


# Compiled, traced and exported models. Probing these would import the compiler, and only such models need them.

COMPILER_MODULE, PYTREE_MODULE = 'torch._dynamo.eval_frame', 'torch.utils._pytree'
UNCOMPILED_FUNCTION, UNCOMPILED_MODULE = '_torchdynamo_orig_callable', '_orig_mod'
MADE_BY_COMPILE = 'forward', '_forward', 'dynamo_ctx', 'get_compiler_config'
EXPORT_GUARDS, FX_TRACER = '_guards_fn', '_tracer_cls'
FX_GRAPH = ('_graph', 'meta', '_lineno_map', '_prologue_start', FX_TRACER, '_tracer_extras')
"""What an fx module's ``forward`` was written from. Its ``_code`` says what runs."""

# What can watch or change every call.

_MODULE_HOOKS: list[Mapping[int, Any]] = [
    _find(f'torch.nn.modules.module:_global_{name}_hooks', _UNKNOWN_HOOKS)
    for name in ('forward_pre', 'forward', 'backward_pre', 'backward')
    + ('buffer_registration', 'module_registration', 'parameter_registration')
]
_saved_tensor_hooks = _find('torch:_C._autograd._top_saved_tensors_default_hooks')
_functorch_level = _find('torch:_C._functorch.maybe_current_level')
_find('torch.autograd.forward_ad:_current_level')
function_modes = _find('torch.overrides:_get_current_function_mode_stack')
dispatch_modes = _find('torch.utils._python_dispatch:_get_current_dispatch_mode_stack')
without_function_modes = _find('torch:_C.DisableTorchFunction', contextlib.nullcontext)
in_functorch_transform = _find('torch:_C._are_functorch_transforms_active', lambda: True)
is_profiling = _find('torch:autograd._profiler_enabled', lambda: True)
_is_batched = _find('torch:_C._functorch.is_legacy_batchedtensor', lambda _: True)


def needs_torchs_backward(grad: Tensor) -> bool:
    """Whether a second derivative will be taken, or this is a batch of gradients, as with ``is_grads_batched``."""
    return torch.is_grad_enabled() or in_functorch_transform() or _is_batched(grad)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The innermost hooks that pack and unpack saved tensors, such as those of activation checkpointing."""
    return _saved_tensor_hooks(False)


def forward_ad_level() -> int:
    """-1 outside ``dual_level``."""
    return torch.autograd.forward_ad._current_level


_STATE = operator.itemgetter(1)


def ambient_hooks() -> tuple[tuple[str, Hashable], ...]:
    """What watches or changes the calls of this thread: a description and a state for each kind that is on.

    Two results are equal exactly if the same hooks and modes are on. If a name is missing, no two results are equal.
    """
    if _MISSING:
        return (('hooks that cannot be listed', object()),)
    states = (
        ('a global module hook', any(_MODULE_HOOKS) and _hooks_in(_MODULE_HOOKS)),
        ('a global optimizer hook', any(_OPTIMIZER_HOOKS) and _hooks_in(_OPTIMIZER_HOOKS)),
        ('a torch function mode', tuple(function_modes())),
        ('a torch dispatch mode', tuple(dispatch_modes())),
        ('hooks for saved tensors', saved_tensor_hooks()),
        ('forward-mode differentiation', forward_ad_level() + 1),
        ('a torch.func transform', _functorch_level()),
        ('the profiler', is_profiling()),
        ('torch.jit.trace', torch.jit.is_tracing()),
    )
    return tuple(filter(_STATE, states))


def _hooks_in(tables: Sequence[Mapping[int, Any]]) -> Hashable:
    return tuple(hook for table in tables for hook in table.items())


# Global settings.

fp32_precision = _find('torch:_C._get_fp32_precision_getter')
set_fp32_precision = _find('torch:_C._set_fp32_precision_setter')
"""They take a back end and an operator. The public attributes do not reach every pair."""
allowing_flag_changes = _find('torch.backends:__allow_nonbracketed_mutation', contextlib.nullcontext)
"""Importing torch's test helpers forbids them outside this context."""
PRIVATE_SETTINGS = {
    name: (getattr(torch._C, f'_get_{name}'), getattr(torch._C, f'_set_{setter}'))
    for name, setter in (
        ('nnpack_enabled', 'nnpack_enabled'),
        ('sdp_priority_order', 'sdp_priority_order'),
        ('overrideable_sdp_enabled', 'sdp_use_overrideable'),
        ('cpu_allow_fp16_reduced_precision_reduction', 'cpu_allow_fp16_reduced_precision_reduction'),
        ('graph_executor_optimize', 'graph_executor_optimize'),
    )
    if hasattr(torch._C, f'_get_{name}') and hasattr(torch._C, f'_set_{setter}')
}
"""How to read and write those that have no public getter, as far as this release has them."""

# What only ``fling.core`` uses. Some of it is slow to import.

_LAZY = {
    'disable_current_modes': 'torch.utils._python_dispatch:_disable_current_modes',
    'enable_python_dispatcher': 'torch._dispatch.python:enable_python_dispatcher',
    'FakeTensor': 'torch._subclasses.fake_tensor:FakeTensor',
    'FakeTensorMode': 'torch._subclasses.fake_tensor:FakeTensorMode',
    'has_kernel': 'torch:_C._dispatch_has_kernel',
    'is_forward_ad_enabled': 'torch.autograd.forward_ad:_is_fwd_grad_enabled',
    'OpOverloadPacket': 'torch:_ops.OpOverloadPacket',
    'patch_shape_config': 'torch.fx.experimental._config:patch',
    'register_pytree_node': 'torch.utils._pytree:register_pytree_node',
    'set_forward_ad_enabled': 'torch.autograd.forward_ad:_set_fwd_grad_enabled',
    'tree_map_only': 'torch.utils._pytree:tree_map_only',
    'warn_of_vmap_loops': 'torch:_C._functorch._set_vmap_fallback_warning_enabled',
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    with contextlib.suppress(ImportError, AttributeError):
        return _resolve(_LAZY[name])
    raise _lacking(_LAZY[name].replace(':', '.'))
