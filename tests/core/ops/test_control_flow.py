"""If, Loop, Scan, sequences and optionals."""

import signal
import threading
import types

import numpy as np
import onnx.parser
import pytest

import glinfer
from glinfer.backend import Worker
from glinfer.errors import InputError, UnsupportedError
from support.models import assert_close, check, make_model, noise, onnxruntime_run

f32, i64 = np.float32, np.int64

BRANCHES = """
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <then_branch = yes () => (float[n] a) { a = Relu(x) },
                      else_branch = no () => (float[m] b) { b = Concat<axis=0>(x, x) }>
"""
COUNTED = """
    y, y_rows = Loop(trips, "", x) <body = step (int64 i, bool go, float[3] v) => (bool on, float[3] w, float[3] row) {
        on = Identity(go)
        f = Cast<to=1>(i)
        half = Mul(v, factor)
        w = Add(half, f)
        row = Neg(w)
    }>
"""
ENDLESS = """
    y = Loop("", always, x) <body = step (int64 i, bool go, float[3] v) => (bool on, float[3] w) {
        on = Identity(go)
        w = Neg(v)
    }>
"""
SCAN = """
    y, y_rows = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                                scan_output_axes=[-1], scan_output_directions=[1],
                                body = step (float[2] sum, float[2] item) => (float[2] next, float[2] row) {
        next = Add(sum, item)
        row = Mul(next, item)
    }>
"""


def run_all(backend, model, runs, **options):
    """Compare each run with onnxruntime, and give the number of plans made by the end of each."""
    plans = []
    with glinfer.InferenceSession(model, backend=backend, **{"host_fallback": False, **options}) as session:
        for feeds in runs:
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
            plans.append(session._context.plans_made)
    return plans


def test_a_branch_follows_the_data(backend):
    model = make_model(BRANCHES, {"x": noise(3)}, {"zero": f32(0)})
    plans = run_all(backend, model, [{"x": f32(x)} for x in ([3, -1, 1], [-3, 1, 1], [5, -2, 0], [-5, 2, 0])])
    assert plans[1] == plans[3]


def test_only_the_host_node_of_a_branch_leaves_the_device():
    body = """y = If(c) <then_branch = yes () => (int64[1, n] a) { r = Relu(x) a = NonZero(r) },
                         else_branch = no () => (int64[1, m] b) { b = Constant<value = int64[1, 1] {7}>() }>"""
    feeds = {"x": f32([1, -1, 2]), "c": np.array(True)}
    session = glinfer.InferenceSession(make_model(body, feeds), backend="numpy")
    assert session.run(None, feeds)[0].tolist() == [[0, 2]]
    assert ["NonZero" in label for label in session.host_nodes] == [True]
    strict = glinfer.InferenceSession(make_model(body, feeds), backend="numpy", host_fallback=False)
    assert strict.run(None, feeds | {"c": np.array(False)})[0].tolist() == [[7]]
    with pytest.raises(UnsupportedError, match="NonZero"):
        strict.run(None, feeds)


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_a_short_fixed_loop_is_one_plan(trips):
    model = make_model(COUNTED, {"x": noise(3)}, {"trips": i64(trips), "factor": f32(0.5)})
    assert run_all("numpy", model, [{"x": noise(3)}]) == [1]


def test_a_loop_is_driven_on_the_device(backend):
    feeds = {"x": noise(3), "trips": np.array(6)}
    check(backend, COUNTED, feeds, {"factor": f32(0.5)})


def test_plans_level_off_as_the_trip_count_changes():
    model = make_model(COUNTED, {"x": noise(3), "trips": np.array(0)}, {"factor": f32(0.5)})
    plans = run_all("numpy", model, [{"x": noise(3), "trips": np.array(n)} for n in range(70)])
    assert plans[-1] <= 20
    assert plans[-1] - plans[20] <= 3


def test_a_while_loop_ends_on_its_data(backend):
    body = """y, y_count = Loop("", always, x, zero) <body = step (int64 i, bool go, float[3] v, int64 n)
                                                           => (bool on, float[3] w, int64 m) {
        w = Add(v, v)
        m = Add(n, one)
        top = ReduceMax<keepdims=0>(w)
        on = Less(top, limit)
    }>"""
    constants = {"always": True, "zero": i64(0), "one": i64(1), "limit": f32(1e9)}
    assert run_all(backend, make_model(body, {"x": noise(3)}, constants), [{"x": f32([1, 2, 3])}]) == [1]


def test_state_may_grow_and_a_slice_may_follow_the_iteration():
    body = """y = Loop(trips, "", empty) <body = step (int64 i, bool go, float[n] v) => (bool on, float[m] w) {
        on = Identity(go)
        start = Unsqueeze(i, axes)
        end = Add(start, two)
        pair = Slice(x, start, end)
        w = Concat<axis=0>(v, pair)
    }>"""
    constants = {"trips": i64(100), "empty": f32([]), "axes": i64([0]), "two": i64([2])}
    assert run_all("numpy", make_model(body, {"x": noise(101)}, constants), [{"x": noise(101)}])[0] <= 10


def test_a_loop_that_fills_a_sequence_does_not_plan_each_iteration():
    body = """
        items = SplitToSequence<keepdims=0>(x)
        count = SequenceLength(items)
        none = SequenceEmpty()
        all = Loop(count, "", none) <body = step (int64 i, bool go, seq(float[2]) s) => (bool on, seq(float[2]) t) {
            on = Identity(go)
            item = SequenceAt(items, i)
            negated = Neg(item)
            longer = SequenceInsert(s, negated)
            t = Identity(longer)
        }>
        y = ConcatFromSequence<axis=1, new_axis=1>(all)
        y_flat = ConcatFromSequence<axis=0>(all)
    """
    assert run_all("numpy", make_model(body, {"x": noise(90, 2)}), [{"x": noise(90, 2)}])[0] <= 20


def test_nested_loops_see_outer_values():
    body = """y = Loop(trips, "", x) <body = outer (int64 i, bool go, float[3] v) => (bool on, float[3] w) {
        on = Identity(go)
        w = Loop(i, "", v) <body = inner (int64 j, bool go2, float[3] p) => (bool on2, float[3] q) {
            on2 = Identity(go2)
            q = Add(p, x)
        }>
    }>"""
    for trips in (3, 20):
        check("numpy", body, {"x": noise(3)}, {"trips": i64(trips)})


def test_a_large_input_is_not_uploaded_for_each_iteration():
    body = """y = Loop(trips, "", first) <body = step (int64 i, bool go, float[500] v) => (bool on, float[500] w) {
        on = Identity(go)
        row = Gather(x, i)
        w = Add(v, row)
    }>"""
    feeds, uploaded = {"x": noise(40, 500)}, []
    model = make_model(body, feeds, {"trips": i64(40), "first": noise(500)})
    session = glinfer.InferenceSession(model, backend="numpy")
    session._context.watcher = lambda plan, _, values: uploaded.extend(plan.inputs(values))
    assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
    assert sum(value.nbytes for value in uploaded if isinstance(value, np.ndarray)) < 3 * feeds["x"].nbytes


def test_max_loop_iterations_bounds_a_loop():
    model = make_model(ENDLESS, {"x": noise(3)}, {"always": True})
    with pytest.raises(InputError, match=r"Loop 'y'.*after 50 iterations.*max_loop_iterations"):
        glinfer.InferenceSession(model, backend="numpy", max_loop_iterations=50).run(None, {"x": noise(3)})
    check("numpy", COUNTED, {"x": noise(3)}, {"trips": i64(50), "factor": f32(0.5)}, max_loop_iterations=50)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_stops_a_loop_on_a_worker():
    model = make_model(ENDLESS, {"x": noise(3)}, {"always": True})
    session = glinfer.InferenceSession(model, backend="numpy", max_loop_iterations=20_000)
    worker, seen = Worker("test"), types.SimpleNamespace(iterations=0)

    def interrupt_once(*_):
        seen.iterations += 1
        if seen.iterations == 100:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    session._context.watcher = interrupt_once
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            worker.call(lambda: session.run(None, {"x": noise(3)}))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert worker.call(lambda: seen.iterations) < 20_000
    worker.stop()


def test_scan_with_axes_and_directions(backend):
    model = make_model(SCAN, {"first": noise(2), "x": (f32, [2, "n"])})
    run_all(backend, model, [{"first": noise(2), "x": noise(2, n)} for n in (2, 7)])


def test_scan_of_nothing_keeps_its_state():
    feeds = {"first": noise(2), "x": noise(2, 0)}
    got = glinfer.InferenceSession(make_model(SCAN, feeds), backend="numpy").run(None, feeds)
    assert_close(got, [noise(2), noise(2, 0)])


@pytest.mark.parametrize("length", [3, 20])
def test_scan_8_has_a_batch_and_lengths(length):
    body = """y, y_rows = Scan(lengths, first, x) <num_scan_inputs=1, directions=[1],
        body = step (float[2] sum, float[2] item) => (float[2] next, float[2] row) {
            next = Add(sum, item)
            row = Neg(next)
        }>"""
    check("numpy", body, {"lengths": i64([length, 2]), "first": noise(2, 2), "x": noise(2, length, 2)}, opset=8)


def test_sequences_stay_on_the_device(backend):
    body = """
        parts = SplitToSequence<axis=1>(x, two)
        fewer = SequenceErase(parts, minus_two)
        more = SequenceInsert(fewer, x, zero)
        mapped = SequenceMap(more, scale) <body = each (float[2, n] a, float s) => (float[2, n] b) { b = Mul(a, s) }>
        y = ConcatFromSequence<axis=-1>(mapped)
        y_last = SequenceAt(mapped, minus_two)
    """
    check(backend, body, {"x": noise(2, 5)}, {"two": i64(2), "minus_two": i64(-2), "zero": i64(0), "scale": f32(3)})


def test_a_position_outside_a_sequence_is_an_error():
    model = make_model("s = SequenceConstruct(x, x) y = SequenceAt(s, at)", {"x": noise(2), "at": np.array(0)})
    with pytest.raises(InputError, match="position 2 is out of range for a sequence of 2"):
        glinfer.InferenceSession(model, backend="numpy").run(None, {"x": noise(2), "at": np.array(2)})


def test_an_optional_may_be_empty():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        test (optional(float[2]) maybe, float[2] x) => (float[2] y) {
            given = OptionalHasElement(maybe)
            y = If(given) <then_branch = yes () => (float[2] a) { a = OptionalGetElement(maybe) },
                           else_branch = no () => (float[2] b) { b = Neg(x) }>
        }""")
    session = glinfer.InferenceSession(model, backend="numpy", host_fallback=False)
    for maybe, want in ((None, [-1, -2]), (f32([5, 6]), [5, 6])):
        assert session.run(None, {"maybe": maybe, "x": f32([1, 2])})[0].tolist() == want
