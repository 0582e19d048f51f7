"""The scalar operations of the expression IR. Their meaning is the NumPy function given here."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glinfer.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _sigmoid(x: Any) -> Any:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "round_float16": lambda x: x.astype(FLOAT16).astype(FLOAT32),
    "round_bfloat16": lambda x: x.astype(BFLOAT16).astype(FLOAT32),
    "isnan": np.isnan,
    "isinf": np.isinf,
}

SCALAR_OPS: dict[str, Callable[..., Any]] = {
    **FLOAT_FUNCTIONS,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,  # like and, or and xor: logical on bool, bitwise on integers
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,  # integers round towards zero, and give 0 for a divisor of 0
    "rem": np.fmod,  # has the sign of the dividend
    "mod": np.mod,  # has the sign of the divisor
    "pow": _power,
    "min": np.minimum,  # like max, passes a NaN on
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "where": np.where,
}

PREDICATES = frozenset({"lt", "le", "eq", "isnan", "isinf"})


def compute(op: str, dtype: DType, *operands: Any) -> Any:
    """Apply a scalar operation, a "cast" or a "bitcast" to NumPy arrays or scalars."""
    with np.errstate(all="ignore"):
        if op == "bitcast":
            return np.asarray(operands[0]).view(dtype)
        return np.asarray(operands[0] if op == "cast" else SCALAR_OPS[op](*operands)).astype(dtype, copy=False)
