"""The compute backends on drivers that give odd figures, lack extensions or compute shaders, or lose their device."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import glinfer
from glinfer.backend import DeviceInfo
from glinfer.errors import BackendError
from support.drivers import NEGATE, X, printed_by, require_mesa
from support.environment import ROOT, require
from support.models import make_model

pytest.importorskip("glinfer_wgpu_gl")
from glinfer_wgpu_gl._runtime.gl.limits import limits_of
from glinfer_wgpu_gl._runtime.wgpu import adapters
from glinfer_wgpu_gl._runtime.wgpu.parsing import parse_briefly

INVOCATIONS, GROUP_SIZE, SHARED_BYTES, BLOCK_BYTES = 0x90EB, 0x91BF, 0x8262, 0x90DE
BLOCKS, COMBINED_BLOCKS, BINDING_POINTS, MEMORY_KB, SM_COUNT = 0x90DB, 0x90DC, 0x90DD, 0x9047, 0x933B
FIGURES = {INVOCATIONS: 1024, GROUP_SIZE: 1024, SHARED_BYTES: 32768, BLOCK_BYTES: 2**27, MEMORY_KB: 2**23, SM_COUNT: 40}
FIGURES |= dict.fromkeys((BLOCKS, COMBINED_BLOCKS, BINDING_POINTS), 32)


def gl_limits(changed):
    def figure(name, index=None):
        return (FIGURES | changed)[name]

    gl = SimpleNamespace(integer=figure, integer64=figure)
    context = SimpleNamespace(gl=gl, vendor="", extensions={"GL_NVX_gpu_memory_info", "GL_NV_shader_thread_group"})
    return limits_of(context, DeviceInfo("gl", 0, "a card", "discrete"))


@pytest.mark.parametrize("kilobytes", [3, 0, -1_234_567, 2**19])
def test_the_memory_that_a_gl_driver_reports_limits_nothing(kilobytes):
    assert gl_limits({MEMORY_KB: kilobytes}).memory_bytes >= 2**60


def test_each_gl_limit_is_the_least_of_the_figures_that_bound_it():
    assert gl_limits({GROUP_SIZE: 512}).invocations == gl_limits({INVOCATIONS: 512}).invocations == 512
    assert [gl_limits({name: 9}).bindings for name in (BLOCKS, COMBINED_BLOCKS, BINDING_POINTS)] == [9] * 3
    assert [gl_limits({BLOCK_BYTES: n}).binding_bytes for n in (-1, -(2**31), 2**32)] == [2**31 - 1] * 3
    assert gl_limits({}).cores == 40 and gl_limits({SM_COUNT: 0}).cores > 0
    with pytest.raises(BackendError, match=r"a card cannot run compute shaders: .*bindings"):
        gl_limits({BLOCKS: 0})


BARE = """
from glinfer.diagnostics import profile
x = noise(70, 9)
model = make_model("y = Softmax(x) y1 = Neg(x)", {"x": ("float32", ["n", 9])})
with glinfer.InferenceSession(model, sys.argv[1], host_fallback=False) as session:
    driver = session._context.device.driver
    print(driver._has_storage, driver._has_timers)
    for feeds in ({"x": x}, {"x": x[:0]}):
        assert_close(map(np.asarray, session.run(None, feeds, keep_on_device=["y1"])), onnxruntime_run(model, feeds))
    seconds = []
    time_dispatches = driver.time
    driver.time = lambda dispatches: seconds.extend(times := time_dispatches(dispatches)) or times
    profile(model, {"x": x}, backend=sys.argv[1])
    print(min(seconds) > 0)
"""


@pytest.mark.parametrize("name", ["gl", "gles"])
def test_the_least_version_with_no_extension_runs_and_profiles(name):
    require_mesa(name)
    extensions = "ARB_buffer_storage EXT_buffer_storage EXT_disjoint_timer_query"
    variables = {"MESA_EXTENSION_OVERRIDE": " ".join(f"-GL_{extension}" for extension in extensions.split())}
    printed = printed_by(BARE, name, MESA_GL_VERSION_OVERRIDE="4.3", MESA_GLES_VERSION_OVERRIDE="3.1", **variables)
    assert printed == [f"False {name == 'gl'}", "True"]


NO_COMPUTE = {
    "MESA_GL_VERSION_OVERRIDE": "3.3",
    "MESA_GLSL_VERSION_OVERRIDE": "330",
    "MESA_GLES_VERSION_OVERRIDE": "3.0",
    "MESA_EXTENSION_OVERRIDE": "-GL_ARB_compute_shader -GL_ARB_shader_storage_buffer_object",
    "WGPU_BACKEND_TYPE": "OpenGL",
    "VK_DRIVER_FILES": os.devnull,
}
AUTO = """
import glinfer_wgpu_gl
for backend in glinfer_wgpu_gl.glinfer_backends():
    print(outcome(backend.devices), outcome(lambda: glinfer.InferenceSession(NEGATE, backend.name)))
with glinfer.InferenceSession(NEGATE, host_fallback=False) as session:
    print(session.device.backend, outcome(lambda: session.run(None, X)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there does wgpu take OpenGL from the same Mesa")
def test_on_a_gpu_without_compute_shaders_auto_takes_a_fragment_backend():
    require_mesa("gl33")
    assert printed_by(AUTO, **NO_COMPUTE) == [*["BackendError BackendError"] * 4, "gl33 [-1.0, -2.0]"]


def test_an_adapter_that_is_too_weak_or_will_not_open_gives_way_to_the_next(monkeypatch):
    from glinfer_opengl import _devices

    require("wgpu")
    real = adapters._adapters()[adapters.devices()[0].index]

    def refuse(**_):
        raise RuntimeError("Request device failed")

    def card(name, limits):
        info = real.info | {"device": name, "adapter_type": "DiscreteGPU"}
        return SimpleNamespace(info=info, summary=name, features=set(), limits=limits, request_device_sync=refuse)

    listed = [card("weak", dict.fromkeys(real.limits, 0)), card("broken", real.limits), real]
    monkeypatch.setattr(adapters, "_adapters", lambda: listed)
    monkeypatch.setattr(adapters._candidates, "_failed", set())
    monkeypatch.setattr(_devices, "_open", {})
    assert [info.index for info in adapters.devices()] == [1, 2]
    with glinfer.InferenceSession(NEGATE, "wgpu") as session:
        assert session.device.index == 2 and session.run(None, X)[0].tolist() == [-1, -2]
    assert [info.index for info in adapters.devices()] == [2]
    with pytest.raises(BackendError, match="broken will not open: Request device failed"):
        glinfer.InferenceSession(NEGATE, "wgpu", device="broken")
    _devices._close_all()


LOSE = """
for when in ("working", "now", "working"):
    session = glinfer.InferenceSession(NEGATE, "wgpu")
    gc.collect()  # of the device that was lost before
    print(*[outcome(lambda: session.run(None, X)) for _ in range(3)])
    os.environ["LOSE_DEVICE"] = when
    print(outcome(lambda: session.run(None, X)))
    del os.environ["LOSE_DEVICE"]
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it takes a C compiler on Linux")
def test_a_vulkan_device_that_is_lost_before_or_during_a_run_does_not_abort_the_process(tmp_path):
    if "Vulkan" not in require_mesa("wgpu").driver:
        pytest.skip("the loss is made by a wrapper of the Vulkan driver")
    with open("/proc/self/maps", encoding="utf-8") as maps:
        real = next(line[line.index("/") :].strip() for line in maps if "libvulkan_lvp" in line)
    library, manifest = tmp_path / "lossy.so", tmp_path / "lossy.json"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/lossy_vulkan.c", "-ldl"], check=True)
    driver = {"api_version": "1.3.0", "library_path": os.fspath(library)}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    variables = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), os.fspath(manifest))
    printed = printed_by(LOSE, REAL_DRIVER=real, WGPU_BACKEND_TYPE="Vulkan", **variables)
    assert printed == [" ".join(["[-1.0, -2.0]"] * 3), "DeviceLostError"] * 3


DESTROY = """
import wgpu
from wgpu.backends.wgpu_native._api import libf
for name in ("wgpuBufferUnmap", "wgpuCommandEncoderFinish", "wgpuQueueSubmit", "wgpuBufferGetMappedRange"):
    device = wgpu.gpu.request_adapter_sync().request_device_sync()
    with glinfer.InferenceSession(NEGATE, "wgpu", wgpu_device=device) as session:
        session.run(None, X)
        real = getattr(libf, name)
        setattr(libf, name, lambda *arguments: (real(*arguments), device.destroy(), device._poll(True))[0])
        print(outcome(lambda: session.run(None, X)))
        setattr(libf, name, real)
"""


def test_a_wgpu_device_that_is_destroyed_in_the_middle_of_a_run_does_not_abort_the_process():
    require("wgpu")
    assert printed_by(DESTROY) == ["DeviceLostError"] * 4


def test_the_patch_of_cffi_leaves_another_kind_of_parser_working():
    class Parser:
        def _parse(self, source, strict=False):
            return source, strict

    ffi = SimpleNamespace(_parser=Parser())
    parse_briefly(ffi), parse_briefly(SimpleNamespace())
    assert ffi._parser._parse("Flag x;", strict=True) == ("Flag x;", True)


def test_wgpu_records_a_token_ahead_though_its_mask_grows(monkeypatch):
    model = make_model("y = ReduceSum(mask)", {"mask": ("int32", ["n"])})
    with glinfer.InferenceSession(model, require("wgpu")) as session:
        driver, recorded = session._context.device.driver, []
        record = driver._record
        monkeypatch.setattr(driver, "_record", lambda *given: recorded.append(len(given)) or record(*given))
        for length in range(130, 150):
            recorded.clear()
            assert session.run(None, {"mask": np.arange(length, dtype=np.int32)})[0] == sum(range(length))
            assert length < 135 or recorded == [3]  # only the next run's commands, which are not cut into pieces
