"""Operators whose results have a size that depends on their data."""

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.dtypes import Array
from glinfer.errors import ModelError

OPERATORS = Table()

#: Boxes are compared this many at a time, which keeps the work in NumPy and yet stops early.
_BLOCK = 128


@OPERATORS.op("NonZero", since=9, kind="host")
def non_zero(x: Array) -> Array:
    """the size of its result depends on its data"""
    return np.argwhere(x != "" if x.dtype == dtypes.STRING else x).T.astype(dtypes.INT64)


@OPERATORS.op("Compress", since=9, kind="host")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """the size of its result depends on its data"""
    x, axis = (x.reshape(-1), 0) if axis is None else (x, T.axis_of(axis, x.ndim))
    return np.compress(condition[: x.shape[axis]], x, axis)


@OPERATORS.op("Unique", since=11, kind="host")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    """the size of its result depends on its data"""
    # Ranks stand for the values, as NumPy cannot compare slices of strings or of narrow floats.
    ranks = np.unique(x.astype(dtypes.compute_type(x.dtype)), return_inverse=True)[1].reshape(x.shape)
    axis = None if axis is None else T.axis_of(axis, x.ndim)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis), *(part.reshape(-1).astype(dtypes.INT64) for part in (first, inverse, counts))


@OPERATORS.op("NonMaxSuppression", since=10, kind="host")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: T.Int = 0,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """it chooses boxes one after another, and their number depends on its data"""
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"the boxes {list(boxes.shape)} do not fit the scores {list(scores.shape)}")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    corners = np.concatenate([low, high], -1).transpose(0, 2, 1)
    overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    eligible = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    chosen = []
    for image, label in np.argwhere(eligible.any(-1)).tolist():
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        survivors = _survivors(corners[image], ranked, overlap, int(max_output_boxes_per_class))
        chosen += [(image, label, box) for box in survivors]
    return np.array(chosen, dtypes.INT64).reshape(-1, 3)


def _survivors(corners: Array, ranked: Array, overlap: float, most: int) -> list[int]:
    kept: list[int] = []
    for start in range(0, len(ranked), _BLOCK):
        if len(kept) >= most:
            break
        block = ranked[start : start + _BLOCK]
        block = block[~_overlaps(corners[:, kept], corners[:, block], overlap).any(0)]
        clashes, suppressed = _overlaps(corners[:, block], corners[:, block], overlap), np.zeros(len(block), bool)
        for position, box in enumerate(block.tolist()):
            if not suppressed[position]:
                kept.append(box)
                suppressed |= clashes[position]
    return kept[:most]


def _overlaps(a: Array, b: Array, threshold: float) -> Array:
    """For each pair of boxes, whether their intersection over their union is above the threshold."""
    a, b = np.ascontiguousarray(a)[:, :, None], np.ascontiguousarray(b)[:, None, :]
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod(0)
    result: Array = shared / ((a[2:] - a[:2]).prod(0) + (b[2:] - b[:2]).prod(0) - shared) > threshold
    return result
