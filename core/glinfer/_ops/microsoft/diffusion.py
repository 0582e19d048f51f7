"""The operators that onnxruntime's optimizer writes into diffusion models. Their images are mostly channels-last."""

from typing import Any

from glinfer import tensor as T
from glinfer._ops import activations
from glinfer._ops.convolution import conv
from glinfer._ops.microsoft.fused import labelled
from glinfer._ops.normalization import group_normalization
from glinfer._ops.products import plus
from glinfer._ops.sliding import per_channel
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Tensor

OPERATORS = Table("com.microsoft")


@OPERATORS.op("NhwcConv")
def nhwc_conv(x: Tensor, w: Tensor, bias: Tensor | None = None, **geometry: Any) -> Tensor:
    """Conv on channels-last images. The weights are channels-last too, though the schema's text says otherwise."""
    y = conv(T.move_axis(x, -1, 1), T.move_axis(w, -1, 1), bias, **geometry)
    return labelled(T.move_axis(y, 1, -1), x.dtype)


@OPERATORS.op("GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    if activation not in (0, 1):
        raise ModelError(f"activation must be 0 (none) or 1 (SiLU), not {activation}")
    channels = -1 if channels_last else 1
    y = group_normalization(T.move_axis(x, channels, 1), gamma, beta, num_groups=groups, epsilon=epsilon)
    return labelled(T.move_axis(activations.swish(y) if activation else y, 1, channels), x.dtype)


@OPERATORS.op("SkipGroupNorm")
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    """GroupNorm of x + skip + bias, and that sum. `skip` is a whole image, or a value for each image and channel."""
    channels = -1 if channels_last else 1
    image = T.move_axis(x, channels, 1)
    (batch, depth), ones = image.shape[:2], [1] * (x.ndim - 2)
    if skip.shape in ((batch, depth), (batch, *ones, depth)):
        skip = T.reshape(skip, (batch, depth, *ones))
    elif skip.ndim == x.ndim:
        skip = T.move_axis(skip, channels, 1)
    else:
        raise ModelError(f"a skip {list(skip.shape)} does not fit {list(x.shape)}")
    total = plus(image, skip, None if bias is None else per_channel(bias, image))
    total = labelled(T.move_axis(total, 1, channels), x.dtype)
    return group_norm(total, gamma, beta, channels_last=channels_last, **attributes), total


@OPERATORS.op("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(x, bias, skip)


@OPERATORS.op("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """GEGLU of x + bias: the first half of the features, times the GELU of the second half."""
    if x.shape[-1] % 2 != 0:
        raise ModelError(f"cannot halve the features of {list(x.shape)}")
    total, half = plus(x, bias), x.shape[-1] // 2
    return activations.gelu_gate(T.narrow(total, -1, half, half), T.narrow(total, -1, 0, half))
