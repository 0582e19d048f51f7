"""The model that `glinfer doctor` runs: one output for each kind of kernel, compared with NumPy's answer."""

import numpy as np
import onnx
import onnx.parser
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper

from glinfer._session import InferenceSession
from glinfer.dtypes import Array

_TOLERANCE = 1e-3
_TEXT = """
<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
self_test (float[16, 256] x, float[1, 256] row, float[1, 4, 12, 12] image, float[2, 16, 8] heads)
    => (elementwise, reduce, gemm, gemv, convolution, softmax, norm, attention, quantized_weights) {
    scaled = Mul(x, gain)
    elementwise = Tanh(scaled)
    reduce = ReduceMax(x)
    gemm = MatMul(x, matrix)
    gemv = MatMul(row, matrix)
    convolution = Conv(image, filters)
    softmax = Softmax(x)
    norm = LayerNormalization(x, gain)
    keys = Transpose<perm = [0, 2, 1]>(heads)
    scores = MatMul(heads, keys)
    shares = Softmax(scores)
    attention = MatMul(shares, heads)
    quantized_weights = com.microsoft.MatMulNBits<K = 256, N = 64, bits = 4, block_size = 32>(x, nibbles, scales)
}
"""


class SelfTest:
    """Its weights take a megabyte, so they are uploaded like a real model's, and not printed into shaders."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)

        def noise(**shapes: tuple[int, ...]) -> dict[str, Array]:
            return {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}

        self._feeds = noise(x=(16, 256), row=(1, 256), image=(1, 4, 12, 12), heads=(2, 16, 8))
        weights = noise(gain=(256,), matrix=(256, 1024), filters=(16, 4, 3, 3), scales=(64, 8))
        weights["nibbles"] = random.integers(0, 256, (64, 8, 16), np.uint8)
        self._model = onnx.parser.parse_model(_TEXT)
        self._model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
        self._answers = _answers(self._feeds | weights)

    def open(self, backend: str) -> InferenceSession:
        return InferenceSession(self._model, backend, host_fallback=False)

    def wrong_outputs(self, session: InferenceSession) -> list[str]:
        """Run the model, and name the kinds of kernel whose results are wrong."""
        results = session.run(list(self._answers), self._feeds)
        return [
            name.replace("_", " ")
            for (name, want), got in zip(self._answers.items(), results, strict=True)
            if not np.allclose(got, want, rtol=0, atol=_TOLERANCE * np.abs(want).max())
        ]


def _answers(given: dict[str, Array]) -> dict[str, Array]:
    x, heads, nibbles = given["x"], given["heads"], given["nibbles"]
    levels = np.stack([nibbles & 15, nibbles >> 4], -1).reshape(64, 8, 32) - 8.0
    windows = sliding_window_view(given["image"], (3, 3), (2, 3))
    return {
        "elementwise": np.tanh(x * given["gain"]),
        "reduce": x.max(keepdims=True),
        "gemm": x @ given["matrix"],
        "gemv": given["row"] @ given["matrix"],
        "convolution": np.einsum("nchwij,ocij->nohw", windows, given["filters"]),
        "softmax": _softmax(x),
        "norm": (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * given["gain"],
        "attention": _softmax(heads @ heads.swapaxes(1, 2)) @ heads,
        "quantized_weights": x @ (levels * given["scales"][..., None]).reshape(64, 256).T,
    }


def _softmax(x: Array) -> Array:
    shares: Array = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    return shares
