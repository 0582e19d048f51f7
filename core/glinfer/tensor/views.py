"""Ways to move data. Each is a Map, and folds into the loads of whatever reads it."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from glinfer.dtypes import INT32, DType
from glinfer.errors import InputError, ModelError
from glinfer.ir import expr as ex
from glinfer.ir.graph import Depends, Input, Map, Tensor, broadcast_load, broadcast_shape, elementwise, map_
from glinfer.ir.index import flatten, unflatten, variables
from glinfer.ir.known import known_array
from glinfer.ir.node import Expr, walk
from glinfer.ir.sizes import Size, Sym, current, exact_quotient, is_counted, is_empty, lower_bound, product, same_shape

#: The most tensors that one Map joins, which is within every device's count of inputs.
_JOIN_WIDTH = 4
#: How many Maps deep, and up to how many operations, indices are written out to find their range.
_PROOF_DEPTH, _PROOF_NODES = 6, 100


def axis_of(axis: Size, ndim: int) -> int:
    """An axis that may count from the end, as one that counts from the front."""
    if not -ndim <= axis < ndim:
        raise ModelError(f"axis {axis} is out of range for rank {ndim}")
    return int(axis) % ndim


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    """A shape or an index with one entry changed."""
    return (*items[:axis], item, *items[axis:][1:])


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """The same elements in another shape, where one size may be -1."""
    wanted = list(shape)
    free = [axis for axis, n in enumerate(wanted) if n == -1]
    if len(free) == 1 and not is_empty(rest := -product(wanted)):
        exact = exact_quotient(x.size, rest)
        wanted[free[0]] = exact if exact is not None else x.size // rest if rest != 0 else -1
    if any(n < 0 for n in wanted) or product(wanted) != x.size:
        raise ModelError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    if same_shape(wanted, x.shape):
        return x
    if is_empty(x.size):
        return full(wanted, 0, x.dtype)
    return map_(wanted, lambda *i: x[unflatten(flatten(i, wanted), x.shape)], x.dtype)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Axis n of the result is axis `order[n]` of x."""
    order = [axis_of(axis, x.ndim) for axis in order]
    if sorted(order) != list(range(x.ndim)):
        raise ModelError(f"{order} is not a permutation of {x.ndim} axes")
    if order == sorted(order):
        return x
    return map_([x.shape[axis] for axis in order], lambda *i: x[[i[order.index(n)] for n in range(x.ndim)]], x.dtype)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order)


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if broadcast_shape(shape, x.shape) != tuple(shape):
        raise ModelError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return x if same_shape(shape, x.shape) else map_(shape, lambda *i: broadcast_load(x, i), x.dtype)


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """`length` elements along an axis, from `start`."""
    axis = axis_of(axis, x.ndim)
    return map_(replaced(x.shape, axis, length), lambda *i: x[replaced(i, axis, i[axis] * step + start)], x.dtype)


class Extension(NamedTuple):
    """`head` and then `tail`, along an axis. The head is the cache `past`, unless `is_intact` has a false."""

    past: Tensor
    axis: int
    head: Tensor
    tail: Tensor
    is_intact: Tensor | None = None


def may_grow(past: Tensor, axis: int) -> bool:
    """Whether a tensor is fed with a length that varies, as a decoder's cache is."""
    return isinstance(past.source, Input) and isinstance(past.shape[axis], Sym)


def extending(x: Tensor, extension: Extension) -> Tensor:
    """x, noted to equal an Extension. If it is an output, a device may then write only the tail."""
    if may_grow(extension.past, extension.axis):
        x._extends = extension
    return x


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = axis_of(axis, first.ndim)
    if any(
        part.ndim != first.ndim or replaced(part.shape, axis, 0) != replaced(first.shape, axis, 0) for part in parts
    ):
        raise ModelError(f"cannot join {' and '.join(str(list(p.shape)) for p in parts)} along axis {axis}")
    parts = [part for part in parts if not is_empty(part.shape[axis])] or [first]
    if len(parts) == 2 and 0 < axis == first.ndim - 2:
        return extending(_join(parts, axis), Extension(parts[0], axis, parts[0], parts[1]))
    while len(parts) > 1:
        parts = [_join(parts[n : n + _JOIN_WIDTH], axis) for n in range(0, len(parts), _JOIN_WIDTH)]
    return parts[0]


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    total: Size = sum(part.shape[axis] for part in parts)

    def element(*i: Expr) -> Expr:
        end = total - parts[-1].shape[axis]
        value = parts[-1][replaced(i, axis, i[axis] - end)]
        for part in reversed(parts[:-1]):
            start = end - part.shape[axis]
            value, end = ex.apply("where", i[axis] < end, part[replaced(i, axis, i[axis] - start)], value), start
        return value

    return parts[0] if len(parts) == 1 else map_(replaced(parts[0].shape, axis, total), element, parts[0].dtype)


def full(shape: Sequence[Size], value: Any, dtype: DType) -> Tensor:
    """A tensor of one number or size."""
    return map_(shape, lambda *_: ex.as_expr(value, dtype), dtype)


def from_sizes(sizes: Sequence[Size], dtype: DType) -> Tensor:
    """A vector of sizes, which may be symbolic."""

    def element(i: Expr) -> Expr:
        value = ex.as_expr(sizes[-1] if sizes else 0, dtype)
        for n in reversed(range(len(sizes) - 1)):
            value = ex.apply("where", i == n, ex.as_expr(sizes[n], dtype), value)
        return value

    return map_([len(sizes)], element, dtype)


def load_or(x: Tensor, index: Sequence[Any], outside: Any) -> Expr:
    """The element of x at an index, or `outside` where the index is out of range."""
    inside = ex.as_expr(True)
    for i, extent in zip(map(ex.as_index, index), x.shape, strict=True):
        inside = inside & (i >= 0) & (i < extent)
    return ex.apply("where", inside, x[tuple(index)], outside)


@dataclass(frozen=True, eq=False)
class RangeCheck:
    """All of `values` must lie in `low..high`. The label is that of the node which asks."""

    label: str
    values: Tensor
    low: Size
    high: Size


# Checks are kept beside the graph, since the load that needs one may be simplified away.
_checks: ContextVar[list[RangeCheck]] = ContextVar("checks")


@contextlib.contextmanager
def collecting_checks(checks: list[RangeCheck]) -> Iterator[None]:
    """Have `positions` append its checks to a list."""
    token = _checks.set(checks)
    try:
        yield
    finally:
        _checks.reset(token)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Drop the checks of what is lowered only to learn its shapes and types."""
    checks = _checks.get([])
    start = len(checks)
    yield
    del checks[start:]


def positions(indices: Tensor, extent: Size, *, from_end: bool = True) -> Tensor:
    """Indices into an axis, as int32 positions. The run fails if one is out of range."""
    low, high = -extent if from_end else 0, extent - 1
    if is_empty(extent) and indices.size != 0:  # nothing would be read, so nothing would be checked
        raise InputError("every index is out of range, since the axis is empty")
    if indices.depends == Depends.NOTHING and indices.size != 0:
        values = known_array(indices)
        check_range(int(values.min()), int(values.max()), low, high)
        indices.bounds = int(values.min()), int(values.max())

    def wrap(index: Expr) -> Expr:
        i = ex.as_index(index)
        return ex.apply("min", ex.apply("max", ex.apply("where", i < 0, i + extent, i), 0), high)

    margins = (indices.bounds[0] - low, high - indices.bounds[1]) if indices.bounds else (-1,)
    proven = all((lower_bound(n) if is_counted(n) else n) >= 0 for n in margins)  # a guard costs no read-back
    if not proven and indices.depends and not is_empty(indices.size) and not _is_within(indices, low, high):
        _checks.get([]).append(RangeCheck("", indices, low, high))
    return elementwise(wrap, indices, dtype=INT32)


def _is_within(indices: Tensor, low: Size, high: Size) -> bool:
    """Whether the Maps behind some indices prove their range. A column of a Concat has only its own part's."""

    def opened(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load" or node.dtype.kind == "f" or not isinstance(source := node.value.source, Map):
            return None
        return ex.substitute(source.body, source.axes, index)

    element = indices[variables(indices.shape)]
    for _ in range(_PROOF_DEPTH):
        previous, element = element, ex.transform(element, opened)
        if lower_bound(element.low - low) >= 0 and lower_bound(high - element.high) >= 0:
            return True
        if element is previous or len(walk(element)) > _PROOF_NODES:
            break
    return False


def check_range(least: Size, greatest: Size, low: Size, high: Size) -> None:
    if least < low or greatest > high:
        index = least if least < low else greatest
        raise InputError(f"the index {current(index)} is out of range: it must lie in {current(low)}..{current(high)}")


def stored(x: Tensor) -> Tensor:
    """x, lying in memory row-major. A kernel asks for its layout with this; a constant is packed at load."""
    result = map_(x.shape, lambda *i: x[i], x.dtype)
    result.pinned = True
    return result
