"""Chains of pointwise operators, as data that a kernel is compiled from."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fling.engine.backends.cpu.planes.pools import Pool
from fling.jit.functions import clamp, exp, expm1, normal, sigmoid, tanh
from fling.jit.language import Number, multiply_add, where
from fling.utils.torch_internals import aten_op, op_schema

_CUBIC, _TWICE_SLOPE = 0.044715, 2 * math.sqrt(2 / math.pi)
"""Of GELU's approximation by a hyperbolic tangent, which is ``x`` times a sigmoid."""


def _gelu_gate(x: Number, approximate: str) -> tuple[Number, Number]:
    """The factor by which GELU multiplies ``x``, and its derivative."""
    if approximate == 'none':
        return normal(x)
    gate = sigmoid(x * multiply_add(x * x, _CUBIC * _TWICE_SLOPE, _TWICE_SLOPE))
    return gate, gate * (1 - gate) * multiply_add(x * x, 3 * _CUBIC * _TWICE_SLOPE, _TWICE_SLOPE)


def _gelu_backward(g: Number, x: Number, approximate: str) -> Number:
    gate, slope = _gelu_gate(x, approximate)
    return g * multiply_add(x, slope, gate)


def _silu_backward(g: Number, x: Number) -> Number:
    gate = sigmoid(x)
    return g * gate * multiply_add(x, 1 - gate, 1)


def _elu_backward(g: Number, alpha: float, scale: float, steepness: float, is_result: bool, x: Number) -> Number:
    below = x + alpha * scale if is_result else exp(x * steepness) * (alpha * scale)
    return g * where(x > 0, scale, below * steepness)


FUNCTIONS: dict[str, Callable[..., Number]] = {
    **dict.fromkeys(('add.Tensor', 'add.Scalar'), lambda x, other, alpha: x + other * alpha),
    **dict.fromkeys(('sub.Tensor', 'sub.Scalar'), lambda x, other, alpha: x - other * alpha),
    **dict.fromkeys(('mul.Tensor', 'mul.Scalar'), operator.mul),
    **dict.fromkeys(('div.Tensor', 'div.Scalar'), operator.truediv),
    'addcmul': lambda x, first, second, value: multiply_add(first * value, second, x),
    'relu': lambda x: where(x < 0, 0, x),
    'threshold_backward': lambda g, x, threshold: where(x.at_most(threshold), 0, g),
    'leaky_relu': lambda x, slope: where(x > 0, x, x * slope),
    'leaky_relu_backward': lambda g, x, slope, _: where(x > 0, g, g * slope),
    'hardtanh': clamp,
    'hardtanh_backward': lambda g, x, low, high: where((x > low) & (x < high), g, 0),
    'elu': lambda x, alpha, scale, steepness: where(x > 0, x, expm1(x * steepness) * alpha) * scale,
    'elu_backward': _elu_backward,
    'gelu': lambda x, approximate: x * _gelu_gate(x, approximate)[0],
    'gelu_backward': _gelu_backward,
    'silu': lambda x: x / (1 + exp(x * -1)),
    'silu_backward': _silu_backward,
    'sigmoid': sigmoid,
    'sigmoid_backward': lambda g, y: g * (1 - y) * y,
    'tanh': tanh,
    'tanh_backward': lambda g, y: g * (1 - y * y),
}
"""By the names of ATen's overloads. Each takes all of the operator's arguments by position."""


def takes(name: str, options: Sequence[Any]) -> bool:
    """Whether a formula can have this operator. ``options`` has its arguments, with ``None`` for each tensor.

    A kernel is tested on small whole numbers, so its results for those must be finite.
    """
    moderate = all(type(x) in (str, type(None)) or (type(x) in (bool, int, float) and _is_moderate(x)) for x in options)
    if name not in FUNCTIONS or options[0] is not None or not moderate:
        return False
    if name.startswith('elu'):
        return options[3] > 0
    return bool(options[1]) if name.startswith('div') else True


def _is_moderate(number: float) -> bool:
    return not number or 1e-6 <= abs(number) <= 1e6


class Slot(NamedTuple):
    """Names one of a formula's values: first come its operands, and then the results of its steps."""

    place: int


class Operand(NamedTuple):
    """``[clients, batch, C, H, W]``, where any of the first three axes may have length 1."""

    uniform: bool = False
    """Whether it has a single number for each plane."""
    pool: Pool | None = None
    """It is the gradient of this pool's result, and stands for that of the pool's input. Any winners follow it."""


class Formula(NamedTuple):
    """Its result is its last value."""

    sides: tuple[int, ...]
    operands: tuple[Operand, ...]
    steps: tuple[tuple[str, tuple[Any, ...]], ...]

    def of(
        self, operands: Sequence[Any], functions: Callable[[str], Callable[..., Any]] = FUNCTIONS.__getitem__
    ) -> Any:
        values = list(operands)
        for name, args in self.steps:
            values.append(functions(name)(*(values[arg.place] if type(arg) is Slot else arg for arg in args)))
        return values[-1]

    def by_torch(self, operands: Sequence[Tensor]) -> Tensor:
        return self.of(operands, lambda name: functools.partial(_call_aten, name))


def _call_aten(name: str, *args: Any) -> Tensor:
    op = aten_op(name if '.' in name else f'{name}.default')
    return op(**{argument.name: arg for argument, arg in zip(op_schema(op).arguments, args, strict=True)})
