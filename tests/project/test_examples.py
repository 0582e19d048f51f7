import functools
import importlib
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import glinfer
from glinfer import diagnostics
from support.environment import ROOT, require, require_download
from support.models import assert_close, make_model, noise, onnxruntime_run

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


@pytest.fixture
def decoder():
    """One attention head with a cache, over a vocabulary of 11."""
    body = """
        words = Gather(table, input_ids)
        places = Gather(table, position_ids)
        hidden = Add(words, places)
        head = Unsqueeze(hidden, one)
        y_present = Concat<axis = 2>(past, head)
        keys = Transpose<perm = [0, 1, 3, 2]>(y_present)
        scores = MatMul(head, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, y_present)
        joined = Squeeze(mixed, one)
        y_logits = MatMul(joined, out)
    """
    ids = "int64", [1, "new"]
    inputs = {"input_ids": ids, "position_ids": ids, "past": ("float32", [1, 1, "past", 4])}
    model = make_model(body, inputs, {"table": noise(11, 4) / 2, "out": noise(4, 11), "one": [1]})
    text = onnx.printer.to_text(onnx.shape_inference.infer_shapes(model))
    names = {"y_present": '"present.0.key"', "y_logits": "logits", "] past": '] "past_key_values.0.key"'}
    for old, new in {**names, "(past": '("past_key_values.0.key"'}.items():
        text = text.replace(old, new)
    return onnx.parser.parse_model(text)


def tokens_without_a_cache(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        feeds = {"input_ids": np.array([tokens]), "position_ids": np.arange(len(tokens))[None]}
        _, logits = onnxruntime_run(model, {**feeds, "past_key_values.0.key": np.zeros((1, 1, 0, 4), np.float32)})
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_generation_with_the_cache_on_the_device_matches_generation_without(backend, decoder):
    generate = runpy.run_path(str(EXAMPLES / "generate_text.py"))["generate"]
    with glinfer.InferenceSession(decoder, backend=backend, host_fallback=False) as session:
        tokens = generate(session, [3, 7])
        assert [next(tokens) for _ in range(6)] == tokens_without_a_cache(decoder, [3, 7], 6)


def test_generate_text_prints_the_words(decoder, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = "abcdefghijk"
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    onnx.save(decoder, tmp_path / "model.onnx")
    files = tmp_path / "model.onnx", tmp_path / "tokenizer.json"
    printed = run_example("generate_text.py", *files, "d h", "--tokens", 4, "--backend", "numpy")
    assert printed.split() == ["d", "h", *(words[n] for n in tokens_without_a_cache(decoder, [3, 7], 4))]


def test_dask_workers_score_every_row_in_order(tmp_path, backends):
    rows, weights = noise(10, 4), noise(4, 3)
    onnx.save(make_model("y = MatMul(x, w)", {"x": ("float32", ["n", 4])}, {"w": weights}), tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", rows)
    files = [tmp_path / name for name in ("model.onnx", "rows.npy", "scores.npy")]
    backend = "gl" if "gl" in backends else "numpy"
    run_example("score_with_dask.py", *files, "--batch", 3, "--backend", backend, "--devices", 0, 0)
    assert_close([np.load(files[2])], [rows @ weights])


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
