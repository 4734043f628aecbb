"""What a kernel is written in: numbers and loops that emit LLVM's instructions."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
    differs = _arithmetic('icmp_signed', 'fcmp_unordered', ['!='])

    def __rsub__(self, other: Any) -> 'Number':
        return self * -1 + other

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
        vector = self
        while (half := vector.value.type.count // 2) > 0:
            vector = picked(vector, vector, range(half)) + picked(vector, vector, range(half, 2 * half))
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
    with when(size % width > 0):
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
