"""Large initializers are taken out of a model's bytes before it is parsed."""

import pickle
import random

import onnx
import pytest
from google.protobuf.message import DecodeError

import glinfer
from glinfer._frontend.weights import without_weights
from support.models import assert_close, make_model, noise

X, W, B = noise(2, 200), noise(200, 100), noise(100)
MODEL = make_model("p = MatMul(x, w) y = Add(p, b)", {"x": X}, {"w": W, "b": B})


def round_trip(data):
    """The model that is parsed once its weights are out, with them put back; and the weights."""
    held = []

    def hold(weights, reference):
        reference.metadata_props.add(key="held", value=str(len(held)))
        held.append(weights)

    model = onnx.ModelProto.FromString(without_weights(data, hold))
    for tensor in model.graph.initializer:
        if tensor.metadata_props:
            tensor.raw_data = held[int(tensor.metadata_props.pop().value)]
    return model, held


def test_only_large_raw_data_is_taken():
    assert round_trip(MODEL.SerializeToString()) == (MODEL, [W.tobytes()])


def test_damage_is_left_for_protobuf_to_judge():
    choose, data = random.Random(0), MODEL.SerializeToString()
    structure = [*range(data.index(W.tobytes())), *range(len(data) - 500, len(data))]
    for _ in range(300):
        position = choose.choice(structure)
        damaged = data[:position] + choose.randbytes(1) + data[position + 1 :] * (choose.random() < 0.8)
        try:
            whole = onnx.ModelProto.FromString(damaged)
        except DecodeError:
            with pytest.raises(DecodeError):
                round_trip(damaged)
        else:
            assert round_trip(damaged)[0] == whole


def test_a_session_outlives_its_file_and_accepts_a_repeated_initializer(tmp_path):
    model, path = onnx.ModelProto.FromString(MODEL.SerializeToString()), tmp_path / "model.onnx"
    model.graph.initializer.append(MODEL.graph.initializer[0])
    onnx.save(model, path)
    session = glinfer.InferenceSession(path, backend="numpy")
    path.write_bytes(b"")
    assert_close(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), [X @ W + B])
