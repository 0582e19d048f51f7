"""The extras. The rest is in setup.cfg."""

from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent


def plugin(folder: str) -> str:
    """The distribution in plugins/ if it is there, since it is on no index, and otherwise its pinned name."""
    name, path = f"glinfer-{folder.replace('_', '-')}", ROOT / "plugins" / folder
    return f"{name} @ {path.as_uri()}" if path.is_dir() else f"{name}==0.1.0"


TABLES = ["rich>=13"]
EXAMPLES = ["huggingface_hub>=0.30", "tokenizers>=1,<2", "pillow>=10.1", "av>=14.1"]
ORT = ["flatbuffers>=23"]
DASK = ["dask[distributed]>=2025.1"]
TEST = ["pytest>=8", "pytest-xdist>=3.5", "onnxruntime>=1.32", "rapidocr>=3,<4", "piper-tts>=1.3,<2"]

setup(
    extras_require={
        "cli": TABLES,
        # Core takes the first extra with any of our distributions to be that of the GPU backends.
        "gl": [plugin("opengl"), plugin("wgpu_gl"), plugin("webgl_compat"), *TABLES],
        "text": [plugin("text")],
        "ort": ORT,
        "examples": EXAMPLES,
        "dask": DASK,
        "test": [*TEST, *TABLES, *ORT, *EXAMPLES, *DASK],
        "dev": ["ruff~=0.17.8", "mypy~=2.5.0", "types-protobuf", "import-linter~=2.18", "build", "tox", "tox-uv"],
    }
)
