"""The experimental operators that ONNX dropped at opset 10. Models converted from Caffe and Core ML still hold them."""

from collections.abc import Sequence

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.activations import softplus
from glinfer._ops.slices import slice_
from glinfer._ops.sliding import per_channel
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Tensor

OPERATORS = Table()
OPERATORS.op("DynamicSlice")(slice_)


@OPERATORS.op("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@OPERATORS.op("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return T.elementwise(lambda value: T.tanh(value * beta) * alpha, x)


@OPERATORS.op("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(x * beta) * alpha


@OPERATORS.op("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    shift = per_channel(T.constant(bias, dtypes.FLOAT32), x) if bias else 0.0
    return T.elementwise(lambda value, offset: value * scale + offset, x, shift, dtype=x.dtype)


@OPERATORS.op("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is the result's height and width."""
    left, top, right, bottom = border
    _, _, rows, columns = x.shape
    height, width = scale or (rows - top - bottom, columns - left - right)
    if min(*border, height, width) < 0 or top + height > rows or left + width > columns:
        raise ModelError(f"cannot crop {list(x.shape)} by the border {list(border)} to {height} by {width}")
    return T.narrow(T.narrow(x, 2, top, height), 3, left, width)
