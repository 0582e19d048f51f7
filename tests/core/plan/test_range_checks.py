"""An index out of range is an InputError, whatever the planner makes of its node."""

import numpy as np
import pytest

import glinfer
from glinfer.errors import InputError
from support.models import assert_close, check, make_model, noise, onnxruntime_run
from support.planned import schedules_of

i64 = np.int64
ROW, CUBE, IMAGE = noise(1, 4), noise(1, 1, 4), noise(1, 1, 1, 1)
NUMBERS = {"t": i64([1, 2, 3]), "zero": i64([0]), "one": i64([1]), "two": i64([2])}

#: Each indexes an axis of length 1 by `i`: the node, its other inputs, and the shape of `i`.
OPERATORS = {
    "Gather": ("Gather(a, i)", {"a": ROW}, [2]),
    "GatherElements": ("GatherElements(a, i)", {"a": ROW}, [2, 4]),
    "GatherND": ("GatherND(a, i)", {"a": CUBE}, [3, 2]),
    "ScatterElements": ("ScatterElements(a, i, a)", {"a": ROW}, [1, 4]),
    "ScatterND": ("ScatterND(a, i, a)", {"a": ROW}, [1, 1]),
    "TensorScatter": ("TensorScatter(a, a, i)", {"a": CUBE}, [1]),
    "TensorScatter of nothing": ("TensorScatter(a, b, i)", {"a": CUBE, "b": noise(1, 0, 4)}, [1]),
    "ReverseSequence": ("ReverseSequence(a, i)", {"a": ROW}, [4]),
    "NLL": ("NegativeLogLikelihoodLoss<ignore_index=-100>(a, i)", {"a": ROW.T}, [4]),
    "SoftmaxCrossEntropyLoss": ("SoftmaxCrossEntropyLoss(a, i)", {"a": ROW.T}, [4]),
    "MaxUnpool": ("MaxUnpool<kernel_shape=[1,1]>(a, i)", {"a": IMAGE}, [1, 1, 1, 1]),
    "RoiAlign": ("RoiAlign(a, b, i)", {"a": IMAGE, "b": np.float32([[0, 0, 1, 1]])}, [1]),
    "RotaryEmbedding": ("RotaryEmbedding(a, b, b, i)", {"a": noise(1, 1, 2, 8), "b": ROW}, [1, 2]),
    "Gather of nothing": ("Gather(a, i)", {"a": noise(1, 0)}, [2]),
}


@pytest.mark.parametrize("source", ["input", "computed", "constant"])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_axis_of_one(backend, name, source):
    node, constants, shape = OPERATORS[name]
    good = np.zeros(shape, i64)
    bad = good.copy()
    bad.flat[-1] = 7
    if source == "constant":
        session = glinfer.InferenceSession(make_model(f"y = {node}", {}, constants | {"i": bad}, 24), backend)
    else:
        body = f"i = {'Identity' if source == 'input' else 'Abs'}(x) y = {node}"
        session = glinfer.InferenceSession(make_model(body, {"x": good}, constants, 24), backend)
        session.run(None, {"x": good})
    with session, pytest.raises(InputError, match=f"{node[:6]}.*index 7 is out of range"):
        session.run(None, {} if source == "constant" else {"x": bad})


USES = {
    "a bound": "y = Slice(x, zero, g)",
    "a shape": "y = ConstantOfShape(g)",
    "a shape that fails if it is clamped": "s = Mod(g, three) n = Sub(s, one) r = Expand(one, n) y = Identity(r)",
    "a condition": """c = Greater(g, one) y = If<
        then_branch = a () => (float[9] p) { p = Neg(x) }, else_branch = b () => (float[9] q) { q = Abs(x) }>(c)""",
    "only its shape": "y = Shape(g)",
    "no elements of it": "y = Slice(g, zero, zero)",
    "an output": "y = Identity(g)",
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("index", ["i = Identity(k)", "i = Mul(k, one)", "i = Shape(v)"])
def test_a_node_that_is_evaluated_while_planning(backend, index, use):
    """The index changes from run to run, so it becomes a symbol before it leaves the range."""
    inputs = {"x": noise(9), "k": i64([0]), "v": ("float32", ["n"])}
    constants = NUMBERS | {"t": i64([1, 2, 2, 1, 2, 3]), "three": i64([3])}
    model = make_model(f"{index} g = Gather(t, i) {USES[use]}", inputs, constants)
    with glinfer.InferenceSession(model, backend) as session:
        for n in (7, 2, 3, 4, 6, 3):
            feeds = {"x": noise(9), "k": i64([n]), "v": noise(n)}
            if n < 6:
                assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
            else:
                with pytest.raises(InputError, match=rf"^Gather[^:]*: the index {n} is out of range.* -6\.\.5"):
                    session.run(None, feeds)


def test_an_axis_that_shrinks_below_a_constant_index(backend):
    model = make_model("y = Gather(x, two)", {"x": ("float32", ["n"])}, NUMBERS)
    with glinfer.InferenceSession(model, backend) as session:
        for n in (4, 5, 3):
            session.run(None, {"x": noise(n)})
        for n in (2, 1, 0):
            with pytest.raises(InputError, match="out of range"):
                session.run(None, {"x": noise(n)})


@pytest.mark.parametrize("index", [2**24 + 1, 2**32, -(2**63)])
def test_a_huge_index(backend, index):
    model = make_model("y = Gather(t, i)", {"i": i64([0])}, NUMBERS)
    with glinfer.InferenceSession(model, backend) as session, pytest.raises(InputError, match=f"index {index} is"):
        session.run(None, {"i": i64([index])})


@pytest.mark.parametrize("trips", [0, 2])
def test_a_loop_checks_only_the_trips_that_it_makes(backend, trips):
    body = "y = Loop<body = b (int64 n, bool c) => (bool d, r) { d = Identity(c) r = Gather(a, i) }>(trips, yes)"
    model = make_model(body, {"i": i64([7])}, {"a": ROW, "trips": i64(trips), "yes": True})
    with glinfer.InferenceSession(model, backend) as session:
        if trips:
            with pytest.raises(InputError, match="index 7"):
                session.run(None, {"i": i64([7])})
        else:
            assert session.run(None, {"i": i64([7])})[0].shape == (0, 1, 4)


def test_gather_block_quantized_gives_zeros_as_onnxruntime_defines(backend):
    constants = {"d": np.ones((1, 16), np.uint8), "s": noise(1, 1)}
    body = "y = com.microsoft.GatherBlockQuantized<bits=8, block_size=16>(d, i, s)"
    check(backend, body, {"i": i64([7, 0, -2])}, constants, opset=21)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("g = Gather(row, k) y = Add(g, x)", 1),
        ("i = Add(k, one) g = Gather(t, i) y = Slice(x, zero, g)", 1),
        ("s = Shape(x) i = Div(s, two) g = Gather(t, i) y = Slice(x, zero, g)", 1),
        ("c = Cast<to=9>(k) i = Cast<to=7>(c) j = Concat<axis=0>(zero, i) y = GatherND(row, j)", 1),
        ("i = Abs(k) y1 = Gather(x, i) y2 = GatherElements(x, i)", 3),
    ],
)
def test_checks_read_back_no_more_than_they_must(body, outputs):
    feeds = {"x": noise(4), "k": i64([0])}
    (schedule,) = schedules_of(make_model(body, feeds, NUMBERS | {"row": ROW}), feeds)
    assert len(schedule.outputs) == outputs


def test_a_prompt_does_not_compute_lengths_only_to_check_them():
    body = """
        n = Abs(lengths)
        y1, y2, y3 = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(q, q, q, past, past, n, total)
    """
    feeds = {"q": noise(1, 3, 8), "past": noise(1, 1, 0, 8), "lengths": np.int32([2])}
    (schedule,) = schedules_of(make_model(body, feeds, {"total": np.int32(3)}), feeds)
    assert all(output.dtype == np.float32 for output in schedule.outputs)
