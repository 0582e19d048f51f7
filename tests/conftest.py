"""The `backend` fixture: each test that takes it runs on every backend in GLINFER_TEST_BACKENDS, which may be "all".

Without that variable, most run on `numpy` and `vulkan`, and are shared out among the others, since a software renderer
is slow to compile.
With GLINFER_TEST_LIMITS=least, every device has only what WebGPU, OpenGL ES 3.1 or WebGL 1 promises.
With GLINFER_TEST_MATRIX_UNITS=1, `vulkan` must have matrix units, and uses them wherever it may.
With GLINFER_TEST_SOAK=1, the tests of memory, growth and mutated models take their full sizes, and slow tests run.
"""

import functools
import importlib.util
import os
import re
import zlib
from collections import defaultdict

import pytest

from glinfer._session import devices
from support.environment import (
    AT_LEAST_LIMITS,
    BACKENDS,
    CANNOT_OPEN,
    COMPUTE_BACKENDS,
    DRIVERS,
    FRAGMENT_BACKENDS,
    require,
    why_missing,
)

WEBGPU = {"invocations": 256, "shared_bytes": 16384, "bindings": 8, "binding_bytes": 2**27, "buffer_bytes": 2**28}
GLES31 = WEBGPU | {"invocations": 128, "bindings": 4}
WEBGL1 = {"samplers": 8, "max_texture_size": 64, "render_targets": 1, "float_textures": False, "half_textures": False}
ENFORCED_BY_WGPU = {
    "max-compute-invocations-per-workgroup": WEBGPU["invocations"],
    "max-compute-workgroup-storage-size": WEBGPU["shared_bytes"],
    "max-storage-buffers-per-shader-stage": WEBGPU["bindings"],
    "max-storage-buffer-binding-size": WEBGPU["binding_bytes"],
    "max-buffer-size": WEBGPU["buffer_bytes"],
}
LEAST_LIMITS = {"vulkan": WEBGPU, "gl": WEBGPU, "wgpu": WEBGPU, "gles": GLES31} | dict.fromkeys(
    ("webgl", *FRAGMENT_BACKENDS), WEBGL1
)
#: What tells the drivers and the dialects apart runs on them all. The node cases take a sample of their own.
NOT_SHARED = ("/node_cases/", "_drivers", "_exact_math", "_faults", "_smoke")
SHARING = ("gl", "wgpu", "gles", *FRAGMENT_BACKENDS)


def pytest_collection_modifyitems(config, items):
    twins, on_vulkan, dropped = defaultdict(list), set(), set()
    for item in () if "GLINFER_TEST_BACKENDS" in os.environ else items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        name = next((parameters[key] for key in parameters if key.endswith("backend")), None)
        key = re.sub(rf"\b{name}\b", "", item.nodeid)
        if name == "vulkan":
            on_vulkan.add(key)
        elif name in SHARING and not any(part in key for part in NOT_SHARED):
            twins[key].append(item)
    for key, alike in twins.items():
        # A test gets one more backend. If all of them have the kernels of `vulkan`, only one test in four does.
        repeats_vulkan = key in on_vulkan and len(alike) < len(SHARING)
        chosen = zlib.crc32(key.encode()) % (len(alike) * (4 if repeats_vulkan else 1))
        dropped.update(item for n, item in enumerate(alike) if n != chosen)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def forced_options():
    def open_forced(backend, options, open_device=devices._open):
        least, given = LEAST_LIMITS.get(backend.name), options.get("limits", {})
        if backend.name == "vulkan" and os.environ.get("GLINFER_TEST_MATRIX_UNITS"):
            options = {"matrix_units": True, **options}
        if AT_LEAST_LIMITS and least and isinstance(given, dict):
            options = {**options, "limits": given | {name: min(n, given.get(name, n)) for name, n in least.items()}}
        return open_device(backend, options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_open", open_forced)
        if AT_LEAST_LIMITS and "wgpu" in BACKENDS and importlib.util.find_spec("wgpu"):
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


@pytest.fixture(params=BACKENDS)
def backend(request):
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name in COMPUTE_BACKENDS])
def compute_backend(request):
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name in FRAGMENT_BACKENDS])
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
