"""Resize and Upsample."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.interpolation import blend, cubic_weight, in_floats, linear_taps, linear_weight
from glinfer._ops.operands import distinct_axes, one_of
from glinfer._ops.resize_axes import Axis, CroppedAxis, Ratio, scaled_length
from glinfer._ops.sliding import is_inside
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import at_most, is_empty, same_size
from glinfer.tensor import Expr, Shape, Size, Tensor

OPERATORS = Table()


@OPERATORS.op("Upsample", since=7)
@OPERATORS.op("Resize", since=10)
def upsample(x: Tensor, scales: T.Known, *, mode: str = "nearest") -> Tensor:
    targets = _from_scales(x.shape, scales)
    axes = [Axis(n, x.shape[n], *target, "asymmetric") for n, target in enumerate(targets)]
    axes = [axis for axis in axes if _changes(axis)]
    if mode == "nearest":
        # These opsets leave rounding open. This is onnxruntime's.
        return _nearest(x, axes, ["ceil" if _shrinks(axis) else "floor" for axis in axes])
    one_of("mode", mode, "nearest", "linear", "bilinear")
    return in_floats(x, functools.partial(_linear, axes=axes))


@OPERATORS.op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: T.Known | None = None,
    sizes: T.Ints = (),
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    numbers = distinct_axes(axes or range(x.ndim), x.ndim)
    lengths = tuple(x.shape[n] for n in numbers)
    if bool(sizes) == (scales is not None and scales.size > 0):
        raise ModelError("exactly one of scales and sizes must be given")
    targets = _from_sizes(lengths, sizes, keep_aspect_ratio_policy) if sizes else _from_scales(lengths, scales)
    resized = [Axis(n, x.shape[n], *to, coordinate_transformation_mode) for n, to in zip(numbers, targets, strict=True)]
    if any(axis.length < at_most(1, axis.new_length) for axis in resized):
        raise ModelError(f"cannot resize the empty {list(x.shape)} to {list(sizes)}")
    cropped = _cropped(resized, roi) if coordinate_transformation_mode == "tf_crop_and_resize" else []
    resized = [axis for axis in cropped or resized if _changes(axis)]

    if one_of("mode", mode, "nearest", "linear", "cubic") == "nearest":
        one_of("nearest_mode", nearest_mode, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        y = _nearest(x, resized, [nearest_mode] * len(resized))
    elif mode == "linear" and not (antialias and any(map(_shrinks, resized))):
        y = in_floats(x, functools.partial(_linear, axes=resized))
    else:
        radius, weight = (1, linear_weight) if mode == "linear" else (2, lambda d: cubic_weight(d, cubic_coeff_a))
        kernel = _Filter(weight, radius, bool(antialias), bool(exclude_outside))
        y = in_floats(x, lambda values: functools.reduce(kernel.apply, resized, values))
    return _extrapolated(y, cropped, extrapolation_value) if cropped else y


def _from_scales(lengths: Shape, scales: Any) -> list[tuple[Size, Ratio]]:
    if scales.shape != (len(lengths),):
        raise ModelError(f"expected {len(lengths)} scales, not {scales.tolist()}")
    return [(scaled_length(n, scale), Ratio.meant_by(scale)) for n, scale in zip(lengths, scales.tolist(), strict=True)]


def _compared(a: Ratio, b: Ratio) -> Any:
    return a.after * b.before - b.after * a.before


def _from_sizes(lengths: Shape, sizes: Shape, policy: str) -> list[tuple[Size, Ratio]]:
    if len(sizes) != len(lengths):
        raise ModelError(f"expected {len(lengths)} sizes, not {list(sizes)}")
    ratios = list(map(Ratio.of, sizes, lengths))
    if one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller") == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = (min if policy == "not_larger" else max)(ratios, key=functools.cmp_to_key(_compared))
    return [((2 * n * scale.after + scale.before) // (2 * scale.before), scale) for n in lengths]


def _cropped(axes: Sequence[Axis], roi: Tensor | None) -> list[CroppedAxis]:
    if roi is None or roi.shape != (2 * len(axes),):
        raise ModelError(f"tf_crop_and_resize needs a roi of {2 * len(axes)} values")
    ends = T.cast(roi, dtypes.FLOAT32)
    return [CroppedAxis(**vars(axis), ends=(ends[n], ends[len(axes) + n])) for n, axis in enumerate(axes)]


def _changes(axis: Axis) -> bool:
    if isinstance(axis, CroppedAxis):
        return axis.length != 1 or axis.new_length != 1
    # Resampling at a scale of 1 changes nothing, so a picture's axis needs no guard on that.
    if axis.axis >= 2 and axis.transformation != "tf_half_pixel_for_nn":
        return not (same_size(axis.new_length, axis.length) and same_size(*axis.scale))
    return axis.new_length != axis.length or axis.scale.after != axis.scale.before


def _shrinks(axis: Axis) -> bool:
    return axis.scale.after < axis.scale.before


def _with(items: Sequence[Any], axes: Sequence[Axis], values: Sequence[Any]) -> tuple[Any, ...]:
    """A shape or an index with other values at the resized axes."""
    changed = {axis.axis: value for axis, value in zip(axes, values, strict=True)}
    return tuple(changed.get(n, item) for n, item in enumerate(items))


def _map_resized(x: Tensor, axes: Sequence[Axis], element: Callable[..., Any]) -> Tensor:
    shape = _with(x.shape, axes, [axis.new_length for axis in axes])
    return T.full(shape, 0, x.dtype) if is_empty(T.product(shape)) else T.map(shape, element, x.dtype)


def _nearest(x: Tensor, axes: Sequence[Axis], roundings: Sequence[str]) -> Tensor:
    def element(*i: Expr) -> Expr:
        sources = [axis.nearest(i[axis.axis], rounding) for axis, rounding in zip(axes, roundings, strict=True)]
        return x[_with(i, axes, sources)]

    return _map_resized(x, axes, element)


def _linear(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """All of the axes in one pass, since each has only two taps."""

    def element(*i: Expr) -> Any:
        taps = [linear_taps(*axis.locate(i[axis.axis], dtypes.compute_type(x.dtype))) for axis in axes]
        return blend(lambda *at: x[_with(i, axes, list(map(Axis.clamp, axes, at)))], taps)

    return _map_resized(x, axes, element)


@dataclass(frozen=True)
class _Filter:
    """A separable kernel. Antialiasing stretches it over as many elements as the axis shrinks by."""

    weight: Callable[[Expr], Any]
    radius: int
    antialias: bool
    exclude_outside: bool

    def apply(self, x: Tensor, axis: Axis) -> Tensor:
        shape = T.replaced(x.shape, axis.axis, axis.new_length)
        if is_empty(T.product(shape)):
            return T.full(shape, 0, x.dtype)
        dtype = dtypes.compute_type(x.dtype)
        after, before = axis.scale if self.antialias and _shrinks(axis) else (1, 1)
        half = T.ceil_div(self.radius * before, after)

        def weight(i: Expr, tap: Expr) -> Any:
            whole, fraction = axis.locate(i, dtype)
            offset = tap + 1 - half
            value = self.weight((offset - fraction) * after / before)
            return T.where(is_inside([whole + offset], [axis.length]), value, 0) if self.exclude_outside else value

        weights = T.map((axis.new_length, 2 * half), weight)
        weights = weights / T.reduce_axes("add", weights, [1], keepdims=True)

        def term(i: Sequence[Expr], tap: Sequence[Expr]) -> Any:
            source = axis.clamp(axis.locate(i[axis.axis], dtype)[0] + tap[0] + 1 - half)
            share = weights[i[axis.axis], tap[0]]
            value = x[T.replaced(i, axis.axis, source)] * share
            # The taps of a stretched kernel are rounded up, so some lie outside it, and must not pass on a NaN.
            return T.where(share == 0, 0, value) if self.antialias else value

        return T.reduce("add", shape, [2 * half], term)


def _extrapolated(y: Tensor, axes: Sequence[CroppedAxis], value: float) -> Tensor:
    def element(*i: Expr) -> Any:
        outside = functools.reduce(operator.or_, (axis.is_outside(i[axis.axis]) for axis in axes))
        return T.where(outside, T.cast(value, y[i].dtype), y[i])

    return T.map(y.shape, element, y.dtype)
