"""The Scatter kernel. The updates are sorted by target, and each result combines its own, in their order.

There are no atomics, so a result has the same bits in every run. A target with very many updates takes them by blocks,
which are combined beforehand.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Expr, Primitive, ReduceOp, Tensor
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._target import Target

_THREADS = 128
#: A block has this many updates, or this many blocks of the level below.
_BLOCK = 256
#: Up to this many updates, each result may as well look at them all, as the plain expansion does.
_FEW = 32


@dataclass(frozen=True, eq=False)
class SegmentReduce(Primitive):
    """Combines the rows `starts[g, r]` up to `starts[g, r + 1]` of `terms`, which is [groups, count, width].

    `blocks` has each block of those rows combined, and after them each block of blocks.
    """

    op: ReduceOp
    terms: Tensor
    starts: Tensor
    blocks: Tensor


def is_large(tensor: Tensor, target: Target) -> bool:
    assert isinstance(tensor.source, T.Scatter)
    return ir.upper_bound(tensor.source.positions.shape[1]) > _FEW


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    scatter = tensor.source
    assert isinstance(scatter, T.Scatter)
    x, updates, op = scatter.x, scatter.updates, scatter.op
    order, starts = scatter.segments()
    if op is None:
        return scatter.overwritten(order, starts)
    terms = T.stored(T.map(updates.shape, lambda g, m, w: updates[g, order[g, m], w], updates.dtype))
    blocks = _blocks(op, terms)
    source = SegmentReduce(op, terms, starts, T.stored(T.concat([blocks, _blocks(op, blocks)], 1)))
    combined = Tensor(x.shape, dtypes.compute_type(x.dtype), source)
    return T.map(x.shape, lambda *i: ir.apply(op, x[i], combined[i]), x.dtype)


def _blocks(op: ReduceOp, terms: Tensor) -> Tensor:
    """Each block of rows, combined. A last one that is not full is never read."""
    groups, count, width = terms.shape
    shape = groups, ir.ceil_div(count, _BLOCK), width
    return T.reduce(op, shape, [_BLOCK], lambda i, n: terms[i[0], i[1] * _BLOCK + n[0], i[2]])


def build(step: Step, target: Target) -> Launch:
    source: SegmentReduce = step.primitive
    results, count, dtype = step.output.size, source.terms.shape[1], dtypes.compute_type(source.terms.dtype)
    shader = Shader(step, _THREADS)

    def take(tensor: Tensor, index: Sequence[Expr], stride: int) -> None:
        term = shader.value(step.read(tensor, index))
        shader.line(f"total = {shader.operation(source.op, dtype, ['total', term])};\nnext += {stride};")

    with shader.main(ir.ceil_div(results, _THREADS)):
        item = shader.index("item", f"group * {_THREADS} + thread", results)
        with shader.block(f"if (item < {shader.size(results)})"):
            index = batch, row, lane = ir.unflatten(item, step.output.shape)
            at = shader.index("next", shader.value(step.read(source.starts, (batch, row))), count)
            shader.line(f"int end = {shader.value(step.read(source.starts, (batch, row + 1)))};")
            shader.line(f"{shader.type_name(dtype)} total = {shader.value(ir.identity_of(source.op, dtype))};")
            with shader.block("while (next < end)"):
                for stride, first in ((_BLOCK**2, ir.ceil_div(count, _BLOCK)), (_BLOCK, 0)):
                    with shader.block(f"if (((next & {stride - 1}) == 0) && (end - next >= {stride}))"):
                        take(source.blocks, (batch, at // stride + first, lane), stride)
                        shader.line("continue;")
                take(source.terms, (batch, at, lane), 1)
            shader.store(index, ir.placeholder("total", dtype))
    return shader.launch(results + 2 * source.terms.size)
