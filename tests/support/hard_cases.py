"""Small models of the kinds that GPU inference engines are known to get wrong. Each stands for a kind of fault."""

from typing import NamedTuple

import numpy as np
import onnx

from support.models import make_model, noise, onnxruntime_run

f16, f32, i32, i64 = np.float16, np.float32, np.int32, np.int64
INF, NAN, LOWEST = np.inf, np.nan, np.finfo(f32).min
CASES = {}


class Case(NamedTuple):
    model: onnx.ModelProto
    #: The feeds, in order, for one session.
    runs: tuple
    #: The right answer, or None for onnxruntime's.
    want: object
    #: Whether WebGL 1, whose integers are exact only up to 2^24, may raise instead.
    may_refuse: bool

    def check(self, feeds, got):
        want = onnxruntime_run(self.model, feeds)[0] if self.want is None else np.asarray(self.want)
        if want.dtype.kind == "f":
            atol = 1e-5 * np.abs(want[np.isfinite(want)]).max(initial=0) if self.want is None else 0
            np.testing.assert_allclose(got, want, rtol=2e-3 if want.dtype == f16 else 2e-4, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def case(name, body, *runs, want=None, consts=None, opset=18, may_refuse=False):
    """Axes that differ between the runs are symbolic."""
    inputs = {}
    for key, first in runs[0].items():
        sizes = zip(*(run[key].shape for run in runs), strict=True)
        inputs[key] = first.dtype, [n[0] if len(set(n)) == 1 else f"{key}_{axis}" for axis, n in enumerate(sizes)]
    CASES[name] = Case(make_model(body, inputs, consts, opset), runs, want, may_refuse)


# fmt: off
# A shader's built-in functions are not IEEE arithmetic.
case("math_tanh_large", "y = Tanh(x)", {"x": f32([1000, 44, -1000, 1e-6])}, want=f32([1, 1, -1, 1e-6]))
case("math_pow_signs", "y = Pow(a, b)", {"a": f32([-4, -3, -2, 0, -2000]), "b": f32([1.5, 2, 3, 0, 2])},
     want=f32([NAN, 9, -8, 1, 4e6]))
case("math_is_nan", "y = IsNaN(x)", {"x": f32([INF, 0.5, -38.8, NAN])}, want=np.array([0, 0, 0, 1], bool))
case("math_infinite_constant", "y = Where(c, x, k)", {"c": np.array([True, False]), "x": f32([1, 2])},
     consts={"k": f32(-INF)}, want=f32([1, -INF]))
case("math_softmax_masked", "y = Softmax(x)", {"x": f32([[LOWEST, LOWEST], [-0.03, -1e9], [3, -INF]])},
     want=f32([[0.5, 0.5], [1, 0], [1, 0]]))
case("math_max_pool_negative", "y = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(x)",
     {"x": f32([[[[-4, -3], [-2, -1]]]])}, want=f32([[[[-4, -3], [-2, -1]]]]))
case("math_cast_truncates", "i = Cast<to=6>(x) y = Cast<to=1>(i)", {"x": f32([1.7, -1.7])}, want=f32([1, -1]))

# Integers are exact or refused, never rounded or cut short.
case("int_over_24_bits", "t = Transpose(x) y = Add(t, k)", {"x": i32([[17378479, 5]])}, consts={"k": i32(2)},
     want=i32([[17378481], [7]]), may_refuse=True)
case("int_over_32_bits", "y = Sub(x, k)", {"x": i64([2**32 + 5])}, consts={"k": i64(1)},
     want=i64([2**32 + 4]), may_refuse=True)
case("int_negative_indices", "y = Gather(x, i)", {"x": noise(5, 3), "i": i64([-1, 0, -5])})
case("int_index_division", "y = Transpose<perm=[2,0,1]>(x)", {"x": noise(41, 47, 55)})

# Resize picks its source pixel by exact arithmetic.
case("resize_floor_on_integer", 'y = Resize<mode="nearest", nearest_mode="floor", '
     'coordinate_transformation_mode="align_corners">(x, "", "", s)', {"x": f32([[[[0, 1, 2, 3]]]])},
     consts={"s": i64([1, 1, 1, 8])}, want=f32([[[[0, 0, 0, 1, 1, 2, 2, 3]]]]))
case("resize_tiny_scale", 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", s)',
     {"x": noise(1, 1, 128, 256)}, consts={"s": f32([1, 1, 0.03125, 0.03125])})

# The device's limits are the engine's to work around.
case("limit_tall_table", "y = Gather(t, i)", {"i": i64([0, 16384, 71193])}, consts={"t": noise(71194, 32)})
case("limit_many_inputs", f"y = Concat<axis=1>({','.join(f'x{i}' for i in range(40))})",
     {f"x{i}": noise(2, 1 + i % 3, seed=i) for i in range(40)})
case("limit_many_rows", "y = Softmax(x)", {"x": noise(70000, 8)})
case("limit_long_loop", "y = ReduceSum<keepdims=0>(x)", {"x": np.ones(300007, f32)}, want=f32(300007))
case("limit_prime_size", "y = Relu(x)", {"x": noise(4194319)})

# Shapes, layouts and cached programs.
case("shape_same_upper_stride", 'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)',
     {"x": np.ones((1, 1, 4, 4), f32)}, consts={"w": np.ones((1, 1, 3, 3), f32)}, want=f32([[[[9, 6], [6, 4]]]]))
case("shape_pointwise_stride", "y = Conv<strides=[2,2]>(x, w)", {"x": noise(2, 3, 5, 7)},
     {"x": noise(2, 3, 5, 7, seed=1)}, consts={"w": noise(5, 3, 1, 1)})
case("shape_changing_batch", "y = Gemm(x, w)", {"x": noise(1, 3)}, {"x": noise(100, 3)}, {"x": noise(1, 3, seed=1)},
     consts={"w": noise(3, 2)})
case("shape_empty_input", "y = Pad(x, p)", {"x": noise(0, 4)}, consts={"p": i64([0, 0, 2, 0])},
     want=np.zeros((2, 4), f32))
case("shape_batch_norm_rank_2", "y = BatchNormalization(x, s, b, m, v)", {"x": noise(3, 128)},
     consts={"s": noise(128), "b": noise(128, seed=1), "m": noise(128, seed=2), "v": 1 + noise(128, seed=3) ** 2})
case("cache_fused_activation", "a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) y = Conv<pads=[1,1,1,1]>(r, w)",
     {"x": noise(1, 4, 6, 6)}, consts={"w": noise(4, 4, 3, 3)})
case("cache_shape_from_input", "y = Reshape(x, s)", {"x": noise(6), "s": i64([2, 3])},
     {"x": noise(6), "s": i64([3, 2])})
case("old_opset_softmax", "y = Softmax<axis=1>(x)", {"x": noise(2, 3, 4)}, opset=11)

# float16 is a storage type: sums and indices need more.
case("half_layer_norm", "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) "
     "s = Sqrt(v) y = Div(d, s)", {"x": f16([[795, -795]])}, consts={"two": f16(2)}, want=f16([[1, -1]]), opset=13)
case("half_pool_sum", "y = GlobalAveragePool(x)", {"x": np.full((1, 1, 256, 256), 2, f16)}, want=f16([[[[2]]]]))
# fmt: on
