"""Sampling an image at coordinates that are data: GridSample, AffineGrid and DeformConv."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.convolution import check_kernel_shape, conv
from glinfer._ops.interpolation import blend, cubic_weight, in_floats, linear_taps, split_coordinate
from glinfer._ops.operands import one_of
from glinfer._ops.sliding import Window
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import flatten, unflatten
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()

#: From this far outside an image, no kernel reaches it.
_MARGIN = 3


def _near_image(coordinate: Expr, length: Size) -> Any:
    """A coordinate that reads the same, and is small enough to be an index."""
    return T.clip(coordinate, -_MARGIN, length - 1 + _MARGIN)


@dataclass(frozen=True)
class _GridAxis:
    length: Size
    padding: str
    align_corners: bool

    @property
    def _period(self) -> Size:
        """How far apart the copies of a mirrored image are."""
        return max(2 * self.length - 2, 1) if self.align_corners else 2 * self.length

    def coordinate(self, normalized: Expr) -> Any:
        if self.align_corners:
            pixels = (normalized + 1) / 2 * (self.length - 1)
        else:
            pixels = ((normalized + 1) * self.length - 1) / 2
        if self.padding == "reflection":
            # Two periods are an even distance, so ties still round as they would have.
            return pixels - T.trunc(pixels / (2 * self._period)) * (2 * self._period)
        return _near_image(pixels, self.length)

    def padded(self, position: Expr) -> Any:
        """The element that stands at a position. With zeros for padding, it may be outside the image."""
        if self.padding == "reflection":
            turn = position % self._period
            return T.where(turn < self.length, turn, self._period - turn - (0 if self.align_corners else 1))
        return T.clip(position, 0, self.length - 1) if self.padding == "border" else position


@OPERATORS.op("GridSample", since=16)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or grid.shape[0] != x.shape[0] or grid.shape[-1] != rank:
        raise ModelError(f"a grid of the shape {list(grid.shape)} cannot sample {list(x.shape)}")
    one_of("mode", mode, "nearest", "linear", "cubic", "bilinear", "bicubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    axes = [_GridAxis(length, padding_mode, bool(align_corners)) for length in x.shape[2:]]
    shape = (*x.shape[:2], *grid.shape[1:-1])

    def coordinates(i: Sequence[Expr]) -> list[Expr]:
        return [axis.coordinate(grid[(i[0], *i[2:], rank - 1 - n)]) for n, axis in enumerate(axes)]

    def read(image: Tensor, i: Sequence[Expr], position: Sequence[Expr]) -> Expr:
        return T.load_or(image, (*i[:2], *map(_GridAxis.padded, axes, position)), 0)

    def located(image: Tensor, i: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        dtype = dtypes.compute_type(image.dtype)
        return [(whole, T.cast(fraction, dtype)) for whole, fraction in map(split_coordinate, coordinates(i))]

    def nearest(*i: Expr) -> Expr:
        return read(x, i, [split_coordinate(T.round_even(coordinate))[0] for coordinate in coordinates(i)])

    def linear(image: Tensor) -> Tensor:
        def element(*i: Expr) -> Any:
            return blend(lambda *at: read(image, i, at), [linear_taps(*place) for place in located(image, i)])

        return T.map(shape, element)

    def cubic(image: Tensor) -> Tensor:
        def term(i: Sequence[Expr], taps: Sequence[Expr]) -> Any:
            places = list(zip(located(image, i), taps, strict=True))
            weight = math.prod(cubic_weight(tap - 1 - fraction, -0.75) for (_, fraction), tap in places)
            return read(image, i, [whole + tap - 1 for (whole, _), tap in places]) * weight

        return T.reduce("add", shape, [4] * rank, term)

    if mode == "nearest":
        return T.map(shape, nearest, x.dtype)
    return in_floats(x, linear if mode.endswith("linear") else cubic)


@OPERATORS.op("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: T.Ints, *, align_corners: int = 0) -> Tensor:
    space = size[2:]
    rank = len(space)
    if not space or theta.shape != (size[0], rank, rank + 1):
        raise ModelError(f"theta of the shape {list(theta.shape)} does not fit the size {list(size)}")

    def normalized(position: Expr, length: Size) -> Any:
        at = T.cast(position, dtypes.compute_type(theta.dtype))
        return 2 * at / max(length - 1, 1) - 1 if align_corners else (2 * at + 1) / length - 1

    def element(batch: Expr, *i: Expr) -> Any:
        point = [*map(normalized, reversed(i[:-1]), reversed(space)), 1]
        return sum(theta[batch, i[-1], n] * value for n, value in enumerate(point))

    return T.map((size[0], *space, rank), element)


@OPERATORS.op("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Samples every tap of every window, and leaves the sums to a pointwise convolution."""
    check_kernel_shape(w, kernel_shape)
    window = Window.over(x.shape[2:], w.shape[2:], strides=strides, dilations=dilations, pads=pads)
    rank, area, (batch_size, channels) = len(window), T.product(window.taps), x.shape[:2]
    if offset_group < 1 or channels % offset_group != 0:
        raise ModelError(f"{channels} channels do not make {offset_group} groups of offsets")
    for name, given, depth in (("offset", offset, rank), ("mask", mask, 1)):
        wanted = (batch_size, offset_group * area * depth, *window.places)
        if given is not None and given.shape != wanted:
            raise ModelError(f"{name} must have the shape {list(wanted)}, not {list(given.shape)}")

    def sample(batch: Expr, row: Expr, *place: Expr) -> Any:
        channel, *tap = unflatten(row, (channels, *window.taps))
        slot = channel // (channels // offset_group) * area + flatten(tap, window.taps)
        taps = []
        for n, source in enumerate(window.source(place, tap)):
            coordinate = _near_image(offset[(batch, slot * rank + n, *place)] + source, window[n].length)
            taps.append(linear_taps(*split_coordinate(coordinate)))
        value = blend(lambda *at: T.load_or(x, (batch, channel, *at), 0), taps)
        return value if mask is None else value * mask[(batch, slot, *place)]

    columns = T.map((batch_size, channels * area, *window.places), sample)
    return conv(columns, T.reshape(w, (w.shape[0], w.shape[1] * area, *[1] * rank)), bias, group=group)
