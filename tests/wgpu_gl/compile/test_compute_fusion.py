"""Steps that the compute backends leave out: concatenations written in place, and maps taken into a product's loads."""

import numpy as np
import pytest

import glinfer
from support.compute_plans import LARGE_GPU, run
from support.models import assert_close, make_model, noise, onnxruntime_run

X = noise(2, 8, 5, 7)
WEIGHTS = {f"w{n}": noise(n, 8, 1, 1) for n in (4, 6, 8, 12)} | {"v": noise(4, 20, 3, 3), "u": noise(8, 24, 1, 1)}
WEIGHTS |= {"gain": noise(8, 1, 1), "shift": noise(8, 1, 1, seed=1), "square": noise(8, 8, 3, 3)}
PAIR = "a = Conv(x, w8) b = Conv(x, w12) c = Concat<axis=1>(a, b)"
READ = "Conv<pads=[1,1,1,1]>(c, v)"
#: A model, and how many tensors lie within another.
JOINS = {
    "branches": (f"{PAIR} y = {READ}", 2),
    "dense": (f"{PAIR} d = {READ} e = Softmax<axis=1>(d) f = Concat<axis=1>(a, b, e) y = Conv(f, u)", 4),
    "a part that others read": (f"{PAIR} y = {READ} y1 = Conv<pads=[1,1,1,1]>(a, square) y2 = GlobalMaxPool(b)", 2),
    "rows that are an output": ("a = Softmax(x) b = LogSoftmax(x) y = Concat<axis=0>(a, b)", None),
    "a part made from its neighbour": (f"a = Conv(x, w8) b = Conv(a, w12) c = Concat<axis=1>(a, b) y = {READ}", 0),
    "a part given twice": (f"a = Conv(x, w8) b = Conv(x, w4) c = Concat<axis=1>(a, b, a) y = {READ}", 0),
    "a part of two": (f"{PAIR} y = {READ} d = Conv(x, w4) e = Concat<axis=1>(a, d, b) y1 = Conv(e, u)", 2),
    "parts that end within a vector": ("a = Conv(x, w6) n = Neg(x) b = Conv(n, w6) d = Conv(x, w8) "
                                       f"c = Concat<axis=1>(a, b, d) y = {READ}", 0),
    "an input": (f"b = Conv(x, w12) c = Concat<axis=1>(x, b) y = {READ}", None),
    "two axes": (f"{PAIR} n = Neg(x) p = Conv(n, w12) q = Conv(n, w8) r = Concat<axis=1>(p, q) y = {READ} "
                 "y1 = Conv(r, v) s = Concat<axis=2>(c, r) y2 = Conv(s, v)", None),
}  # fmt: skip


@pytest.mark.parametrize("name", JOINS)
def test_concat_in_place(compute_backend, name):
    body, aliases = JOINS[name]
    model = make_model(body, {"x": ("float32", ["n", 8, "h", "w"])}, WEIGHTS)
    for runs in ([X], [X, noise(3, 8, 5, 7), noise(4, 8, 9, 4), noise(5, 8, 6, 11)]):
        outputs, plan = run(compute_backend, model, [{"x": x} for x in runs])
        assert_close(outputs, [y for x in runs for y in onnxruntime_run(model, {"x": x})])
        assert aliases is None or len(plan.schedule.aliases) == aliases


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_an_output_that_is_joined_in_place_can_stay_on_the_device(compute_backend, dtype):
    x = np.abs(noise(3, 8, 5) * 20).astype(dtype)
    model = make_model(
        "a = ReduceMax(x, last) b = ReduceMin(x, last) y = Concat<axis=1>(a, b)", {"x": x}, {"last": [2]}
    )
    want = np.concatenate([x.max(2, keepdims=True), x.min(2, keepdims=True)], 1)
    outputs, plan = run(compute_backend, model, [{"x": x}])
    with glinfer.InferenceSession(model, compute_backend) as session:
        outputs += map(np.asarray, session.run(None, {"x": x}, keep_on_device=["y"]))
    assert_close(outputs, [want, want], 0)
    assert len(plan.schedule.steps) == 2


def test_concat_in_place_in_halves_and_past_a_binding(compute_backend):
    feeds = {"x": noise(2, 8, 16, 16)}
    model = make_model(JOINS["dense"][0], feeds, WEIGHTS)
    outputs, plan = run(compute_backend, model, [feeds], precision="float16")
    assert_close(outputs, onnxruntime_run(model, feeds), 1e-2)
    assert plan.schedule.aliases
    outputs, plan = run(compute_backend, model, [feeds], limits={"binding_bytes": 32768})
    assert_close(outputs, onnxruntime_run(model, feeds))
    assert not plan.schedule.aliases


def test_a_small_early_part_does_not_keep_a_large_whole_alive(compute_backend):
    body = (
        "a = Conv(x, w4) p = Conv(x, out) q = Conv(p, back) b = Conv(q, wide) c = Concat<axis=1>(a, b) y = Conv(c, end)"
    )
    shapes = {"w4": (4, 8), "out": (512, 8), "back": (8, 512), "wide": (124, 8), "end": (4, 128)}
    feeds = {"x": X}
    model = make_model(body, feeds, {name: noise(*shape, 1, 1) for name, shape in shapes.items()})
    outputs, plan = run(compute_backend, model, [feeds])
    assert_close(outputs, onnxruntime_run(model, feeds))
    assert not plan.schedule.aliases


NORMED = "a = Conv(x, w8) y1 = GlobalMaxPool(a) m = Mul(a, gain) s = Add(m, shift) r = Relu(s)"
EXCITED = "a = Conv(x, w8) p = GlobalAveragePool(a) f = Conv(p, w8) g = Sigmoid(f) r = Mul(a, g)"
#: A model, and how many steps are maps. One lays out its input, and one its result.
PROLOGUES = {
    "a norm before": (f"{NORMED} y = Conv(r, w12)", 2),
    "squeeze and excite": (f"{EXCITED} y = Conv(r, w12)", 2),
    "padding stays zero": (f"{NORMED} y = Conv<pads=[0,0,0,1]>(r, w12)", 2),
    "a window reads each element often": (f"{NORMED} y = Conv<pads=[1,1,1,1]>(r, square)", 3),
    "another reader": (f"{NORMED} y = Conv(r, w12) y2 = GlobalMaxPool(r)", 3),
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_a_cheap_map_is_part_of_the_product_that_reads_it(compute_backend, name):
    body, maps = PROLOGUES[name]
    model = make_model(body, {"x": ("float32", ["n", 8, 9, 11])}, WEIGHTS)
    for runs in ([noise(3, 8, 9, 11)], [noise(n, 8, 9, 11) for n in (2, 3, 7)]):
        outputs, plan = run(
            compute_backend, model, [{"x": x} for x in runs], limits=LARGE_GPU if len(runs) == 1 else {}
        )
        assert_close(outputs, [y for x in runs for y in onnxruntime_run(model, {"x": x})])
        assert [step.kernel.name for step in plan.schedule.steps].count("map") == maps
