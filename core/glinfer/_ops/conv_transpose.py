"""ConvTranspose. No lowering multiplies by a zero of its own making, which would spread a NaN or an infinity."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from glinfer import tensor as T
from glinfer._ops.convolution import check_kernel_shape
from glinfer._ops.sliding import Slide, is_inside, is_same_padded, per_axis, per_channel, slides_over, split_padding
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import Depends, flatten, hint, unflatten
from glinfer.ir.known import known_array
from glinfer.tensor import Expr, Shape, Size, Tensor

OPERATORS = Table()

#: One GEMM with col2im is faster than several narrow convolutions, but stores more. This many elements fit any device.
_MAX_COLUMNS = 1 << 24


class _Bank(NamedTuple):
    """Consecutive phases of one axis whose filters have the same number of taps."""

    first: int
    phases: int
    taps: int


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution, split into phases.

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
    def banks(self) -> list[_Bank]:
        """Where the period does not divide the window, the first phases have one more tap than the rest."""
        taps, longer = divmod(int(self.slide.taps), self.period)
        banks = _Bank(0, longer, taps + 1), _Bank(longer, self.period - longer, taps)
        return [bank for bank in banks if bank.phases and bank.taps]

    @property
    def first_place(self) -> Size:
        return T.ceil_div(self.slide.before - (self.count - 1) * self.slide.dilation, self.slide.stride)

    def pads(self, bank: _Bank, input_length: Size) -> tuple[Size, Size]:
        """What makes a bank's convolution give just the places that the result needs."""
        last_place = (self.slide.length - 1 + self.slide.before) // self.slide.stride
        return (bank.taps - 1) * self.dilation - self.first_place, last_place + 1 - input_length

    def locate(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        """For a position in the result: its phase, the input that its first tap reads, and whether any tap lands."""
        padded = position + self.slide.before
        phase = padded // self._spacing * pow(self.dilation, -1, self.period) % self.period
        place = (padded if self.slide.dilation == 1 else padded - phase * self.slide.dilation) // self.slide.stride
        return phase, place, (padded % self._spacing == 0) & (phase < self.count)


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
    shape = (x.shape[0], group * w.shape[1], *(axis.slide.length for axis in axes))
    y = (_by_phases if _suits_phases(x, w, axes, group) else _by_col2im)(x, w, axes, group, shape)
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


def _suits_phases(x: Tensor, w: Tensor, axes: Sequence[_Phases], groups: int) -> bool:
    """Whether to use plain convolutions. They pad their input with zeros, which only finite weights may meet."""
    if w.depends != Depends.NOTHING or w.size == 0:
        return False
    columns = x.shape[0] * groups * T.product((*w.shape[1:], *x.shape[2:]))
    if any(len(axis.banks) > 1 for axis in axes) and hint(columns) <= _MAX_COLUMNS:
        return False
    return bool(np.isfinite(known_array(w)).all())


def _located(axes: Sequence[_Phases], position: Sequence[Expr]) -> tuple[Sequence[Expr], Sequence[Expr], Expr]:
    phase, place, reached = zip(*map(_Phases.locate, axes, position), strict=True)
    return phase, place, functools.reduce(operator.and_, reached)


def _by_phases(x: Tensor, w: Tensor, axes: Sequence[_Phases], groups: int, shape: Shape) -> Tensor:
    """A plain convolution for each combination of the axes' banks, with the results interleaved."""
    parts = {banks: _convolved(x, w, axes, banks, groups) for banks in itertools.product(*(a.banks for a in axes))}

    def element(batch: Expr, channel: Expr, *position: Expr) -> Any:
        phase, place, reached = _located(axes, position)
        place = [p - axis.first_place for axis, p in zip(axes, place, strict=True)]
        value = None
        for banks, part in parts.items():  # a later bank overrides an earlier one, from its first phase on
            own = [p - bank.first for p, bank in zip(phase, banks, strict=True)]
            source = flatten((channel // w.shape[1], *own, channel % w.shape[1]), _filters(w, banks, groups))
            found = part[(batch, source, *place)]
            applies = functools.reduce(operator.and_, (p >= 0 for p in own))
            value = found if value is None else T.where(applies, found, value)
        return T.where(reached, value, 0)

    return T.map(shape, element)


def _filters(w: Tensor, banks: Sequence[_Bank], groups: int) -> Shape:
    """The output channels of a plain convolution: [groups, *phases, M / groups]."""
    return (groups, *(bank.phases for bank in banks), w.shape[1])


def _convolved(x: Tensor, w: Tensor, axes: Sequence[_Phases], banks: Sequence[_Bank], groups: int) -> Tensor:
    filters, depth = _filters(w, banks, groups), w.shape[0] // groups

    def weight(output: Expr, channel: Expr, *tap: Expr) -> Expr:
        group, *phase, member = unflatten(output, filters)
        parts = zip(axes, banks, phase, tap, strict=True)
        original = (bank.first + p + (bank.taps - 1 - t) * axis.period for axis, bank, p, t in parts)
        return w[(group * depth + channel, member, *original)]

    return T.conv(
        x,
        T.map((T.product(filters), depth, *(bank.taps for bank in banks)), weight, w.dtype),
        strides=[1] * len(axes),
        pads=list(map(_Phases.pads, axes, banks, x.shape[2:])),
        dilations=[axis.dilation for axis in axes],
        groups=groups,
    )


def _by_col2im(x: Tensor, w: Tensor, axes: Sequence[_Phases], groups: int, shape: Shape) -> Tensor:
    """A pointwise convolution gives every input times every tap. Each result then sums those that land on it."""
    window, depth = w.shape[2:], w.shape[0] // groups
    filters = (groups, *window, w.shape[1])

    def weight(output: Expr, channel: Expr, *_: Expr) -> Expr:
        group, *tap, member = unflatten(output, filters)
        return w[(group * depth + channel, member, *tap)]

    ones = [1] * len(axes)
    weights = T.map((T.product(filters), depth, *ones), weight, w.dtype)
    columns = T.conv(x, weights, strides=ones, pads=[(0, 0)] * len(axes), dilations=ones, groups=groups)

    def term(i: Sequence[Expr], nth: Sequence[Expr]) -> Any:
        phase, place, reached = _located(axes, i[2:])
        tap = [p + n * axis.period for axis, p, n in zip(axes, phase, nth, strict=True)]
        place = [p - n * axis.dilation for axis, p, n in zip(axes, place, nth, strict=True)]
        source = flatten((i[1] // w.shape[1], *tap, i[1] % w.shape[1]), filters)
        lands = reached & is_inside([*tap, *place], (*window, *x.shape[2:]))
        return T.where(lands, columns[(i[0], source, *place)], 0)

    return T.reduce("add", shape, [T.ceil_div(axis.slide.taps, axis.period) for axis in axes], term)
