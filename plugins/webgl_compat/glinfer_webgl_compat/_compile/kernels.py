"""The fragment kernel set."""

import functools
from collections.abc import Callable

from glinfer import tensor as T
from glinfer.backend import Kernel, Step
from glinfer.ir import Map, Reduce
from glinfer_webgl_compat._compile import generic, products, tiles
from glinfer_webgl_compat._compile.assembly import Assembly

_BACKENDS = ("webgl1", "webgl2", "gl33")


def _builder(emit: Callable[[Step, Assembly], None]) -> Callable[[Step, object], Callable[[Assembly], None]]:
    """What a step builds is a function that adds its draws to an assembly."""
    return lambda step, device: functools.partial(emit, step)


KERNELS = (
    Kernel("fragment map", Map, _BACKENDS, build=_builder(generic.emit_map)),
    Kernel("fragment reduce", Reduce, _BACKENDS, build=_builder(generic.emit_reduce)),
    Kernel("split reduce", Reduce, _BACKENDS, rewrite=generic.split_reduction, applies=generic.is_too_long, priority=1),
    Kernel("quad product", products.QuadProduct, _BACKENDS, build=_builder(tiles.emit_product)),
    Kernel("packed conv", T.Conv, _BACKENDS, rewrite=products.pack_conv, applies=products.suits),
    Kernel("packed matmul", T.MatMul, _BACKENDS, rewrite=products.pack_matmul, applies=products.suits),
    Kernel(
        "byte matmul", T.MatMul, _BACKENDS, rewrite=products.multiply_in_floats, applies=products.is_exact_in_floats
    ),
    Kernel(
        "split batch",
        T.MatMul,
        _BACKENDS,
        rewrite=products.split_batch,
        applies=products.has_too_many_matrices,
        priority=1,
    ),
)
