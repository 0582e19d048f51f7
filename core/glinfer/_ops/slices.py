"""Operators that cut a tensor down, or pad it out."""

import itertools
from collections.abc import Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import distinct_axes, one_of, scalar
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError
from glinfer.ir import is_empty, maximum, minimum, same_size
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()


@OPERATORS.op("Slice")
def slice_(x: Tensor, starts: T.Ints, ends: T.Ints, axes: T.Ints = (), steps: T.Ints = ()) -> Tensor:
    cut = distinct_axes(axes or range(len(starts)), x.ndim)
    steps = steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(cut) == len(steps):
        raise ModelError("starts, ends, axes and steps must have one length")
    for axis, start, end, step in zip(cut, starts, ends, steps, strict=True):
        start, length = _span(x.shape[axis], start, end, step)
        if not (same_size(length, x.shape[axis]) and step == 1):
            x = T.narrow(x, axis, start, length, step if abs(step) < 2**31 else 1)
    return x


def _span(extent: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first position of a slice, and its length."""
    if step == 0:
        raise ModelError("a step cannot be 0")
    start, end = (n - extent * _clamp(n, -1, 0) for n in (start, end))  # a negative one counts from the end
    if step > 0:
        start, end = _clamp(start, 0, extent), _clamp(end, 0, extent)
        return start, maximum(T.ceil_div(end - start, step), 0)
    start, end = _clamp(start, 0, extent - 1), _clamp(end, -1, extent - 1)
    return start, maximum(T.ceil_div(start - end, -step), 0)


def _clamp(position: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(position, low), high)


@OPERATORS.op("Split", since=2)
def split(
    x: Tensor, split: T.Ints = (), *, axis: int = 0, num_outputs: int | None = None, node: NodeInfo
) -> tuple[Tensor, ...]:
    extent, count = x.shape[T.axis_of(axis, x.ndim)], len(node.outputs)
    lengths = list(split)
    if not lengths:
        part = T.ceil_div(extent, count)
        lengths = [part] * count if num_outputs is None else [_clamp(extent - n * part, 0, part) for n in range(count)]
    if len(lengths) != count or num_outputs not in (None, count) or sum(lengths) != extent:
        raise ModelError(f"cannot split a length of {extent} into {count} outputs of {lengths}")
    starts = itertools.accumulate([0, *lengths[:-1]])
    return tuple(T.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=True))


@OPERATORS.op("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> Tensor:
    return _padded(x, pads, range(x.ndim), mode, value)


@OPERATORS.op("Pad", since=11)
def pad(
    x: Tensor, pads: T.Ints, value: Tensor | None = None, axes: T.Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    fill = 0 if value is None or is_empty(value.size) else scalar(value)
    return _padded(x, pads, range(x.ndim) if axes is None else axes, mode, fill)


@OPERATORS.op("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: T.Ints, *, axes: tuple[int, ...] | None = None) -> Tensor:
    chosen = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(shape) != len(chosen):
        raise ModelError(f"the shape {list(shape)} does not have one size for each of {len(chosen)} axes")
    growth = [n - x.shape[axis] for axis, n in zip(chosen, shape, strict=True)]
    before = [n // 2 if n >= 0 else -(-n // 2) for n in growth]
    after = [n - first for n, first in zip(growth, before, strict=True)]
    return _padded(x, before + after, chosen, "constant", 0)


def _padded(x: Tensor, pads: Sequence[Size], axes: Sequence[Size], mode: str, fill: Any) -> Tensor:
    """`pads` has all that come before, then all that come after. A negative one crops."""
    if len(pads) != 2 * len(axes):
        raise ModelError(f"the pads {list(pads)} do not have two sizes for each of {len(axes)} axes")
    margins: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for n, axis in enumerate(distinct_axes(axes, x.ndim)):
        margins[axis] = pads[n], pads[n + len(axes)]
    if one_of("mode", mode, "constant", "reflect", "edge", "wrap") != "constant":
        for axis, (before, after) in enumerate(margins):
            x = _extended(x, axis, before, after, mode)
        return x

    def element(*index: Expr) -> Expr:
        return T.load_or(x, [i - before for i, (before, _) in zip(index, margins, strict=True)], fill)

    return T.map([n + before + after for n, (before, after) in zip(x.shape, margins, strict=True)], element, x.dtype)


def _extended(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """One axis padded with its own elements: those that are left after cropping."""
    if same_size(before, 0) and same_size(after, 0):
        return x
    first, length = max(-before, 0), x.shape[axis] + before + after
    kept = x.shape[axis] - first + min(after, 0)
    if kept <= 0 and length > 0:
        raise ModelError(f"cannot pad an empty axis in the mode {mode}")
    last = kept - 1

    def source(i: Expr) -> Any:
        if mode == "edge" or last <= 0:
            return T.clip(i, 0, last)
        if mode == "wrap":
            return i % kept
        return last - abs(last - (abs(i) if before <= last and after <= last else i % (2 * last)))

    def element(*index: Expr) -> Expr:
        return x[T.replaced(index, axis, source(index[axis] - before - first) + first)]

    return T.map(T.replaced(x.shape, axis, length), element, x.dtype)


@OPERATORS.op("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise ModelError(f"expected matrices, not the shape {list(x.shape)}")
    diagonal = 0 if k is None else scalar(k)

    def element(*i: Expr) -> Any:
        offset = T.cast(i[-1] - i[-2], dtypes.INT64)
        return T.where(offset >= diagonal if upper else offset <= diagonal, x[i], 0)

    return T.map(x.shape, element, x.dtype)
