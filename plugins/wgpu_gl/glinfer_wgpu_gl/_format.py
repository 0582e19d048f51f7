"""How a tensor's elements lie in a buffer."""

import functools

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array, DType
from glinfer.program import plain_data

_WORDS = {"f": dtypes.FLOAT32, "i": dtypes.INT32, "u": dtypes.UINT32, "b": dtypes.UINT32}


@plain_data
class Format:
    """Elements of `dtype`, packed into words with no gaps."""

    dtype: DType

    @staticmethod
    def wide(dtype: DType) -> "Format":
        """The format in which each element is whole words, so that any thread can write one by itself."""
        return Format(dtype if dtype.itemsize == 8 else _WORDS[dtypes.compute_type(dtype).kind])

    @staticmethod
    def narrow(dtype: DType) -> "Format":
        """The format with the fewest bits that a shader can decode, for weights."""
        decodable = not dtypes.is_float(dtype) or dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
        return Format(dtype) if decodable else Format.wide(dtype)

    @functools.cached_property
    def bits(self) -> int:
        if dtypes.is_integer(self.dtype):
            low, high = dtypes.integer_range(self.dtype)
            return (high - low).bit_length()
        return 8 * self.dtype.itemsize

    def nbytes(self, count: int) -> int:
        """The bytes for some elements, rounded up to whole vectors."""
        return -(-count * self.bits // 128) * 16

    def pack(self, array: Array) -> Array:
        """The array as the bytes of a buffer."""
        data = np.ascontiguousarray(array, self.dtype).reshape(-1).view(np.uint8)
        if self.bits < 8:
            per_byte = 8 // self.bits
            data = np.pad(data & (2**self.bits - 1), (0, -data.size % per_byte))
            data = np.bitwise_or.reduce([data[n::per_byte] << (n * self.bits) for n in range(per_byte)])
        spare = self.nbytes(max(array.size, 1)) - data.size
        return np.pad(data, (0, spare)) if spare else data


HALF = Format(dtypes.FLOAT16)
