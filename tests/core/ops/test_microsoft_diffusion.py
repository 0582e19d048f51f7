"""The operators of optimised diffusion models. onnxruntime's CPU lacks them, so it runs the equivalent graphs."""

import numpy as np
import pytest

from support.microsoft import expected, run
from support.models import assert_close, noise

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float16])

FIRST, LAST = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"


def same(backend, dtype, fused, plain, feeds, wide=None):
    """`feeds` are given in `dtype`, and the constants `wide` in float32. The plain graph runs in float32."""
    feeds = {name: x.astype(dtype) for name, x in feeds.items()}
    want = expected(plain, {name: np.float32(x) for name, x in feeds.items()}, wide)
    tolerance = 1e-5 if dtype == np.float32 else 2e-3
    assert_close(run(fused, feeds, wide, backend), [x.astype(dtype) for x in want], tolerance)


def plain_group_norm(x, y, silu):
    """Three groups of an image [batch, 6, 4, 5], as PyTorch exports them."""
    return f"""rows = Constant<value_ints=[0, 3, -1]>() ones = Constant<value_floats=[1.0, 1.0, 1.0]>()
        zeros = Sub(ones, ones) column = Constant<value_ints=[6, 1, 1]>() whole = Shape({x}) r = Reshape({x}, rows)
        n = InstanceNormalization<epsilon=0.01>(r, ones, zeros) m = Reshape(n, whole)
        gc = Reshape(g, column) bc = Reshape(b, column) a = Mul(m, gc) o = Add(a, bc)
        {f"e = Sigmoid(o) {y} = Mul(o, e)" if silu else f"{y} = Identity(o)"} """


AFFINE = {"g": noise(6), "b": noise(6, seed=1)}


def test_group_norm(backend, dtype):
    fused = "y = .GroupNorm<groups=3, activation=1, epsilon=0.01>(x, g, b)"
    plain = f"f = {FIRST}(x) {plain_group_norm('f', 'z', silu=True)} y = {LAST}(z)"
    same(backend, dtype, fused, plain, {"x": noise(2, 4, 5, 6) + 3}, AFFINE)


def test_group_norms_with_channels_first(dtype):
    fused = "y = .GroupNorm<groups=3, activation=0, epsilon=0.01, channels_last=0>(x, g, b)"
    same("numpy", dtype, fused, plain_group_norm("x", "y", silu=False), {"x": noise(2, 6, 4, 5)} | AFFINE)
    fused = "y, y_sum = .SkipGroupNorm<groups=3, activation=0, epsilon=0.01, channels_last=0>(x, g, b, skip)"
    plain = f"t = Add(x, skip) {plain_group_norm('t', 'y', silu=False)} y_sum = Identity(t)"
    same("numpy", dtype, fused, plain, {"x": noise(2, 6, 4, 5), "skip": noise(2, 6, 4, 5, seed=1)} | AFFINE)


@pytest.mark.parametrize("skip", [(2, 4, 5, 6), (2, 1, 1, 6), (2, 6)], ids=str)
def test_skip_group_norm(backend, dtype, skip):
    fused = "y, y_sum = .SkipGroupNorm<groups=3, activation=1, epsilon=0.01>(x, g, b, skip, bias)"
    image = "axes = Constant<value_ints=[1, 2]>() s = Unsqueeze(skip, axes)" if len(skip) == 2 else "s = Identity(skip)"
    plain = f"""{image} t = Sum(x, s, bias) f = {FIRST}(t) {plain_group_norm("f", "z", silu=True)}
        y = {LAST}(z) y_sum = Identity(t)"""
    same(backend, dtype, fused, plain, {"x": noise(2, 4, 5, 6), "skip": noise(*skip, seed=1), "bias": noise(6)}, AFFINE)


def test_nhwc_conv(backend, dtype):
    geometry = "kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1], dilations=[1, 2], group=2"
    plain = f"f = {FIRST}(x) k = {FIRST}(w) z = Conv<{geometry}>(f, k, b) y = {LAST}(z)"
    feeds = {"x": noise(2, 5, 6, 8), "w": noise(6, 3, 2, 4), "b": noise(6)}
    same(backend, dtype, f"y = .NhwcConv<{geometry}>(x, w, b)", plain, feeds)


def test_bias_add_and_bias_split_gelu(backend, dtype):
    fused = "y1 = .BiasAdd(x, b, skip) y2 = .BiasSplitGelu(x, b)"
    plain = """y1 = Sum(x, b, skip) t = Add(x, b) left, right = Split<axis=2, num_outputs=2>(t)
        gate = .Gelu(right) y2 = Mul(left, gate)"""
    same(backend, dtype, fused, plain, {"x": noise(2, 3, 10), "b": noise(10), "skip": noise(2, 3, 10, seed=1)})
