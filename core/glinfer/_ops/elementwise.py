"""Arithmetic, comparison and logic on single elements."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import as_float, constant_number, one_of, scalar
from glinfer._ops.table import Table
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()

_FLOAT32_MAX = float(np.finfo(np.float32).max)

#: Each function is listed under its operator's name and first opset.
_UNARY: dict[tuple[str, int], Callable[[Any], Any]] = {
    ("Abs", 6): abs,
    ("Acos", 7): T.acos,
    ("Acosh", 9): T.acosh,
    ("Asin", 7): T.asin,
    ("Asinh", 9): T.asinh,
    ("Atan", 7): T.atan,
    ("Atanh", 9): T.atanh,
    ("BitwiseNot", 18): operator.invert,
    ("Ceil", 6): T.ceil,
    ("Cos", 7): T.cos,
    ("Cosh", 9): T.cosh,
    ("Erf", 9): lambda x: T.erf(as_float(x)),
    ("Exp", 6): T.exp,
    ("Expm1", 29): T.expm1,
    ("Floor", 6): T.floor,
    ("IsNaN", 9): T.isnan,
    ("Log", 6): T.log,
    ("Log1p", 29): T.log1p,
    ("Neg", 6): operator.neg,
    ("Not", 1): operator.invert,
    ("Reciprocal", 6): lambda x: 1 / x,
    ("Round", 11): T.round_even,
    ("Sigmoid", 6): T.sigmoid,
    ("Sin", 7): T.sin,
    ("Sinh", 9): T.sinh,
    ("Sqrt", 6): T.sqrt,
    ("Tan", 7): T.tan,
    ("Tanh", 6): T.tanh,
}

_BINARY: dict[tuple[str, int], Callable[[Any, Any], Any]] = {
    ("Add", 7): operator.add,
    ("And", 7): operator.and_,
    ("BitwiseAnd", 18): operator.and_,
    ("BitwiseOr", 18): operator.or_,
    ("BitwiseXor", 18): operator.xor,
    ("Div", 7): operator.truediv,
    ("Equal", 7): operator.eq,
    ("Greater", 7): operator.gt,
    ("GreaterOrEqual", 12): operator.ge,
    ("Less", 7): operator.lt,
    ("LessOrEqual", 12): operator.le,
    ("Mul", 7): operator.mul,
    ("Or", 7): operator.or_,
    ("Sub", 7): operator.sub,
    ("Xor", 7): operator.xor,
}

#: Constant exponents that need no call of pow, which is slow in a shader that has to make it exact.
_FLOAT_POWERS: dict[float, Callable[[Expr], Any]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: T.where(x == -math.inf, math.inf, abs(T.sqrt(x))),
    -0.5: lambda x: T.where(x == -math.inf, 0.0, 1 / abs(T.sqrt(x))),
}


def _unary(function: Callable[[Any], Any]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: function(a, b)


for (name, since), unary in _UNARY.items():
    OPERATORS.op(name, since=since)(_unary(unary))
for (name, since), binary in _BINARY.items():
    OPERATORS.op(name, since=since)(_binary(binary))


@OPERATORS.op("Sum", since=6)
def sum_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(operator.add, others, first)


@OPERATORS.op("Mean", since=6)
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum_(first, *others) / (1 + len(others))


@OPERATORS.op("Min", since=6)
def min_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(T.minimum, others, first)


@OPERATORS.op("Max", since=6)
def max_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(T.maximum, others, first)


@OPERATORS.op("Pow", since=7)
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = constant_number(y)
    if dtypes.is_float(x.dtype):
        if exponent in _FLOAT_POWERS:
            return T.elementwise(lambda base, _: _FLOAT_POWERS[exponent](base), x, y)
    elif dtypes.is_float(y.dtype) and not (exponent is not None and exponent.is_integer() and abs(exponent) < 64):
        return T.elementwise(lambda a, b: T.cast(a, dtypes.FLOAT64) ** T.cast(b, dtypes.FLOAT64), x, y, dtype=x.dtype)
    return T.elementwise(lambda base, times: base ** T.cast(times, base.dtype), x, y, dtype=x.dtype)


@OPERATORS.op("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return T.elementwise(T.fmod if fmod else operator.mod, a, b)


@OPERATORS.op("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return x << y if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT" else x >> y


@OPERATORS.op("Sign", since=9)
def sign(x: Tensor) -> Tensor:
    return T.elementwise(lambda v: T.where(v > 0, 1, T.where(v < 0, -1, v)), x)


@OPERATORS.op("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return T.elementwise(T.isinf, x)
    if detect_negative or detect_positive:
        return x == (math.inf if detect_positive else -math.inf)
    return T.full(x.shape, False, dtypes.BOOL)


@OPERATORS.op("Where", since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return T.elementwise(T.where, condition, x, y)


@OPERATORS.op("Clip", since=6)
def clip_by_attributes(x: Tensor, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Tensor:
    return T.elementwise(T.clip, x, min, max)


@OPERATORS.op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def element(value: Expr) -> Any:
        value = value if low is None else T.maximum(value, scalar(low))
        return value if high is None else T.minimum(value, scalar(high))

    return T.elementwise(element, x)
