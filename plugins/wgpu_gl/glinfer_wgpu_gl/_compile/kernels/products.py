"""Rewrites a MatMul as a GEMM, a split-K GEMM or a GEMV, and packs its constant weights."""

import functools
import operator

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.ir import Constant, Depends, Expr, Map, Tensor
from glinfer_wgpu_gl._compile.kernels.tilings import Gemm, Problem, choose_tiling
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Target

#: Up to so many rows, reading the other matrix once for each costs less than a mostly empty tile.
_VECTOR_ROWS = 3
_TINY_FLOPS = 1 << 14


def rewrite(tensor: Tensor, target: Target, *, rows_first: bool = False) -> Tensor:
    """A MatMul in primitives that have kernels. With `rows_first`, a GEMM stores its rows as the outermost axis."""
    source = tensor.source
    assert isinstance(source, T.MatMul)
    a, b = source.a, source.b
    *batch, rows, columns = tensor.shape
    depth = a.shape[-1]
    problem = Problem(*map(ir.hint, (ir.product(batch), rows, columns, depth)))
    is_thin = min(problem.rows, problem.columns) <= _VECTOR_ROWS or ir.product(problem) <= _TINY_FLOPS
    if problem.columns > _VECTOR_ROWS:
        b = packed(b)
    tiling = choose_tiling(problem, target)
    if is_thin or tensor.dtype.itemsize > 4 or depth > 8 * MAX_ITERATIONS:
        return T.MatMul(a, b).expand()
    if tiling.split_k == 1:
        shape = (rows, *batch, columns) if rows_first else tensor.shape
        gemm = Tensor(shape, tensor.dtype, Gemm(a, b, tiling, problem, rows_first))
        return T.move_axis(gemm, 0, -2) if rows_first else gemm
    chunk = ir.ceil_div(depth, tiling.split_k * tiling.depth) * tiling.depth
    splits = ir.ceil_div(depth, chunk) if isinstance(depth, int) else tiling.split_k

    def part(x: Tensor, axis: int) -> Tensor:
        def element(split: ir.Expr, *index: ir.Expr) -> ir.Expr:
            k = split * chunk + index[axis]
            return ir.apply("where", k < depth, x[T.replaced(index, axis, k)], 0)

        return T.map((splits, *T.replaced(x.shape, axis, chunk)), element)

    parts = Gemm(part(a, a.ndim - 1), part(b, b.ndim - 2), tiling, problem)
    partial = Tensor((splits, *tensor.shape), dtypes.compute_type(tensor.dtype), parts)
    return T.map(tensor.shape, lambda *i: functools.reduce(operator.add, (partial[(n, *i)] for n in range(splits))))


def packed(weights: Tensor) -> Tensor:
    """Constant weights stored row-major, with rows padded to whole vectors. Other tensors are returned unchanged."""
    if weights.depends != Depends.NOTHING or not _is_plain(weights):
        return weights
    columns = int(weights.shape[-1])
    if columns % 4 == 0:
        return T.stored(weights)
    padded = T.map((*weights.shape[:-1], columns + -columns % 4), lambda *i: T.load_or(weights, i, 0), weights.dtype)
    return T.narrow(T.stored(padded), -1, 0, columns)


def packed_in_any_type(weights: Tensor) -> Tensor:
    """Like `packed`, but quantized weights are rearranged too. They stay quantized until a kernel loads them."""
    if weights.depends != Depends.NOTHING or _is_plain(weights):
        return packed(weights)
    axes = ir.variables(weights.shape)
    body = _rearranged(weights[axes], weights, axes)
    return T.map(weights.shape, lambda *i: ir.substitute(body, axes, i), weights.dtype)


def _rearranged(body: Expr, weights: Tensor, axes: tuple[Expr, ...]) -> Expr:
    def replace(node: Expr, index: tuple[Expr, ...]) -> Expr | None:
        if node.op != "load" or node.value.size != weights.size:
            return None
        if type(source := node.value.source) is Map:
            return _rearranged(ir.substitute(source.body, source.axes, index), weights, axes)
        return T.stored(T.map(weights.shape, lambda *i: ir.substitute(node.value[index], axes, i)))[axes]

    return ir.transform(body, replace)


def _is_plain(weights: Tensor) -> bool:
    """Whether weights are not quantized, so that storing their values takes about the memory that they have now."""
    leaves = [x.source for x in ir.topological([weights]) if isinstance(x.source, Constant)]
    if dtypes.is_float(weights.dtype):
        as_wide = [leaf for leaf in leaves if dtypes.is_float(leaf.dtype)]
    else:
        as_wide = [leaf for leaf in leaves if leaf.dtype.itemsize >= weights.dtype.itemsize]
    return bool(4 * sum(ir.product(leaf.shape) for leaf in as_wide) >= weights.size)
