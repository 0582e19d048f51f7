"""The index simplifier: it must never change a value, and it must see through the usual views."""

import operator
import random

import numpy as np
import pytest

import glinfer
from glinfer import ir
from glinfer import tensor as T
from glinfer.ir.interpret import Interpreter
from support.models import assert_close, make_model, noise


def test_splitting_and_joining_an_offset_cancel():
    guards = ir.Guards()
    n, m = guards.symbol(5, 2, 40), guards.symbol(7, 2, 40)
    for shape in ([3, 4, 5], [n, 4, m], [1, n, 1, 6]):
        index, offset = ir.variables(shape), ir.variable("k", ir.product(shape))
        assert all(map(operator.is_, ir.unflatten(ir.flatten(index, shape), shape), index))
        assert ir.flatten(ir.unflatten(offset, shape), shape) is offset


def test_a_division_keeps_only_what_it_must():
    i, j = ir.variables([10, 4])
    assert (i * 4 + j) // 4 is i
    assert (i * 4 + j) % 4 is j
    assert (i * 4 + j) // 8 is i // 2
    assert i // 2 // 3 is i // 6
    assert i % 6 % 3 is i % 3


def test_a_symbolic_start_keeps_its_lane():
    start, quad = ir.Guards().symbol(5, 0, 40), ir.variable("quad", 9)
    whole, lane = ir.divide(quad * 4 + (8 * start + 7), 4)
    assert whole is quad + (2 * start + 1) and lane is ir.as_index(3)


def test_ranges_decide_comparisons():
    [i] = ir.variables([10])
    assert ir.within(i, 10) and not ir.within(i, 9) and not ir.within(i - 1, 10)
    assert (i < 10).value and not (i < 0).value
    assert (i < 9).op == "lt"
    assert T.minimum(i, 9) is i


def random_formula(rng, depth):
    """A function of a module (numpy or T), two indices and two sizes."""
    if depth == 0:
        position = rng.randrange(2)
        return lambda module, indices, sizes: indices[position]
    number, shift = rng.choice([2, 3, 4, 6, 8, 12]), rng.randint(-5, 5)
    size = rng.choice([lambda n, m: number] * 3 + [lambda n, m: n, lambda n, m: m * number, lambda n, m: n * m])
    step = rng.choice(
        [
            lambda module, a, b, k: a * k + b,
            lambda module, a, b, k: a * k + b,
            lambda module, a, b, k: a // k,
            lambda module, a, b, k: a % k,
            lambda module, a, b, k: a // k * k + b % k,
            lambda module, a, b, k: a // k * k + a % k,
            lambda module, a, b, k: a + shift,
            lambda module, a, b, k: k - 1 - a,
            lambda module, a, b, k: a - b,
            lambda module, a, b, k: abs(a - k),
            lambda module, a, b, k: module.minimum(a, k),
            lambda module, a, b, k: module.maximum(a, b + shift),
            lambda module, a, b, k: module.where(a * number < k + shift, a, b),
            lambda module, a, b, k: module.where(a == b + shift, a, k),
        ]
    )
    left, right = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    return lambda module, *given: step(module, left(module, *given), right(module, *given), size(*given[1]))


@pytest.mark.parametrize("symbolic", [False, True])
def test_simplifying_and_substituting_keep_values_and_bounds(symbolic):
    for seed in range(300):
        rng, guards = random.Random(seed), ir.Guards()
        outer, inner = random_formula(rng, 3), random_formula(rng, 2)
        now = rng.randint(2, 8), rng.randint(2, 8)
        sizes = [guards.symbol(n, 2, 8) for n in now] if symbolic else now
        axes = ir.variables(sizes)
        # As when a view is fused into its reader: an axis gives way to a formula within its range.
        index = ir.substitute(outer(T, axes, sizes), axes, [inner(T, axes, sizes) % sizes[0], axes[1]])
        for values in filter(lambda pair: guards.checker()(*pair), [now, (2, 8), (7, 3)]) if symbolic else [now]:

            def size(n, values=values, guards=guards):
                return guards.evaluator([n])(*values)[0] if isinstance(n, ir.Sym) else n

            grid = np.indices(values)
            want = outer(np, [inner(np, grid, values) % values[0], grid[1]], values)
            np.testing.assert_array_equal(Interpreter(size).run(ir.Map(axes, index), sizes), want, f"seed {seed}")
            assert size(index.low) <= want.min() and want.max() <= size(index.high), seed


def test_a_reduction_over_a_symbolic_extent_of_one():
    body = "even = Slice(x, start, end, start, step) y = ReduceMax<keepdims=0>(even)"
    model = make_model(body, {"x": ("float32", ["n"])}, {"start": [0], "end": [99], "step": [2]})
    session = glinfer.InferenceSession(model, backend="numpy")
    for length in (5, 2, 3):
        assert_close(session.run(None, {"x": noise(length)}), [noise(length)[::2].max()])


def test_a_split_that_keeps_a_product_small_is_not_undone():
    low, high = ir.divide(ir.variable("i", 70000), 64)[::-1]
    index = ir.flatten([low * 50021 + high * 51299], [2**30])
    assert index.high < 2**26
