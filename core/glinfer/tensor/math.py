"""Arithmetic. Each function takes tensors, which broadcast, or the elements inside a `map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from glinfer.dtypes import DType
from glinfer.ir import expr as ex
from glinfer.ir.graph import ReduceOp, Tensor, elementwise, reduce_
from glinfer.ir.node import Expr
from glinfer.ir.sizes import product
from glinfer.tensor.views import axis_of


def _lift(function: Callable[..., Expr], *operands: Any, dtype: DType | None = None) -> Any:
    if any(isinstance(x, Tensor) for x in operands):
        return elementwise(function, *operands, dtype=dtype)
    return function(*operands)


def _function(op: str) -> Callable[..., Any]:
    return functools.partial(_lift, functools.partial(ex.apply, op))


floor, ceil, trunc, round_even = map(_function, ("floor", "ceil", "trunc", "round"))
sqrt, exp, expm1, log, log1p = map(_function, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, asin, acos, atan = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, sigmoid, isnan, isinf = map(_function, ("erf", "sigmoid", "isnan", "isinf"))
minimum, maximum, fmod, where = map(_function, ("min", "max", "rem", "where"))


def clip(x: Any, low: Any, high: Any) -> Any:
    return _lift(lambda x, low, high: minimum(maximum(x, low), high), x, low, high)


def cast(x: Any, dtype: DType) -> Any:
    """Convert as ONNX does: floats truncate, integers wrap, and float16 and bfloat16 round."""
    if isinstance(x, Tensor) and x.dtype == dtype:
        return x
    return _lift(lambda value: ex.cast(ex.as_expr(value), dtype), x, dtype=dtype)


def bitcast(x: Any, dtype: DType) -> Any:
    """The same bits as another type of the same width."""
    return _lift(lambda value: ex.bitcast(value, dtype), x, dtype=dtype)


def reduce_axes(op: ReduceOp, x: Tensor, axes: Sequence[Any], keepdims: bool = False) -> Tensor:
    """Combine the elements of x along some axes."""
    inner = sorted({axis_of(axis, x.ndim) for axis in axes})
    outer = [axis for axis in range(x.ndim) if keepdims or axis not in inner]

    def element(index: Sequence[Expr], reduced: Sequence[Expr]) -> Expr:
        position = dict(zip(outer, index, strict=True)) | dict(zip(inner, reduced, strict=True))
        return x[[position[axis] for axis in range(x.ndim)]]

    return reduce_(op, [1 if axis in inner else x.shape[axis] for axis in outer], [x.shape[a] for a in inner], element)


def mean(x: Tensor, axes: Sequence[Any], keepdims: bool = False) -> Tensor:
    return reduce_axes("add", x, axes, keepdims) / product(x.shape[a] for a in {axis_of(a, x.ndim) for a in axes})
