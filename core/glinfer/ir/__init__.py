"""The intermediate representation, for those who write kernels and passes. Its submodules are private."""

from glinfer.ir.expr import apply, as_expr, as_index, cast, const, load, loads, placeholder, substitute, transform
from glinfer.ir.graph import (
    Constant,
    Depends,
    Input,
    Map,
    Primitive,
    Reduce,
    ReduceOp,
    Tensor,
    Values,
    identity_of,
    topological,
)
from glinfer.ir.index import divide, fixed_value, flatten, linear, terms_of, unflatten, variable, variables, within
from glinfer.ir.known import known_array
from glinfer.ir.node import Expr, post_order, walk
from glinfer.ir.sizes import (
    Guards,
    Shape,
    Size,
    Sym,
    ceil_div,
    formulas,
    hint,
    known_factor,
    lower_bound,
    product,
    same_shape,
    same_size,
    size_key,
    strides_of,
    upper_bound,
)

__all__ = [
    "Constant", "Depends", "Expr", "Guards", "Input", "Map", "Primitive", "Reduce", "ReduceOp", "Shape", "Size", "Sym",
    "Tensor", "Values", "apply", "as_expr", "as_index", "cast", "ceil_div", "const", "divide", "fixed_value", "flatten",
    "formulas", "hint", "identity_of", "known_array", "known_factor", "linear", "load", "loads", "lower_bound",
    "placeholder", "post_order", "product", "same_shape", "same_size", "size_key", "strides_of", "substitute",
    "terms_of", "topological", "transform", "unflatten", "upper_bound", "variable", "variables", "walk",
    "within",
]  # fmt: skip
