"""Conv and ConvTranspose."""

from collections.abc import Sequence

from glinfer import tensor as T
from glinfer._ops.sliding import Window, per_channel
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Tensor

OPERATORS = Table()


@OPERATORS.op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    check_kernel_shape(w, kernel_shape)
    window = Window.over(x.shape[2:], w.shape[2:], strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    y = T.conv(
        x,
        w,
        strides=[slide.stride for slide in window],
        pads=[(slide.before, slide.after) for slide in window],
        dilations=[slide.dilation for slide in window],
        groups=group,
    )
    return y if bias is None else y + per_channel(bias, y)


def check_kernel_shape(w: Tensor, kernel_shape: Sequence[int] | None) -> None:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ModelError(f"kernel_shape is {list(kernel_shape)}, but the weights have the shape {list(w.shape)}")
