"""Every com.microsoft operator against the installed onnxruntime's schema: its defaults, inputs and outputs."""

import inspect

import numpy as np
import pytest
from onnx import AttributeProto, helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import glinfer
from glinfer._ops import glinfer_ops
from support.microsoft import in_domain, run
from support.models import make_model, noise
from support.quantized import levels, steps_of

CONTRACTS = {operator.name: operator for operator in glinfer_ops() if operator.domain == "com.microsoft"}
#: onnxruntime keeps SimplifiedLayerNormalization in the default domain.
SCHEMAS = {
    schema.name: schema
    for schema in get_all_operator_schema()
    if schema.name in CONTRACTS and (schema.domain == "com.microsoft" or schema.name.startswith("Simplified"))
}

#: Every axis has 16 elements or 1, so that most arrays fit most operators.
VALUES = {
    "v": noise(16), "m": noise(16, 16), "x": noise(1, 16, 16), "image": noise(1, 16, 16, 16), "qkv": noise(16, 48),
    "filter": noise(1, 16, 1, 1), "nhwc": noise(1, 1, 1, 16), "taps": noise(16, 1, 2), "grid": noise(1, 1, 1, 2),
    "table": noise(16, 8), "ids": np.int32([[3, 1]]), "first": np.int64([0]), "last": np.int32([15]),
    "total": np.int32(16), "router": noise(16, 1), "b": noise(48), "s": np.float32(0.1), "z": np.uint8(100),
    "q": levels(16, 16), "qx": levels(1, 16, 16), "qv": levels(16), "qqkv": levels(16, 48), "qw": levels(1, 16, 1),
    "packed": levels(16, 1, 8), "expert": levels(1, 16, 8), "steps": steps_of(16, 1), "row": steps_of(1, 16),
    "absmax": steps_of(16), "flag": np.array(True), "text": np.array(["a b"], object), "gates": levels(1, 16, 4),
    "loops": levels(1, 1, 4), "token": noise(1, 1, 16), "s1": np.float32([0.1]), "z1": np.uint8([100]),
    "qimage": levels(1, 16, 16, 16),
}  # fmt: skip
SCALED = "qx, s, z, s, z"
#: For each operator, the attributes that it cannot do without, and its inputs.
EXAMPLES = {
    "Attention": ("num_heads=2", "x, qkv"),
    "BiasAdd": ("", "x, v, x"),
    "BiasGelu": ("", "x, v"),
    "BiasSplitGelu": ("", "x, v"),
    "CausalConvWithState": ("", "x, taps"),
    "DequantizeLinear": ("", "q, s"),
    "DynamicQuantizeLSTM": ("hidden_size=1", "x, gates, loops, , , , , , s1, z1, s1, z1"),
    "DynamicQuantizeMatMul": ("", "m, q, s"),
    "EmbedLayerNormalization": ("", "ids, , m, m, , v, v"),
    "FastGelu": ("", "x"),
    "FusedConv": ("", "image, filter"),
    "FusedGemm": ("", "m, m"),
    "FusedMatMul": ("", "m, m"),
    "GatherBlockQuantized": ("", "q, ids, steps"),
    "GatherND": ("", "m, first"),
    "Gelu": ("", "x"),
    "GridSample": ("", "image, grid"),
    "GroupNorm": ("groups=2, activation=0", "image, v, v"),
    "GroupQueryAttention": ("num_heads=2, kv_num_heads=2", "x, x, x, , , last, total"),
    "LinearAttention": ("q_num_heads=16, kv_num_heads=16", "token, token, token, , token, token"),
    "MatMulBnb4": ("K=16, N=16, block_size=16, quant_type=1", "m, packed, absmax"),
    "MatMulIntegerToFloat": ("", "q, q, s, s"),
    "MatMulNBits": ("K=16, N=16, block_size=16", "m, packed, steps"),
    "MoE": ("", "m, router, x, , x"),
    "MultiHeadAttention": ("num_heads=2", "x, x, x"),
    "NhwcConv": ("", "image, nhwc"),
    "NhwcFusedConv": ("", "image, filter"),
    "NhwcMaxPool": ("kernel_shape=[2, 2]", "qimage"),
    "QAttention": ("num_heads=2", "qx, qqkv, b, s, s"),
    "QEmbedLayerNormalization": ("", "ids, , q, q, , qv, qv, , s, s, , s, s, z, z, , z, z"),
    "QGemm": ("", "q, s, z, q, s, z"),
    "QLinearAdd": ("", "q, s, z, " + SCALED),
    "QLinearAveragePool": ("kernel_shape=[3]", SCALED),
    "QLinearConcat": ("axis=0", "s, z, q, s, z"),
    "QLinearConv": ("", "qx, s, z, qw, s, z, s, z"),
    "QLinearGlobalAveragePool": ("", SCALED),
    "QLinearLeakyRelu": ("", SCALED),
    "QLinearMul": ("", "q, s, z, " + SCALED),
    "QLinearSigmoid": ("", SCALED),
    "QLinearSoftmax": ("opset=13", SCALED),
    "QLinearWhere": ("", "flag, q, s, z, " + SCALED),
    "QMoE": ("", "m, router, expert, row, , expert, row"),
    "QuantizeLinear": ("", "m, s"),
    "QuickGelu": ("", "x"),
    "RotaryEmbedding": ("", "x, first, table, table"),
    "SimplifiedLayerNormalization": ("", "x, v"),
    "SkipGroupNorm": ("groups=2, activation=0", "image, v, v, image"),
    "SkipLayerNormalization": ("", "x, x, v"),
    "SkipSimplifiedLayerNormalization": ("", "x, x, v"),
    "Tokenizer": ('mark=0, mincharnum=1, pad_value="", tokenexp="a"', "text"),
    "TransposeMatMul": ("", "m, m"),
    "Trilu": ("", "m"),
}
#: Defaults that the schemas do not declare, but that their text or onnxruntime's kernels give.
UNDECLARED = {
    "do_rotary": 0, "rotary_interleaved": 0, "interleaved": 0, "rotary_embedding_dim": 0, "is_packed_batching": 0,
    "past_present_share_buffer": 0, "kv_cache_bit_width": 0, "num_heads": 0, "block_size": 0, "mask_index_type": 1,
    "fc1_expert_weight_bits": 4, "fc2_expert_weight_bits": 4, "fc3_expert_weight_bits": 4, "axis": 1,
    "scale": 0.0, "softcap": 0.0, "mask_filter_value": -10000.0, "swiglu_limit": np.inf,
}  # fmt: skip
#: The last output of these needs an attribute. Their own tests have it.
SPECIAL_OUTPUT = "CausalConvWithState", "GroupQueryAttention"


def example(name, attributes="", inputs="", outputs=None):
    """The text and the feeds of an operator's example, with more attributes and inputs after its own."""
    own_attributes, own_inputs = EXAMPLES[name]
    count = outputs or len(SCHEMAS[name].outputs) - (name in SPECIAL_OUTPUT)
    attributes, inputs = ", ".join(filter(None, [own_attributes, attributes])), own_inputs + inputs
    body = f"{', '.join(f'y{n}' for n in range(count))} = .{name}{f'<{attributes}>' * bool(attributes)}({inputs})"
    return body, {value: np.asarray(VALUES[value]) for value in inputs.replace(",", " ").split()}


def defaults_of(schema):
    for name, attribute in schema.attributes.items():
        declared = AttributeProto.FromString(attribute._default_value)
        if declared.type:
            yield helper.make_attribute(name, helper.get_attribute_value(declared))
        elif name in UNDECLARED and not attribute.required:
            yield helper.make_attribute(name, UNDECLARED[name])


@pytest.mark.parametrize("name", CONTRACTS)
def test_every_output_is_computed_and_every_default_may_be_spelt_out(name):
    body, feeds = example(name)
    model, results = make_model(in_domain(body), feeds), []
    for spelt_out in ([], defaults_of(SCHEMAS[name])):
        model.graph.node[0].attribute.extend(spelt_out)
        with glinfer.InferenceSession(model, "numpy", host_fallback=CONTRACTS[name].kind == "host") as session:
            results.append(session.run(None, feeds))
    for got, want in zip(*results, strict=True):
        if want.dtype.kind == "f":  # a default is a float32 in the schema, and a double in Python
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", CONTRACTS)
def test_every_input_reaches_the_operator(name):
    """An input past the last parameter would be refused with no reason but their number."""
    kinds = [parameter.kind for parameter in inspect.signature(CONTRACTS[name].function).parameters.values()]
    named = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    assert inspect.Parameter.VAR_POSITIONAL in kinds or named >= len(SCHEMAS[name].inputs)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("Attention", {"inputs": ", , image"}, "mask of rank 4"),
        ("CausalConvWithState", {"outputs": 3}, "state_update"),
        ("CausalConvWithState", {"attributes": "state_update_capacity=2"}, "state_update_capacity"),
        ("CausalConvWithState", {"attributes": "state_length=4"}, "its own length"),
        ("CausalConvWithState", {"attributes": "state_channels_last=1"}, "layout"),
        ("CausalConvWithState", {"attributes": "input_channels=4"}, "slice of the channels"),
        ("GroupQueryAttention", {"inputs": ", , , , , , s1, s1"}, "quantized cache"),
        ("GroupQueryAttention", {"attributes": "sliding_window_cache=1"}, "sliding_window_cache"),
        ("GroupQueryAttention", {"outputs": 4}, "needs a qk_output"),
        ("MatMulBnb4", {"attributes": "transB=0"}, "transB"),
        ("MoE", {"inputs": ", , x"}, "fc3"),
        ("MoE", {"attributes": 'activation_type="geglu"'}, "interleaved swiglu"),
        (
            "QAttention",
            {"attributes": "past_present_share_buffer=1", "inputs": ", , , , image"},
            "past_sequence_length",
        ),
        ("QMoE", {"inputs": ", , expert, row"}, "fc3"),
        ("QMoE", {"inputs": ", , , , , , , , , s1"}, "global and activation scales"),
        ("QMoE", {"attributes": "weights_prepacked=1"}, "prepacked"),
        ("QMoE", {"attributes": "fc2_expert_weight_bits=3"}, "3-bit"),
    ],
)
def test_what_is_not_computed_is_refused_with_its_reason(name, change, reason):
    with pytest.raises(glinfer.GlinferError, match=reason):
        run(*example(name, **change))
