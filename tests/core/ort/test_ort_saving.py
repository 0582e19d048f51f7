"""`optimized_model_filepath` in `glinfer.ort`, and onnxruntime's tools that depend on it."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from glinfer import ort
from glinfer.errors import InputError
from support.models import assert_close, make_model, noise

X, W, B = noise(2, 40), noise(40, 40), noise(40)
WANT = [np.maximum(X @ W, 0) + B]


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setenv("GLINFER_BACKEND", "numpy")


def layer(body="p = MatMul(x, w) r = Relu(p) y = Add(r, b)"):
    return make_model(body, {"x": ("float32", ["n", 40])}, {"w": W, "b": B})


def saving_to(path, **entries):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    for key, value in entries.items():
        options.add_session_config_entry(f"session.optimized_model_external_initializers_{key}", value)
    return options


def assert_valid(path):
    onnx.checker.check_model(path, full_check=True)
    assert_close(onnxruntime.InferenceSession(path).run(None, {"x": X}), WANT)


@pytest.mark.parametrize("entries", [{}, {"file_name": "saved.data", "min_size_in_bytes": "100"}])
def test_the_saved_model_is_valid_and_needs_no_file_of_the_original(tmp_path, entries):
    for folder in ("from", "to"):
        (tmp_path / folder).mkdir()
    unordered = layer("y = Add(r, b) r = Relu(p) p = com.microsoft.FusedMatMul(x, w)")
    del unordered.opset_import[1:]
    unordered.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [None, 40]))
    onnx.save(unordered, tmp_path / "from/model.onnx", save_as_external_data=True)
    options = saving_to(tmp_path / "to/saved.onnx", **entries)
    options.add_free_dimension_override_by_name("n", 2)
    ort.InferenceSession(tmp_path / "from/model.onnx", options)
    assert {path.name for path in (tmp_path / "to").iterdir()} == {"saved.onnx", entries.get("file_name", "saved.onnx")}
    assert_valid(tmp_path / "to/saved.onnx")
    assert ort.InferenceSession(tmp_path / "to/saved.onnx").get_inputs()[0].shape == [2, 40]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
def test_saving_over_the_original(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights")
    assert_close(ort.InferenceSession(path, saving_to(path, file_name="weights")).run(None, {"x": X}), WANT)
    assert_valid(path)


def test_what_cannot_be_saved_is_told(tmp_path):
    with pytest.raises(InputError, match=r"cannot write.*absent"):
        ort.InferenceSession(layer(), saving_to(tmp_path / "absent/saved.onnx"))
    with pytest.warns(RuntimeWarning, match=r"does not write the \.ort format"):
        ort.InferenceSession(layer(), saving_to(tmp_path / "saved.ort"))
    assert not list(tmp_path.iterdir())


def test_external_initializers_must_fit():
    for name, value in (("w", B), ("absent", W)):
        options = ort.SessionOptions()
        options.add_external_initializers([name], [ort.OrtValue.ortvalue_from_numpy(value)])
        with pytest.raises(InputError, match=f"no initializer '{name}'"):
            ort.InferenceSession(layer(), options)


PRE_PROCESS = """
import glinfer.ort, onnx
glinfer.ort.install()
from onnxruntime.quantization import quant_pre_process
quant_pre_process("model.onnx", "from_path.onnx", skip_symbolic_shape=True)
quant_pre_process(onnx.load("model.onnx"), "from_message.onnx", skip_symbolic_shape=True)
"""


def test_quant_pre_process(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    done = subprocess.run(
        [sys.executable, "-c", PRE_PROCESS], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")  # it logs a failure to optimise, and goes on
    assert_valid(tmp_path / "from_path.onnx")
    assert_valid(tmp_path / "from_message.onnx")
