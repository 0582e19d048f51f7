"""Operators that read at indices which come as data."""

from glinfer import tensor as T
from glinfer._ops.operands import constant_number
from glinfer._ops.table import Table
from glinfer.errors import ModelError
from glinfer.tensor import Expr, Shape, Tensor

OPERATORS = Table()


@OPERATORS.op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = T.axis_of(axis, x.ndim)
    extent, end = x.shape[axis], axis + indices.ndim
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    places = T.positions(indices, extent)
    if (index := constant_number(indices)) is not None:  # then it is a plain view, which passes see through
        return T.map(shape, lambda *i: x[(*i[:axis], index + extent if index < 0 else index, *i[end:])], x.dtype)
    return T.map(shape, lambda *i: x[(*i[:axis], places[i[axis:end]], *i[end:])], x.dtype)


@OPERATORS.op("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = T.axis_of(axis, x.ndim)
    places = element_positions(x, indices, axis)
    return T.map(indices.shape, lambda *i: x[T.replaced(i, axis, places[i])], x.dtype)


def element_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The checked positions of indices that each pick one element of x along an axis."""
    if indices.ndim != x.ndim or any(indices.shape[n] > x.shape[n] for n in range(x.ndim) if n != axis):
        raise ModelError(f"indices of {list(indices.shape)} do not fit {list(x.shape)} along axis {axis}")
    return T.positions(indices, x.shape[axis])


@OPERATORS.op("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rank = indices.ndim - 1
    if not 0 <= batch_dims <= rank or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ModelError(f"indices of {list(indices.shape)} do not share {batch_dims} axes with {list(x.shape)}")
    places = coordinates(indices, x.shape[batch_dims:])
    shape = (*indices.shape[:-1], *x.shape[batch_dims + len(places) :])
    return T.map(shape, lambda *i: x[(*i[:batch_dims], *(p[(*i[:rank], 0)] for p in places), *i[rank:])], x.dtype)


def coordinates(indices: Tensor, shape: Shape) -> list[Tensor]:
    """The checked positions in each column of `indices`, whose rows point into the first axes of a shape."""
    if not indices.ndim or indices.shape[-1] > len(shape):
        raise ModelError(f"indices of {list(indices.shape)} do not point into {list(shape)}")
    return [T.positions(T.narrow(indices, -1, axis, 1), shape[axis]) for axis in range(indices.shape[-1])]


@OPERATORS.op("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2 or sequence_lens.shape != (x.shape[batch_axis],):
        raise ModelError(f"lengths of {list(sequence_lens.shape)} do not fit axis {batch_axis} of {list(x.shape)}")
    lengths = T.positions(sequence_lens, x.shape[time_axis] + 1, from_end=False)

    def element(*i: Expr) -> Expr:
        time, length = i[time_axis], lengths[i[batch_axis]]
        return x[T.replaced(i, time_axis, T.where(time < length, length - 1 - time, time))]

    return T.map(x.shape, element, x.dtype)
