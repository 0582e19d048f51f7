"""A broad sample of operators, several to a model, for a browser to compile and run."""

import numpy as np
from onnx import TensorProto

from glinfer import dtypes
from support.models import make_model, noise

f32, i64 = np.float32, np.int64
INT4, UINT4 = map(dtypes.from_onnx, (TensorProto.INT4, TensorProto.UINT4))
NIBBLES = np.random.default_rng(0).integers(0, 16, (64, 70), np.int8)
#: Each is a model and its feeds.
SAMPLES = {}


def sample(name, body, feeds, constants=None, opset=20):
    SAMPLES[name] = make_model(body, feeds, constants, opset), feeds


# fmt: off
sample("network", """
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, stem, bias) b = BatchNormalization(a, bias, bias, bias, variance)
    c = Relu(b) d = Conv<pads=[1,1,1,1], group=32>(c, depthwise) e = HardSwish(d) f = Conv(e, pointwise) g = Add(f, c)
    h = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(g) i = GlobalAveragePool(h) j = Flatten(i)
    y = Gemm<transB=1>(j, head)""",
    {"x": noise(2, 3, 29, 31)},
    {"stem": noise(32, 3, 3, 3), "bias": noise(32), "variance": 1 + noise(32) ** 2, "depthwise": noise(32, 1, 3, 3),
     "pointwise": noise(32, 32, 1, 1), "head": noise(10, 32)})
sample("transformer", """
    e = Gather(table, ids) n = LayerNormalization(e, gain) q = MatMul(n, weight) k = Transpose<perm=[0,2,1]>(n)
    s = MatMul(q, k) m = Where(mask, s, lowest) p = Softmax(m) v = MatMul(p, n) y = Gelu(v) y2 = ArgMax<axis=2>(q)""",
    {"ids": i64([[3, 0, 49, 7, -1]]), "mask": np.array([True, True, True, False, True])},
    {"table": noise(50, 24), "gain": noise(24) / 3, "weight": noise(24, 24) / 4, "lowest": f32(-np.inf)})
sample("images", """
    y = ConvTranspose<strides=[2,2]>(x, w) y2 = Resize<mode="linear">(x, "", scales) y3 = Resize(x, "", scales)
    y4 = AveragePool<kernel_shape=[2,3], pads=[1,1,0,0]>(x) y5 = InstanceNormalization(x, gain, gain)
    y6 = GridSample(x, grid) y7 = DepthToSpace<blocksize=2>(x) y8 = LRN<size=3>(x)
    y9 = Pad<mode="reflect">(x, pads)""",
    {"x": noise(1, 4, 5, 7), "grid": noise(1, 3, 3, 2) / 2},
    {"w": noise(4, 3, 3, 3), "scales": f32([1, 1, 1.5, 2]), "gain": noise(4), "pads": i64([0, 0, 2, 1, 0, 0, 1, 3])})
sample("movement", """
    y = Transpose<perm=[2,0,1]>(x) y2 = Slice(x, starts, ends, axes, steps) y3, y4 = Split<axis=2>(x, sizes)
    y5 = Tile(i, twice) y6 = GatherElements<axis=1>(x, i) y7 = ScatterElements<axis=1>(x, i, y6) y8 = Trilu(x)
    y9 = OneHot(i, depth, levels) y10 = Concat<axis=1>(x, y6)""",
    {"x": noise(1, 41, 3), "i": i64([[[40, 0, -2], [5, 6, 7]]])},
    {"starts": i64([-1]), "ends": i64([2]), "axes": i64([1]), "steps": i64([-3]), "sizes": i64([1, 2]),
     "twice": i64([1, 2, 2]), "depth": i64(41), "levels": f32([0, 1])})
sample("reductions", """
    y = ReduceLogSumExp(x, last) y2 = ReduceL2(x) y3 = ReduceMin(x, last) y4 = CumSum(x, one) y5, y6 = TopK(x, three)
    y7 = LogSoftmax<axis=0>(x) y8 = Einsum<equation="ij,kj->ik">(x, x) y9 = Hardmax(x)""",
    {"x": noise(5, 37)}, {"last": i64([-1]), "one": i64(1), "three": i64([3])})
sample("activations", """
    a = Elu(x) b = Selu(x) c = Softplus(x) d = Mish(x) e = LeakyRelu(x) f = Softsign(x) g = Sign(x) h = PRelu(x, x)
    i = Reciprocal(x) j = Celu(x) k = Sum(x, a, b) y = Concat<axis=0>(a, b, c, d, e, f, g, h, i, j, k)""",
    {"x": noise(3, 7)})
sample("quantized", """
    y = QuantizeLinear(x, scale, zero) y2 = DequantizeLinear(y, scale, zero) y3 = MatMulInteger(y, w, zero)""",
    {"x": noise(3, 8)}, {"scale": f32(0.02), "zero": np.uint8(128), "w": (noise(8, 5) * 9).astype(np.int8)})
sample("four_bits", """
    a = DequantizeLinear(signed, scale) y = MatMul(x, a) b = DequantizeLinear(unsigned, scale) y2 = MatMul(x, b)""",
    {"x": noise(3, 64)},
    {"scale": f32(0.1), "signed": (NIBBLES - 8).astype(INT4), "unsigned": NIBBLES.astype(UINT4)}, 21)
sample("recurrent", "y, y2 = LSTM<hidden_size=4>(x, w, r)",
    {"x": noise(3, 1, 5)}, {"w": noise(1, 16, 5), "r": noise(1, 16, 4)})
sample("loop", """
    y = Loop<body = step (int64 n, bool going, float[3] v) => (bool more, float[3] w) {
        more = Identity(going) t = Tanh(v) w = Add(t, x) }>(count, "", x)""",
    {"x": noise(3)}, {"count": i64(40)})
sample("no_work", """
    y = Identity(x) y2 = Shape(x) y3 = Reshape(x, flat) y4 = Neg(fixed) y5 = Relu(empty) y6 = Neg(scalar)""",
    {"x": noise(2, 3), "empty": noise(0, 4), "scalar": np.array(2, f32)}, {"flat": i64([-1]), "fixed": noise(3)})
# fmt: on
