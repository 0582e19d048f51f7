"""Pooling over regions of interest: RoiAlign and MaxRoiPool.

How many elements a bin takes can depend on the regions. Then one plan measures the largest bin, and the next
loops over that many, with the excess masked. Only the two measures pass through the host.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.interpolation import blend, linear_taps, split_coordinate
from glinfer._ops.operands import one_of
from glinfer._ops.table import Table
from glinfer.contracts import NodeInfo
from glinfer.errors import ModelError
from glinfer.ir.known import known_values
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table()


def _greatest(counts: Tensor) -> Tensor:
    """From float counts [..., 2], the greatest along the height and the width, and at least 1."""
    greatest: Tensor = T.cast(T.maximum(T.reduce_axes("max", counts, range(counts.ndim - 1)), 1), dtypes.INT32)
    return greatest


def _check_regions(x: Tensor, rois: Tensor, columns: int) -> None:
    if len(x.shape) != 4 or len(rois.shape) != 2 or rois.shape[1] != columns:
        raise ModelError(f"expected an image of rank 4 and {columns} numbers a region, not {x.shape} and {rois.shape}")


@dataclass(frozen=True)
class _Alignment:
    """RoiAlign's attributes. In its methods, axis 0 is the height and axis 1 the width."""

    coordinate_transformation_mode: str = "half_pixel"
    mode: str = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        one_of("mode", self.mode, "avg", "max")
        one_of("coordinate_transformation_mode", self.coordinate_transformation_mode, "half_pixel", "output_half_pixel")

    def bins(self, rois: Tensor, region: Expr, axis: int) -> tuple[Expr, Expr, Any]:
        """Where the first bin starts, how long each is, and how many samples each takes."""
        shift = 0.5 if self.coordinate_transformation_mode == "half_pixel" else 0
        start, end = (rois[region, corner - axis] * self.spatial_scale - shift for corner in (1, 3))
        length = (end - start if shift else T.maximum(end - start, 1)) / (self.output_height, self.output_width)[axis]
        samples = T.cast(self.sampling_ratio, length.dtype) if self.sampling_ratio > 0 else T.ceil(length)
        return start, length, samples


@OPERATORS.op("RoiAlign", since=10)
@OPERATORS.op("RoiAlign", since=10, kind="control")
def roi_align(x: Any, rois: Any, images: Any, *, node: NodeInfo, **attributes: Any) -> Any:
    _check_regions(x, rois, 4)
    if node.opset < 16:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
    alignment = _Alignment(**attributes)
    bounds = node.compute(_most_samples, rois, alignment=alignment)
    return node.compute(_aligned, x, rois, images, bounds, alignment=alignment)


def _most_samples(rois: Tensor, *, alignment: _Alignment) -> Tensor:
    if alignment.sampling_ratio > 0:
        return T.full([2], alignment.sampling_ratio, dtypes.INT32)

    def samples(region: Expr, axis: Expr) -> Any:
        return T.where(axis == 0, *(alignment.bins(rois, region, n)[2] for n in (0, 1)))

    return _greatest(T.map((rois.shape[0], 2), samples))


def _aligned(x: Tensor, rois: Tensor, images: Tensor, bounds: Tensor, *, alignment: _Alignment) -> Tensor:
    if images.shape != rois.shape[:1]:
        raise ModelError(f"{rois.shape[0]} regions cannot have batch indices of the shape {list(images.shape)}")
    image_of = T.positions(images, x.shape[0], from_end=False)
    shape = (rois.shape[0], x.shape[1], alignment.output_height, alignment.output_width)
    averages = alignment.mode == "avg"

    def sample(i: Sequence[Expr], nth: Sequence[Expr]) -> Any:
        taps, taken, inside = [], True, True
        for axis, limit in enumerate(x.shape[2:]):
            start, length, count = alignment.bins(rois, i[0], axis)
            coordinate = start + i[2 + axis] * length + (T.cast(nth[axis], length.dtype) + 0.5) * length / count
            taken &= nth[axis] < count
            inside &= (coordinate >= -1) & (coordinate <= limit)
            corners = linear_taps(*split_coordinate(T.clip(coordinate, 0, limit - 1)))
            taps.append([(T.minimum(position, limit - 1), weight) for position, weight in corners])

        def read(row: Expr, column: Expr) -> Expr:
            return x[image_of[i[0]], i[1], row, column]

        if averages:
            return T.where(taken & inside, blend(read, taps), 0)
        # ONNX takes the greatest of the weighted corners, not of the interpolated samples.
        weighted = (read(row, column) * (up * across) for (row, up), (column, across) in itertools.product(*taps))
        return T.where(taken, T.where(inside, functools.reduce(T.maximum, weighted), 0), -math.inf)

    pooled = T.reduce("add" if averages else "max", shape, known_values(bounds).tolist(), sample)

    def finished(*i: Expr) -> Any:
        rows, columns = (alignment.bins(rois, i[0], axis)[2] for axis in (0, 1))
        return T.where((rows > 0) & (columns > 0), pooled[i] / (rows * columns) if averages else pooled[i], 0)

    return T.map(shape, finished)


def _bin_span(rois: Tensor, region: Expr, axis: int, nth: Expr, bins: int, limit: Size, scale: float) -> list[Any]:
    """Where one of MaxRoiPool's bins starts and ends along the height (0) or the width (1), as whole floats."""
    start, end = (_round_away(rois[region, corner - axis] * scale) for corner in (2, 4))
    length = T.maximum(end - start + 1, 1) / bins
    return [T.clip(start + edge, 0, limit) for edge in (T.floor(nth * length), T.ceil((nth + 1) * length))]


def _round_away(value: Expr) -> Any:
    return T.trunc(value + T.cast(T.where(value < 0, -0.5, 0.5), value.dtype))


@OPERATORS.op("MaxRoiPool")
@OPERATORS.op("MaxRoiPool", kind="control")
def max_roi_pool(x: Any, rois: Any, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0, node: NodeInfo) -> Any:
    _check_regions(x, rois, 5)
    settings = {"pooled_shape": tuple(pooled_shape), "spatial_scale": spatial_scale}
    return node.compute(_bin_maxima, x, rois, node.compute(_largest_bin, x, rois, **settings), **settings)


def _largest_bin(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float) -> Tensor:
    def length(region: Expr, nth: Expr, axis: Expr) -> Any:
        spans = (_bin_span(rois, region, n, nth, pooled_shape[n], x.shape[2 + n], spatial_scale) for n in (0, 1))
        return T.where(axis == 0, *(end - start for start, end in spans))

    return _greatest(T.map((rois.shape[0], max(pooled_shape), 2), length))


def _bin_maxima(
    x: Tensor, rois: Tensor, bounds: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    images = T.map(rois.shape[:1], lambda region: rois[region, 0], dtypes.INT32)
    image_of = T.positions(images, x.shape[0], from_end=False)

    def element(i: Sequence[Expr], nth: Sequence[Expr]) -> Any:
        position, empty = [], False
        for axis in (0, 1):
            start, end = _bin_span(rois, i[0], axis, i[2 + axis], pooled_shape[axis], x.shape[2 + axis], spatial_scale)
            # Reading a bin's last element again does not change its maximum.
            position.append(T.cast(T.minimum(start + nth[axis], end - 1), dtypes.INT32))
            empty |= end <= start
        return T.where(empty, 0, x[(image_of[i[0]], i[1], *position)])

    return T.reduce("max", (rois.shape[0], x.shape[1], *pooled_shape), known_values(bounds).tolist(), element)
