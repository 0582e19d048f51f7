"""The fragment backends' dialects, encodings and options: each has an effect, and none changes the answer."""

import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest

import glinfer
from glinfer.errors import InputError, UnsupportedError
from glinfer.layout import Kind, Strategy, texture_layout
from support.environment import AT_LEAST_LIMITS, require
from support.fragment_plans import (
    IMAGE,
    network_plan,
    network_session,
    on_one_backend,
    plan_of,
    skip_without_float_targets,
    target_formats,
    watched,
)
from support.models import make_model, noise

package = pytest.importorskip("glinfer_webgl_compat")
needs_half_floats = pytest.mark.skipif(AT_LEAST_LIMITS, reason="WebGL 1 promises no half floats")


def test_the_seven_differences_of_the_dialects():
    assert dataclasses.astuple(package.get_glsl(1)) == (
        "", "attribute", "varying", "varying", "texture2D", "gl_FragColor", "",
    )  # fmt: skip
    assert dataclasses.astuple(package.get_glsl(2)) == (
        "#version 300 es", "in", "out", "in", "texture", "outputColor", "out vec4 outputColor;",
    )  # fmt: skip
    with pytest.raises(InputError, match="choose 1, 2 or 330"):
        package.get_glsl(3)


def test_shaders_are_printed_in_their_dialect(fragment_backend):
    glsl = package.get_glsl({"webgl1": 1, "webgl2": 2, "gl33": 330}[fragment_backend])
    plan = plan_of(fragment_backend, "y = Neg(x)", {"x": noise(3)})
    source = plan.draws[0].source
    assert source.startswith(glsl.version or "//") and glsl.output_declaration in source
    assert f" {glsl.texture2d}(" in source and f" {glsl.output} = " in source
    assert f"{glsl.attribute} vec2" in plan.vertex_source and f"{glsl.varying_vertex} vec2" in plan.vertex_source


def test_the_descriptors_load_no_gl_library():
    code = "import sys, glinfer_webgl_compat as p; p.glinfer_backends(); p.glinfer_kernels(); print(*sys.modules)"
    assert "OpenGL" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_webgl_is_the_newest_that_opens(monkeypatch):
    from glinfer_opengl import Version, _devices
    from glinfer_webgl_compat._runtime import contexts

    require("webgl1"), require("webgl2")
    assert network_session("webgl").device.backend == "webgl2"
    monkeypatch.setattr(_devices, "_listed", {})
    monkeypatch.delitem(_devices._open, ("webgl2", network_session("webgl2").device.index))
    monkeypatch.setitem(contexts.VERSIONS, "webgl2", (Version(True, 9, 0), 2))
    assert network_session("webgl").device.backend == "webgl1"


@pytest.mark.parametrize("limits", [{"float_targets": False}, {"float_textures": False}])
def test_floats_go_into_bytes_where_they_cannot_be_rendered(fragment_backend, limits):
    assert target_formats(network_plan(fragment_backend, limits=limits)) == {"rgba8"}


def test_floats_in_bytes_keep_every_bit(fragment_backend):
    bits = np.random.default_rng(0).integers(0x00800000, 0x7F800000, 4000, np.uint32)
    powers = np.arange(1, 255, dtype=np.uint32) << 23
    x = np.concatenate([bits, powers, powers[1:] - 1, np.uint32([0, 0x7F7FFFFF, 0x7F800000])]).view(np.float32)
    feeds = {"x": np.stack([x, -x, np.full_like(x, np.nan)])}
    model = make_model("y = Transpose(x)", feeds)
    with glinfer.InferenceSession(model, backend=fragment_backend, limits={"float_targets": False}) as session:
        (y,) = session.run(None, feeds)
    np.testing.assert_array_equal(y.T[:2].view(np.uint32), feeds["x"][:2].view(np.uint32))
    assert np.isnan(y[:, 2]).all()


@needs_half_floats
def test_half_floats_are_targets_only_on_request(fragment_backend):
    assert "rgba16f" not in target_formats(network_plan(fragment_backend))
    assert "rgba16f" in target_formats(network_plan(fragment_backend, precision="float16", tolerance=5e-3))


@needs_half_floats
def test_narrow_weights_stay_narrow(fragment_backend):
    body = "h = Cast<to=1>(half) a = MatMul(x, h) d = DequantizeLinear(bytes, scale) y = MatMul(a, d)"
    weights = {
        "half": noise(64, 96).astype(np.float16),
        "bytes": (noise(96, 128) * 40).clip(-128, 127).astype(np.int8),
        "scale": np.float32(0.1),
    }
    plan = plan_of(fragment_backend, body, {"x": noise(3, 64)}, weights)
    assert {texture.format for texture in plan.textures if texture.weights} == {"rgba16f", "rgba8"}


def test_pack(fragment_backend):
    skip_without_float_targets(fragment_backend)

    def sources(pack):
        return "".join(draw.source for draw in network_plan(fragment_backend, pack=pack).draws)

    assert "packed_last_dimension" not in sources(False) and "Product" not in sources(False)
    body = "t = Transpose(x) y = Softmax(t)"
    titles = [plan_of(fragment_backend, body, {"x": noise(5, 7)}, pack=pack).draws[-1].source for pack in (None, True)]
    assert "Map to unpacked" in titles[0] and "Output to packed" in titles[1]


@on_one_backend
@pytest.mark.parametrize("kind", ["unpacked", "unpacked_reversed", "packed", "packed_last_dimension"])
@pytest.mark.parametrize("strategy", ["prefer_logical", "keep_original_size"])
def test_results_lie_in_the_layout_that_was_asked_for(fragment_backend, kind, strategy):
    skip_without_float_targets(fragment_backend)
    feeds, table = {"x": noise(3, 5, 7)}, {"k": noise(5, 7)}
    plan = plan_of(fragment_backend, "y = Add(x, k)", feeds, table, layout=kind, layout_strategy=strategy)
    layout = texture_layout((3, 5, 2) if kind == "packed_last_dimension" else (3, 5, 7), kind, 4096, strategy)
    assert (plan.draws[0].width, plan.draws[0].rows) == (layout.width, layout.height)


@on_one_backend
def test_a_network_runs_in_a_plugins_layout(fragment_backend):
    skip_without_float_targets(fragment_backend)

    class Plugin:
        @glinfer.hookimpl
        def glinfer_layouts(self):
            return [Kind("columns", (4, 1)), Strategy("sevens", lambda texels, *_: (7, -(-math.prod(texels) // 7)))]

    plan = network_plan(fragment_backend, plugins=[Plugin()], layout="columns", layout_strategy="sevens")
    assert {draw.width for draw in plan.draws} == {7}
    assert any("to columns" in draw.source for draw in plan.draws)


@on_one_backend
def test_matmul_max_batch_size(fragment_backend):
    skip_without_float_targets(fragment_backend)

    def products(most):
        feeds = {"a": noise(5, 3, 4), "b": noise(5, 4, 4)}
        plan = plan_of(fragment_backend, "y = MatMul(a, b)", feeds, matmul_max_batch_size=most)
        return [draw.step.primitive.weights.shape[0] for draw in plan.draws if "Product" in draw.source]

    assert products(None) == [5]
    assert sorted(products(2)) == [1, 2, 2]


@on_one_backend
def test_texture_cache_mode(fragment_backend):
    from glinfer_webgl_compat._texels import packed_weights

    held = {}
    for mode in ("full", "initializer_only"):
        with network_session(fragment_backend, texture_cache_mode=mode) as session:
            plans = watched(session)
            np.testing.assert_array_equal(session.run(None, IMAGE), session.run(None, IMAGE))
            held[mode] = session._context.device.memory()[0]
    assert held["initializer_only"] == sum(packed_weights(x).nbytes for x in plans[0].textures if x.weights)
    assert held["full"] > 2 * held["initializer_only"]


@on_one_backend
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pack": "yes"}, "pack must be"),
        ({"texture_cache_mode": "initializerOnly"}, "'initializer_only'"),
        ({"matmul_max_batch_size": 0}, "positive"),
        ({"layout": "packed", "pack": False}, "pack is False"),
        ({"layout_strategy": "best"}, "choose one of"),
        ({"limits": {"textures": 8}}, "choose from max_texture_size"),
        ({"limits": {"samplers": 0}}, "at least 2"),
        ({"limits": 8}, "must be a dict"),
    ],
)
def test_a_bad_option_is_explained(fragment_backend, options, words):
    with pytest.raises(InputError, match=words):
        network_session(fragment_backend, **options)


@pytest.mark.parametrize(
    ("body", "x", "named"),
    [
        ("y = Neg(x)", np.int64([1, 2**24]), "'x' holds 16777216"),
        ("p = Mul(x, x) y = Greater(p, x)", np.int64([3, 65536]), "Mul 'p'"),
        ("y = ReduceSum(x)", np.int32([2**23, 2**23 + 1]), "ReduceSum"),
        ("i = Cast<to=6>(x) y = Cast<to=1>(i)", np.float32([1, 3e8]), "Cast 'i'"),
        ("d = Add(x, x) y = Sub(x, d)", np.uint32([0, 1]), "Sub 'y'"),
    ],
)
def test_webgl1_raises_where_an_integer_is_not_exact(body, x, named):
    with glinfer.InferenceSession(make_model(body, {"x": x}), backend=require("webgl1")) as session:
        with pytest.raises(UnsupportedError, match=named):
            session.run(None, {"x": x})
        assert not session.run(None, {"x": np.zeros_like(x)})[0].any()
        assert not session.host_nodes


def test_webgl1_leaves_a_large_constant_to_the_host():
    feeds = {"x": np.int64([1, 2])}
    model = make_model("y = Add(x, k)", feeds, {"k": np.int64([2**40, 5])})
    with glinfer.InferenceSession(model, backend=require("webgl1")) as session:
        assert session.run(None, feeds)[0].tolist() == [2**40 + 1, 7]
        assert "cannot hold" in session.host_nodes["Add 'y'"]


@pytest.mark.parametrize("dtype", [np.int16, np.int64])
def test_integer_arithmetic(fragment_backend, dtype):
    a, b = np.meshgrid(dtype([-4000, -41, -1, 0, 1, 41, 82, 4001]), dtype([-41, -2, 1, 7, 41, 4000]))
    body = "y1 = Div(a, b) y2 = Mod(a, b) y3 = Mul(a, b) y4 = BitwiseXor(a, b) y5 = BitwiseOr(a, b)"
    plan_of(fragment_backend, body, {"a": a, "b": b})
