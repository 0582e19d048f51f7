"""Counts: sizes that depend on data, such as how many boxes NonMaxSuppression keeps. Only the device knows them."""

import functools
from collections.abc import Callable, Hashable
from operator import add, mul
from typing import NamedTuple

from glinfer import ir
from glinfer import tensor as T
from glinfer.ir import Expr, Guards, Size, Sym, Tensor
from glinfer.ir.sizes import CountNeededError, is_counted
from glinfer.program import Formula

#: The most elements that a padded tensor may compute. With more, waiting for the count is likely to be faster.
_MOST_WORK = 1 << 20
#: Where the bound is a symbol: the most elements for each of the bound's, and the largest bound.
_MOST_WIDTH, _LARGEST_BOUND = 16, 1 << 18
_ON_INDICES = {"+": "add", "*": "mul", "min": "min", "max": "max"}
_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "+": add, "*": mul, "//": ir.quotient_or_zero, "min": ir.minimum, "max": ir.maximum,
}  # fmt: skip
_Span = tuple[Size, Size]


class _Count(NamedTuple):
    value: Tensor
    bound: Size


class Counts:
    """The counts of one plan, and the sizes that are made of them."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._counts: list[_Count] = []
        self._symbols: dict[Hashable, Sym] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def symbol(self, value: Tensor, bound: Size, key: Hashable) -> Sym:
        """The size that an int32 scalar holds, which is at most `bound`. Counts with one key are one symbol."""
        if key not in self._symbols:
            room = self.room(bound)
            clipped = T.map([], lambda: T.clip(ir.as_index(value[()]), 0, room))  # which gives indices their ranges
            self._symbols[key] = self._guards._count(len(self._counts), bound)
            self._counts.append(_Count(clipped, room))
        return self._symbols[key]

    def value(self, size: Size) -> Expr:
        """A size as an index that loads the counts."""
        return self._evaluated(ir.formulas([size])[0]) if is_counted(size) else ir.as_index(size)

    def room(self, size: Size) -> Size:
        """A bound on a size that holds for all counts."""
        return self._span(ir.formulas([size])[0])[1] if is_counted(size) else size

    def is_cheap(self, work: Size) -> bool:
        """Whether to compute so many elements, and not wait for a count.

        A guard is only ever on a count's bound, so that growing sizes cost one new plan, and not one for each node.
        """
        if ir.upper_bound(work) <= _MOST_WORK:
            return True
        bounds = (count.bound for count in self._counts if ir.lower_bound(_MOST_WIDTH * count.bound - work) >= 0)
        return ir.hint(work) <= _MOST_WORK and any(bound <= _LARGEST_BOUND for bound in bounds)

    def _evaluated(self, formula: Formula) -> Expr:
        if isinstance(formula, int):
            return ir.as_index(formula)
        operator, *operands = formula
        if operator == "count":
            return ir.as_index(self._counts[operands[0]].value[()])
        if operator == "symbol":
            return ir.as_index(self._guards.symbols[operands[0]])
        values = list(map(self._evaluated, operands))
        if operator in _ON_INDICES:
            return functools.reduce(functools.partial(ir.apply, _ON_INDICES[operator]), values)
        return quotient(*values) if operator == "//" else ir.as_index(values[0] <= values[1])

    def _span(self, formula: Formula) -> _Span:
        """A lower and an upper bound that hold for all counts."""
        if isinstance(formula, int):
            return formula, formula
        operator, *operands = formula
        if operator == "count":
            return 0, self._counts[operands[0]].bound
        if operator == "symbol":
            return self._guards.symbols[operands[0]], self._guards.symbols[operands[0]]
        return functools.reduce(functools.partial(_joint_span, operator), map(self._span, operands))


def quotient(a: Expr, b: Expr) -> Expr:
    """a // b, for a b that is never negative. Where it is 0, the result means nothing."""
    return ir.as_index(a // T.maximum(b, 1))


def _joint_span(operator: str, a: _Span, b: _Span) -> _Span:
    a_is_fixed, b_is_fixed = ir.same_size(*a), ir.same_size(*b)
    if operator == "<=":
        return 0, 1
    if operator == "min" and isinstance(a[1], Sym) and isinstance(b[1], Sym) and a_is_fixed != b_is_fixed:
        # The counted side's bound is looser than the minimum of both, but `is_cheap` can compare it.
        return ir.minimum(a[0], b[0]), (b if a_is_fixed else a)[1]
    if operator == "*" and ir.upper_bound(a[1]) < 0 <= ir.lower_bound(b[0]):
        return a[0] * b[1], a[1] * b[0]
    if operator == "*" and not (a_is_fixed and b_is_fixed) and min(map(ir.lower_bound, (a[0], b[0]))) < 0:
        raise CountNeededError
    if operator == "//" and not b_is_fixed:
        return ir.minimum(a[0], 0), ir.maximum(a[1], 0)
    return _ON_SIZES[operator](a[0], b[0]), _ON_SIZES[operator](a[1], b[1])
