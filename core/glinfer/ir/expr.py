"""Building expressions: type rules, constant folding, and narrowing where a range is proven."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glinfer import dtypes
from glinfer.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from glinfer.errors import UnsupportedError
from glinfer.ir import index as ix
from glinfer.ir.node import Expr, intern, post_order, remembered, walk
from glinfer.ir.scalar_ops import FLOAT_FUNCTIONS, PREDICATES, compute
from glinfer.ir.sizes import EXACT_EVERYWHERE, Size, Sym, known_factor, lower_bound, same_size, upper_bound

_OPERANDS = (Expr, Sym, int, float, np.generic, np.ndarray)
_NARROWABLE = frozenset(
    {"add", "sub", "mul", "neg", "abs", "div", "rem", "mod", "min", "max", "lt", "le", "eq", "where"}
)
#: The half floats, and the operation that rounds to each.
ROUNDINGS = {dtypes.FLOAT16: "round_float16", dtypes.BFLOAT16: "round_bfloat16"}


def const(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        scalar = np.asarray(value).astype(dtype)[()]
    return intern("const", dtype, (), scalar, scalar.tobytes(), lambda: (int(scalar), int(scalar)))


def placeholder(name: str, dtype: DType) -> Expr:
    """A value that the code around the expression holds in a variable."""
    return intern("variable", dtype, (), name, name)


def as_expr(value: Any, dtype: DType | None = None) -> Expr:
    """An expression for a number or a size. With no `dtype`, an int is an index and a float is float32."""
    if isinstance(value, Expr):
        return value if dtype is None else cast(value, dtype)
    if isinstance(value, Sym):
        return cast(ix.linear([], value), dtype or INT32)
    if dtype is not None:
        return const(value, dtypes.compute_type(dtype))
    if isinstance(value, np.generic | np.ndarray):
        return const(value, dtypes.compute_type(value.dtype))
    if isinstance(value, bool | float):
        return const(value, BOOL if isinstance(value, bool) else FLOAT32)
    return ix.linear([], value) if abs(value) < 2**31 else const(value, INT64)


def as_index(value: Any) -> Expr:
    """An integer expression or a size, as an index. The value must fit in 32 bits."""
    if not isinstance(value, Expr):
        return ix.linear([], value if isinstance(value, Sym) else value.__index__())
    if value.dtype.kind == "f":
        raise TypeError("an index must be an integer: cast it first")
    return value if value.op == "index" else ix.linear([(cast(value, INT32), 1)])


def cast(x: Expr, dtype: DType) -> Expr:
    """Convert as ONNX does: floats truncate, integers wrap, and float16 and bfloat16 round."""
    if dtype in ROUNDINGS:
        return apply(ROUNDINGS[dtype], cast(x, FLOAT32))
    if dtype != dtypes.compute_type(dtype) or dtype.kind not in "biuf":
        raise UnsupportedError(f"there is no cast to {dtype} in an expression")
    if x.dtype == dtype:
        return x
    if (number := _number(x)) is not None:
        return const(number, dtype)
    if x.op == "cast" and x.dtype.kind in "iu" and x.args[0].dtype.kind != "f" and _fits(x.args[0], x.dtype):
        return cast(x.args[0], dtype)
    keeps_value = x.dtype.kind != "f" and dtype.kind != "f" and _fits(x, dtype)
    return intern("cast", dtype, (x,), bounds=lambda: (x.low, x.high) if keeps_value else None)


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same width."""
    if x.dtype.itemsize != dtype.itemsize or dtype != dtypes.compute_type(dtype):
        raise UnsupportedError(f"there is no bit cast from {x.dtype} to {dtype} in an expression")
    if x.op == "const":
        return const(compute("bitcast", dtype, x.value), dtype)
    return x if x.dtype == dtype else intern("bitcast", dtype, (x,))


def apply(op: str, *operands: Any) -> Expr:
    """One of `SCALAR_OPS`, or "floordiv". Numbers and indices take the type of the other operand."""
    for operand in operands:
        if not isinstance(operand, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
    condition = (as_expr(operands[0], BOOL),) if op == "where" else ()
    args = _unify(op, operands[len(condition) :])
    if condition and condition[0].op == "const":
        return args[0] if condition[0].value else args[1]
    if all(arg.op == "index" for arg in args) and (result := _index_op(op, condition, args)) is not None:
        return result
    if op == "floordiv":
        a, b = args
        return apply("floor", a / b) if a.dtype.kind == "f" else (a - a % b) / b
    dtype = BOOL if op in PREDICATES else args[0].dtype
    numbers = [_number(arg) for arg in args]
    if not condition and all(number is not None for number in numbers):
        return const(compute(op, dtype, *numbers), dtype)
    if (result := _simplified(op, args, numbers)) is not None:
        return result
    bounds = _bounds(op, args) if args[0].dtype.kind in "iu" and op not in PREDICATES else None
    narrowable = args[0].dtype == INT64 and op in _NARROWABLE and all(_fits(arg, INT32) for arg in args)
    if narrowable and (op in PREDICATES or (bounds is not None and _suits_an_index(op, bounds))):
        return cast(apply(op, *condition, *map(as_index, args)), dtype)
    fits = bounds is not None and _range_fits(bounds, dtype)
    return intern(op, dtype, (*condition, *args), bounds=lambda: bounds if fits else None)


Expr.builder = staticmethod(apply)


def load(tensor: Any, indices: Sequence[Expr]) -> Expr:
    """An element of a tensor. Out of range it is some value of the type, and never other memory."""
    dtype = dtypes.compute_type(tensor.dtype)
    return intern("load", dtype, tuple(indices), tensor, id(tensor), lambda: tensor.bounds)


def transform(root: Expr, replace: Callable[[Expr, tuple[Expr, ...]], Expr | None]) -> Expr:
    """Rebuild bottom-up. `replace(node, new_args)` gives a node's stand-in, or None to keep it."""
    built: dict[Expr, Expr] = {}
    for node in walk(root):
        args = tuple(map(built.__getitem__, node.args))
        result = replace(node, args)
        if result is None:
            result = node if all(map(operator.is_, args, node.args)) else _rebuild(node, args)
        built[node] = result
    return built[root]


def substitute(root: Expr, old: Sequence[Expr], new: Sequence[Expr]) -> Expr:
    """Put `new` in the place of the variables `old`, all at once."""
    mapping: Mapping[Expr, Expr] = {
        (a.args[0] if a.op == "index" else a): b
        for a, b in zip(old, new, strict=True)
        if a is not b and (a.args or a.op != "index")
    }
    return transform(root, lambda node, _: mapping.get(node)) if mapping else root


def loads(root: Expr) -> list[Expr]:
    return [node for node in post_order([root], lambda n: [arg for arg in n.args if arg.reads]) if node.op == "load"]


@remembered
def _rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    if node.op == "index":
        return ix.recombine(ix.linear(zip(args, node.value[0], strict=True), node.value[1]))
    if node.op in ("index_div", "index_mod"):
        return ix.divide(args[0], node.value)[node.op == "index_mod"]
    if node.op == "load":
        element: Expr = node.value[args]
        return element
    if node.op in ("cast", "bitcast"):
        return (cast if node.op == "cast" else bitcast)(args[0], node.dtype)
    return apply(node.op, *args)


def _number(x: Expr) -> Any:
    if x.op == "const":
        return x.value
    size = ix.fixed_value(x)
    return np.int32(size) if isinstance(size, int) and abs(size) < 2**31 else None


def _range_fits(bounds: tuple[Size, Size], dtype: DType) -> bool:
    least, greatest = dtypes.integer_range(dtype)
    return lower_bound(bounds[0]) >= least and upper_bound(bounds[1]) <= greatest


def _suits_an_index(op: str, bounds: tuple[Size, Size]) -> bool:
    """Whether a model's arithmetic may become an index's, which no device watches for results that it would round."""
    if op in ("div", "rem"):  # they make nothing larger, and are slow in 64 bits
        return _range_fits(bounds, INT32)
    exact = next((end._guards._exact_indices for end in bounds if isinstance(end, Sym)), EXACT_EVERYWHERE)
    return max(-lower_bound(bounds[0]), upper_bound(bounds[1])) < exact


def _fits(x: Expr, dtype: DType) -> bool:
    return (x.op == "index" and dtype in (INT32, INT64)) or _range_fits((x.low, x.high), dtype)


def _unify(op: str, operands: Sequence[Any]) -> tuple[Expr, ...]:
    typed = {x.dtype for x in operands if isinstance(x, Expr) and x.op != "index"}
    if len(typed) > 1:
        raise TypeError(f"{op} takes one type, not {' and '.join(sorted(map(str, typed)))}")
    dtype = typed.pop() if typed else None
    if op in FLOAT_FUNCTIONS or any(isinstance(x, float | np.floating) for x in operands):
        if dtype is not None and dtype.kind != "f":
            raise TypeError(f"{op} mixes {dtype} with floats: cast it first")
        dtype = dtype or FLOAT32
    if dtype is None:
        plain = [x.item() if isinstance(x, np.generic | np.ndarray) else x for x in operands]
        args = tuple(map(as_expr, plain))
        return args if len({arg.dtype for arg in args}) == 1 else tuple(cast(arg, INT64) for arg in args)
    return tuple(as_expr(x, dtype) for x in operands)


def _index_op(op: str, condition: tuple[Expr, ...], args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    size = ix.fixed_value(b)
    if op in ("add", "sub"):
        return ix.linear([(a, 1), (b, 1 if op == "add" else -1)])
    if op == "neg":
        return ix.linear([(a, -1)])
    if op == "mul" and size is not None:
        return ix.linear([(a, size)])
    if op == "mul" and (scale := ix.fixed_value(a)) is not None:
        return ix.linear([(b, scale)])
    rounds_down = op in ("floordiv", "mod") or (op in ("div", "rem") and lower_bound(a.low) >= 0)
    if rounds_down and size is not None and size > 0:
        return ix.divide(a, size)[op in ("mod", "rem")]
    if op in ("lt", "le"):
        return _is_negative(ix.linear([(a, 1), (b, -1)], -(op == "le")))
    if op in ("min", "max", "eq"):
        difference = ix.linear([(a, 1), (b, -1)])
        least, greatest = lower_bound(difference.low), -lower_bound(-difference.high)
        if op == "eq":
            decided = least > 0 or greatest < 0 or least == greatest
            return const(least == greatest == 0, BOOL) if decided else None
        if least >= 0 or greatest <= 0:
            return a if (least >= 0) == (op == "max") else b
    if op in ("min", "max", "abs", "where", "mul"):
        same = op == "where" and a is b
        return a if same else as_index(intern(op, INT32, (*condition, *args), bounds=lambda: _bounds(op, args)))
    return None


def _is_negative(index: Expr) -> Expr:
    if lower_bound(index.low) >= 0 or lower_bound(-index.high) > 0:
        return const(lower_bound(index.low) < 0, BOOL)
    # Without the common factor, the four lanes of a vector share one comparison.
    common = math.gcd(*map(known_factor, index.value[0]))
    if common > 1:
        index = ix.linear([(term, factor // common) for term, factor in ix.terms_of(index)], index.value[1] // common)
    return intern("lt", BOOL, (ix.linear(ix.terms_of(index)), ix.linear([], -index.value[1])))


def _simplified(op: str, args: tuple[Expr, ...], numbers: list[Any]) -> Expr | None:
    a, b = args[0], args[-1]
    if op == "where":
        return a if a is b else None
    if op == "not" and a.op == "not":
        return a.args[0]
    if a.dtype == BOOL and op in ("and", "or", "min", "max"):
        for number, other in zip(numbers, (b, a), strict=True):
            if number is not None:
                return other if bool(number) == (op in ("and", "min")) else const(number, BOOL)
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(op)
    if neutral is not None and numbers[1] == neutral:
        return a
    if op in ("add", "mul") and numbers[0] == neutral:
        return b
    if op == "pow" and numbers[1] in (2, 3):
        return a * a if numbers[1] == 2 else a * a * a
    if op in ROUNDINGS.values() and a.op == op:
        return a
    if op in ("lt", "le") and a.dtype.kind in "iu":
        slack = op == "lt"
        if lower_bound(b.low - a.high) >= slack or lower_bound(a.low - b.high) > -slack:
            return const(lower_bound(b.low - a.high) >= slack, BOOL)
    return None


def _least(a: Size, b: Size) -> Size:
    if lower_bound(b - a) >= 0:
        return a
    return b if lower_bound(a - b) >= 0 else min(lower_bound(a), lower_bound(b))


def _bounds(op: str, args: tuple[Expr, ...]) -> tuple[Size, Size] | None:
    a, b = args[0], args[-1]
    if op in ("add", "sub"):
        return (a.low + b.low, a.high + b.high) if op == "add" else (a.low - b.high, a.high - b.low)
    if op == "neg":
        return -a.high, -a.low
    if op == "min":
        return _least(a.low, b.low), a.high if lower_bound(b.high - a.high) >= 0 else b.high
    if op == "max":
        return a.low if lower_bound(a.low - b.low) >= 0 else b.low, -_least(-a.high, -b.high)
    if op == "where":
        return _least(a.low, b.low), -_least(-a.high, -b.high)
    low, high = lower_bound(a.low), upper_bound(a.high)
    other_low, other_high = lower_bound(b.low), upper_bound(b.high)
    if op == "mul":
        corners = [x * y for x in (low, high) for y in (other_low, other_high)]
        return min(corners), max(corners)
    if op == "abs":
        return 0, max(-low, high)
    if op in ("div", "rem") and other_low > 0:
        return min(low, 0), max(high, 0)
    if op == "mod" and other_low > 0:
        return 0, b.high - 1
    if op == "and" and other_low >= 0 and same_size(b.low, b.high):
        return 0, other_high
    return None
