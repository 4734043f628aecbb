"""Loops over vectors, written in Python and compiled by LLVM when first called.

A kernel's function runs once, on symbolic arguments, and what it does to them becomes the machine code. So
``for i in range(n)`` unrolls, and a list of ``Variable``s is a tile of registers, sized for the layer and the
processor. Numba can express neither, and takes seconds to compile.

Compiled code checks no bounds. Its callers ``require`` the shapes and strides that it assumes, and the tests run it
under ``checking_bounds``. Each variant of a kernel must pass its ``self_test`` before it is first used.
"""

from fling.jit.compiler import CAPABILITY, KernelError, is_turned_off, supports, turned_off, unavailable

__all__ = ['CAPABILITY', 'KernelError', 'is_turned_off', 'supports', 'turned_off', 'unavailable']
