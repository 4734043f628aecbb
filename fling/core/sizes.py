"""Turns torch's symbolic sizes into steps that compute them, and its assumptions about them into run-time checks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from fling.core.errors import CoreTypeError
from fling.core.steps import Slot

_OPERATORS = {
    'add': 'Add',
    'mul': 'Mul',
    'floordiv': 'FloorDiv CleanDiv',
    'truediv': 'IntTrueDiv FloatTrueDiv',
    'mod': 'Mod PythonMod',
    'pow': 'Pow PowByNatural FloatPow',
    'abs': 'Abs',
    'min': 'Min',
    'max': 'Max',
    'float': 'ToFloat',
    'int': 'TruncToInt',
    'floor': 'FloorToInt floor',
    'ceil': 'CeilToInt ceiling',
    'sqrt': 'OpaqueUnaryFn_sqrt',
    'eq': 'Equality',
    'ne': 'Unequality',
    'lt': 'StrictLessThan',
    'le': 'LessThan',
    'gt': 'StrictGreaterThan',
    'ge': 'GreaterThan',
    'and': 'And',
    'or': 'Or',
    'not': 'Not',
}
_BY_CLASS = {name: f'size.{op}' for op, names in _OPERATORS.items() for name in names.split()}


class Sizes:
    """The symbols of one local body: each is the size of some tensor along an axis, or a number read from one."""

    def __init__(self, shape_env: Any, parent: 'Sizes | None') -> None:
        self._shape_env = shape_env
        self._parent = parent
        self._origins: dict[sympy.Symbol, tuple[Any, Any, int | None]] = {}
        self._first_guard = len(shape_env.guards)
        self._checked_inside: set[int] = set()
        self._shortcuts: set[int] = set()

    @contextlib.contextmanager
    def inside_torch(self) -> Iterator[None]:
        """Marks assumptions as torch's own. It asks whether a size is 1 only to skip work, so 1 may pass later."""
        first = len(self._shape_env.guards)
        yield
        self._shortcuts.update(range(first, len(self._shape_env.guards)))

    def _condition(self, index: int) -> Any:
        condition = self._shape_env.guards[index].expr
        symbols = condition.free_symbols
        two_or_more = {symbol: sympy.Dummy(integer=True, positive=True) + 1 for symbol in symbols}
        if index in self._shortcuts and condition.xreplace(two_or_more) is sympy.true:
            return sympy.Or(condition, *(sympy.Eq(symbol, 1) for symbol in symbols))
        return condition

    def learn(self, source: Any) -> None:
        fake = source.fake
        for axis, size in enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]:
            if hasattr(size, 'node') and size.node.expr.is_Symbol and not self._knows(size.node.expr):
                self._origins[size.node.expr] = size, source, axis

    def _chain(self) -> Iterator['Sizes']:
        yield self
        if self._parent is not None:
            yield from self._parent._chain()

    def _knows(self, symbol: sympy.Symbol) -> bool:
        return any(symbol in sizes._origins for sizes in self._chain())

    def _origin(self, symbol: sympy.Symbol) -> tuple[Any, Any, int | None]:
        origins = {name: origin for sizes in self._chain() for name, origin in sizes._origins.items()}
        # Once two sizes are found equal, torch may write either symbol for both.
        found = origins.get(symbol) or next((item for item in origins.values() if item[0].node.expr == symbol), None)
        if found is None:
            raise CoreTypeError('cannot tell where a size in the body comes from; use an `eager_computation`')
        return found

    def argument(self, number: Any, segment: Any) -> Any:
        return self._emit(number.node.expr, segment)

    def _emit(self, expression: Any, segment: Any) -> Any:
        if expression.is_Symbol:
            _, source, axis = self._origin(expression)
            slot = segment.slot_of(source)
            return slot if axis is None else Slot(*segment.emit('size.of', [slot, axis]))
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        op = _BY_CLASS.get(type(expression).__name__)
        if op is None:
            raise CoreTypeError(f'cannot record {expression} on a `?` size; make the size a tensor first')
        first, *rest = (self._emit(operand, segment) for operand in expression.args)
        if not rest:
            return Slot(*segment.emit(op, [first]))
        return functools.reduce(lambda left, right: Slot(*segment.emit(op, [left, right])), rest, first)

    def emit_checks(self, segment: Any) -> bool:
        """Write a check for each assumption that tracing this body made. Returns whether there was any."""
        for size, source, axis in self._origins.values():
            if source.node is not None and size.node.expr.is_Number:
                raise CoreTypeError(
                    f'the body needs a number for the `?` in axis {axis} of {source.node.type}, as int(), range() and '
                    'loops over a tensor do; use tensor operations, a fixed size, or a sequence'
                )
        own = set(range(self._first_guard, len(self._shape_env.guards))) - self._checked_inside
        for sizes in self._chain():
            sizes._checked_inside |= own
        conditions = [item for item in dict.fromkeys(map(self._condition, sorted(own))) if item is not sympy.true]
        for condition in conditions:
            symbols = sorted(condition.free_symbols, key=list(self._all_symbols()).index)
            names = {symbol: sympy.Symbol(f'size{number}') for number, symbol in enumerate(symbols, 1)}
            shown = condition.xreplace(names)
            text = f'{shown.lhs} {shown.rel_op} {shown.rhs}' if getattr(shown, 'is_Relational', False) else str(shown)
            holds, *values = (self._emit(expression, segment) for expression in (condition, *symbols))
            segment.emit('size.check', [holds, text, *values], outputs=0)
        return bool(conditions)

    def _all_symbols(self) -> Iterator[sympy.Symbol]:
        for sizes in self._chain():
            yield from sizes._origins
