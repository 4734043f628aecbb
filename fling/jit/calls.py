"""From tensors to a call of a kernel. Each variant is compiled and tested when it is first needed."""

import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fling.jit.arrays import ALIGNMENT
from fling.jit.compiler import FAULT, Code, compile_kernel
from fling.jit.support import KernelError, run_in_parallel
from fling.jit.testing import Pairs, verify

Kernel = Callable[..., None]
Variant = tuple[Kernel, Hashable, tuple[Any, ...]]
"""A kernel, its constants, and the types of its arguments."""
Test = TypeVar('Test', bound=Callable[..., Pairs])

_TESTS: dict[Kernel, Callable[..., Pairs]] = {}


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


def kernel(function: Kernel) -> Kernel:
    """Compile ``function(constants, *args)`` once for each value of ``constants``, and for each type of the arguments.

    Tensors arrive as ``Array``s, all with the lanes of the first; numbers as ``Number``s; ``None`` as it is.
    A call that raises ``KernelError`` has written nothing.
    """

    @functools.wraps(function)
    def call(constants: Hashable, *args: Any) -> None:
        kinds, words = _unpack(call, args)
        variant = call, constants, kinds
        _run(call, _cache.tested.get(variant) or _tested(variant, args), words)

    return call


def self_test(tested: Kernel) -> Callable[[Test], Test]:
    """Decorates ``test(run, constants, *args)``, which gets the arguments of a variant's first call.

    It calls ``run`` on small tensors of the same types, and returns the results beside torch's.
    """

    def register(test: Test) -> Test:
        _TESTS[tested] = test
        return test

    return register


def compiled() -> list[Variant]:
    """What this process has compiled so far. It can be pickled, for another to ``prepare``."""
    return list(_cache.compiled)


def prepare(variants: Iterable[Variant]) -> None:
    """Compile these now. One that fails does so again when it is called."""
    for variant in variants:
        with contextlib.suppress(KernelError):
            _compiled(variant)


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
    packed = code.buffer.from_buffer_copy(code.layout.pack(0, 0, threads, scratch, *words))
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
        verify(_name(called), lambda: _TESTS[called](run, constants, *args))
    return _cache.tested.setdefault(variant, code)
