"""Which kernel serves which primitive. What has none here runs as its plain expansion."""

from functools import partial

from glinfer import tensor as T
from glinfer.backend import Kernel
from glinfer.ir import Map, Reduce
from glinfer_wgpu_gl._kernels import attention, convolutions, maps, products, reductions, rows, tiled
from glinfer_wgpu_gl._kernels.tilings import Tiled

_kernel = partial(Kernel, backends=("gl", "wgpu"))

KERNELS = [
    _kernel("map", Map, build=maps.build),
    _kernel("reduce", Reduce, build=reductions.build),
    _kernel("reduce in two stages", Reduce, rewrite=reductions.in_two_stages, applies=reductions.is_long, priority=1),
    _kernel("product", T.MatMul, rewrite=products.rewrite),
    _kernel("tiled product", Tiled, build=tiled.build),
    _kernel("convolution", T.Conv, rewrite=convolutions.rewrite),
    _kernel("softmax", T.Softmax, build=rows.build_softmax, applies=rows.fits),
    _kernel("norm", T.Norm, build=rows.build_norm, applies=rows.fits),
    _kernel("attention", T.Attention, build=attention.build, applies=attention.fits),
]
