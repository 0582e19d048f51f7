"""A half-float tensor has one value for all of its readers, and a cast to a half float rounds."""

import numpy as np
import pytest

import glinfer
from glinfer.dtypes import BFLOAT16, to_onnx
from support.models import make_model, noise
from support.planned import count_steps, schedules_of

f16, f32 = np.float16, np.float32
#: The square of the last is the greatest, and neither kind of half float holds it.
X = f32([0.5] * 99 + [1.1])
PEAK = "a = Mul(x, x) m = ReduceMax<keepdims=0>(a)"
EQUAL = "t () => (bool[100] p) { p = Equal(a, m) }"
ROUTES = {
    "the maximum is an output": f"{PEAK} y = Equal(a, m) y2 = Identity(m)",
    "a view is an output": f"{PEAK} y = Equal(a, m) y2 = Unsqueeze(m, first)",
    "into a branch": f"""{PEAK} c = Greater(m, zero)
        y = If<then_branch = {EQUAL}, else_branch = e () => (bool[100] q) {{ q = Less(a, m) }}>(c)""",
    "made in a branch": """c = Greater(zero, zero) a, b = If<then_branch = t () => (p, q) { p = Neg(x) q = Neg(x) },
        else_branch = e () => (r, r) { r = Mul(x, x) }>(c) m = ReduceMax(b) y = Equal(a, m) y2 = Identity(m)""",
    "round a loop": """a = Mul(x, x) b, s = Loop<body = b (int64 i, bool c, v) => (bool d, w, e) { d = Identity(c)
        w = Identity(v) m = ReduceMax(v) k = Cast<to=8>(m) n = CastLike(k, v) e = Equal(v, n) }>(trips, true, a)
        y = Gather(s, last)""",
    "through the host": f"{PEAK} s = Cast<to=8>(m) n = CastLike(s, a) y = Equal(a, n)",
    "through a sequence": """a = Mul(x, x) s = SequenceConstruct(a) b = SequenceAt(s, last) c = SequenceAt(s, last)
        y2 = ReduceMax(b) y = Equal(c, y2)""",
    "through float32": "a = Mul(x, x) f = Cast<to=1>(a) m = ReduceMax(f) h = CastLike(m, x) y = Equal(a, h)",
    "of constants": """a = Mul(k, k) m = ReduceMax(a) y2 = Identity(m) b = Mul(x, zero) n = Add(b, m) h = Cast<to=1>(n)
        g = CastLike(h, x) y = Equal(a, g)""",
}


def run(backend, body, feeds, constants=None, **options):
    with glinfer.InferenceSession(make_model(body, feeds, constants), backend=backend, **options) as session:
        return session.run(None, feeds)


@pytest.mark.parametrize(
    ("route", "dtype"), [*((route, f16) for route in ROUTES), *((route, BFLOAT16) for route in list(ROUTES)[:3])]
)
def test_one_element_equals_the_maximum(backend, route, dtype):
    x = X.astype(dtype)
    constants = {"zero": np.zeros((), dtype), "k": x, "first": [0], "last": -1, "trips": 20, "true": True}
    model = make_model(ROUTES[route], {"x": x}, constants, opset=21)
    with glinfer.InferenceSession(model, backend=backend) as session:
        results = dict(zip((value.name for value in model.graph.output), session.run(None, {"x": x}), strict=True))
    np.testing.assert_array_equal(results["y"], np.arange(100) == 99)


def test_an_output_is_what_its_other_readers_saw(backend):
    feeds = {"x": noise(8, 16).astype(f16)}
    body = "p = MatMul(x, w) y = Transpose(p) y2 = Cast<to=1>(p)"
    y, y2 = run(backend, body, feeds, {"w": noise(16, 16).astype(f16)})
    np.testing.assert_array_equal(y.T.astype(f32), y2)


def test_a_tensor_kept_on_the_device_is_what_the_host_reads(backend):
    feeds = {"x": X.astype(f16)}
    with (
        glinfer.InferenceSession(make_model("y = Mul(x, x)", feeds), backend=backend) as square,
        glinfer.InferenceSession(make_model("y = Cast<to=1>(x)", feeds), backend=backend) as widen,
    ):
        (kept,) = square.run(None, feeds, keep_on_device=["y"])
        np.testing.assert_array_equal(widen.run(None, {"x": kept})[0], (feeds["x"] * feeds["x"]).astype(f32))


@pytest.mark.parametrize("source", ["n = Identity(count)", "n = Shape(x)"])
def test_a_shape_is_made_of_the_value_that_other_readers_see(backend, source):
    # Three thirds are a little under 1 in float32, and 1 as a half.
    body = f"{source} h = Cast<to=10>(n) y = Mul(h, third) i = Cast<to=7>(y) y2 = ConstantOfShape(i)"
    y, y2 = run(backend, body, {"x": noise(3), "count": np.int64([3])}, {"third": f16(1 / 3)})
    assert (y.item(), y2.shape) == (1, (1,))


def test_a_tensor_with_one_reader_may_pass_the_greatest_half(backend):
    (y,) = run(backend, "a = Mul(x, x) y = Sqrt(a)", {"x": f16([3000])})
    assert y.item() == 3000


def cast_at(name, stages, dtype):
    """Text that defines `{name}2`: as `name`, or as that cast to a half float and back."""
    if name not in stages:
        return f"{name}2 = Identity({name})"
    return f"{name}1 = Cast<to={to_onnx(np.dtype(dtype))}>({name}) {name}2 = Cast<to=1>({name}1)"


def rounded_at(name, stages, dtype, value):
    return value.astype(dtype).astype(f32) if name in stages else value


def attention_with_casts(stages, dtype):
    """A model, its feeds and its result. All is exact in float32 up to the softmax, so no tie can go either way."""
    q, k = (np.round(noise(2, n, 8) * 128) / 128 for n in (5, 70))
    feeds = {"q": q, "k": k, "v": noise(2, 70, 4), "bias": np.round(noise(70) * 1024) / 1024 + 64}
    p, d, s, w = (cast_at(name, stages, dtype) for name in "pdsw")
    body = f"""t = Transpose<perm=[0, 2, 1]>(k) p = MatMul(q, t) {p} d = Mul(p2, scale) {d} s = Add(d2, bias) {s}
        w = Softmax(s2) {w} y = MatMul(w2, v)"""
    scaled = rounded_at("d", stages, dtype, rounded_at("p", stages, dtype, q @ k.swapaxes(1, 2)) * f32(0.75))
    scores = rounded_at("s", stages, dtype, scaled + feeds["bias"]).astype(float)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = rounded_at("w", stages, dtype, (weights / weights.sum(-1, keepdims=True)).astype(f32)) @ feeds["v"]
    return make_model(body, feeds, {"scale": f32(0.75)}), feeds, want


CASTS = [("p", f16), ("d", f16), ("s", f16), ("w", f16), ("pdsw", BFLOAT16)]


@pytest.mark.parametrize(("stages", "dtype"), CASTS)
def test_a_cast_inside_attention_rounds(backend, stages, dtype):
    model, feeds, want = attention_with_casts(stages, dtype)
    assert np.abs(want - attention_with_casts("", dtype)[2]).max() > 1e-4
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        np.testing.assert_allclose(session.run(None, feeds)[0], want, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("stages", "dtype"), CASTS)
def test_attention_with_casts_is_one_step(stages, dtype):
    model, feeds, want = attention_with_casts(stages, dtype)
    (schedule,) = schedules_of(model, feeds, oracle=lambda *_: [want])
    assert count_steps(schedule) == {"Attention": 1}


def test_a_masked_row_is_zero_under_a_cast(backend):
    feeds = {"q": noise(1, 4, 4), "keep": np.arange(4)[:, None] > np.zeros(4)}
    body = """p = MatMul(q, q) s = Where(keep, p, never) w = Softmax(s) h = Cast<to=10>(w) f = Cast<to=1>(h)
        n = IsNaN(f) g = Where(n, zero, f) y = MatMul(g, q)"""
    (y,) = run(backend, body, feeds, {"never": f32(-np.inf), "zero": f32(0)})
    assert not y[0, 0].any() and np.isfinite(y).all() and y[0, 1:].all()


@pytest.mark.parametrize("stage", "mdvr")
def test_a_cast_inside_a_norm_rounds(backend, stage):
    x = np.round(noise(3, 8) * 1024) / 256 + 100
    m, d, v, r = (cast_at(name, stage, BFLOAT16) for name in "mdvr")
    body = f"""m = ReduceMean(x, last) {m} d = Sub(x, m2) {d} q = Mul(d2, d2) v = ReduceMean(q, last) {v}
        p = Add(v2, eps) s = Sqrt(p) r = Reciprocal(s) {r} y = Mul(d2, r2)"""
    (y,) = run(backend, body, {"x": x}, {"last": [-1], "eps": f32(1e-3)})
    centred = rounded_at("d", stage, BFLOAT16, x - rounded_at("m", stage, BFLOAT16, x.mean(-1, keepdims=True)))
    variance = rounded_at("v", stage, BFLOAT16, (centred * centred).mean(-1, keepdims=True))
    want = centred * rounded_at("r", stage, BFLOAT16, 1 / np.sqrt(variance + f32(1e-3)))
    np.testing.assert_allclose(y, want, rtol=1e-5)


def test_a_norm_uses_the_mean_that_it_returns(backend):
    body = """y = ReduceMean(x, last) d = Sub(x, y) q = Mul(d, d) v = ReduceMean(q, last) p = Add(v, eps) s = Sqrt(p)
        y2 = Div(d, s)"""
    mean, y2 = run(backend, body, {"x": f16([[2048, 2048, 2048, 2050]])}, {"last": [-1], "eps": f16(1e-5)})
    assert (mean.item(), y2.tolist()) == (2048, [[0, 0, 0, 2]])
