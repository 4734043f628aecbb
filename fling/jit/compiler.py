"""Calls kernels. Each variant of one is compiled and tested when it is first called."""

import contextlib
import contextvars
import ctypes
import functools
import inspect
import itertools
import math
import platform
import struct
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fling.jit import machine_code
from fling.jit.codegen import FAULT, llvm_source
from fling.jit.language import ALIGNMENT, ir
from fling.utils.errors import FlingError
from fling.utils.torch_internals import library_path, without_function_modes

_PROCESSORS = {'AVX512': ('x86-64-v4', 64, 32), 'AVX2': ('x86-64-v3', 32, 16), 'NEON': ('generic', 16, 32)}
"""LLVM's name for each kind of processor, the bytes of its vectors, and how many registers it has for them."""
CAPABILITY = 'NEON' if platform.machine() == 'aarch64' else torch.backends.cpu.get_cpu_capability()
_LLVM_CPU, _VECTOR_BYTES, REGISTERS = _PROCESSORS.get(CAPABILITY, _PROCESSORS['AVX2'])
_EXPECTED = CAPABILITY in _PROCESSORS and sys.platform == 'linux' and torch.backends.openmp.is_available()
_CPU = torch.device('cpu')
_TURNED_OFF = contextvars.ContextVar('turned_off', default=False)


class KernelError(FlingError):
    """A kernel did not compile, failed its test, or cannot take its tensors. Do the work again without kernels."""


def require(condition: object, kernel: str) -> None:
    """Before a call: kernels check no bounds, so they must never see shapes or strides that they were not made for."""
    if not condition:
        raise KernelError(f'the {kernel} kernel cannot take tensors of these shapes or strides')


def _openmp(name: str) -> Any:
    """The symbol is looked up in the libraries that torch has loaded, so its threads are torch's own."""
    return getattr(ctypes.CDLL(library_path), name, None) if _EXPECTED and isinstance(library_path, str) else None


run_in_parallel, thread_number = _openmp('GOMP_parallel'), _openmp('omp_get_thread_num')
_THREAD_NUMBER_AT = ctypes.cast(thread_number, ctypes.c_void_p).value
_SUPPORTED = None not in (ir, run_in_parallel, thread_number)


def unavailable() -> str | None:
    """Why there are no kernels, on a machine that they are made for: Linux, AVX2 or NEON, and torch with OpenMP."""
    if _SUPPORTED or not _EXPECTED:
        return None
    return 'llvmlite is not installed' if ir is None else "torch's OpenMP library was not found"


def supports(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether kernels can work on such tensors."""
    on_cpu = device == _CPU or device.type == 'cpu'  # the first is far quicker, and this is asked at every step
    return _SUPPORTED and on_cpu and dtype in (torch.float32, torch.float64) and not _TURNED_OFF.get()


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """Within it ``supports`` is false, in this thread."""
    token = _TURNED_OFF.set(True)
    try:
        yield
    finally:
        _TURNED_OFF.reset(token)


def is_turned_off() -> bool:
    return _TURNED_OFF.get()


def lanes_of(dtype: torch.dtype) -> int:
    """The numbers in a vector."""
    return _VECTOR_BYTES // dtype.itemsize


_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Code(NamedTuple):
    entry: Any
    layout: struct.Struct
    """How the words are packed."""
    buffer: Any
    """The type of the packed words."""
    scratch_bytes: int
    """For each thread."""
    owner: Any


def compile_kernel(function: Callable[..., None], constants: Hashable, kinds: tuple[Any, ...], checked: bool) -> Code:
    """``kinds`` has each tensor's dtype and number of axes, and each other argument's type.

    ``checked`` code ends at the first access out of bounds, and sets the word at ``FAULT``.
    """
    lanes = next(lanes_of(kind[0]) for kind in kinds if isinstance(kind, tuple))
    source, layout, scratch_bytes = llvm_source(function, constants, kinds, lanes, checked)
    address, owner = machine_code.load(source, _LLVM_CPU, not checked)
    return Code(_ENTRY(address), layout, ctypes.c_char * layout.size, scratch_bytes, owner)


Run = Callable[..., None]
"""A compiled variant of a kernel. It takes the kernel's arguments after the constants."""
Pairs = Iterable[tuple[Tensor | None, Tensor | None]]
"""A kernel's results, each with what torch computes. ``None`` stands for a result that the variant does not have."""

_TOLERANCE = 32
"""In rounding errors of the largest entry."""
_NUMBERS = np.random.default_rng(0).integers(-3, 4, 8191, np.int8)


def dummy(like: Tensor, *shape: int) -> Tensor:
    """Small whole numbers of that tensor's dtype, which depend only on the shape. Their sums are exact."""
    first = sum(itertools.accumulate(shape, lambda mixed, size: 31 * mixed + size)) % len(_NUMBERS)
    numbers = np.resize(_NUMBERS, first + math.prod(shape))[first:]
    return torch.from_numpy(numbers).to(like.dtype).view(shape)


def verify(name: str, test: Callable[[], Pairs], tolerance: int = _TOLERANCE) -> None:
    """Raise a ``KernelError`` unless the results agree up to rounding.

    Torch function modes do not see the test. Autocast may be on, so torch's side of it should be in float64.
    """
    try:
        with without_function_modes(), torch.no_grad():
            agreed = [_agree(a, b, tolerance) for a, b in test() if a is not None and b is not None]
    except (RuntimeError, TypeError, ValueError) as error:
        raise KernelError(f'the kernel {name} failed its test: {error}') from error
    if not (agreed and all(agreed)):
        raise KernelError(f"the kernel {name} failed its test: its results are not torch's")


def _agree(ours: Tensor, theirs: Tensor, tolerance: int) -> bool:
    error = tolerance * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    got, expected = ours.double().numpy(), theirs.double().numpy()
    return got.shape == expected.shape and bool(np.abs(got - expected).max() <= error * np.abs(expected).max())


Kernel = Callable[..., None]
Variant = tuple[Kernel, Hashable, tuple[Any, ...]]
"""A kernel, its constants, and the types of its arguments."""
Test = TypeVar('Test', bound=Callable[..., Pairs])

_TESTS: dict[Kernel, tuple[Callable[..., Pairs], int]] = {}


class _Cache:
    def __init__(self, checked: bool) -> None:
        self.checked = checked
        self.compiled: dict[Variant, Code] = {}
        self.tested: dict[Variant, Code] = {}


class _Scratch(threading.local):
    """The block that the kernels of one calling thread use, one after another."""

    size = address = 0

    def grow(self, size: int) -> None:
        self.block = np.empty(size + ALIGNMENT, np.uint8)
        self.size, self.address = size, -(-self.block.ctypes.data // ALIGNMENT) * ALIGNMENT


_cache, _scratch = _Cache(checked=False), _Scratch()
LISTENER = contextvars.ContextVar[Callable[..., None] | None]('listener', default=None)
"""Is told of each call of a kernel: with a function that takes the words of its arguments, and with the arguments."""


def kernel(function: Kernel) -> Kernel:
    """Compile ``function(constants, *args)`` once for each value of ``constants``, and for each type of the arguments.

    Tensors arrive as ``Array``s, all with the lanes of the first; numbers as ``Number``s; ``None`` as it is.
    A call that raises ``KernelError`` has written nothing.
    """

    @functools.wraps(function)
    def call(constants: Hashable, *args: Any) -> None:
        kinds, words = _unpack(call, args)
        variant = call, constants, kinds
        code = _cache.tested.get(variant) or _tested(variant, args)
        _run(call, code, words)
        if listener := LISTENER.get():
            listener(functools.partial(_run, call, code), args)

    return call


def self_test(tested: Kernel, tolerance: int = _TOLERANCE) -> Callable[[Test], Test]:
    """Decorates ``test(run, constants, *args)``, which gets the arguments of a variant's first call.

    It calls ``run`` on small tensors of the same types, and returns the results beside torch's.
    """

    def register(test: Test) -> Test:
        _TESTS[tested] = test, tolerance
        return test

    return register


@contextlib.contextmanager
def checking_bounds() -> Iterator[None]:
    """For tests: kernels are compiled anew, and raise ``KernelError`` in place of reading or writing out of bounds.

    Their scratch memory starts full of NaN.
    """
    global _cache
    usual, _cache = _cache, _Cache(checked=True)
    try:
        yield
    finally:
        _cache = usual


def _name(called: Kernel) -> str:
    return f'{called.__module__}.{called.__name__}'


def _unpack(called: Kernel, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]]:
    """The types of the arguments, and their words."""
    kinds: list[Any] = []
    words: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            if not arg.is_cpu or arg.is_neg():
                raise KernelError(f'the kernel {_name(called)} was given a tensor that it cannot read')
            if not (address := arg.data_ptr()) and arg.numel():  # Such as the zeros of some gradients.
                raise RuntimeError('a kernel was given a tensor without memory')
            kinds.append((arg.dtype, arg.dim()))
            words += (address, *arg.shape, *arg.stride())
        else:
            kinds.append(type(arg))
            words.append(arg or 0)
    return tuple(kinds), words


def _run(called: Kernel, code: Code, words: list[Any]) -> None:
    threads, scratch = torch.get_num_threads(), 0
    if code.scratch_bytes:
        if _scratch.size < threads * code.scratch_bytes:
            _scratch.grow(threads * code.scratch_bytes)
        if _cache.checked:
            _scratch.block.fill(0xFF)
        scratch = _scratch.address
    packed = code.buffer.from_buffer_copy(code.layout.pack(0, 0, threads, scratch, _THREAD_NUMBER_AT, *words))
    if threads == 1:
        code.entry(packed)
    else:
        run_in_parallel(code.entry, packed, threads, 0)
    if _cache.checked and ctypes.c_int64.from_buffer(packed, 8 * FAULT).value:
        raise KernelError(f'the kernel {_name(called)} went out of bounds')


def _compiled(variant: Variant) -> Code:
    if variant not in _cache.compiled:
        try:
            code = compile_kernel(inspect.unwrap(variant[0]), *variant[1:], _cache.checked)
        except Exception as error:  # such as an llvmlite that is too old, or that may not make memory executable
            raise KernelError(f'the kernel {_name(variant[0])} could not be compiled: {error}') from error
        _cache.compiled.setdefault(variant, code)
    return _cache.compiled[variant]


def _tested(variant: Variant, args: tuple[Any, ...]) -> Code:
    (called, constants, kinds), code = variant, _compiled(variant)

    def run(*small: Any) -> None:
        given, words = _unpack(called, small)
        if given != kinds:
            raise TypeError(f'it takes {kinds}, not {given}')
        _run(called, code, words)

    if called in _TESTS:
        test, tolerance = _TESTS[called]
        verify(_name(called), lambda: test(run, constants, *args), tolerance)
    return _cache.tested.setdefault(variant, code)
