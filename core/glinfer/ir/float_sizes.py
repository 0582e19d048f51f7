"""Symbolic sizes that pass through floats, as in an exported `floor(height * 0.5)`.

A float stays symbolic only while it is provably what float32 would give: a whole number that float32 holds, or the
correctly rounded quotient of two.
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer.dtypes import DType
from glinfer.ir.sizes import Size, Sym, ceil_div, exact_quotient, maximum, minimum

#: Under this, rounding a quotient to float32 never carries it onto a whole number.
_EXACT = 1 << 24
_ON_WHOLE: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
}


@dataclass(frozen=True)
class Quotient:
    """A float that may not be whole. The divisor is positive, and `float` ties the plan to the value."""

    dividend: Size
    divisor: Size

    def __float__(self) -> float:
        return int(self.dividend) / int(self.divisor)


def on_float_sizes(op: str, dtype: DType, args: tuple[Any, ...]) -> Size | Quotient | None:
    """An operation from or to floats, of which some are symbolic, or None if it needs their values."""
    first, last = _as_quotient(args[0]), _as_quotient(args[-1])
    if first is None or last is None:
        return None
    truncates = op == "trunc" or (op == "cast" and dtype.kind in "iu")
    if op in ("floor", "ceil") or truncates:
        rounds_up = op == "ceil" or (truncates and first.dividend < 0)
        return ceil_div(first.dividend, first.divisor) if rounds_up else first.dividend // first.divisor
    if any(isinstance(arg, Quotient) and not _is_power_of_two(arg.divisor) for arg in args):
        return None  # it was rounded, and what is computed from it would show that
    if op == "cast" and dtype.kind == "f":
        return _checked(first.dividend, first.divisor)
    if op == "mul":
        return _checked(first.dividend * last.dividend, first.divisor * last.divisor)
    if op == "div" and last.dividend > 0:
        return _checked(first.dividend * last.divisor, first.divisor * last.dividend)
    if op in _ON_WHOLE:
        scaled = first.dividend * last.divisor, last.dividend * first.divisor
        return _checked(_ON_WHOLE[op](*scaled), first.divisor * last.divisor)
    return None


def _as_quotient(value: Any) -> Quotient | None:
    if isinstance(value, Quotient):
        return value
    if isinstance(value, Sym | int):
        return Quotient(value, 1)
    return Quotient(*value.as_integer_ratio()) if np.isfinite(value) else None


def _is_power_of_two(size: Size) -> bool:
    return isinstance(size, int) and size.bit_count() == 1


def _checked(dividend: Size, divisor: Size) -> Size | Quotient | None:
    if not (-_EXACT < dividend < _EXACT and divisor < _EXACT):
        return None
    whole = exact_quotient(dividend, divisor)
    return Quotient(dividend, divisor) if whole is None else whole
