"""Which backends the tests run on, and what to do when one is missing."""

import functools
import os
from pathlib import Path

import pytest

import glinfer
from support.models import make_model

_ALL = "numpy vulkan gl wgpu gles webgl1 webgl2 gl33"
BACKENDS = os.environ.get("GLINFER_TEST_BACKENDS", "all").replace("all", _ALL).replace(",", " ").split()
AT_LEAST_LIMITS = os.environ.get("GLINFER_TEST_LIMITS") == "least"
SOAK = bool(os.environ.get("GLINFER_TEST_SOAK"))
DRIVERS = "libegl1 libgl1 libgles2 libgl1-mesa-dri libvulkan1 mesa-vulkan-drivers"
CANNOT_OPEN = "cannot open here"
COMPUTE_BACKENDS = ("vulkan", "gl", "wgpu", "gles")
FRAGMENT_BACKENDS = ("webgl1", "webgl2", "gl33")
ROOT = Path(__file__).parents[2]


@functools.cache
def why_missing(name):
    try:
        glinfer.InferenceSession(make_model("y = Relu(x)", {"x": ("float32", [1])}), backend=name).close()
    except glinfer.GlinferError as error:
        return f"{name} {CANNOT_OPEN}: {error}"
    return None


def missing(reason):
    """Skip, except in CI, where nothing may be missing."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_download(repository, filename):
    """The path of a file from Hugging Face."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, filename)
    except Exception as error:
        missing(f"cannot download {filename} of {repository}: {type(error).__name__}")


def require(name):
    if name not in BACKENDS:
        pytest.skip(f"{name} is not in GLINFER_TEST_BACKENDS")
    if reason := why_missing(name):
        missing(reason)
    return name
