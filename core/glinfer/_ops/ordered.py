"""Operators that depend on the order of the elements along an axis: running totals and TopK."""

import math
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.reductions import log_sum_exp, position_of
from glinfer._ops.table import Table
from glinfer.ir import ReduceOp, identity_of, same_size
from glinfer.tensor import Size, Tensor
from glinfer.tensor.scans import passes_of

OPERATORS = Table()


@OPERATORS.op("CumSum", since=11)
def cumulative_sum(x: Tensor, axis: T.Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _cumulative("add", x, T.axis_of(axis, x.ndim), bool(exclusive), bool(reverse))


@OPERATORS.op("CumProd", since=26)
def cumulative_product(x: Tensor, axis: T.Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _cumulative("mul", x, T.axis_of(axis, x.ndim), bool(exclusive), bool(reverse))


def _cumulative(op: ReduceOp, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    length, start = x.shape[axis], identity_of(op, dtypes.compute_type(x.dtype))

    def directed(tensor: Tensor) -> Tensor:
        return T.narrow(tensor, axis, length - 1, length, -1) if reverse else tensor

    totals = T.scan(op, directed(x), axis)
    if not exclusive:
        return directed(totals)
    return directed(T.map(x.shape, lambda *i: T.load_or(totals, T.replaced(i, axis, i[axis] - 1), start), x.dtype))


@OPERATORS.op("LogCumSumExp", since=29)
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    def combined(rows: Tensor, stride: int, count: Size) -> Any:
        windows = T.map((*rows.shape, count), lambda *i: T.load_or(rows, (*i[:-2], i[-2] - i[-1] * stride), -math.inf))
        return log_sum_exp(windows, [-1], False)

    rows = T.move_axis(x, axis, -1)
    for stride, count in passes_of(rows):
        rows = combined(rows, stride, count)
    return T.move_axis(rows, -1, axis)


@OPERATORS.op("TopK")
def top_k(x: Tensor, k: T.Int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """The results are always sorted, which is one of the orders that `sorted=0` allows."""
    axis = T.axis_of(axis, x.ndim)
    if same_size(k, 1) and largest:
        order = position_of("max", x, axis, keepdims=True, last=False)
    else:
        order = T.argsort(x, axis, descending=bool(largest), count=k)
    return T.map(order.shape, lambda *i: x[T.replaced(i, axis, order[i])], x.dtype), T.cast(order, dtypes.INT64)
