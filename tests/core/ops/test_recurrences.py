"""RNN, GRU and LSTM, against onnxruntime."""

import numpy as np
import pytest

import glinfer
from glinfer.errors import InputError, ModelError
from support.models import assert_close, make_model, noise, onnxruntime_run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, INPUTS = 5, 3
BOTH = 'direction="bidirectional"'


def recurrent_model(kind, attributes="", full=True, dtype=np.float32):
    """With `full`, the node has every optional input."""
    directions, width = 1 + (BOTH in attributes), GATES[kind] * HIDDEN
    weights = {"w": (width, INPUTS), "r": (width, HIDDEN), "b": (2 * width,), "p": (3 * HIDDEN,)}
    constants = {name: (noise(directions, *shape) / 3).astype(dtype) for name, shape in weights.items()}
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    optional = ["b", "lengths", *states, *["p"] * (kind == "LSTM")] if full else []
    body = f"""y, {", ".join(f"y_{name}" for name in states)} =
        {kind}<hidden_size={HIDDEN}{attributes and ", "}{attributes}>({", ".join(["x", "w", "r", *optional])})"""

    def feeds(length, batch=3):
        given = {name: noise(directions, batch, HIDDEN, seed=n).astype(dtype) for n, name in enumerate(states)}
        given["lengths"] = np.int32([length, length // 2, 0][:batch])
        return {"x": noise(length, batch, INPUTS).astype(dtype), **(given if full else {})}

    inputs = {name: (value.dtype, [None] * value.ndim) for name, value in feeds(1).items()}
    return make_model(body, inputs, constants), feeds


def compare(backend, model, runs, tolerance=1e-5):
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for feeds in runs:
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds), tolerance)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", 'direction="reverse", clip=0.5'),
        ("RNN", f'{BOTH}, activations=["Affine", "Elu"], activation_alpha=[0.5, 0.7], activation_beta=[0.1]'),
        ("RNN", f'{BOTH}, activations=["Softsign", "Softplus"]'),
        ("GRU", f"{BOTH}, clip=0.8"),
        ("GRU", 'linear_before_reset=1, direction="reverse"'),
        ("GRU", 'activations=["HardSigmoid", "ScaledTanh"], activation_alpha=[0.3, 0.9], activation_beta=[0.4, 2.0]'),
        ("LSTM", f"{BOTH}, clip=0.6"),
        ("LSTM", "input_forget=1"),
        ("LSTM", 'activations=["Sigmoid", "LeakyRelu", "Relu"], activation_alpha=[0.2]'),
    ],
)
def test_attributes_in_line_and_replayed(kind, attributes):
    model, feeds = recurrent_model(kind, attributes)
    compare("numpy", model, [feeds(4), feeds(35)])


@pytest.mark.parametrize("kind", GATES)
def test_on_each_backend(backend, kind):
    model, feeds = recurrent_model(kind, BOTH)
    compare(backend, model, [feeds(2)])


def test_a_long_sequence_on_each_backend(backend):
    model, feeds = recurrent_model("RNN", 'direction="reverse"', full=False)
    compare(backend, model, [feeds(19)])


def test_lengths_change_without_planning_each():
    model, feeds = recurrent_model("LSTM", full=False)
    session = glinfer.InferenceSession(model, backend="numpy", host_fallback=False)
    steps = []
    session._context.watcher = lambda plan, *_: steps.append(len(plan.schedule.steps))
    for length in (20, 33, 70):
        session.run(None, feeds(length))
    before = session._context.plans_made
    for length in range(5, 100, 7):
        steps.clear()
        assert_close(session.run(None, feeds(length)), onnxruntime_run(model, feeds(length)))
    assert session._context.plans_made - before <= 3
    assert sum(steps) < 3 * length


@pytest.mark.parametrize("length", [3, 20])
def test_batch_first_is_the_same_transposed(length):
    plain, feeds = recurrent_model("LSTM", BOTH)
    swapped = {name: value.swapaxes(0, 1) if value.ndim == 3 else value for name, value in feeds(length).items()}
    y, h, c = onnxruntime_run(plain, feeds(length))
    session = glinfer.InferenceSession(recurrent_model("LSTM", f"{BOTH}, layout=1")[0], backend="numpy")
    assert_close(session.run(None, swapped), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, 1e-5)])
def test_other_types(dtype, tolerance):
    (model, feeds), (plain, plain_feeds) = recurrent_model("GRU", dtype=dtype), recurrent_model("GRU")
    session = glinfer.InferenceSession(model, backend="numpy")
    for length in (3, 20):
        want = [y.astype(dtype) for y in onnxruntime_run(plain, plain_feeds(length))]
        assert_close(session.run(None, feeds(length)), want, tolerance)


@pytest.mark.parametrize(("length", "batch"), [(0, 2), (3, 0), (20, 0)])
def test_empty_inputs(length, batch):
    model, feeds = recurrent_model("GRU")
    got = glinfer.InferenceSession(model, backend="numpy").run(None, feeds(length, batch))
    assert_close(got, [np.zeros((length, 1, batch, HIDDEN), np.float32), np.zeros((1, batch, HIDDEN), np.float32)])


@pytest.mark.parametrize("length", [3, 20])
def test_inputs_that_do_not_fit_are_errors(length):
    model, feeds = recurrent_model("GRU")
    session = glinfer.InferenceSession(model, backend="numpy")
    with pytest.raises(InputError, match="out of range"):
        session.run(None, feeds(length) | {"lengths": np.int32([1, length + 1, 1])})
    with pytest.raises(ModelError, match="the initial state does not fit"):
        session.run(None, feeds(length) | {"h": noise(1, 2, HIDDEN)})


@pytest.mark.parametrize(("dtype", "zero", "per_column"), [(np.uint8, 60, False), (np.int8, 0, True)])
def test_dynamic_quantize_lstm(dtype, zero, per_column):
    random, shape = np.random.default_rng(0), (2, 4 * HIDDEN) if per_column else (2,)
    constants = {
        "w": random.integers(zero - 60, zero + 60, (2, INPUTS, 4 * HIDDEN)).astype(dtype),
        "r": random.integers(zero - 60, zero + 60, (2, HIDDEN, 4 * HIDDEN)).astype(dtype),
        "b": noise(2, 8 * HIDDEN),
        "scale": random.uniform(0.005, 0.01, shape).astype(np.float32),
        "zero": np.full(shape, zero, dtype),
    }
    body = f"""y, y_h, y_c = com.microsoft.DynamicQuantizeLSTM<hidden_size={HIDDEN}, {BOTH}>
        (x, w, r, b, "", "", "", "", scale, zero, scale, zero)"""
    model = make_model(body, {"x": (np.float32, ["t", 1, INPUTS])}, constants)
    compare("numpy", model, [{"x": noise(length, 1, INPUTS)} for length in (3, 18)], 1e-4)
