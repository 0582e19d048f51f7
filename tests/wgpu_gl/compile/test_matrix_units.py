"""The kernels on matrix units, against the plain ones and an oracle, at awkward sizes.

Without matrix units they skip, unless GLINFER_TEST_MATRIX_UNITS is set, as it is in CI on a Mesa that has them.
"""

import dataclasses
import os
from unittest import mock

import numpy as np
import pytest

import glinfer
from support.compute_plans import LARGE_GPU, run
from support.environment import require
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.quantized import levels

tilings = pytest.importorskip("glinfer_wgpu_gl._compile.kernels.tilings")
_matrix_units = pytest.importorskip("glinfer_wgpu_gl._matrix_units")

HALF_ERROR = 2e-3


@pytest.fixture(autouse=True)
def has_units():
    with glinfer.InferenceSession(make_model("y = Neg(x)", {"x": noise(1)}), require("vulkan")) as session:
        if not session._context.device.driver.features.matrices:
            assert not os.environ.get("GLINFER_TEST_MATRIX_UNITS")
            pytest.skip("the device has no matrix units: run under .ci/drivers/mesa")


def halves(*shape, seed=0):
    return noise(*shape, seed=seed).astype(np.float16)


def uses_units(plan):
    return any("coopMatMulAdd" in shader.source for shader in plan.stage.plan.program.shaders)


def compare(body, feeds, constants=None, inputs=None, tolerance=HALF_ERROR, opset=21, **options):
    all_feeds = feeds if inputs else [feeds]
    model = make_model(body, inputs or feeds, constants, opset)
    got, plan = run("vulkan", model, all_feeds, matrix_units=True, **options)
    plain, plain_plan = run("vulkan", model, all_feeds, matrix_units=False, **options)
    assert uses_units(plan) and not uses_units(plain_plan)
    assert_close(got, plain, tolerance)
    assert_close(got, [y for one in all_feeds for y in onnxruntime_run(model, one)], tolerance)


@pytest.mark.parametrize("number", range(len(tilings.MATRIX_SHAPES)))
def test_every_tiling(number):
    tiling = dataclasses.replace(tilings.MATRIX_SHAPES[number], split_k=(1, 2)[number % 2])
    if os.environ.get("GLINFER_TEST_MATRIX_UNITS") and tiling.subgroup_rows * tiling.subgroup_columns > 512:
        pytest.skip("a software renderer takes minutes to compile so many fragments")
    choose = tilings.Tilings.choose
    with mock.patch.object(tilings.Tilings, "choose", lambda own, *given: tiling if own.lanes else choose(own, *given)):
        compare(
            "p = MatMul(a, b) y = Add(p, r)", {"a": halves(131, 203), "r": halves(131, 133)}, {"b": halves(203, 133)}
        )


@pytest.mark.parametrize(("a", "b"), [((2, 40, 64), (2, 64, 72)), ((5, 17), (17, 300)), ((3, 1, 33, 24), (2, 24, 9))])
def test_products_of_two_inputs(a, b):
    compare("y = MatMul(a, b)", {"a": halves(*a), "b": halves(*b)})


def test_a_transposed_operand():
    compare("y = Gemm<transB=1>(a, b)", {"a": halves(37, 72), "b": halves(45, 72)})


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_product_under_a_register_budget(is_constant):
    b = {"b": halves(72, 45)}
    feeds, weights = {"a": halves(37, 72)} | ({} if is_constant else b), b if is_constant else {}
    compare("y = MatMul(a, b)", feeds, weights, limits={"registers": 256})


def test_a_product_of_changing_sizes():
    feeds = [{"a": halves(n, 64)} for n in (40, 1, 0, 300, 5)]
    body = "p = MatMul(a, b) t = Tanh(p) y = MatMul(t, c)"
    compare(body, feeds, {"b": halves(64, 48) / 8, "c": halves(48, 20)}, {"a": ("float16", ["n", 64])})


@pytest.mark.parametrize(("channels", "attributes"), [(16, "pads=[1,1,1,1]"), (3, "strides=[2,2]"), (32, "group=2")])
def test_convolutions(channels, attributes):
    weights = {"w": halves(24, channels // (1 + ("group" in attributes)), 3, 3) / 8, "v": halves(8, 24, 3, 3) / 8}
    compare(
        f"c = Conv<{attributes}>(x, w) r = Relu(c) y = Conv<pads=[1,1,1,1]>(r, v)",
        {"x": halves(2, channels, 13, 11)},
        weights,
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights(bits):
    weights = {"w": levels(40, 3, 4 * bits), "s": halves(120) / 20}
    body = f"y = com.microsoft.MatMulNBits<K=96, N=40, bits={bits}, block_size=32>(x, w, s)"
    compare(body, {"x": halves(21, 96)}, weights)


@pytest.mark.parametrize("kinds", [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)])
def test_bytes_are_exact(kinds):
    a, b = kinds
    weights = {"b": levels(150, 35, dtype=b), "za": levels(dtype=a), "zb": levels(35, dtype=b)}
    feeds = {"a": levels(45, 150, dtype=a)}
    got, plan = run("vulkan", make_model("y = MatMulInteger(a, b, za, zb)", feeds, weights), [feeds], matrix_units=True)
    assert uses_units(plan)
    # Not onnxruntime, whose sums saturate on a CPU without VNNI.
    assert_close(got, [(np.int32(feeds["a"]) - weights["za"]) @ (np.int32(weights["b"]) - weights["zb"])])


def test_a_convolution_of_bytes():
    weights = {"w": levels(20, 16, 3, 3), "zx": np.uint8(9), "zw": np.uint8(131)}
    compare("y = ConvInteger<pads=[1,1,1,1]>(x, w, zx, zw)", {"x": levels(2, 16, 7, 9)}, weights)


@pytest.mark.parametrize("limits", [{}, LARGE_GPU, {"registers": 64}], ids=["this device", "a large one", "tight"])
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(37, 45, 16, 40), (70, 131, 64, 64), (5, 7, 10, 6)])
def test_attention(queries, keys, depth, width, limits):
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width), "mask": (1, keys)}
    feeds = {name: halves(2, 1, *shape) * (1 + 3 * (name == "k")) for name, shape in shapes.items()}
    body = """t = Transpose<perm=[0,1,3,2]>(k) p = MatMul(q, t) s = Mul(p, scale) b = Add(s, mask) w = Softmax(b)
        y = MatMul(w, v)"""
    compare(body, feeds, {"scale": np.float16(0.125)}, tolerance=6e-3, limits=limits)


def test_attention_with_queries_enough_for_taller_tiles():
    """Only a device whose subgroups have twice a fragment's rows can take them."""
    shapes = {"q": [2, "n", 24], "k": [2, 45, 24], "v": [2, 45, 24]}
    others = {"k": halves(2, 45, 24, seed=1), "v": halves(2, 45, 24, seed=2)}
    feeds, inputs = [{"q": halves(2, n, 24)} | others for n in (301, 9)], {x: ("float16", shapes[x]) for x in shapes}
    body = "t = Transpose<perm=[0,2,1]>(k) p = MatMul(q, t) w = Softmax(p) y = MatMul(w, v)"
    compare(body, feeds, None, inputs, 6e-3, limits=LARGE_GPU | {"cores": 2})


def test_causal_attention_with_a_window():
    feeds = {"q": halves(1, 150, 64), "k": halves(1, 150, 32), "v": halves(1, 150, 32, seed=1)}
    body = """y, yk, yv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, local_window_size=50>(
        q, k, v, "", "", last, total)"""
    compare(body, feeds, {"last": np.int32([149]), "total": np.int32(150)})


def test_attention_whose_weights_are_cast():
    body = """t = Transpose<perm=[0,2,1]>(k) p = MatMul(q, t) f = Cast<to=1>(p) s = Softmax(f) w = Cast<to=10>(s)
        y = MatMul(w, v)"""
    compare(body, {"q": halves(2, 20, 16) / 4, "k": halves(2, 70, 16), "v": halves(2, 70, 16, seed=1)})


def test_float32_is_narrowed_only_when_asked_and_never_on_the_way_to_an_angle():
    weights = {"w": noise(32, 32) / 6, "v": noise(32, 32, seed=1)}
    layers = make_model("a = MatMul(x, w) t = Tanh(a) y = MatMul(t, v)", {"x": noise(40, 32)}, weights)
    angles = make_model("a = MatMul(x, w) y = Sin(a)", {"x": noise(40, 32)}, weights)
    for model, precision, is_narrowed in (
        (layers, "float32", False),
        (layers, "float16", True),
        (angles, "float16", False),
    ):
        got, plan = run("vulkan", model, [{"x": noise(40, 32)}], matrix_units=True, precision=precision)
        assert uses_units(plan) == is_narrowed
        assert_close(got, onnxruntime_run(model, {"x": noise(40, 32)}), HALF_ERROR if is_narrowed else 1e-5)


@pytest.mark.parametrize(
    ("error", "seconds", "verdict"), [(0, 0.5, "in use"), (0, 2, "they are slower"), (0.5, 0.5, "results are wrong")]
)
def test_the_units_are_tried_once_and_lose_if_they_are_slow_or_wrong(error, seconds, verdict, tmp_path, monkeypatch):
    def timed(*_, matrix_units):
        return np.ones(3) + error * matrix_units, seconds if matrix_units else 1

    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("GLINFER_TEST_MATRIX_UNITS", raising=False)
    model = make_model("y = MatMul(a, a)", {"a": halves(40, 40)})
    with glinfer.InferenceSession(model, "vulkan") as session:
        driver = session._context.device.driver
    monkeypatch.setattr(driver, "info", dataclasses.replace(driver.info, kind="integrated"))
    with mock.patch.object(_matrix_units, "_timed", side_effect=timed) as tried:
        run("vulkan", make_model("y = MatMul(a, a)", {"a": noise(40, 40)}), [{"a": noise(40, 40)}])
        assert not tried.called
        for _ in range(2):
            assert uses_units(run("vulkan", model, [{"a": halves(40, 40)}])[1]) == (verdict == "in use")
            assert tried.call_count == 2
        feeds, weights = {"a": levels(40, 64)}, {"b": levels(64, 40), "s": np.float32(0.5)}
        for body in (
            "y = MatMulInteger(a, b)",
            "p = DequantizeLinear(a, s) q = DequantizeLinear(b, s) y = MatMul(p, q)",
        ):
            _, plan = run("vulkan", make_model(body, feeds, weights), [feeds])
            assert uses_units(plan) == (verdict == "in use") and tried.call_count == 4
        assert glinfer.diagnostics.inspect(model, backend="vulkan").matrix_units.count(verdict) == 2


def test_a_model_that_would_store_halves_has_the_units_tried_though_it_multiplies_none(tmp_path, monkeypatch):
    """Or else its bits would change once another model had them tried."""
    monkeypatch.setenv("GLINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("GLINFER_TEST_MATRIX_UNITS", raising=False)
    body = """p = MatMul(x, w) h = Cast<to=10>(p) n = LayerNormalization(h, g) s = Softmax(n) c = Cast<to=1>(s)
        y = MatMul(c, w)"""
    feeds = {"x": noise(64, 64)}
    model = make_model(body, feeds, {"w": noise(64, 64, seed=1), "g": halves(64)})
    with glinfer.InferenceSession(model, "vulkan") as session:
        driver = session._context.device.driver
    monkeypatch.setattr(driver, "info", dataclasses.replace(driver.info, kind="integrated"))
    monkeypatch.setattr(_matrix_units, "_verdict", lambda *_: "in use")
    before, _ = run("vulkan", model, [feeds])
    run("vulkan", make_model("y = MatMul(a, a)", {"a": halves(40, 40)}), [{"a": halves(40, 40)}])
    assert_close(run("vulkan", model, [feeds])[0], before, 0)


def test_the_trial_itself_finds_the_units_right(monkeypatch):
    monkeypatch.setattr(_matrix_units, "_ROWS", 64)
    monkeypatch.setattr(_matrix_units, "_SIDE", 64)
    monkeypatch.setattr(_matrix_units, "_PRODUCTS", 1)
    with glinfer.InferenceSession(make_model("y = Neg(x)", {"x": noise(1)}), "vulkan") as session:
        for shape in session._context.device.driver.features.matrices:
            assert _matrix_units._verdict(session.device, shape) in ("in use", "not used, since they are slower")
