"""The expansions of Sort, Scan and Scatter, and the operators on them at the sizes of real models."""

import numpy as np
import pytest

import glinfer
from glinfer import tensor as T
from glinfer.ir import Guards, Reduce, hint, product, topological
from glinfer.ir.interpret import Interpreter
from support.models import assert_close, check, make_model, noise


def integers(high, *shape):
    return np.random.default_rng([high, *shape]).integers(0, high, shape)


def expanded(tensor):
    """What a backend with no kernel for the primitive computes."""
    return Interpreter().evaluate(tensor.source.expand())


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("length", "count"), [(2, 1), (33, 33), (1025, 1025), (1100, 3), (2049, 45), (3000, 2000)])
def test_sort_is_stable_and_puts_nan_greatest(length, count, descending):
    x = integers(50, 2, length).astype(np.float32)
    x[x == 7], x[x == 8], x[x == 9] = np.nan, np.inf, -np.inf
    keys = np.nan_to_num(x, nan=200, posinf=100, neginf=-100)
    want = np.argsort(-keys if descending else keys, kind="stable")[:, :count]
    order = T.argsort(T.constant(x), descending=descending, count=count)
    np.testing.assert_array_equal(expanded(order), want)
    np.testing.assert_array_equal(Interpreter().evaluate(order), want)


def test_sort_of_many_short_rows():
    x = integers(50, 3000, 41)
    np.testing.assert_array_equal(expanded(T.argsort(T.constant(x), count=7)), np.argsort(x, kind="stable")[:, :7])


@pytest.mark.parametrize("length", [1, 2, 100, 4096, 4097])
@pytest.mark.parametrize(("op", "ufunc"), [("add", np.add), ("mul", np.multiply), ("min", np.minimum)])
def test_scan(op, ufunc, length):
    x = integers(1000, 2, length) * 2 + 1
    np.testing.assert_array_equal(expanded(T.scan(op, T.constant(x))), ufunc.accumulate(x, -1))


@pytest.mark.parametrize(("rows", "count"), [(5, 20), (3, 1500), (4000, 1500)])
@pytest.mark.parametrize(
    ("op", "combine"), [(None, lambda _, new: new), ("add", np.add), ("mul", np.multiply), ("max", np.maximum)]
)
def test_scatter_with_repeated_positions(op, combine, rows, count):
    x, updates, positions = integers(99, 2, rows, 3), integers(99, 2, count, 3) | 1, integers(rows, 2, count)
    want = x.copy()
    for (group, n), row in np.ndenumerate(positions):
        want[group, row] = combine(want[group, row], updates[group, n])
    result = T.scatter(T.constant(x), T.constant(positions.astype(np.int32)), T.constant(updates), op)
    np.testing.assert_array_equal(expanded(result), want)
    np.testing.assert_array_equal(Interpreter().evaluate(result), want)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: T.argsort(x, count=300),
        lambda x: T.argsort(x),
        lambda x: T.scan("add", x),
        lambda x: T.scatter(T.reshape(x, [1, -1, 1]), x, T.reshape(x, [1, -1, 1]), "add"),
    ],
)
def test_a_long_expansion_is_not_quadratic_and_serves_other_lengths(build):
    guards = Guards()
    length = guards.symbol(100_000, 12_500, 800_000)
    steps = topological([build(T.map([1, length], lambda _, i: i)).source.expand()])
    work = sum(hint(x.size * product(x.source.extents if isinstance(x.source, Reduce) else ())) for x in steps)
    assert work < 500 * 100_000
    assert all(map(guards.checker(), (12_500, 65_536, 800_000)))


def test_top_k_of_many_scores(compute_backend):
    scores = {"x": np.round(noise(1, 100_000), 2)}
    check(compute_backend, "y, y2 = TopK(x, k)", scores, {"k": [20]})


def test_top_k_along_an_inner_axis(backend):
    body = "y, y2 = TopK<axis=1, largest=0>(x, k) y3, y4 = TopK<axis=1>(x, one)"
    check(backend, body, {"x": np.round(noise(2, 37, 3))}, {"k": [5], "one": [1]})


def test_scatter_into_a_large_cache(backend):
    places = np.stack(np.unravel_index(np.random.default_rng(0).permutation(4 * 2048)[:200], (4, 2048)), -1)
    feeds = {"x": noise(4, 2048, 8), "i": places - [4, 0], "u": noise(200, 8)}
    check(backend, "y = ScatterND(x, i, u)", feeds)


def test_scatter_adds_many_repeated_updates(backend):
    feeds = {"x": noise(700, 2), "i": integers(600, 1100, 2), "u": noise(1100, 2)}
    check(backend, 'y = ScatterElements<reduction="add">(x, i, u)', feeds)


def test_scatter_with_indices_smaller_than_the_data(backend):
    feeds = {"x": noise(4, 5, 6), "i": integers(5, 3, 7, 2) - 5, "u": noise(3, 7, 2)}
    check(backend, 'y = ScatterElements<axis=1, reduction="max">(x, i, u)', feeds)


def test_running_totals_as_the_length_changes(backend):
    body = "y = CumSum(x, axis) y2 = CumSum<exclusive=1, reverse=1>(x, axis)"
    model = make_model(body, {"x": ("float32", [2, "n"])}, {"axis": 1})
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for length in (1500, 1501, 4100):
            x = integers(9, 2, length).astype(np.float32)
            assert_close(session.run(None, {"x": x}), [x.cumsum(1), x.sum(1, keepdims=True) - x.cumsum(1)], 0)


def test_sorting_as_the_length_changes(backend):
    model = make_model("n = Shape(x) y, y2 = TopK(x, n)", {"x": ("float32", ["n"])})
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for length in (5, 6, 41, 3):
            x = np.round(noise(length))
            assert_close(session.run(None, {"x": x}), [np.sort(x)[::-1], np.argsort(-x, kind="stable")], 0)


def test_log_cum_sum_exp_over_a_wide_range():
    x = noise(2000) + np.linspace(-500, 500, 2000, dtype=np.float32)
    with glinfer.InferenceSession(make_model("y = LogCumSumExp(x)", {"x": x}, opset=29), backend="numpy") as session:
        assert_close(session.run(None, {"x": x}), [np.logaddexp.accumulate(x.astype(float)).astype(np.float32)], 1e-6)
