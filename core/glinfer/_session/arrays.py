"""Turns arrays as people have them into plain NumPy arrays, without changing a value."""

from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array, DType

_PYTHON_VALUES = (list, tuple, range, int, float, complex, str, bytes)
_BUFFERS = memoryview | bytearray


def as_array(value: Any, dtype: DType | None) -> Array | None:
    """The value as an array in native byte order, or None if it is not like one.

    Python's own numbers have no width, so they take `dtype`. Anything else keeps its type.
    """
    if hasattr(value, "mask") and np.ma.is_masked(value):  # numpy.ma is slow to import
        raise ValueError("it has masked elements: fill them first")
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__") or _is_buffer(value):
        array = np.asarray(value)
    elif isinstance(value, _PYTHON_VALUES):
        array = _from_python(value, dtype)
    elif hasattr(value, "__dlpack__"):
        array = np.from_dlpack(value)
    else:
        return None
    if array.dtype.kind in "SUT" or (array.dtype.kind == "O" and dtype == dtypes.STRING):
        return _strings(array)
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def _is_buffer(value: Any) -> bool:
    return isinstance(value, _BUFFERS) or hasattr(value, "buffer_info")


def _from_python(value: Any, dtype: DType | None) -> Array:
    if dtype == dtypes.STRING:
        return np.array(value, object)
    array = np.asarray(value)
    if dtype is None or dtypes.compute_type(array.dtype).kind not in "biufc":
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        return array
    if dtypes.is_float(dtype) or dtype.kind == "c":
        with np.errstate(over="ignore"):
            converted = array.astype(dtype)
        if not np.array_equal(np.isfinite(converted), np.isfinite(array)):
            raise ValueError(f"some of its numbers are too large for {dtype}")
        return converted
    # As objects, since NumPy makes floats of a list with both small and huge integers.
    exact = np.array(value, object) if array.dtype.kind == "f" else array
    low, high = dtypes.integer_range(dtype)
    if not np.isfinite(array).all() or (array % 1).any() or (exact < low).any() or (exact > high).any():
        raise ValueError(f"some of its numbers are not whole, or do not fit {dtype}")
    return exact.astype(dtypes.compute_type(dtype)).astype(dtype, copy=False)


def _strings(array: Array) -> Array:
    items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("not all of its elements are strings")
    return np.array(items, object).reshape(array.shape)
