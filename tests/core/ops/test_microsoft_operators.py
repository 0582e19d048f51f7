"""The com.microsoft operators, against onnxruntime."""

import numpy as np
import pytest

from support.microsoft import agree, expected, in_domain, run
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.quantized import INT4, levels, steps_of


def test_activations_and_norms(backend):
    body = """y1 = .Gelu(x) y2 = .BiasGelu(x, b) y3 = .FastGelu(x, b) y4 = .QuickGelu<alpha=1.5>(x)
        y5, , , y6 = .SkipLayerNormalization<epsilon=0.01>(x, skip, g, b, b)
        y7, , , y8 = .SkipSimplifiedLayerNormalization<epsilon=0.01>(x, x, g)
        y9, y10 = SimplifiedLayerNormalization<axis=-1, epsilon=0.01, stash_type=1>(x, g)"""
    agree(body, {"x": noise(2, 3, 7), "skip": noise(3, 7)}, {"g": noise(7), "b": noise(7, seed=1)}, backend)


def test_half_precision_results_keep_their_type():
    feeds = {"x": noise(2, 3, 8).astype(np.float16), "g": noise(8).astype(np.float16)}
    body = "y1, , , y2 = .SkipSimplifiedLayerNormalization(x, x, g) y3 = SimplifiedLayerNormalization(x, g)"
    agree(body, feeds, tolerance=2e-3)


@pytest.mark.parametrize(
    "activation",
    ['"Relu"', '"Tanh"', '"Sigmoid"', '"LeakyRelu", activation_params=[0.3]', '"Clip", activation_params=[-0.5, 1.0]',
     '"HardSigmoid", activation_params=[0.3, 0.4]'],
)  # fmt: skip
def test_fused_conv(activation):
    body = f"y = .FusedConv<pads=[1, 1, 1, 1], activation={activation}>(x, w, b, z)"
    agree(body, {"x": noise(1, 2, 4, 5), "z": noise(1, 3, 4, 5)}, {"w": noise(3, 2, 3, 3), "b": noise(3)})


def test_fused_products():
    body = """y1 = .FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.2>(m, m, c)
        y2 = .FusedGemm<transA=1, activation="Selu", activation_alpha=1.5, activation_gamma=0.5>(m, m)
        y3 = .FusedMatMul<transB=1, alpha=0.25>(a, a)
        y4 = .FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(a, a)"""
    agree(body, {"m": noise(3, 5), "c": noise(3), "a": noise(2, 3, 4, 5)})


@pytest.mark.parametrize(
    "inputs", ["ids, kinds, words, places, types, g, b, mask", "ids, , words, places, , g, b, , at"]
)
def test_embed_layer_normalization(inputs):
    feeds = {
        "ids": np.int32([[3, 0, 8], [1, 1, 2]]), "kinds": np.int32([[0, 1, 1], [0, 0, 1]]),
        "mask": np.int32([[1, 1, 0], [1, 1, 1]]), "at": np.int32([[4, 2, 0]]),
    }  # fmt: skip
    tables = {"words": noise(9, 6), "places": noise(5, 6), "types": noise(2, 6), "g": noise(6), "b": noise(6, seed=1)}
    agree(f"y1, y2, y3 = .EmbedLayerNormalization({inputs})", feeds, tables)


@pytest.mark.parametrize("zero_points", ["none", "packed", "float"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits, zero_points):
    depth, width, blocks = 40, 5, 3
    weights = {"w": levels(width, blocks, 2 * bits), "s": steps_of(width, blocks), "bias": noise(width)}
    zeros = levels(width, -(-blocks * bits // 8)) if zero_points == "packed" else noise(width, blocks)
    inputs = f"x, w, s, {'' if zero_points == 'none' else 'z'}, , bias"
    body = f"y = .MatMulNBits<K={depth}, N={width}, bits={bits}, block_size=16>({inputs})"
    feeds = {"x": noise(2, 3, depth)}
    if zero_points == "float" and bits != 4:  # onnxruntime lacks these, so whole zero points stand for both forms
        packed = levels(width, -(-blocks * bits // 8))
        fields = (packed[..., None] >> np.arange(0, 8, bits)).reshape(width, -1)[:, :blocks] % 2**bits
        want = onnxruntime_run(make_model(in_domain(body), feeds, weights | {"z": packed}), feeds)
        assert_close(run(body, feeds | weights | {"z": fields.astype(np.float32)}), want)
    else:
        agree(body, feeds, weights | {"z": zeros})


@pytest.mark.parametrize(
    ("bits", "data", "zeros"),
    [
        (4, levels(7, 24), levels(7, 2)),
        (4, levels(7, 24), None),
        (8, levels(7, 48), levels(7, 3)),
        (2, levels(7, 12), None),
        (4, levels(7, 48).astype(INT4), levels(7, 3).astype(INT4)),
        (4, levels(7, 48).astype(INT4), None),
    ],
)
def test_gather_block_quantized(bits, data, zeros):
    constants = {"d": data, "s": steps_of(7, 3)} | ({} if zeros is None else {"z": zeros})
    body = f"y = .GatherBlockQuantized<bits={bits}, block_size=16>(d, i, s{'' if zeros is None else ', z'})"
    agree(body, {"i": np.int64([[6, 0], [-2, 3]])}, constants, opset=21)


def test_matmul_n_bits_with_no_weights_gives_its_bias(backend):
    weights = {"w": levels(0, 2, 8), "s": steps_of(0, 2), "b": noise(5)}
    agree("y = .MatMulNBits<K=32, N=5, block_size=16>(x, w, s, , , b)", {"x": noise(2, 32)}, weights, backend)


def test_g_idx_reads_packed_zero_points_as_it_reads_floats():
    """With packed zero points onnxruntime's result changes even under a g_idx that reorders nothing."""
    body, feeds = "y = .MatMulNBits<K=32, N=5, block_size=16>(x, w, s, z, g)", {"x": noise(2, 32)}
    weights = {"w": levels(5, 2, 8), "s": steps_of(5, 2), "g": np.arange(32, dtype=np.int32) % 2}
    packed = levels(5, 1)
    fields = np.float32(packed >> np.uint8([0, 4]) & 15)
    assert_close(run(body, feeds, weights | {"z": packed}), expected(body, feeds, weights | {"z": fields}))


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(kind):
    body = f"y = .MatMulBnb4<K=21, N=5, block_size=16, quant_type={kind}>(x, w, s)"
    agree(body, {"x": noise(2, 3, 21)}, {"w": levels(53), "s": steps_of(7)})


def test_quantized_embed_layer_normalization():
    tables = {"words": levels(9, 6), "places": levels(5, 6), "g": levels(6), "b": levels(6, seed=1)}
    numbers = {"s": np.float32(0.02), "t": np.float32(0.05), "z": np.uint8(120), "o": np.uint8(7)}
    body = """y1, y2 = .QEmbedLayerNormalization(
        ids, kinds, words, places, places, g, b, kinds, s, t, s, t, s, z, o, z, z, o)"""
    agree(body, {"ids": np.int32([[3, 0, 8]]), "kinds": np.int32([[1, 1, 0]])}, tables | numbers)


def test_dynamically_quantized_products():
    constants = {"w": levels(9, 4), "s": steps_of(4), "z": levels(4), "b": noise(4), "t": np.float32(0.1)}
    body = """y1 = .DynamicQuantizeMatMul(x, w, s, z, b) y2 = .MatMulIntegerToFloat(q, w, t, s, o, z, b)
        y3 = .QGemm<alpha=0.5>(q, t, o, w, s, z, c) y4 = .QGemm(q, t, o, w, s, z, c, big, o)"""
    constants |= {"o": np.uint8(100), "c": np.int32([1, -500, 3, 90]), "big": np.float32(1.7)}
    agree(body, {"x": noise(2, 3, 9), "q": levels(3, 9)}, constants)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_operators_are_within_a_step(dtype):
    body = """y1 = .QLinearAdd(a, s, z, b, t, o, t, z) y2 = .QLinearMul(a, s, z, b, t, o, t, o)
        y3 = .QLinearSigmoid(a, s, z, fine, o) y4 = .QLinearLeakyRelu<alpha=0.2>(a, s, z, t, o)
        y5 = .QLinearSoftmax<axis=2, opset=13>(a, s, z, fine, o)
        y6 = .QLinearSoftmax<axis=2, opset=11>(a, s, z, fine, o)
        y7 = .QLinearAveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1], channels_last=1>(a, s, z, t, o)
        y8 = .QLinearGlobalAveragePool(a, s, z, t, o) y9 = .QLinearConcat<axis=1>(t, o, a, s, z, a, t, o)
        y10 = .QLinearWhere(c, a, s, z, a, t, o, t, z)
        f = .DequantizeLinear(a, s, z) y11 = .QuantizeLinear(f, t, o)"""
    feeds = {"a": levels(2, 3, 4, 5, dtype=dtype), "b": levels(5, dtype=dtype), "c": noise(2, 3, 4, 5) > 0}
    numbers = {
        "s": np.float32(0.031),
        "t": np.float32(0.07),
        "fine": np.float32(1 / 256),
        "z": dtype(90),
        "o": dtype(7),
    }
    want = onnxruntime_run(make_model(in_domain(body), feeds, numbers), feeds)
    for got, wanted in zip(run(body, feeds | numbers), want, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got.astype(int), wanted.astype(int), atol=1)
        assert (got == wanted).mean() > 0.95


@pytest.mark.parametrize("channels_last", [0, 1])
def test_qlinear_average_pool_past_the_edge(backend, channels_last):
    """The scale is a power of two, so ties are exact. The odd zero point decides which way they round."""
    window = f"kernel_shape=[2, 4], strides=[2, 3], pads=[0, 1, 0, 0], ceil_mode=1, channels_last={channels_last}"
    body = f"""y1 = .QLinearAveragePool<{window}, count_include_pad=1>(x, s, z, s, z)
        y2 = .QLinearAveragePool<{window}>(x, s, z, s, z)"""
    agree(body, {"x": levels(1, 5, 5, 5)}, {"s": np.float32(0.25), "z": np.uint8(3)}, backend)


def test_causal_conv_with_channels_last(backend):
    body = "y1, y2 = .CausalConvWithState<channels_last=1, dilation=2>(x, w, b, past)"
    agree(body, {"x": noise(2, 5, 2, 3), "past": noise(2, 4, 2, 3)}, {"w": noise(6, 1, 3), "b": noise(6)}, backend)


def test_operators_that_onnx_adopted_later():
    body = """y1 = .GridSample<mode="bilinear", padding_mode="border">(x, grid) y2 = .Trilu<upper=0>(x)
        y3 = .GatherND(x, at) y4 = .TransposeMatMul<transB=1>(x, x)
        y5, y6 = .CausalConvWithState<activation="silu", ndim=1>(line, w, b, past)"""
    feeds = {"x": noise(1, 2, 4, 5), "grid": noise(1, 3, 3, 2), "line": noise(2, 3, 5), "past": noise(2, 3, 3)}
    agree(body, feeds, {"at": np.int64([[0, 1]]), "w": noise(3, 1, 4), "b": noise(3)})


SWIGLU = 'activation_type="swiglu", swiglu_fusion=1, swiglu_limit=1.5, activation_alpha=1.7, activation_beta=1.0'


@pytest.mark.parametrize("normalized", [0, 1])
@pytest.mark.parametrize("activation", [*(f'activation_type="{name}"' for name in ("relu", "gelu", "silu")), SWIGLU])
def test_mixture_of_experts(activation, normalized):
    width = 24 if activation == SWIGLU else 12
    weights = {"up": noise(4, width, 8), "ub": noise(4, width), "down": noise(4, 8, 12), "db": noise(4, 8)}
    body = f"y = .MoE<k=2, normalize_routing_weights={normalized}, {activation}>(x, router, up, ub, down, db)"
    agree(body, {"x": noise(2, 3, 8), "router": noise(6, 4)}, weights)


def test_of_tied_experts_the_last_are_chosen(backend):
    weights = {"up": noise(6, 4, 8), "down": noise(6, 8, 4)}
    router = np.float32([[0, 0, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0], [0, 2, 1, 1, 0, 1]])
    agree("y = .MoE<k=2>(x, router, up, , down)", {"x": noise(3, 8), "router": router}, weights, backend)


def test_swiglu_limit_after_activation():
    """Only onnxruntime's CUDA kernel has this, so the expected value is the schema's formula."""
    x, up, down = noise(3, 8), noise(1, 12, 8), noise(1, 8, 6)
    gate, linear = x @ up[0, ::2].T, x @ up[0, 1::2].T
    want = np.minimum(gate / (1 + np.exp(-1.7 * gate)), 1.5) * (linear.clip(-1.5, 1.5) + 1) @ down[0].T
    body = f"y = .MoE<{SWIGLU}, swiglu_limit_after_activation=1>(x, router, up, , down)"
    assert_close(run(body, {"x": x, "router": noise(3, 1)}, {"up": up, "down": down}), [want])


def quantized_experts(bits, blocks, zero_points):
    """onnxruntime's CPU normalizes the routing weights of QMoE, whatever the attribute says."""
    weights = {"up": levels(4, 128, 8 * bits), "down": levels(4, 64, 8 * bits), "ub": noise(4, 128)}
    for name, rows in (("u", 128), ("d", 64)):
        weights[f"{name}s"] = steps_of(4, rows, *blocks) / 2**bits
        weights[f"{name}z"] = levels(4, rows, 4 * bits // 8) if blocks else levels(4, rows * bits // 8)
    attributes = f"k=2, normalize_routing_weights=1, expert_weight_bits={bits}, {SWIGLU}"
    inputs = "x, router, up, us, ub, down, ds" + ", , , , , uz, dz" * zero_points
    body = f"y = .QMoE<{attributes}{', block_size=16' * bool(blocks)}>({inputs})"
    return body, {"x": noise(3, 64), "router": noise(3, 4)}, weights


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "blocks"), [(4, ()), (4, (4,)), (8, ())])
def test_quantized_mixture_of_experts(bits, blocks, zero_points):
    agree(*quantized_experts(bits, blocks, zero_points))


def test_experts_on_a_device(backend):
    agree(*quantized_experts(4, (4,), True), backend)


@pytest.mark.parametrize("normalized", [0, 1])
def test_experts_with_router_weights(backend, normalized):
    _, feeds, weights = quantized_experts(4, (), False)
    inputs = "x, router, up, us, ub, down, ds, , , , , , , , mix"
    body = f"y = .QMoE<k=2, normalize_routing_weights={normalized}, {SWIGLU}>({inputs})"
    agree(body, feeds | {"mix": np.float32([[1, 2, 3, 4], [0, 0, 0, 0], [1, 2, 3, -1]])}, weights, backend)


def test_each_layer_of_experts_has_its_own_width():
    """onnxruntime's CPU lacks mixed widths, so a layer of 4 bits is widened to 8 with the same values."""
    body, feeds, weights = quantized_experts(4, (), False)
    wide = (weights["down"][..., None] >> np.uint8([0, 4]) & 15).reshape(4, 64, 64) + np.uint8(120)
    got = run(body.replace("k=2", "k=2, fc2_expert_weight_bits=8"), feeds, weights | {"down": wide})
    assert_close(got, expected(body, feeds, weights))


def linear_attention(rule, length, queries=2, keys=2, rates=2):
    body = f"""y, y_state = .LinearAttention<q_num_heads={queries}, kv_num_heads=2, update_rule="{rule}">(
        q, k, v, state, {"decay" * ("gated" in rule)}, {"beta" * ("delta" in rule)})"""
    return body, {
        "q": noise(2, length, 4 * queries), "k": noise(2, length, 4 * keys, seed=1) / 2, "v": noise(2, length, 6),
        "state": noise(2, 2, 4, 3), "decay": -abs(noise(2, length, rates, seed=2)), "beta": noise(2, length, 2) / 2,
    }  # fmt: skip


@pytest.mark.parametrize("heads", [{}, {"queries": 4, "rates": 8}, {"queries": 1, "keys": 1}], ids=str)
@pytest.mark.parametrize(("rule", "length"), [("linear", 3), ("gated", 1), ("delta", 2), ("gated_delta", 7)])
def test_linear_attention(rule, length, heads):
    agree(*linear_attention(rule, length, **heads))


@pytest.mark.parametrize("length", [1, 3])
def test_linear_attention_on_a_device(backend, length):
    agree(*linear_attention("gated_delta", length), backend=backend)
