"""The process's global state: its device, precision and threads, and torch's settings and hooks.

Every task runs under the same state, wherever it runs, and leaves it as it was.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic
from torch import backends

from fling.engine.heap import keeping_memory
from fling.utils import torch_internals
from fling.utils.errors import FlingError
from fling.utils.streams import use_mps

Settings = tuple[tuple[str, Any], ...]
"""torch's global settings by name, as plain values that another process can take over."""

(_SMALLEST,) = struct.unpack('<d', b'\x01' + bytes(7))  # Arithmetic could not make it while denormals are flushed.
_PRECISIONS = [('generic', 'all')] + [(x, op) for x in ('cuda', 'mkldnn') for op in ('all', 'matmul', 'conv', 'rnn')]
"""Back ends and operators. Each inherits from an earlier one while its own value is ``'none'``."""


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def devices_of(args: Mapping[str, Any]) -> list[str]:
    device = args['learn']['device']
    return [device] if isinstance(device, str) else list(device)


def device_of(args: Mapping[str, Any]) -> str:
    """The device that this process computes on. With a list of GPUs, the launcher has given it one of them."""
    return 'cpu' if args['learn']['device'] == 'cpu' else own_device(devices_of(args))


def own_device(devices: Sequence[str]) -> str:
    """The current GPU if it is one of several, and otherwise the first. A Ray cluster's driver may have none."""
    if devices[0].startswith('cuda') and not torch.cuda.is_available():
        return 'cpu'
    current = f'cuda:{torch.cuda.current_device()}' if len(devices) > 1 else ''
    return current if current in devices else devices[0]


def prepare_device(device: str) -> None:
    """Make the device repeatable. cuBLAS's workspace may not change once CUDA has started, so it stays."""
    if device == 'mps':
        use_mps()
    elif device != 'cpu' and not torch.cuda.is_initialized():
        os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')


def dtype_of(args: Mapping[str, Any]) -> torch.dtype:
    """The type of weights and inputs."""
    return torch.float64 if args['learn']['precision'] == 'float64' else torch.float32


def autocast_dtype(args: Mapping[str, Any]) -> torch.dtype | None:
    """``None`` for a run that computes in the type of its weights."""
    return {'bfloat16': torch.bfloat16, 'float16': torch.float16}.get(args['learn']['precision'])


def autocast(args: Mapping[str, Any]) -> torch.autocast:
    """Around a call of the model outside an engine."""
    dtype = autocast_dtype(args)
    return torch.autocast(torch.device(device_of(args)).type, dtype or torch.bfloat16, enabled=dtype is not None)


def torch_settings() -> Settings:
    """The settings as this thread sees them. Reading them changes nothing."""
    return tuple([(name, read()) for name, (read, _) in _table().items()])


@dataclass(frozen=True)
class Runtime:
    """Threads, and the global torch settings of the process that made it."""

    threads: int
    settings: Settings = field(default_factory=torch_settings)

    @contextlib.contextmanager
    def applied(self, device: str) -> Iterator[None]:
        """Afterwards the process is as before, whatever the code within has set."""
        before = Runtime(torch.get_num_threads())
        with contextlib.ExitStack() as stack:
            stack.callback(_apply, before)
            wanted = self if device == 'cpu' else replace(self, settings=repeatable_on_gpu(self.settings))
            _apply(wanted, before.settings)
            if device.startswith('cuda'):
                stack.enter_context(torch.cuda.device(device))
            for kind in filter(torch.is_autocast_enabled, ('cpu', 'cuda')):  # Its cache lasts as long as a context.
                stack.enter_context(torch.autocast(kind))
            # TorchScript would rewrite a model after its first calls, so the bits would depend on what ran before.
            with keeping_memory(task=True), torch.enable_grad(), torch.jit.optimized_execution(False):
                yield


def _apply(runtime: Runtime, current: Settings | None = None) -> None:
    if runtime.threads != torch.get_num_threads():
        torch.set_num_threads(runtime.threads)
    if runtime.settings != (current or torch_settings()):
        set_torch_settings(runtime.settings)


def in_autocast() -> bool:
    return torch.is_autocast_enabled('cpu') or torch.is_autocast_enabled('cuda')


def thread_state() -> Hashable:
    """Equal while this thread's hooks, modes and precision are."""
    return torch_internals.ambient_hooks(), in_autocast(), torch.get_default_dtype()


def set_torch_settings(settings: Settings) -> None:
    """Only those that differ are written, since writing one of torch's precisions changes what it inherits."""
    table = _table()
    for name, value in settings:
        if name in table and table[name].read() != value:
            with torch_internals.allowing_flag_changes():
                table[name].write(value)


def repeatable_on_gpu(settings: Settings) -> Settings:
    """These settings, with GPU kernels that give the same bits each time.

    Convolutions lose TF32, which is torch's default for them, unless the user has asked for it in all of cuDNN.
    Fused attention is repeatable only under strict determinism, so it is off unless the user has set that.
    """
    values = dict(settings)
    enabled, warn_only = values['deterministic algorithms']
    changes: dict[str, Any] = {'deterministic algorithms': (True, warn_only or not enabled)}
    changes |= {'cudnn.deterministic': True, 'cudnn.benchmark': False}
    if not enabled:  # or determinism would add a kernel to each allocation
        changes['deterministic.fill_uninitialized_memory'] = False
    if (warn_only or not enabled) and values['math_sdp']:
        changes |= dict.fromkeys(('flash_sdp', 'mem_efficient_sdp', 'cudnn_sdp'), False)
    if (inherited := values.get('cuda.all.fp32_precision', 'none')) != 'tf32':
        precisions = dict.fromkeys(('cuda.conv.fp32_precision', 'cuda.rnn.fp32_precision'), inherited)
        changes |= {'cudnn.allow_tf32': False, **precisions}
    return tuple((values | changes).items())


@functools.cache
def _table() -> dict[str, _Setting]:
    """In the order in which they must be written, less those that this release of torch does not have."""
    cuda, future = backends.cuda, torch.__future__
    table = {
        'default dtype': _Setting(torch.get_default_dtype, torch.set_default_dtype),
        'default device': _Setting(_default_device, lambda x: torch.set_default_device(None if x == 'cpu' else x)),
        'deterministic algorithms': _Setting(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda x: torch.use_deterministic_algorithms(x[0], warn_only=x[1]),
        ),
        'anomaly detection': _Setting(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda x: torch.set_anomaly_enabled(*x),
        ),
        'flush denormal': _Setting(lambda: _SMALLEST * 1.0 == 0, torch.set_flush_denormal),  # It has no getter.
        'autocast cache': _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        'mha.fastpath': _Setting(backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        'linalg library': _by_name(cuda.preferred_linalg_library),
        'blas library': _by_name(cuda.preferred_blas_library),
        'math_sdp reduction': _Setting(
            cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
        ),
        'float32_matmul_precision': _Setting(_matmul_precision, torch.set_float32_matmul_precision),
        'cudnn.allow_tf32': _Setting(_cudnn_allows_tf32, functools.partial(setattr, backends.cudnn, 'allow_tf32')),
    }
    for key in _PRECISIONS:  # after the two old spellings, which write some of them
        read: Any = functools.partial(torch_internals.fp32_precision, *key)
        table[f'{key[0]}.{key[1]}.fp32_precision'] = _Setting(read, functools.partial(_set_precision, key))
    for device in ('cpu', 'cuda'):
        for name, read, write in (
            ('autocast dtype', torch.get_autocast_dtype, torch.set_autocast_dtype),
            ('autocast', torch.is_autocast_enabled, torch.set_autocast_enabled),
        ):
            table[f'{device} {name}'] = _Setting(functools.partial(read, device), functools.partial(write, device))
    for name in ('flash', 'mem_efficient', 'math', 'cudnn'):
        table[f'{name}_sdp'] = _Setting(getattr(cuda, f'{name}_sdp_enabled'), getattr(cuda, f'enable_{name}_sdp'))
    for name in ('overwrite_module_params_on_conversion', 'swap_module_params_on_conversion'):
        table[name] = _Setting(getattr(future, f'get_{name}'), getattr(future, f'set_{name}'))
    for prefix, owner, names in (
        ('mkldnn', backends.mkldnn, 'enabled deterministic'),
        ('cudnn', backends.cudnn, 'enabled deterministic benchmark benchmark_limit depthwise_kernel'),
        ('cuda.matmul', cuda.matmul, 'allow_fp16_accumulation'),
        ('opt_einsum', backends.opt_einsum, 'enabled strategy'),
        ('quantized', backends.quantized, 'engine'),
        ('deterministic', torch.utils.deterministic, 'fill_uninitialized_memory'),
    ):
        for name in names.split():
            table[f'{prefix}.{name}'] = _Setting(*(functools.partial(x, owner, name) for x in (getattr, setattr)))
    for name in ('allow_fp16_reduced_precision_reduction', 'allow_bf16_reduced_precision_reduction'):
        table[f'cuda.matmul.{name}'] = _Setting(
            lambda name=name: (getattr(cuda.matmul, name), getattr(cuda.matmul, f'{name}_split_k')),  # type: ignore[misc]
            functools.partial(setattr, cuda.matmul, name),
        )
    table |= {name: _Setting(*functions) for name, functions in torch_internals.PRIVATE_SETTINGS.items()}
    if order := table.get('sdp_priority_order'):  # a list, which could not be part of a key
        table['sdp_priority_order'] = _Setting(lambda: tuple(order.read()), lambda x: order.write(list(x)))
    return {name: setting for name, setting in table.items() if _exists(setting)}


def _exists(setting: _Setting) -> bool:
    with contextlib.suppress(AttributeError, FlingError):
        setting.read()
        return True
    return False


def _default_device() -> str:
    """Its type. torch keeps it in a function mode, and is slow to find that there is none."""
    return torch.get_default_device().type if torch.overrides.has_torch_function((None,)) else 'cpu'


def _by_name(preferred: Callable[..., Any]) -> _Setting:
    """One of torch's enumerations, which its function both reads and writes."""
    return _Setting(lambda: preferred().name, lambda name: preferred(getattr(type(preferred()), name)))


def _matmul_precision() -> str:
    """The old spelling. torch refuses to give it once the new ones contradict it, and how they do then tells it."""
    with contextlib.suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    try:
        reduced = backends.cuda.matmul.allow_tf32
    except RuntimeError:
        reduced = torch_internals.fp32_precision('cuda', 'matmul') != 'tf32'
    if not reduced:
        return 'highest'
    return 'medium' if torch_internals.fp32_precision('mkldnn', 'matmul') == 'tf32' else 'high'


def _cudnn_allows_tf32() -> bool:
    """As ``_matmul_precision``. While convolutions and RNNs differ, nothing depends on the old spelling."""
    try:
        return backends.cudnn.allow_tf32
    except RuntimeError:
        return torch_internals.fp32_precision('cuda', 'conv') != 'tf32'


def _set_precision(key: tuple[str, str], value: str) -> None:
    """By inheriting it if that is possible, so that it still follows a later change further up."""
    torch_internals.set_fp32_precision(*key, 'none')
    if torch_internals.fp32_precision(*key) != value:
        torch_internals.set_fp32_precision(*key, value)
