"""Linear quantization. Integer sums are exact, and weights are widened only as a product loads them."""

from typing import Any

import numpy as np
from onnx import TensorProto

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.convolution import conv
from glinfer._ops.narrow_floats import NARROW_FLOATS, NarrowFloat
from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT32, INT32, UINT8, DType
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import Depends
from glinfer.ir.known import known_array
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()

_QUANTIZED_FLOATS = NARROW_FLOATS | {
    dtypes.from_onnx(code): NarrowFloat(mantissa_bits, least_exponent, greatest, greatest)
    for name, mantissa_bits, least_exponent, greatest in (("FLOAT6E2M3", 3, 0, 7.5), ("FLOAT6E3M2", 2, -2, 28.0))
    if (code := getattr(TensorProto, name, None))  # an older onnx has no float6
}


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole tensor, an axis or blocks along it, shaped to broadcast against x."""
    if parameter.size == 1:
        return T.reshape(parameter, ())
    axis = T.axis_of(axis, x.ndim)
    if block_size > 0 and parameter.shape == T.replaced(x.shape, axis, T.ceil_div(x.shape[axis], block_size)):
        return T.map(x.shape, lambda *i: parameter[T.replaced(i, axis, i[axis] // block_size)], parameter.dtype)
    if block_size or parameter.shape != (x.shape[axis],):
        raise ModelError(f"a scale or zero point {list(parameter.shape)} does not fit axis {axis} of {list(x.shape)}")
    return T.reshape(parameter, T.replaced([1] * x.ndim, axis, parameter.size))


def nonzero(zero_point: Tensor | None) -> Tensor | None:
    """A zero point, unless it is known to be all zeros, as that of symmetric weights is."""
    if zero_point is None or (zero_point.depends == Depends.NOTHING and not np.any(known_array(zero_point))):
        return None
    return zero_point


def centered(x: Tensor, zero_point: Tensor | None, dtype: DType = INT32) -> Tensor:
    """x less a zero point that broadcasts against it."""
    zero = nonzero(zero_point)
    return T.elementwise(lambda v, z: T.cast(v, dtype) - T.cast(z, dtype), x, 0 if zero is None else zero, dtype=dtype)


def saturated(ratio: Tensor, zero_point: Tensor | None, dtype: DType, saturate: bool = True) -> Tensor:
    """A value that has been divided by its scale, as the nearest in a quantized type. Integers always saturate."""

    def element(value: Expr, zero: Any) -> Any:
        if dtype in _QUANTIZED_FLOATS:
            return _QUANTIZED_FLOATS[dtype].nearest(value + zero, saturate)
        return T.clip(T.round_even(value) + T.cast(zero, value.dtype), *dtypes.integer_range(dtype))

    if dtype not in _QUANTIZED_FLOATS and not dtypes.is_integer(dtype):
        raise UnsupportedError(f"a kernel does not round to {dtype}")
    return T.elementwise(element, ratio, 0 if zero_point is None else zero_point, dtype=dtype)


@OPERATORS.op("QuantizeLinear", since=10)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    if zero_point is not None and zero_point.dtype != dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    working = dtypes.from_onnx(precision) if precision else scale.dtype
    if working not in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT64):
        working = FLOAT32
    ratio = T.elementwise(
        lambda value, step: T.cast(T.cast(value, working) / T.cast(step, working), working),
        x,
        spread(scale, x, axis, block_size),
    )
    zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
    return saturated(ratio, zero, dtype, bool(saturate))


@OPERATORS.op("DequantizeLinear", since=10)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
    steps = centered(x, zero, INT32 if x.dtype == INT32 else FLOAT32)
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype
    return T.elementwise(_times, steps, spread(scale, x, axis, block_size), dtype=dtype)


def _times(a: Expr, b: Expr) -> Any:
    return T.cast(a, FLOAT32) * T.cast(b, FLOAT32)


@OPERATORS.op("DynamicQuantizeLinear", since=11)
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, greatest = T.reduce_axes("min", x, range(x.ndim)), T.reduce_axes("max", x, range(x.ndim))

    def step(low: Expr, high: Expr) -> Any:
        span = T.maximum(high, 0) - T.minimum(low, 0)
        return T.where(span == 0, 1.0, span / 255)

    scale = T.elementwise(step, least, greatest)
    zero_point = saturated(-T.minimum(least, 0) / scale, None, UINT8)
    return saturated(x / scale, zero_point, UINT8), scale, zero_point


def for_rows(parameter: Tensor, a: Tensor) -> Tensor:
    """A scale or a zero point of the left matrix of a product."""
    return spread(parameter, a, -2) if parameter.ndim < 2 else parameter


def for_columns(parameter: Tensor, b: Tensor) -> Tensor:
    """A scale or a zero point of the right matrix of a product."""
    return spread(parameter, b, -1) if parameter.ndim < 2 else parameter


@OPERATORS.op("MatMulInteger", since=10)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    """QLinearMatMul may also give it float8, whose sums are floats."""
    sums = FLOAT32 if dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype) else INT32
    a = centered(a, None if a_zero is None else for_rows(a_zero, a), sums)
    return T.matmul(a, centered(b, None if b_zero is None else for_columns(b_zero, b), sums))


@OPERATORS.op("ConvInteger", since=10)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **geometry: Any
) -> Tensor:
    x = centered(x, None if x_zero is None else spread(x_zero, x, 1))
    return conv(x, centered(w, None if w_zero is None else spread(w_zero, w, 0)), **geometry)


def requantized(sums: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """Integer sums of products, in the steps of the result."""
    factor = T.elementwise(lambda a, b, y: a * b / y, a_scale, b_scale, y_scale)
    return saturated(T.elementwise(_times, sums, factor, dtype=FLOAT32), y_zero, y_zero.dtype)


@OPERATORS.op("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return requantized(sums, for_rows(a_scale, a), for_columns(b_scale, b), for_rows(y_scale, a), for_rows(y_zero, a))


@OPERATORS.op("QLinearConv", since=10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, **geometry)
    if bias is not None:
        sums = sums + spread(bias, sums, 1)
    return requantized(sums, T.reshape(x_scale, ()), *(spread(p, sums, 1) for p in (w_scale, y_scale, y_zero)))
