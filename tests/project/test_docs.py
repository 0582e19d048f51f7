"""Runs each page's `python` blocks in order, and its `sh` lines that start with `glinfer`, in a process of its own."""

import importlib
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from support.decoders import write_folder
from support.environment import ROOT, require
from support.models import make_model, noise

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BACKEND = re.compile(r"""(?:backend=|"backend":|--backend|--target)['", ]+(gl33|gl|wgpu|webgl1|webgl2|webgl)\b""")
LINK = re.compile(r"\]\((?!https?:)([^)#]+)[^)]*\)")


def script_of(page):
    parts = []
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            parts.append(code)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("glinfer "):
                arguments = shlex.split(line, comments=True)[1:]
                parts.append(f"import glinfer._cli\nassert glinfer._cli.main({arguments}) == 0")
    return "\n".join(parts)


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path):
    script = script_of(page)
    for name in set(BACKEND.findall(script)):
        require("webgl2" if name == "webgl" else name)
    if "decoder_folder" in script:
        pytest.importorskip("glinfer_text")
        write_folder(tmp_path / "decoder_folder", context=512)
    body = "c = Conv<strides = [4, 4]>(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, head)"
    inputs = {"x": ("float32", ["batch", 3, "height", "width"])}
    model = make_model(body, inputs, {"w": noise(8, 3, 3, 3), "head": noise(8, 10)})
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", noise(1, 3, 224, 224))
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_links_lead_somewhere():
    links = [(page, target) for page in PAGES for target in LINK.findall(page.read_text(encoding="utf-8"))]
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(LINK.findall(PAGES[0].read_text(encoding="utf-8")))
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= listed


@pytest.mark.parametrize("module", ["glinfer", "glinfer.tensor", "glinfer.layout", "glinfer.testing"])
def test_the_api_page_lists_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert set(importlib.import_module(module).__all__) <= words
