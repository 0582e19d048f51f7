"""Operators that make a tensor from attributes and sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import SparseTensorProto, numpy_helper

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import scalar
from glinfer._ops.table import Table
from glinfer.dtypes import Array
from glinfer.errors import ModelError
from glinfer.ir import as_expr, lower_bound, maximum, upper_bound
from glinfer.ir.known import known_values
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()


@OPERATORS.op("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: SparseTensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Tensor:
    forms = [
        (value, None),
        (None if sparse_value is None else _dense(sparse_value), None),
        *((numbers, dtypes.FLOAT32) for numbers in (value_float, value_floats)),
        *((numbers, dtypes.INT64) for numbers in (value_int, value_ints)),
        *((texts, dtypes.STRING) for texts in (value_string, value_strings)),
    ]
    given = [T.constant(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"a constant has one value, not {len(given)}")
    return given[0]


def _dense(sparse: SparseTensorProto) -> Array:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(sparse.dims, "" if values.dtype == dtypes.STRING else 0, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


@OPERATORS.op("ConstantOfShape", since=9)
def constant_of_shape(shape: T.Ints, *, value: Array | None = None) -> Tensor:
    fill = T.constant(np.float32(0) if value is None else value)
    return T.full(shape, scalar(fill), fill.dtype)


@OPERATORS.op("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise ModelError(f"expected a matrix, not the shape {list(x.shape)}")
    return T.map(x.shape, lambda row, column: column - row == k, x.dtype if dtype is None else dtypes.from_onnx(dtype))


@OPERATORS.op("Range", since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """Each element is computed on its own, in float32 or wider, which serves every `stash_type`."""
    first, last, step = (_planned(x) for x in (start, limit, delta))
    if step == 0:
        raise ModelError("delta cannot be 0")
    if any(isinstance(number, float) for number in (first, last, step)):
        count: Size = max(math.ceil((float(last) - float(first)) / float(step)), 0)
    else:
        count = maximum(-((first - last) // step), 0)
        if all(max(-lower_bound(n), upper_bound(n)) < 2**30 for n in (first, last, step)):
            return T.map([count], lambda i: as_expr(i, dtypes.INT64) * step + first, start.dtype)
    origin = scalar(start)
    return T.map([count], lambda i: origin + as_expr(i, origin.dtype) * scalar(delta), start.dtype)


def _planned(x: Tensor) -> Any:
    """A scalar's value while planning: a size, or a float if it is not whole."""
    number = known_values(x).item()
    return int(number) if isinstance(number, float) and number.is_integer() else number


@OPERATORS.op("OneHot", since=9)
def one_hot_from_front(indices: Tensor, depth: T.Int, values: Tensor, *, axis: int = -1) -> Tensor:
    return _one_hot(indices, depth, values, axis, from_end=False)


@OPERATORS.op("OneHot", since=11)
def one_hot(indices: Tensor, depth: T.Int, values: Tensor, *, axis: int = -1) -> Tensor:
    return _one_hot(indices, depth, values, axis, from_end=True)


def _one_hot(indices: Tensor, depth: Size, values: Tensor, axis: int, *, from_end: bool) -> Tensor:
    if values.shape != (2,):
        raise ModelError(f"values must be [off, on], not of the shape {list(values.shape)}")
    axis = T.axis_of(axis, indices.ndim + 1)

    def element(*i: Expr) -> Any:
        index = indices[i[:axis] + i[axis + 1 :]]
        if index.dtype.kind == "f":
            index = T.trunc(index)
        elif index.dtype.itemsize < 4:
            index = T.cast(index, dtypes.INT32)
        hit = index == i[axis]
        if from_end and index.dtype.kind != "u":
            hit = hit | (index == i[axis] - depth)
        return T.where(hit, values[1], values[0])

    return T.map((*indices.shape[:axis], depth, *indices.shape[axis:]), element, values.dtype)
