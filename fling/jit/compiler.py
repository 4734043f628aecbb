"""From a kernel's Python function to machine code, and from tensors to a call of it."""

import ctypes
import functools
import inspect
import struct
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from fling.jit.language import INTEGER, TRACE, Array, Number, Trace, ir
from fling.jit.support import CAPABILITY, lanes_of, run_in_parallel

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

Variant = tuple[Callable[..., None], Hashable, tuple[Any, ...]]
"""A kernel, its constants, and the types of its arguments."""
_COMPILED: dict[Variant, tuple[Any, ...]] = {}
"""The entry point, how and into what the arguments are packed, and the owner of the code."""


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile ``function(constants, *args)`` once for each value of ``constants``, and for each type of the arguments.

    Tensors arrive as ``Array``s, all with the lanes of the first; numbers as ``Number``s; ``None`` as it is.
    """

    @functools.wraps(function)
    def call(constants: Hashable, *args: Any) -> None:
        threads = torch.get_num_threads()
        kinds: list[Any] = []
        words = [0, threads]
        for arg in args:
            if isinstance(arg, Tensor):
                if not (address := arg.data_ptr()) and arg.numel():  # Such as the zeros of some gradients.
                    raise RuntimeError('a kernel was given a tensor without memory')
                kinds.append((arg.dtype, arg.dim()))
                words += (address, *arg.shape, *arg.stride())
            else:
                kinds.append(type(arg))
                words.append(arg or 0)
        entry, layout, buffer, _ = _COMPILED.get(key := (call, constants, tuple(kinds))) or _compile(key)
        packed = buffer.from_buffer_copy(layout.pack(*words))
        if threads == 1:
            entry(packed)
        else:
            run_in_parallel(entry, packed, threads, 0)

    return call


def compiled() -> list[Variant]:
    """What this process has compiled so far. It can be pickled, for another to ``prepare``."""
    return list(_COMPILED)


def prepare(variants: Iterable[Variant]) -> None:
    for variant in variants:
        _compile(variant)


def _compile(variant: Variant) -> tuple[Any, ...]:
    from llvmlite import binding as llvm

    source, layout = _trace(inspect.unwrap(variant[0]), *variant[1:])
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine('x86-64-v4' if CAPABILITY == 'AVX512' else 'x86-64-v3', opt=2, jit=True)
    module, tuning = llvm.parse_assembly(source), llvm.create_pipeline_tuning_options(speed_level=1)
    module.verify()
    tuning.loop_unrolling = tuning.loop_interleaving = tuning.loop_vectorization = False  # A kernel does its own.
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    owner = llvm.create_mcjit_compiler(module, machine)
    llvm.set_option('', '-enable-misched=false')  # Reordering a tile's instructions only spills its registers.
    try:
        owner.finalize_object()
    finally:
        llvm.set_option('', '-enable-misched=true')
    entry = _ENTRY(owner.get_function_address('kernel'))
    return _COMPILED.setdefault(variant, (entry, layout, ctypes.c_char * layout.size, owner))


def _trace(function: Callable[..., None], constants: Hashable, kinds: tuple[Any, ...]) -> tuple[str, struct.Struct]:
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), 'kernel')
    builder, codes = ir.IRBuilder(entry.append_basic_block()), ['q']
    lanes = next(lanes_of(kind[0]) for kind in kinds if isinstance(kind, tuple))
    types = {
        torch.float32: ir.FloatType(),
        torch.float64: ir.DoubleType(),
        torch.int32: ir.IntType(32),
        torch.int64: INTEGER,
    }

    def word(kind: Any = INTEGER) -> Any:
        address = builder.gep(entry.args[0], [INTEGER(len(codes))], source_etype=INTEGER)
        codes.append('d' if isinstance(kind, ir.DoubleType) else 'q')
        return builder.load(address, typ=kind)

    def argument(kind: Any) -> Array | Number | None:
        if not isinstance(kind, tuple):
            number = Number(word(ir.DoubleType() if kind is float else INTEGER))
            return None if kind is type(None) else number
        address, sizes = word(ir.PointerType()), [Number(word()) for _ in range(2 * kind[1])]
        return Array(address, types[kind[0]], lanes, tuple(sizes[: kind[1]]), tuple(sizes[kind[1] :]))

    token = TRACE.set(Trace(builder, entry.args[0], Number(word())))
    try:
        args, body = [argument(kind) for kind in kinds], entry.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        function(constants, *args)
    finally:
        TRACE.reset(token)
    builder.ret_void()
    return str(module), struct.Struct(''.join(codes))
