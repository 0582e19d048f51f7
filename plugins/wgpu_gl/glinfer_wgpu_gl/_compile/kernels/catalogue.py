"""Which kernel serves which primitive. What has none here runs as its plain expansion."""

from collections.abc import Callable
from typing import Any

from glinfer import tensor as T
from glinfer.backend import Append, Kernel
from glinfer.ir import Map, Primitive, Reduce
from glinfer_wgpu_gl._compile.kernels import (
    attention,
    convolutions,
    gemm,
    gemv,
    maps,
    products,
    recurrences,
    reductions,
    rows,
    scans,
    scattering,
    sorting,
    split_attention,
    suppression,
)
from glinfer_wgpu_gl._compile.kernels.tilings import AnySizeGemm, Gemm

#: The family of targets that the kernels are registered for.
FAMILY = "compute"


def _kernel(name: str, primitive: type[Primitive], priority: int = 0, **functions: Callable[..., Any]) -> Kernel:
    """A kernel whose functions are given the device's Target, and so can know nothing else of it."""
    given = {role: _on_target(function) for role, function in functions.items()}
    return Kernel(name, primitive, (FAMILY,), priority=priority, **given)


def _on_target(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda subject, device: function(subject, device.target_for(subject))


KERNELS = [
    _kernel("map", Map, build=maps.build),
    _kernel("reduce", Reduce, build=reductions.build),
    _kernel("reduce in two stages", Reduce, rewrite=reductions.in_two_stages, applies=reductions.is_long, priority=1),
    _kernel("matmul", T.MatMul, rewrite=products.rewrite),
    _kernel("gemm", Gemm, build=gemm.build),
    _kernel("gemm", AnySizeGemm, build=products.build_variants),
    _kernel("quantized gemv", gemv.QuantizedGemv, build=products.build_gemv),
    _kernel("convolution", T.Conv, rewrite=convolutions.rewrite),
    _kernel("softmax", T.Softmax, build=rows.build_softmax, applies=rows.fits),
    _kernel("norm", T.Norm, build=rows.build_norm, applies=rows.fits),
    _kernel("norm in passes", T.Norm, -1, rewrite=lambda tensor, _: rows.in_passes(tensor)),
    _kernel("attention", T.Attention, build=attention.build, applies=attention.fits),
    _kernel("attention in splits", T.Attention, 1, rewrite=split_attention.rewrite, applies=attention.is_split),
    _kernel("split attention", split_attention.SplitAttention, 2, build=split_attention.build),
    _kernel("merge splits", split_attention.MergedSplits, build=split_attention.build_merge),
    _kernel("recurrence", T.Recurrence, build=recurrences.build),
    _kernel("suppression", T.Suppression, build=suppression.build),
    _kernel("append", Append, build=maps.build_append),
    _kernel("scan in tiles", T.Scan, rewrite=scans.rewrite),
    _kernel("scan", scans.TiledScan, build=scans.build),
    _kernel("sort in tiles", T.Sort, rewrite=sorting.rewrite),
    _kernel("sort", sorting.SortTiles, build=sorting.build_tiles),
    _kernel("merge", sorting.MergeRuns, build=sorting.build_merge),
    _kernel("scatter", T.Scatter, rewrite=scattering.rewrite, applies=scattering.is_large),
    _kernel("segment reduce", scattering.SegmentReduce, build=scattering.build),
]
