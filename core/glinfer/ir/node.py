"""The node of the expression IR: immutable, typed, and shared wherever it is equal."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Self, TypeVar, cast

from glinfer.dtypes import DType, integer_range
from glinfer.ir.sizes import Size, Sym


class Arithmetic:
    """Python's operators, as the operations of `scalar_ops`. `//` and `%` round down, as in Python."""

    __slots__ = ()
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def _apply(self, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise TypeError("this value is not known while planning: use T.where, or & | ~ for logic")

    def __neg__(self) -> Self:
        return self._apply("neg", self)

    def __abs__(self) -> Self:
        return self._apply("abs", self)

    def __invert__(self) -> Self:
        return self._apply("not", self)

    def __add__(self, other: Any) -> Self:
        return self._apply("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self._apply("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self._apply("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._apply("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply("div", other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self._apply("floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Self:
        return self._apply("floordiv", other, self)

    def __mod__(self, other: Any) -> Self:
        return self._apply("mod", self, other)

    def __rmod__(self, other: Any) -> Self:
        return self._apply("mod", other, self)

    def __pow__(self, other: Any) -> Self:
        return self._apply("pow", self, other)

    def __rpow__(self, other: Any) -> Self:
        return self._apply("pow", other, self)

    def __and__(self, other: Any) -> Self:
        return self._apply("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self._apply("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self._apply("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Any) -> Self:
        return self._apply("shl", self, other)

    def __rlshift__(self, other: Any) -> Self:
        return self._apply("shl", other, self)

    def __rshift__(self, other: Any) -> Self:
        return self._apply("shr", self, other)

    def __lt__(self, other: Any) -> Self:
        return self._apply("lt", self, other)

    def __le__(self, other: Any) -> Self:
        return self._apply("le", self, other)

    def __gt__(self, other: Any) -> Self:
        return self._apply("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self._apply("le", other, self)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self._apply("eq", self, other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return ~self._apply("eq", self, other)


class Expr(Arithmetic):
    """One scalar. Equal expressions are one object, so compare them with `is`.

    | `op`                      | `args`      | `value`                    |
    |---------------------------|-------------|----------------------------|
    | const                     |             | a NumPy scalar             |
    | variable                  |             | its name                   |
    | load                      | the indices | the tensor                 |
    | index (a linear sum)      | the terms   | (their factors, an offset) |
    | index_div, index_mod      | an index    | a positive size            |
    | cast, bitcast, SCALAR_OPS | operands    |                            |

    An integer or a bool lies in `low..high`, which may be symbolic.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "depth",
        "divisions",
        "dtype",
        "high",
        "low",
        "op",
        "reads",
        "serial",
        "symbolic",
        "value",
    )
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    low: Size
    high: Size
    symbolic: bool
    reads: bool  # whether it holds a load
    depth: int
    divisions: int  # in an index, written out as a tree
    serial: int

    builder: ClassVar[Callable[..., Any]]

    def _apply(self, op: str, *operands: Any) -> Self:
        result: Self = Expr.builder(op, *operands)
        return result

    def __repr__(self) -> str:
        if self.depth > 6:
            return f"{self.op}(...)"
        parts = [*([] if self.value is None else [str(self.value)]), *map(repr, self.args)]
        return parts[0] if self.op in ("const", "variable") else f"{self.op}({', '.join(parts)})"


_shared: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_serials = iter(range(2**62))


def intern(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    value: Any = None,
    key: Hashable = None,
    bounds: Callable[[], tuple[Size, Size] | None] | None = None,
    symbolic: bool = False,
) -> Expr:
    """The one node with these fields. `key` stands for `value`, which may not be hashable."""
    identity = (op, dtype, key, *[arg.serial for arg in args])
    node = _shared.get(identity)
    if node is None:
        node = Expr()
        node.op, node.dtype, node.args, node.value, node.serial = op, dtype, args, value, next(_serials)
        node.symbolic, node.reads, node.depth = symbolic, op == "load", 1
        for arg in args:
            node.symbolic |= arg.symbolic
            node.reads |= arg.reads
            node.depth = max(node.depth, arg.depth + 1)
        node.low = node.high = node.divisions = 0
        if op in ("index", "index_div", "index_mod"):
            node.divisions = (op != "index") + sum(arg.divisions for arg in args)
        if dtype.kind in "iub":
            node.low, node.high = (bounds and bounds()) or integer_range(dtype)
        node = _shared.setdefault(identity, node)
    return node


_Function = TypeVar("_Function", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = []


def forget_remembered() -> None:
    """Empty the caches of `remembered`. A symbolic index is cached too, and holds its plan's guards."""
    for clear in _clearers:
        clear()


def remembered(function: _Function) -> _Function:
    """Cache a pure function of expressions, sizes and tuples of them, since layers repeat their index arithmetic.

    Calls with loads are left out, since they would keep weights alive, and so are those with a symbolic size, which
    cannot be a key.
    """
    cached = functools.lru_cache(8192)(function)
    _clearers.append(cached.cache_clear)

    def is_plain(values: tuple[Any, ...]) -> bool:
        for value in values:
            kind = type(value)
            if kind is Sym or (kind is Expr and value.reads) or (kind is tuple and not is_plain(value)):
                return False
        return True

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return cached(*args) if is_plain(args) else function(*args)

    return cast(_Function, call)


_Node = TypeVar("_Node", bound=Hashable)


def post_order(roots: Iterable[_Node], children: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """All that the roots reach, each once and after its children, with no recursion."""
    order: list[_Node] = []
    seen: set[_Node] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def walk(*roots: Expr) -> list[Expr]:
    """Every node of the expressions, operands first."""
    return post_order(roots, lambda node: node.args)
