"""Each compute kernel, and whole networks, within the least that OpenGL ES 3.1 promises."""

import re
from collections import Counter

import numpy as np
import pytest

from support.architectures import Net
from support.compute_plans import run
from support.models import assert_close, make_model, noise, onnxruntime_run

GLES31 = {"invocations": 128, "shared_bytes": 16384, "bindings": 4}
ATTEND = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) {} p = Softmax(b) y = MatMul(p, v)"
HEADS = {"q": noise(1, 2, 70, 32), "k": noise(1, 2, 45, 32), "v": noise(1, 2, 45, 32, seed=1)}
NIBBLES = np.random.default_rng(0).integers(0, 256, (40, 4, 16), np.uint8)
PLACES = np.random.default_rng(0).integers(-3, 3, (19, 5))
FOUR_BITS = "y = com.microsoft.MatMulNBits<K=128, N=40, bits=4, block_size=32>(x, w, scales, zeros, , bias)"
QUANTIZED = {"w": NIBBLES, "scales": noise(160), "zeros": NIBBLES[:, :2, 0].ravel(), "bias": noise(40)}
#: The kernel that must run, a model's body, its feeds and its constants.
CASES = {
    "map": ("map", "y = Sum(a, b, c, d, e)", {name: noise(9, 8, seed=n) for n, name in enumerate("abcde")}, {}),
    "a gather by three coordinates": ("map", "y = GatherND(x, i)", {"x": noise(3, 4, 5, 6), "i": PLACES[:, :3]}, {}),
    "a gather by five": ("map", "y = GatherND(x, i)", {"x": noise(3, 4, 5, 6, 7), "i": PLACES}, {}),
    "reduce along rows": ("reduce", "y = ReduceSum(x, axes)", {"x": noise(3, 4096)}, {"axes": [1]}),
    "reduce down columns": ("reduce", "y = ReduceMax(x, axes)", {"x": noise(1031, 36)}, {"axes": [0]}),
    "gemv": ("reduce", "y = MatMul(x, w)", {"x": noise(1, 600)}, {"w": noise(600, 70)}),
    "gemm": (
        "gemm",
        "p = Gemm(x, w, b) r = Add(p, z) y = Mul(r, b)",
        {"x": noise(33, 256), "z": noise(33, 36)},
        {"w": noise(256, 36), "b": noise(36)},
    ),
    "4-bit gemm": ("gemm", FOUR_BITS, {"x": noise(9, 128)}, QUANTIZED),
    "4-bit gemv": ("quantized gemv", FOUR_BITS, {"x": noise(1, 128)}, QUANTIZED),
    "softmax": ("softmax", "y = Softmax(x)", {"x": noise(3, 2001)}, {}),
    "a row too long for registers": ("reduce", "y = Softmax(x)", {"x": noise(2, 5003)}, {}),
    "norm": ("norm", "y = LayerNormalization(x, s, b)", {"x": noise(3, 900)}, {"s": noise(900), "b": noise(900)}),
    "attention": ("attention", ATTEND.format("b = Identity(s)"), HEADS, {}),
    "attention with a mask": ("softmax", ATTEND.format("b = Add(s, m)"), HEADS | {"m": noise(70, 45)}, {}),
}


def demands(source):
    """What a shader in GLSL or WGSL asks of a device."""
    arrays = re.findall(r"shared (\w+) \w+\[(\d+)\]", source) + re.findall(
        r"<workgroup> \w+: array<(\w+), (\d+)", source
    )
    return {
        "invocations": int(re.search(r"(?:local_size_x = |workgroup_size\()(\d+)", source)[1]),
        "shared_bytes": sum(int(n) * 4 * (4 if "vec4" in kind else 2 if "vec2" in kind else 1) for kind, n in arrays),
        "bindings": len(re.findall(r"std430|var<storage", source)),
    }


def kernels_within(limits, backend, model, feeds, tolerance=1e-5):
    """The kernels that a model runs, whose results must be right and whose shaders must be within the limits."""
    got, plan = run(backend, model, [feeds], limits=limits)
    assert_close(got, onnxruntime_run(model, feeds), tolerance)
    sources = plan.executable.sources()
    for step, _, source in sources:
        assert all(n <= limits[name] for name, n in demands(source).items()), (step.kernel.name, demands(source))
    return Counter(step.kernel.name for step, _, _ in sources)


@pytest.mark.parametrize("case", CASES)
def test_each_kernel(compute_backend, case):
    kernel, body, feeds, constants = CASES[case]
    assert kernels_within({**GLES31, "cores": 16}, compute_backend, make_model(body, feeds, constants), feeds)[kernel]


def test_a_limit_that_is_no_power_of_two(compute_backend):
    feeds = {"x": noise(3, 2000)}
    model = make_model("y = Softmax(x) y1 = ReduceMax(x)", feeds)
    assert kernels_within({**GLES31, "invocations": 192}, compute_backend, model, feeds).keys() == {"softmax", "reduce"}


class RandomNet(Net):
    def weights(self, *shape, role="w"):
        name = super().weights(*shape, role=role)
        values = noise(*shape, seed=ord(role)) / np.float32(np.prod(shape) ** 0.25)
        self.constants[name] = abs(values) + 1 if role in "gv" and len(shape) == 1 else values
        return name


def test_a_transformer(compute_backend):
    net, feeds = RandomNet(), {"ids": np.arange(9)[None], "mask": np.float32([[[[0] * 7 + [-1e4] * 2]]])}
    x = net.norm(net("Add", net("Gather", net.weights(50, 48), "ids"), net.weights(9, 48)), 48)
    for mask in ("mask", None):
        x = net.norm(net("Add", net.attention(x, 48, mask), x), 48)
        x = net.norm(net("Add", net.perceptron(x, 48), x), 48)
    kernels = kernels_within(GLES31, compute_backend, net.model(x, feeds), feeds, 1e-4)
    assert kernels.keys() >= {"gemm", "norm", "softmax", "attention"}


def test_a_convolutional_network(compute_backend):
    net, feeds = RandomNet(), {"image": noise(1, 3, 24, 24)}
    x = net("MaxPool<kernel_shape=[3, 3], strides=[2, 2]>", net("Relu", net.conv("image", 3, 16, 3)))
    inner = net("Clip", net.conv(net("Relu", net.conv(x, 16, 32)), 32, 32, 3, groups=32), 0.0, 6.0)
    x = net("Concat<axis=1>", net("Relu", net("Add", net.conv(inner, 32, 16), x)), inner)
    kernels = kernels_within(GLES31, compute_backend, net.model(net("Softmax", net.classify(x, 48)), feeds), feeds)
    assert kernels.keys() >= {"gemm", "reduce", "softmax"}
