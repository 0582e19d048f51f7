"""Element types. A type is a NumPy dtype; the narrow ones are those that onnx itself uses."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from glinfer.errors import ModelError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]


def from_onnx(code: int) -> DType:
    """The dtype of a `TensorProto.DataType`."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def to_onnx(dtype: DType) -> int:
    """The `TensorProto.DataType` of a dtype."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BFLOAT16: DType = from_onnx(TensorProto.BFLOAT16)
STRING: DType = np.dtype(object)

_WIDER: dict[DType, DType] = {
    from_onnx(code): wide
    for name, code in TensorProto.DataType.items()
    for prefixes, wide in (
        (("FLOAT16", "BFLOAT16", "FLOAT8", "FLOAT6", "FLOAT4"), FLOAT32),
        (("INT4", "INT2"), INT8),
        (("UINT4", "UINT2"), UINT8),
    )
    if name.startswith(prefixes)
}


def compute_type(dtype: DType) -> DType:
    """The type in which arithmetic is done: narrow floats and sub-byte integers only store."""
    return _WIDER.get(dtype, dtype)


def is_float(dtype: DType) -> bool:
    return compute_type(dtype).kind == "f"


def is_integer(dtype: DType) -> bool:
    return compute_type(dtype).kind in "iu"


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    if dtype == BOOL:
        return 0, 1
    bits = int(dtype.name[-1]) if dtype in _WIDER else 8 * dtype.itemsize
    if compute_type(dtype).kind == "u":
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
