"""Conversions between element types."""

import decimal
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.narrow_floats import NARROW_FLOATS
from glinfer._ops.operands import one_of
from glinfer._ops.table import Table
from glinfer.dtypes import Array, DType
from glinfer.errors import InputError, ModelError, UnsupportedError
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()

_EXPONENT_ONLY = dtypes.from_onnx(TensorProto.FLOAT8E8M0)


@OPERATORS.op("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`round_mode` concerns only float8e8m0, which the host contract makes."""
    dtype = dtypes.from_onnx(to)
    if x.dtype == dtype:
        return x
    if dtype in NARROW_FLOATS and x.dtype != dtypes.FLOAT64:  # by way of float32, a float64 would be rounded twice
        nearest = NARROW_FLOATS[dtype].nearest
        return T.elementwise(lambda value: nearest(T.cast(value, dtypes.FLOAT32), bool(saturate)), x, dtype=dtype)
    if dtypes.is_integer(dtype) and dtypes.compute_type(dtype) != dtype:
        return T.elementwise(lambda value: _within(value, dtype), x, dtype=dtype)
    converted: Tensor = T.cast(x, dtype)
    return converted


def _within(value: Expr, dtype: DType) -> Any:
    """A value as an integer of a few bits. Integers wrap.

    A float out of range is undefined. It does what it does on the host, where ml_dtypes wraps or gives 0, by version.
    """
    least, greatest = dtypes.integer_range(dtype)
    if value.dtype.kind == "f" and not _floats_wrap(dtype):
        return T.where((value > least - 1) & (value < greatest + 1), value, 0)
    return (T.cast(value, dtypes.INT32) - least) % (greatest - least + 1) + least


def _floats_wrap(dtype: DType) -> bool:
    with np.errstate(invalid="ignore"):
        return int(np.array([17], np.float32).astype(dtype)[0]) == 1


@OPERATORS.op("CastLike", since=15)
def cast_like(x: Tensor, target: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=dtypes.to_onnx(target.dtype), saturate=saturate)


@OPERATORS.op("Cast", since=6, kind="host")
def cast_on_host(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    dtype = dtypes.from_onnx(to)
    if x.dtype == dtype:
        return x
    x = _parsed(x, dtype) if x.dtype == dtypes.STRING else x.astype(dtypes.compute_type(x.dtype))
    if dtype == dtypes.STRING:
        return np.array([_text(value) for value in x.flat], object).reshape(x.shape)
    if dtype == _EXPONENT_ONLY:
        mode = one_of("round_mode", round_mode, "up", "down", "nearest")
        return numpy_helper.to_float8e8m0(x.astype(dtypes.FLOAT32), bool(saturate), mode)
    if saturate and dtype.name.startswith("float8"):
        return numpy_helper.saturate_cast(x if x.dtype.kind == "f" else x.astype(dtypes.FLOAT64), dtype)
    return x.astype(dtype)


@OPERATORS.op("CastLike", since=15, kind="host")
def cast_like_on_host(x: Array, target: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast_on_host(x, to=dtypes.to_onnx(target.dtype), saturate=saturate, round_mode=round_mode)


def _text(value: np.generic) -> str:
    if isinstance(value, np.floating):
        text = np.format_float_positional(value, trim="-")
        return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)
    return str(int(value.item()))


def _parsed(texts: Array, dtype: DType) -> Array:
    """Numbers from strings. Integers do not pass through a float, which would round the large ones."""
    whole = dtypes.is_integer(dtype)
    numbers = np.empty(texts.shape, dtypes.UINT64 if whole else dtypes.FLOAT64)
    for index, text in np.ndenumerate(texts):
        try:
            numbers[index] = int(decimal.Decimal(text) % 2**64) % 2**64 if whole else float(text)
        except (ArithmeticError, ValueError):
            raise InputError(f"cannot read {text!r} as {dtype}") from None
    return numbers


@OPERATORS.op("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtypes.from_onnx(to)
    if _bits(x.dtype) != _bits(dtype):
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if any(kind == dtypes.BOOL or dtypes.compute_type(kind) != kind for kind in (x.dtype, dtype)):
        raise UnsupportedError(f"a kernel does not hold the bits of both {x.dtype} and {dtype}")
    same_bits: Tensor = T.bitcast(x, dtype)
    return same_bits


@OPERATORS.op("BitCast", since=26, kind="host")
def bit_cast_on_host(x: Array, *, to: int) -> Array:
    return x.view(dtypes.from_onnx(to))


def _bits(dtype: DType) -> int:
    """The width in a type's name, such as 8 for float8_e4m3fn."""
    return int("".join(filter(str.isdigit, dtype.name.partition("_")[0])) or 8 * dtype.itemsize)
