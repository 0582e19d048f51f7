"""The `backend` fixture: each test that takes it runs on every backend in GLINFER_TEST_BACKENDS."""

import functools
import os

import pytest
from helpers import make_model

import glinfer

BACKENDS = os.environ.get("GLINFER_TEST_BACKENDS", "numpy gl wgpu webgl1 webgl2 gl33").replace(",", " ").split()


@functools.cache
def why_missing(name):
    try:
        glinfer.InferenceSession(make_model("y = Relu(x)", {"x": ("float32", [1])}), backend=name).close()
    except glinfer.GlinferError as error:
        return str(error)
    return None


def require(name):
    """Skip where a backend cannot open, except in CI, where that is a failure."""
    if name not in BACKENDS:
        pytest.skip(f"{name} is not in GLINFER_TEST_BACKENDS")
    if reason := why_missing(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return name


@pytest.fixture(params=BACKENDS)
def backend(request):
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name in ("gl", "wgpu")])
def compute_backend(request):
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name in ("webgl1", "webgl2", "gl33")])
def fragment_backend(request):
    return require(request.param)
