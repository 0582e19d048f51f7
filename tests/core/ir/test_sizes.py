"""Symbolic sizes: whatever is concluded about them must hold for every value that the guards admit."""

import itertools
import operator
import random

import pytest

from glinfer.ir import Guards, Sym, ceil_div, hint, known_factor, lower_bound, same_size, upper_bound
from glinfer.ir.sizes import exact_quotient

LOW, HIGH = 2, 9
EVERY_PAIR = list(itertools.product(range(LOW, HIGH + 1), repeat=2))
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div, min, max]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def symbols(*values):
    guards = Guards()
    return guards, *(guards.symbol(value, LOW, HIGH) for value in values)


def admitted(guards):
    holds = guards.checker()
    return [values for values in itertools.product(range(LOW, HIGH + 1), repeat=len(guards.symbols)) if holds(*values)]


def random_formula(rng, depth):
    """A function of two sizes, which takes ints and symbols alike."""
    if depth == 0 or rng.random() < 0.15:
        number = rng.choice([-3, -1, 1, 2, 3, 4, 6])
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    op, left, right = rng.choice(ARITHMETIC), random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    return lambda a, b: op(left(a, b), right(a, b))


def test_arithmetic_is_exact_and_records_nothing():
    guards, a, b = symbols(4, 6)
    assert same_size((a + 1) * (a - 1), a * a - 1)
    assert same_size((6 * a * b + 3 * b) // (3 * b), 2 * a + 1)
    assert same_size((4 * a + 3) % 4, 3)
    assert same_size(ceil_div(8 * a, 4), 2 * a)
    assert not isinstance(a + b - a - b, Sym)
    assert exact_quotient(a * b + 1, b) is None
    assert admitted(guards) == EVERY_PAIR


def test_a_comparison_is_guarded_unless_the_ranges_decide_it():
    guards, a, b = symbols(4, 6)
    assert a > 1 and a != 0 and a * b >= b
    assert admitted(guards) == EVERY_PAIR
    assert a < b
    assert admitted(guards) == [(x, y) for x, y in EVERY_PAIR if x < y]


@pytest.mark.parametrize("use", [int, float, hash, range])
def test_a_plain_number_pins_the_symbol(use):
    guards, a = symbols(4)
    assert use(a) == use(4)
    assert admitted(guards) == [(4,)]


def test_conclusions_hold_wherever_the_guards_do():
    checked = 0
    for seed in range(1500):
        rng = random.Random(seed)
        formula, other, compare = random_formula(rng, 3), random_formula(rng, 2), rng.choice(COMPARISONS)
        now = rng.choice(EVERY_PAIR)
        guards, a, b = symbols(*now)
        try:
            size, second = formula(a, b), other(a, b)
        except ZeroDivisionError:
            continue
        verdict, quotient = compare(size, second), exact_quotient(size, second) if second else None
        evaluate = guards.evaluator([size, quotient or 0])
        assert hint(size) == formula(*now), seed
        assert guards.checker()(*now), seed
        for values in admitted(guards):
            want = formula(*values)
            assert evaluate(*values)[0] == want, seed
            assert lower_bound(size) <= want <= upper_bound(size), seed
            assert want % (known_factor(size) or 1) == 0, seed
            assert compare(want, other(*values)) == verdict, seed
            assert quotient is None or evaluate(*values)[1] * other(*values) == want, seed
            checked += 1
    assert checked > 20_000
