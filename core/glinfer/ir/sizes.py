"""Symbolic sizes: polynomials that carry their current value, and record guards when compared."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from glinfer.program import Formula, evaluator


@dataclass(frozen=True, eq=False)
class _Atom:
    """A symbol, or a quotient that does not simplify."""

    text: str
    formula: Formula
    hint: int
    low: int
    high: int


_Terms: TypeAlias = dict[tuple[_Atom, ...], int]


class Guards:
    """The symbols of one plan, and the conditions on them under which the plan holds."""

    def __init__(self) -> None:
        self.symbols: list[Sym] = []
        self._conditions: dict[Formula, None] = {}
        self._quotients: dict[str, _Atom] = {}

    def symbol(self, value: int, low: int, high: int) -> Sym:
        """A new symbol that is `value` now, and lies in `low..high` whenever the plan serves."""
        number = len(self.symbols)
        symbol = Sym({(_Atom(f"s{number}", ("symbol", number), value, low, high),): 1}, self)
        self.symbols.append(symbol)
        self._record("<=", low, symbol)
        self._record("<=", symbol, high)
        return symbol

    @property
    def conditions(self) -> tuple[Formula, ...]:
        """The guards so far, as plain data."""
        return tuple(self._conditions)

    def evaluator(self, sizes: Iterable[Size]) -> Callable[..., tuple[int, ...]]:
        """A fast function from the symbols' values to those of `sizes`."""
        return evaluator(formulas(sizes))

    def checker(self) -> Callable[..., bool]:
        """A function from the symbols' values to whether every guard so far holds."""
        outcomes = evaluator(self._conditions)
        return lambda *symbols: all(outcomes(*symbols))

    def _record(self, comparison: str, left: Size, right: Size) -> None:
        self._conditions[comparison, *formulas([left, right])] = None


class Sym:
    """A size that may differ between runs. It behaves as an int; a comparison records a guard.

    `int(size)`, and anything that needs a real int, ties the plan to the current value.
    """

    __slots__ = ("_guards", "_terms", "high", "hint", "key", "low")
    __array_ufunc__ = None

    def __init__(self, terms: _Terms, guards: Guards) -> None:
        self._terms, self._guards = terms, guards
        self.key = frozenset(terms.items())
        self.hint = self.low = self.high = 0
        for atoms, factor in terms.items():
            low = high = factor
            for atom in atoms:
                corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                low, high = min(corners), max(corners)
            self.hint += factor * math.prod(atom.hint for atom in atoms)
            self.low += low
            self.high += high

    def __repr__(self) -> str:
        terms = sorted(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [atom.text for atom in atoms])
            for atoms, factor in self._terms.items()
        )
        return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"

    def __add__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        return _size(_sum(self._terms, _terms(other)), self._guards)

    def __mul__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        return _size(_product(self._terms, _terms(other)), self._guards)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other if _is_size(other) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other, self._guards) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self, self._guards) if _is_size(other) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if _is_size(other) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self if _is_size(other) else NotImplemented

    def __lt__(self, other: Size) -> bool:
        return _is_negative(self - other) if _is_size(other) else NotImplemented

    def __gt__(self, other: Size) -> bool:
        return _is_negative(other - self) if _is_size(other) else NotImplemented

    def __le__(self, other: Size) -> bool:
        return not self > other if _is_size(other) else NotImplemented

    def __ge__(self, other: Size) -> bool:
        return not self < other if _is_size(other) else NotImplemented

    def __eq__(self, other: Any) -> bool:
        if not _is_size(other):
            return float(self) == other if isinstance(other, float) else NotImplemented
        difference = self - other
        if not isinstance(difference, Sym):
            return bool(difference == 0)
        if difference.low <= 0 <= difference.high:
            self._guards._record("!=" if difference.hint else "==", difference, 0)
        return difference.hint == 0

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self._guards._record("==", self, self.hint)
        return self.hint

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def hint(size: Size) -> int:
    """The current value, with no guard: for choices that are right at any size."""
    return size.hint if isinstance(size, Sym) else size


def upper_bound(size: Size) -> int:
    """A constant that the size never passes while its plan serves."""
    return size.high if isinstance(size, Sym) else size


def lower_bound(size: Size) -> int:
    """A constant that the size never falls below while its plan serves."""
    if not isinstance(size, Sym):
        return size
    if size.low >= 0 or len(size._terms) == 1:
        return size.low
    # Measured from each atom's least value, terms such as a*b - b no longer hide their sign.
    shifted: _Terms = {}
    for atoms, factor in size._terms.items():
        term: _Terms = {(): factor}
        for atom in atoms:
            term = _product(term, {(atom,): 1, (): atom.low})
        shifted = _sum(shifted, term)
    least = shifted.pop((), 0)
    return least if all(factor > 0 for factor in shifted.values()) else size.low


def size_key(size: Size) -> Hashable:
    """What identifies a size in a set or a dict, with no guard."""
    return size.key if isinstance(size, Sym) else size


def formulas(sizes: Iterable[Size]) -> tuple[Formula, ...]:
    """Sizes as plain data, for a Program."""
    return tuple([_formula(size._terms) if isinstance(size, Sym) else size for size in sizes])


def _formula(terms: _Terms) -> Formula:
    def joined(operator: str, operands: list[Formula]) -> Formula:
        return operands[0] if len(operands) == 1 else (operator, *operands)

    ordered = sorted(terms.items(), key=lambda term: [atom.text for atom in term[0]])
    return joined(
        "+", [joined("*", [*[n][: n != 1 or not atoms], *(x.formula for x in atoms)]) for atoms, n in ordered]
    )


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every run. Records no guard."""
    return size_key(a) == size_key(b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def known_factor(size: Size) -> int:
    """The greatest constant that divides the size in every run."""
    return math.gcd(*size._terms.values()) if isinstance(size, Sym) else abs(size)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """a / b, if b divides a in every run."""
    if not isinstance(a, Sym):
        if isinstance(b, Sym):
            return None if a else 0
        return None if a % b else a // b
    quotient, remainder = _long_division(a._terms, _terms(b))
    return None if remainder else _size(quotient, a._guards)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def strides_of(shape: Sequence[Size]) -> Shape:
    """Row-major strides, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_size(value: object) -> bool:
    return isinstance(value, int | Sym) or (hasattr(value, "__index__") and not hasattr(value, "__len__"))


def _terms(size: Size) -> _Terms:
    return size._terms if isinstance(size, Sym) else {(): int(size)} if size else {}


def _size(terms: _Terms, guards: Guards) -> Size:
    return Sym(terms, guards) if any(terms) else terms.get((), 0)


def _sum(a: _Terms, b: _Terms) -> _Terms:
    return {atoms: total for atoms in a | b if (total := a.get(atoms, 0) + b.get(atoms, 0))}


def _product(a: _Terms, b: _Terms) -> _Terms:
    terms: _Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            atoms = tuple(sorted(left + right, key=lambda atom: atom.text))
            terms[atoms] = terms.get(atoms, 0) + x * y
    return {atoms: factor for atoms, factor in terms.items() if factor}


def _long_division(a: _Terms, b: _Terms) -> tuple[_Terms, _Terms]:
    def rank(atoms: tuple[_Atom, ...]) -> tuple[int, list[str]]:
        return len(atoms), [atom.text for atom in reversed(atoms)]

    lead = max(b, key=rank)
    quotient: _Terms = {}
    remainder: _Terms = {}
    a = dict(a)
    while a:
        atoms = max(a, key=rank)
        if a[atoms] % b[lead] or any(atoms.count(atom) < lead.count(atom) for atom in lead):
            remainder[atoms] = a.pop(atoms)
            continue
        rest = list(atoms)
        for atom in lead:
            rest.remove(atom)
        factor = a[atoms] // b[lead]
        quotient = _sum(quotient, {tuple(rest): factor})
        a = _sum(a, _product({tuple(rest): -factor}, b))
    return quotient, remainder


def _floor_divide(a: Size, b: Size, guards: Guards) -> Size:
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if b < 0:
        a, b = -a, -b
    whole, rest = (_size(terms, guards) for terms in _long_division(_terms(a), _terms(b)))
    least = max(lower_bound(b), 1)
    quotients = [n // d for n in (lower_bound(rest), upper_bound(rest)) for d in (least, upper_bound(b))]
    if min(quotients) == max(quotients):
        return whole + quotients[0]
    text = f"({rest} // ({b}))"
    if text not in guards._quotients:
        formula = "//", *formulas([rest, b])
        guards._quotients[text] = _Atom(text, formula, hint(rest) // hint(b), min(quotients), max(quotients))
    return whole + Sym({(guards._quotients[text],): 1}, guards)


def _is_negative(size: Size) -> bool:
    if isinstance(size, Sym) and lower_bound(size) < 0 <= size.high:
        size._guards._record(*(("<", size, 0) if size.hint < 0 else ("<=", 0, size)))
    return bool(hint(size) < 0)
