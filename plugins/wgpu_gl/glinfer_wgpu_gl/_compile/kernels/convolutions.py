"""Rewrites a Conv, channels last: as an implicit GEMM, or as a direct convolution if it is depthwise or nearly so."""

from collections.abc import Sequence

from glinfer import ir
from glinfer import tensor as T
from glinfer.ir import Expr, Tensor
from glinfer_wgpu_gl._compile.kernels import products
from glinfer_wgpu_gl._target import Target

#: With fewer results than this in a group, a tile would be mostly empty.
_THIN_GROUP = 8


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    conv = tensor.source
    assert isinstance(conv, T.Conv)
    x = T.move_axis(conv.x, 1, -1)
    if ir.known_factor(x.shape[-1]) % 4 == 0:
        x = T.stored(x)  # free where the layer before left it so, as every convolution does
    is_thin = ir.hint(conv.weights.shape[0]) // conv.groups < _THIN_GROUP and conv.groups > 1
    return T.move_axis(_direct(conv, x) if is_thin else _implicit_gemm(conv, x, target), -1, 1)


def _tap(conv: T.Conv, x: Tensor, pixel: Sequence[Expr], tap: Sequence[Expr], channel: Expr) -> Expr:
    """The input under one tap of the window at a pixel, or 0 in the padding."""
    position = conv.source_position(pixel[1:], tap)
    inside = ir.as_expr(True)
    for i, extent in zip(position, x.shape[1:-1], strict=True):
        inside = inside & (i >= 0) & (i < extent)
    return ir.apply("where", inside, x[(pixel[0], *position, channel)], 0)


def _direct(conv: T.Conv, x: Tensor) -> Tensor:
    """A convolution as a sum over the window for each result."""
    results, depth, *window = conv.weights.shape
    weights = products.packed_in_any_type(T.move_axis(conv.weights, 0, -1))

    def term(index: Sequence[Expr], inner: Sequence[Expr]) -> Expr:
        channel = index[-1] // (results // conv.groups) * depth + inner[0]
        return _tap(conv, x, index[:-1], inner[1:], channel) * weights[(*inner, index[-1])]

    return T.reduce("add", (x.shape[0], *conv.space, results), (depth, *window), term)


def _implicit_gemm(conv: T.Conv, x: Tensor, target: Target) -> Tensor:
    """A convolution as a product with the im2col matrix, which is a view and is never stored."""
    results, depth, *window = conv.weights.shape
    pixels, taps, groups = (x.shape[0], *conv.space), (*window, depth), conv.groups

    def patch(group: Expr, row: Expr, k: Expr) -> Expr:
        *tap, channel = ir.unflatten(k, taps)
        return _tap(conv, x, ir.unflatten(row, pixels), tap, group * depth + channel)

    patches = T.map((groups, ir.product(pixels), ir.product(taps)), patch)
    weights = T.reshape(T.move_axis(conv.weights, 1, -1), (groups, results // groups, ir.product(taps)))
    product = T.matmul(patches, products.packed_in_any_type(T.move_axis(weights, 1, -1)))
    if isinstance(product.source, T.MatMul) and groups > 1:
        product = products.rewrite(product, target, rows_first=True)
    return T.reshape(T.move_axis(product, 0, 1), (*pixels, results))
