"""A kernel's view of memory: its tensors, and its scratch arrays."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fling.jit.language import INT32, INTEGER, TRACE, Index, Number, as_type, emit, intrinsic, ir, loop, minimum, when

ALIGNMENT = 64


@dataclass(frozen=True)
class Array:
    """Memory with axes. Indexing drops leading axes; vectors are neighbours in memory, whatever the strides say."""

    address: Any
    element: Any
    lanes: int
    """The numbers in a vector."""
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    bounds: tuple[Any, ...] = ()
    """With bounds checks, the addresses at which its memory starts and ends."""
    region: Any = None
    """Tells LLVM that a scratch array overlaps no other."""

    def __getitem__(self, indices: Any) -> 'Array':
        indices = indices if isinstance(indices, tuple) else (indices,)
        address = self.address
        for index, stride in zip(indices, self.strides, strict=False):
            if not (isinstance(index, int) and index == 0):
                address = emit().gep(address, [as_type(INTEGER, index * stride)], source_etype=self.element)
        return replace(self, address=address, shape=self.shape[len(indices) :], strides=self.strides[len(indices) :])

    def strided(self, *strides: Index) -> 'Array':
        """The same memory under other axes."""
        return replace(self, shape=(), strides=strides)

    def unless(self, condition: Number, other: 'Array') -> 'Array':
        """This array, or if ``condition`` holds ``other``, which has the same strides."""
        sides = zip((self.address, *self.bounds), (other.address, *other.bounds), strict=True)
        address, *bounds = (emit().select(condition.value, theirs, ours) for ours, theirs in sides)
        return replace(self, address=address, bounds=tuple(bounds))

    def bounded(self, length: Index) -> 'Array':
        """With bounds checks, only this many numbers from here on may be read or written."""
        if TRACE.get().fault is None:
            return self
        return replace(self, bounds=(self.address, self.strided(1)[length].address))

    def scratch(self, *shape: int) -> 'Array':
        """A new array of this one's type for each thread, with a vector's worth of slack behind it.

        It lies on the heap, in a block whose size the compiler adds up, so its sizes must be Python's numbers.
        """
        if not all(type(size) is int and size >= 0 for size in shape):
            raise TypeError(f'the sizes of a scratch array must be known when it is compiled, not {shape}')
        trace, length = TRACE.get(), math.prod(shape) + self.lanes
        address = emit().gep(trace.scratch, [INTEGER(trace.scratch_bytes)], source_etype=ir.IntType(8))
        itemsize = 4 if self.element in (INT32, ir.FloatType()) else 8
        trace.scratch_bytes += -(-length * itemsize // ALIGNMENT) * ALIGNMENT
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        note = emit().module.add_metadata  # Each is a type of its own to the type-based alias analysis.
        kind = note([f'before {trace.scratch_bytes}', note(['scratch']), INTEGER(0)])
        return Array(address, self.element, self.lanes, shape, strides, (), note([kind, kind, INTEGER(0)])).bounded(
            length
        )

    def clear(self) -> None:
        """Fill a scratch array with zeros, and the vector's worth of slack behind it."""
        for start in loop(self.shape[0] * self.strides[0], step=self.lanes):
            self.strided(1)[start].store(self.repeat(0))
        self[self.shape[0]].store(self.repeat(0))

    def number(self, number: Any) -> Number:
        """A scalar of this array's type."""
        return Number(as_type(self.element, number))

    def repeat(self, number: Any) -> Number:
        """A vector of this array's type."""
        return Number(as_type(ir.VectorType(self.element, self.lanes), number))

    def scalar(self) -> Number:
        value = self._noted(emit().load(self._checked(1), typ=self.element))
        return Number(emit().sext(value, INTEGER) if isinstance(self.element, ir.IntType) else value)

    def vector(self, count: Index = None) -> Number:
        """If ``count`` is given, no more than that many numbers are read, and the rest are zeros."""
        kind, address = ir.VectorType(self.element, self.lanes), self._checked(self.lanes, count)
        if (mask := self._mask(count)) is None:
            return Number(self._noted(emit().load(address, typ=kind, align=1)))
        return Number(self._noted(intrinsic('masked.load', address, INT32(1), mask, kind(None), result=kind)))

    def store(self, number: Number, count: Index = None) -> None:
        """Write a scalar, a vector, or no more than ``count`` numbers of one."""
        value = number.value
        address = self._checked(value.type.count, count) if isinstance(value.type, ir.VectorType) else self._checked(1)
        if not isinstance(value.type, ir.VectorType):
            self._noted(emit().store(as_type(self.element, Number(value)), address))
        elif (mask := self._mask(count)) is None:
            self._noted(emit().store(value, address, align=1))
        else:
            self._noted(intrinsic('masked.store', value, address, INT32(1), mask, result=ir.VoidType()))

    def pack(self, vector: Number, kept: Number) -> Number:
        """Write the numbers where ``kept`` holds next to each other. Returns their count."""
        bits = emit().bitcast(kept.value, ir.IntType(self.lanes))
        count = Number(intrinsic('ctpop', emit().zext(bits, INTEGER)))
        address = self._checked(self.lanes, count)
        intrinsic('masked.compressstore', vector.value, address, kept.value, result=ir.VoidType())
        return count

    def prefetch(self, distance: Index) -> None:
        """Have the memory this many numbers further on brought near. It need not exist."""
        flags = INT32(0), INT32(2), INT32(1)  # for reading, into the second-level cache, data
        intrinsic('prefetch', self.strided(1)[distance].address, *flags, result=ir.VoidType())

    def _mask(self, count: Index) -> Any:
        if count is None or isinstance(count, int) and count >= self.lanes:
            return None
        return (Number(ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))) < count).value

    def _noted(self, access: Any) -> Any:
        if self.region:
            access.set_metadata('tbaa', self.region)
        return access

    def _checked(self, width: int, count: Index = None) -> Any:
        """The address for ``width`` numbers, or ``count`` if that is less. One out of bounds ends the kernel."""
        if self.bounds:
            length = Number(as_type(INTEGER, width if count is None else minimum(count, width)))
            addresses = *self.bounds, self.address, self.strided(1)[length].address
            low, high, start, stop = (Number(emit().ptrtoint(each, INTEGER)) for each in addresses)
            with when((length > 0) & ((start < low) | (stop > high))):
                emit().store(INTEGER(1), TRACE.get().fault)
                emit().ret_void()
        return self.address
