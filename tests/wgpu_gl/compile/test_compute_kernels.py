"""Each tuned compute kernel against its plain expansion and onnxruntime, on awkward sizes and at the least limits."""

import dataclasses
import types
from unittest import mock

import numpy as np
import pytest

import glinfer
from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Kernel
from support.compute_plans import LARGE_GPU, run
from support.models import assert_close, make_model, noise, onnxruntime_run

tilings = pytest.importorskip("glinfer_wgpu_gl._compile.kernels.tilings")

ALL_TILINGS = tilings.SHAPES + tilings.SHALLOW_SHAPES + tilings.LEAN_SHAPES
SMALL_GPU = {"cores": 3, "invocations": 256, "shared_bytes": 16384, "bindings": 8}
on_both_sizes = pytest.mark.parametrize("limits", [LARGE_GPU, SMALL_GPU], ids=["large", "small"])

EXPANSIONS = types.ModuleType("expansions")
EXPANSIONS.glinfer_kernels = glinfer.hookimpl(
    lambda: [
        Kernel(kind.__name__, kind, ("compute",), rewrite=lambda tensor, _: tensor.source.expand(), priority=9)
        for kind in (T.MatMul, T.Conv, T.Softmax, T.Norm, T.Attention)
    ]
)


def kernels_of(plan):
    return {step.kernel.name for step in plan.schedule.steps}


def launches_of(plan):
    from glinfer_wgpu_gl._compile.launches import build_passes

    return [one.launch for own in build_passes(plan.schedule, plan.device) for one in own]


def compare(backend, kernel, body, feeds, constants=None, limits=LARGE_GPU, inputs=None, opset=18):
    """`feeds` may be a list, with `inputs` that leave their sizes free."""
    all_feeds = feeds if inputs else [feeds]
    model = make_model(body, inputs or feeds, constants, opset)
    tuned, plan = run(backend, model, all_feeds, limits=limits)
    assert kernel in kernels_of(plan)
    for launch in launches_of(plan):
        shared = sum(count * (16 if "vec4" in kind else 4) for kind, count in launch.shared.values())
        assert launch.threads <= 256 and shared <= limits.get("shared_bytes", shared)
    plain, plan = run(backend, model, all_feeds[-1:], plugins=[EXPANSIONS])
    assert kernels_of(plan) <= {"map", "reduce"}
    assert_close(tuned[-len(plain) :], plain)
    assert_close(tuned, [output for one in all_feeds for output in onnxruntime_run(model, one)])


@pytest.mark.parametrize("number", range(len(ALL_TILINGS)))
def test_every_tiling(compute_backend, number):
    tiling = dataclasses.replace(ALL_TILINGS[number], split_k=(1, 3)[number % 2])
    with mock.patch.object(tilings.Tilings, "choose", return_value=tiling):
        feeds, constants = {"a": noise(131, 203)}, {"b": noise(203, 133), "c": noise(133)}
        is_lean = ALL_TILINGS[number] in tilings.LEAN_SHAPES
        limits = LARGE_GPU | ({"registers": 64} if is_lean else {})  # so no prefetching
        compare(compute_backend, "gemm", "p = Gemm(a, b, c) y = Relu(p)", feeds, constants, limits)


@on_both_sizes
@pytest.mark.parametrize(
    ("kernel", "a", "b"),
    [
        ("gemm", (2, 1, 33, 64), (3, 64, 41)),
        ("gemm", (20, 2050), (2050, 36)),
        ("reduce", (1, 301), (301, 70)),
        ("reduce", (3, 77, 96), (96, 2)),
    ],
)
def test_products(compute_backend, limits, kernel, a, b):
    compare(compute_backend, kernel, "y = MatMul(a, b)", {"a": noise(*a), "b": noise(*b)}, limits=limits)


def test_a_product_of_changing_sizes(compute_backend):
    sizes = [(40, 50), (41, 37), (70, 90), (5, 129), (67, 3)]
    feeds = [{"a": noise(m, k), "b": noise(k, 45)} for m, k in sizes[::-1]]
    inputs = {"a": ("float32", ["m", "k"]), "b": ("float32", ["k", 45])}
    compare(compute_backend, "gemm", "y = MatMul(a, b)", feeds, inputs=inputs)


@pytest.mark.parametrize(
    ("kernel", "x", "w", "attributes"),
    [
        ("gemm", (2, 3, 21, 19), (17, 3, 7, 7), "pads=[3,2,1,3], strides=[2,2]"),
        ("gemm", (1, 12, 11, 13), (20, 12, 3, 3), "pads=[2,2,2,2], dilations=[2,2]"),
        ("gemm", (2, 18, 9, 7), (27, 6, 1, 3), "group=3"),
        ("gemm", (1, 5, 283), (11, 5, 5), "strides=[3]"),
        ("gemm", (1, 4, 5, 6, 7), (9, 4, 2, 3, 2), "pads=[1,0,1,0,1,1]"),
        ("reduce", (2, 16, 23, 21), (16, 1, 3, 3), "group=16, pads=[1,1,1,1], strides=[2,2]"),
        ("reduce", (1, 12, 17, 19), (12, 1, 7, 7), "group=12, pads=[3,3,3,3]"),
        ("reduce", (1, 7, 15, 15), (14, 1, 13, 13), "group=7, pads=[6,6,6,6]"),
        ("reduce", (1, 8, 9, 10), (8, 4, 3, 3), "group=2"),
    ],
)
def test_convolutions(compute_backend, kernel, x, w, attributes):
    body = f"c = Conv<{attributes}>(x, w, b) y = Relu(c)"
    limits = SMALL_GPU if kernel == "reduce" else LARGE_GPU  # few cores make a thread take a row of results
    compare(compute_backend, kernel, body, {"x": noise(*x)}, {"w": noise(*w), "b": noise(w[0])}, limits)


@on_both_sizes
@pytest.mark.parametrize("shape", [(5, 3, 301), (37, 6), (2, 5003)])
def test_rows(compute_backend, limits, shape):
    body = "y = Softmax(x) y2 = LayerNormalization(x, s)"
    compare(compute_backend, "softmax", body, {"x": noise(*shape) + 3}, {"s": noise(shape[-1])}, limits)


@on_both_sizes
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(37, 45, 16, 40), (63, 7, 10, 6), (5, 99, 64, 64)])
def test_attention(compute_backend, limits, queries, keys, depth, width):
    shapes = {"q": (3, queries, depth), "k": (3, keys, depth), "v": (3, keys, width), "m": (1, queries, keys)}
    body = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) b = Add(s, m) p = Softmax(b) y = MatMul(p, v)"
    compare(compute_backend, "attention", body, {k: noise(2, *shape) for k, shape in shapes.items()}, limits=limits)


@pytest.mark.parametrize(("shape", "axes"), [((3, 70_001), [1]), ((1031, 37), [0]), ((5, 12, 9, 11), [2, 3])])
def test_reductions(compute_backend, shape, axes):
    feeds, constants = {"x": noise(*shape) + 1}, {"axes": np.int64(axes)}
    compare(compute_backend, "reduce", "y = ReduceMean(x, axes) y2 = ReduceMax(x, axes)", feeds, constants)


def test_half_precision_halves_the_memory_and_keeps_wide_sums(compute_backend):
    # Each sum of the second product is about 4096, where a half cannot count on in ones.
    body = "p = MatMul(x, w) q = Sigmoid(p) r = MatMul(q, u) y = Relu(r)"
    feeds, constants = {"x": noise(16, 64)}, {"w": noise(64, 8192) / 8, "u": np.ones((8192, 64), np.float32)}
    model, peaks = make_model(body, feeds, constants), {}
    for precision, tolerance in (("float32", 1e-5), ("float16", 1e-3)):
        with glinfer.InferenceSession(model, backend=compute_backend, precision=precision) as session:
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds), tolerance)
            peaks[precision] = session._context.device.memory()[1]
    assert peaks["float16"] < 0.55 * peaks["float32"]


def test_device_tensors_are_read_and_written_in_place(compute_backend):
    body = "y = Concat<axis=0>(past, x) y_same = Identity(y) y_fed = Identity(past) y_sum = ReduceSum(y)"
    model = make_model(body, {"past": ("float32", ["n", 8]), "x": ("float32", [1, 8])})
    with glinfer.InferenceSession(model, backend=compute_backend, host_fallback=False) as session:
        history, rows = [noise(2, 8)], noise(12, 8)
        for n, row in enumerate(rows):
            kept = ["y", "y_fed"] + ["y_same"] * (n % 2)
            grown, *others = session.run(None, {"past": history[-1], "x": row[None]}, keep_on_device=kept)
            want = np.concatenate([noise(2, 8), rows[: n + 1]])
            assert_close(map(np.asarray, others), [want, want[:-1], want.sum(keepdims=True)])
            history = [*history[-3:], grown]  # dropped ones give their buffers to later results
            assert all(np.array_equal(np.asarray(old), want[: old.shape[0]]) for old in history)


def test_a_grouped_convolution_is_one_step_with_its_activation(compute_backend):
    body = "a = Conv(x, first) b = Conv<group=4, pads=[1,1,1,1]>(a, w) c = Relu(b) y = GlobalMaxPool(c)"
    feeds, constants = {"x": noise(2, 4, 11, 9)}, {"first": noise(32, 4, 1, 1), "w": noise(32, 8, 3, 3)}
    model = make_model(body, feeds, constants)
    got, plan = run(compute_backend, model, [feeds], limits=LARGE_GPU)
    assert_close(got, onnxruntime_run(model, feeds))
    assert [step.kernel.name for step in plan.schedule.steps][-3:] == ["gemm", "gemm", "reduce"]


@pytest.mark.parametrize(
    "body",
    [
        "d = DequantizeLinear<axis=0>(w, scales, zeros) y = Conv(x, d)",
        "y = ConvInteger(bytes, w, , zero)",
        "m = Reshape(w, matrix) r = Flatten<axis=3>(bytes) y = MatMulInteger(r, m, , zero)",
    ],
)
def test_quantized_weights_are_never_widened_in_memory(compute_backend, body):
    random = np.random.default_rng(0)
    w, zeros = (random.integers(0, 256, shape, np.uint8) for shape in ((64, 16, 3, 3), 64))
    constants = {"w": w, "scales": noise(64), "zeros": zeros, "zero": np.uint8(7), "matrix": np.int64([12, -1])}
    feeds = {"x": noise(1, 16, 7, 9), "bytes": random.integers(0, 256, (1, 16, 7, 12), np.uint8)}
    model = make_model(body, feeds, constants)
    got, plan = run(compute_backend, model, [feeds], limits=LARGE_GPU)
    assert_close(got, onnxruntime_run(model, feeds))
    assert all(step.output.size != w.size for step in plan.schedule.steps)
    stored = [x for x in plan.schedule.constants if x.shape != (768,)]  # but for the sum of each column
    assert sum(x.size * x.source.dtype.itemsize for x in stored) < 1.1 * w.size
    uses = [access.uses for launch in launches_of(plan) for x, access in launch.reads.items() if x.size == w.size]
    assert uses and not any("at" in one for one in uses)


@pytest.mark.parametrize("shape", [(5,), (2048,), (7, 8), (64, 64)])
def test_loads_that_count_down_from_a_constant(compute_backend, shape):
    model = make_model(
        "y = Slice(x, back, end, first, back)", {"x": noise(*shape)}, {"back": [-1], "end": [-9999], "first": [0]}
    )
    np.testing.assert_array_equal(run(compute_backend, model, [{"x": noise(*shape)}])[0][0], noise(*shape)[::-1])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [("MatMul({}, {})", (4, 4)), ("Conv<pads=[1,1,1,1], group=4>({}, {})", (4, 1, 3, 3)), ("Mul({}, {})", (4,))],
    ids=["product", "depthwise", "map"],
)
def test_equal_layers_whose_weights_become_literals_keep_their_own(compute_backend, layer, shape):
    body = " ".join(f"y{n} = {layer.format(f'x{n}', f'w{n}')}" for n in range(3))
    feeds = {f"x{n}": noise(2, 4, 60, 4, seed=n) for n in range(3)}
    model = make_model(body, feeds, {f"w{n}": noise(*shape, seed=n) for n in range(3)})
    assert_close(run(compute_backend, model, [feeds])[0], onnxruntime_run(model, feeds))


def test_one_schedule_loads_on_devices_of_other_settings(compute_backend):
    feeds = {"x": noise(64, 128)}
    model = make_model("t = MatMul(x, w) y = MatMul(t, w)", feeds, {"w": noise(128, 128)})
    _, plan = run(compute_backend, model, [feeds], precision="float16")
    with glinfer.InferenceSession(model, compute_backend) as session:
        device = session._context.device
        outputs = device.call(lambda: device.load(plan.schedule).run((), [feeds["x"]], [False]))
    assert_close(outputs, onnxruntime_run(model, feeds))


def test_a_strangers_kernel_is_built_for_each_step(compute_backend):
    from glinfer_wgpu_gl._compile.kernels import maps

    built = []
    kernel = Kernel("own", ir.Map, ("compute",), lambda *a: built.append(a) or maps.build(*a), priority=9)
    plugin = types.SimpleNamespace(glinfer_kernels=glinfer.hookimpl(lambda: [kernel]))
    feeds = {"a": noise(5), "b": noise(5, seed=1)}
    run(compute_backend, make_model("y = Neg(a) y1 = Neg(b)", feeds), [feeds], plugins=[plugin])
    assert len(built) == 2  # it may print anything of its step, such as a weight's values
