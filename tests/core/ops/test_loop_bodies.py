"""What a Loop's body declares, and the work that a Loop does on a growing sequence."""

import sys

import numpy as np
import onnx.parser
import pytest

import glinfer
from glinfer._ops.control.appended import Appended
from support.models import assert_close, check, make_model, noise, onnxruntime_run

f32, i64 = np.float32, np.int64


@pytest.mark.parametrize("fixed", [True, False], ids=["unrolled", "driven"])
@pytest.mark.parametrize("cond", ["always", '""'])
def test_a_counter_and_a_condition_may_have_an_axis(backend, fixed, cond):
    body = f"""y, y_go, y_pairs = Loop(trips, {cond}) <body = step (int64[1] i, bool[1] go)
                                                       => (bool[1] on, int64[1] r, bool[1] s, float[2] pair) {{
        on = Identity(go)
        r = Identity(i)
        s = Identity(go)
        both = Concat<axis=0>(i, i)
        pair = Gather(x, both)
    }}>"""
    trips = {"trips": np.array([3])}
    check(backend, body, {"x": noise(3)} | ({} if fixed else trips), {"always": [True]} | (trips if fixed else {}))


@pytest.mark.parametrize(("declared", "given", "shape"), [("bool[1]", True, (2, 1)), ("bool", [True], (2,))])
def test_the_first_condition_takes_the_declared_rank(backend, declared, given, shape):
    body = f"""y = Loop(trips, first) <body = step (int64 i, {declared} go) => ({declared} on, {declared} r) {{
        on = Identity(go)
        r = Not(go)
    }}>"""
    for feeds, constants in (({}, {"first": given}), ({"first": np.array(given)}, {})):
        session = glinfer.InferenceSession(make_model(body, feeds, constants | {"trips": 2}), backend=backend)
        assert_close(session.run(None, feeds), [np.zeros(shape, bool)])


@pytest.mark.parametrize("declared", ["float[-1, 3]", "float[k, ?]", "float[]", ""])
@pytest.mark.parametrize(("size", "rows"), [(2, 2), ("n", 0), (-1, 0)])
def test_no_trips_give_the_sizes_that_are_known_without_running(declared, size, rows):
    """The shapes are onnxruntime's. The body would fail if it ran."""
    body = f"""y = Loop(trips, "") <body = step (int64 i, bool go) => (bool on, {declared} r) {{
        on = Identity(go)
        item = Gather(nothing, i)
        r = Add(x, item)
    }}>"""
    feeds = {"x": noise(2, 3), "nothing": f32([]), "trips": np.array(0)}
    model = make_model(body, feeds | {"x": (f32, [size, 3])})
    assert_close(glinfer.InferenceSession(model, backend="numpy").run(None, feeds), [noise(0, rows, 3)])


def test_an_output_of_no_trips_joins_others(backend):
    body = """none = Loop(trips, "") <body = step (int64 i, bool go) => (bool on, float[-1] r) {
        on = Identity(go)
        r = Neg(x)
    }>
    y = Concat<axis=0>(none, more)"""
    check(backend, body, {"x": noise(2), "more": noise(3, 2), "trips": np.array(0)})


def test_a_scan_of_no_batch_has_empty_outputs(backend):
    body = """y, y_rows = Scan("", first, x) <num_scan_inputs=1,
        body = step (float[-1] sum, float[-1] item) => (float[-1] next, float[-1] row) {
            next = Add(sum, item)
            row = Neg(next)
        }>"""
    feeds = {"first": noise(0, 2), "x": noise(0, 3, 2)}
    session = glinfer.InferenceSession(make_model(body, feeds, opset=8), backend=backend)
    assert_close(session.run(None, feeds), list(feeds.values()))


GROWING = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
    test (int64 trips, float[2] x) => (seq(float[2]) y) <int64 zero = {0}, int64 last = {-1}, int64 one = {1}> {
        first = SequenceConstruct(x)
        y = Loop(trips, "", first) <body = step (int64 i, bool go, seq(float[2]) s) => (bool on, seq(float[2]) t) {
            on = Identity(go)
            BODY
        }>
    }
    <domain: "local", opset_import: ["": 18]> Append (items, item) => (more) { more = SequenceInsert(items, item) }"""
BODIES = {
    "append": "v = Neg(x) t = SequenceInsert(s, v)",
    "read": """a = SequenceAt(s, zero) b = SequenceAt(s, i) v = Add(a, b)
        n = SequenceLength(s) t = SequenceInsert(s, v, n)""",
    "push and pop": "a = SequenceInsert(s, x) b = SequenceErase(a, last) v = Neg(x) t = SequenceInsert(b, v)",
    "branch": """c = Equal(i, i) t = If(c) <then_branch = yes () => (seq(float[2]) a) { a = SequenceInsert(s, x) },
        else_branch = no () => (seq(float[2]) b) { b = Identity(s) }>""",
    "nested": """t = Loop(one, "", s) <body = inner (int64 j, bool g, seq(float[2]) p) => (bool h, seq(float[2]) q) {
        h = Identity(g) q = SequenceInsert(p, x) }>""",
    "function": "t = local.Append(s, x)",
}


def lines_run(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("body", BODIES)
def test_a_loop_on_a_growing_sequence_is_linear(body):
    model = onnx.parser.parse_model(GROWING.replace("BODY", BODIES[body]))
    session = glinfer.InferenceSession(model, backend="numpy", host_fallback=False)
    few, many = ({"trips": np.array(trips), "x": f32([1, 2])} for trips in (40, 320))
    [got] = session.run(None, few)
    assert type(got) is list
    assert_close(got, onnxruntime_run(model, few)[0])
    assert lines_run(lambda: session.run(None, many)) < 8.5 * lines_run(lambda: session.run(None, few))


def test_a_sequence_is_unchanged_by_what_is_appended_to_it(backend):
    body = """
        none = SequenceEmpty()
        s = Loop(trips, "", none) <body = step (int64 i, bool go, seq(float[2]) s0) => (bool on, seq(float[2]) s1) {
            on = Identity(go)
            f = Cast<to=1>(i)
            v = Add(x, f)
            s1 = SequenceInsert(s0, v)
        }>
        negated = Neg(x)
        a = SequenceInsert(s, x)
        b = SequenceInsert(s, negated)
        c = SequenceErase(a, one)
        d = SequenceInsert(b, x, one)
        y = ConcatFromSequence<axis=0>(s) y_a = ConcatFromSequence<axis=0>(a) y_b = ConcatFromSequence<axis=0>(b)
        y_c = ConcatFromSequence<axis=0, new_axis=1>(c) y_d = ConcatFromSequence<axis=0, new_axis=1>(d)"""
    check(backend, body, {"x": noise(2), "trips": np.array(3)}, {"one": 1})


@pytest.mark.parametrize("start", [0, 3])
def test_every_version_of_an_appended_list_has_its_own_items(start):
    versions = [list(range(start))]
    for item in range(start, 70):
        versions.append(Appended(versions[-1], item))
    for length, version in enumerate(versions, start):
        want = list(range(length))
        assert [version[n] for n in range(-length, length)] == want + want == version + version
        assert version[1:] == want[1:]
        with pytest.raises(IndexError):
            version[length]
