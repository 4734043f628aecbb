"""Runs a kernel's Python function on symbolic arguments, and gives the LLVM source that comes of it."""

import struct
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fling.jit.language import ALIGNMENT, INT32, INTEGER, TRACE, Array, Number, Trace, emit, ir, minimum, where

_TAKEN, FAULT, _THREADS, _SCRATCH, _THREAD_NUMBER, _FIRST_ARGUMENT = range(6)
"""Places among the 64-bit words that a kernel is called with. A tensor's words are its address, sizes and strides."""


def _place(words: Any, index: int) -> Any:
    return emit().gep(words, [INTEGER(index)], source_etype=INTEGER)


def llvm_source(
    function: Callable[..., None], constants: Hashable, kinds: tuple[Any, ...], lanes: int, checked: bool
) -> tuple[str, struct.Struct, int]:
    """LLVM's source, the layout of the words, and the bytes of a thread's scratch memory."""
    body = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 2), 'body')
    (words, scratch), codes = body.args, ['q'] * _FIRST_ARGUMENT
    body.attributes.add('noinline')
    scratch.add_attribute('noalias')
    scratch.attributes.align = ALIGNMENT
    trace = Trace(ir.IRBuilder(body.append_basic_block()), words, Number(None), scratch, None)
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
    address = builder.load(_place(words, _THREAD_NUMBER), typ=INTEGER)  # which differs from process to process
    thread = builder.call(builder.inttoptr(address, ir.FunctionType(INT32, []).as_pointer()), [])
    last = Number(builder.load(_place(words, _THREADS), typ=INTEGER)) - 1
    offset = minimum(Number(builder.sext(thread, INTEGER)), last) * trace.scratch_bytes
    block = builder.load(_place(words, _SCRATCH), typ=ir.PointerType())
    builder.call(body, [words, builder.gep(block, [offset.value], source_etype=ir.IntType(8))])
    builder.ret_void()
