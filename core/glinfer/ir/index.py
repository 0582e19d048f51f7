"""Index arithmetic: linear sums with floor division, simplified so that views cost nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from glinfer.dtypes import INT32, integer_range
from glinfer.ir.node import Expr, intern, remembered
from glinfer.ir.sizes import (
    EXACT_EVERYWHERE,
    Size,
    Sym,
    current,
    exact_quotient,
    hint,
    known_factor,
    lower_bound,
    quotient_or_zero,
    same_size,
    size_key,
    strides_of,
    upper_bound,
)

Terms = list[tuple[Expr, Size]]


def linear(terms: Iterable[tuple[Expr, Size]], offset: Size = 0) -> Expr:
    """The index `offset + sum(term * factor)`. A term is any int32 expression."""
    return _linear(tuple(terms), offset)


@remembered
def _linear(terms: tuple[tuple[Expr, Size], ...], offset: Size) -> Expr:
    factors: dict[Expr, Size] = {}
    for term, factor in terms:
        if term.op == "index":
            offset = offset + term.value[1] * factor
            for inner, scale in terms_of(term):
                factors[inner] = factors.get(inner, 0) + scale * factor
        elif same_size(term.low, term.high):
            offset = offset + term.low * factor
        else:
            factors[term] = factors.get(term, 0) + factor
    kept = sorted(((t, f) for t, f in factors.items() if size_key(f) != 0), key=lambda pair: pair[0].serial)
    scales = tuple(factor for _, factor in kept)

    def bounds() -> tuple[Size, Size]:
        low = high = offset
        for term, factor in kept:
            if lower_bound(factor) >= 0:
                low, high = low + factor * term.low, high + factor * term.high
            elif upper_bound(factor) <= 0:
                low, high = low + factor * term.high, high + factor * term.low
            else:
                return integer_range(INT32)
        return low, high

    sizes = (*scales, offset)
    symbolic = any(isinstance(size, Sym) for size in sizes)
    key = tuple(map(size_key, sizes)) if symbolic else sizes
    return intern("index", INT32, tuple(t for t, _ in kept), (scales, offset), key, bounds, symbolic)


def terms_of(index: Expr) -> Terms:
    """The terms of an index, each with its factor. The offset is `index.value[1]`."""
    return list(zip(index.args, index.value[0], strict=True))


def fixed_value(expr: Expr) -> Size | None:
    """The size that an index always equals, if it has no terms."""
    return expr.value[1] if expr.op == "index" and not expr.args else None


@remembered
def variable(name: str, extent: Size) -> Expr:
    """An index that runs over `0..extent - 1`. Printed code calls it `name`."""
    return linear([(intern("variable", INT32, (), name, (name, size_key(extent)), lambda: (0, extent - 1)), 1)])


def variables(shape: Sequence[Size], prefix: str = "i") -> tuple[Expr, ...]:
    return tuple(variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def within(index: Expr, extent: Size) -> bool:
    """Whether an index is proven to lie in `0..extent - 1`."""
    return lower_bound(index.low) >= 0 and lower_bound(extent - 1 - index.high) >= 0


@remembered
def divide(index: Expr, divisor: Size) -> tuple[Expr, Expr]:
    """The floor quotient and the remainder of an index by a positive size.

    The size may be 0 in some runs, if the element that needs them is then never used.
    """
    whole, rest = _split(index, divisor)
    if within(rest, divisor):
        return whole, rest
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        if within(fine, factor):
            quotient, remainder = divide(coarse, quotient_or_zero(divisor, factor))
            return linear([(whole, 1), (quotient, 1)]), linear([(remainder, factor), (fine, 1)])
    if lower_bound(rest.low) < 0 <= lower_bound(index.low):
        whole, rest = linear([]), index  # dividing what is never negative is cheaper
    return linear([(whole, 1), (_quotient(rest, divisor), 1)]), _remainder(rest, divisor)


def flatten(indices: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    """The row-major offset of an element."""
    return recombine(linear(zip(indices, strides_of(shape), strict=True)))


def unflatten(offset: Expr, shape: Sequence[Size]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major offset."""
    indices = []
    for extent in reversed(shape[1:]):
        offset, index = divide(offset, extent)
        indices.append(index)
    return (offset, *reversed(indices)) if shape else ()


@remembered
def recombine(index: Expr) -> Expr:
    """Undo splits: `x // n * n + x % n` is x."""
    while sum(term.divisions > 0 for term in index.args) > 1:
        for term, factor in terms_of(index):
            if term.op != "index_mod":
                continue
            quotient = divide(term.args[0], term.value)[0]
            merged = linear([(index, 1), (term, -factor), (term.args[0], factor), (quotient, -factor * term.value)])
            if merged.divisions < index.divisions and _reach(merged) <= max(2 * _reach(index), EXACT_EVERYWHERE):
                index = merged
                break
        else:
            break
    return index


def _reach(index: Expr) -> int:
    """How large its terms get. A split may be there to keep a product from overflowing."""
    return sum(abs(hint(f)) * max(-hint(term.low), hint(term.high)) for term, f in terms_of(index))


def _split(index: Expr, divisor: Size) -> tuple[Expr, Expr]:
    """`whole` and `rest` with index = whole * divisor + rest."""
    whole: Terms = []
    rest: Terms = []
    for term, factor in terms_of(index):
        quotient = exact_quotient(factor, divisor)
        (rest if quotient is None else whole).append((term, factor if quotient is None else quotient))
    offset = index.value[1]
    # If a symbolic offset has one remainder in every run, it is the one that it has now.
    carried = exact_quotient(offset - (current(offset) % divisor if isinstance(divisor, int) else 0), divisor)
    if carried is None:
        carried = 0
    return linear(whole, carried), linear(rest, offset - carried * divisor)


def _common_factors(index: Expr, divisor: Size) -> list[Size]:
    found = {}
    for _, factor in terms_of(index):
        divides = isinstance(factor, Sym) and lower_bound(factor) >= 0 and exact_quotient(divisor, factor) is not None
        common = factor if divides else math.gcd(known_factor(factor), known_factor(divisor))
        found[size_key(common)] = common
    return sorted((f for f in found.values() if hint(f) > 1 and not same_size(f, divisor)), key=hint, reverse=True)


def _only_term(index: Expr, op: str) -> Expr | None:
    alone = len(index.args) == 1 and same_size(index.value[0][0], 1) and same_size(index.value[1], 0)
    return index.args[0] if alone and index.args[0].op == op else None


def _quotient(index: Expr, divisor: Size) -> Expr:
    if (inner := _only_term(index, "index_div")) is not None:
        return divide(inner.args[0], inner.value * divisor)[0]
    inner = _only_term(index, "index_mod")
    if inner is not None and (count := exact_quotient(inner.value, divisor)) is not None:
        return divide(divide(inner.args[0], divisor)[0], count)[1]

    def bounds() -> tuple[Size, Size]:
        return quotient_or_zero(index.low, divisor), quotient_or_zero(index.high, divisor)

    return intern("index_div", INT32, (index,), divisor, size_key(divisor), bounds, isinstance(divisor, Sym))


def _remainder(index: Expr, divisor: Size) -> Expr:
    inner = _only_term(index, "index_mod")
    if inner is not None and exact_quotient(inner.value, divisor) is not None:
        return divide(inner.args[0], divisor)[1]
    symbolic = isinstance(divisor, Sym)
    node = intern("index_mod", INT32, (index,), divisor, size_key(divisor), lambda: (0, divisor - 1), symbolic)
    return linear([(node, 1)])
