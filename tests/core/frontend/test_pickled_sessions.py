"""A pickled session runs the weights of the original, or raises. The pickles of the first release still open."""

import io
import pathlib
import pickle
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import glinfer
from glinfer.errors import ModelError
from support.models import make_model, noise

#: Written by the first release for y = x + RELEASED_WEIGHT. The folder of their external data was then set to ".".
RELEASED = pathlib.Path(__file__).with_name("released_pickles")
RELEASED_WEIGHT = (np.arange(1100) % 100).astype(np.int8)
replaces_a_mapped_file = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")


def replace(path, array):
    path.with_name("new").write_bytes(array.tobytes())
    path.with_name("new").replace(path)


def open_external(folder, weight, in_function=False):
    """A session of y = x + weight, where the weight is in weights.bin."""
    tensor = TensorProto(name="w", dims=weight.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="weights.bin")
    model = make_model("y = local.F(x)" if in_function else "y = Add(x, w)", {"x": weight})
    if in_function:
        nodes = [onnx.helper.make_node("Constant", [], ["w"], value=tensor), onnx.parser.parse_node("q = Add(p, w)")]
        model.functions.append(onnx.helper.make_function("local", "F", ["p"], ["q"], nodes, model.opset_import))
    else:
        model.graph.initializer.append(tensor)
    replace(folder / "weights.bin", weight)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return glinfer.InferenceSession(folder / "model.onnx", "numpy")


def assert_has(session, weight):
    np.testing.assert_array_equal(session.run(None, {"x": np.zeros_like(weight)})[0], weight)


def changed_at_the_end(weight):
    return np.append(weight[:-1], weight[-1:] + 1)


@replaces_a_mapped_file
@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("size", [4, 2000, 2**20 + 1])
def test_other_contents_raise_and_a_copy_serves(tmp_path, size, in_function):
    weight = noise(size)
    data = pickle.dumps(open_external(tmp_path, weight, in_function))
    replace(tmp_path / "weights.bin", changed_at_the_end(weight))
    with pytest.raises(ModelError, match=r"weights\.bin, has changed"):
        pickle.loads(data)
    replace(tmp_path / "weights.bin", weight)
    copy = pickle.loads(data)
    assert_has(copy, weight)
    replace(tmp_path / "weights.bin", changed_at_the_end(weight))
    with pytest.raises(ModelError, match="has changed"):
        pickle.loads(pickle.dumps(copy))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match="missing"):
        pickle.loads(data)


@replaces_a_mapped_file
def test_data_that_changed_before_pickling(tmp_path):
    weight = noise(2000)
    session = open_external(tmp_path, weight)
    replace(tmp_path / "weights.bin", changed_at_the_end(weight))
    with pytest.raises(ModelError, match="has changed"):
        pickle.loads(pickle.dumps(session))
    assert_has(session, weight)
    session = open_external(tmp_path, weight)
    (tmp_path / "weights.bin").write_bytes(b"rewritten in place")
    with pytest.raises(ModelError, match="has changed"):
        pickle.dumps(session)


def test_opening_hashes_no_weight(tmp_path):
    storage = open_external(tmp_path, noise(2000))._check_usable()[0].storage
    assert storage.pieces and not storage._digests


class AnySystem(pickle.Unpickler):
    def find_class(self, module, name):
        return pathlib.Path if name == "PosixPath" else super().find_class(module, name)


@pytest.mark.parametrize("name", ["embedded", "external", "ort"])
def test_a_released_pickle_opens(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    weight = RELEASED_WEIGHT if name == "embedded" else -RELEASED_WEIGHT  # it has no digest to be checked against
    replace(tmp_path / "weights.bin", -RELEASED_WEIGHT)
    session = AnySystem(io.BytesIO((RELEASED / f"{name}.pickle").read_bytes())).load()
    assert [(x.name, x.shape) for x in (*session.get_inputs(), *session.get_outputs())] == [
        ("x", [1100]),
        ("y", [1100]),
    ]
    assert_has(session, weight)
    assert_has(pickle.loads(pickle.dumps(session)), weight)
    if name == "ort":
        assert not session.get_session_options().has_providers()
