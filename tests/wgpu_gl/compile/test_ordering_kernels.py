"""The Scan, Sort and Scatter kernels against NumPy, and that one plan of each serves every length."""

import numpy as np
import pytest

import glinfer
from glinfer import tensor as T
from support.any_length import AnyLength
from support.models import assert_close, check, make_model, noise

pytest.importorskip("glinfer_wgpu_gl")


def integers(high, *shape):
    return np.random.default_rng([high, *shape]).integers(0, high, shape)


def test_one_scan_serves_every_length(compute_backend):
    with AnyLength(compute_backend, lambda x: T.scan("add", x), [(np.int32, ["rows", "n"])]) as scan:
        for shape in [(3, 1), (70, 9), (2, 256), (1, 257), (2, 70_001)]:
            x = integers(99, *shape).astype(np.int32)
            assert_close(scan(x), [x.cumsum(-1, dtype=np.int32)])


@pytest.mark.parametrize(
    ("op", "ufunc", "dtype", "shape"),
    [
        ("add", np.add, np.float32, (2, 3, 5000)),
        ("mul", np.multiply, np.int64, (50, 13)),
        ("max", np.maximum, bool, (3, 40)),
    ],
)
def test_scans_of_fixed_shapes(compute_backend, op, ufunc, dtype, shape):
    x = (integers(20, *shape) > 18 if dtype is bool else integers(999, *shape) | 1).astype(dtype)
    with AnyLength(compute_backend, lambda x: T.scan(op, x), [(dtype, shape)]) as scan:
        assert_close(scan(x), [ufunc.accumulate(x, -1)], 0)


def test_one_selection_serves_every_length_and_count(compute_backend):
    def select(x, like):
        return T.argsort(x, descending=True, count=like.shape[0])

    with AnyLength(compute_backend, select, [(np.float32, ["rows", "n"]), (np.float32, ["k"])]) as top:
        for rows, length, count in [
            (2, 1, 1),
            (5, 7, 3),
            (1, 1024, 1),
            (2, 1025, 1025),
            (1, 3000, 64),
            (1, 40_000, 1100),
        ]:
            x = integers(500, rows, length).astype(np.float32) - 9
            x[x == 7], x[x == 8], x[x == 9], x[x == 1] = np.nan, np.inf, -np.inf, -0.0
            keys = np.nan_to_num(x, nan=2000, posinf=1000, neginf=-1000)
            assert_close(top(x, noise(count)), [np.argsort(-keys, kind="stable")[:, :count].astype(np.int32)])


@pytest.mark.parametrize(
    ("dtype", "shape", "count"),
    [(np.int64, (2, 2500), 2500), (np.uint64, (9, 33), 5), (np.int8, (300, 8), 2), (np.uint32, (1, 20_000), 50)],
)
def test_sorts_of_fixed_shapes(compute_backend, dtype, shape, count):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x[:, ::3], x[:, 1], x[:, -1] = x[:, :1], limits.min, limits.max
    with AnyLength(compute_backend, lambda x: T.argsort(x, count=count), [(dtype, shape)]) as sort:
        assert_close(sort(x), [np.argsort(x, kind="stable")[:, :count].astype(np.int32)])


@pytest.mark.parametrize("op", [None, "add"])
def test_one_scatter_serves_every_size(compute_backend, op):
    inputs = [(np.int32, [1, "rows", 2]), (np.int32, [1, "n"]), (np.int32, [1, "n", 2])]
    with AnyLength(compute_backend, lambda *x: T.scatter(*x, op), inputs) as scatter:
        # The last has targets with more updates than a shader's loop may take one by one.
        for rows, count in [(1, 1), (900, 3), (50, 1500), (2, 140_000)]:
            x, updates = (integers(99, 1, n, 2).astype(np.int32) for n in (rows, count))
            positions, want = integers(rows, 1, count).astype(np.int32), x.copy()
            if op is None:
                want[0, positions[0]] = updates[0]
            else:
                np.add.at(want[0], positions[0], updates[0])
            assert_close(scatter(x, positions, updates), [want])


@pytest.mark.parametrize("reduction", ["mul", "min"])
def test_other_reductions(compute_backend, reduction):
    feeds = {"x": noise(9, 3), "i": integers(7, 600, 3), "u": 1 + noise(600, 3) / 50}
    check(compute_backend, f'y = ScatterElements<reduction="{reduction}">(x, i, u)', feeds)


def test_a_sum_has_the_same_bits_in_every_run(compute_backend):
    feeds = {"x": noise(3, 4), "i": integers(3, 2000, 1), "u": noise(2000, 4)}
    model = make_model('y = ScatterND<reduction="add">(x, i, u)', feeds)
    with glinfer.InferenceSession(model, backend=compute_backend, host_fallback=False) as session:
        assert len({session.run(None, feeds)[0].tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize("shape", [(64, 300), ("rows", "n")])
def test_bools_pass_between_threads_as_words(compute_backend, shape):
    """As bools they are mixed up by wgpu on NVIDIA, which no software renderer shows."""

    def combined(x):
        return [T.reduce_axes("max", x, [1]), T.reduce_axes("min", ~x, [1]), T.scan("max", x)]

    x = np.arange(300) == 5 * np.arange(64)[:, None]
    with AnyLength(compute_backend, combined, [(bool, shape)], limits={"cores": 132}) as run:
        assert_close(run(x), [x.any(1), (~x).all(1), np.maximum.accumulate(x, 1)])
        sources = [shader.source for shader in run._executable.program.shaders]
    assert any("exchange_bool" in text for text in sources)
    assert not any("shared bool" in text or "array<bool" in text for text in sources)
