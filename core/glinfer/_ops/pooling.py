"""Pooling over a sliding window, or over all of the spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.sliding import Slide, Window, is_inside, slides_over
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError
from glinfer.ir import ReduceOp, as_index, current, flatten, identity_of, same_shape, unflatten
from glinfer.tensor import Expr, Tensor
from glinfer.tensor.planning import warn

OPERATORS = Table()


def _pool(op: ReduceOp, x: Tensor, window: Window) -> Tensor:
    padding = identity_of(op, dtypes.compute_type(x.dtype))

    def element(i: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        return T.load_or(x, (*i[:2], *window.source(i[2:], tap)), padding)

    return T.reduce(op, (*x.shape[:2], *window.places), window.taps, element)


@OPERATORS.op("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, node: NodeInfo, **geometry: Any) -> tuple[Tensor, ...]:
    window = Window.over(x.shape[2:], **geometry)
    y = _pool("max", x, window)
    return (y, _where_maxima_lie(x, y, window, bool(storage_order))) if any(node.outputs[1:]) else (y,)


def _where_maxima_lie(x: Tensor, maxima: Tensor, window: Window, column_major: bool) -> Tensor:
    """For each window, the flat index in x of the first element that equals its maximum."""
    space = x.shape[2:]
    area = T.product(space)

    def candidate(i: Sequence[Expr], tap: Sequence[Expr]) -> Any:
        source = window.source(i[2:], tap)
        value = x[(*i[:2], *source)]
        found = (value == maxima[i]) | (value != value)
        return T.where(found & is_inside(source, space), flatten(source, space), area)

    first = T.reduce("min", maxima.shape, window.taps, candidate)

    def index(*i: Expr) -> Expr:
        offset = first[i]
        if column_major:
            offset = flatten(unflatten(as_index(offset), space)[::-1], space[::-1])
        return offset + (i[0] * x.shape[1] + i[1]) * area

    return T.map(maxima.shape, index, dtypes.INT64)


@OPERATORS.op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: T.Ints = (),
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    slides = slides_over(x.shape[2:], kernel_shape, strides, None, pads)
    shape = shape or (*x.shape[:2], *(slide.span - slide.before - slide.after for slide in slides))
    if indices.shape != x.shape or len(shape) != x.ndim:
        raise ModelError(f"cannot unpool {list(x.shape)} to {list(shape)} with indices of {list(indices.shape)}")
    size = T.product(shape)
    targets = T.reshape(T.positions(indices, size, from_end=False), (1, x.size))
    return T.reshape(T.scatter(T.full((1, size, 1), 0, x.dtype), targets, T.reshape(x, (1, x.size, 1))), shape)


@OPERATORS.op("AveragePool", since=7)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    window = Window.over(x.shape[2:], **geometry)
    total = _pool("add", x, window)

    def mean(*i: Expr) -> Expr:
        counts = (
            _taps_counted(slide, place, bool(count_include_pad)) for slide, place in zip(window, i[2:], strict=True)
        )
        return total[i] / math.prod(counts)

    return T.map(total.shape, mean)


@OPERATORS.op("AveragePool", since=22)
def average_pool_of_whole_windows(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    """ONNX's tests of this opset count as padding what `ceil_mode` adds past the pads."""
    if not count_include_pad:
        return average_pool(x, **geometry)
    window = Window.over(x.shape[2:], **geometry)
    if any(current(s.source(s.places - 1, s.taps - 1) - s.length - s.after) >= 0 for s in window):
        warn(
            "AveragePool with ceil_mode and count_include_pad divides by its whole window from opset 22, as ONNX's "
            "tests require. For the edges that onnxruntime and PyTorch give, export to an older opset."
        )
    return mean_of_whole_windows(x, **geometry)


def mean_of_whole_windows(x: Tensor, **geometry: Any) -> Tensor:
    """An average pool that divides by its whole window, wherever that lies."""
    window = Window.over(x.shape[2:], **geometry)
    return _pool("add", x, window) / T.product(window.taps)


def _taps_counted(slide: Slide, place: Expr, with_padding: bool) -> Any:
    """How many of a window's taps along one axis fall on the input, or on the input and its padding."""
    if not slide.ceil_mode and (with_padding or same_shape((slide.before, slide.after), (0, 0))):
        return slide.taps
    low, high = (-slide.before, slide.length + slide.after) if with_padding else (0, slide.length)
    start = slide.source(place, 0)
    skipped = (T.maximum(low - start, 0) + slide.dilation - 1) // slide.dilation
    reached = T.minimum((T.maximum(high - start, 0) + slide.dilation - 1) // slide.dilation, slide.taps)
    return T.maximum(reached - skipped, 1)


@OPERATORS.op("LpPool", since=2)
def lp_pool(x: Tensor, *, p: int = 2, **geometry: Any) -> Tensor:
    return _root(_pool("add", abs(x) ** p, Window.over(x.shape[2:], **geometry)), p)


def _root(x: Tensor, p: int) -> Tensor:
    if p <= 0:
        raise ModelError(f"p must be positive, not {p}")
    root: Tensor = T.sqrt(x) if p == 2 else x ** (1 / p)
    return root


@OPERATORS.op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return T.mean(x, range(2, x.ndim), keepdims=True)


@OPERATORS.op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return T.reduce_axes("max", x, range(2, x.ndim), keepdims=True)


@OPERATORS.op("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _root(T.reduce_axes("add", abs(x) ** p, range(2, x.ndim), keepdims=True), p)
