"""What a kernel is written in: numbers, loops and arrays that emit LLVM's instructions."""

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

try:
    from llvmlite import ir

    INTEGER, INT32 = ir.IntType(64), ir.IntType(32)
except ImportError:  # Kernels can still be defined, and ``supports`` keeps them from being called.
    ir = INTEGER = INT32 = None


@dataclass
class Trace:
    """The kernel that is being written."""

    builder: Any
    taken: Any
    """The address of a counter that the threads of one call share."""
    threads: 'Number'
    scratch: Any
    """The address of this thread's scratch memory."""
    fault: Any
    """With bounds checks, the address of a flag for an access that is out of bounds; otherwise ``None``."""
    scratch_bytes: int = 0


TRACE: contextvars.ContextVar[Trace] = contextvars.ContextVar('trace')


def emit() -> Any:
    """LLVM's builder of instructions."""
    return TRACE.get().builder


def _arithmetic(whole: str, real: str | None = None, condition: Sequence[str] = ()) -> Any:
    def method(self: 'Number', other: Any) -> 'Number':
        left, right = _alike(self, other)
        name = whole if isinstance(getattr(left.type, 'element', left.type), ir.IntType) else real
        return Number(getattr(emit(), str(name))(*condition, left, right))

    return method


class Number:
    """A scalar or a vector. In arithmetic, Python's numbers and scalars are repeated to fit."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @property
    def value(self) -> Any:
        return self._value

    __add__ = __radd__ = _arithmetic('add', 'fadd')
    __mul__ = __rmul__ = _arithmetic('mul', 'fmul')
    __sub__ = _arithmetic('sub', 'fsub')
    __floordiv__, __mod__ = _arithmetic('udiv'), _arithmetic('urem')
    __truediv__ = _arithmetic('fdiv', 'fdiv')
    __or__, __and__, __xor__ = _arithmetic('or_'), _arithmetic('and_'), _arithmetic('xor')
    __lshift__, __rshift__ = _arithmetic('shl'), _arithmetic('lshr')
    __lt__ = _arithmetic('icmp_signed', 'fcmp_ordered', ['<'])
    __gt__ = _arithmetic('icmp_signed', 'fcmp_ordered', ['>'])
    at_least = _arithmetic('icmp_signed', 'fcmp_ordered', ['>='])
    at_most = _arithmetic('icmp_signed', 'fcmp_ordered', ['<='])
    differs = _arithmetic('icmp_signed', 'fcmp_unordered', ['!='])

    def __rsub__(self, other: Any) -> 'Number':
        return self * -1 + other

    def __rtruediv__(self, other: Any) -> 'Number':
        return Number(as_type(self.value.type, other)) / self

    def sqrt(self) -> 'Number':
        return Number(intrinsic('sqrt', self.value))

    def exp(self) -> 'Number':
        return Number(intrinsic('exp', self.value))

    def log(self) -> 'Number':
        return Number(intrinsic('log', self.value))

    def __invert__(self) -> 'Number':
        return Number(emit().not_(self.value))

    def __abs__(self) -> 'Number':
        return Number(intrinsic('fabs', self.value))

    def any(self) -> 'Number':
        """Whether a condition holds in any lane."""
        return Number(emit().bitcast(self.value, ir.IntType(self.value.type.count))).differs(0)

    def total(self) -> 'Number':
        """The sum of a vector's numbers."""
        return self._reduced(operator.add)

    def largest(self) -> 'Number':
        """Of a vector that holds no NaN."""
        return self._reduced(lambda first, second: where(first > second, first, second))

    def _reduced(self, combine: Callable[['Number', 'Number'], 'Number']) -> 'Number':
        vector = self
        while (half := vector.value.type.count // 2) > 0:
            vector = combine(picked(vector, vector, range(half)), picked(vector, vector, range(half, 2 * half)))
        return Number(emit().extract_element(vector.value, INT32(0)))

    def __bool__(self) -> bool:
        raise TypeError('a kernel decides with `when` and `where`')


Index = Any
"""A Python ``int``, or a whole ``Number``."""


class Variable(Number):
    """A number that a loop carries from one turn to the next."""

    def __init__(self, start: Number | int) -> None:
        (value,) = _alike(start)
        with emit().goto_entry_block():
            self._address = emit().alloca(value.type)
        self.set(Number(value))

    @property
    def value(self) -> Any:
        return emit().load(self._address)

    def set(self, number: Number) -> None:
        emit().store(number.value, self._address)


def as_type(kind: Any, number: Any) -> Any:
    """``number`` as a value of LLVM's type ``kind``."""
    value = number.value if isinstance(number, Number) else ir.Constant(getattr(kind, 'element', kind), number)
    if isinstance(kind, ir.VectorType) and not isinstance(value.type, ir.VectorType):
        blank = ir.Constant(kind, ir.Undefined)
        first = emit().insert_element(blank, as_type(kind.element, Number(value)), INT32(0))
        return emit().shuffle_vector(first, blank, ir.VectorType(INT32, kind.count)(None))
    if value.type == kind:
        return value
    if isinstance(kind, ir.IntType):
        return emit().trunc(value, kind)
    if isinstance(getattr(value.type, 'element', value.type), ir.FloatType):
        return emit().fpext(value, kind)
    return (emit().sitofp if isinstance(value.type, ir.IntType) else emit().fptrunc)(value, kind)


def _alike(*numbers: Any) -> list[Any]:
    numbers = tuple(Number(number.value) if isinstance(number, Variable) else number for number in numbers)
    kinds = [number.value.type for number in numbers if isinstance(number, Number)] or [INTEGER]
    kind = next((kind for kind in kinds if isinstance(kind, ir.VectorType)), kinds[0])
    return [as_type(kind, number) for number in numbers]


def multiply_add(first: Any, second: Any, addend: Any) -> Number:
    """With one rounding."""
    return Number(intrinsic('fma', *_alike(first, second, addend)))


def where(condition: Number, then: Any, otherwise: Any) -> Number:
    return Number(emit().select(condition.value, *_alike(then, otherwise)))


def minimum(first: Index, second: Index) -> Index:
    less = first < second
    return min(first, second) if isinstance(less, bool) else where(less, first, second)


def picked(first: Number, second: Number, places: Sequence[int]) -> Number:
    """A vector of any length, from those places in two vectors laid end to end."""
    return Number(emit().shuffle_vector(first.value, second.value, ir.VectorType(INT32, len(places))(list(places))))


def gathered(vectors: Sequence[Number], places: Sequence[int | None]) -> Number:
    """A vector from those places in any number of vectors laid end to end. It has zeros for ``None`` and after them."""
    lanes = vectors[0].value.type.count
    result = Number(vectors[0].value.type(None))
    sources = {lane: divmod(place, lanes) for lane, place in enumerate(places) if place is not None}
    for which in sorted({index for index, _ in sources.values()}):
        taken = {lane: lanes + within for lane, (index, within) in sources.items() if index == which}
        result = picked(result, vectors[which], [taken.get(lane, lane) for lane in range(lanes)])
    return result


def totals(vectors: Sequence[Number]) -> list[Number]:
    """The sum of each vector's numbers, packed into as few vectors as hold them. All are added in the same order."""
    lanes, sums = vectors[0].value.type.count, list(vectors)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [picked(*pair, range(0, 2 * lanes, 2)) + picked(*pair, range(1, 2 * lanes, 2)) for pair in pairs]
    return sums


def transposed(rows: Sequence[Number]) -> list[Number]:
    """The columns of a square of vectors. Each pass interleaves the rows of its first half with those of the second."""
    size, values = len(rows), list(rows)
    zipped = [lane + size * side for lane in range(size) for side in (0, 1)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(values[: size // 2], values[size // 2 :], strict=True)
        values = [picked(*pair, half) for pair in pairs for half in (zipped[:size], zipped[size:])]
    return values


def intrinsic(name: str, *args: Any, result: Any = None) -> Any:
    """LLVM corrects the part of the name that tells the types apart, so any that is unique will do."""
    kind = ir.FunctionType(result or args[0].type, [arg.type for arg in args])
    module, name = emit().module, f'llvm.{name}.{"".join(filter(str.isalnum, str(kind)))}'
    return emit().call(module.globals.get(name) or ir.Function(module, kind, name), args)


def when(condition: Number) -> contextlib.AbstractContextManager[Any]:
    return emit().if_then(condition.value)


def loop(stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Number]:
    """A loop in the machine code: the body of ``for i in loop(n)`` is traced once."""
    index, builder = Variable(start), emit()
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch((index < stop).value, body, after)
    builder.position_at_end(body)
    yield Number(index.value)
    index.set(index + step)
    builder.cbranch((index < stop).value, body, after)
    builder.position_at_end(after)


def strips(size: Index, width: int) -> Iterator[tuple[Index, Index]]:
    """Where each strip of ``range(size)`` starts, and ``None``; or its length, if it is a shorter last one.

    Whole strips are traced apart from the last, because masked stores are the slower ones.
    """
    whole = size - size % width
    for start in loop(whole, step=width):
        yield start, None
    if not isinstance(size, int):
        with when(size % width > 0):
            yield whole, size - whole
    elif size % width:
        yield whole, size - whole


def shared_runs(count: Index) -> Iterator[tuple[Number, Number]]:
    """Once in a kernel, outside its loops: the start and stop of each thread's share of ``range(count)``."""
    builder, taken, threads = emit(), TRACE.get().taken, TRACE.get().threads
    run = (threads + count - 1) // threads
    for _ in loop(threads):  # OpenMP may start fewer threads than it was asked for.
        start = Number(builder.atomic_rmw('add', taken, INTEGER(1), 'monotonic')) * run
        with when(start < count):
            yield start, minimum(start + run, count)


def shared_loop(count: Index) -> Iterator[Number]:
    """An outermost loop whose turns are independent."""
    for start, stop in shared_runs(count):
        yield from loop(stop, start)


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
        region = note([kind, kind, INTEGER(0)])
        return Array(address, self.element, self.lanes, shape, strides, (), region).bounded(length)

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

    def constants(self, numbers: Sequence[int]) -> Number:
        """A vector of this array's type that starts with these."""
        return Number(ir.VectorType(self.element, self.lanes)([*numbers, *[0] * (self.lanes - len(numbers))]))

    def scalar(self) -> Number:
        value = self._noted(emit().load(self._checked(1), typ=self.element))
        return Number(emit().sext(value, INTEGER) if isinstance(self.element, ir.IntType) else value)

    def vector(self, count: Index = None) -> Number:
        """If ``count`` is given, no more than that many numbers are read, and the rest are zeros."""
        kind, address = ir.VectorType(self.element, self.lanes), self._checked(self.lanes, count)
        if (mask := self._mask(count)) is None:
            return Number(self._noted(emit().load(address, typ=kind, align=1)))
        return Number(self._noted(intrinsic('masked.load', address, INT32(1), mask, kind(None), result=kind)))

    def vectors(self, length: int) -> list[Number]:
        """That many neighbouring numbers, and zeros to fill the last vector."""
        return [self.strided(1)[start].vector(length - start) for start in range(0, length, self.lanes)]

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

    def first(self, count: Index) -> Number:
        """A condition that holds in the first ``count`` lanes."""
        return Number(ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))) < count

    def _mask(self, count: Index) -> Any:
        if count is None or isinstance(count, int) and count >= self.lanes:
            return None
        return self.first(count).value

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
