"""Linear algebra that needs pivoting."""

import numpy as np

from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT64, Array

OPERATORS = Table()


@OPERATORS.op("Det", since=11, kind="host")
def det(x: Array) -> Array:
    """elimination with pivots is sequential"""
    return np.asarray(np.linalg.det(x.astype(FLOAT64))).astype(x.dtype)
