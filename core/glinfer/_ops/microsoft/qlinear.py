"""The operators of onnxruntime's static quantization, whose inputs and results are quantized linearly."""

from collections.abc import Callable
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops import quantization
from glinfer._ops.activations import leaky_relu
from glinfer._ops.microsoft.channels_last import with_channels_first
from glinfer._ops.microsoft.quantized import squeezed
from glinfer._ops.pooling import average_pool, global_average_pool, mean_of_whole_windows
from glinfer._ops.products import plus, scaled, transposed_if
from glinfer._ops.quantization import dequantize, for_columns, for_rows, matmul_integer, quantize, requantized
from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT32
from glinfer.errors import ModelError
from glinfer.tensor import Tensor

OPERATORS = Table("com.microsoft")
OPERATORS.op("QuantizeLinear")(quantize)
OPERATORS.op("DequantizeLinear")(dequantize)


@OPERATORS.op("QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = transposed_if(transA, a), transposed_if(transB, b)
    sums = plus(matmul_integer(a, b, a_zero, b_zero), c)
    a_scale, b_scale = scaled(for_rows(a_scale, a), alpha), for_columns(b_scale, b)
    if y_scale is None or y_zero is None:
        y: Tensor = T.cast(sums, FLOAT32) * (a_scale * b_scale)
        return y
    return requantized(sums, a_scale, b_scale, squeezed(y_scale), squeezed(y_zero))


def _channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    return with_channels_first(function, x) if channels_last else function(x)


@OPERATORS.op("QLinearConv")
def quantized_conv(x: Tensor, *parameters: Tensor, channels_last: int = 0, **geometry: Any) -> Tensor:
    return _channels_first(lambda image: quantization.quantized_conv(image, *parameters, **geometry), x, channels_last)


def _quantized_like(x: Tensor, y: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
    """Quantize the floats y to the integer type of x."""
    if scale is None:
        raise ModelError("the scale of the result is missing")
    return quantize(y, scale, zero_point, output_dtype=dtypes.to_onnx(x.dtype))


def _unary(name: str, function: Callable[..., Tensor]) -> None:
    """Declare an operator that dequantizes its input, applies a function, and quantizes the result."""

    @OPERATORS.op(name)
    def lowering(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
        **attributes: Any,
    ) -> Tensor:
        return _quantized_like(x, function(dequantize(x, x_scale, x_zero), **attributes), y_scale, y_zero)


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @OPERATORS.op(name)
    def lowering(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        if b is None or b_scale is None:
            raise ModelError("the second operand or its scale is missing")
        y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _quantized_like(a, y, y_scale, y_zero)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    if opset >= 13:
        return T.softmax(x, axis)
    axis = T.axis_of(axis, x.ndim)
    return T.reshape(T.softmax(T.reshape(x, (*x.shape[:axis], T.product(x.shape[axis:])))), x.shape)


_binary("QLinearAdd", lambda a, b: a + b)
_binary("QLinearMul", lambda a, b: a * b)
_unary("QLinearSigmoid", lambda x: T.sigmoid(x))
_unary("QLinearLeakyRelu", leaky_relu)
_unary("QLinearSoftmax", _softmax)
_unary("QLinearGlobalAveragePool", lambda x, channels_last=0: _channels_first(global_average_pool, x, channels_last))


@OPERATORS.op("QLinearAveragePool")
def quantized_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Tensor:
    """AveragePool of quantized values. With `count_include_pad`, what `ceil_mode` adds past the pads counts too."""
    if y_scale is None:
        raise ModelError("the scale of the result is missing")
    pool = mean_of_whole_windows if count_include_pad else average_pool
    mean = _channels_first(lambda image: pool(image, **geometry), dequantize(x, x_scale, x_zero), channels_last)
    # Means are often halfway between two steps, and onnxruntime adds the zero point before it rounds them to even.
    shift = None if y_zero is None else T.cast(squeezed(y_zero), FLOAT32)
    return quantization.saturated(plus(mean / squeezed(y_scale), shift), None, x.dtype)


@OPERATORS.op("QLinearConcat")
def quantized_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    """Concat of quantized tensors. Each is followed among the inputs by its scale and its zero point."""
    parts = [dequantize(*triple) for triple in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return quantize(T.concat(parts, axis), y_scale, y_zero)


@OPERATORS.op("QLinearWhere")
def quantized_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    return quantize(T.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), y_scale, y_zero)
