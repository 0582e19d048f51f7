"""Reading between the elements of a tensor, shared by resizing and sampling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.operands import as_float
from glinfer.ir import as_index
from glinfer.tensor import Expr, Tensor

#: The positions to read along one axis, each with its weight.
Taps = Sequence[tuple[Any, Any]]


def linear_taps(whole: Expr, fraction: Expr) -> Taps:
    return [(whole, 1 - fraction), (whole + 1, fraction)]


def linear_weight(distance: Expr) -> Any:
    return T.maximum(1 - abs(distance), 0)


def cubic_weight(distance: Expr, a: float) -> Any:
    """Keys' cubic convolution kernel."""
    d = abs(distance)
    inner = ((a + 2) * d - (a + 3)) * d * d + 1
    outer = a * (d - 1) * (d - 2) * (d - 2)
    return T.where(d <= 1, inner, T.where(d < 2, outer, 0))


def blend(read: Callable[..., Any], taps: Sequence[Taps]) -> Any:
    """The weighted sum of `read(*position)` over every combination of the axes' taps."""
    if not taps:
        return read()
    return sum(blend(functools.partial(read, position), taps[1:]) * weight for position, weight in taps[0])


def split_coordinate(coordinate: Expr) -> tuple[Expr, Expr]:
    """The index at or below a coordinate, and how far past it the coordinate lies."""
    whole = T.floor(coordinate)
    return as_index(T.cast(whole, dtypes.INT32)), coordinate - whole


def in_floats(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of floats. Integers are converted for it, and the result is rounded and saturated."""
    if dtypes.is_float(x.dtype):
        return compute(x)
    low, high = dtypes.integer_range(x.dtype)
    rounded: Tensor = T.cast(T.clip(T.round_even(compute(as_float(x))), low, high), x.dtype)
    return rounded
