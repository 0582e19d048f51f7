"""The random operators."""

import math

import numpy as np
import pytest

import glinfer
from glinfer._ops.randomness import threefry
from support.models import make_model

COUNT = 40_000
LIKE = {"x": np.full(COUNT, 0.3, np.float32)}


def draw(backend, body, feeds=LIKE, runs=1):
    with glinfer.InferenceSession(make_model(body, feeds), backend, host_fallback=backend == "webgl1") as session:
        return [y for _ in range(runs) for y in session.run(None, feeds)]


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_generator_gives_threefrys_known_answers(key, counter, words):
    assert tuple(int(x[0]) for x in threefry(np.uint32(key)[:, None], np.uint32(counter)[:, None])) == words


@pytest.mark.parametrize(
    ("operator", "cdf"),
    [
        ("RandomUniformLike<low=-1.0, high=3.0, seed=1.0>", lambda y: (y + 1) / 4),
        (
            "RandomNormalLike<mean=2.0, scale=0.5, seed=2.0>",
            np.vectorize(lambda y: 0.5 + math.erf((y - 2) * 2**0.5) / 2),
        ),
    ],
)
def test_distributions(backend, operator, cdf):
    y, following = draw(backend, f"y = {operator}(x)", runs=2)
    # Kolmogorov and Smirnov's bound at the 0.1% level, and four deviations of a correlation.
    assert np.abs(cdf(np.sort(y)) - (np.arange(COUNT) + 0.5) / COUNT).max() < 1.95 / COUNT**0.5
    for other in (following, np.roll(y, 1)):
        assert abs(np.corrcoef(y, other)[0, 1]) < 4 / COUNT**0.5


def test_discrete_distributions(backend):
    logits = np.log(np.float32([[0.2, 0.5, 0.3]]))
    body = f"y = Bernoulli<seed=3.0>(x) y1 = Multinomial<sample_size={COUNT}, seed=4.0>(logits)"
    flips, classes = draw(backend, body, LIKE | {"logits": np.insert(logits, 1, -np.inf, 1)})
    np.testing.assert_allclose([flips.mean(), *np.bincount(classes[0]) / COUNT], [0.3, 0.2, 0, 0.5, 0.3], atol=0.01)
    assert 1 not in classes


def test_a_seed_gives_one_series_on_every_backend_and_no_seed_a_fresh_one(backend):
    body = "y = RandomUniformLike<seed=7.0>(x) y1 = RandomUniformLike(x) y2 = RandomUniformLike(x)"
    twin = "webgl1" if backend == "webgl1" else "numpy"  # its draws fall back to the host, which counts otherwise
    one, other = draw(backend, body, runs=2), draw(twin, body, runs=2)
    np.testing.assert_array_equal(one[::3], other[::3])
    assert len({y.tobytes() for y in one + other}) == 10


def test_each_trip_of_a_loop_draws_anew(backend):
    body = """y = Loop<body = b (int64 i, bool c) => (bool d, float[4] r) {
        d = Identity(c) r = RandomUniform<shape=[4], seed=1.0>() }>(n, t)"""
    for trips in (3, 200):
        (rows,) = draw(backend, body, {"n": np.array(trips), "t": np.array(True)})
        assert len(np.unique(rows, axis=0)) == trips


def test_dropout_with_no_seed(compute_backend):
    feeds = LIKE | {"ratio": np.array(0.25, np.float32), "training": np.array(True)}
    y, mask = draw(compute_backend, "y, y1 = Dropout(x, ratio, training)", feeds)
    assert abs(mask.mean() - 0.75) < 0.02
    np.testing.assert_allclose(y, mask * 0.4, rtol=1e-6)


def test_a_row_with_no_possible_class_is_an_error(backend):
    with pytest.raises(glinfer.errors.InputError, match="Multinomial"):
        draw(backend, "y = Multinomial(x)", {"x": np.float32([[0, np.nan]])})


def test_a_model_that_draws_can_be_prepared(backend):
    model = make_model("y = RandomUniformLike<seed=1.0>(x)", {"x": ("float32", ["n"])})
    feeds = {"x": np.zeros(5, np.float32)}
    with glinfer.InferenceSession(model, backend) as prepared, glinfer.InferenceSession(model, backend) as plain:
        prepared.prepare({"n": (2, 8)})
        np.testing.assert_array_equal(prepared.run(None, feeds), plain.run(None, feeds))
