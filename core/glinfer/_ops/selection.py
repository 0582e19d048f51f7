"""NonZero, Compress and NonMaxSuppression on the device. Each fills room for its largest result, and gives a count."""

from collections.abc import Callable
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import Depends, as_index, is_empty, maximum, minimum, unflatten
from glinfer.tensor import Expr, Size, Tensor
from glinfer.tensor.sequential import Counted
from glinfer.tensor.sorting import count_below

OPERATORS = Table()


def _refuse_constants(*operands: Tensor) -> None:
    if all(x.depends == Depends.NOTHING for x in operands):
        raise UnsupportedError("it is folded on the host")


def _running_counts(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The running totals of a vector of int32, and the last of them."""
    totals = T.stored(T.scan("add", counts))
    return totals, T.map([], lambda: T.load_or(totals, [counts.size - 1], 0), dtypes.INT32)


def _chosen(flags: Tensor) -> tuple[Tensor, Tensor]:
    """The positions at which a vector is true, followed by numbers of no meaning, and how many they are."""
    totals, count = _running_counts(T.cast(flags, dtypes.INT32))
    return T.stored(T.map(flags.shape, lambda n: count_below(totals, (), n + 1), dtypes.INT32)), count


def _counted(shape: T.Shape, axis: int, count: Tensor, element: Callable[..., Any], dtype: dtypes.DType) -> Counted:
    """`shape` is the largest result's. Its elements are laid out for the size `count` along an axis."""
    if is_empty(T.product(shape)):
        return Counted(T.full([0], 0, dtype), shape, axis, count)

    def flat(offset: Expr) -> Any:
        line, inner = unflatten(offset, (T.product(shape[: axis + 1]), T.product(shape[axis + 1 :])))
        before, position = as_index(0), line
        if axis:
            before = as_index(
                T.cast(T.cast(line, dtypes.UINT32) / T.cast(T.maximum(count[()], 1), dtypes.UINT32), dtypes.INT32)
            )
            position = line - before * as_index(count[()])
        return element(*unflatten(before, shape[:axis]), position, *unflatten(inner, shape[axis + 1 :]))

    return Counted(T.map([T.product(shape)], flat, dtype), shape, axis, count)


@OPERATORS.op("NonZero", since=9)
def non_zero(x: Tensor) -> tuple[Counted]:
    _refuse_constants(x)
    positions, count = _chosen(T.reshape(T.cast(x, dtypes.BOOL), [x.size]))

    def coordinate(axis: Expr, n: Expr) -> Any:
        value = as_index(0)
        for number, index in enumerate(unflatten(as_index(positions[n]), x.shape)):
            value = T.where(axis == number, index, value)
        return value

    return (_counted((x.ndim, x.size), 1, count, coordinate, dtypes.INT64),)


@OPERATORS.op("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> tuple[Counted]:
    _refuse_constants(condition)
    x, along = (T.reshape(x, [x.size]), 0) if axis is None else (x, T.axis_of(axis, x.ndim))
    if condition.ndim != 1:
        raise ModelError(f"the condition must have one axis, and has the shape {list(condition.shape)}")
    length = minimum(condition.size, x.shape[along])
    positions, count = _chosen(T.narrow(condition, 0, 0, length))

    def element(*i: Expr) -> Expr:
        return x[T.replaced(i, along, positions[i[along]])]

    return (_counted(T.replaced(x.shape, along, length), along, count, element, x.dtype),)


@OPERATORS.op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: T.Int = 0,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> tuple[Counted]:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"the boxes {list(boxes.shape)} do not fit the scores {list(scores.shape)}")
    _refuse_constants(boxes, scores)
    batch, classes, length = scores.shape
    most = _within(max_output_boxes_per_class, length)
    if is_empty(batch * classes * most):
        return (Counted(T.full([0], 0, dtypes.INT64), (0, 3), 0, T.full([], 0, dtypes.INT32)),)
    is_eligible = (
        T.full(scores.shape, True, dtypes.BOOL) if score_threshold is None else scores > T.reshape(score_threshold, [])
    )
    keys = T.where(is_eligible & ~T.isnan(scores), scores, float("-inf"))
    eligible = T.reduce_axes("add", T.cast(is_eligible, dtypes.INT32), [2])
    overlap = T.full([], 0, dtypes.FLOAT32) if iou_threshold is None else T.reshape(iou_threshold, [])
    suppression = T.Suppression(_corners(boxes, center_point_box), T.argsort(keys, descending=True), eligible, overlap)
    kept = T.stored(Tensor((batch, classes, most + 1), dtypes.INT32, suppression))
    totals, count = _running_counts(T.map([batch * classes], lambda n: kept[n // classes, n % classes, most]))
    lines = T.stored(T.map([batch * classes * most], lambda n: count_below(totals, (), n + 1), dtypes.INT32))

    def element(n: Expr, field: Expr) -> Any:
        line = as_index(lines[n])
        image, label = unflatten(line, (batch, classes))
        box = as_index(kept[image, label, n - as_index(T.load_or(totals, [line - 1], 0))])
        return T.where(field == 0, image, T.where(field == 1, label, box))

    return (_counted((batch * classes * most, 3), 0, count, element, dtypes.INT64),)


def _within(wanted: Size, length: Size) -> Size:
    return length if isinstance(wanted, int) and wanted >= 2**31 else minimum(maximum(wanted, 0), length)


def _corners(boxes: Tensor, are_centres: int) -> Tensor:
    def element(image: Expr, box: Expr, side: Expr) -> Any:
        first, second = boxes[image, box, side % 2], boxes[image, box, side % 2 + 2]
        if are_centres:
            return T.where(side < 2, first - second / 2, first + second / 2)
        return T.where(side < 2, T.minimum(first, second), T.maximum(first, second))

    return T.stored(T.map(boxes.shape, element))
