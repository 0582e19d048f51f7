"""`glinfer export`: what it writes and what it refuses. The tests in browsers run what it writes."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from glinfer._cli import main
from glinfer._registry import Registry
from support.environment import BACKENDS
from support.models import make_model, noise

pytestmark = pytest.mark.skipif("webgl2" not in BACKENDS, reason="webgl2 is not in GLINFER_TEST_BACKENDS")

FILES = {"model.mjs", "model.d.mts", "weights.bin", "index.html", "export.json"}
RELU = make_model("y = Relu(x)", {"x": noise(2, 3)})
SCALE = make_model("y = Mul(x, w)", {"x": noise(2, 3)}, {"w": noise(2, 3)})
TOKENS = make_model("y = Add(ids, mask)", {"ids": ("int64", ["batch", "n"]), "mask": ("int64", ["batch", "n"])})
BYTES = np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8)
LAST = {"last": noise(256, 4)}
PLUGIN = """
import glinfer

@glinfer.op("Twice", domain="com.acme", since=1)
def twice(x: glinfer.tensor.Tensor) -> glinfer.tensor.Tensor:
    return x * 2.125

@glinfer.hookimpl
def glinfer_ops():
    return [twice]
"""


@pytest.fixture
def site(tmp_path):
    return tmp_path / "a site" / "model"


@pytest.fixture
def export(tmp_path, site, capsys):
    def run(model, *options):
        """The error's message, or None."""
        onnx.save(model, tmp_path / "model.onnx")
        status = main(["export", str(tmp_path / "model.onnx"), "-o", str(site), *options])
        error = capsys.readouterr().err
        return error if status else None

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def runtime_and_plan(site):
    runtime, plan = (site / "model.mjs").read_text().split("\nconst PLAN = ")
    return runtime, json.loads(plan.rstrip(";\n"))


def test_the_folder(export, site):
    assert export(SCALE) is None
    _, plan = runtime_and_plan(site)
    assert contents(site).keys() == FILES
    assert plan["format"] == json.loads((site / "export.json").read_text())["format"] == 2
    assert [target["name"] for target in plan["targets"]] == ["webgl2"]
    assert '"x": Feed<Float32Array> | Picture;' in (site / "model.d.mts").read_text()


@pytest.mark.parametrize("target", ["webgl1", "webgl2", "webgpu"])
def test_a_targets_runtime_is_under_50_kb(export, site, target):
    assert export(SCALE, "--target", target) is None
    assert len(runtime_and_plan(site)[0].encode()) < 50_000


def weight_bytes(site):
    return sum(path.stat().st_size for path in site.glob("*.bin"))


@pytest.mark.parametrize("target", ["webgl2", "webgpu"])
@pytest.mark.parametrize(
    ("body", "weights", "options", "bits"),
    [
        ("y = MatMul(x, w)", {"w": noise(256, 256)}, [], 32),
        ("y = MatMul(x, w)", {"w": noise(256, 256)}, ["--precision", "float16"], 16),
        ("v = Cast<to=1>(w) y = MatMul(x, v)", {"w": noise(256, 256).astype("float16")}, [], 16),
        ("v = DequantizeLinear(w, s) y = MatMul(x, v)", {"w": BYTES.view("int8"), "s": noise(256)}, [], 8),
        (
            "y = com.microsoft.MatMulNBits<K=256, N=256, bits=4, block_size=256>(x, w, s)",
            {"w": BYTES[:, None, :128], "s": noise(256)},
            [],
            4,
        ),
    ],
)
def test_weights_are_downloaded_once_and_narrow(export, site, target, body, weights, options, bits):
    model = make_model(body.replace("y =", "h =") + " y = MatMul(h, last)", {"x": noise(40, 256)}, weights | LAST)
    assert export(model, "--target", target, *options) is None
    assert 0 < weight_bytes(site) - 256 * 256 * bits // 8 < 8192


@pytest.mark.parametrize("target", ["webgl2", "webgpu"])
def test_free_sizes_share_one_copy_of_the_weights(export, site, target):
    model = make_model("y = MatMul(x, w)", {"x": ("float32", ["rows", 256])}, {"w": noise(256, 256)})
    assert export(model, "--target", target, "--size", "rows=1:2000") is None
    plan = runtime_and_plan(site)[1]
    assert [x["dims"] for x in plan["inputs"] + plan["outputs"]] == [["rows", 256], [None, 256]]
    assert weight_bytes(site) < 4 * 256 * 256 + 8192


def test_a_graph_is_cut_at_a_value(export, site):
    body = "a = Mul(x, small) b = MatMul(a, large) c = Add(b, later) y = com.unknown.Finish(c)"
    model = make_model(body, {"x": noise(2, 64), "later": noise(2, 64)}, {"small": noise(64), "large": noise(64, 64)})
    assert export(model, "--only", "a") is None
    plan = runtime_and_plan(site)[1]
    assert [x["name"] for x in plan["inputs"] + plan["outputs"]] == ["x", "a"]
    assert weight_bytes(site) < 1024


def test_a_named_axis_is_given_once(export, site):
    assert export(TOKENS, "--shape", "ids=2,7") is None
    assert [value["dims"] for value in runtime_and_plan(site)[1]["inputs"]] == [[2, 7], [2, 7]]
    assert '"y": Tensor<BigInt64Array>;' in (site / "model.d.mts").read_text()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TOKENS, [], "--shape ids=batch,n"),
        (TOKENS, ["--size", "batch=1:4"], "--size n=LOW:HIGH"),
        (TOKENS, ["--size", "length=1:4"], "its named axes are 'batch', 'n'"),
        (TOKENS, ["--size", "batch=4:1"], "a least and a greatest size"),
        (TOKENS, ["--size", "batch=1:4", "--size", "n=2", "--target", "webgl1"], "webgl1 has only fixed sizes"),
        (RELU, ["--only", "yy"], "no node computes 'yy': the nearest names are 'y'"),
        (TOKENS, ["--shape", "id=1,2"], "no input 'id'"),
        (RELU, ["--shape", "x=2,4"], "axis 1"),
        (RELU, ["--limit", "sampler=8"], "no limit 'sampler'"),
        (RELU, ["--target", "webgl"], "choose from auto, webgl2, webgl1"),
        (RELU, ["--target", "webgl1", "--precision", "float16"], "webgl1 has no half floats"),
        (make_model("y = Identity(x)", {"x": ("object", [1])}), [], "tensor(string)"),
    ],
)
def test_bad_requests_are_explained(export, site, model, options, message):
    assert message in export(model, *options)
    assert not site.exists()


def test_all_nodes_that_need_the_host_are_named(export, site):
    body = "[widen] a = Cast<to=11>(x) [root] y = Sqrt(a) [fine] b = Relu(x) [find] y2 = Unique(b)"
    message = export(make_model(body, {"x": noise(4)}))
    assert [name for name in ("widen", "root", "fine", "find") if name in message] == ["widen", "root", "find"]
    assert not site.exists()


def test_exporting_again_replaces_only_the_earlier_export(export, site):
    assert export(RELU) is None
    first = contents(site)
    (site / "notes.txt").write_text("mine")
    (site / "index.html").write_text("my page")
    for model in (SCALE, RELU, SCALE):
        assert export(model) is None
    second = contents(site)
    assert (second["notes.txt"], second["index.html"]) == (b"mine", b"my page")
    assert second["model.mjs"] != first["model.mjs"]
    assert second.keys() == FILES | {"notes.txt"}


def test_a_folder_of_version_1_is_exported_over(export, site):
    site.mkdir(parents=True)
    for name in FILES:
        (site / name).write_text(name)
    digests = {name: hashlib.sha256(name.encode()).hexdigest() for name in FILES - {"export.json"}}
    (site / "export.json").write_text(json.dumps({"generator": "glinfer", "format": 1, "sha256": digests}))
    assert export(SCALE) is None
    assert all(data != name.encode() for name, data in contents(site).items())


def test_the_weights_of_an_earlier_target_go_unless_they_were_changed(export, site):
    assert export(SCALE, "--target", "auto") is None
    assert contents(site).keys() == FILES | {"weights.webgpu.bin"}
    assert export(SCALE) is None
    assert contents(site).keys() == FILES
    assert export(SCALE, "--target", "auto") is None
    (site / "weights.webgpu.bin").write_text("mine")
    assert export(SCALE) is None
    assert contents(site)["weights.webgpu.bin"] == b"mine"


@pytest.mark.parametrize(("blocked", "targets"), [(["webgl_compat"], ["webgpu"]), (["wgpu_gl"], ["webgl2"])])
@pytest.mark.parametrize("options", [[], ["--target", "auto"]])
def test_either_plugin_exports_alone(export, site, monkeypatch, blocked, targets, options):
    monkeypatch.setattr("glinfer._cli.exports.installed", lambda: Registry(blocked=blocked))
    assert export(SCALE, *options) is None
    assert [target["name"] for target in runtime_and_plan(site)[1]["targets"]] == targets
    assert contents(site).keys() == FILES


def test_with_no_plugin_the_command_says_what_to_install(export, monkeypatch):
    monkeypatch.setattr("glinfer._cli.exports.installed", lambda: Registry(blocked=["webgl_compat", "wgpu_gl"]))
    assert "pip install" in export(SCALE)


@pytest.mark.parametrize("name", sorted(FILES - {"index.html"}))
def test_a_file_of_the_users_in_the_way_is_an_error(export, site, name):
    assert export(RELU) is None
    (site / name).write_text("mine")
    before = contents(site)
    assert f"{name} would be lost" in export(SCALE)
    assert contents(site) == before


def test_files_are_made_in_the_folder_itself_and_so_inherit_its_permissions(export, site, monkeypatch):
    """On Windows a file keeps the access list of the folder that it was made in."""
    made_in, write = set(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: (made_in.add(path.parent), write(path, data))[1])
    assert export(RELU) is None
    assert made_in == {site}
    (site / "plain").touch()
    assert len({path.stat().st_mode for path in site.iterdir()}) == 1


def test_a_full_disk_leaves_the_earlier_export(export, site, monkeypatch):
    def write_until_full(path, data, write=Path.write_bytes):
        write(path, data)
        if b"const PLAN" in data:
            raise OSError("no space left")

    assert export(RELU) is None
    before = contents(site)
    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert "no space left" in export(SCALE)
    assert contents(site) == before


def test_a_third_partys_operator_is_exported(tmp_path, site):
    (tmp_path / "acme.py").write_text(PLUGIN)
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[glinfer]\nacme = acme\n")
    onnx.save(make_model("y = com.acme.Twice(x)", {"x": noise(3)}), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "glinfer", "export", tmp_path / "model.onnx", "-o", site]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert any("2.125" in shader for shader in runtime_and_plan(site)[1]["shaders"])
