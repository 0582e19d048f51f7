"""Values at planning time. Shape arithmetic is the operators' own lowering, evaluated over symbols."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import Array
from glinfer.ir.expr import ROUNDINGS
from glinfer.ir.float_sizes import Quotient, on_float_sizes
from glinfer.ir.graph import Depends, Input, Map, Reduce, Tensor
from glinfer.ir.interpret import Interpreter
from glinfer.ir.node import Expr, post_order, walk
from glinfer.ir.scalar_ops import compute
from glinfer.ir.sizes import NeedsRunError, Size, Sym, current, hint, maximum, minimum, product

#: Tensors up to this size are evaluated an element at a time, which keeps their symbols.
_SYMBOLIC_ELEMENTS = 64
#: Arithmetic on an integer input up to this size counts as arithmetic on shapes.
_SHAPE_LIKE_ELEMENTS = 16

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "min": minimum,
    "max": maximum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "cast": lambda size: size,
}


def known_values(root: Tensor) -> Array:
    """The elements of a tensor as an object array, in which an integer may be a symbolic size."""
    pending = post_order([root], lambda x: x.source.operands if x.known is None and x.depends else ())
    for tensor in pending:
        if tensor is not root and isinstance(tensor.source, Input) and not _is_shape_like(tensor):
            raise NeedsRunError
        if tensor.depends == Depends.DATA and tensor is not root and hint(tensor.size) > _SYMBOLIC_ELEMENTS:
            raise NeedsRunError
        if tensor.depends == Depends.DATA and not isinstance(tensor.source, Input | Map | Reduce):
            raise NeedsRunError  # it would keep no symbols, and so need a plan for each value of the data
    for tensor in pending:
        if tensor.known is None:
            tensor.known = _evaluate(tensor)
            if tensor._must_round and tensor.depends == Depends.DATA:  # its formula is rounded only after the passes
                wide = np.vectorize(lambda x: _plain(x, dtypes.FLOAT32), [dtypes.FLOAT32])(tensor.known)
                tensor.known = compute(ROUNDINGS[tensor.dtype], dtypes.FLOAT32, wide).astype(object)
    assert root.known is not None
    if dtypes.is_float(root.dtype) and root.known.size <= _SYMBOLIC_ELEMENTS:
        for index, value in np.ndenumerate(root.known):
            if isinstance(value, Quotient):
                root.known[index] = _plain(value, dtypes.compute_type(root.dtype)).item()
    return root.known


def known_array(tensor: Tensor) -> Array:
    """The elements of a tensor as a plain array. The plan is tied to any symbol among them."""
    if tensor.depends == Depends.NOTHING:
        return Interpreter().evaluate(tensor).astype(tensor.dtype, copy=False)
    return known_values(tensor).astype(dtypes.compute_type(tensor.dtype)).astype(tensor.dtype)


def _is_shape_like(tensor: Tensor) -> bool:
    most = {"i": _SHAPE_LIKE_ELEMENTS, "u": _SHAPE_LIKE_ELEMENTS, "b": 1}.get(tensor.dtype.kind, -1)  # a flag, no mask
    return isinstance(tensor.size, int) and tensor.size <= most


def _evaluate(tensor: Tensor) -> Array:
    source = tensor.source
    if isinstance(source, Input):
        return source.peek()
    work = tensor.size * (product(source.extents) if isinstance(source, Reduce) else 1)
    if not tensor.depends or not isinstance(source, Map | Reduce) or current(work) > _SYMBOLIC_ELEMENTS:
        interpreter = Interpreter()
        interpreter.arrays = {x: known_array(x) for x in source.operands if x.depends}
        return interpreter.of(tensor).astype(object)
    result = np.empty([int(n) for n in tensor.shape], object)
    order = walk(source.body)
    for index in np.ndindex(result.shape):
        if isinstance(source, Map):
            result[index] = _element(order, source.axes, index)
        else:
            inner = np.ndindex(*map(int, source.extents))
            items = [_element(order, source.axes + source.inner, index + i) for i in inner]
            combine = functools.partial(_operate, source.op, source.body.dtype, source.body.dtype)
            result[index] = functools.reduce(combine, items)
    return result


def _element(order: list[Expr], axes: tuple[Expr, ...], index: tuple[int, ...]) -> Any:
    values: dict[Expr, Any] = {axis.args[0]: i for axis, i in zip(axes, index, strict=True) if axis.args}
    for node in order:
        args = [values[arg] for arg in node.args]
        if node.op == "const":
            values[node] = node.value.item()
        elif node.op == "index":
            values[node] = sum(map(operator.mul, args, node.value[0]), node.value[1])
        elif node.op in ("index_div", "index_mod"):
            values[node] = args[0] // node.value if node.op == "index_div" else args[0] % node.value
        elif node.op == "load":
            known = node.value.known
            place = tuple(min(max(int(i), 0), n - 1) for i, n in zip(args, known.shape, strict=True))
            values[node] = known[place] if known.size else 0
        elif node.op == "where":
            values[node] = args[1] if args[0] else args[2]
        elif node.op != "variable":
            values[node] = _operate(node.op, node.dtype, node.args[0].dtype, *args)
    return values[order[-1]]


def _operate(op: str, dtype: dtypes.DType, operand_type: dtypes.DType, *args: Any) -> Any:
    if any(isinstance(arg, Sym | Quotient) for arg in args):
        result: Any = None
        if "f" in (dtype.kind, operand_type.kind):
            result = on_float_sizes(op, dtype, args)
        elif op == "cast" and dtype == dtypes.BOOL:
            return args[0] != 0
        elif op in _ON_SIZES:
            result = _ON_SIZES[op](*args)
        elif op in ("div", "rem", "mod") and args[1] > 0 and (op == "mod" or args[0] >= 0):
            result = args[0] // args[1] if op == "div" else args[0] % args[1]
        if result is not None and (dtype.kind == "f" or _fits(result, dtype)):
            return result
    return compute(op, dtype, *(_plain(arg, operand_type) for arg in args)).item()


def _fits(size: Size, dtype: dtypes.DType) -> bool:
    least, greatest = dtypes.integer_range(dtype)
    return least <= size <= greatest


def _plain(value: Any, dtype: dtypes.DType) -> Array:
    """A number, with the plan tied to any symbol in it."""
    return np.asarray(int(value) if isinstance(value, Sym) else value, dtype)
