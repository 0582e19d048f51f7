"""The fragment kernel set."""

import functools
from collections.abc import Callable

from glinfer import tensor as T
from glinfer.backend import Kernel, Step
from glinfer.ir import Map, Primitive, Reduce, Tensor
from glinfer_webgl_compat._compile import generic, products, tiles
from glinfer_webgl_compat._compile.builder import ProgramBuilder
from glinfer_webgl_compat._compile.storage import StoragePolicy

#: The family of targets that the kernels are registered for.
FAMILY = "fragment"


def _emitter(name: str, primitive: type[Primitive], emit: Callable[[Step, ProgramBuilder], None]) -> Kernel:
    """A kernel that builds a function, which adds the step's draws to a ProgramBuilder."""
    return Kernel(name, primitive, (FAMILY,), build=lambda step, _: functools.partial(emit, step))


def _rewriter(
    name: str,
    primitive: type[Primitive],
    rewrite: Callable[[Tensor, StoragePolicy], Tensor],
    applies: Callable[[Tensor, StoragePolicy], bool],
    priority: int = 0,
) -> Kernel:
    """A kernel whose functions are given the device's storage policy, and so can know nothing else of it."""
    return Kernel(
        name,
        primitive,
        (FAMILY,),
        rewrite=lambda tensor, device: rewrite(tensor, device.policy),
        applies=lambda tensor, device: applies(tensor, device.policy),
        priority=priority,
    )


KERNELS = (
    _emitter("fragment map", Map, generic.emit_map),
    _emitter("fragment reduce", Reduce, generic.emit_reduce),
    _rewriter("split reduce", Reduce, generic.split_reduction, generic.is_too_long, priority=1),
    _emitter("quad product", products.QuadProduct, tiles.emit_product),
    _rewriter("packed conv", T.Conv, products.pack_conv, products.suits),
    _rewriter("packed matmul", T.MatMul, products.pack_matmul, products.suits),
    _rewriter("byte matmul", T.MatMul, products.multiply_in_floats, products.is_exact_in_floats),
    _rewriter("split batch", T.MatMul, products.split_batch, products.has_too_many_matrices, priority=1),
)
