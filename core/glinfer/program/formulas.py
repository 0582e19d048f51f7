"""Size expressions and guards as data, and their evaluation."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

#: An integer, or a tuple of an operator and its operands. `("symbol", n)` is the value of a plan's nth symbol.
#: "+", "*", "min" and "max" take two or more operands. "//" rounds down, and is 0 for a divisor of 0.
#: A guard is one of "==", "!=", "<" and "<=" on two operands.
Formula: TypeAlias = int | tuple[Any, ...]

_BINARY = {
    "//": "{0} // {1} if {1} else 0",
    **{comparison: f"{{0}} {comparison} {{1}}" for comparison in ("==", "!=", "<", "<=")},
}


def evaluator(formulas: Iterable[Formula]) -> Callable[..., tuple[int, ...]]:
    """A fast function from the values of a plan's symbols, in order, to those of some formulas."""
    formulas = tuple(formulas)
    if all(type(formula) is int for formula in formulas):
        return functools.partial(_constantly, formulas)
    lines: list[str] = []
    names: dict[Formula, str] = {}

    def name_of(formula: Formula) -> str:
        if isinstance(formula, int):
            return f"({formula:d})"
        if formula not in names:
            code = _code(formula, name_of)
            names[formula] = f"v{len(names)}"
            lines.append(f"{names[formula]} = {code}")
        return names[formula]

    results = "".join(f"{name_of(formula)}, " for formula in formulas)
    scope: dict[str, Any] = {}
    exec("\n ".join(["def evaluate(*symbols):", *lines, f"return {results}"]), scope)
    evaluate: Callable[..., tuple[int, ...]] = scope.pop("evaluate")
    return evaluate


def _code(formula: tuple[Any, ...], name_of: Callable[[Formula], str]) -> str:
    """Python for one operation. None of a formula's own text gets into it, since it may have come from a file."""
    operator, *operands = formula
    if operator == "symbol":
        return f"symbols[{operands[0]:d}]"
    if operator in ("+", "*"):
        return f" {operator} ".join(map(name_of, operands))
    if operator in ("min", "max"):
        return f"{operator}({', '.join(map(name_of, operands))})"
    if operator not in _BINARY:
        raise ValueError(f"{operator!r} is not an operator on sizes")
    return _BINARY[operator].format(*map(name_of, operands))


def _constantly(values: tuple[Any, ...], *symbols: int) -> tuple[int, ...]:
    return values
