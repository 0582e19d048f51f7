"""Chooses how an attention runs: split over its keys for a few queries, or else as flash attention."""

from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Tensor
from glinfer_wgpu_gl._compile.kernels import flash_attention, matrix_attention, split_attention
from glinfer_wgpu_gl._compile.kernels.attention_tilings import KEYS, choose_tiling
from glinfer_wgpu_gl._compile.variants import Ladder, Rewritten, Switch, Work, powers
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Target

_FEW_QUERIES, _MOST_KEYS = 3, KEYS * MAX_ITERATIONS // 2
_WIDEST_IN_TILES = 128


def is_split(tensor: Tensor, target: Target) -> bool:
    """Whether an attention is split over its keys at all of its sizes."""
    source = tensor.source
    assert isinstance(source, T.Attention)
    return ir.upper_bound(source.q.shape[-2]) <= _FEW_QUERIES and split_attention.fits(source, target)


def fits(tensor: Tensor, target: Target) -> bool:
    """Whether a kernel serves an attention at any of its sizes. If not, it runs as two products and a softmax."""
    source = tensor.source
    assert isinstance(source, T.Attention)
    queries, keys = source.q.shape[-2], source.k.shape[-2]
    if ir.lower_bound(queries) <= _FEW_QUERIES and split_attention.fits(source, target):
        return True
    return ir.upper_bound(queries) > _FEW_QUERIES and ir.lower_bound(keys) <= _MOST_KEYS and _fits_tiles(source, target)


def _fits_tiles(source: T.Attention, target: Target) -> bool:
    if not all(isinstance(x.shape[-1], int) and x.shape[-1] <= _WIDEST_IN_TILES for x in (source.q, source.v)):
        return False
    has_bindings = len(set(source.operands)) < target.limits.bindings  # the result takes one
    return has_bindings and choose_tiling(source, 1, 1, target.limits) is not None


def build(step: Step, target: Target) -> Work:
    source: T.Attention = step.primitive

    def choose(keys: int, queries: int) -> str:
        if queries > _FEW_QUERIES and keys <= _MOST_KEYS and _fits_tiles(source, target):
            return "tiles"
        is_thin = queries <= _FEW_QUERIES or keys > _MOST_KEYS
        return "split" if is_thin and split_attention.fits(source, target) else "expansion"

    def work(way: str) -> Work:
        if way == "tiles":
            return _in_tiles(step, target)
        return Rewritten(lambda x: split_attention.rewrite(x, target) if way == "split" else x.source.expand())

    return Switch([Ladder(source.k.shape[-2], [_MOST_KEYS]), Ladder(source.q.shape[-2], [_FEW_QUERIES])], choose, work)


def _in_tiles(step: Step, target: Target) -> Work:
    source: T.Attention = step.primitive
    limits, queries, heads = target.limits, source.q.shape[-2], ir.product(source.q.shape[:-2])
    if target.narrows(source.q.dtype, source.k.dtype, source.v.dtype) and (
        tiling := matrix_attention.tiling(source, target)
    ):
        return matrix_attention.build(step, tiling, target)
    lengths, counts = [*range(16, 321, 16), *powers(2, 512, 16384)], powers(2, ir.known_factor(heads), 2 * limits.cores)
    return Switch(
        [Ladder(size, () if limits.is_a_cpu else rungs) for size, rungs in ((heads, counts), (queries, lengths))],
        lambda heads, queries: choose_tiling(source, heads, queries, limits),
        lambda tiling: flash_attention.launch(step, tiling),
    )
