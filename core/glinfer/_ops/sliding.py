"""The geometry of a window that slides over the spatial axes, shared by convolution and pooling."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from glinfer import tensor as T
from glinfer._ops.operands import one_of
from glinfer.errors import ModelError
from glinfer.ir import maximum
from glinfer.tensor import Expr, Shape, Size


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    length: Size
    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    ceil_mode: bool = False

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    @property
    def places(self) -> Size:
        """How many places the window takes."""
        if self.ceil_mode:
            # The last window may hang over the padding, but never starts in it.
            return T.ceil_div(self.length + self.before + min(self.after - self.reach + self.stride, 0), self.stride)
        return (self.length + self.before + self.after - self.reach) // self.stride + 1

    @property
    def span(self) -> Size:
        """How much the window covers in `length` places, for an operator that runs it backwards."""
        return (self.length - 1) * self.stride + self.reach

    def source(self, place: Expr | Size, tap: Expr | Size) -> Any:
        """Where a tap of the window reads. That may be in the padding."""
        return place * self.stride + tap * self.dilation - self.before


class Window(tuple[Slide, ...]):
    """One `Slide` for each spatial axis."""

    @staticmethod
    def over(
        space: Sequence[Size],
        kernel_shape: Sequence[Size],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> Window:
        """The window that ONNX's attributes describe."""
        slides = slides_over(space, kernel_shape, strides, dilations, None if auto_pad == "VALID" else pads)
        if is_same_padded(auto_pad):
            slides = [_padded_to_cover(slide, auto_pad) for slide in slides]
        elif ceil_mode:
            slides = [replace(slide, ceil_mode=True) for slide in slides]
        if any(slide.places < 0 for slide in slides):
            raise ModelError(f"the window {list(kernel_shape)} does not fit in {list(space)}")
        return Window(slides)

    @property
    def taps(self) -> Shape:
        return tuple(slide.taps for slide in self)

    @property
    def places(self) -> Shape:
        """The spatial shape of the result."""
        return tuple(slide.places for slide in self)

    def source(self, place: Sequence[Expr], tap: Sequence[Expr | int]) -> list[Expr]:
        return [slide.source(p, t) for slide, p, t in zip(self, place, tap, strict=True)]


def slides_over(
    space: Sequence[Size],
    kernel_shape: Sequence[Size],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
) -> list[Slide]:
    rank = len(space)
    if rank == 0 or len(kernel_shape) != rank:
        raise ModelError(f"the window {list(kernel_shape)} does not match the spatial axes {list(space)}")
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    if any(n < 1 for n in (*kernel_shape, *strides, *dilations)):
        raise ModelError("a window's sizes, strides and dilations must be positive")
    pads = per_axis("pads", pads, 2 * rank, 0)
    return list(map(Slide, space, kernel_shape, strides, dilations, pads[:rank], pads[rank:]))


def _padded_to_cover(slide: Slide, auto_pad: str) -> Slide:
    covered = (T.ceil_div(slide.length, slide.stride) - 1) * slide.stride + slide.reach
    before, after = split_padding(0 if slide.taps == 1 else maximum(covered - slide.length, 0), auto_pad)
    return replace(slide, before=before, after=after)


def per_axis(name: str, values: Sequence[Any] | None, count: int, default: Any) -> tuple[Any, ...]:
    """An attribute that has `count` values, or is left out."""
    if not values:
        return (default,) * count
    if len(values) != count:
        raise ModelError(f"{name} must have {count} values, not {list(values)}")
    return tuple(values)


def is_same_padded(auto_pad: str) -> bool:
    return one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER").startswith("SAME")


def split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """Halve a padding. An odd element goes after for SAME_UPPER, and otherwise before."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def per_channel(values: T.Tensor, x: T.Tensor) -> T.Tensor:
    """A value for each channel of x, shaped to broadcast against it."""
    if values.size != x.shape[1]:
        raise ModelError(f"expected a value for each of {x.shape[1]} channels, but got the shape {list(values.shape)}")
    return T.reshape(values, (values.size, *[1] * (x.ndim - 2)))


def is_inside(index: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    return functools.reduce(operator.and_, ((i >= 0) & (i < n) for i, n in zip(index, shape, strict=True)))
