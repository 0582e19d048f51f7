"""NonZero, Compress and NonMaxSuppression on the device. The size of each result is a count that the device makes."""

from collections.abc import Callable
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import Depends, as_index, is_empty, maximum, minimum, unflatten
from glinfer.tensor import Expr, Size, Tensor
from glinfer.tensor.sorting import count_below

OPERATORS = Table()


def _counter(node: NodeInfo, *operands: Tensor) -> Callable[..., Size]:
    if node._count is None:
        raise UnsupportedError("the size of its result depends on its data")
    if all(x.depends == Depends.NOTHING for x in operands):
        raise UnsupportedError("it is folded on the host")
    return node._count


def _running_counts(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The running totals of a vector of int32, and the last of them."""
    totals = T.stored(T.scan("add", counts))
    return totals, T.map([], lambda: T.load_or(totals, [counts.size - 1], 0), dtypes.INT32)


def _positions(length: Size, extent: Size, position: Callable[[Expr], Any]) -> Tensor:
    """A vector of positions along an axis. Their range is stated, so that a Gather need not check it."""
    result = T.stored(T.map([length], lambda n: T.clip(as_index(position(n)), 0, extent - 1), dtypes.INT32))
    result.bounds = 0, extent - 1
    return result


def _chosen(mask: Tensor, length: Size, count: Callable[..., Size]) -> Tensor:
    """The offsets of the true elements, among the first `length` of a tensor."""
    flags = T.narrow(T.reshape(T.cast(mask, dtypes.BOOL), [mask.size]), 0, 0, length)
    totals, total = _running_counts(T.cast(flags, dtypes.INT32))
    return _positions(count(total, length, mask), length, lambda n: count_below(totals, (), n + 1))


@OPERATORS.op("NonZero", since=9)
def non_zero(x: Tensor, *, node: NodeInfo) -> Tensor:
    positions = _chosen(x, x.size, _counter(node, x))
    if is_empty(x.size):
        return T.full((x.ndim, 0), 0, dtypes.INT64)

    def coordinate(axis: Expr, n: Expr) -> Any:
        value = as_index(0)
        for number, index in enumerate(unflatten(as_index(positions[n]), x.shape)):
            value = T.where(axis == number, index, value)
        return value

    return T.map((x.ndim, positions.size), coordinate, dtypes.INT64)


@OPERATORS.op("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None, node: NodeInfo) -> Tensor:
    count = _counter(node, condition)
    x, along = (T.reshape(x, [x.size]), 0) if axis is None else (x, T.axis_of(axis, x.ndim))
    if condition.ndim != 1:
        raise ModelError(f"the condition must have one axis, and has the shape {list(condition.shape)}")
    positions = _chosen(condition, minimum(condition.size, x.shape[along]), count)
    shape = T.replaced(x.shape, along, positions.size)
    return T.map(shape, lambda *i: x[T.replaced(i, along, positions[i[along]])], x.dtype)


@OPERATORS.op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: T.Int = 0,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
    node: NodeInfo,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"the boxes {list(boxes.shape)} do not fit the scores {list(scores.shape)}")
    count, (batch, classes, length) = _counter(node, boxes, scores), scores.shape
    most = _within(max_output_boxes_per_class, length)
    if is_empty(batch * classes * most):
        return T.full([0, 3], 0, dtypes.INT64)
    is_eligible = (
        T.full(scores.shape, True, dtypes.BOOL) if score_threshold is None else scores > T.reshape(score_threshold, [])
    )
    keys = T.where(is_eligible & ~T.isnan(scores), scores, float("-inf"))
    eligible = T.reduce_axes("add", T.cast(is_eligible, dtypes.INT32), [2])
    overlap = T.full([], 0, dtypes.FLOAT32) if iou_threshold is None else T.reshape(iou_threshold, [])
    suppression = T.Suppression(_corners(boxes, center_point_box), T.argsort(keys, descending=True), eligible, overlap)
    kept = T.stored(Tensor((batch, classes, most + 1), dtypes.INT32, suppression))
    totals, total = _running_counts(T.map([batch * classes], lambda n: kept[n // classes, n % classes, most]))
    lines = _positions(count(total, batch * classes * most), batch * classes, lambda n: count_below(totals, (), n + 1))

    def box(n: Expr) -> Expr:
        line = as_index(lines[n])
        return kept[(*unflatten(line, (batch, classes)), n - as_index(T.load_or(totals, [line - 1], 0)))]

    chosen = _positions(lines.size, length, box)

    def element(n: Expr, field: Expr) -> Any:
        image, label = unflatten(as_index(lines[n]), (batch, classes))
        return T.where(field == 0, image, T.where(field == 1, label, as_index(chosen[n])))

    return T.map((lines.size, 3), element, dtypes.INT64)


def _within(wanted: Size, length: Size) -> Size:
    return length if isinstance(wanted, int) and wanted >= 2**31 else minimum(maximum(wanted, 0), length)


def _corners(boxes: Tensor, are_centres: int) -> Tensor:
    def element(image: Expr, box: Expr, side: Expr) -> Any:
        first, second = boxes[image, box, side % 2], boxes[image, box, side % 2 + 2]
        if are_centres:
            return T.where(side < 2, first - second / 2, first + second / 2)
        return T.where(side < 2, T.minimum(first, second), T.maximum(first, second))

    return T.stored(T.map(boxes.shape, element))
