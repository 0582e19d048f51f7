"""Operators that write at indices which come as data."""

from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.gathers import coordinates, element_positions
from glinfer._ops.operands import one_of
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import ReduceOp, as_index, flatten, is_empty
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()

_COMBINE: dict[str, ReduceOp | None] = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max"}
_COMBINE_BOOLS: dict[str, ReduceOp | None] = _COMBINE | {"add": "max", "mul": "min"}


@OPERATORS.op("Scatter", since=9)
@OPERATORS.op("ScatterElements", since=11)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = T.axis_of(axis, x.ndim)
    if updates.shape != indices.shape:
        raise ModelError(f"the updates {list(updates.shape)} must have the shape of the indices {list(indices.shape)}")
    places = element_positions(x, indices, axis)
    if T.replaced(indices.shape, axis, 1) != T.replaced(x.shape, axis, 1):
        offsets = T.map(indices.shape, lambda *i: flatten(T.replaced(i, axis, as_index(places[i])), x.shape))
        return _scattered(x, offsets, updates, reduction, groups=1, width=1)
    # Each line along the axis has its own updates, so none searches among those of the others.
    lines, places, updates = (T.move_axis(tensor, axis, -1) for tensor in (x, places, updates))
    groups = T.product(lines.shape[:-1])
    return T.move_axis(_scattered(lines, places, updates, reduction, groups=groups, width=1), -1, axis)


@OPERATORS.op("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places = coordinates(indices, x.shape)
    outer, inner = x.shape[: len(places)], x.shape[len(places) :]
    if updates.shape != (*indices.shape[:-1], *inner):
        raise ModelError(f"the updates {list(updates.shape)} do not fit {list(x.shape)} at {list(indices.shape)}")
    rows = T.map(indices.shape[:-1], lambda *i: flatten([as_index(place[(*i, 0)]) for place in places], outer))
    return _scattered(x, rows, updates, reduction, groups=1, width=T.product(inner))


def _scattered(x: Tensor, rows: Tensor, updates: Tensor, reduction: str, *, groups: T.Size, width: T.Size) -> Tensor:
    one_of("reduction", reduction, *_COMBINE, "mean")
    if is_empty(x.size) or is_empty(updates.size):
        return x
    table, updates = (T.reshape(tensor, [groups, -1, width]) for tensor in (x, updates))
    rows = T.reshape(rows, [groups, -1])
    if reduction == "mean":
        return T.reshape(_means(table, rows, updates), x.shape)
    op = (_COMBINE_BOOLS if x.dtype == dtypes.BOOL else _COMBINE)[reduction]
    return T.reshape(T.scatter(table, rows, updates, op), x.shape)


def _means(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """The mean of each element and its updates. Integers round down, and no sum of theirs overflows."""
    if x.dtype == dtypes.BOOL:
        raise ModelError("bools have no mean")
    own, added = (T.full((*tensor.shape[:2], 1), 1, dtypes.INT32) for tensor in (x, updates))
    counts = T.scatter(own, rows, added, "add")
    if dtypes.is_float(x.dtype):
        return T.elementwise(
            lambda total, n: total / T.cast(n, total.dtype), T.scatter(x, rows, updates, "add"), counts
        )
    wide = dtypes.UINT64 if x.dtype == dtypes.UINT64 else dtypes.INT64
    x, updates, counts = (T.elementwise(T.cast, tensor, wide, dtype=wide) for tensor in (x, updates, counts))
    shares = T.map((*rows.shape, 1), lambda group, update, _: counts[group, rows[group, update], 0])
    quotients = T.scatter(x / counts, rows, updates / shares, "add")
    remainders = T.scatter(T.fmod(x, counts), rows, T.fmod(updates, shares), "add")
    return quotients + remainders // counts


@OPERATORS.op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = T.axis_of(axis, cache.ndim)
    if axis == 0 or update.ndim != cache.ndim or T.replaced(update.shape, axis, cache.shape[axis]) != cache.shape:
        raise ModelError(f"the update {list(update.shape)} does not fit {list(cache.shape)} along axis {axis}")
    room, length = cache.shape[axis], update.shape[axis]
    starts = T.full(cache.shape[:1], 0, dtypes.INT32) if write_indices is None else write_indices
    if length > room or starts.shape != cache.shape[:1]:
        raise ModelError(f"cannot write {length} of {room} places from indices of {list(starts.shape)}")
    circular = one_of("mode", mode, "linear", "circular") == "circular"
    if not circular:
        starts = T.positions(starts, room - length + 1, from_end=False)
    if is_empty(update.size):
        return cache
    if circular:
        starts = T.cast(starts % room, dtypes.INT32)

    def element(*i: Expr) -> Any:
        offset = i[axis] - as_index(starts[i[0]])
        if circular:
            offset = T.where(offset < 0, offset + room, offset)
        return T.load_or(update, T.replaced(i, axis, offset), cache[i])

    return T.map(cache.shape, element, cache.dtype)
