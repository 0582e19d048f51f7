"""Polynomials with integer factors, over atoms that each have a range. Symbolic sizes are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from glinfer.program import Formula

#: Begins the name of a count, and so stands in the text of each atom that depends on one.
COUNT_MARK = "#"


@dataclass(eq=False)
class Atom:
    """A symbol, or a quotient, a minimum or a comparison that does not simplify. Guards may narrow its range."""

    text: str
    formula: Formula
    current: int
    hint: int
    low: int
    high: int

    @property
    def is_counted(self) -> bool:
        return COUNT_MARK in self.text


#: The factor of each product of atoms. A product's atoms are in the order of their texts.
Terms: TypeAlias = dict[tuple[Atom, ...], int]


def value_of(terms: Terms, of_atom: Callable[[Atom], int]) -> int:
    return sum([factor * math.prod(map(of_atom, atoms)) for atoms, factor in terms.items()])


def text_of(terms: Terms) -> str:
    parts = ("*".join([str(n)] * (n != 1 or not atoms) + [atom.text for atom in atoms]) for atoms, n in terms.items())
    return next(parts) if len(terms) == 1 else f"({' + '.join(sorted(parts))})"


def formula_of(terms: Terms) -> Formula:
    def joined(operator: str, operands: list[Formula]) -> Formula:
        return operands[0] if len(operands) == 1 else (operator, *operands)

    ordered = sorted(terms.items(), key=lambda term: _rank(term[0]))
    return joined("+", [joined("*", [*[n][: n != 1 or not xs], *(x.formula for x in xs)]) for xs, n in ordered])


def add(a: Terms, b: Terms) -> Terms:
    return {atoms: total for atoms in a | b if (total := a.get(atoms, 0) + b.get(atoms, 0))}


def multiply(a: Terms, b: Terms) -> Terms:
    terms: Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            atoms = tuple(sorted(left + right, key=lambda atom: atom.text)) if left and right else left or right
            terms[atoms] = terms.get(atoms, 0) + x * y
    return {atoms: factor for atoms, factor in terms.items() if factor}


def long_division(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """A quotient and a remainder, such that a = quotient * b + remainder."""
    lead = max(b, key=_rank)
    quotient: Terms = {}
    remainder: Terms = {}
    a = dict(a)
    while a:
        atoms = max(a, key=_rank)
        if a[atoms] % b[lead] or any(atoms.count(atom) < lead.count(atom) for atom in lead):
            remainder[atoms] = a.pop(atoms)
            continue
        rest = list(atoms)
        for atom in lead:
            rest.remove(atom)
        factor = a[atoms] // b[lead]
        quotient = add(quotient, {tuple(rest): factor})
        a = add(a, multiply({tuple(rest): -factor}, b))
    return quotient, remainder


def normalized(terms: Terms) -> tuple[Terms, int, int]:
    """A primitive polynomial, a scale and an offset that give `terms`. Equal conditions share the first."""
    varying = {atoms: factor for atoms, factor in terms.items() if atoms}
    scale = math.gcd(*varying.values()) * (1 if varying[max(varying, key=_rank)] > 0 else -1)
    return {atoms: factor // scale for atoms, factor in varying.items()}, scale, terms.get((), 0)


def least_value(terms: Terms) -> int:
    """A lower bound, from the ranges of the atoms."""
    least = 0
    for atoms, factor in terms.items():
        low = high = factor
        for atom in atoms:
            corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
            low, high = min(corners), max(corners)
        least += low
    if least >= 0 or all(len(atoms) < 2 for atoms in terms):
        return least
    # Measured from each atom's least value, terms such as a*b - b no longer hide their sign.
    shifted: Terms = {}
    for atoms, factor in terms.items():
        term: Terms = {(): factor}
        for atom in atoms:
            term = multiply(term, {(atom,): 1, (): atom.low})
        shifted = add(shifted, term)
    at_corner = shifted.pop((), 0)
    return at_corner if all(factor > 0 for factor in shifted.values()) else least


def _rank(atoms: tuple[Atom, ...]) -> tuple[int, list[str]]:
    return len(atoms), [atom.text for atom in reversed(atoms)]
