"""Ways to read an operator's inputs, which several modules share."""

from collections.abc import Sequence
from typing import Any

from glinfer import dtypes
from glinfer import tensor as T
from glinfer.errors import ModelError
from glinfer.ir import Depends, same_size
from glinfer.ir.known import known_array
from glinfer.tensor import Expr, Size, Tensor


def scalar(x: Tensor) -> Expr:
    """The one element of a tensor. Exporters write a scalar at any rank."""
    if x.size != 1:
        raise ModelError(f"expected one value, not the shape {list(x.shape)}")
    return x[[0] * x.ndim]


def constant_number(x: Tensor) -> Any:
    """The value of a constant of one element, or None for any other tensor."""
    return known_array(x).item() if x.depends == Depends.NOTHING and same_size(x.size, 1) else None


def as_float(x: Tensor) -> Tensor:
    """x itself, or its integers in a float type that does not round them."""
    if dtypes.is_float(x.dtype):
        return x
    widened: Tensor = T.cast(x, dtypes.FLOAT32 if x.dtype.itemsize <= 2 else dtypes.FLOAT64)
    return widened


def distinct_axes(axes: Sequence[Size], ndim: int) -> list[int]:
    """Axes counted from the front, of which none may repeat."""
    found = [T.axis_of(axis, ndim) for axis in axes]
    if len(set(found)) != len(found):
        raise ModelError(f"the axes {list(axes)} name one axis twice")
    return found


def one_of(attribute: str, value: str, *choices: str) -> str:
    """An attribute's value, which must be among the choices."""
    if value not in choices:
        raise ModelError(f"{attribute} must be one of {', '.join(choices)}, not {value!r}")
    return value
