"""Each graph pass: the result is onnxruntime's, and the steps are those of the fused form or, for a near miss, not."""

import logging

import numpy as np
import pytest

from support.models import noise
from support.planned import count_steps, schedule_of

NUMBERS = {
    name: np.float32(value)
    for name, value in {
        "zero": 0, "one": 1, "two": 2, "half": 0.5, "minus_half": -0.5, "eps": 1e-3, "eight": 8, "eighth": 0.125,
        "low": -1e4, "lowest": np.finfo(np.float32).min, "never": -np.inf,
    }.items()
}  # fmt: skip
AFFINE = {**NUMBERS, "gain": noise(8), "shift": noise(8, seed=1), "last": [-1]}


def steps(*args, **kwargs):
    return count_steps(schedule_of(*args, **kwargs))


MEAN = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)"
VARIANCE = f"{MEAN} q = Mul(d, d) v = ReduceMean<axes=[-1]>(q) p = Add(v, eps)"
MOMENTS = f"{MEAN} q = Mul(x, x) e = ReduceMean<axes=[-1]>(q) mm = Mul(m, m) v = Sub(e, mm)"
SQUARES = "q = Pow(x, two) v = ReduceMean<axes=[-1]>(q) p = Add(eps, v)"
NORMS = {
    "pow and div": f"""{MEAN} q = Pow(d, two) v = ReduceMean<axes=[-1]>(q) p = Add(v, eps) s = Sqrt(p)
        n = Div(d, s) g = Mul(n, gain) y = Add(g, shift)""",
    "reciprocal": f"{VARIANCE} s = Sqrt(p) r = Reciprocal(s) y = Mul(r, d)",
    "negative power": f"{VARIANCE} r = Pow(p, minus_half) y = Mul(d, r)",
    "centred twice": f"{VARIANCE} s = Pow(p, half) m2 = ReduceMean<axes=[-1]>(x) d2 = Sub(x, m2) y = Div(d2, s)",
    "gain first": f"{VARIANCE} s = Sqrt(p) g = Mul(gain, d) n = Div(g, s) y = Add(n, shift)",
    "sums": """t = ReduceSum(x, last) m = Div(t, eight) d = Sub(x, m) q = Mul(d, d) u = ReduceSum(q, last)
        v = Mul(u, eighth) p = Add(v, eps) s = Sqrt(p) y = Div(d, s)""",
    "moments": f"{MOMENTS} p = Add(v, eps) s = Sqrt(p) y = Div(d, s)",
    "flax": f"{MOMENTS} w = Max(v, zero) p = Add(w, eps) s = Sqrt(p) r = Div(one, s) g = Mul(r, gain) y = Mul(d, g)",
    "keras": f"""{VARIANCE} s = Sqrt(p) r = Reciprocal(s) g = Mul(r, gain) a = Mul(x, g) b = Mul(m, g)
        c = Sub(shift, b) y = Add(a, c)""",
    "channels first": """m = ReduceMean<axes=[1]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[1]>(q)
        p = Add(v, eps) s = Sqrt(p) y = Div(d, s)""",
    "two axes": """m = ReduceMean<axes=[1, 2]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[1, 2]>(q)
        p = Add(v, eps) s = Sqrt(p) y = Div(d, s)""",
    "rms": f"{SQUARES} s = Sqrt(p) r = Div(one, s) n = Mul(x, r) y = Mul(gain, n)",
    "rms without keepdims": """q = Mul(x, x) v = ReduceMean<axes=[-1], keepdims=0>(q) p = Add(v, eps) s = Sqrt(p)
        u = Unsqueeze(s, last) y = Div(x, u)""",
}


@pytest.mark.parametrize("form", NORMS)
def test_a_decomposed_norm_is_one_norm(form):
    counts = steps(NORMS[form], {"x": noise(2, 5, 8)}, AFFINE)
    assert counts.pop("Norm") == 1
    assert counts == ({"Map": 1} if form == "channels first" else {})  # an output must lie row-major


def test_a_norm_is_found_through_casts():
    body = f"""x = Cast<to=1>(h) {SQUARES} s = Sqrt(p) x2 = Cast<to=1>(h) n = Div(x2, s) y = Cast<to=10>(n)"""
    assert steps(body, {"h": noise(3, 8).astype(np.float16)}, NUMBERS, tolerance=1e-3) == {"Norm": 1}


@pytest.mark.parametrize(
    "body",
    [
        f"{SQUARES} s = Sqrt(p) y = Div(z, s)",
        f"{SQUARES} s = Sqrt(p) t = Transpose(s) y = Div(x, t)",
        f"{SQUARES} s = Sqrt(p) t = Transpose(x) y = Div(t, s)",
        "q = Mul(x, x) t = ReduceSum(q, last) v = Div(t, two) p = Add(v, eps) s = Sqrt(p) y = Div(x, s)",
        "q = Mul(x, z) a = Abs(q) v = ReduceMean<axes=[-1]>(a) p = Add(v, eps) s = Sqrt(p) y = Div(x, s)",
    ],
)
def test_what_only_resembles_a_norm_is_left(body):
    assert "Norm" not in steps(body, {"x": noise(8, 8), "z": noise(8, 8, seed=1)}, AFFINE)


def test_a_mean_over_another_axis_is_not_the_norms_own():
    body = VARIANCE.replace("[-1]>(x)", "[0]>(x)") + " s = Sqrt(p) y = Div(d, s)"
    norms = [step.primitive for step in schedule_of(body, {"x": noise(8, 8)}, NUMBERS).steps]
    assert [norm.centered for norm in norms if hasattr(norm, "centered")] == [False]


@pytest.mark.parametrize("ending", ["y = Div(e, t)", "r = Reciprocal(t) y = Mul(e, r)"])
def test_a_decomposed_softmax_is_one_softmax(ending):
    body = f"m = ReduceMax<axes=[-1]>(x) d = Sub(x, m) e = Exp(d) t = ReduceSum(e, last) {ending}"
    assert steps(body, {"x": noise(3, 7) * 50}, AFFINE) == {"Softmax": 1}


def attention_feeds(queries=5, keys=6):
    keep = noise(2, 1, queries, keys) > -0.5
    keep[..., 0] = True
    return {
        "q": noise(2, 4, queries, 8), "k": noise(2, 4, keys, 8, seed=1), "v": noise(2, 4, keys, 3),
        "bias": noise(2, 1, 1, keys), "keep": keep, "other": np.arange(keys) != 1,
    }  # fmt: skip


PRODUCT = "t = Transpose<perm=[0, 1, 3, 2]>(k) p = MatMul(q, t)"
ENDING = "w = Softmax(s) y = MatMul(w, v)"
ATTENTIONS = {
    "plain": f"{PRODUCT} s = Identity(p) {ENDING}",
    "divided and biased": f"{PRODUCT} d = Div(p, eight) s = Add(bias, d) {ENDING}",
    "scaled operands": f"""a = Mul(q, half) b = Mul(k, eighth) t = Transpose<perm=[0, 1, 3, 2]>(b) s = MatMul(a, t)
        {ENDING}""",
    "scaled last": f"{PRODUCT} m = Where(keep, p, low) b = Sub(m, bias) s = Mul(b, eighth) {ENDING}",
    "masked and biased": f"{PRODUCT} d = Div(p, eight) m = Where(keep, d, lowest) s = Add(m, bias) {ENDING}",
    "biased and masked": f"{PRODUCT} b = Add(p, bias) s = Where(keep, one, b) {ENDING}",
    "two masks": f"{PRODUCT} m = Where(keep, p, two) s = Where(other, m, never) {ENDING}",
    "filled from a tensor": f"{PRODUCT} s = Where(keep, p, bias) {ENDING}",
    "floored": f"{PRODUCT} m = Where(keep, zero, never) b = Add(p, m) s = Max(b, lowest) {ENDING}",
    "einsum": """p = Einsum<equation="bhid,bhjd->bhij">(q, k) s = Mul(p, half) w = Softmax(s)
        y = Einsum<equation="bhij,bhjd->bhid">(w, v)""",
    "merged heads": """a = Reshape(q, flat8) b = Reshape(k, flat8) c = Reshape(v, flat3)
        t = Transpose<perm=[0, 2, 1]>(b) p = MatMul(a, t) h = Reshape(p, apart) m = Add(h, bias)
        s = Reshape(m, together) w = Softmax(s) y = MatMul(w, c)""",
    "repeated heads": f"""g = Slice(k, start, stop, heads) u = Unsqueeze(g, stop) e = Expand(u, twice)
        r = Reshape(e, keys) t = Transpose<perm=[0, 1, 3, 2]>(r) s = MatMul(q, t) {ENDING}""",
    "decomposed softmax": f"""{PRODUCT} m = ReduceMax<axes=[-1]>(p) d = Sub(p, m) e = Exp(d) n = ReduceSum(e, last)
        w = Div(e, n) y = MatMul(w, v)""",
    "scale from a shape": f"""n = Shape<start=3>(q) f = Cast<to=1>(n) r = Sqrt(f) {PRODUCT} s = Div(p, r) {ENDING}""",
}


@pytest.mark.parametrize(("queries", "keys"), [(5, 6), (1, 6), (4, 4)])
@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention_has_no_score_matrix(form, queries, keys):
    shapes = {
        "flat8": [8, -1, 8], "flat3": [8, -1, 3], "apart": [2, 4, queries, keys], "together": [8, queries, keys],
        "start": [0], "stop": [2], "heads": [1], "twice": [2, 2, 2, keys, 8], "keys": [2, 4, keys, 8],
    }  # fmt: skip
    counts = steps(ATTENTIONS[form], attention_feeds(queries, keys), AFFINE | shapes)
    assert counts.pop("Attention") == 1
    assert set(counts) <= {"Map"}


def test_a_guard_makes_a_fully_masked_row_zero():
    feeds = attention_feeds()
    feeds["keep"][0, 0, 2] = False
    body = f"""{PRODUCT} s = Where(keep, p, never) w = Softmax(s) n = IsNaN(w) g = Where(n, zero, w)
        y = MatMul(g, v)"""
    assert steps(body, feeds, NUMBERS) == {"Attention": 1}


def test_attention_is_found_through_half_precision():
    feeds = {name: x.astype(np.float16) for name, x in attention_feeds().items() if name in "qkv"}
    body = f"{PRODUCT} s = Cast<to=1>(p) w = Softmax(s) h = Cast<to=10>(w) y = MatMul(h, v)"
    assert steps(body, feeds, tolerance=1e-2) == {"Attention": 1}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{PRODUCT} y2 = Softmax(p) y = MatMul(y2, v)", "another reader"),
        (f"{PRODUCT} y2 = Relu(p) s = Identity(p) {ENDING}", "another reader"),
        (f"{PRODUCT} w = Softmax<axis=2>(p) y = MatMul(w, v)", "does not run over the keys"),
        (f"{PRODUCT} s = Transpose<perm=[0, 1, 3, 2]>(p) {ENDING}", "rearranged"),
        (f"{PRODUCT} s = Transpose<perm=[0, 2, 1, 3]>(p) {ENDING}", "rearranged"),
        (f"{PRODUCT} s = Tanh(p) {ENDING}", "not a scaled and masked product"),
        (f"{PRODUCT} s = Sub(bias, p) {ENDING}", "not a scaled and masked product"),
    ],
)
def test_near_attention_is_left_and_the_log_says_why(body, reason, caplog):
    with caplog.at_level(logging.DEBUG, "glinfer"):
        assert "Attention" not in steps(body, attention_feeds(4, 4), NUMBERS)
    assert reason in caplog.text


def test_projections_with_their_biases_are_one_product():
    weights = {f"w{name}": noise(8, 8, seed=n) for n, name in enumerate("qkv")}
    body = """a = MatMul(x, wq) q = Add(gain, a) k = MatMul(x, wk) wt = Transpose(wv) c = MatMul(x, wt)
        v = Add(c, shift) t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, v)"""
    assert steps(body, {"x": noise(2, 5, 8) / 4}, AFFINE | weights) == {"MatMul": 1, "Attention": 1}


def test_siblings_of_unequal_width_keep_their_own_epilogues():
    body = """a = Gemm<alpha=0.5>(x, wide, gain) b = MatMul(x, narrow) c = Add(b, z) d = MatMul(x, column)
        y = Concat<axis=1>(a, c, d)"""
    constants = AFFINE | {"wide": noise(6, 8), "narrow": noise(6, 3), "column": noise(6, 1)}
    assert steps(body, {"x": noise(4, 6), "z": noise(4, 3)}, constants)["MatMul"] == 1


def test_a_scale_after_the_bias_joins_the_epilogue():
    body = "a = Gemm(x, w1, gain) q = Mul(a, eighth) k = Gemm(x, w2, shift) t = Transpose(k) y = MatMul(q, t)"
    assert steps(body, {"x": noise(4, 6)}, AFFINE | {"w1": noise(6, 8), "w2": noise(6, 8, seed=1)}) == {"MatMul": 2}


def test_a_bias_that_a_sibling_computes_is_not_merged():
    body = "a = MatMul(x, w1) m = ReduceMax<axes=[0]>(a) b = MatMul(x, w2) c = Add(b, m) y = Mul(a, c)"
    assert steps(body, {"x": noise(4, 6)}, {"w1": noise(6, 8), "w2": noise(6, 8, seed=1)})["MatMul"] == 1


def test_what_each_layer_rebuilds_is_computed_once():
    layer = "e{n} = Exp(mask) t{n} = ReduceSum(e{n}, last) y{n} = Mul(x{n}, t{n})"
    feeds = {"mask": noise(4, 9), **{f"x{n}": noise(4, 3, seed=n) for n in range(3)}}
    assert steps(" ".join(layer.format(n=n) for n in range(3)), feeds, AFFINE) == {"Reduce": 1, "Map": 3}


def test_norms_that_differ_only_in_epsilon_stay_apart():
    body = "y1 = LayerNormalization<epsilon=0.5>(x, gain) y2 = LayerNormalization<epsilon=0.25>(x, gain)"
    assert steps(body, {"x": noise(3, 8)}, AFFINE) == {"Norm": 2}


def test_a_dense_block_reads_its_last_concatenation():
    layers = 11
    weights = {f"w{n}": noise(2, 2 * n + 2, 1, 1) / 2 for n in range(layers)}
    body = " ".join(
        f"c{n} = Concat<axis=1>({', '.join(f'x{part}' for part in range(n + 1))}) x{n + 1} = Conv(c{n}, w{n})"
        for n in range(layers)
    )
    schedule = schedule_of(f"{body} y = Relu(x{layers})", {"x0": noise(1, 2, 3, 3)}, weights)
    assert count_steps(schedule) == {"Conv": layers, "Map": layers - 1}
    assert max(len(step.inputs) for step in schedule.steps) == 2


def test_a_chain_longer_than_the_stack_is_planned():
    chain = " ".join(f"x{n + 1} = Add(x{n}, eps)" for n in range(1100))
    body = f"x0 = Softmax(x) {chain} y = MatMul(x1100, x)"
    assert steps(body, {"x": noise(3, 3)}, NUMBERS)["MatMul"] == 1
