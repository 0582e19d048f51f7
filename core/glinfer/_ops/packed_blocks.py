"""DequantizePacked: the GGUF block formats, decoded an element at a time, so that weights stay packed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from glinfer import dtypes
from glinfer import tensor as T
from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT32, INT32
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import as_index
from glinfer.tensor import Expr, Tensor

OPERATORS = Table()

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True, eq=False)
class _Block:
    """The bytes of one block. Offsets count from its start."""

    data: Tensor
    start: Expr

    def byte(self, offset: Any) -> Any:
        return T.cast(self.data[self.start + offset], INT32)

    def signed(self, offset: Any) -> Any:
        return (self.byte(offset) ^ 128) - 128

    def half(self, offset: int) -> Any:
        bits = self.byte(offset) | self.byte(offset + 1) << 8
        exponent, mantissa = bits >> 10 & 31, bits & 1023
        normal = T.bitcast(T.where(exponent == 31, 255, exponent + 112) << 23 | mantissa << 13, FLOAT32)
        magnitude = T.where(exponent == 0, _real(mantissa) * 2.0**-24, normal)
        return T.where(bits < 32768, magnitude, -magnitude)

    def single(self, offset: int) -> Any:
        return T.bitcast(sum(self.byte(offset + n) << 8 * n for n in range(4)), FLOAT32)

    def field(self, offset: Any, bits: int, run: int, n: Expr) -> Any:
        """The nth field, where a run of bytes gives up its lowest bits first, then its next, and so on."""
        per_byte = 8 // bits
        byte = self.byte(offset + n // (run * per_byte) * run + n % run)
        return byte >> (n // run % per_byte * bits) & (1 << bits) - 1


def _real(value: Any) -> Any:
    return T.cast(value, FLOAT32)


def _look_up(table: Sequence[float] | dtypes.Array, position: Any) -> Expr:
    return T.constant(table, FLOAT32)[as_index(position)]


def _five_bits(block: _Block, offset: int, n: Expr) -> Any:
    return block.field(offset + 4, 4, 16, n) | block.field(offset, 1, 1, n) << 4


def _q2_k(block: _Block, n: Expr) -> Any:
    scales = block.byte(n // 16)
    return block.half(80) * _real(scales & 15) * _real(block.field(16, 2, 32, n)) - block.half(82) * _real(scales >> 4)


def _q3_k(block: _Block, n: Expr) -> Any:
    scale = (block.field(96, 4, 8, n // 16) | block.field(104, 2, 4, n // 16) << 4) - 32
    return block.half(108) * _real(scale) * _real(block.field(32, 2, 32, n) + 4 * block.field(0, 1, 32, n) - 4)


def _with_six_bit_scales(block: _Block, n: Expr, level: Any) -> Any:
    group = n // 32

    def parameter(offset: int, shift: int) -> Any:
        early = block.byte(offset + group % 4)
        return _real(T.where(group < 4, early & 63, block.byte(12 + group % 4) >> shift & 15 | early >> 6 << 4))

    return block.half(0) * parameter(4, 0) * _real(level) - block.half(2) * parameter(8, 4)


def _q6_k(block: _Block, n: Expr) -> Any:
    level = (block.field(0, 4, 64, n) | block.field(128, 2, 32, n) << 4) - 32
    return block.half(208) * _real(block.signed(192 + n // 16)) * _real(level)


def _iq4_xs(block: _Block, n: Expr) -> Any:
    scale = (block.field(4, 4, 1, n // 32) | block.field(2, 2, 1, n // 32) << 4) - 32
    return block.half(0) * _real(scale) * _look_up(_NONLINEAR_LEVELS, block.field(8, 4, 16, n))


def _tq1_0(block: _Block, n: Expr) -> Any:
    """Each byte is a fraction, whose digits in base 3 are levels. The runs are 32, 16 and 4 bytes long."""
    offset = T.where(n < 160, n % 32, T.where(n < 240, 32 + n % 16, 48 + n % 4))
    digit = T.where(n < 160, n // 32, T.where(n < 240, n // 16 - 10, n // 4 - 60))
    shifted = block.byte(offset) * T.constant([1, 3, 9, 27, 81], INT32)[digit] & 255
    return block.half(52) * _real((shifted * 3 >> 8) - 1)


def _mxfp4(block: _Block, n: Expr) -> Any:
    scale = _look_up(np.exp2(np.arange(256) - 128.0), block.byte(0))
    return scale * _look_up(_TWICE_FLOAT4, block.field(1, 4, 16, n))


def _nvfp4(block: _Block, n: Expr) -> Any:
    codes = np.arange(256, dtype=np.uint8)
    scales = (codes & 127).view(dtypes.from_onnx(TensorProto.FLOAT8E4M3FN)).astype(FLOAT32) / 2
    scales[127], scales[255] = 0, 240  # the format has no NaN
    return _look_up(scales, block.byte(n // 16)) * _look_up(_TWICE_FLOAT4, block.field(4, 4, 8, n))


#: For each format: the elements and the bytes in a block, and the value of its nth element.
_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Expr], Any]]] = {
    "gguf:q1_0": (128, 18, lambda b, n: b.half(0) * _real(2 * b.field(2, 1, 1, n) - 1)),
    "gguf:q2_0": (64, 18, lambda b, n: b.half(0) * _real(b.field(2, 2, 1, n) - 1)),
    "gguf:q4_0": (32, 18, lambda b, n: b.half(0) * _real(b.field(2, 4, 16, n) - 8)),
    "gguf:q4_1": (32, 20, lambda b, n: b.half(0) * _real(b.field(4, 4, 16, n)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, n: b.half(0) * _real(_five_bits(b, 2, n) - 16)),
    "gguf:q5_1": (32, 24, lambda b, n: b.half(0) * _real(_five_bits(b, 4, n)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, n: b.half(0) * _real(b.signed(2 + n))),
    "gguf:q8_1": (32, 36, lambda b, n: b.half(0) * _real(b.signed(4 + n))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, n: _with_six_bit_scales(b, n, b.field(16, 4, 32, n))),
    "gguf:q5_k": (
        256,
        176,
        lambda b, n: _with_six_bit_scales(b, n, b.field(48, 4, 32, n) | b.field(16, 1, 32, n) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, n: b.single(0) * _real(b.signed(4 + n))),
    "gguf:iq4_nl": (32, 18, lambda b, n: b.half(0) * _look_up(_NONLINEAR_LEVELS, b.field(2, 4, 16, n))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b, n: b.half(64) * _real(b.field(0, 2, 32, n) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@OPERATORS.op("DequantizePacked", since=29)
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT) -> Tensor:
    if format not in _FORMATS:
        raise UnsupportedError(f"a kernel does not decode the format {format!r}")
    elements, size, decode = _FORMATS[format]
    count, dtype = math.prod(shape), dtypes.from_onnx(output_dtype)
    if not shape or shape[-1] % elements or x.shape != (count // elements * size,):
        raise ModelError(f"bytes of the shape {list(x.shape)} are not {list(shape)} elements in the format {format}")
    blocks = T.map((count // elements, elements), lambda b, n: T.cast(decode(_Block(x, b * size), n), dtype), dtype)
    return T.reshape(blocks, shape)
