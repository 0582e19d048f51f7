"""Rewrites a MatMul as a GEMM, a split-K GEMM or a GEMV, and packs its constant weights."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Constant, Depends, Expr, Map, Primitive, Size, Sym, Tensor
from glinfer_wgpu_gl._compile.kernels import gemm
from glinfer_wgpu_gl._compile.kernels.tilings import (
    AnySizeGemm,
    Gemm,
    Problem,
    Tiling,
    choose_few_tilings,
    choose_tiling,
    tuned_tilings,
)
from glinfer_wgpu_gl._compile.variants import Ladder, Rewritten, Switch, Work, powers
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Target

#: Up to so many rows, reading the other matrix once for each costs less than a mostly empty tile.
_VECTOR_ROWS = 3
_TINY_FLOPS = 1 << 14
_DEEPEST = 8 * MAX_ITERATIONS
_RESULTS_PER_CORE = 1 << 17


def rewrite(tensor: Tensor, target: Target, *, rows_first: bool = False) -> Tensor:
    """A MatMul in primitives that have kernels. With `rows_first`, a GEMM stores its rows as the outermost axis."""
    source = tensor.source
    assert isinstance(source, T.MatMul)
    a, b = source.a, source.b
    *batch, rows, columns = tensor.shape
    sizes = _sizes_of(a, b)
    if ir.upper_bound(columns) > _VECTOR_ROWS:
        b = packed(b)
    is_tuning = target.tuning.trial is not None
    least, most = (Problem(*map(ir.current if is_tuning else end, sizes)) for end in (ir.lower_bound, ir.upper_bound))
    is_thin = min(most.rows, most.columns) <= _VECTOR_ROWS or ir.product(most) <= _TINY_FLOPS
    if is_thin or tensor.dtype.itemsize > 4 or least.depth > _DEEPEST:
        return T.MatMul(a, b).expand()
    product: Primitive = AnySizeGemm(a, b, rows_first)
    if least == most:
        if (tiling := choose_tiling(most, target)).split_k > 1:
            return _split(a, b, tiling, most)
        product = Gemm(a, b, tiling, most, rows_first)
    result = Tensor((rows, *batch, columns) if rows_first else tensor.shape, tensor.dtype, product)
    return T.move_axis(result, 0, -2) if rows_first else result


def build_variants(step: Step, target: Target) -> Work:
    """A GEMV for a few rows or columns, and otherwise a tiling for each range of the result's size."""
    sizes = _sizes_of(step.primitive.a, step.primitive.b)
    _, rows, columns, depth = sizes

    def rewritten(product: Callable[[Tensor, Tensor], Tensor]) -> Rewritten:
        def rewrite(tensor: Tensor) -> Tensor:
            source = tensor.source
            assert isinstance(source, AnySizeGemm)
            result = product(source.a, source.b)
            return T.move_axis(result, -2, 0) if source.rows_first else result

        return Rewritten(rewrite)

    def tiled(tiling: Tiling) -> Work:
        if tiling.split_k == 1:
            return gemm.launch(step, tiling, target)
        return rewritten(functools.partial(_split, tiling=tiling, problem=Problem(*map(ir.hint, sizes))))

    def either(is_gemv: bool) -> Work:
        if is_gemv:
            return rewritten(lambda a, b: T.MatMul(a, b).expand())
        measure, tilings = _tilings_by_size(sizes, target)
        return Switch([Ladder(measure, tilings)], lambda n: tilings.get(n) or tilings[max(tilings)], tiled)

    ladders = Ladder(depth, [_DEEPEST]), Ladder(columns, [_VECTOR_ROWS]), Ladder(rows, [_VECTOR_ROWS])
    return Switch(ladders, lambda k, n, m: k > _DEEPEST or min(m, n) <= _VECTOR_ROWS, either)


def _sizes_of(a: Tensor, b: Tensor) -> tuple[Size, Size, Size, Size]:
    """The fields of a Problem."""
    return ir.product(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1]


def _tilings_by_size(sizes: Sequence[Size], target: Target) -> tuple[Size, dict[int, Tiling]]:
    """The product of those of a result's sizes that vary, and the tiling up to each of a ladder of its values."""
    varying = [n for n in range(3) if isinstance(sizes[n], Sym)]
    measure, hints = ir.product(sizes[n] for n in varying), [ir.hint(size) for size in sizes]
    fixed, unit = math.prod(hints[:3]) // ir.hint(measure), ir.known_factor(measure)

    def problem(value: int) -> Problem:
        scale = (value / ir.hint(measure)) ** (1 / max(len(varying), 1))
        return Problem(*(max(round(hint * scale), 1) if n in varying else hint for n, hint in enumerate(hints)))

    # Beyond so many results every core is full, and the choice no longer changes.
    octaves = powers(2, unit, max(target.limits.cores * _RESULTS_PER_CORE // fixed, 4 * unit))
    rungs = sorted({base * quarters // 4 // unit * unit for base in octaves for quarters in range(4, 8)})
    rungs = [n for n in rungs if n > _VECTOR_ROWS or varying == [0]] or rungs
    tilings = dict(zip(rungs, choose_few_tilings(tuple(map(problem, rungs)), target.limits), strict=True))
    tuned: dict[int, Tiling] = {}
    for measured, tiling in tuned_tilings(target):
        if all(isinstance(size, Sym) or size == n for size, n in zip(sizes, measured, strict=True)):
            tuned[math.prod(measured[n] for n in varying)] = tiling
    around = {n + side: tilings[next((top for top in rungs if top >= n), rungs[-1])] for n in tuned for side in (-1, 1)}
    return measure, around | tilings | tuned


def _split(a: Tensor, b: Tensor, tiling: Tiling, problem: Problem) -> Tensor:
    """Split-K: a batch of products over parts of the depth, and then their sum."""
    depth, shape = a.shape[-1], (*a.shape[:-1], b.shape[-1])
    chunk = ir.ceil_div(depth, tiling.split_k * tiling.depth) * tiling.depth
    splits = ir.ceil_div(depth, chunk) if isinstance(depth, int) else tiling.split_k

    def part(x: Tensor, axis: int) -> Tensor:
        def element(split: ir.Expr, *index: ir.Expr) -> ir.Expr:
            k = split * chunk + index[axis]
            return ir.apply("where", k < depth, x[T.replaced(index, axis, k)], 0)

        return T.map((splits, *T.replaced(x.shape, axis, chunk)), element)

    parts = Gemm(part(a, a.ndim - 1), part(b, b.ndim - 2), tiling, problem)
    partial = Tensor((splits, *shape), dtypes.compute_type(a.dtype), parts)
    return T.map(shape, lambda *i: functools.reduce(operator.add, (partial[(n, *i)] for n in range(splits))))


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
