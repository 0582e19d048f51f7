"""onnxruntime's channels-last operators. Most run only on its ARM builds, so ONNX's own are the reference."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise, onnxruntime_run

WINDOW = "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]"
CASES = {
    f'com.microsoft.NhwcFusedConv <{WINDOW}, activation = "Relu"> (x, w, b, z)': (
        f"c = Conv <{WINDOW}> (x, w, b) s = Add(c, z) y = Relu(s)"
    ),
    f"com.ms.internal.nhwc.MaxPool <{WINDOW}, storage_order = 0> (x)": f"y = MaxPool <{WINDOW}> (x)",
    f"com.ms.internal.nhwc.AveragePool <{WINDOW}, count_include_pad = 1> (x)": (
        f"y = AveragePool <{WINDOW}, count_include_pad = 1> (x)"
    ),
    "com.ms.internal.nhwc.GlobalAveragePool (x)": "y = GlobalAveragePool(x)",
}


@pytest.mark.parametrize("node", CASES, ids=lambda node: node.split()[0])
def test_it_is_the_operator_between_transposes(backend, node):
    feeds, weights = {"x": noise(2, 3, 5, 4), "z": noise(2, 6, 3, 4)}, {"w": noise(6, 3, 3, 2), "b": noise(6)}
    [want] = onnxruntime_run(make_model(CASES[node], feeds, weights), feeds)
    feeds = {name: np.moveaxis(value, 1, -1) for name, value in feeds.items()}
    with glinfer.InferenceSession(make_model(f"y = {node}", feeds, weights), backend, host_fallback=False) as session:
        assert_close(session.run(None, feeds), [np.moveaxis(want, 1, -1)])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_max_pool(backend, dtype):
    x = np.random.default_rng(0).integers(256, size=(2, 6, 4, 3)).astype(dtype)
    check(backend, f"y = com.microsoft.NhwcMaxPool <{WINDOW}, ceil_mode = 1> (x)", {"x": x})
