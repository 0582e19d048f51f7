"""What a plan has assumed of its symbols: a range, and values left out, for each polynomial that was compared."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from glinfer.ir import polynomials
from glinfer.ir.polynomials import Terms
from glinfer.program import Formula


class Condition(NamedTuple):
    """A polynomial lies in `low..high`, of which either may be None, and is none of `excluded`."""

    terms: Terms
    low: int | None = None
    high: int | None = None
    excluded: frozenset[int] = frozenset()

    @property
    def is_equation(self) -> bool:
        return self.low is not None and self.low == self.high

    def formulas(self) -> Iterator[Formula]:
        formula = polynomials.formula_of(self.terms)
        if self.is_equation:
            yield "==", formula, self.low
            return
        yield from [("<=", self.low, formula)] * (self.low is not None)
        yield from [("<=", formula, self.high)] * (self.high is not None)
        yield from (("!=", formula, value) for value in sorted(self.excluded))


class Conditions(dict[Hashable, Condition]):
    """One Condition for each primitive polynomial, so that the limits on all of a tensor's multiples become one."""

    def at_least(self, terms: Terms, least: int) -> Condition:
        """Add that a polynomial is at least a number."""
        key, old, scale, offset = self._find(terms)
        if scale > 0:
            low = -((offset - least) // scale)
            self[key] = old._replace(low=low if old.low is None else max(low, old.low))
        else:
            high = (offset - least) // -scale
            self[key] = old._replace(high=high if old.high is None else min(high, old.high))
        return self[key]

    def nonzero(self, terms: Terms) -> Condition:
        key, old, scale, offset = self._find(terms)
        self[key] = old if offset % scale else old._replace(excluded=old.excluded | {-offset // scale})
        return self[key]

    def least_value(self, terms: Terms) -> int | None:
        """A lower bound that follows from a condition on a polynomial of several terms, if there is one."""
        _, known, scale, offset = self._find(terms)
        end = known.low if scale > 0 else known.high
        if end is not None:
            return end * scale + offset
        # A tensor's size is its one difference times its other sizes.
        common = next((x for x in next(iter(terms)) if x.low >= 0 and all(x in atoms for atoms in terms)), None)
        rest = None if common is None else self.least_value(polynomials.long_division(terms, {(common,): 1})[0])
        return None if common is None or rest is None or rest < 0 else rest * common.low

    def _find(self, terms: Terms) -> tuple[Hashable, Condition, int, int]:
        primitive, scale, offset = polynomials.normalized(terms)
        key = frozenset(primitive.items())
        return key, self.get(key) or Condition(primitive), scale, offset
