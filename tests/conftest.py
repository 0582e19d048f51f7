"""The `backend` fixture: each test that takes it runs on every backend in GLINFER_TEST_BACKENDS.

With GLINFER_TEST_LIMITS=least, every device has only what WebGPU or WebGL 1 promises.
With GLINFER_TEST_SOAK=1, the tests of memory, growth and mutated models take their full sizes.
"""

import functools
import importlib.util
import os

import pytest
from helpers import make_model

import glinfer
from glinfer._session import devices

BACKENDS = os.environ.get("GLINFER_TEST_BACKENDS", "numpy gl wgpu webgl1 webgl2 gl33").replace(",", " ").split()
AT_LEAST_LIMITS = os.environ.get("GLINFER_TEST_LIMITS") == "least"
SOAK = bool(os.environ.get("GLINFER_TEST_SOAK"))
DRIVERS = "libegl1 libgl1 libgles2 libgl1-mesa-dri libvulkan1 mesa-vulkan-drivers"
CANNOT_OPEN = "cannot open here"
WEBGPU = {"invocations": 256, "shared_bytes": 16384, "bindings": 8, "binding_bytes": 2**27, "buffer_bytes": 2**28}
WEBGL1 = {"samplers": 8, "max_texture_size": 64, "render_targets": 1, "float_textures": False, "half_textures": False}
ENFORCED_BY_WGPU = {
    "max-compute-invocations-per-workgroup": WEBGPU["invocations"],
    "max-compute-workgroup-storage-size": WEBGPU["shared_bytes"],
    "max-storage-buffers-per-shader-stage": WEBGPU["bindings"],
    "max-storage-buffer-binding-size": WEBGPU["binding_bytes"],
    "max-buffer-size": WEBGPU["buffer_bytes"],
}
LEAST_LIMITS = {"gl": WEBGPU, "wgpu": WEBGPU, "webgl": WEBGL1, "webgl1": WEBGL1, "webgl2": WEBGL1, "gl33": WEBGL1}


@pytest.fixture(scope="session", autouse=True)
def least_limits():
    def open_lowered(backend, options, open_device=devices._open):
        least, given = LEAST_LIMITS.get(backend.name), options.get("limits", {})
        if least and isinstance(given, dict):
            options = {**options, "limits": given | {name: min(n, given.get(name, n)) for name, n in least.items()}}
        return open_device(backend, options)

    with pytest.MonkeyPatch.context() as patch:
        if AT_LEAST_LIMITS:
            patch.setattr(devices, "_open", open_lowered)
            if "wgpu" in BACKENDS and importlib.util.find_spec("wgpu"):
                from wgpu.backends.wgpu_native import GPUAdapter

                lowered = functools.partialmethod(GPUAdapter.request_device_sync, required_limits=ENFORCED_BY_WGPU)
                patch.setattr(GPUAdapter, "request_device_sync", lowered)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_disk_cache(tmp_path_factory):
    """Tests neither see the user's tuning and compiled programs, nor add to them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLINFER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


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


@pytest.fixture(params=BACKENDS)
def backend(request):
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name in ("gl", "wgpu")])
def compute_backend(request):
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name in ("webgl1", "webgl2", "gl33")])
def fragment_backend(request):
    return require(request.param)


@pytest.fixture
def backends():
    """All the backends that open, for a test that looks at them together."""
    return [name for name in BACKENDS if os.environ.get("CI") or not why_missing(name)]


def pytest_terminal_summary(terminalreporter):
    """Say once which backends were skipped, and what to install."""
    skips = terminalreporter.stats.get("skipped", ())
    reasons = sorted({report.longrepr[2].removeprefix("Skipped: ") for report in skips})
    if reasons:
        terminalreporter.section(f"why {len(skips)} tests were skipped")
        for reason in reasons:
            terminalreporter.line(reason)
    if any(CANNOT_OPEN in reason for reason in reasons):
        terminalreporter.line(f"To run them on Debian or Ubuntu, with or without a GPU: apt install {DRIVERS}")
