"""Operators with quantized weights and float results: block quantization, and dynamic quantization."""

from collections.abc import Sequence
from typing import Any

from glinfer import tensor as T
from glinfer._ops import quantization
from glinfer._ops.microsoft.fused import embed_layer_normalization, labelled
from glinfer._ops.products import plus
from glinfer._ops.quantization import dequantize, matmul_integer
from glinfer._ops.table import Table
from glinfer.dtypes import FLOAT32, INT32, UINT8
from glinfer.errors import ModelError, UnsupportedError
from glinfer.ir import Constant, as_index
from glinfer.ir.recipes import UNSIGNED, BitFields
from glinfer.tensor import Expr, Size, Tensor

OPERATORS = Table("com.microsoft")

#: What each 4-bit code of bitsandbytes stands for, under FP4 and under NF4.
_CODE_BOOKS = (
    [sign * step / 12 for sign in (1, -1) for step in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
)  # fmt: skip


def unpacked(packed: Tensor, bits: int, rows: Sequence[Size]) -> Tensor:
    """Unpack bytes into a tensor [*rows, fields] of integers of `bits` bits. A byte's lowest bits come first."""
    if bits not in UNSIGNED or packed.dtype != UINT8:
        raise ModelError(f"expected integers of 2, 4 or 8 bits packed in uint8, not of {bits} bits in {packed.dtype}")
    per_byte, source, dtype = 8 // bits, packed.source, UNSIGNED[bits]
    data = T.reshape(packed, (*rows, -1))
    shape = (*rows, data.shape[-1] * per_byte)
    if bits == 8:
        return data
    if isinstance(source, Constant):
        # As a constant of a narrow type, it lies on the device as compactly as before, and has linear indices.
        return T.constant(BitFields(source, bits, tuple(map(int, shape))).constant())

    def element(*i: Expr) -> Any:
        byte = T.cast(data[(*i[:-1], i[-1] // per_byte)], INT32)
        return byte >> i[-1] % per_byte * bits & 2**bits - 1

    return T.map(shape, element, dtype)


@OPERATORS.op("MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """MatMul with block-quantized weights. `accuracy_level` would allow `a` to be narrowed, which it never is."""
    if weight_prepacked:
        raise UnsupportedError("it does not handle weights that are prepacked for one of onnxruntime's CUDA kernels")
    if b.size == 0:  # the schema's way to leave out a projection, such as an adapter's
        return plus(T.full((*a.shape[:-1], N), 0, a.dtype), bias)
    blocks = T.ceil_div(K, block_size)
    levels, steps = unpacked(b, bits, [N]), T.reshape(scales, (N, blocks))
    zeros = zero_points
    if zeros is not None:
        zeros = unpacked(zeros, bits, [N]) if zeros.dtype == UINT8 else T.reshape(zeros, (N, blocks))
    if levels.shape[1] != blocks * block_size or (zeros is not None and zeros.shape[1] < blocks):
        raise ModelError(f"the weights or the zero points are not those of {N} x {K} in blocks of {block_size}")
    groups = None if g_idx is None else T.positions(g_idx, blocks, from_end=False)

    def weight(k: Expr, n: Expr) -> Any:
        block = k // block_size if groups is None else groups[k]
        zero = 2.0 ** (bits - 1) if zeros is None else T.cast(zeros[n, block], FLOAT32)
        return (T.cast(levels[n, k], FLOAT32) - zero) * steps[n, block]

    return plus(T.matmul(a, T.map((K, N), weight, a.dtype)), bias)


@OPERATORS.op("MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """MatMul with bitsandbytes' 4-bit weights [N, K], two to a byte. `training_mode` only concerns gradients."""
    if not transB:
        raise UnsupportedError("it does not handle transB=0, which is for gradients")
    if quant_type not in range(len(_CODE_BOOKS)):
        raise ModelError(f"quant_type must be 0 (FP4) or 1 (NF4), not {quant_type}")
    if b.size != T.ceil_div(K * N, 2) or absmax.shape != (T.ceil_div(K * N, block_size),):
        raise ModelError(f"the weights or their scales are not those of {N} x {K} in blocks of {block_size}")
    codes, book = unpacked(b, 4, [b.size]), T.constant(_CODE_BOOKS[quant_type], FLOAT32)

    def weight(k: Expr, n: Expr) -> Expr:
        place = n * K + k
        return book[codes[place // 2, 1 - place % 2]] * absmax[place // block_size]  # the high half comes first

    return T.matmul(a, T.map((K, N), weight, a.dtype))


@OPERATORS.op("GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    axis, blocked = T.axis_of(gather_axis, data.ndim), T.axis_of(quantize_axis, data.ndim)
    middle = 2.0 ** (bits - 1) if data.dtype == UINT8 else 0.0
    if data.dtype == UINT8:
        data = unpacked(data, bits, data.shape[:-1])
        zero_points = None if zero_points is None else unpacked(zero_points, bits, zero_points.shape[:-1])
    extent, end, length = data.shape[axis], axis + indices.ndim, block_size or data.shape[blocked]
    blocks = T.replaced(data.shape, blocked, T.ceil_div(data.shape[blocked], length))
    steps = T.broadcast_to(scales, blocks)
    if zero_points is not None and any(n < wanted for n, wanted in zip(zero_points.shape, blocks, strict=True)):
        raise ModelError(f"expected a zero point for each of {list(blocks)} blocks, not {list(zero_points.shape)}")

    def element(*i: Expr) -> Any:
        given = indices[i[axis:end]]
        row = as_index(given)
        position = (*i[:axis], T.where(row < 0, row + extent, row), *i[end:])
        block = T.replaced(position, blocked, position[blocked] // length)
        zero = middle if zero_points is None else T.cast(zero_points[block], FLOAT32)
        value = (T.cast(data[position], FLOAT32) - zero) * steps[block]
        return T.where((given >= -extent) & (given < extent), value, 0.0)

    return T.map((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), element, scales.dtype)


@OPERATORS.op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = T.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32)
    # onnxruntime's optimizer may give the two scales in either order, so both broadcast as they stand.
    return labelled(plus(sums * T.broadcast_to(squeezed(a_scale) * squeezed(b_scale), sums.shape), bias), a_scale.dtype)


def squeezed(parameter: Tensor) -> Tensor:
    """A scale or a zero point, as a scalar if it has one element."""
    return T.reshape(parameter, ()) if parameter.size == 1 else parameter


@OPERATORS.op("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, a_scale, a_zero = quantization.dynamic_quantize(a)
    return matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@OPERATORS.op("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(*inputs: Any, epsilon: float = 1e-12) -> tuple[Tensor, ...]:
    """EmbedLayerNormalization with quantized tables, gamma and beta.

    Its inputs are the ids, the segment ids, those five parameters, the mask, their five scales and their zero points.
    """
    parts = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    parameters: list[Any] = [
        None if levels is None else dequantize(levels, scale, zero) for levels, scale, zero in parts
    ]
    return embed_layer_normalization(*[*inputs[:2], *parameters, inputs[7]], epsilon=epsilon)[:2]
