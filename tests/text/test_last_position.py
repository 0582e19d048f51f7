"""The last position is picked ahead of the product that makes the logits."""

import copy

import numpy as np
import pytest
from onnx import TensorProto, helper

from glinfer_text._last_position import keep_last_position
from support.models import assert_close, make_model, noise, onnxruntime_run

X = noise(1, 5, 8)
CONSTANTS = {
    "w": noise(8, 6), "tied": noise(6, 8), "b": noise(6), "levels": (noise(8, 6) * 20).astype(np.int8),
    "step": np.float32(0.1), "axis": np.int64(1),
}  # fmt: skip
QUANTIZED = """q, scale, zero = DynamicQuantizeLinear(h) p = MatMulInteger(q, levels, zero) f = Cast<to=1>(p)
    s = Mul(scale, step) y = Mul(f, s)"""


@pytest.mark.parametrize(
    ("head", "picked"),
    [
        ("y = MatMul(h, w)", "h"),
        ("t = Transpose(tied) p = MatMul(h, t) y = Add(b, p)", "h"),
        ("p = MatMul(h, w) d = Div(p, step) t = Tanh(d) c = Mul(t, step) y = Cast<to=10>(c)", "h"),
        (QUANTIZED, "q"),
        ("p = MatMul(h, w) y = Tanh(p) yother = Neg(p)", "p"),
        ("p = MatMul(h, w) y = CumSum(p, axis) yother = Neg(y)", "y before Gather"),
    ],
    ids=["plain", "tied", "capped", "quantized", "read twice", "mixes positions"],
)
def test_the_logits_are_those_of_the_last_position(head, picked):
    model = make_model(f"h = Sin(x) {head}", {"x": ("float32", [1, "n", 8])}, CONSTANTS)
    element = TensorProto.FLOAT16 if "to=10" in head else TensorProto.FLOAT
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", element, [1, "n", 6]))
    keep_last_position(edited := copy.deepcopy(model), "y")
    logits, *others = onnxruntime_run(model, {"x": X})
    assert_close(onnxruntime_run(edited, {"x": X}), [logits[:, -1:].astype(np.float32), *others])
    assert [node.input[0] for node in edited.graph.node if node.op_type == "Gather"] == [picked]
