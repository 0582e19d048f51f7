"""`glinfer export`: what it writes and what it refuses. test_browser.py runs what it writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from glinfer._cli import main
from support.environment import BACKENDS
from support.models import make_model, noise

pytestmark = pytest.mark.skipif("webgl2" not in BACKENDS, reason="webgl2 is not in GLINFER_TEST_BACKENDS")

FILES = {"model.mjs", "model.d.mts", "weights.bin", "index.html", "export.json"}
RELU = make_model("y = Relu(x)", {"x": noise(2, 3)})
SCALE = make_model("y = Mul(x, w)", {"x": noise(2, 3)}, {"w": noise(2, 3)})
TOKENS = make_model("y = Add(ids, mask)", {"ids": ("int64", ["batch", "n"]), "mask": ("int64", ["batch", "n"])})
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
    runtime, plan = runtime_and_plan(site)
    assert contents(site).keys() == FILES
    assert len(runtime.encode()) < 20_000
    assert plan["format"] == json.loads((site / "export.json").read_text())["format"] == 1
    assert '"x": Feed<Float32Array>;' in (site / "model.d.mts").read_text()


def test_a_named_axis_is_given_once(export, site):
    assert export(TOKENS, "--shape", "ids=2,7") is None
    assert [value["dims"] for value in runtime_and_plan(site)[1]["inputs"]] == [[2, 7], [2, 7]]
    assert '"y": Tensor<BigInt64Array>;' in (site / "model.d.mts").read_text()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TOKENS, [], "--shape ids=batch,n"),
        (TOKENS, ["--shape", "id=1,2"], "no input 'id'"),
        (RELU, ["--shape", "x=2,4"], "axis 1"),
        (RELU, ["--limit", "sampler=8"], "no limit 'sampler'"),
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


@pytest.mark.parametrize(
    "body",
    [
        "[culprit] y = Reshape(x, n)",
        """s = ReduceSum<keepdims=0>(x) c = Cast<to=9>(s) [culprit] y = If<
            then_branch = a () => (float[4] p) { p = Neg(x) },
            else_branch = b () => (float[8] q) { q = Concat<axis=0>(x, x) }>(c)""",
    ],
)
def test_shapes_and_branches_that_depend_on_data_are_refused(export, body):
    message = export(make_model(body, {"x": noise(4), "n": np.int64([2, 2])}))
    assert "culprit" in message and "depends on the data" in message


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
