"""Conv, and the operators that run a window backwards: ConvTranspose and Col2Im."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from glinfer import tensor as T
from glinfer._ops.operands import one_of
from glinfer._ops.sliding import Slide, Window, is_same_padded, per_axis, per_channel, slides_over, split_padding
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import flatten, unflatten
from glinfer.tensor import Expr, Size, Tensor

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


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution, as a plain convolution with a set of filters for each phase.

    Taps that are `period` apart land on the same outputs, so they form one filter, and no zero is ever inserted.
    """

    slide: Slide  # over the result, which is the input of the convolution that this one transposes

    @property
    def _spacing(self) -> int:
        """Only outputs that are this far apart receive anything."""
        return math.gcd(self.slide.stride, self.slide.dilation)

    @property
    def period(self) -> int:
        return self.slide.stride // self._spacing

    @property
    def dilation(self) -> int:
        return self.slide.dilation // self._spacing

    @property
    def count(self) -> Size:
        return min(self.period, self.slide.taps)

    @property
    def taps(self) -> Size:
        return T.ceil_div(self.slide.taps, self.period)

    @property
    def _first_place(self) -> Size:
        return T.ceil_div(self.slide.before - (self.count - 1) * self.slide.dilation, self.slide.stride)

    def pads(self, input_length: Size) -> tuple[Size, Size]:
        """What makes the convolution give just the places that the result needs."""
        last_place = (self.slide.length - 1 + self.slide.before) // self.slide.stride
        return (self.taps - 1) * self.dilation - self._first_place, last_place + 1 - input_length

    def original_tap(self, phase: Expr, tap: Expr) -> Expr:
        return phase + (self.taps - 1 - tap) * self.period

    def locate(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        """For a position in the result: its phase, its place in the convolution, and whether any tap lands there."""
        padded = position + self.slide.before
        phase = padded // self._spacing * pow(self.dilation, -1, self.period) % self.period
        place = (padded if self.slide.dilation == 1 else padded - phase * self.slide.dilation) // self.slide.stride
        return phase, place - self._first_place, (padded % self._spacing == 0) & (phase < self.count)


@OPERATORS.op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    check_kernel_shape(w, kernel_shape)
    if not (x.ndim == w.ndim >= 3 and x.shape[1] == w.shape[0] and group > 0 and w.shape[0] % group == 0):
        raise ModelError(f"cannot convolve {list(x.shape)} with the transpose of {list(w.shape)} in {group} groups")
    rank = x.ndim - 2
    slides = slides_over(x.shape[2:], w.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extras = per_axis("output_padding", output_padding, rank, 0)
    lengths = per_axis("output_shape", output_shape and output_shape[-rank:], rank, None)
    axes = [_Phases(_transposed(*parts, auto_pad)) for parts in zip(slides, extras, lengths, strict=True)]
    phases = T.conv(
        x,
        _phase_filters(w, axes, group),
        strides=[1] * rank,
        pads=[axis.pads(length) for axis, length in zip(axes, x.shape[2:], strict=True)],
        dilations=[axis.dilation for axis in axes],
        groups=group,
    )
    filters = (group, *(axis.count for axis in axes), w.shape[1])

    def interleaved(batch: Expr, channel: Expr, *position: Expr) -> Any:
        phase, place, reached = zip(*(axis.locate(p) for axis, p in zip(axes, position, strict=True)), strict=True)
        source = flatten((channel // w.shape[1], *phase, channel % w.shape[1]), filters)
        return T.where(functools.reduce(operator.and_, reached), phases[(batch, source, *place)], 0)

    y = T.map((x.shape[0], group * w.shape[1], *(axis.slide.length for axis in axes)), interleaved)
    return y if bias is None else y + per_channel(bias, y)


def _transposed(slide: Slide, extra: int, length: Size | None, auto_pad: str) -> Slide:
    """From a slide that holds the input's length, the one over the result."""
    whole = slide.span + extra
    if is_same_padded(auto_pad) and length is None:
        length = slide.length * slide.stride
    if length is None:
        return replace(slide, length=whole - slide.before - slide.after)
    before, after = split_padding(max(whole - length, 0), auto_pad)
    return replace(slide, length=length, before=before, after=after)


def _phase_filters(w: Tensor, axes: Sequence[_Phases], groups: int) -> Tensor:
    """Weights [C, M / groups, *window] as those of the plain convolution: [groups, *phases, M / groups] filters."""
    filters = (groups, *(axis.count for axis in axes), w.shape[1])
    depth = w.shape[0] // groups

    def weight(output: Expr, channel: Expr, *tap: Expr) -> Expr:
        group, *phase, member = unflatten(output, filters)
        original = (axis.original_tap(p, t) for axis, p, t in zip(axes, phase, tap, strict=True))
        return T.load_or(w, (group * depth + channel, member, *original), 0)

    return T.map((T.product(filters), depth, *(axis.taps for axis in axes)), weight, w.dtype)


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
