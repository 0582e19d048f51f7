"""Quantized operators: exact integers, and weights that stay narrow."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import glinfer
from glinfer._ops.packed_blocks import _FORMATS
from support.models import assert_close, check, make_model, noise, onnxruntime_run
from support.planned import constant_bytes, count_steps, schedule_of, schedules_of
from support.quantized import INT4, levels, steps_of


def reference_run(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def test_quantizing_rounds_ties_to_even_and_saturates(backend):
    x = np.array([[-1e30, -64.25, -0.75, -0.25, 0.25], [0.75, 1.25, 63.75, 200, np.inf]], np.float32)
    constants = {"s": np.float32(0.5), "z": np.int8(1), "rows": np.float32([0.5, 2]), "zeros": np.uint8([3, 200])}
    body = """y1 = QuantizeLinear(x, s, z) y2 = QuantizeLinear<axis=0>(x, rows, zeros)
        y3 = DequantizeLinear<axis=0>(y2, rows, zeros)"""
    check(backend, body, {"x": x}, constants)


@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"])
def test_quantizing_to_a_narrow_float_picks_the_nearest(kind):
    feeds = {"x": np.ldexp(np.float32(np.arange(-64, 65))[:, None] / 64, np.arange(-20, 20)).astype(np.float32)}
    body = f"q = QuantizeLinear<output_dtype={getattr(TensorProto, kind)}>(x, s) y = DequantizeLinear(q, s)"
    assert schedules_of(make_model(body, feeds, {"s": np.float32(1)}, 23), feeds, 0, reference_run)


def test_integer_sums_are_exact_beyond_float32(compute_backend):
    a, b = levels(3, 1500) | 129, levels(1500, 5, seed=1) | 129
    feeds = {"a": a, "x": a.reshape(1, 500, 3, 3)}
    constants = {"b": b, "w": b.reshape(5, 1500)[:, :500].reshape(5, 500, 1, 1), "one": np.uint8(1)}
    body = "y1 = MatMulInteger(a, b, one) y2 = ConvInteger<pads=[1, 0, 0, 1]>(x, w, one, one)"
    model = make_model(body, feeds, constants)
    assert onnxruntime_run(model, feeds)[0].min() > 2**24
    check(compute_backend, body, feeds, constants)


def test_quantized_convolution_and_product(compute_backend):
    constants = {
        "s": np.float32(0.02), "z": np.uint8(120), "w": levels(4, 3, 3, 3, dtype=np.int8) // 2, "ws": steps_of(4),
        "wz": np.zeros(4, np.int8), "bias": np.int32([5, -900, 0, 70]), "m": levels(5, 4, dtype=np.int8) // 2,
        "out": np.float32(0.3),
    }  # fmt: skip
    body = """y1 = QLinearConv<pads=[1, 1, 1, 1], strides=[2, 1]>(x, s, z, w, ws, wz, out, z, bias)
        y2 = QLinearMatMul(x, s, z, m, ws, wz, out, z)"""
    check(compute_backend, body, {"x": levels(2, 3, 6, 5)}, constants)


def test_zero_points_for_each_row_and_column():
    a, b, rows, columns = levels(3, 3), levels(3, 3, seed=1), levels(3), levels(3, seed=2)
    feeds = {"a": a, "b": b, "r": rows, "c": columns}
    want = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    assert schedules_of(make_model("y = MatMulInteger(a, b, r, c)", feeds), feeds, oracle=lambda *_: [want])


@pytest.mark.parametrize("x", [noise(4, 9), np.abs(noise(7)), -np.abs(noise(7)), np.zeros(3, np.float32)])
def test_dynamic_quantization(x):
    check("numpy", "y1, y2, y3 = DynamicQuantizeLinear(x)", {"x": x})


def three_projections(layer):
    return " ".join(layer.replace("#", name) for name in "123") + " p = Mul(r1, r2) y = Add(p, r3)"


def numbered(**makers):
    return {f"{name}{n}": make(n) for name, make in makers.items() for n in (1, 2, 3)}


NARROW_WEIGHTS = {
    "dynamic": (
        "q, s, z = DynamicQuantizeLinear(x)"
        + three_projections(""" m# = MatMulInteger(q, w#, z, z#) f# = Cast<to=1>(m#) t# = Mul(s, s#)
            g# = Mul(f#, t#) r# = Add(s#, g#)"""),
        numbered(w=lambda n: levels(128, 96, seed=n), z=np.uint8, s=lambda n: steps_of(96, seed=n)),
        8,
    ),
    "per axis": (
        three_projections("d# = DequantizeLinear<axis=0>(w#, s#, z#) r# = Gemm<transB=1>(x, d#)"),
        numbered(w=lambda n: levels(96, 128, seed=n), z=lambda n: levels(96, seed=n), s=lambda n: steps_of(96, seed=n)),
        8,
    ),
    "blocked": (
        three_projections("d# = DequantizeLinear<axis=0, block_size=48>(w#, s#) r# = MatMul(x, d#)"),
        numbered(w=lambda n: levels(128, 96, seed=n).astype(INT4), s=lambda n: steps_of(3, 96, seed=n)),
        4,
    ),
    "n bits": (
        three_projections("r# = com.microsoft.MatMulNBits<K=128, N=96, block_size=64>(x, w#, s#, z#)"),
        numbered(
            w=lambda n: levels(96, 2, 32, seed=n), z=lambda n: levels(96, seed=n), s=lambda n: steps_of(192, seed=n)
        ),
        4,
    ),
}


@pytest.mark.parametrize("form", NARROW_WEIGHTS)
def test_weights_stay_narrow_when_their_products_merge(form):
    body, constants, bits = NARROW_WEIGHTS[form]
    schedule = schedule_of(body, {"x": noise(2, 128)}, constants, opset=21)
    assert count_steps(schedule)["MatMul"] == 1
    assert constant_bytes(schedule) < 1.25 * 3 * 128 * 96 * bits / 8
    assert max(step.output.size for step in schedule.steps) < 128 * 96


def test_narrow_weights_on_a_device(backend):
    body, constants, _ = NARROW_WEIGHTS["n bits"]
    check(backend, body, {"x": noise(2, 128)}, constants)


def packed_blocks(names):
    feeds = {f"x{n}": levels(3 * _FORMATS[name][1]) for n, name in enumerate(names)}
    node = 'y{0} = DequantizePacked<format="{1}", shape=[3, {2}]>(x{0})'
    body = " ".join(node.format(n, name, _FORMATS[name][0]) for n, name in enumerate(names))
    return make_model(body, feeds, opset=29), feeds


def test_every_packed_format_decodes_as_onnx_defines_it():
    model, feeds = packed_blocks(list(_FORMATS))
    with glinfer.InferenceSession(model, "numpy", host_fallback=False) as session, np.errstate(all="ignore"):
        for got, want in zip(session.run(None, feeds), reference_run(model, feeds), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_packed_formats_on_a_device(compute_backend):
    model, feeds = packed_blocks(["gguf:q4_0", "gguf:q4_k", "gguf:q6_k"])
    with glinfer.InferenceSession(model, compute_backend, host_fallback=False) as session, np.errstate(all="ignore"):
        assert_close(session.run(None, feeds), reference_run(model, feeds))
