"""Opsets 1 to 6, which onnxruntime does not open. Each is compared with NumPy, or with its successor there."""

import numpy as np
import pytest

import glinfer
from glinfer.errors import ModelError, UnsupportedError
from support.models import assert_close, make_model, noise, onnxruntime_run

f32, i64 = np.float32, np.int64
#: Every axis has one length, so that broadcasting along the wrong one would raise no error.
X = noise(3, 3, 3, 3)
K = noise(3, seed=1)


def run(backend, body, feeds, opset, constants=None):
    with glinfer.InferenceSession(make_model(body, feeds, constants, opset), backend, host_fallback=False) as session:
        return session.run(None, feeds)


def check_successor(backend, old, new, feeds, opset, new_opset=7, constants=None):
    want = onnxruntime_run(make_model(new, feeds, constants, new_opset), feeds)
    assert_close(run(backend, old, feeds, opset, constants), want)


@pytest.mark.parametrize("opset", [1, 6])
def test_the_second_input_is_broadcast_from_its_axis(backend, opset):
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}
    functions |= {"Less": np.less, "Greater": np.greater}
    x = abs(X) + 1
    body = " ".join(f"y{name} = {name}<broadcast=1, axis=1>(x, k)" for name in functions)
    assert_close(run(backend, body, {"x": x, "k": K}, opset), [f(x, K[:, None, None]) for f in functions.values()])


def test_logic_is_broadcast_from_its_axis():
    functions = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Equal": np.equal}
    x, k = X > 0, np.array([True, False, True])
    body = " ".join(f"y{name} = {name}<broadcast=1, axis=2>(x, k)" for name in functions)
    assert_close(run("numpy", body, {"x": x, "k": k}, 6), [f(x, k[:, None]) for f in functions.values()])


@pytest.mark.parametrize(
    ("attributes", "shape", "aligned"),
    [
        ("broadcast=0", (3, 3, 3, 3), (3, 3, 3, 3)),
        ("broadcast=1", (3, 3), (3, 3)),
        ("broadcast=1, axis=-1", (3, 3), (3, 3)),
        ("broadcast=1, axis=0", (3,), (3, 1, 1, 1)),
        ("broadcast=1, axis=1", (3, 3), (3, 3, 1)),
        ("broadcast=1, axis=1", (3, 1, 1), (3, 1, 1)),
        ("broadcast=1, axis=3", (1, 1), ()),
        ("broadcast=1, axis=2", (), ()),
    ],
)
def test_forms_of_broadcasting(attributes, shape, aligned):
    k = np.asarray(noise(*shape, seed=1))
    assert_close(run("numpy", f"y = Sub<{attributes}>(x, k)", {"x": X, "k": k}, 6), [X - k.reshape(aligned)])


def test_broadcasting_past_the_last_axis_is_an_error():
    with pytest.raises(ModelError, match="from axis 3"):
        run("numpy", "y = Add<broadcast=1, axis=3>(x, k)", {"x": X, "k": noise(3, 3)}, 6)


@pytest.mark.parametrize("opset", [1, 6])
def test_prelu_has_a_slope_for_each_channel(backend, opset):
    slopes = {"k": K, "one": K[:1], "column": K[:, None, None]}
    body = " ".join(f"y_{name} = PRelu(x, {name})" for name in slopes)
    want = [np.where(X < 0, X * slope, X) for slope in (K[:, None, None], K[0], K[:, None, None])]
    assert_close(run(backend, body, {"x": X}, opset, slopes), want)


HINT = "consumed_inputs=[0]"
SAME = [
    *(f"{name}<HINT>(x)" for name in ("Abs", "Ceil", "Exp", "Floor", "Neg", "Reciprocal", "Relu", "Sigmoid", "Tanh")),
    *(f"{name}<HINT>(positive)" for name in ("Log", "Sqrt")),
    *(f"{name}<HINT>(x, positive, x)" for name in ("Max", "Mean", "Min", "Sum")),
    "Elu<alpha=0.3, HINT>(x)",
    "LeakyRelu<alpha=0.3, HINT>(x)",
    "HardSigmoid<alpha=0.6, beta=0.3, HINT>(x)",
    "Selu<alpha=0.6, gamma=0.3, HINT>(x)",
    "Clip<min=-0.3, max=0.6, HINT>(x)",
    "Clip<max=0.6, HINT>(x)",
    "InstanceNormalization<epsilon=0.3, HINT>(x, k, v)",
    "AveragePool<kernel_shape=[2, 3], pads=[1, 0, 0, 2], strides=[2, 1]>(x)",
    'AveragePool<kernel_shape=[2, 2], auto_pad="SAME_LOWER">(x)',
]
CHANGED = {
    "Selu(x)": "Selu<alpha=1.6732, gamma=1.0507>(x)",
    'Cast<to="INT32">(x)': "Cast<to=6>(x)",
    "Concat(x, positive)": "Concat<axis=1>(x, positive)",
    "Concat<axis=3>(x, positive)": "Concat<axis=3>(x, positive)",
    "Dropout<is_test=1, ratio=0.3>(x)": "Identity(x)",
    "Gemm<alpha=0.5, beta=2.0, transA=1, transB=1, broadcast=1>(m, m, k)": (
        "Gemm<alpha=0.5, beta=2.0, transA=1, transB=1>(m, m, k)"
    ),
    "LpPool<p=3.0, kernel_shape=[2, 2], strides=[1, 2], pads=[0, 1, 0, 0]>(x)": (
        "LpPool<p=3, kernel_shape=[2, 2], strides=[1, 2], pads=[0, 1, 0, 0]>(x)"
    ),
    "GlobalLpPool<p=3.0>(x)": "GlobalLpPool<p=3>(x)",
    "Pad<paddings=[0, 1, 2, 0], value=4.0>(m)": "Pad<pads=[0, 1, 2, 0], value=4.0>(m)",
    'Pad<paddings=[0, 1, 2, 0], mode="reflect">(m)': 'Pad<pads=[0, 1, 2, 0], mode="reflect">(m)',
    "Reshape<shape=[0, -1]>(x)": "Flatten(x)",
    "Tile(x, two, two)": "Concat<axis=2>(x, x)",
    "Upsample<height_scale=2.0, width_scale=3.0>(x)": "Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)",
    'Upsample<height_scale=2.0, width_scale=1.5, mode="bilinear">(x)': (
        'Upsample<scales=[1.0, 1.0, 2.0, 1.5], mode="linear">(x)'
    ),
    f"BatchNormalization<is_test=1, epsilon=0.3, {HINT}>(x, k, v, k, v)": (
        "BatchNormalization<epsilon=0.3>(x, k, v, k, v)"
    ),
    f"BatchNormalization<is_test=1, spatial=0, {HINT}>(x, k, v, k, v)": "BatchNormalization(x, k, v, k, v)",
} | {node.replace("HINT", HINT): node.replace(", HINT", "").replace("<HINT>", "") for node in SAME}


@pytest.mark.parametrize("old", CHANGED)
def test_opset_1_agrees_with_its_successor(old):
    constants = {"k": K, "v": abs(K), "m": noise(3, 3), "two": f32(2)}
    feeds = {"x": X * 2, "positive": abs(X) + 1}
    check_successor("numpy", f"y = {old}", f"y = {CHANGED[old]}", feeds, 1, constants=constants)


def test_a_norm_may_be_fractional():
    [got] = run("numpy", "y = GlobalLpPool<p=0.5>(x)", {"x": X}, 1)
    assert_close([got], [(abs(X) ** 0.5).sum((2, 3), keepdims=True) ** 2])


@pytest.mark.parametrize("node", ["Split<axis=2, split=[1, 2]>(x)", "Split<axis=2>(x, lengths)"])
def test_split_takes_its_lengths_either_way(node):
    assert_close(run("numpy", f"y, y2 = {node}", {"x": X}, 1, {"lengths": f32([1, 2])}), np.split(X, [1], 2))


def test_batch_normalization_trains_where_its_outputs_say_so():
    body = "y, y_mean, y_var, saved, saved_var = BatchNormalization<momentum=0.25>(x, one, zero, zero, one)"
    mean, variance = X.mean((0, 2, 3)), X.var((0, 2, 3))
    y = (X - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)
    got = run("numpy", body, {"x": X}, 6, {"one": np.ones(3, f32), "zero": np.zeros(3, f32)})
    assert_close(got, [y, 0.75 * mean, 0.25 + 0.75 * variance])


@pytest.mark.parametrize("node", ["Dropout(x)", "BatchNormalization(x, k, k, k, k)"])
def test_a_node_left_in_training_is_refused(node):
    session = glinfer.InferenceSession(make_model(f"y = {node}", {"x": X}, {"k": abs(K)}, 6), "numpy")
    with pytest.raises(UnsupportedError, match="is_test is 0"):
        session.run(None, {"x": X})


@pytest.mark.parametrize("length", [3, 18], ids=["unrolled", "driven"])
@pytest.mark.parametrize(
    ("name", "gates", "opset", "more"),
    [
        ("RNN", 1, 1, 'activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3]'),
        ("GRU", 3, 1, 'activations=["HardSigmoid", "Tanh", "Sigmoid", "Softsign"]'),
        ("GRU", 3, 6, "linear_before_reset=1"),
        ("LSTM", 4, 6, "input_forget=1"),
    ],
)
def test_recurrences_clip(name, gates, opset, more, length):
    node = f'y, y_last = {name}<hidden_size=2, direction="bidirectional", clip=0.4, {more}OLD>(x, w, r, b, lengths)'
    constants = {"w": noise(2, 2 * gates, 3), "r": noise(2, 2 * gates, 2), "b": noise(2, 4 * gates)}
    feeds = {"x": noise(length, 2, 3), "lengths": np.int32([length, 2])}
    old, new = (node.replace("OLD", text) for text in (", output_sequence=1", ""))
    check_successor("numpy", old, new, feeds, opset, constants=constants)
