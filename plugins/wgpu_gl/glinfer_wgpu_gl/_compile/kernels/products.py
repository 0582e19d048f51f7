"""Rewrites a MatMul as a GEMM, a split-K GEMM or a GEMV, and packs its constant weights."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Constant, Depends, Expr, Map, Primitive, Size, Sym, Tensor
from glinfer_wgpu_gl._compile.kernels import gemm, gemv
from glinfer_wgpu_gl._compile.kernels.gemm_writer import BYTES, signed
from glinfer_wgpu_gl._compile.kernels.quantized import corrected, pair_of_bytes
from glinfer_wgpu_gl._compile.kernels.tilings import AnySizeGemm, AnyTiling, Gemm, MatrixTiling, Problem, Tilings
from glinfer_wgpu_gl._compile.variants import Ladder, Rewritten, Switch, Work, powers
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Target

#: Up to so many rows, reading the other matrix once for each costs less than a mostly empty tile.
_VECTOR_ROWS = 3
_TINY_FLOPS = 1 << 14
_DEEPEST, _SHALLOWEST_ON_UNITS = 8 * MAX_ITERATIONS, 16
_RESULTS_PER_CORE = 1 << 17


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    """A MatMul in primitives that have kernels."""
    assert isinstance(tensor.source, T.MatMul)
    a, b, last = tensor.source.a, tensor.source.b, tensor.ndim - 1
    pair = pair_of_bytes(a, tuple(range(last)), b, (*range(last - 1), last))
    if pair is None:
        return product(a, b, target)
    left, right = pair
    sums = product(left.levels, right.levels, target)
    return corrected(sums, left.levels, right.levels, pair, lambda *i: ((*i[:-1], 0), (*i[:-2], 0, i[-1])))


def product(a: Tensor, b: Tensor, target: Target, *, rows_first: bool = False) -> Tensor:
    """A Gemm's result, by whichever kernels suit it. With `rows_first`, its rows are stored as the outermost axis."""
    *batch, rows, columns = shape = (*a.shape[:-1], b.shape[-1])
    sizes, is_tuning = _sizes_of(a, b), target.tuning.trial is not None
    least, most = (Problem(*map(ir.current if is_tuning else end, sizes)) for end in (ir.lower_bound, ir.upper_bound))
    on_units = _suits_matrix_units(a, b, target)
    if ir.upper_bound(columns) > _VECTOR_ROWS:
        b = _packed_bytes(b, target, on_units) if a.dtype in BYTES else packed(b, by_columns(a, b, target))
    if gemv.suits(b) and most.rows <= gemv.MOST_ROWS:
        return gemv.product(a, b)
    is_thin = min(most.rows, most.columns) <= _VECTOR_ROWS or ir.product(most) <= _TINY_FLOPS
    if is_thin or a.dtype.itemsize > 4 or least.depth > _DEEPEST:
        return _as_reduction(a, b)
    source: Primitive = AnySizeGemm(a, b, on_units, rows_first)
    # Whether float32 may be narrowed is known only once the schedule is.
    if least == most and (is_tuning or not on_units or dtypes.FLOAT32 not in (a.dtype, b.dtype)):
        tiling = _exact(_tilings(on_units, target).choose(most, target.tuning), a, target)
        if tiling.split_k > 1:
            return _split(a, b, tiling, most)
        source = Gemm(a, b, tiling, most, rows_first)
    result = Tensor(
        (rows, *batch, columns) if rows_first else shape, dtypes.INT32 if a.dtype in BYTES else a.dtype, source
    )
    return T.move_axis(result, 0, -2) if rows_first else result


def build_variants(step: Step, target: Target) -> Work:
    """A GEMV for a few rows or columns, and otherwise a tiling for each range of the result's size."""
    source: AnySizeGemm = step.primitive
    sizes, is_quantized = _sizes_of(source.a, source.b), gemv.suits(source.b) and gemv.can_read(step)
    _, rows, columns, depth = sizes

    def rewritten(function: Callable[[Tensor, Tensor], Tensor]) -> Rewritten:
        def rewrite(tensor: Tensor) -> Tensor:
            assert isinstance(tensor.source, AnySizeGemm)
            result = function(tensor.source.a, tensor.source.b)
            return T.move_axis(result, -2, 0) if source.rows_first else result

        return Rewritten(rewrite)

    def tiled(tiling: AnyTiling) -> Work:
        if (tiling := _exact(tiling, source.a, target)).split_k == 1:
            return gemm.launch(step, tiling, target)
        return rewritten(functools.partial(_split, tiling=tiling, problem=Problem(*map(ir.hint, sizes))))

    def either(is_thin: bool) -> Work:
        if is_thin:
            return gemv.build(step, target) if is_quantized else rewritten(_as_reduction)
        measure, tilings = _tilings_by_size(sizes, _tilings(source.on_matrix_units, target), target)
        return Switch([Ladder(measure, tilings)], lambda n: tilings.get(n) or tilings[max(tilings)], tiled)

    few = gemv.MOST_ROWS if is_quantized else _VECTOR_ROWS
    ladders = Ladder(depth, [_DEEPEST]), Ladder(columns, [_VECTOR_ROWS]), Ladder(rows, [few])
    return Switch(ladders, lambda k, n, m: k > _DEEPEST or n <= _VECTOR_ROWS or m <= few, either)


def build_gemv(step: Step, target: Target) -> Work:
    return gemv.build(step, target) if gemv.can_read(step) else Rewritten(lambda y: _as_reduction(*y.source.operands))


def _suits_matrix_units(a: Tensor, b: Tensor, target: Target) -> bool:
    if a.dtype in BYTES:
        return target.features.matrix("int8") is not None
    return target.narrows(a.dtype, b.dtype) and ir.hint(a.shape[-1]) >= _SHALLOWEST_ON_UNITS


def _tilings(on_matrix_units: bool, target: Target) -> Tilings:
    return Tilings(target.limits, target.features.subgroup_size * on_matrix_units)


def _exact(tiling: AnyTiling, a: Tensor, target: Target) -> AnyTiling:
    """The tiling with enough split-K for floats to sum bytes exactly, where there is no faster way."""
    parts = -(-ir.upper_bound(a.shape[-1]) // gemm.EXACT_IN_FLOATS)
    if a.dtype not in BYTES or isinstance(tiling, MatrixTiling) or target.features.integer_dot_products or parts > 16:
        return tiling
    return dataclasses.replace(tiling, split_k=max(tiling.split_k, parts))


def _as_reduction(a: Tensor, b: Tensor) -> Tensor:
    def term(i: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        return signed(a[(*i[:-1], *k)]) * signed(b[(*i[:-2], *k, i[-1])])

    return T.reduce("add", (*a.shape[:-1], b.shape[-1]), a.shape[-1:], term)


def _sizes_of(a: Tensor, b: Tensor) -> tuple[Size, Size, Size, Size]:
    """The fields of a Problem."""
    return ir.product(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1]


def _tilings_by_size(sizes: Sequence[Size], fitting: Tilings, target: Target) -> tuple[Size, dict[int, AnyTiling]]:
    """The product of those of a result's sizes that vary, and the tiling up to each of a ladder of its values."""
    varying = [n for n in range(3) if isinstance(sizes[n], Sym)]
    measure, hints = ir.product(sizes[n] for n in varying), [ir.hint(size) for size in sizes]
    fixed, unit = math.prod(hints[:3]) // ir.hint(measure), ir.known_factor(measure)

    def problem(value: int) -> Problem:
        scale = (value / ir.hint(measure)) ** (1 / max(len(varying), 1))
        return Problem(*(max(round(hint * scale), 1) if n in varying else hint for n, hint in enumerate(hints)))

    # Beyond so many results every core is full, and the choice no longer changes.
    octaves = powers(2, unit, max(target.limits.cores * _RESULTS_PER_CORE // fixed, 4 * unit)) if varying else [1]
    rungs = sorted({base * quarters // 4 // unit * unit for base in octaves for quarters in range(4, 8)})
    rungs = [n for n in rungs if n > _VECTOR_ROWS or varying == [0]] or rungs
    tilings = dict(zip(rungs, fitting.choose_few(list(map(problem, rungs))), strict=True))
    tuned: dict[int, AnyTiling] = {}
    for measured, tiling in fitting.tuned(target.tuning):
        if all(isinstance(size, Sym) or size == n for size, n in zip(sizes, measured, strict=True)):
            tuned[math.prod(measured[n] for n in varying)] = tiling
    around = {n + side: tilings[next((top for top in rungs if top >= n), rungs[-1])] for n in tuned for side in (-1, 1)}
    return measure, around | tilings | tuned


def _split(a: Tensor, b: Tensor, tiling: AnyTiling, problem: Problem) -> Tensor:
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
    partial = Tensor((splits, *shape), dtypes.INT32 if a.dtype in BYTES else dtypes.compute_type(a.dtype), parts)
    return T.map(shape, lambda *i: functools.reduce(operator.add, (partial[(n, *i)] for n in range(splits))))


def by_columns(a: Tensor, b: Tensor, target: Target) -> bool:
    """Whether a product's weights should lie column by column. AMD's matrix units gather others element by element."""
    return target.limits.has_a_register_budget and _suits_matrix_units(a, b, target)


def packed(weights: Tensor, by_columns: bool = False) -> Tensor:
    """Constant weights stored with their lines padded to whole vectors. Other tensors are returned unchanged."""
    if weights.depends != Depends.NOTHING or not _is_plain(weights):
        return weights
    if by_columns:
        return T.move_axis(packed(T.move_axis(weights, -2, -1)), -1, -2)
    columns = int(weights.shape[-1])
    if columns % 4 == 0:
        return T.stored(weights)
    padded = T.map((*weights.shape[:-1], columns + -columns % 4), lambda *i: T.load_or(weights, i, 0), weights.dtype)
    return T.narrow(T.stored(padded), -1, 0, columns)


def _packed_bytes(weights: Tensor, target: Target, on_matrix_units: bool) -> Tensor:
    """Constant bytes, stored so that those which one instruction multiplies lie together."""
    if weights.depends == Depends.NOTHING and on_matrix_units:
        return T.move_axis(T.stored(T.move_axis(weights, -2, -1)), -1, -2)
    if weights.depends != Depends.NOTHING or not target.features.integer_dot_products:
        return packed(weights)
    *batch, depth, columns = weights.shape
    shape = (*batch, ir.ceil_div(depth, 4), ir.ceil_div(columns, 4) * 4, 4)
    words = T.stored(T.map(shape, lambda *i: T.load_or(weights, (*i[:-3], i[-3] * 4 + i[-1], i[-2]), 0), weights.dtype))
    return T.map(weights.shape, lambda *i: words[(*i[:-2], i[-2] // 4, i[-1], i[-2] % 4)])


def packed_in_any_type(weights: Tensor, by_columns: bool = False) -> Tensor:
    """Like `packed`, but quantized weights are rearranged too. They stay quantized until a kernel loads them."""
    if weights.depends != Depends.NOTHING or _is_plain(weights):
        return packed(weights, by_columns)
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
