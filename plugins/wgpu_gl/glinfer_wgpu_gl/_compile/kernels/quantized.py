"""Finds quantized operands, and multiplies 8-bit ones as bytes: exactly, and with their zero points taken out after."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.ir import Expr, Map, Tensor
from glinfer_wgpu_gl._compile.kernels.gemm_writer import signed

_MOST_VIEWS = 8
#: So many products of centred bytes cannot overflow an int32, which a float product must not do.
_MOST_TERMS = 2**31 // 255**2


class Quantized(NamedTuple):
    """An element as (level - zero) * scale. `level` is a load of an integer of at most 8 bits."""

    level: Expr
    zero: Expr
    scale: Expr | None


def quantized(element: Expr) -> Quantized | None:
    """The parts of an element that is dequantized, or only centred, looking through views."""
    element, scale, zero = opened(element), None, None
    if element.op == "mul" and element.dtype.kind == "f":
        element, scale = opened(element.args[0]), element.args[1]
    if element.op == "sub":
        element, zero = opened(element.args[0]), element.args[1]
    if element.op != "cast" or (level := element.args[0]).op != "load" or level.dtype.itemsize > 1:
        return None
    return (
        Quantized(level, ir.const(0, element.dtype) if zero is None else zero, scale)
        if level.dtype.kind in "iu"
        else None
    )


def opened(element: Expr, depth: int = _MOST_VIEWS) -> Expr:
    """What a load of a Map stands for, and so on while that is such a load."""
    for _ in range(depth):
        if element.op != "load" or not isinstance(source := element.value.source, Map):
            break
        element = ir.substitute(source.body, source.axes, element.args)
    return element


def varies_with(element: Expr, *axes: Expr) -> bool:
    nodes = set(ir.walk(element))
    return any(axis.args[0] in nodes for axis in axes if axis.args)


class Bytes(NamedTuple):
    """An operand as (levels - zero) * scale. The last two are functions of its index, the same all along a sum."""

    levels: Tensor
    zero: Callable[..., Expr]
    scale: Callable[..., Expr] | None

    @staticmethod
    def of(x: Tensor, varying: tuple[int, ...]) -> "Bytes | None":
        """An 8-bit operand whose zero point and scale change only along the axes `varying`, or else None."""
        axes = ir.variables(x.shape)
        parts = quantized(x[axes])
        if parts is None or (zero := _as_byte(parts.zero, parts.level.dtype)) is None:
            return None
        others = [axis for n, axis in enumerate(axes) if n not in varying]
        if varies_with(zero, *others) or (parts.scale is not None and varies_with(parts.scale, *others)):
            return None

        def at(body: Expr) -> Callable[..., Expr]:
            return lambda *index: ir.substitute(body, axes, list(map(ir.as_index, index)))

        levels = T.map(x.shape, at(parts.level), parts.level.dtype)
        return Bytes(levels, at(zero), None if parts.scale is None else at(parts.scale))

    def offset(self, *index: Expr | int) -> Expr:
        """What an element's distance from the zero point exceeds its signed byte by."""
        return 128 * (self.levels.dtype == dtypes.UINT8) - ir.cast(self.zero(*index), dtypes.INT32)


def _as_byte(zero: Expr, dtype: dtypes.DType) -> Expr | None:
    """A zero point in the type of its levels, if it is known to be one."""
    low, high = dtypes.integer_range(dtype)
    if zero.op == "const":
        return ir.const(zero.value, dtype) if zero.value in range(low, high + 1) else None
    return zero.args[0] if zero.op == "cast" and zero.args[0].dtype == dtype else None


def pair_of_bytes(
    a: Tensor, a_varying: tuple[int, ...], b: Tensor, b_varying: tuple[int, ...]
) -> tuple[Bytes, Bytes] | None:
    """The operands of a product of bytes, or None if it is not one. The second one's levels are signed."""
    if (right := Bytes.of(b, b_varying)) is None or (left := Bytes.of(a, a_varying)) is None:
        return None
    if a.dtype not in (dtypes.INT32, dtypes.FLOAT32) or len({x.scale is None for x in (left, right)}) > 1:
        return None
    terms = ir.upper_bound(ir.product(size for n, size in enumerate(b.shape) if n not in b_varying))
    if a.dtype == dtypes.FLOAT32 and (left.scale is None or terms > _MOST_TERMS):
        return None
    levels, zero, scale = right
    if not levels.depends:
        zero = _constant_if_uniform(zero, levels.shape, b_varying)
        right = Bytes(levels, zero, scale)
    if levels.dtype == dtypes.UINT8:
        shifted = T.map(levels.shape, lambda *i: ir.cast(signed(levels[i]), dtypes.INT8))
        right = Bytes(shifted, lambda *i: signed(zero(*i)), scale)
    return left, right


def _constant_if_uniform(zero: Callable[..., Expr], shape: ir.Shape, varying: tuple[int, ...]) -> Callable[..., Expr]:
    """Weights' zero points as one number, if they are known and all equal. A sum over each row is then often spared."""
    table = T.map([size if n in varying else 1 for n, size in enumerate(shape)], zero)
    if table.depends or (values := ir.known_array(table)).min() != values.max():
        return zero
    return lambda *_: ir.const(values.min(), values.dtype)


def corrected(
    sums: Tensor, a: Tensor, b: Tensor, operands: tuple[Bytes, Bytes], indices: Callable[..., Sequence[Sequence[Any]]]
) -> Tensor:
    """The product of two quantized operands, given that of the matrices of bytes `a` and `b`.

    For an index of the result, `indices` gives one of each operand that has its zero point and its scale.
    """
    left, right = operands
    depth = a.shape[-1]
    of_rows = T.reduce("add", a.shape[:-1], [depth], lambda i, k: signed(a[(*i, *k)]))
    of_columns = T.reduce("add", (*b.shape[:-2], b.shape[-1]), [depth], lambda i, k: signed(b[(*i[:-1], *k, i[-1])]))

    def element(*i: Expr) -> Expr:
        total, (in_a, in_b) = sums[i], indices(*i)
        a_offset, b_offset = left.offset(*in_a), right.offset(*in_b)
        if not _is_zero(a_offset):
            total = total + a_offset * (of_columns[(*i[:-2], i[-1])] + b_offset * depth)
        if not _is_zero(b_offset):
            total = total + b_offset * of_rows[i[:-1]]
        if left.scale is None or right.scale is None:
            return total
        return ir.cast(total, dtypes.FLOAT32) * (left.scale(*in_a) * right.scale(*in_b))

    return T.map(sums.shape, element)


def _is_zero(value: Expr) -> bool:
    return ir.same_size(value.low, 0) and ir.same_size(value.high, 0)
