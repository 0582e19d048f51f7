"""The symbols of one plan. What lowering learns of them, such as that two are equal, is used when it starts again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from glinfer import ir
from glinfer.ir import Guards, Size
from glinfer.ir.conditions import Condition


class Axis(NamedTuple):
    """A size that may change. Those with one key and one current value share a symbol."""

    key: Hashable
    low: int
    high: int
    #: What kernels and layouts are chosen for. None stands for the current value.
    typical: int | None = None


class _Sum(NamedTuple):
    factors: dict[str, int]  # by the names of symbols
    offset: int


class Symbols:
    """With `for_all_sizes`, a minimum or a maximum needs no guard, and equations between symbols are solved."""

    def __init__(self, *, for_all_sizes: bool, exact_indices: int = ir.sizes.EXACT_EVERYWHERE) -> None:
        self._for_all_sizes, self._exact_indices = for_all_sizes, exact_indices
        self._names: dict[Hashable, str] = {}
        self._axes: dict[str, tuple[Axis, int]] = {}
        self._solved: dict[str, _Sum] = {}
        self._decided: set[str] = set()
        self.start_again()

    def start_again(self) -> None:
        self.guards = Guards()
        self.guards._exact_indices = self._exact_indices
        self.guards._decided = set(self._decided) if self._for_all_sizes else None
        self._sizes: dict[str, Size] = {}
        self._equations_seen = 0

    def size(self, axis: Axis, value: int) -> Size:
        """The symbol of an axis, or what that was found to equal."""
        name = self._names.setdefault((axis.key, value), f"s{len(self._names)}")
        self._axes.setdefault(name, (axis, value))
        return self._named(name)

    def values(self) -> tuple[int, ...]:
        return tuple(map(ir.current, self.guards.symbols))

    def learn(self) -> bool:
        """Solve the equations among the guards so far. Returns whether starting again would make a simpler plan."""
        if not self._for_all_sizes or self.guards._equations == self._equations_seen:
            return False
        self._equations_seen, before = self.guards._equations, len(self._solved) + len(self._decided)
        extremes = [text for text in self.guards._atoms if text.startswith(("min(", "max("))]
        for equation in self.guards._conditions.values():
            if equation.is_equation:
                texts = [atom.text for atoms in equation.terms for atom in atoms]
                self._decided.update(text for text in extremes if any(text in outer for outer in texts))
                if all(len(atoms) == 1 for atoms in equation.terms) and all(text in self._axes for text in texts):
                    self._solve(equation)
        return len(self._solved) + len(self._decided) > before

    def last_mismatch(self) -> list[tuple[Hashable, int]]:
        """After an error: each axis that could by itself satisfy the last comparison, with the value for that."""
        failed = self.guards._latest
        if failed is None or not all(len(atoms) == 1 and atoms[0].text in self._axes for atoms in failed.terms):
            return []
        now = sum(factor * atom.current for (atom,), factor in failed.terms.items())
        ends = [end + step for end, step in ((failed.low, -1), (failed.high, 1)) if end is not None]
        wanted = min([*failed.excluded, *ends], key=lambda end: abs(end - now))
        steps = {atom: (wanted - now) // n for (atom,), n in failed.terms.items() if (wanted - now) % n == 0}
        return [(self._axes[atom.text][0].key, atom.current + step) for atom, step in steps.items()]

    def _named(self, name: str) -> Size:
        if name not in self._sizes:
            axis, value = self._axes[name]
            if name in self._solved:
                factors, offset = self._solved[name]
                self._sizes[name] = sum((self._named(other) * n for other, n in factors.items()), offset)
            else:
                self._sizes[name] = self.guards.symbol(value, axis.low, axis.high, typical=axis.typical, name=name)
        return self._sizes[name]

    def _solve(self, equation: Condition) -> None:
        """Express one symbol of a linear equation by the others: a total by its parts, or else the latest one."""
        assert equation.low is not None
        factors = {atom.text: factor for (atom,), factor in equation.terms.items()}
        candidates = [name for name, factor in factors.items() if abs(factor) == 1]
        # An equation of a symbol that is solved already waits for the next start, so that no solution is circular.
        if candidates and self._solved.keys().isdisjoint(factors):

            def preference(name: str) -> tuple[bool, int]:
                return all(n * factors[name] < 0 for other, n in factors.items() if other != name), int(name[1:])

            chosen = max(candidates, key=preference)
            sign = factors.pop(chosen)
            self._solved[chosen] = _Sum({name: -sign * n for name, n in factors.items()}, sign * equation.low)
