"""Loops over vectors, written in Python and compiled by LLVM when first called.

A kernel's function runs once, on stand-ins for its arguments, and what it does to them becomes the machine code. So
``for i in range(n)`` unrolls, and a list of ``Variable``s is a tile of registers, sized for the layer and the
processor. Numba can express neither, and takes seconds to compile. Nothing here checks bounds.
"""

from fling.jit.compiler import compiled, kernel, prepare
from fling.jit.language import (
    Array,
    Index,
    Number,
    Variable,
    loop,
    minimum,
    multiply_add,
    picked,
    shared_loop,
    shared_runs,
    strips,
    totals,
    transposed,
    when,
    where,
)
from fling.jit.support import REGISTERS, KernelError, lanes_of, supports, turned_off, unavailable

__all__ = [
    'REGISTERS',
    'Array',
    'Index',
    'KernelError',
    'Number',
    'Variable',
    'compiled',
    'kernel',
    'lanes_of',
    'loop',
    'minimum',
    'multiply_add',
    'picked',
    'prepare',
    'shared_loop',
    'shared_runs',
    'strips',
    'supports',
    'totals',
    'transposed',
    'turned_off',
    'unavailable',
    'when',
    'where',
]
