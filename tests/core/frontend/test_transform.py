"""A session can edit a model's graph without loading its weights."""

import pickle

import onnx
import pytest

import glinfer
from glinfer.errors import InputError, ModelError
from support.models import assert_close, make_model, noise

X, W = noise(2, 200), noise(200, 100)


def model():
    return make_model("p = MatMul(x, w) y = Neg(p)", {"x": X}, {"w": W})


def show_product(proto):
    assert not proto.graph.initializer[0].raw_data
    proto.graph.output.add(name="p")


@pytest.mark.parametrize("external", [False, True])
def test_the_edit_holds_in_the_session_and_in_its_pickle(tmp_path, external):
    onnx.save(model(), tmp_path / "model.onnx", save_as_external_data=external)
    with glinfer.InferenceSession(tmp_path / "model.onnx", "numpy", transform=show_product) as session:
        for one in (session, pickle.loads(pickle.dumps(session))):
            assert_close(one.run(None, {"x": X}), [-X @ W, X @ W])


def test_the_callers_model_is_not_changed():
    glinfer.InferenceSession(given := model(), "numpy", transform=show_product).close()
    assert given == model()


def test_an_edit_is_checked():
    with pytest.raises(ModelError, match=r"after its transform.*'p'"):
        glinfer.InferenceSession(model(), "numpy", transform=lambda proto: proto.graph.node.remove(proto.graph.node[0]))
    for wrong in ("name", lambda _: model()):
        with pytest.raises(InputError, match="in place"):
            glinfer.InferenceSession(model(), "numpy", transform=wrong)
