"""The versions of operators that opset 7 had replaced, in terms of their successors."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops import activations, casts, elementwise, normalization, pooling, products, resize, shapes, slices
from glinfer._ops.sliding import per_channel
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo, Operator
from glinfer.errors import ModelError, UnsupportedError
from glinfer.tensor import Tensor

OPERATORS = Table()

#: These lost only `consumed_inputs`, a hint that an input may be overwritten.
_WITH_CONSUMED_INPUTS = (
    *("Abs", "Ceil", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Sqrt", "Max", "Mean", "Min", "Sum"),
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "InstanceNormalization"),
)
#: These broadcast their second input from an `axis`, before they did so as NumPy does.
_WITH_AXIS = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def _successor(name: str) -> Operator:
    listed: list[Operator] = [*elementwise.OPERATORS, *activations.OPERATORS, *normalization.OPERATORS]
    return min((contract for contract in listed if contract.name == name), key=lambda contract: contract.since)


def _without_hint(
    successor: Callable[..., Any], *inputs: Tensor, consumed_inputs: Sequence[int] = (), **attributes: Any
) -> Any:
    return successor(*inputs, **attributes)


def _broadcast_from_axis(
    successor: Callable[..., Any],
    a: Tensor,
    b: Tensor,
    *,
    broadcast: int = 0,
    axis: int = -1,
    consumed_inputs: Sequence[int] = (),
) -> Any:
    """As in Caffe2, an `axis` of -1 aligns the last axes. A model that forgets `broadcast` is broadcast too."""
    if axis != -1 and b.ndim < a.ndim and b.size != 1:
        after = a.ndim - T.axis_of(axis, a.ndim) - b.ndim
        if after < 0:
            raise ModelError(f"cannot broadcast {list(b.shape)} to {list(a.shape)} from axis {axis}")
        b = T.reshape(b, (*b.shape, *[1] * after))
    return successor(a, b)


for _name in _WITH_CONSUMED_INPUTS:
    OPERATORS.op(_name)(functools.partial(_without_hint, _successor(_name)))
for _name in _WITH_AXIS:
    OPERATORS.op(_name)(functools.partial(_broadcast_from_axis, _successor(_name)))
OPERATORS.op("AveragePool")(pooling.average_pool)
OPERATORS.op("GlobalLpPool")(pooling.global_lp_pool)
OPERATORS.op("LpPool")(pooling.lp_pool)
OPERATORS.op("Split")(slices.split)


@OPERATORS.op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507, consumed_inputs: Sequence[int] = ()) -> Tensor:
    return activations.selu(x, alpha=alpha, gamma=gamma)


@OPERATORS.op("PRelu")
def parametric_relu(x: Tensor, slope: Tensor, *, consumed_inputs: Sequence[int] = ()) -> Tensor:
    """A vector of slopes has one for each channel."""
    by_channel = x.ndim > 1 and slope.shape == x.shape[1:2]
    return activations.parametric_relu(x, per_channel(slope, x) if by_channel else slope)


@OPERATORS.op("Clip")
def clip(x: Tensor, *, consumed_inputs: Sequence[int] = (), **bounds: float) -> Tensor:
    greatest = float(np.finfo(dtypes.compute_type(x.dtype)).max)
    return elementwise.clip_by_attributes(x, **{"min": -greatest, "max": greatest, **bounds})


@OPERATORS.op("Cast")
def cast(x: Tensor, *, to: str) -> Tensor:
    return casts.cast(x, to=TensorProto.DataType.Value(to.upper()))


@OPERATORS.op("Gemm")
def gemm(a: Tensor, b: Tensor, c: Tensor, *, broadcast: int = 0, **attributes: Any) -> Tensor:
    return products.gemm(a, b, c, **attributes)


@OPERATORS.op("Dropout")
def dropout(
    x: Tensor, *, is_test: int = 0, ratio: float = 0.5, consumed_inputs: Sequence[int] = (), node: NodeInfo
) -> tuple[Tensor, Tensor]:
    if not is_test and ratio:
        raise UnsupportedError("is_test is 0, which asks for training: export the model for inference")
    return activations.dropout_by_attributes(x, node=node)


@OPERATORS.op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    *others: Tensor,
    is_test: int = 0,
    spatial: int = 1,
    consumed_inputs: Sequence[int] = (),
    node: NodeInfo,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The specification tells training both by `is_test` and by the number of outputs, so the two must agree."""
    if not is_test and not any(node.outputs[1:]):
        raise UnsupportedError("is_test is 0, yet it has only the output of inference: export the model for inference")
    if is_test:
        node, spatial = dataclasses.replace(node, outputs=(True,)), spatial or scale.ndim == 1
    return normalization.batch_normalization(x, scale, *others, spatial=spatial, node=node, **attributes)


@OPERATORS.op("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    return shapes.concat(*parts, axis=axis)


@OPERATORS.op("Pad")
def pad(x: Tensor, *, paddings: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> Tensor:
    return slices.pad_by_attributes(x, pads=paddings, mode=mode, value=value)


@OPERATORS.op("Reshape")
def reshape(x: Tensor, *, shape: tuple[int, ...] = (), consumed_inputs: Sequence[int] = ()) -> Tensor:
    return shapes.reshape(x, shape)


@OPERATORS.op("Tile")
def tile(x: Tensor, tiles: T.Int, axis: T.Int) -> Tensor:
    return shapes.tile(x, T.replaced([1] * x.ndim, T.axis_of(int(axis), x.ndim), tiles))


@OPERATORS.op("Upsample")
def upsample(x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Tensor:
    return resize.upsample(x, np.array([1, 1, height_scale, width_scale], dtypes.FLOAT32), mode=mode)
