"""Rewrites Conv and MatMul for the tuned kernel: channels last, four to a texel, and weights packed to match."""

from __future__ import annotations

from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.ir import Expr, Primitive, Shape, Size, Tensor
from glinfer_webgl_compat._compile.shader import LONGEST_LOOP
from glinfer_webgl_compat._compile.storage import StoragePolicy
from glinfer_webgl_compat._program import EXACT_IN_FLOAT

#: So many products of two bytes have an exact sum in float32.
_EXACT_RUN = 256


@dataclass(frozen=True, eq=False)
class QuadProduct(Primitive):
    """A grouped convolution with a row for each output position, and a column for each output channel.

    A matrix product is one with no window, and a group for each matrix. Each group's channels are padded with zeros to
    whole quads.
    """

    x: Tensor  # [batch, *space, groups * depth]
    weights: Tensor  # [groups, quads, *window, depth, 4], or if it is depthwise [*window, channels]
    space: Shape  # of the result
    strides: tuple[int, ...]
    pads: Shape
    dilations: tuple[int, ...]
    #: If each group has one input channel, how many output channels it has.
    multiplier: Size | None = None

    @property
    def depthwise(self) -> bool:
        return self.multiplier is not None

    @property
    def window(self) -> Shape:
        return self.weights.shape[:-1] if self.depthwise else self.weights.shape[2:-2]

    def flops_each(self) -> Size:
        return 2 * ir.product(self.window) * (1 if self.depthwise else self.weights.shape[-2])


def suits(tensor: Tensor, policy: StoragePolicy) -> bool:
    """Whether the tuned kernel can do a Conv or a MatMul. Any other is left to its expansion."""
    if not policy.writes_quads or dtypes.compute_type(tensor.dtype) != dtypes.FLOAT32:
        return False
    source = tensor.source
    if isinstance(source, T.Conv):
        groups: Size = source.groups
        channels, depth, *window = source.weights.shape
        columns = channels // groups
        x_rows, rows = (x.shape[0] * ir.product(x.shape[2:]) for x in (source.x, tensor))
        if depth == 1:
            x_rows, groups, columns = x_rows * ir.ceil_div(groups, 4), 1, channels
    else:
        assert isinstance(source, T.MatMul)
        *batch, rows, depth = source.a.shape
        groups, x_rows, columns, window = ir.product(batch), rows, tensor.shape[-1], []
    taps, depth, width = ir.product(window), _whole_quads(depth), groups * _whole_quads(columns)
    # A layout may leave up to half of a texture unused.
    room = min(2 * policy.capabilities.max_texture_size**2, 1 << policy.capabilities.index_bits)
    sizes = (rows * width, x_rows * groups * depth, taps * depth * width)
    return bool(taps * depth <= 4 * LONGEST_LOOP) and all(size <= room for size in sizes)


def pack_conv(tensor: Tensor, policy: StoragePolicy) -> Tensor:
    conv = tensor.source
    assert isinstance(conv, T.Conv)
    x, weights, groups = conv.x, conv.weights, conv.groups
    channels, depth, *window = weights.shape
    geometry = (conv.space, conv.strides, conv.pads, conv.dilations)
    last = T.move_axis(x, 1, -1)
    if depth == 1:
        taps = T.move_axis(T.reshape(weights, (channels, *window)), 0, -1)
        source = QuadProduct(_grouped(last, 1), _grouped(taps, 1), *geometry, multiplier=channels // groups)
        result = Tensor((x.shape[0] * ir.product(conv.space), channels), dtypes.FLOAT32, source)
        return T.move_axis(T.reshape(result, (x.shape[0], *conv.space, channels)), -1, 1)
    filters = T.reshape(weights, (groups, channels // groups, depth, *window))
    source = QuadProduct(_grouped(last, groups), _interleaved(T.move_axis(filters, 2, -1)), *geometry)
    result = _result(source, groups, channels // groups)
    return T.move_axis(T.reshape(result, (x.shape[0], *conv.space, channels)), -1, 1)


def pack_matmul(tensor: Tensor, policy: StoragePolicy) -> Tensor:
    product = tensor.source
    assert isinstance(product, T.MatMul)
    a, b = _matrices(product.a), _matrices(product.b)
    (groups, rows, depth), columns = a.shape, b.shape[-1]
    x = T.map((rows, groups, _whole_quads(depth)), lambda row, group, k: T.load_or(a, (group, row, k), 0))
    x = T.stored(T.reshape(x, (rows, groups * _whole_quads(depth))))
    source = QuadProduct(x, _interleaved(T.move_axis(b, -1, 1)), (), (), (), ())
    return T.reshape(T.move_axis(_result(source, groups, columns), 1, 0), tensor.shape)


def has_too_many_matrices(tensor: Tensor, policy: StoragePolicy) -> bool:
    most = policy.options.matmul_max_batch_size
    return most is not None and bool(ir.product(tensor.shape[:-2]) > most)


def split_batch(tensor: Tensor, policy: StoragePolicy) -> Tensor:
    """Several products, each of at most `matmul_max_batch_size` matrices."""
    product, most = tensor.source, policy.options.matmul_max_batch_size
    assert isinstance(product, T.MatMul) and most is not None
    a, b = _matrices(product.a), _matrices(product.b)
    count = int(a.shape[0])
    pieces = [[T.narrow(x, 0, start, min(most, count - start)) for x in (a, b)] for start in range(0, count, most)]
    return T.reshape(T.concat([T.matmul(*piece) for piece in pieces], 0), tensor.shape)


def is_exact_in_floats(tensor: Tensor, policy: StoragePolicy) -> bool:
    """Whether a MatMul is of integers so small, as quantized ones are, that floats can sum long runs of it."""
    product = tensor.source
    assert isinstance(product, T.MatMul)
    if tensor.dtype != dtypes.INT32 or not policy.writes_quads or policy.options.half:
        return False
    return _magnitude(product.a) * _magnitude(product.b) * _EXACT_RUN <= EXACT_IN_FLOAT


def multiply_in_floats(tensor: Tensor, policy: StoragePolicy) -> Tensor:
    """A product of floats for each run of the depth, and then their sum as integers."""
    product = tensor.source
    assert isinstance(product, T.MatMul)
    a, b = product.a, product.b
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    run = _EXACT_RUN if depth > _EXACT_RUN else depth
    runs = (*batch, ir.ceil_div(depth, run))

    def as_float(x: Tensor, *index: Expr) -> Expr:
        return ir.cast(T.load_or(x, index, 0), dtypes.FLOAT32)

    left = T.map((*runs, rows, run), lambda *i: as_float(a, *i[:-3], i[-2], i[-3] * run + i[-1]))
    right = T.map((*runs, run, columns), lambda *i: as_float(b, *i[:-3], i[-3] * run + i[-2], i[-1]))
    sums = T.matmul(left, right)
    return T.reduce("add", tensor.shape, runs[-1:], lambda i, r: ir.cast(sums[(*i[:-2], *r, *i[-2:])], dtypes.INT32))


def _magnitude(x: Tensor) -> int:
    element = x[ir.variables(x.shape)]
    return max(-ir.lower_bound(element.low), ir.upper_bound(element.high))


def _whole_quads(size: Size) -> Size:
    return ir.ceil_div(size, 4) * 4


def _matrices(x: Tensor) -> Tensor:
    return T.reshape(x, (ir.product(x.shape[:-2]), *x.shape[-2:]))


def _grouped(x: Tensor, groups: int) -> Tensor:
    """x in memory, with each group of its last axis padded to whole quads."""
    *leading, channels = x.shape
    split = T.reshape(x, (*leading, groups, channels // groups))
    padded = T.map((*leading, groups, _whole_quads(channels // groups)), lambda *i: T.load_or(split, i, 0))
    return T.stored(T.reshape(padded, (*leading, groups * padded.shape[-1])))


def _interleaved(filters: Tensor) -> Tensor:
    """[groups, columns, *window, depth] in memory as [groups, quads, *window, depth, 4]: a texel feeds four columns."""
    groups, columns, *window, depth = filters.shape

    def element(group: Expr, quad: Expr, *rest: Expr) -> Expr:
        return T.load_or(filters, (group, quad * 4 + rest[-1], *rest[:-1]), 0)

    return T.stored(T.map((groups, ir.ceil_div(columns, 4), *window, _whole_quads(depth), 4), element))


def _result(source: QuadProduct, groups: Size, columns: Size) -> Tensor:
    """The product as [rows, groups, columns]."""
    rows = source.x.shape[0] * ir.product(source.space)
    pitch = columns if ir.same_size(groups, 1) else _whole_quads(columns)
    product = Tensor((rows, groups * pitch), dtypes.FLOAT32, source)
    return T.map((rows, groups, columns), lambda row, group, column: product[row, group * pitch + column])
