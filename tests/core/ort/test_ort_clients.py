"""Unmodified clients of onnxruntime, from PyPI, on `glinfer.ort`. Each runs in a process of its own."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from support.environment import SOAK, missing, require_download

pytestmark = pytest.mark.models

ON_GLINFER = "import glinfer.ort\nglinfer.ort.install()\n"

READ = """
import pathlib, sys
import rapidocr

bundled = pathlib.Path(rapidocr.__file__).parent / "models"
paths = {f"{part}.model_path": str(next(bundled.glob(f"*_{part.lower()}_*.onnx"))) for part in ("Det", "Cls", "Rec")}
engine = rapidocr.RapidOCR(params={**paths, "Det.limit_side_len": 96})
print(*engine(sys.argv[1]).txts, sep="\\n")
assert type(engine.text_det.session.session).__module__.startswith("glinfer")
"""

SPEAK = """
import sys
import numpy, piper

voice = piper.PiperVoice.load(sys.argv[1])
(chunk,) = voice.synthesize("Hello there.", piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
numpy.save(sys.argv[2], chunk.audio_float_array)
print(type(voice.session).__module__)
"""


def need(*modules):
    if absent := [name for name in modules if importlib.util.find_spec(name) is None]:
        missing(f"not installed: {', '.join(absent)}")


def run(script, backend, *arguments):
    environment = {**os.environ, "GLINFER_BACKEND": backend}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True, timeout=600)


@pytest.fixture
def client_backend(backends):
    """A GPU backend only on request, since a software renderer takes minutes to compile these models."""
    return os.environ.get("GLINFER_BACKEND") or ("gl" if SOAK and "gl" in backends else "numpy")


def test_rapidocr_reads_a_page(tmp_path, client_backend):
    need("rapidocr", "PIL")
    from PIL import Image, ImageDraw

    lines = ["The quick brown fox", "Invoice 20481"]
    page = Image.new("RGB", (384, 128), "white")
    ImageDraw.Draw(page).multiline_text((16, 16), "\n".join(lines), fill="black", font_size=32, spacing=20)
    page.save(tmp_path / "page.png")
    assert run(ON_GLINFER + READ, client_backend, tmp_path / "page.png").splitlines() == lines


def test_piper_speaks_as_it_does_on_onnxruntime(tmp_path, client_backend):
    need("piper", "huggingface_hub")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, _ = (require_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))
    on_device = "assert not voice.session.glinfer_session.host_nodes" * (client_backend != "numpy")
    assert run(ON_GLINFER + SPEAK + on_device, client_backend, voice, tmp_path / "got.npy").startswith("glinfer")
    assert run(SPEAK, client_backend, voice, tmp_path / "want.npy").startswith("onnxruntime")
    got, want = np.load(tmp_path / "got.npy"), np.load(tmp_path / "want.npy")
    assert got.shape == want.shape and want.size > 10_000
    assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)
