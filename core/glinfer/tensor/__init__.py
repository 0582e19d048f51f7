"""What operators are written with: `from glinfer import tensor as T`. Its submodules are private."""

from glinfer.ir.graph import Tensor, broadcast_load, broadcast_shape, constant, elementwise
from glinfer.ir.graph import map_ as map
from glinfer.ir.graph import reduce_ as reduce
from glinfer.ir.node import Expr
from glinfer.ir.sizes import Shape, Size, ceil_div, product
from glinfer.tensor.math import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    bitcast,
    cast,
    ceil,
    clip,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    fmod,
    isinf,
    isnan,
    log,
    log1p,
    maximum,
    mean,
    minimum,
    reduce_axes,
    round_even,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    where,
)
from glinfer.tensor.planning import Int, Ints, Known
from glinfer.tensor.products import Conv, MatMul, conv, matmul
from glinfer.tensor.rows import Attention, Norm, Softmax, along, attention, normalize, softmax
from glinfer.tensor.scans import Scan, scan
from glinfer.tensor.scattering import Scatter, scatter
from glinfer.tensor.sorting import Sort, argsort
from glinfer.tensor.views import (
    axis_of,
    broadcast_to,
    concat,
    from_sizes,
    full,
    load_or,
    move_axis,
    narrow,
    positions,
    replaced,
    reshape,
    stored,
    transpose,
)

__all__ = [
    "Attention", "Conv", "Expr", "Int", "Ints", "Known", "MatMul", "Norm", "Scan", "Scatter", "Shape", "Size",
    "Softmax", "Sort", "Tensor", "acos", "acosh", "along", "argsort", "asin", "asinh", "atan", "atanh", "attention",
    "axis_of", "bitcast", "broadcast_load", "broadcast_shape", "broadcast_to", "cast", "ceil", "ceil_div", "clip",
    "concat", "constant", "conv", "cos", "cosh", "elementwise", "erf", "exp", "expm1", "floor", "fmod", "from_sizes",
    "full", "isinf", "isnan", "load_or", "log", "log1p", "map", "matmul", "maximum", "mean", "minimum", "move_axis",
    "narrow", "normalize", "positions", "product", "reduce", "reduce_axes", "replaced", "reshape", "round_even", "scan",
    "scatter", "sigmoid", "sin", "sinh", "softmax", "sqrt", "stored", "tan", "tanh", "transpose", "trunc", "where",
]  # fmt: skip
