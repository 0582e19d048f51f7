"""How elements lie in a buffer, and the shader functions that read and write them."""

import functools
from dataclasses import dataclass

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array, DType

_SCALARS = {"f": "float", "i": "int", "u": "uint", "b": "uint"}
_VECTORS = {"float": "vec4", "int": "ivec4", "uint": "uvec4"}


def scalar_type(dtype: DType) -> str:
    """The shader type in which an element is loaded and stored. A bool is 0 or 1."""
    return "uvec2" if dtype.itemsize == 8 else _SCALARS[dtypes.compute_type(dtype).kind]


def vector_type(dtype: DType) -> str | None:
    return _VECTORS.get(scalar_type(dtype))


@dataclass(frozen=True)
class Format:
    """Elements of `dtype`, packed into words with no gaps."""

    dtype: DType

    @staticmethod
    def wide(dtype: DType) -> "Format":
        """Whole words, which any thread can write by itself."""
        words = {"float": dtypes.FLOAT32, "int": dtypes.INT32, "uint": dtypes.UINT32}
        return Format(words.get(scalar_type(dtype), dtype))

    @staticmethod
    def narrow(dtype: DType) -> "Format":
        """As few bits as a shader can decode, for weights."""
        decodable = not dtypes.is_float(dtype) or dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
        return Format(dtype) if decodable else Format.wide(dtype)

    @functools.cached_property
    def bits(self) -> int:
        if dtypes.is_integer(self.dtype):
            low, high = dtypes.integer_range(self.dtype)
            return (high - low).bit_length()
        return 8 * self.dtype.itemsize

    def nbytes(self, count: int) -> int:
        """The bytes for some elements, in whole vectors."""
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

    def element_type(self, in_quads: bool) -> tuple[str, int]:
        """The type of the buffer's array in a shader, and its bytes."""
        if self.bits == 32 and in_quads:
            return _VECTORS[scalar_type(self.dtype)], 16
        if self.bits == 64 or (self.bits == 16 and in_quads):
            return "uvec2", 8
        return scalar_type(self.dtype) if self.bits == 32 else "uint", 4

    def read_one(self, word: str, in_quads: bool) -> list[str]:
        """Statements that return element `i`, given the function that reads the array."""
        if self.bits >= 32:
            return [f"return {word}(i >> 2u)[i & 3];" if in_quads else f"return {word}(i);"]
        per_word = 32 // self.bits
        fetch = (
            f"{word}(i >> 2u)[(i >> 1u) & 1]"
            if self.bits == 16 and in_quads
            else f"{word}(i >> {per_word.bit_length() - 1}u)"
        )
        return [f"uint bits = {fetch} >> uint((i & {per_word - 1}) * {self.bits});", f"return {self._decoded('bits')};"]

    def read_quad(self, word: str) -> list[str]:
        """Statements that return elements `4 * i` to `4 * i + 3`."""
        if self.bits == 32:
            return [f"return {word}(i);"]
        if self.bits == 16:
            start, fields = f"uvec2 bits = {word}(i);", ["bits.x", "(bits.x >> 16u)", "bits.y", "(bits.y >> 16u)"]
        else:
            quads = 8 // self.bits
            start = f"uint bits = {word}(i >> {quads.bit_length() - 1}u) >> uint((i & {quads - 1}) * {4 * self.bits});"
            fields = [f"(bits >> {lane * self.bits}u)" for lane in range(4)]
        return [start, f"return {vector_type(self.dtype)}({', '.join(map(self._decoded, fields))});"]

    def encoded_quad(self, value: str) -> str:
        if self.bits == 32:
            return value
        return f"uvec2(packHalf2x16({value}.xy), packHalf2x16({value}.zw))"

    def _decoded(self, low_bits: str) -> str:
        if self.dtype == dtypes.FLOAT16:
            return f"unpackHalf2x16({low_bits}).x"
        if self.dtype == dtypes.BFLOAT16:
            return f"uintBitsToFloat({low_bits} << 16u)"
        if scalar_type(self.dtype) == "int":
            return f"int({low_bits} << {32 - self.bits}u) >> {32 - self.bits}u"
        return f"{low_bits} & {2**self.bits - 1}u"


HALF = Format(dtypes.FLOAT16)
