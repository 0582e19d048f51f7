import functools
import importlib
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import glinfer
from glinfer import diagnostics
from support.environment import ROOT, SOAK, require, require_download
from support.models import assert_close, make_model, noise
from support.visits import require_browser

EXAMPLES = ROOT / "examples"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.models
def test_semantic_search_finds_the_sentence_that_answers(tmp_path):
    require_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (tmp_path / "lines.txt").write_text(
        "\ufeffTrains leave hourly.\r\n\r\nKittens purr.\r\nTaxes are due.\r\n", "utf-8"
    )
    _, best, *others = run_example("semantic_search.py", "cats", "--sentences", tmp_path / "lines.txt").splitlines()
    assert best.endswith("  Kittens purr.")
    assert len(others) == 2


def test_render_loop_saves_the_edges_of_the_last_frame(tmp_path):
    require("gl")
    run_example("render_loop.py", tmp_path / "edges.png", "--size", 64, "--frames", 31)
    red = np.asarray(Image.open(tmp_path / "edges.png"))[::-1, :, 0]
    y, x = (np.indices(red.shape) + 0.5) / 32 - 1
    from_the_rim = np.abs(np.hypot(x - 0.35 * np.cos(0.5), y - 0.35 * np.sin(0.5)) - 0.5) * 32
    assert red[from_the_rim < 0.5].all()
    assert not red[from_the_rim > 1.5].any()


def test_dask_workers_score_every_row_in_order(tmp_path, backends):
    rows, weights = noise(10, 4), noise(4, 3)
    onnx.save(make_model("y = MatMul(x, w)", {"x": ("float32", ["n", 4])}, {"w": weights}), tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", rows)
    files = [tmp_path / name for name in ("model.onnx", "rows.npy", "scores.npy")]
    backend = "gl" if "gl" in backends else "numpy"
    run_example("score_with_dask.py", *files, "--batch", 3, "--backend", backend, "--devices", 0, 0)
    assert_close([np.load(files[2])], [rows @ weights])


@pytest.fixture
def detector(tmp_path):
    """Finds an object in each quarter of a picture that is red or green. Its two anchors there overlap."""
    body = """cells = AveragePool<kernel_shape=[32, 32], strides=[32, 32]>(images) flat = Reshape(cells, rows)
        weaker = Mul(flat, less) scores = Concat<axis=2>(flat, weaker) y = Concat<axis=1>(boxes, scores)"""
    boxes = np.float32([[[16, 48] * 4, [16, 16, 48, 48] * 2, [20] * 8, [20] * 4 + [22] * 4]])
    constants = {"rows": [1, 3, 4], "less": np.float32(0.9), "boxes": boxes}
    model = onnx.shape_inference.infer_shapes(make_model(body, {"images": noise(1, 3, 64, 64)}, constants))
    onnx.helper.set_model_props(model, {"names": "{0: 'red', 1: 'green', 2: 'blue'}"})
    onnx.save(model, tmp_path / "detector.onnx")
    return tmp_path / "detector.onnx"


def test_objects_are_boxed_in_a_picture_and_in_a_video(detector, tmp_path):
    import av

    frames = np.zeros((3, 128, 128, 3), np.uint8)
    frames[0, :64, 64:, 0] = frames[2, 64:, :64, 1] = frames[2, :64, :64, 0] = 255
    Image.fromarray(frames[0]).save(tmp_path / "in.png")
    assert run_example("detect_objects.py", detector, tmp_path / "in.png", tmp_path / "out.png") == "red 1.00\n"
    changed = (np.asarray(Image.open(tmp_path / "out.png")) != frames[0]).any(axis=2)
    assert changed[52, 76:116].all() and not changed[54:].any() and not changed[:, :75].any()
    with av.open(tmp_path / "in.mp4", "w") as writer:
        stream = writer.add_stream("mpeg4", 10, width=128, height=128)
        for frame in [*(av.VideoFrame.from_ndarray(x) for x in frames), None]:
            writer.mux(stream.encode(frame))
    lines = run_example("detect_objects.py", detector, tmp_path / "in.mp4", tmp_path / "out.mp4").splitlines()
    assert [re.findall("red|green|blue", line) for line in lines] == [["red"], [], ["red", "green"]]
    with av.open(tmp_path / "out.mp4") as reader:
        assert len(list(reader.decode(video=0))) == 3


@pytest.mark.parametrize("page", ["filter", pytest.param("search", marks=pytest.mark.models)])
def test_a_web_page_works(page, tmp_path):
    require("webgl2")
    if page == "search" and not SOAK:
        pytest.skip("the search page takes a minute in software, so it needs GLINFER_TEST_SOAK=1")
    run_module = require_browser("chromium")
    run_example("web/build.py", page, "-o", tmp_path)
    if page == "search":
        (tmp_path / "search/proverbs.txt").write_text("Haste makes waste.\nNever put off until tomorrow.")
    shown = run_module(tmp_path, ROOT / "tests/support/pages/example.mjs", page, timeout=300)
    assert "ms" in shown["status"] and "on webgpu" in shown["status"], shown["status"]
    if page == "search":
        assert shown["results"] == ["Never put off until tomorrow.", "Haste makes waste."]
    else:
        assert shown["colours"] > 500


@pytest.fixture
def acme(monkeypatch):
    """The example plugin, not installed. CI also installs it, and finds it by its entry point."""
    monkeypatch.syspath_prepend(EXAMPLES / "acme_plugin")
    return importlib.import_module("glinfer_acme")


def test_the_plugin_runs_everywhere_and_its_shader_on_gl(acme, backend):
    body = """
        gated = com.acme.ShiftGate<shift = 2>(x, gate)
        a = com.acme.MovingMax<width = 2>(gated)
        b = com.acme.MovingMax<width = 3>(a)
        c = com.acme.MovingMax<width = 2>(b)
        y = Neg(c)
    """
    feeds = {"x": noise(3, 30), "gate": noise(3, 30, seed=1)}
    model = make_model(body, feeds)
    gated = np.roll(feeds["x"], -2, axis=1) / (1 + np.exp(-feeds["gate"]))
    padded = np.pad(gated, [(0, 0), (4, 0)], "edge")
    wanted = -functools.reduce(np.maximum, [padded[:, n : n + 30] for n in range(5)])
    options = {"backend": backend, "plugins": [acme], "host_fallback": False}
    with glinfer.InferenceSession(model, **options) as session:
        assert_close(session.run(None, feeds), [wanted])
    launches = diagnostics.inspect(model, **options).launches
    assert [launch.kernel for launch in launches].count("acme moving max") == (backend in ("gl", "vulkan"))
    assert not any("MovingMax 'b'" in launch.nodes for launch in launches)
