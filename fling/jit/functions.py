"""Functions of real vectors. In float32 they are inlined, and right to a few roundings; in float64 they are libm's."""

import math
from collections.abc import Sequence
from typing import Any

from fling.jit.language import INT32, Number, emit, intrinsic, ir, multiply_add, where

_ROUNDING = 1.5 * 2**23 + 127
"""Adding it rounds a float32 to a whole number, and leaves that in the lowest bits with an exponent's bias."""
_LOG_TWO = 0.693359375, math.log(2) - 0.693359375
"""In two parts. Multiples of the first are exact."""
_ERFC_SCALE, _ERFC_TERMS = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
"""Formula 7.1.26 of Abramowitz and Stegun, which torch's own vectors use too. It is off by 1.5e-7 at the most."""


def _is_double(x: Number) -> bool:
    return isinstance(x.value.type.element, ir.DoubleType)


def _from_libm(name: str, x: Number) -> Number:
    builder, kind, result = emit(), x.value.type.element, x.value
    function = builder.module.globals.get(name) or ir.Function(builder.module, ir.FunctionType(kind, [kind]), name)
    for lane in map(INT32, range(result.type.count)):
        result = builder.insert_element(result, builder.call(function, [builder.extract_element(result, lane)]), lane)
    return Number(result)


def _polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """The constant comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(x, total, coefficient)
    return total


def clamp(x: Number, low: float, high: float) -> Number:
    """NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _exp_parts(x: Number) -> tuple[Number, Number, Number]:
    """``exp(x)`` as ``power * (1 + rest * series)``. The power of two is 0 below -87.7, and infinite above 88.4."""
    x = clamp(x, -88, 89)
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDING)
    whole, kind = shifted - _ROUNDING, x.value.type
    rest = multiply_add(whole, -_LOG_TWO[1], multiply_add(whole, -_LOG_TWO[0], x))
    bits = Number(emit().bitcast(shifted.value, ir.VectorType(INT32, kind.count))) << 23
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(1, 7)])
    return Number(emit().bitcast(bits.value, kind)), rest, series


def exp(x: Number) -> Number:
    if _is_double(x):
        return _from_libm('exp', x)
    power, rest, series = _exp_parts(x)
    return power * multiply_add(rest, series, 1)


def expm1(x: Number) -> Number:
    """For ``x`` below 88."""
    if _is_double(x):
        return _from_libm('expm1', x)
    power, rest, series = _exp_parts(x)
    return multiply_add(power, rest * series, power - 1)


def sigmoid(x: Number) -> Number:
    return 1 / (1 + exp(x * -1))


def tanh(x: Number) -> Number:
    less = expm1(abs(x) * -2)
    return Number(intrinsic('copysign', (less / (less + 2)).value, x.value))


def normal(x: Number) -> tuple[Number, Number]:
    """The standard normal distribution's function, and its density."""
    bell = exp(x * x * -0.5)
    density = bell * (2 * math.pi) ** -0.5
    if _is_double(x):
        return _from_libm('erfc', x * -(0.5**0.5)) * 0.5, density
    t = 1 / multiply_add(abs(x), _ERFC_SCALE * 0.5**0.5, 1)
    tail = _polynomial(t, [term / 2 for term in _ERFC_TERMS]) * (t * bell)
    return where(x > 0, 1 - tail, tail), density
