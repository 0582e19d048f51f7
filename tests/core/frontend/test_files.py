"""Files that are not models, models that are malformed, and weights in every form."""

import io
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import glinfer
from glinfer import dtypes
from glinfer._frontend.validation import MAX_NESTING
from glinfer.errors import ModelError
from support.environment import SOAK
from support.models import make_model, noise

X, W = noise(2000), noise(2000, seed=1)
ADD = make_model("y = Add(x, w)", {"x": X}, {"w": W})
SMALL = {"x": noise(2)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8000\n"


def open_model(source):
    return glinfer.InferenceSession(source, "numpy")


def assert_adds(session):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X + W, rtol=1e-6)


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


NOT_MODELS = {
    "empty": b"",
    "truncated": ADD.SerializeToString()[:4000],
    "no graph": ADD.SerializeToString()[:2],
    "no opset": ADD.SerializeToString()[:-6],
    "Git LFS pointer": LFS_POINTER,
    "HTML": b"\n<!DOCTYPE html><html><title>404</title></html>",
    "Entry not found": b"Entry not found",
    "zip archive, such as a PyTorch checkpoint": zipped(),
    "pickle, such as a PyTorch checkpoint": pickle.dumps({"weight": [1.0]}, 2),
    "safetensors": (10).to_bytes(8, "little") + b'{"w":{}}  ',
}


@pytest.mark.parametrize("cause", NOT_MODELS)
def test_what_is_not_a_model_is_named(tmp_path, cause):
    path = tmp_path / "model.onnx"
    path.write_bytes(NOT_MODELS[cause])
    with pytest.raises(ModelError, match=f"model.onnx.*{cause}"):
        open_model(path)
    with pytest.raises(ModelError, match=cause):
        open_model(NOT_MODELS[cause])


def test_what_is_not_a_file_is_named(tmp_path):
    for source, cause in [
        (tmp_path / "absent.onnx", "absent.onnx"),
        (tmp_path, "folder"),
        ("a\0b", "null"),
        (3, "int"),
    ]:
        with pytest.raises(glinfer.GlinferError, match=cause):
            open_model(source)


def branching(depth):
    body = "y = Neg(x)"
    for level in range(depth):
        branches = f"then_branch = t () => (y) {{ {body} }}, else_branch = e () => (z{level}) {{ z{level} = Abs(x) }}"
        body = f"y = If(c) <{branches}>"
    return make_model(body, {**SMALL, "c": np.array(True)})


def calling(bodies):
    """A model that calls F0, where the body of Fn computes q from p."""
    model = make_model("y = local.F0(x)", SMALL)
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    model.functions.extend(
        onnx.parser.parse_function(f"{header} F{n} (p) => (q) {{ {b} }}") for n, b in enumerate(bodies)
    )
    return model


def chain(depth):
    return calling([*(f"q = local.F{n + 1}(p)" for n in range(depth - 1)), "q = Neg(p)"])


def with_weight(weight):
    model = make_model("y = Identity(w)", {})
    (model.graph.initializer if isinstance(weight, TensorProto) else model.graph.sparse_initializer).append(weight)
    return model


def float_weight(dims, **data):
    return with_weight(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **data))


def sparse(indices, dims):
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    return with_weight(helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims))


def with_output(name):
    model = make_model("y = Neg(x)", SMALL)
    model.graph.output.add(name=name)
    return model


def with_twin_weights():
    model = float_weight([1], float_data=[1])
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[1], float_data=[2])
    return model


def branch(body):
    return f"<then_branch = t () => (u) {{ {body} }}, else_branch = e () => (v) {{ v = Neg(x) }}>"


MALFORMED = {
    "cycle through .*Add 'a'": lambda: make_model("a = Add(x, b) b = Neg(a) y = Neg(b)", SMALL),
    "cycle through Neg 'y'": lambda: make_model("y = Neg(y)", SMALL),
    "cycle through .*If 'a'": lambda: make_model(f"a = If(x) {branch('u = Neg(y)')} y = Neg(a)", SMALL),
    "Add 'y' reads the value 'ghost', which is undefined": lambda: make_model("y = Add(x, ghost)", SMALL),
    "Neg 'u' reads the value 'ghost'": lambda: make_model(f"y = If(x) {branch('u = Neg(ghost)')}", SMALL),
    "Neg 'q' reads the value 'x'": lambda: calling(["q = Neg(x)"]),
    "output 'ghost' is undefined": lambda: with_output("ghost"),
    "'a' is defined twice": lambda: make_model("a = Neg(x) a = Abs(x) y = Neg(a)", SMALL),
    "two different initializers are named 'w'": with_twin_weights,
    "'w'.*needs 4,398,046,511,104 bytes": lambda: float_weight([2**20, 2**20], raw_data=b"1234"),
    "'w'.*needs 1,099,511,627,776 elements": lambda: float_weight([2**40], float_data=[1]),
    "'w'.*negative": lambda: float_weight([-1], float_data=[1]),
    "'w'.*sparse.*limit": lambda: sparse([0, 1], [2**20, 2**20]),
    "'w'.*indices": lambda: sparse([0, 6], [2, 3]),
    f"nested past the limit of {MAX_NESTING} levels": lambda: branching(MAX_NESTING + 1),
    "nested past the limit": lambda: chain(2000),
    "recursive: 'F0' calls 'F1' calls 'F0'": lambda: calling(["q = local.F1(p)", "q = local.F0(p)"]),
    "written out.*the limit": lambda: calling(
        [*(f"t = local.F{n + 1}(p) q = local.F{n + 1}(t)" for n in range(25)), "q = Neg(p)"]
    ),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_model_is_refused_at_open(cause):
    with pytest.raises(ModelError, match=cause):
        open_model(MALFORMED[cause]())


def test_subgraphs_too_deep_for_protobuf_are_named():
    model = make_model("y = Neg(x)", SMALL)
    graph = model.graph
    for _ in range(200):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    for source in (model, model.SerializeToString()):
        with pytest.raises(ModelError, match="nested past"):
            open_model(source)


def test_nesting_up_to_the_limit_runs():
    np.testing.assert_array_equal(open_model(chain(MAX_NESTING)).run(None, SMALL)[0], -SMALL["x"])
    session = open_model(branching(MAX_NESTING).SerializeToString())
    np.testing.assert_array_equal(session.run(None, {**SMALL, "c": True})[0], -SMALL["x"])


def test_names_need_not_be_utf8():
    model = make_model("y = Add(x, NAME)", {"x": X}, {"NAME": W})
    model.graph.name = model.graph.node[0].name = "NAME"
    assert_adds(open_model(model.SerializeToString().replace(b"NAME", "权重".encode("gbk"))))


def test_nodes_may_come_in_any_order():
    session = open_model(make_model("y = Neg(a) a = Abs(x)", SMALL))
    np.testing.assert_array_equal(session.run(None, SMALL)[0], -abs(SMALL["x"]))


def test_functions_take_attributes_defaults_and_absent_inputs():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2] x, float top) => (y0, y1) { y0 = local.F(x) y1 = local.F <slope = 0.25> (x, top) }
        <domain: "local", opset_import: ["": 18]>
        F <slope: float = 0.5> (p, high) => (q) { t = LeakyRelu <alpha: float = @slope> (p) q = Clip(t, "", high) }
    """)
    np.testing.assert_array_equal(open_model(model).run(None, {"x": [-4, 4], "top": 3}), [[-2, 4], [-1, 3]])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    np.testing.assert_array_equal(open_model(sparse(indices, [2, 3])).run(None, {})[0], [[0, 5, 0], [0, 0, 7]])


@pytest.mark.parametrize("name", ["FLOAT16", "BFLOAT16", "FLOAT8E4M3FN", "INT4", "UINT2", "BOOL", "INT64", "DOUBLE"])
@pytest.mark.parametrize("raw", [True, False])
def test_weights_of_every_width(name, raw):
    code = TensorProto.DataType.Value(name)
    values = (np.arange(1031) % 3).astype(dtypes.from_onnx(code))
    weight = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", code, values.shape, values)
    model = with_weight(weight)
    model.opset_import[0].version = onnx.defs.onnx_opset_version()
    np.testing.assert_array_equal(open_model(model).run(None, {})[0], values, strict=True)


def save_external(folder, location="weights.bin", offset=0):
    """Save ADD, with no file for its weight."""
    model = make_model("y = Add(x, w)", {"x": X})
    weight = model.graph.initializer.add(name="w", dims=W.shape, data_type=TensorProto.FLOAT)
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    weight.external_data.add(key="offset", value=str(offset))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_in_a_folder_with_accents(tmp_path, backend, monkeypatch):
    path = save_external(tmp_path / "modèle 模型", "données/poids é.bin", offset=3)
    (path.parent / "données").mkdir()
    (path.parent / "données/poids é.bin").write_bytes(b"abc" + W.tobytes())
    monkeypatch.chdir(path.parent)
    with glinfer.InferenceSession("model.onnx", backend) as session:
        monkeypatch.chdir(tmp_path)
        assert_adds(session)
        assert_adds(pickle.loads(pickle.dumps(session)))


@pytest.mark.parametrize("shared", [False, True])
def test_external_data_in_a_hugging_face_cache(tmp_path, shared):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0123/onnx"
    save_external(blobs).rename(blobs / "aaaa")
    if shared:
        (tmp_path / "blobs/cc").mkdir(parents=True)
        (blobs / "bbbb").symlink_to("../../blobs/cc/cccc")
    (blobs / "bbbb").write_bytes(W.tobytes())
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/aaaa")
    (snapshot / "weights.bin").symlink_to("../../../blobs/bbbb")
    for name, target in [("to the folder", snapshot), ("to the revision", snapshot.parent)]:
        (tmp_path / name).symlink_to(target, target_is_directory=True)
    (tmp_path / "to the files").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "to the files" / name).symlink_to(snapshot / name)
    for folder in (snapshot, "to the folder", "to the revision/onnx", "to the files"):
        session = open_model(tmp_path / folder / "model.onnx")
        assert_adds(session)
        assert_adds(pickle.loads(pickle.dumps(session)))
    (snapshot / "weights.bin").unlink()
    (snapshot / "weights.bin").symlink_to(tmp_path / "outside.bin")
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    for folder in (snapshot, "to the folder", "to the files"):
        with pytest.raises(ModelError, match="leaves the model's folder"):
            open_model(tmp_path / folder / "model.onnx")


def test_a_model_and_its_data_that_are_links_into_one_folder(tmp_path):
    store, links = tmp_path / "store", tmp_path / "links"
    target = save_external(store)
    (store / "weights.bin").write_bytes(bytes(W.nbytes))
    links.mkdir()
    (links / "linked.onnx").symlink_to(target)
    with pytest.raises(ModelError, match="missing"):  # data is looked for beside the path that is given
        open_model(links / "linked.onnx")
    (store / "0123").write_bytes(W.tobytes())
    (links / "weights.bin").symlink_to(store / "0123")
    assert_adds(open_model(links / "linked.onnx"))
    with pytest.raises(ModelError, match="leaves the model's folder"):
        open_model(save_external(links))


def test_external_data_cannot_leave_the_folder(tmp_path):
    outside, folder = tmp_path / "outside.bin", tmp_path / "model"
    outside.write_bytes(W.tobytes())
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in [
        "../outside.bin",
        "a/../../outside.bin",
        "..\\outside.bin",
        str(outside),
        "link",
        "up/outside.bin",
    ]:
        with pytest.raises(ModelError, match="leaves the model's folder"):
            open_model(save_external(folder, location))


def test_external_data_that_is_missing_or_short(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(ModelError, match=r"missing.*weights\.bin"):
        open_model(path)
    with pytest.raises(ModelError, match="open the model by its path"):
        open_model(path.read_bytes())
    for data, cause in [(b"", "empty"), (W.tobytes()[:-1], "truncated"), (LFS_POINTER, "Git LFS")]:
        (tmp_path / "weights.bin").write_bytes(data)
        with pytest.raises(ModelError, match=f"weights.bin.*{cause}"):
            open_model(path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
def test_external_data_may_be_removed_but_not_rewritten(tmp_path):
    path, weights = save_external(tmp_path), tmp_path / "weights.bin"
    weights.write_bytes(W.tobytes())
    session = open_model(path)
    weights.unlink()
    assert_adds(session)
    weights.write_bytes(W.tobytes())
    session = open_model(path)
    weights.write_bytes(b"short")
    with pytest.raises(ModelError, match="has changed"):
        session.run(None, {"x": X})


UNDER_A_CAP = """
import resource, sys
import glinfer
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for path in sys.argv[1:]:
    try:
        print(glinfer.InferenceSession(path, "numpy").run(None, {})[0])
    except glinfer.GlinferError as error:
        print(type(error).__name__, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a limit on memory")
def test_huge_files_under_a_cap_of_two_gigabytes(tmp_path):
    def huge(name, head):
        with (tmp_path / name).open("wb") as file:
            file.write(head)
            file.truncate(3 * 2**30)
        return tmp_path / name

    huge("weights.bin", np.float32([0, 42]).tobytes())
    mapped = onnx.load(save_external(tmp_path), load_external_data=False)
    del mapped.graph.input[:], mapped.graph.node[:]
    mapped.graph.initializer[0].dims[0] = 3 * 2**28
    mapped.graph.node.extend(make_model("i = Constant <value_int = 1> () y = Gather(w, i)", {}).graph.node)
    (tmp_path / "model.onnx").write_bytes(mapped.SerializeToString())
    onnx.save(make_model("y = ConstantOfShape(s)", {}, {"s": [2**20, 2**20]}), tmp_path / "absurd.onnx")
    paths = [huge("a.pt", zipped()), huge("b.onnx", b"\x08\x0a"), tmp_path / "model.onnx", tmp_path / "absurd.onnx"]
    lines = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *paths], text=True, timeout=120).splitlines()
    for line, want in zip(lines, ["PyTorch checkpoint", "larger than 2 GB", "42.0", "ConstantOfShape"], strict=True):
        assert want in line


def test_awkward_names_stay_text(backend):
    names = ["a\"b'c", "line\nbreak\\", "*/ }", "</script>", "../é\0{0}%s"]
    nodes = [
        helper.make_node("Add", names[:2], [names[2]], name=names[3] + names[1]),
        helper.make_node("Relu", [names[2]], [names[4]], name=names[2] + names[4]),
    ]
    model = make_model("y = Neg(x)", {names[0]: X}, {names[1]: W})
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.output[0].name = names[4]
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        np.testing.assert_allclose(session.run([names[4]], {names[0]: X})[0], np.maximum(X + W, 0), rtol=1e-6)


IMAGE = {"x": noise(1, 2, 4, 4)}
LOOP = "body = b (int64 i, bool go, float[1,2,4,4] s) => (on, t, u) { on = Identity(go) t = Add(s, x) u = Neg(s) }"
VALID = [
    (
        "a = Conv <pads = [1, 1, 1, 1], strides = [1, 2]> (x, w) b = MaxPool <kernel_shape = [2, 2]> (a) "
        "c = Reshape(b, s) d = Gemm <transB = 1> (c, m) y = Softmax <axis = 1> (d)",
        {"w": noise(2, 2, 3, 3), "s": [1, -1], "m": noise(3, 6)},
    ),
    (
        "a = Gather <axis = 2> (x, i) b = Transpose <perm = [0, 2, 1, 3]> (a) c = Concat <axis = 1> (b, b) "
        "d, e = Split <axis = 1, num_outputs = 2> (c) f = Cast <to = 6> (d) y = ReduceMax(f, i) y1 = Slice(e, i, j)",
        {"i": [0, 1], "j": [1, 2]},
    ),
    (f"a, y = Loop(n, c, x) <{LOOP}> y1 = If(c) {branch('u = Abs(a)')}", {"n": 2, "c": True}),
]


def mutate_bytes(model, rng):
    data = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(inner)


def mutate_field(model, rng):
    """Clear, shorten, lengthen or change one field, which gets further than damaged bytes do."""
    message, field, value = rng.choice([(m, *entry) for m in messages_in(model) for entry in m.ListFields()])
    choices = {int: [-3, -1, 0, 1, 2, 3, 7, 9, 2**31 - 1], str: ["", "x", "a", "y", "Add", "Reshape", "Loop", "axis"]}
    if type(value) in choices and field.enum_type is None:
        setattr(message, field.name, rng.choice(choices[type(value)]))
    elif hasattr(value, "extend") and rng.random() < 0.8:
        position = rng.randrange(len(value))
        if type(value[position]) in choices and rng.random() < 0.7:
            value[position] = rng.choice(choices[type(value[position])])
        elif rng.random() < 0.5:
            del value[position]
        else:
            value.extend([value[position]])
    else:
        message.ClearField(field.name)
    return model


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_field])
@pytest.mark.parametrize("which", range(len(VALID)))
def test_a_mutated_model_gives_results_or_a_glinfer_error(backend, which, mutate):
    body, constants = VALID[which]
    outcomes = set()
    for seed in range(300 if SOAK else 100 if backend == "numpy" else 16):
        mutant = mutate(make_model(body, IMAGE, constants), random.Random(seed))
        try:
            glinfer.InferenceSession(mutant, backend, max_loop_iterations=8).run(None, IMAGE)
            outcomes.add("ran")
        except glinfer.GlinferError as error:
            # The base class is what an unforeseen exception is wrapped in.
            assert type(error) is not glinfer.GlinferError, f"seed {seed}"
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
