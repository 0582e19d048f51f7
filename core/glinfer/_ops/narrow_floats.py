"""Rounding to the float8 and float4 types. A kernel holds their values as float32."""

import math
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from glinfer import dtypes
from glinfer import tensor as T
from glinfer.tensor import Expr

_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class NarrowFloat:
    mantissa_bits: int
    least_exponent: int  # of a normal number
    greatest: float
    overflow: float  # what a greater number becomes, unless it saturates
    has_negative_zero: bool = True

    def nearest(self, value: Expr, saturate: bool = True) -> Any:
        """The nearest value of this type to a float32, with ties to even."""
        reach = self.greatest if saturate else 2 * self.greatest
        value = T.clip(value, -reach, reach)
        power = T.bitcast(T.bitcast(value, dtypes.UINT32) & _EXPONENT_BITS, dtypes.FLOAT32)
        step = T.maximum(power, 2.0**self.least_exponent) * 2.0**-self.mantissa_bits
        value = T.round_even(value / step) * step
        if not saturate:
            value = T.where(abs(value) > self.greatest, T.where(value < 0, -self.overflow, self.overflow), value)
        return value if self.has_negative_zero else T.where(value == 0, 0.0, value)


NARROW_FLOATS = {
    dtypes.from_onnx(TensorProto.FLOAT8E4M3FN): NarrowFloat(3, -6, 448.0, math.nan),
    dtypes.from_onnx(TensorProto.FLOAT8E4M3FNUZ): NarrowFloat(3, -7, 240.0, math.nan, has_negative_zero=False),
    dtypes.from_onnx(TensorProto.FLOAT8E5M2): NarrowFloat(2, -14, 57344.0, math.inf),
    dtypes.from_onnx(TensorProto.FLOAT8E5M2FNUZ): NarrowFloat(2, -15, 57344.0, math.nan, has_negative_zero=False),
    dtypes.from_onnx(TensorProto.FLOAT4E2M1): NarrowFloat(1, 0, 6.0, 6.0),
}
