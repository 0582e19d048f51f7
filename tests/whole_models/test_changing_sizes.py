"""On the compute backends, at most one run after the first waits for planning or compiling, whatever the sizes."""

import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import onnx
import pytest

import glinfer
from glinfer._executor import planner
from glinfer.errors import InputError
from support.compute_plans import LARGE_GPU
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.transformers import CACHE, DECODERS, ENCODER, HEADS, tokens

DETECTOR = make_model(
    """a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first) r = Relu(a) b = Conv<pads=[1,1,1,1], group=8>(r, depthwise)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b) u = Resize(p, "", twice) j = Concat<axis=1>(u, r)
    c = Conv(j, last) y = Reshape(c, flat) y_mean = GlobalAveragePool(c)""",
    {"x": ("float32", ["batch", 3, "height", "width"])},
    {
        "first": noise(8, 3, 3, 3), "depthwise": noise(8, 1, 3, 3), "last": noise(12, 16, 1, 1),
        "twice": np.float32([1, 1, 2, 2]), "flat": [0, 12, -1],
    },
)  # fmt: skip
ROWS = {"x": ("float32", ["n", "m"])}
SHAPES = [(3, 3), (1, 1), (0, 4), (5, 1), (1, 700), (2, 9000), (600, 2), (7, 7)]
BOUNDS = dict.fromkeys(["start", "end"], ("int64", [1]))


class Waits:
    """Counts the runs of a session that made a plan or compiled a shader."""

    def __init__(self, session):
        self.session, self.count = session, 0

    def _work(self):
        device = self.session._context.device
        return self.session._context.plans_made, device.call(device.describe)["programs_compiled"]

    def run(self, feeds, **options):
        before, results = self._work(), self.session.run(None, feeds, **options)
        self.count += self._work() != before
        return results


def assert_waits_twice_at_most(backend, model, all_feeds, oracle=onnxruntime_run, **options):
    with glinfer.InferenceSession(model, backend, **{"host_fallback": False, **options}) as session:
        waits = Waits(session)
        for feeds in all_feeds:
            assert_close(waits.run(feeds), oracle(model, feeds), 1e-4)
        assert 1 <= waits.count <= 2


def turn(new, past, batch=1):
    return tokens(new, new + past, batch) | {name: noise(batch, HEADS, past, 16) for name in CACHE}


@pytest.mark.parametrize("form", DECODERS)
def test_a_chat(compute_backend, form):
    turns = [(29, 0), (1, 29), (1, 30), (11, 31), (2, 42), (170, 44), (1, 214), (1, 0), (1, 1), (2, 2), (23, 0)]
    feeds = [*(turn(*sizes) for sizes in turns), turn(1, 5, batch=3)]
    assert_waits_twice_at_most(compute_backend, DECODERS[form], feeds)


def test_an_encoder_whose_batch_and_length_are_equal_at_first(compute_backend):
    sizes = [(4, 4), (1, 1), (3, 200), (32, 2), (1, 17)]
    assert_waits_twice_at_most(compute_backend, ENCODER, [tokens(n, n, batch) for batch, n in sizes])


@pytest.mark.parametrize("limits", [{}, LARGE_GPU], ids=["this device", "a large one"])
def test_a_detector(compute_backend, limits):
    sizes = [(1, 32, 32), (1, 4, 4), (2, 64, 20), (5, 8, 100), (1, 256, 192)]
    feeds = [{"x": noise(batch, 3, height, width)} for batch, height, width in sizes]
    assert_waits_twice_at_most(compute_backend, DETECTOR, feeds, limits=limits)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = ReduceSum(x, one) y1 = ReduceMax(x, zero)",
        "y = ArgMax<axis=1>(x)",
        "y = CumSum(x, axis)",
        "t = Transpose(x) y = MatMul(x, t)",
        "y = Concat<axis=0>(x, x)",
        "k = Shape<start=1>(x) y, y1 = TopK(x, k)",
    ],
)
@pytest.mark.parametrize("backend", ["wgpu"], indirect=True)
def test_sizes_of_zero_and_one(backend, body):
    model = make_model(body, ROWS, {"zero": [0], "one": [1], "axis": np.int64(1)})
    assert_waits_twice_at_most(backend, model, [{"x": noise(*shape)} for shape in SHAPES], limits=LARGE_GPU)


def test_a_product_of_no_depth_is_zero(compute_backend):
    model = make_model("y = MatMul(a, b)", {"a": ("float32", ["m", "k"]), "b": ("float32", ["k", "n"])})
    sizes = [(9, 5, 9), (9, 0, 9), (1, 0, 9), (0, 0, 0), (9, 1, 1)]
    feeds = [{"a": noise(m, k), "b": noise(k, n)} for m, k, n in sizes]
    assert_waits_twice_at_most(compute_backend, model, feeds, lambda _, x: [x["a"] @ x["b"]])


def test_bounds_that_are_fed(compute_backend):
    body = "y = Slice(x, start, end) a = Squeeze(start) b = Squeeze(end) y1 = Range(a, b, one)"
    model = make_model(body, {"x": ("float32", [9])} | BOUNDS, {"one": np.int64(1)})
    bounds = [(1, 5), (-3, -1), (-20, 4), (4, 4), (5, -7), (0, 1), (-2, 100)]
    feeds = [{"x": noise(9), "start": np.int64([start]), "end": np.int64([end])} for start, end in bounds]
    assert_waits_twice_at_most(compute_backend, model, feeds)


def test_sizes_that_depend_on_data(compute_backend):
    body = """big = Greater(x, limit) at = NonZero(big) rows = Transpose(at) chosen = GatherND(x, rows)
        y = Exp(chosen) y1 = ScatterND(x, rows, y)"""
    model = make_model(body, {"x": ("float32", [40, 30]), "limit": ("float32", [])})
    limits = [1, 9, np.sort(noise(40, 30), None)[-2], -9]
    feeds = [{"x": noise(40, 30), "limit": np.array(limit, np.float32)} for limit in limits]
    assert_waits_twice_at_most(compute_backend, model, feeds, host_fallback=True)


def test_an_axis_may_begin_to_broadcast(compute_backend):
    model = make_model("y = Add(a, b)", {"a": ("float32", ["n"]), "b": ("float32", ["m"])})
    with glinfer.InferenceSession(model, compute_backend) as session:
        for n, m in [(1, 1), (4, 4), (4, 1), (9, 1), (1, 5), (6, 6)]:
            assert_close(session.run(None, {"a": noise(n), "b": noise(m, seed=1)}), [noise(n) + noise(m, seed=1)])
        assert session._context.plans_made == 3


def test_halves_are_rounded_alike_whichever_size_came_first(compute_backend):
    weights = {f"w{n}": noise(64, 64, seed=n) / 8 for n in range(3)}
    body = "a = MatMul(x, w0) b = Tanh(a) c = MatMul(b, w1) d = Tanh(c) y = MatMul(d, w2)"
    model, seen = make_model(body, {"x": ("float32", ["n", 64])}, weights), {}
    for order in ([1, 70, 2], [70, 2, 1], [2]):
        with glinfer.InferenceSession(model, compute_backend, precision="float16") as session:
            for n in order:
                results = session.run(None, {"x": noise(n, 64)})
                assert_close(results, seen.setdefault(n, results), 0)
                assert_close(results, onnxruntime_run(model, {"x": noise(n, 64)}), 3e-3)


@pytest.mark.parametrize("form", DECODERS)
def test_nothing_waits_after_prepare(compute_backend, form):
    with glinfer.InferenceSession(DECODERS[form], compute_backend) as session:
        session.prepare({"batch": (1, 2), "length": (1, 64), "past": (0, 128), "total": (1, 192)})
        waits = Waits(session)
        for feeds in (turn(1, 0), turn(64, 128), turn(1, 77, batch=2), turn(9, 0, batch=2), turn(90, 3)):
            assert_close(waits.run(feeds), onnxruntime_run(DECODERS[form], feeds), 1e-4)
        assert waits.count == 0


def test_prepare_serves_every_backend(backend):
    model = make_model("y = Add(a, b)", {"a": ("float32", ["n", 3]), "b": ("float32", ["m", 3])})
    with glinfer.InferenceSession(model, backend) as session:
        session.prepare({"n": (1, 40), "m": (1, 40)})
        before = session._context.plans_made
        for n, m in [(1, 1), (37, 37), (3, 1), (1, 40), (2, 2)]:
            assert_close(session.run(None, {"a": noise(n, 3), "b": noise(m, 3)}), [noise(n, 3) + noise(m, 3)])
        assert session._context.plans_made == before


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"width": (1, 2)}, "no axis 'width': its named axes are 'batch', 'length', 'total'"),
        ({"batch": (3, 1)}, "the range of 'batch'"),
        ({"batch": "8"}, "the range of 'batch'"),
        ([1, 2], "must be a dict"),
    ],
)
def test_prepare_names_what_is_wrong(sizes, message):
    with pytest.raises(InputError, match=message):
        glinfer.InferenceSession(ENCODER, "numpy").prepare(sizes)


def test_the_command_fills_the_plan_cache(compute_backend, tmp_path, monkeypatch):
    def prepare(backend):
        command = ["prepare", tmp_path / "m.onnx", "--size", "height=4:64", "--size", "batch=1", "--backend", backend]
        return subprocess.run([sys.executable, "-m", "glinfer", *command], capture_output=True, text=True, timeout=300)

    onnx.save(DETECTOR, tmp_path / "m.onnx")
    monkeypatch.delenv("GLINFER_TEST_MATRIX_UNITS", raising=False)  # the command does not force them
    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path / "m.onnx"))
    assert "nothing was stored: cannot write" in prepare(compute_backend).stderr
    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path))
    assert "keeps no plans" in prepare("numpy").stderr
    assert prepare(compute_backend).returncode == 0
    session = glinfer.InferenceSession(tmp_path / "m.onnx", compute_backend)
    with session, mock.patch.object(planner.Planner, "plan", side_effect=RuntimeError):
        feeds = {"x": noise(1, 3, 12, 40)}
        assert_close(session.run(None, feeds), onnxruntime_run(DETECTOR, feeds), 1e-4)


def test_planning_holds_up_no_other_session(backend):
    model, x = make_model("y = Relu(x)", ROWS), noise(2, 3)
    planning, has_run = threading.Event(), threading.Event()

    def slowly(*arguments, make=planner.make_schedule):
        planning.set()
        assert has_run.wait(30)
        return make(*arguments)

    with glinfer.InferenceSession(model, backend) as warm, glinfer.InferenceSession(ENCODER, backend) as cold:
        warm.run(None, {"x": x})
        cold._plan_cache, results = None, []
        with mock.patch.object(planner, "make_schedule", slowly):
            thread = threading.Thread(target=lambda: results.extend(cold.run(None, tokens(5, 5))))
            thread.start()
            assert planning.wait(30)
            assert_close(warm.run(None, {"x": x}), [x.clip(0)])
            has_run.set()
            thread.join()
        assert_close(results, onnxruntime_run(ENCODER, tokens(5, 5)), 1e-4)
