"""From a kernel's Python function to machine code."""

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from fling.jit.arrays import ALIGNMENT, Array
from fling.jit.language import INT32, INTEGER, TRACE, Number, Trace, emit, ir, minimum, where
from fling.jit.support import CAPABILITY, lanes_of, thread_number

_TAKEN, FAULT, _THREADS, _SCRATCH, _FIRST_ARGUMENT = range(5)
"""Places among the 64-bit words that a kernel is called with. A tensor's words are its address, sizes and strides."""
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_OPTIONS_LOCK = threading.Lock()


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
    from llvmlite import binding as llvm

    source, layout, scratch_bytes = _trace(function, constants, kinds, checked)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    cpu = 'x86-64-v4' if CAPABILITY == 'AVX512' else 'x86-64-v3'
    machine = target.create_target_machine(cpu, opt=0 if checked else 2, jit=True)
    module, tuning = llvm.parse_assembly(source), llvm.create_pipeline_tuning_options(speed_level=0 if checked else 1)
    module.verify()
    tuning.loop_unrolling = tuning.loop_interleaving = tuning.loop_vectorization = False  # A kernel does its own.
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    owner = llvm.create_mcjit_compiler(module, machine)
    with _OPTIONS_LOCK:  # The option is the whole process's, and on by default.
        llvm.set_option('', '-enable-misched=false')  # Reordering a tile's instructions only spills its registers.
        try:
            owner.finalize_object()
        finally:
            llvm.set_option('', '-enable-misched=true')
    return Code(_ENTRY(owner.get_function_address('kernel')), layout, ctypes.c_char * layout.size, scratch_bytes, owner)


def _place(words: Any, index: int) -> Any:
    return emit().gep(words, [INTEGER(index)], source_etype=INTEGER)


def _trace(
    function: Callable[..., None], constants: Hashable, kinds: tuple[Any, ...], checked: bool
) -> tuple[str, struct.Struct, int]:
    """LLVM's source, the layout of the words, and the bytes of a thread's scratch memory."""
    body = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 2), 'body')
    (words, scratch), codes = body.args, ['q'] * _FIRST_ARGUMENT
    body.attributes.add('noinline')
    scratch.add_attribute('noalias')
    scratch.attributes.align = ALIGNMENT
    trace = Trace(ir.IRBuilder(body.append_basic_block()), words, Number(None), scratch, None)
    lanes = next(lanes_of(kind[0]) for kind in kinds if isinstance(kind, tuple))
    types = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType(), torch.int32: INT32, torch.int64: INTEGER}

    def word(kind: Any = INTEGER) -> Any:
        codes.append('d' if isinstance(kind, ir.DoubleType) else 'q')
        return emit().load(_place(words, len(codes) - 1), typ=kind)

    def argument(kind: Any) -> Array | Number | None:
        if not isinstance(kind, tuple):
            number = Number(word(ir.DoubleType() if kind is float else INTEGER))
            return None if kind is type(None) else number
        address, sizes = word(ir.PointerType()), [Number(word()) for _ in range(2 * kind[1])]
        array = Array(address, types[kind[0]], lanes, tuple(sizes[: kind[1]]), tuple(sizes[kind[1] :]))
        return array.bounded(_extent(array)) if checked else array

    token = TRACE.set(trace)
    try:
        trace.threads = Number(emit().load(_place(words, _THREADS), typ=INTEGER))
        trace.taken, trace.fault = _place(words, _TAKEN), _place(words, FAULT) if checked else None
        args, start = [argument(kind) for kind in kinds], body.append_basic_block()
        emit().branch(start)
        emit().position_at_end(start)
        function(constants, *args)
        emit().ret_void()
        _write_entry(trace, body)
    finally:
        TRACE.reset(token)
    return str(body.module), struct.Struct(''.join(codes)), trace.scratch_bytes


def _extent(array: Array) -> Number:
    """The numbers from its first to its last."""
    extent = Number(INTEGER(1))
    for size, stride in zip(array.shape, array.strides, strict=True):
        extent = where((size > 0) & (extent > 0), extent + (size - 1) * stride, 0)
    return extent


def _write_entry(trace: Trace, body: Any) -> None:
    """The function that each thread calls. It finds that thread's part of the scratch memory."""
    entry = ir.Function(body.module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), 'kernel')
    builder = trace.builder = ir.IRBuilder(entry.append_basic_block())
    (words,) = entry.args
    address = INTEGER(ctypes.cast(thread_number, ctypes.c_void_p).value)
    thread = builder.call(builder.inttoptr(address, ir.FunctionType(INT32, []).as_pointer()), [])
    last = Number(builder.load(_place(words, _THREADS), typ=INTEGER)) - 1
    offset = minimum(Number(builder.sext(thread, INTEGER)), last) * trace.scratch_bytes
    block = builder.load(_place(words, _SCRATCH), typ=ir.PointerType())
    builder.call(body, [words, builder.gep(block, [offset.value], source_etype=ir.IntType(8))])
    builder.ret_void()
