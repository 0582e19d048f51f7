"""The convolutions and pools that onnxruntime's optimizer rewrites to take images with their channels last."""

from collections.abc import Callable
from typing import Any

from glinfer import tensor as T
from glinfer._ops.microsoft.fused import fused_conv
from glinfer._ops.pooling import average_pool, global_average_pool, max_pool
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import UnsupportedError
from glinfer.tensor import Tensor

OPERATORS = Table("com.microsoft")
_INTERNAL = "com.ms.internal.nhwc"


def with_channels_first(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of channels-first images to a channels-last one."""
    return T.move_axis(function(T.move_axis(x, -1, 1)), 1, -1)


@OPERATORS.op("NhwcFusedConv")
def nhwc_fused_conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, **attributes: Any
) -> Tensor:
    """The weights lie as Conv's do."""
    addend = None if addend is None else T.move_axis(addend, -1, 1)
    return with_channels_first(lambda image: fused_conv(image, w, bias, addend, **attributes), x)


@OPERATORS.op("NhwcMaxPool")
@OPERATORS.op("MaxPool", domain=_INTERNAL)
def nhwc_max_pool(x: Tensor, *, node: NodeInfo, **geometry: Any) -> Tensor:
    if any(node.outputs[1:]):
        raise UnsupportedError("with channels last, it gives no indices")
    return with_channels_first(lambda image: max_pool(image, node=node, **geometry)[0], x)


@OPERATORS.op("AveragePool", domain=_INTERNAL)
def nhwc_average_pool(x: Tensor, **geometry: Any) -> Tensor:
    return with_channels_first(lambda image: average_pool(image, **geometry), x)


@OPERATORS.op("GlobalAveragePool", domain=_INTERNAL)
def nhwc_global_average_pool(x: Tensor) -> Tensor:
    return with_channels_first(global_average_pool, x)
