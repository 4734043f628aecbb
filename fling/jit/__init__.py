"""Loops over vectors, written in Python and compiled by LLVM when first called.

A kernel's function runs once, on stand-ins for its arguments, and what it does to them becomes the machine code. So
``for i in range(n)`` unrolls, and a list of ``Variable``s is a tile of registers, sized for the layer and the
processor. Numba can express neither, and takes seconds to compile.

Compiled code checks no bounds. Its callers ``require`` the shapes and strides that it assumes, and the tests run it
under ``checking_bounds``. Each variant of a kernel must pass its ``self_test`` before it is first used.
"""

from fling.jit.arrays import Array
from fling.jit.calls import checking_bounds, compiled, kernel, prepare, self_test
from fling.jit.language import (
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
from fling.jit.support import REGISTERS, KernelError, lanes_of, require, supports, turned_off, unavailable
from fling.jit.testing import Pairs, Run, dummy, verify

__all__ = [
    'REGISTERS',
    'Array',
    'Index',
    'KernelError',
    'Number',
    'Pairs',
    'Run',
    'Variable',
    'checking_bounds',
    'compiled',
    'dummy',
    'kernel',
    'lanes_of',
    'loop',
    'minimum',
    'multiply_add',
    'picked',
    'prepare',
    'require',
    'self_test',
    'shared_loop',
    'shared_runs',
    'strips',
    'supports',
    'totals',
    'transposed',
    'turned_off',
    'unavailable',
    'verify',
    'when',
    'where',
]
