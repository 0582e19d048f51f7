"""Rewrites a Conv, channels last: as an implicit GEMM, or as a direct convolution if it is depthwise or nearly so."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from glinfer import ir
from glinfer import tensor as T
from glinfer.ir import Expr, Tensor
from glinfer_wgpu_gl._compile.kernels import products
from glinfer_wgpu_gl._compile.kernels.quantized import Bytes, corrected, pair_of_bytes
from glinfer_wgpu_gl._target import Target

#: With fewer results than this in a group, a tile would be mostly empty.
_THIN_GROUP = 8
#: From so many channels on, a few results are padded to a vector, since even so thin a tile beats a sum for each.
_DEEP = 8


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    conv = tensor.source
    assert isinstance(conv, T.Conv)
    is_thin = ir.hint(conv.weights.shape[0]) // conv.groups < _THIN_GROUP and conv.groups > 1
    if is_thin:
        return T.move_axis(_direct(conv, _channels_last(conv.x)), -1, 1)
    results, pair = conv.weights.shape[0], pair_of_bytes(conv.x, (), conv.weights, (0,))
    if pair is None and conv.groups == 1 and ir.upper_bound(results) < 4 and ir.hint(conv.weights.shape[1]) >= _DEEP:
        padded = T.map((4, *conv.weights.shape[1:]), lambda *i: T.load_or(conv.weights, i, 0), conv.weights.dtype)
        wider = Tensor(T.replaced(tensor.shape, 1, 4), tensor.dtype, dataclasses.replace(conv, weights=padded))
        return T.narrow(rewrite(wider, target), 1, 0, results)
    if pair is None:
        patches, weights = _matrices(conv, _channels_last(conv.x), conv.weights, 0)
        weights = products.packed_in_any_type(weights, products.by_columns(patches, weights, target))
        product = products.product(patches, weights, target, rows_first=conv.groups > 1)
    else:
        product = _of_bytes(conv, pair, target)
    return T.move_axis(T.reshape(T.move_axis(product, 0, 1), (conv.x.shape[0], *conv.space, results)), -1, 1)


def _channels_last(x: Tensor) -> Tensor:
    x = T.move_axis(x, 1, -1)
    # Storing is free where the layer before left it so, as every convolution does.
    return T.stored(x) if ir.known_factor(x.shape[-1]) % 4 == 0 else x


def _of_bytes(conv: T.Conv, pair: tuple[Bytes, Bytes], target: Target) -> Tensor:
    """An implicit GEMM of the quantized levels themselves. The padding is the zero point."""
    x, origin = T.move_axis(pair[0].levels, 1, -1), [0] * conv.x.ndim
    zero, per_group = pair[0].zero(*origin), conv.weights.shape[0] // conv.groups
    if zero.op == "const":
        patches, weights = _matrices(conv, _channels_last(pair[0].levels), pair[1].levels, zero)
    else:  # a load in the padding would not fuse, so the padded image is stored
        ends = conv.source_position(
            [ir.as_index(n - 1) for n in conv.space], [ir.as_index(n - 1) for n in conv.weights.shape[2:]]
        )
        extents = [end.high + pad + 1 for end, pad in zip(ends, conv.pads, strict=True)]

        def padded(image: Expr, *i: Expr) -> Expr:
            return T.load_or(x, (image, *(n - pad for n, pad in zip(i, conv.pads, strict=False)), i[-1]), zero)

        image = T.stored(T.map((x.shape[0], *extents, x.shape[-1]), padded, x.dtype))
        patches, weights = _matrices(dataclasses.replace(conv, pads=(0,) * len(extents)), image, pair[1].levels, 0)
    sums = products.product(patches, weights, target, rows_first=conv.groups > 1)
    return corrected(sums, patches, weights, pair, lambda g, _, n: (origin, (g * per_group + n, *origin[1:])))


def _tap(conv: T.Conv, x: Tensor, pixel: Sequence[Expr], tap: Sequence[Expr], channel: Expr, padding: Any = 0) -> Expr:
    """The input under one tap of the window at a pixel."""
    position = conv.source_position(pixel[1:], tap)
    inside = ir.as_expr(True)
    for i, extent in zip(position, x.shape[1:-1], strict=True):
        inside = inside & (i >= 0) & (i < extent)
    return ir.apply("where", inside, x[(pixel[0], *position, channel)], padding)


def _direct(conv: T.Conv, x: Tensor) -> Tensor:
    """A convolution as a sum over the window for each result."""
    results, depth, *window = conv.weights.shape
    weights = products.packed_in_any_type(T.move_axis(conv.weights, 0, -1))

    def term(index: Sequence[Expr], inner: Sequence[Expr]) -> Expr:
        channel = index[-1] // (results // conv.groups) * depth + inner[0]
        return _tap(conv, x, index[:-1], inner[1:], channel) * weights[(*inner, index[-1])]

    return T.reduce("add", (x.shape[0], *conv.space, results), (depth, *window), term)


def _matrices(conv: T.Conv, x: Tensor, weights: Tensor, padding: Any) -> tuple[Tensor, Tensor]:
    """For each group, the im2col matrix, which is a view and is never stored, and the matrix of weights."""
    results, depth, *window = weights.shape
    pixels, taps, groups = (x.shape[0], *conv.space), (*window, depth), conv.groups

    def patch(group: Expr, row: Expr, k: Expr) -> Expr:
        *tap, channel = ir.unflatten(k, taps)
        return _tap(conv, x, ir.unflatten(row, pixels), tap, group * depth + channel, padding)

    rows = T.reshape(T.move_axis(weights, 1, -1), (groups, results // groups, ir.product(taps)))
    return T.map((groups, ir.product(pixels), ir.product(taps)), patch, x.dtype), T.move_axis(rows, 1, -1)
