"""Patterns that are written as arithmetic, and match an element however many Maps its arithmetic is spread over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from glinfer import ir
from glinfer._passes.graphs import aliases, opened
from glinfer.ir import Expr, Reduce, ReduceOp
from glinfer.ir.node import Arithmetic

#: The expression that each name in a pattern stands for.
Match = Mapping[str, Expr]

_COMMUTATIVE = ("add", "mul", "min", "max")


@dataclass(frozen=True, eq=False)
class Pattern(Arithmetic):
    """A scalar operation on other patterns, or one of the kinds that the functions below make."""

    op: str
    args: tuple[Pattern, ...] = ()
    name: str = ""
    value: Any = None

    def _apply(self, op: str, *operands: Any) -> Pattern:
        return call(op, *operands)


def call(op: str, *operands: Pattern | float) -> Pattern:
    return Pattern(op, tuple(x if isinstance(x, Pattern) else Pattern("literal", value=x) for x in operands))


def anything(name: str) -> Pattern:
    """Any expression, and the same one wherever the name recurs."""
    return Pattern("anything", name=name)


def number(name: str) -> Pattern:
    return Pattern("number", name=name)


def either(*choices: Pattern) -> Pattern:
    return Pattern("either", choices)


def element_of(primitive: type, name: str) -> Pattern:
    """An element of a primitive's result. The name stands for its load."""
    return Pattern("element", name=name, value=primitive)


def reduced(op: ReduceOp, name: str, term: Pattern) -> Pattern:
    """An element of a Reduce whose terms match `term`. The name stands for its load."""
    return Pattern("reduced", (term,), name, op)


def mean(name: str, term: Pattern) -> Pattern:
    """As `reduced`, for a sum that is divided by the number of its terms."""
    total, count = reduced("add", name, term), anything(f"{name} count")
    return Pattern("mean", (either(total / count, total * number(f"{name} weight")),), name)


def inner_axes(reduction: Reduce) -> tuple[Expr, ...]:
    """The variables that a matched term runs over."""
    return ir.variables(reduction.extents, "r")


class Matcher:
    """Matches patterns, and remembers the Maps that it has looked into. Recursion follows the pattern only."""

    def __init__(self) -> None:
        self._definitions: dict[Expr, Expr] = {}

    def first(self, pattern: Pattern, expr: Expr) -> Match | None:
        return next(self.all(pattern, expr, {}), None)

    def all(self, pattern: Pattern, expr: Expr, found: Match) -> Iterator[Match]:
        """Each way in which an expression matches, given the names `found` so far."""
        if pattern.op == "either":
            for choice in pattern.args:
                yield from self.all(choice, expr, found)
        elif pattern.op == "anything":
            yield from _bind(pattern.name, expr, found)
        elif pattern.op == "mean":
            yield from (m for m in self.all(pattern.args[0], expr, found) if self._is_mean(pattern.name, m))
        else:
            yield from self._match_definition(pattern, self.definition(expr), found)

    def definition(self, expr: Expr) -> Expr:
        """The operation that computes an element, behind any views."""
        if expr not in self._definitions:
            behind: Expr | None = expr
            while behind is not None:
                self._definitions[expr] = behind
                behind = opened(behind)
        return self._definitions[expr]

    def _match_definition(self, pattern: Pattern, expr: Expr, found: Match) -> Iterator[Match]:
        source = expr.value.source if expr.op == "load" else None
        if pattern.op == "literal":
            if expr.op == "const" and expr.value == pattern.value:
                yield found
        elif pattern.op == "number":
            if expr.op == "const":
                yield from _bind(pattern.name, expr, found)
        elif pattern.op == "element":
            if isinstance(source, pattern.value):
                yield from _bind(pattern.name, expr, found)
        elif pattern.op == "reduced":
            if isinstance(source, Reduce) and source.op == pattern.value:
                term = ir.substitute(source.body, source.axes + source.inner, expr.args + inner_axes(source))
                for bound in _bind(pattern.name, expr, found):
                    yield from self.all(pattern.args[0], term, bound)
        elif pattern.op == expr.op:
            yield from self._match_each(pattern.args, expr.args, found)
            if expr.op in _COMMUTATIVE and expr.args[0] is not expr.args[1]:
                yield from self._match_each(pattern.args, expr.args[::-1], found)

    def _match_each(self, patterns: tuple[Pattern, ...], exprs: tuple[Expr, ...], found: Match) -> Iterator[Match]:
        if not patterns:
            yield found
            return
        for bound in self.all(patterns[0], exprs[0], found):
            yield from self._match_each(patterns[1:], exprs[1:], bound)

    def _is_mean(self, name: str, found: Match) -> bool:
        total = found[name]
        count = ir.product(total.value.source.extents)
        divisor, weight = found.get(f"{name} count"), found.get(f"{name} weight")
        if total.dtype.kind != "f":
            return False
        if divisor is not None and self.definition(divisor) is not ir.as_expr(count, total.dtype):
            return False
        if weight is None:
            return True
        return isinstance(count, int) and abs(float(weight.value) * count - 1) <= np.finfo(total.dtype).eps


def _bind(name: str, expr: Expr, found: Match) -> Iterator[Match]:
    if name not in found:
        yield {**found, name: expr}
    elif found[name] is expr or aliases(found[name])[-1] is aliases(expr)[-1]:
        yield found
