"""Operators that read a shape, or put the same elements in another."""

from collections.abc import Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import distinct_axes, one_of
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.ir import Sym, divide, exact_quotient, is_empty
from glinfer.tensor import Size, Tensor

OPERATORS = Table()


@OPERATORS.op("Identity")
def identity(value: Any = None) -> Any:
    """The value may also be a sequence, or an empty optional."""
    return value


@OPERATORS.op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return T.from_sizes(x.shape[start:end], dtypes.INT64)


@OPERATORS.op("Size")
def size_of(x: Tensor) -> Tensor:
    return T.full((), x.size, dtypes.INT64)


@OPERATORS.op("Reshape", since=5)
def reshape(x: Tensor, shape: T.Ints, *, allowzero: int = 0) -> Tensor:
    copied = [] if allowzero else [axis for axis, n in enumerate(shape) if _copies(n, x.shape[axis : axis + 1])]
    if copied and copied[-1] >= x.ndim:
        raise ModelError(f"cannot reshape {list(x.shape)} to {list(shape)}: a 0 has no size to copy")
    wanted = [x.shape[axis] if axis in copied else n for axis, n in enumerate(shape)]
    if wanted.count(-1) == 1 and not _divides(-T.product(wanted), x.size) and x.size == 0 and 0 in wanted:
        # An empty batch leaves the free size open. It gets what it would have with a batch that is not empty.
        wanted[wanted.index(-1)] = _nonzero_product(x.shape) // -_nonzero_product(wanted)
    return T.reshape(x, wanted)


def _copies(size: Size, original: Sequence[Size]) -> bool:
    """Whether a size is the 0 that copies. A symbol that is 0 only where the original is needs no guard."""
    return not any(isinstance(size, Sym) and _divides(size, n) for n in original) and size == 0


def _divides(divisor: Size, size: Size) -> bool:
    return not is_empty(divisor) and exact_quotient(size, divisor) is not None


def _nonzero_product(sizes: Sequence[Size]) -> Size:
    return T.product(n for n in sizes if n != 0)


@OPERATORS.op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else T.axis_of(axis, x.ndim)
    return T.reshape(x, [T.product(x.shape[:axis]), T.product(x.shape[axis:])])


@OPERATORS.op("Squeeze")
def squeeze(x: Tensor, axes: T.Ints = ()) -> Tensor:
    dropped = {T.axis_of(axis, x.ndim) for axis in axes} or {axis for axis, n in enumerate(x.shape) if n == 1}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ModelError(f"cannot squeeze the axes {list(axes)} of {list(x.shape)}")
    return T.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@OPERATORS.op("Unsqueeze")
def unsqueeze(x: Tensor, axes: T.Ints) -> Tensor:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    added = distinct_axes(axes, rank)
    return T.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@OPERATORS.op("Transpose")
def transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return T.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@OPERATORS.op("Concat", since=4)
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return T.concat((first, *others), axis)


@OPERATORS.op("Expand", since=8)
def expand(x: Tensor, shape: T.Ints) -> Tensor:
    return T.broadcast_to(x, T.broadcast_shape(x.shape, shape))


@OPERATORS.op("Tile", since=6)
def tile(x: Tensor, repeats: T.Ints) -> Tensor:
    if len(repeats) != x.ndim or any(times < 0 for times in repeats):
        raise ModelError(f"cannot tile {list(x.shape)} by {list(repeats)}")
    shape = [n * times for n, times in zip(x.shape, repeats, strict=True)]
    return T.map(
        shape,
        lambda *index: x[[i if is_empty(n) else divide(i, n)[1] for i, n in zip(index, x.shape, strict=True)]],
        x.dtype,
    )


@OPERATORS.op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if x.ndim != 4 or blocksize < 1 or x.shape[1] % blocksize**2 != 0:
        raise ModelError(f"cannot make blocks of {blocksize} by {blocksize} from the channels of {list(x.shape)}")
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        blocks = T.transpose(T.reshape(x, [batch, blocksize, blocksize, channels, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = T.transpose(T.reshape(x, [batch, channels, blocksize, blocksize, height, width]), [0, 1, 4, 2, 5, 3])
    return T.reshape(blocks, [batch, channels, height * blocksize, width * blocksize])


@OPERATORS.op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if x.ndim != 4 or blocksize < 1 or any(n % blocksize != 0 for n in x.shape[2:]):
        raise ModelError(f"cannot cut {list(x.shape)} into blocks of {blocksize} by {blocksize}")
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = [0, 3, 5, 1, 2, 4] if one_of("mode", mode, "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = T.transpose(T.reshape(x, [batch, channels, rows, blocksize, columns, blocksize]), order)
    return T.reshape(blocks, [batch, channels * blocksize**2, rows, columns])
