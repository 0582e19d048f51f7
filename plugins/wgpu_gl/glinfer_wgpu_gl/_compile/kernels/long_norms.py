"""Rewrites a Norm whose rows are too long for one workgroup, as those of a group norm are.

The statistics are taken in one pass, in chunks within each channel. So the reads follow memory, whether the channels
lie first or last.
"""

from collections.abc import Sequence

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.ir import Expr, Size, Tensor
from glinfer_wgpu_gl._compile.kernels.quantized import opened

_CHUNK = 256


def rewrite(tensor: Tensor) -> Tensor:
    norm = tensor.source
    assert isinstance(norm, T.Norm)
    x, (*outer, length) = norm.x, tensor.shape
    if not norm.centered:
        return norm.expand()
    pixels = _pixels_in_a_channel(x)
    parts = ir.quotient_or_zero(length, pixels), ir.ceil_div(pixels, _CHUNK)

    def element(row: Sequence[Expr], channel: Expr, pixel: Expr) -> Expr:
        return x[(*row, channel * pixels + pixel)]

    def moment(i: Sequence[Expr], inner: Sequence[Expr]) -> Expr:
        """A chunk's values are measured from its first, or a large mean would cancel their variance."""
        power, *row, channel, chunk = i
        pixel = chunk * _CHUNK + inner[0]
        offset = element(row, channel, pixel) - element(row, channel, chunk * _CHUNK)
        return ir.apply("where", pixel < pixels, offset * ir.apply("where", power == 0, 1.0, offset), 0.0)

    sums = T.reduce("add", (2, *outer, *parts), [_CHUNK], moment)

    def of_chunk(row: Sequence[Expr], part: Sequence[Expr]) -> tuple[Expr, Expr, Expr, Expr]:
        count = ir.cast(ir.apply("min", pixels - part[1] * _CHUNK, _CHUNK), dtypes.FLOAT32)
        return count, element(row, part[0], part[1] * _CHUNK), sums[(0, *row, *part)], sums[(1, *row, *part)]

    def total(row: Sequence[Expr], part: Sequence[Expr]) -> Expr:
        count, first, offsets, _ = of_chunk(row, part)
        return offsets + count * first

    def deviation(row: Sequence[Expr], part: Sequence[Expr]) -> Expr:
        count, first, offsets, squares = of_chunk(row, part)
        shift = first - mean[row]
        return squares + shift * (2.0 * offsets + count * shift)

    mean = T.reduce("add", outer, parts, total) / length
    variance = T.maximum(T.reduce("add", outer, parts, deviation) / length, 0.0)
    scale = 1.0 / T.sqrt(variance + norm.epsilon)
    return T.map(x.shape, lambda *i: (x[i] - mean[i[:-1]]) * scale[i[:-1]], tensor.dtype)


def _pixels_in_a_channel(x: Tensor) -> Size:
    """The length of the pieces that a view has joined into a row, or else the row's own."""
    *_, along = axes = ir.variables(x.shape)
    divisors = [n.value for n in ir.walk(opened(x[axes], 1)) if n.op == "index_div" and n.args[0] is along]
    whole = (size for size in divisors if ir.exact_quotient(x.shape[-1], size) is not None)
    return max(whole, key=ir.hint, default=x.shape[-1])
