"""Conv, CausalConvWithState and Col2Im."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from glinfer import tensor as T
from glinfer._ops.operands import one_of
from glinfer._ops.sliding import Window, per_channel
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Tensor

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


@OPERATORS.op("CausalConvWithState", since=27)
def causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    one_of("activation", activation, "none", "silu", "swish")
    state_shape = (*x.shape[:2], (w.shape[-1] - 1) * dilation)
    if past is not None and past.shape != state_shape:
        raise ModelError(f"the state must have the shape {list(state_shape)}, not {list(past.shape)}")
    history = T.concat([T.full(state_shape, 0, x.dtype) if past is None else past, x], axis=2)
    y = conv(history, w, bias, dilations=[dilation], group=int(x.shape[1]))
    return y if activation == "none" else y * T.sigmoid(y), T.narrow(history, 2, x.shape[2], state_shape[2])


@OPERATORS.op("Col2Im", since=18)
def col2im(
    columns: Tensor,
    image_shape: T.Ints,
    block_shape: T.Ints,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = Window.over(image_shape, block_shape, strides=strides, dilations=dilations, pads=pads)
    area = T.product(block_shape)
    if columns.ndim != 3 or columns.shape[1] % area != 0 or columns.shape[2] != T.product(window.places):
        raise ModelError(f"{list(columns.shape)} is not {list(window.places)} blocks of {list(block_shape)}")
    blocks = T.reshape(columns, (columns.shape[0], columns.shape[1] // area, *block_shape, *window.places))

    def term(i: Sequence[Expr], tap: Sequence[Expr]) -> Any:
        starts = [(p - slide.source(0, t), slide.stride) for slide, p, t in zip(window, i[2:], tap, strict=True)]
        lands = functools.reduce(operator.and_, (start % stride == 0 for start, stride in starts))
        return T.where(lands, T.load_or(blocks, (*i[:2], *tap, *(start // stride for start, stride in starts)), 0), 0)

    return T.reduce("add", (*blocks.shape[:2], *image_shape), block_shape, term)
