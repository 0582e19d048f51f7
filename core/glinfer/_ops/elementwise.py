"""Operators on single elements."""

import operator

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.tensor import Tensor

OPERATORS = Table()

for name, function in {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Equal": operator.eq,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
}.items():
    OPERATORS.op(name, since=7)(lambda a, b, *, f=function: f(a, b))
for name, function in {
    "Sqrt": T.sqrt,
    "Erf": T.erf,
    "Tanh": T.tanh,
    "Sigmoid": T.sigmoid,
    "IsNaN": T.isnan,
    "Identity": lambda x: x,
    "Relu": lambda x: T.maximum(x, 0),
}.items():
    OPERATORS.op(name)(lambda x, *, f=function: f(x))


@OPERATORS.op("Pow", since=7)
def power(x: Tensor, y: Tensor) -> Tensor:
    return x ** T.cast(y, x.dtype)


@OPERATORS.op("Where", since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return T.where(condition, x, y)


@OPERATORS.op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else T.maximum(x, low)
    return x if high is None else T.minimum(x, high)


@OPERATORS.op("Cast", since=6)
def cast(x: Tensor, *, to: int) -> Tensor:
    return T.cast(x, dtypes.from_onnx(to))
