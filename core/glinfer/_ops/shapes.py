"""Operators that change shapes or pick elements."""

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.tensor import Tensor

OPERATORS = Table()


@OPERATORS.op("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return T.from_sizes(x.shape[start:end], dtypes.INT64)


@OPERATORS.op("Reshape", since=5)
def reshape(x: Tensor, shape: T.Ints, *, allowzero: int = 0) -> Tensor:
    return T.reshape(x, [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


@OPERATORS.op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return T.reshape(x, [T.product(x.shape[:axis]), T.product(x.shape[axis:])])


@OPERATORS.op("Unsqueeze")
def unsqueeze(x: Tensor, axes: T.Ints) -> Tensor:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    added = {T.axis_of(axis, rank) for axis in axes}
    return T.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@OPERATORS.op("Transpose")
def transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return T.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@OPERATORS.op("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return T.concat(parts, axis)


@OPERATORS.op("Expand", since=8)
def expand(x: Tensor, shape: T.Ints) -> Tensor:
    return T.broadcast_to(x, T.broadcast_shape(x.shape, shape))


@OPERATORS.op("Slice")
def slice_(x: Tensor, starts: T.Ints, ends: T.Ints, axes: T.Ints | None = None) -> Tensor:
    for axis, start, end in zip(axes or range(len(starts)), starts, ends, strict=True):
        n = x.shape[axis]
        start, end = (min(max(i + n if i < 0 else i, 0), n) for i in (start, end))
        x = T.narrow(x, axis, start, max(end - start, 0))
    return x


@OPERATORS.op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = T.axis_of(axis, x.ndim)
    where, end = T.positions(indices, x.shape[axis]), axis + indices.ndim
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return T.map(shape, lambda *i: x[(*i[:axis], where[i[axis:end]], *i[end:])])


@OPERATORS.op("Range", since=11)
def range_(start: T.Int, limit: T.Int, delta: T.Int) -> Tensor:
    return T.map([T.ceil_div(limit - start, delta)], lambda i: i * delta + start, dtypes.INT64)
