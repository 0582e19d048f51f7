"""Operators that combine the elements along axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import as_float
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import ReduceOp, at_most, is_empty
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()

_Reduction = Callable[[Tensor, Sequence[Size], bool], Any]
_sum = functools.partial(T.reduce_axes, "add")


def log_sum_exp(x: Tensor, axes: Sequence[Size], keepdims: bool) -> Any:
    x = as_float(x)
    peak = T.reduce_axes("max", x, axes, keepdims=True)
    shift = T.elementwise(lambda value: T.where(T.isinf(value), 0, value), peak)
    total = _sum(T.exp(x - shift), axes, keepdims)
    return T.log(total) + T.reshape(shift, total.shape)


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda x, axes, keepdims: _sum(abs(x), axes, keepdims),
    "ReduceL2": lambda x, axes, keepdims: T.sqrt(_sum(as_float(x) ** 2, axes, keepdims)),
    "ReduceLogSum": lambda x, axes, keepdims: T.log(_sum(as_float(x), axes, keepdims)),
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": functools.partial(T.reduce_axes, "max"),
    "ReduceMean": T.mean,
    "ReduceMin": functools.partial(T.reduce_axes, "min"),
    "ReduceProd": functools.partial(T.reduce_axes, "mul"),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes, keepdims: _sum(x * x, axes, keepdims),
}


def _contract(reduction: _Reduction) -> Callable[..., Any]:
    def reduce(x: Tensor, axes: T.Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        result = reduction(x, axes if axes or noop_with_empty_axes else range(x.ndim), bool(keepdims))
        return result if dtypes.is_float(x.dtype) else T.cast(result, x.dtype)

    return reduce


for name, reduction in _REDUCTIONS.items():
    OPERATORS.op(name)(_contract(reduction))


@OPERATORS.op("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    return T.cast(position_of("max", x, axis, bool(keepdims), bool(select_last_index)), dtypes.INT64)


@OPERATORS.op("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    return T.cast(position_of("min", x, axis, bool(keepdims), bool(select_last_index)), dtypes.INT64)


def position_of(extreme: ReduceOp, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    """Where along an axis the least or greatest element is. A NaN counts as both, as in NumPy."""
    axis = T.axis_of(axis, x.ndim)
    if x.shape[axis] < at_most(1, T.product(T.replaced(x.shape, axis, 1))):
        raise ModelError(f"axis {axis} of {list(x.shape)} has no element to choose")
    # The second pass must see the very values that the first saw, which arithmetic fused into each might not give.
    values = T.stored(x)
    best = T.reduce_axes(extreme, values, [axis], keepdims=True)

    def candidate(*i: Expr) -> Any:
        value = values[i]
        found = value == best[T.replaced(i, axis, 0)]
        if value.dtype.kind == "f":
            found = found | T.isnan(value)
        return T.where(found, i[axis], 0 if last else x.shape[axis] - 1)

    return T.reduce_axes("max" if last else "min", T.map(x.shape, candidate), [axis], keepdims)


@OPERATORS.op("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return T.softmax(x, axis)


@OPERATORS.op("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - T.reduce_axes("max", x, [axis], keepdims=True)
    # The peak's own term, 1, stays out of the sum. Otherwise a likely class would round to a log probability of 0.
    peaks = _sum(T.cast(shifted == 0, dtypes.compute_type(x.dtype)), [axis], keepdims=True)
    others = _sum(T.elementwise(lambda v: T.where(v == 0, 0, T.exp(v)), shifted), [axis], keepdims=True)
    result: Tensor = shifted - T.log1p(others + (peaks - 1))
    return result


@OPERATORS.op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = T.axis_of(axis, x.ndim)
    if is_empty(x.size) or x.shape[axis] == 0:
        return x
    first = position_of("max", x, axis, keepdims=True, last=False)
    return T.map(x.shape, lambda *i: first[T.replaced(i, axis, 0)] == i[axis], x.dtype)


def _over_trailing_axes(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """The meaning before opset 13: a row is all of the axes from `axis` on."""

    def flattened(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = T.axis_of(axis, x.ndim)
        return T.reshape(function(T.reshape(x, (*x.shape[:axis], T.product(x.shape[axis:])))), x.shape)

    return flattened


for name, function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    OPERATORS.op(name)(_over_trailing_axes(function))
