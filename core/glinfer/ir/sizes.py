"""Symbolic sizes: polynomials that carry their current value, and record guards when compared."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from glinfer.ir import polynomials
from glinfer.ir.conditions import Condition, Conditions
from glinfer.ir.polynomials import COUNT_MARK, Atom, Terms
from glinfer.program import Formula, evaluator

#: Integers below this are exact even where a shader holds them in floats.
EXACT_EVERYWHERE = 1 << 24
_Result = TypeVar("_Result")


class NeedsRunError(Exception):
    """Planning cannot go on until what comes before has run. The plan ends here, and another follows."""


class CountNeededError(NeedsRunError):
    """A bound will not do for a size that the device counts, so the count must be read back."""


class Guards:
    """The symbols of one plan, and the conditions on them under which the plan holds."""

    def __init__(self) -> None:
        self.symbols: list[Sym] = []
        #: Indices below this are exact on the plan's device.
        self._exact_indices = EXACT_EVERYWHERE
        #: The texts of the minima that a guard decides. With None, guards decide them all.
        self._decided: set[str] | None = None
        #: Whether a guard still narrows the range of its atom. That ends once the nodes are lowered.
        self._narrows = True
        self._conditions = Conditions()
        #: What is known of counts by how they were made. No run has to test it.
        self._facts = Conditions()
        self._latest: Condition | None = None
        self._equations = 0
        self._atoms: dict[str, Sym] = {}
        self._sizes: dict[Hashable, Sym] = {}
        self._results: dict[Hashable, Any] = {}
        self._lower_bounds: dict[Hashable, int] = {}

    def symbol(self, value: int, low: int, high: int, *, typical: int | None = None, name: str = "") -> Sym:
        """A new symbol that is `value` now, and lies in `low..high` whenever the plan serves.

        Its hint is `typical`, if that is given, and then no choice of kernel or layout depends on `value`.
        """
        number, hinted = len(self.symbols), value if typical is None else typical
        symbol = self._atom(name or f"s{number}", lambda: ("symbol", number), value, hinted, low, high)
        self.symbols.append(symbol)
        self._conditions.at_least(symbol._terms, low)
        self._conditions.at_least(_terms(-symbol), -high)
        return symbol

    def _count(self, number: int, bound: Size) -> Sym:
        """A size in `0..bound` that only the device knows. A comparison that its range leaves open raises."""
        high = min(upper_bound(bound), 2**31 - 1)
        count = self._atom(f"{COUNT_MARK}{number}", lambda: ("count", number), current(bound), hint(bound), 0, high)
        self._facts.at_least(_terms(bound - count), 0)
        return count

    @property
    def conditions(self) -> tuple[Formula, ...]:
        """The guards so far, as plain data."""
        return tuple(formula for condition in self._conditions.values() for formula in condition.formulas())

    def evaluator(self, sizes: Iterable[Size]) -> Callable[..., tuple[int, ...]]:
        """A fast function from the symbols' values to those of `sizes`."""
        return evaluator(formulas(sizes))

    def checker(self) -> Callable[..., bool]:
        """A function from the symbols' values to whether every guard so far holds."""
        outcomes = evaluator(self.conditions)
        return lambda *symbols: all(outcomes(*symbols))

    @contextlib.contextmanager
    def _temporarily(self) -> Iterator[None]:
        """Forget afterwards the guards that are recorded meanwhile."""
        before = Conditions(self._conditions)
        try:
            yield
        finally:
            self._conditions = before
            self._lower_bounds.clear()

    def _require_at_least(self, size: Size, least: int) -> None:
        _refuse_count(size)
        self._latest = condition = self._conditions.at_least(_terms(size), least)
        self._equations += condition.is_equation
        if self._narrows:
            self._lower_bounds.clear()
            if [len(atoms) for atoms in condition.terms] == [1]:
                [[atom]] = condition.terms
                atom.low = atom.low if condition.low is None else max(atom.low, condition.low)
                atom.high = atom.high if condition.high is None else min(atom.high, condition.high)

    def _require_equal(self, size: Sym, value: int) -> None:
        self._require_at_least(size, value)
        self._require_at_least(-size, -value)

    def _atom(self, text: str, formula: Callable[[], Formula], value: int, hinted: int, low: int, high: int) -> Sym:
        if text not in self._atoms:
            size = _size({(Atom(text, formula(), value, hinted, low, high),): 1}, self)
            assert isinstance(size, Sym)
            self._atoms[text] = size
        return self._atoms[text]


def _memoized(function: Callable[[Sym, Size], _Result]) -> Callable[[Sym, Size], _Result]:
    """Remember an operation on two sizes for the life of their plan, since layers repeat their arithmetic."""

    @functools.wraps(function)
    def call(size: Sym, other: Size) -> Any:
        if type(other) is not Sym and type(other) is not int:
            if not _is_size(other):
                return NotImplemented
            other = int(other)
        key, results = (function, size.key, other.key if type(other) is Sym else other), size._guards._results
        if key not in results:
            results[key] = function(size, other)
        return results[key]

    return call


class Sym:
    """A size that may differ between runs. It behaves as an int; a comparison records a guard.

    `int(size)`, and anything that needs a real int, ties the plan to the current value.
    """

    __slots__ = ("_current", "_guards", "_terms", "hint", "key")
    __array_ufunc__ = None

    def __init__(self, terms: Terms, guards: Guards) -> None:
        self._terms, self._guards = terms, guards
        self.key: Hashable = frozenset(terms.items())
        self._current = polynomials.value_of(terms, operator.attrgetter("current"))
        self.hint = polynomials.value_of(terms, operator.attrgetter("hint"))
        is_condition = all(atom.high <= 1 for atoms in terms for atom in atoms)
        if guards._decided is not None and self.hint <= 0 and not is_condition:
            # Typical values need not suit each other, and a difference of them is still a size.
            can_be_positive = polynomials.least_value({atoms: -factor for atoms, factor in terms.items()}) < 0
            self.hint = 1 if can_be_positive else self.hint

    @property
    def low(self) -> int:
        return lower_bound(self)

    @property
    def high(self) -> int:
        return upper_bound(self)

    def __repr__(self) -> str:
        return polynomials.text_of(self._terms)

    @_memoized
    def __add__(self, other: Size) -> Size:
        return _size(polynomials.add(self._terms, _terms(other)), self._guards)

    @_memoized
    def __mul__(self, other: Size) -> Size:
        return _size(polynomials.multiply(self._terms, _terms(other)), self._guards)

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
        return _floor_divide(self, other) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self) if _is_size(other) else NotImplemented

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
        if not difference._current:
            self._guards._require_equal(difference, 0)
        elif lower_bound(difference) <= 0 <= upper_bound(difference):
            _refuse_count(difference)
            self._guards._latest = self._guards._conditions.nonzero(difference._terms)
        return not difference._current

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self._guards._require_equal(self, self._current)
        return self._current

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def hint(size: Size) -> int:
    """A likely value, with no guard: for choices that are right at any size."""
    return size.hint if isinstance(size, Sym) else size


def current(size: Size) -> int:
    """The value in the run that is being planned, with no guard: for a message."""
    return size._current if isinstance(size, Sym) else size


def upper_bound(size: Size) -> int:
    """A constant that the size never passes while its plan serves."""
    return -lower_bound(-size) if isinstance(size, Sym) else size


def lower_bound(size: Size) -> int:
    """A constant that the size never falls below while its plan serves."""
    if not isinstance(size, Sym):
        return size
    guards, terms = size._guards, size._terms
    least = guards._lower_bounds.get(size.key)
    if least is None:
        least = polynomials.least_value(terms)
        if least < 0 and len(terms) > 1 + (() in terms):
            known = (guards._facts if is_counted(size) else guards._conditions).least_value(terms)
            least = least if known is None else max(least, known)
        guards._lower_bounds[size.key] = least
    return least


def is_counted(size: Size) -> bool:
    """Whether a size depends on a count, which only the device knows."""
    return isinstance(size, Sym) and any(atom.is_counted for atoms in size._terms for atom in atoms)


def _refuse_count(size: Size) -> None:
    if is_counted(size):
        raise CountNeededError


def exact_indices(*sizes: Size) -> int:
    """The bound below which an index is exact on the device of the plan that some sizes belong to."""
    return next((size._guards._exact_indices for size in sizes if isinstance(size, Sym)), EXACT_EVERYWHERE)


def size_key(size: Size) -> Hashable:
    """What identifies a size in a set or a dict, with no guard."""
    return size.key if isinstance(size, Sym) else size


def formulas(sizes: Iterable[Size]) -> tuple[Formula, ...]:
    """Sizes as plain data, for a Program."""
    return tuple([_formula(size, 0) if isinstance(size, Sym) else size for size in sizes])


@_memoized
def _formula(size: Sym, _: Size) -> Formula:
    return polynomials.formula_of(size._terms)


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every run. Records no guard."""
    return a is b or size_key(a) == size_key(b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def is_empty(size: Size) -> bool:
    """Whether a size is 0 in every run. Code that is also right for one that is 0 only in some tests this."""
    return not isinstance(size, Sym) and size == 0


def known_factor(size: Size) -> int:
    """The greatest constant that divides the size in every run."""
    return math.gcd(*size._terms.values()) if isinstance(size, Sym) else abs(size)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """a / b, if a is a multiple of b in every run."""
    if not isinstance(a, Sym):
        if isinstance(b, Sym):
            return None if a else 0
        return None if a % b else a // b
    quotient, remainder = _long_division(a, b)
    return quotient if is_empty(remainder) else None


def minimum(a: Size, b: Size) -> Size:
    """The lesser of two sizes. Unlike `min` it needs no guard, in a plan that is for all sizes."""
    return _extreme(min, a, b)


def maximum(a: Size, b: Size) -> Size:
    """The greater of two sizes, as in `minimum`."""
    return _extreme(max, a, b)


def _extreme(pick: Callable[[Any, Any], Any], a: Size, b: Size) -> Size:
    excess = a - b if pick is min else b - a
    if upper_bound(excess) <= 0 or lower_bound(excess) >= 0:
        return a if upper_bound(excess) <= 0 else b
    assert isinstance(excess, Sym)
    guards, text = excess._guards, f"{pick.__name__}({', '.join(sorted(map(repr, (a, b))))})"
    if not is_counted(excess) and (guards._narrows if guards._decided is None else text in guards._decided):
        # A tie goes to the first operand, so that is the one which usually wins.
        chosen: Size = pick(a, b) if pick(hint(a), hint(b)) == hint(a) else pick(b, a)
        return chosen
    measures = (pick(measure(a), measure(b)) for measure in (current, hint, lower_bound, upper_bound))
    extreme = guards._atom(text, lambda: (pick.__name__, *formulas([a, b])), *measures)
    for operand in (a, b) if is_counted(excess) else ():
        guards._facts.at_least(_terms(operand - extreme if pick is min else extreme - operand), 0)
    return extreme


def at_most(a: Size, b: Size) -> Size:
    """1 in the runs in which a <= b, and 0 in the others. Records no guard."""
    difference = a - b
    if upper_bound(difference) <= 0 or lower_bound(difference) > 0:
        return int(upper_bound(difference) <= 0)
    assert isinstance(difference, Sym)
    outcomes = int(difference._current <= 0), int(hint(a) <= hint(b))
    return difference._guards._atom(f"({a!r} <= {b!r})", lambda: ("<=", *formulas([a, b])), *outcomes, 0, 1)


def condition(size: Size) -> Size:
    """A size that is known to be 0 or 1, as one atom with that range."""
    if not isinstance(size, Sym) or list(size._terms.values()) == [1]:
        return size
    return size._guards._atom(f"?[{size!r}]", lambda: _formula(size, 0), size._current, size.hint, 0, 1)


def opaque(size: Size) -> Size:
    """The same size as one atom, so that its products are not multiplied out."""
    if not isinstance(size, Sym) or len(size._terms) == 1:
        return size
    measures = (measure(size) for measure in (current, hint, lower_bound, upper_bound))
    return size._guards._atom(f"[{size!r}]", lambda: _formula(size, 0), *measures)


def quotient_or_zero(a: Size, b: Size) -> Size:
    """a // b for a b that is never negative, with no guard. Where b is 0, the result means nothing."""
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return a // b if b else 0
    whole, rest = _long_division(a, b) if isinstance(a, Sym) else (0, a)
    divisors = max(lower_bound(b), 1), max(upper_bound(b), 1)
    quotients = [n // d for n in (lower_bound(rest), upper_bound(rest)) for d in divisors]
    if min(quotients) == max(quotients):
        return whole + quotients[0]
    quotients += [0] * (lower_bound(b) < 1)
    now, likely = (measure(rest) // measure(b) if measure(b) else 0 for measure in (current, hint))
    guards: Guards = next(x._guards for x in (a, b) if isinstance(x, Sym))
    text, formula = f"({rest!r} // ({b!r}))", lambda: ("//", *formulas([rest, b]))
    return whole + guards._atom(text, formula, now, likely, min(quotients), max(quotients))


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


def _terms(size: Size) -> Terms:
    return size._terms if isinstance(size, Sym) else {(): int(size)} if size else {}


def _size(terms: Terms, guards: Guards) -> Size:
    """The one Sym of a polynomial, or its number."""
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    if key not in guards._sizes:
        guards._sizes[key] = Sym(terms, guards)
    return guards._sizes[key]


@_memoized
def _long_division(a: Sym, b: Size) -> tuple[Size, ...]:
    return tuple(_size(terms, a._guards) for terms in polynomials.long_division(a._terms, _terms(b)))


def _floor_divide(a: Size, b: Size) -> Size:
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    return quotient_or_zero(-a, -b) if b < 0 else quotient_or_zero(a, b)


def _is_negative(size: Size) -> bool:
    if isinstance(size, Sym) and lower_bound(size) < 0 <= upper_bound(size):
        size._guards._require_at_least(*((-size, 1) if size._current < 0 else (size, 0)))
    return current(size) < 0
