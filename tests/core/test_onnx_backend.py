"""The parts of `onnx.backend`'s interface that ONNX's test runner does not use."""

import numpy as np
import pytest
from onnx import helper

from glinfer import GlinferError, onnx_backend
from support.models import assert_close, make_model, noise

X = noise(2, 3, 4)
MODEL = make_model("y = Neg(x)", {"x": X})


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}], ids=["array", "list", "mapping"])
def test_inputs_in_each_form(inputs):
    outputs = onnx_backend.run_model(MODEL, inputs, backend="numpy")
    assert_close([outputs[0], outputs["y"]], [-X, -X])


def test_the_backend_comes_from_the_keyword_before_the_environment(backend, monkeypatch):
    monkeypatch.setenv("GLINFER_BACKEND", backend)
    with onnx_backend.prepare(MODEL).session as session:
        assert session.device.backend == backend
    with onnx_backend.prepare(MODEL, backend="numpy").session as session:
        assert session.device.backend == "numpy"


@pytest.mark.parametrize(("options", "axes"), [({}, (1,)), ({"opset_version": 11}, (1, 2))])
def test_a_node_has_the_meaning_of_its_opset(options, axes):
    got = onnx_backend.run_node(helper.make_node("Softmax", ["x"], ["y"], axis=1), [X], backend="numpy", **options)
    assert_close(got, [np.exp(X) / np.exp(X).sum(axes, keepdims=True)])


def test_what_cannot_run_is_refused():
    assert onnx_backend.is_compatible(MODEL, backend="numpy")
    assert not onnx_backend.is_compatible(make_model("y = com.acme.Unheard(x)", {"x": X}), backend="numpy")
    with pytest.raises(GlinferError, match="CUDA"):
        onnx_backend.prepare(MODEL, "CUDA")
    with pytest.raises(GlinferError, match="expected 1 inputs"):
        onnx_backend.run_model(MODEL, [X, X], backend="numpy")
