"""Where each position along a resized axis lies in the input. Scales are ratios of integers, so this is exact."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.interpolation import split_coordinate
from glinfer.dtypes import DType
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import as_expr, as_index, current, opaque
from glinfer.ir.sizes import EXACT_EVERYWHERE, at_most, exact_indices, exact_quotient, is_empty, known_factor, maximum
from glinfer.tensor import Expr, Size

_RADIX = 16


class Ratio(NamedTuple):
    """A scale: `after` elements for every `before`."""

    after: Size
    before: Size

    @staticmethod
    def of(after: Size, before: Size) -> Ratio:
        """The ratio of two sizes, without the factors that they are known to share."""
        if is_empty(after) or is_empty(before):
            return Ratio(after, 1)
        factors = known_factor(after), known_factor(before)
        if exact_quotient(after // factors[0], before // factors[1]) == 1:
            after, before = factors
        shared = math.gcd(*factors)
        return Ratio(after // shared, before // shared)

    @staticmethod
    def meant_by(scale: float) -> Ratio:
        """A simple fraction that rounds to a float32 scale: 17/10 for 1.7."""
        if not 0 < scale < math.inf:
            raise ModelError(f"a scale must be positive, not {scale}")
        fraction, limit = Fraction(0), 1
        while np.float32(float(fraction)) != np.float32(scale):
            fraction, limit = Fraction(scale).limit_denominator(limit), limit * 2
        return Ratio(fraction.numerator, fraction.denominator)


def scaled_length(length: Size, scale: float) -> Size:
    """floor(length * scale) as float32 computes it. It stays symbolic where integers give the same."""
    after, before = Ratio.meant_by(scale)
    if before == 1 or (scale * int(before) >= int(after) and length * after < 2**22):
        return length * after // before
    return int(np.float32(scale) * np.float32(int(length)))


@dataclass(frozen=True)
class Axis:
    """One resized axis, in which position i comes from (i * step + start) / divisor."""

    axis: int
    length: Size
    new_length: Size
    scale: Ratio
    transformation: str

    def _line(self) -> tuple[Size, Size, Size]:
        """The step, the start and the divisor."""
        after, before = self.scale
        match self.transformation:
            case "align_corners":
                step, divisor = Ratio.of(self.length - 1, self.new_length - 1)
                return step, 0, maximum(divisor, 1)
            case "pytorch_half_pixel":  # a single position comes from the first
                return 2 * before, (before - after) * at_most(2, self.new_length), 2 * after
            case "asymmetric":
                return before, 0, after
            case "half_pixel":
                return 2 * before, before - after, 2 * after
            case "half_pixel_symmetric":
                return 2 * before, (self.length - 1) * after - (self.new_length - 1) * before, 2 * after
            case "tf_half_pixel_for_nn":
                return 2 * before, before, 2 * after
        raise ModelError(f"{self.transformation!r} is not a coordinate_transformation_mode")

    def _divide(self, i: Expr, step: Size, start: Size, divisor: Size) -> tuple[Expr, Expr]:
        """The quotient and the remainder of (i * step + start) / divisor."""
        if self.new_length * step + abs(start) + divisor < exact_indices(self.new_length, step):
            return (i * step + start) // divisor, (i * step + start) % divisor
        if divisor >= EXACT_EVERYWHERE:
            raise UnsupportedError(f"source positions along an axis of {current(self.new_length)} need over 32 bits")
        # Each digit of i brings its own quotient and remainder, so the large product is never formed.
        whole, rest, place = as_index(start // divisor), as_index(opaque(start % divisor)), 1
        while place < self.new_length:
            digit, worth = i // place % _RADIX, place * step
            whole, rest = whole + digit * opaque(worth // divisor), rest + digit * opaque(worth % divisor)
            place *= _RADIX
        return whole + rest // divisor, rest % divisor

    def locate(self, i: Expr, dtype: DType) -> tuple[Expr, Expr]:
        """The element at or below the source of position i, and how far past it the source lies."""
        step, start, divisor = self._line()
        whole, remainder = self._divide(i, step, start, divisor)
        return whole, T.cast(remainder, dtype) / divisor

    def nearest(self, i: Expr, rounding: str) -> Any:
        step, start, divisor = self._line()
        bias = {"floor": 0, "ceil": divisor - 1, "round_prefer_floor": (divisor - 1) // 2}.get(rounding, divisor // 2)
        return self.clamp(self._divide(i, step, start + bias, divisor)[0])

    def clamp(self, position: Expr) -> Any:
        return T.clip(position, 0, self.length - 1)


@dataclass(frozen=True)
class CroppedAxis(Axis):
    """An axis of tf_crop_and_resize. `ends` are where the region starts and ends, as fractions of the input."""

    ends: tuple[Expr, Expr]

    def _coordinate(self, i: Expr) -> Any:
        start, end = (end * (self.length - 1) for end in self.ends)
        if self.new_length <= 1:
            return (start + end) / 2
        # The last position is the end itself, so that rounding cannot put it outside.
        return T.where(i == self.new_length - 1, end, start + i * (end - start) / (self.new_length - 1))

    def is_outside(self, i: Expr) -> Any:
        coordinate = self._coordinate(i)
        return (coordinate < 0) | (coordinate > self.length - 1)

    def locate(self, i: Expr, dtype: DType) -> tuple[Expr, Expr]:
        whole, fraction = split_coordinate(self.clamp(self._coordinate(i)))
        return whole, as_expr(fraction, dtype)

    def nearest(self, i: Expr, rounding: str) -> Any:
        whole, fraction = self.locate(i, dtypes.FLOAT32)
        limit = {"floor": 1.0, "ceil": 0.0}.get(rounding, 0.5)
        rounds_up = fraction >= limit if rounding == "round_prefer_ceil" else fraction > limit
        return self.clamp(T.where(rounds_up, whole + 1, whole))
