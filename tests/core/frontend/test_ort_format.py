"""Files in onnxruntime's .ort format, as its converter writes them, and damaged."""

import json
import pickle
import random
import subprocess
import sys

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import glinfer
from glinfer import diagnostics, ort
from glinfer._cli import main
from glinfer._frontend.files import read_model
from glinfer.errors import ModelError, UnsupportedError
from support.environment import SOAK
from support.models import assert_close, make_model, noise, onnxruntime_run


def convert(model, path, style="fixed"):
    """Save a model with the settings of onnxruntime's convert_onnx_models_to_ort."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 4, 1, str(path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    if style == "runtime":
        options.add_session_config_entry("optimization.minimal_build_optimizations", "save")
    onnxruntime.InferenceSession(model.SerializeToString(), options, disabled_optimizers=["NchwcTransformer"])
    return path


IMAGE = {"x": noise(2, 2, 6, 6)}
CNN = make_model(
    "a = Conv <pads = [1, 1, 1, 1]> (x, w) b = Relu(a) c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b) "
    "d = Flatten(c) e = Gemm <alpha = 0.5> (d, m) f = LeakyRelu <alpha = 0.25> (e) t = Transpose(f) y = MatMul(t, f)",
    {"x": ("float32", ["batch", 2, None, 6])},
    {"w": noise(3, 2, 3, 3), "m": noise(27, 5)},
)
LEVELS = {"x": np.arange(72, dtype=np.uint8).reshape(1, 2, 6, 6)}
QUANTIZED = make_model(
    "a = QLinearConv(x, s, z, w, s, z, s, z) b = MaxPool <kernel_shape = [2, 2]> (a) "
    "y = QLinearConv(b, s, z, w, s, z, s, z)",
    LEVELS,
    {"w": np.uint8([1, 0, 1, 1]).reshape(2, 2, 1, 1), "s": np.float32(1), "z": np.uint8(0)},
)
STEPS = {"x": noise(2), "n": np.array(3)}
BRANCH = "then_branch = t () => (u) { u = Add(s, w) }, else_branch = e () => (v) { v = Mul(s, x) }"
NESTED = make_model(
    "y0, y1 = Loop(n, c, x) <body = b (int64 i, bool go, float[2] s) => (bool on, float[2] t, float[2] each) "
    f"{{ on = Identity(go) first = Less(i, one) t = If(first) <{BRANCH}> each = Neg(s) }}>",
    STEPS,
    {"c": True, "one": 1, "w": noise(2, seed=1)},
)


def with_sparse_weight():
    model = make_model("y = Add(x, w)", {"x": noise(2, 3)})
    values, indices = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    return model


#: A model, its feeds, and operators that the converter is to have put in it.
CASES = {
    "cnn": (CNN, IMAGE, {"FusedConv", "FusedGemm", "FusedMatMul"}),
    "quantized": (QUANTIZED, LEVELS, {"Transpose"}),
    "subgraphs": (NESTED, STEPS, set()),
    "sparse": (with_sparse_weight(), {"x": noise(2, 3)}, set()),
    "large weight": (make_model("y = Add(x, w)", {"x": noise(1)}, {"w": noise(20000)}), {"x": noise(1)}, set()),
}


@pytest.mark.parametrize("style", ["fixed", "runtime"])
@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_gives_the_originals_results(backend, tmp_path, name, style):
    model, feeds, fused = CASES[name]
    path = convert(model, tmp_path / "model.ort", style)
    assert style == "runtime" or fused <= {node.op_type for node in read_model(path).graph.node}
    with glinfer.InferenceSession(path, backend) as session:
        assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))


def test_strings_sequences_maps_and_metadata(tmp_path):
    model = make_model(
        "y0 = Gather(words, i) y1 = SequenceInsert(parts, x) "
        'y2 = ai.onnx.ml.ZipMap <classlabels_strings = ["é", "b"]> (x) s = Shape(x) '
        "y3 = ConstantOfShape <value = int32[1] {7}> (s) "
        "y4 = ai.onnx.ml.Scaler <offset = [1.0, 2.0], scale = [3.0, 4.0]> (x) y5 = Mul(x, gain)",
        {"x": ("float32", ["n", 2]), "i": np.array([1]), "gain": np.float32(2)},
        {"words": np.array(["zéro", "un"], object), "gain": np.float32(2)},
    )
    model.graph.input.append(helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, None))
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "about the model", "about the graph"
    helper.set_model_props(model, {"labels": "chat, 犬"})
    path = convert(model, tmp_path / "model.ort")
    ours, theirs = glinfer.InferenceSession(path, "numpy"), onnxruntime.InferenceSession(path)
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, want = ([(x.name, x.type, x.shape) for x in getattr(session, getter)()] for session in (ours, theirs))
        assert got == want and got
    assert vars(ours.get_modelmeta()) == {k: getattr(theirs.get_modelmeta(), k) for k in vars(ours.get_modelmeta())}
    feeds = {"x": noise(3, 2), "i": np.array([0]), "parts": [noise(1, 2)]}
    np.testing.assert_equal(ours.run(None, feeds), theirs.run(None, feeds))


def test_it_opens_wherever_a_model_does(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLINFER_BACKEND", "numpy")
    path, want = convert(CNN, tmp_path / "modèle.ort"), onnxruntime_run(CNN, IMAGE)
    from_bytes = glinfer.InferenceSession(path.read_bytes(), "numpy")
    for session in (from_bytes, pickle.loads(pickle.dumps(from_bytes)), ort.InferenceSession(path)):
        assert_close(session.run(None, IMAGE), want)
    assert diagnostics.check(path, IMAGE, backend="numpy").passed
    np.save(tmp_path / "x.npy", IMAGE["x"])
    assert not main(["run", str(path), "-i", str(tmp_path / "x.npy"), "--backend", "numpy", "--json"])
    assert json.loads(capsys.readouterr().out)["outputs"]["y"]["shape"] == [5, 5]


def test_an_onnx_file_with_the_same_identifier_is_not_taken_for_one():
    model = make_model("y = Neg(x)", STEPS)
    model.producer_name = "ORTModule"
    assert model.SerializeToString()[4:8] == b"ORTM"
    assert glinfer.InferenceSession(model.SerializeToString(), "numpy").get_modelmeta().producer_name == "ORTModule"


WITHOUT = """
import sys
sys.modules[sys.argv[2]] = None
import glinfer
glinfer.InferenceSession(sys.argv[1], "numpy")
"""


def test_it_needs_flatbuffers_and_not_onnxruntime(tmp_path):
    command = [sys.executable, "-c", WITHOUT, convert(CNN, tmp_path / "model.ort")]
    subprocess.run([*command, "onnxruntime"], check=True, timeout=120)
    error = subprocess.run([*command, "flatbuffers"], capture_output=True, text=True, timeout=120).stderr
    assert "UnsupportedError" in error and "glinfer[ort]" in error


@pytest.mark.parametrize("model", [CNN, NESTED], ids=["cnn", "subgraphs"])
def test_a_damaged_file_opens_or_is_a_model_error(tmp_path, model):
    whole, path = convert(model, tmp_path / "model.ort").read_bytes(), tmp_path / "damaged.ort"
    for length in range(8, len(whole) - 3, 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match=r"damaged\.ort is a truncated or damaged"):
            glinfer.InferenceSession(path, "numpy")
    outcomes = set()
    for seed in range(5000 if SOAK else 250):
        rng, data = random.Random(seed), bytearray(whole)
        for _ in range(rng.randint(1, 8)):
            word = rng.randrange(len(data) // 4) * 4
            value = rng.choice([0, 4, 2**31 - 1, 2**32 - 4, rng.randrange(len(data)), rng.getrandbits(32)])
            data[word : word + 4] = value.to_bytes(4, "little")
        path.write_bytes(data)
        try:
            glinfer.InferenceSession(path, "numpy")
            outcomes.add("opened")
        except ModelError:
            outcomes.add("refused")
        except UnsupportedError as error:  # a damaged name or number may read as a valid one
            assert any(cause in str(error) for cause in ("unknown operators", "opset", "type")), f"seed {seed}"
    assert outcomes == {"opened", "refused"}


def nested_graphs(depth, copies, version="6"):
    """A small file in which each graph has `copies` references to one node, which holds the next graph."""
    builder = flatbuffers.Builder()

    def table(offsets, numbers=()):
        builder.StartObject(13)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, number in numbers:
            builder.PrependInt32Slot(field, number, 0)
        return builder.EndObject()

    def vector(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in offsets:
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    name, graph = builder.CreateString("If"), table({})
    for _ in range(depth):
        node = table({5: name, 10: vector([table({0: name, 7: graph}, [(2, onnx.AttributeProto.GRAPH)])])})
        graph = table({2: vector([node] * copies)})
    builder.Finish(table({0: builder.CreateString(version), 1: table({7: graph})}), b"ORTM")
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("arguments", "cause"), [((20, 10), "overlap"), ((2000, 1), "nested too deeply"), ((0, 0, "99"), "version 99")]
)
def test_what_would_never_be_read_to_its_end_is_refused(arguments, cause):
    with pytest.raises(ModelError, match=cause):
        glinfer.InferenceSession(nested_graphs(*arguments), "numpy")
