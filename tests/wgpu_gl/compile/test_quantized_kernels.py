"""The GEMV for quantized weights, and products of bytes."""

import dataclasses

import numpy as np
import pytest

from glinfer.program import evaluator
from support.compute_plans import LARGE_GPU, run
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.quantized import levels


def sources_of(plan):
    return "".join(shader.source for shader in plan.stage.plan.program.shaders)


def dispatches_of(plan, feeds):
    return np.count_nonzero(evaluator(x.groups for x in plan.stage.plan.program.dispatches)(*plan.match(feeds), 1))


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "depth", "limits"),
    [
        (4, 32, None, 96, {}),
        (4, 32, None, 1120, LARGE_GPU),
        (4, 16, "packed", 160, LARGE_GPU),
        (4, 128, "floats", 256, {}),
        (8, 32, "packed", 1120, LARGE_GPU),
    ],
)
def test_gemv(compute_backend, bits, block, zeros, depth, limits):
    columns, blocks = 37, depth // block
    weights = {
        "w": levels(columns, blocks, block * bits // 8),
        "s": noise(columns * blocks),
        "b": noise(columns),
    }
    if zeros:
        packed = levels(columns * -(-blocks * bits // 8))
        weights["z"] = packed if zeros == "packed" else noise(columns * blocks) + 7
    operator = f"com.microsoft.MatMulNBits<K={depth}, N={columns}, bits={bits}, block_size={block}>"
    model = make_model(
        f"p = {operator}(x, w, s{', z' * bool(zeros)}) y = Add(p, b)", {"x": ("float32", ["n", depth])}, weights
    )
    for rows in (1, 3):
        (got,), plan = run(compute_backend, model, [{"x": noise(rows, depth)}], limits=limits)
        assert "partial[" in sources_of(plan)
        assert_close([got], onnxruntime_run(model, {"x": noise(rows, depth)}))


@pytest.mark.parametrize(
    ("norm", "depth", "limits"),
    [
        ("LayerNormalization(x, g, b)", 160, {}),
        ("SimplifiedLayerNormalization(x, g)", 1120, LARGE_GPU),
        ("com.microsoft.SkipLayerNormalization(x, x, g, b)", 96, LARGE_GPU),
    ],
)
def test_a_gemv_of_one_row_does_the_norm_before_it(compute_backend, norm, depth, limits):
    weights = {"w": levels(37, depth // 32, 16), "s": noise(37 * depth // 32), "g": noise(depth), "b": noise(depth) + 1}
    body = f"t = {norm} y = com.microsoft.MatMulNBits<K={depth}, N=37, bits=4, block_size=32>(t, w, s)"
    model = make_model(body, {"x": ("float32", [1, "n", depth])}, weights)
    for lengths, steps in (([1], 1), ([1, 3], 2), ([3, 1], 1)):
        all_feeds = [{"x": noise(1, n, depth) + 2} for n in lengths]
        got, plan = run(compute_backend, model, all_feeds, limits=limits)
        assert dispatches_of(plan, all_feeds[-1]) == steps
        assert_close(got[-1:], onnxruntime_run(model, all_feeds[-1]))


@pytest.mark.parametrize(("width", "limits"), [(44, {}), (100, LARGE_GPU)])
@pytest.mark.parametrize("norm", ["Identity(x)", "SimplifiedLayerNormalization(x, g)"])
def test_a_gemv_of_one_row_does_the_gate_after_it(compute_backend, norm, width, limits):
    weights = {"w": levels(2 * width, 35, 16), "s": noise(70 * width) / 100, "g": noise(1120), "b": noise(2 * width)}
    body = f"""t = {norm} p = com.microsoft.MatMulNBits<K=1120, N={2 * width}, bits=4, block_size=32>(t, w, s)
        q = Add(p, b) u, v = Split<axis=-1, num_outputs=2>(q) r = Sigmoid(v) h = Mul(r, u) y = Mul(h, v)"""
    for size, lengths in (("n", [3, 1]), ("n", [1, 3]), (1, [1])):
        model = make_model(body, {"x": ("float32", [1, size, 1120])}, weights)
        all_feeds = [{"x": noise(1, n, 1120)} for n in lengths]
        got, plan = run(compute_backend, model, all_feeds, limits=limits)
        assert (dispatches_of(plan, all_feeds[-1]) == 1) == (lengths[-1] == 1)
        assert_close(got, [y for feeds in all_feeds for y in onnxruntime_run(model, feeds)])


def test_gemv_of_signed_weights_in_a_dequantize_node(compute_backend):
    weights = {"w": levels(24, 64, dtype=np.int8), "s": noise(24)}
    model = make_model("d = DequantizeLinear<axis=0>(w, s) y = Gemm<transB=1>(x, d)", {"x": noise(2, 64)}, weights)
    got, plan = run(compute_backend, model, [{"x": noise(2, 64)}])
    assert "partial[" in sources_of(plan)
    assert_close(got, onnxruntime_run(model, {"x": noise(2, 64)}))


@pytest.mark.parametrize("depth", [70, 2500])
@pytest.mark.parametrize("limits", [{}, LARGE_GPU], ids=["this device", "a large one"])
def test_sums_of_bytes_are_exact_at_their_extremes(compute_backend, depth, limits):
    a, b = levels(33, depth), levels(depth, 21, dtype=np.int8)
    a[0], a[1], b[:, 0], b[:, 1] = 0, 255, -128, 127
    a[0, 5], b[3, 0] = 1, -127
    feeds, zeros = {"a": a, "za": np.array(255, np.uint8)}, levels(21, dtype=np.int8)
    got, _ = run(
        compute_backend,
        make_model("y = MatMulInteger(a, b, za, zb)", feeds, {"b": b, "zb": zeros}),
        [feeds],
        limits=limits,
    )
    assert_close(got, [(a.astype(np.int32) - 255) @ (b.astype(np.int32) - zeros)])


@pytest.mark.parametrize("is_fed", [False, True], ids=["a constant zero point", "one that is fed"])
@pytest.mark.parametrize("attributes", ["pads=[1,2,0,1], strides=[2,1]", "group=2, pads=[1,1,1,1]"])
def test_a_convolution_of_bytes_is_padded_with_its_zero_point(compute_backend, attributes, is_fed):
    zero, channels = {"zx": np.array(77, np.uint8)}, 4 if "group" in attributes else 8
    feeds = {"x": levels(2, 8, 9, 10)} | (zero if is_fed else {})
    weights = {"w": levels(16, channels, 3, 3), "zw": np.uint8(120)} | ({} if is_fed else zero)
    model = make_model(f"y = ConvInteger<{attributes}>(x, w, zx, zw)", feeds, weights)
    assert_close(run(compute_backend, model, [feeds])[0], onnxruntime_run(model, feeds))


def test_matrix_units_get_whole_blocks_of_bytes_from_memory():
    from glinfer_wgpu_gl._target import Features, MatrixShape
    from support.named_gpus import planned_shaders, target_of

    features = Features(32, True, (MatrixShape("int8", 16, 16, 32),))
    target = dataclasses.replace(target_of("NVIDIA", "GeForce", "discrete"), dialect="vulkan", features=features)
    body = "p = QLinearMatMul(x, s, z, w, s, wz, s, z) y = MatMulInteger(p, w)"
    weights = {"w": levels(256, 256, dtype=np.int8), "s": np.float32(0.1), "z": np.uint8(9), "wz": np.int8(0)}
    model = make_model(body, {"x": ("uint8", ["rows", 256])}, weights)
    for rows in (40, 9000):
        shaders = planned_shaders(target, model, [{"x": levels(rows, 256)}])
        *_, last = (source for source in shaders if "coopMatMulAdd" in source)
        assert all(f"return source{n}_block(i);" in last for n in (0, 1))


def test_a_quantize_dequantize_network_multiplies_bytes(compute_backend):
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) f = DequantizeLinear<axis=0>(w, ws)
        c = Conv<pads=[1,1,1,1]>(d, f, b) p = QuantizeLinear(c, t, z) e = DequantizeLinear(p, t, z) y = Conv(e, f)"""
    weights = {
        "w": levels(16, 16, 3, 3, dtype=np.int8),
        "ws": np.float32(2.0 ** -levels(16).clip(7, 9).astype(int)),
    }
    weights |= {"s": np.float32(1 / 32), "t": np.float32(1 / 8), "z": np.uint8(100), "b": np.round(noise(16) * 8) / 8}
    model = make_model(body, {"x": noise(2, 16, 9, 9)}, weights)
    got, plan = run(compute_backend, model, [{"x": noise(2, 16, 9, 9)}])
    products = [step.primitive for step in plan.schedule.steps if step.kernel.name == "gemm"]
    assert [(x.a.dtype, x.b.dtype) for x in products] == [(np.uint8, np.int8)] * 2 and len(plan.schedule.steps) == 4
    assert_close(got, onnxruntime_run(model, {"x": noise(2, 16, 9, 9)}))
