"""Finds OpenGL devices, and opens a context on one: headless EGL on Linux, the platform's own elsewhere."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from glinfer.backend import Device, DeviceInfo, Worker, choose_device
from glinfer.errors import BackendError
from glinfer_wgpu_gl._runtime.device import ComputeDevice
from glinfer_wgpu_gl._runtime.driver import Driver, shared_driver
from glinfer_wgpu_gl._runtime.gl.driver import GlDriver, describe
from glinfer_wgpu_gl._runtime.gl.interop import borrowed_driver
from glinfer_wgpu_gl._runtime.nvidia import enable_nvidias_cache

_CURE = (
    "It needs OpenGL 4.3: install your GPU's driver, or Mesa (on Debian and Ubuntu: apt install libegl1 libgl1 "
    "libgl1-mesa-dri). On macOS, which stops at 4.1, use the backend wgpu"
)
_MAX_DEVICES = 64


def _create(index: int) -> Any:
    import moderngl

    settings: dict[str, Any] = {}
    if sys.platform == "linux":
        settings = {"backend": "egl", "device_index": index, "libgl": "libGL.so.1", "libegl": "libEGL.so.1"}
    # moderngl makes the newest context the application's default, which ours must not become.
    store = moderngl._store  # type: ignore[attr-defined]
    default = store.default_context
    try:
        return moderngl.create_context(require=430, standalone=True, **settings)
    finally:
        store.default_context = default


def _look_at(index: int) -> DeviceInfo:
    context = _create(index)
    try:
        return describe(context, index)
    finally:
        context.release()


def _driver_of(index: int) -> Driver:
    return shared_driver(("gl", index), lambda worker: GlDriver(_create(index), index, worker))


def _later_devices() -> list[DeviceInfo]:
    found = []
    for index in range(1, _MAX_DEVICES if sys.platform == "linux" else 1):
        try:
            found.append(_look_at(index))
        except Exception as error:  # glcontext raises nothing narrower
            if "device index" in str(error) or "not loaded" in str(error) or isinstance(error, ImportError):
                break
    return found


@functools.cache
def devices() -> list[DeviceInfo]:
    enable_nvidias_cache()
    worker = Worker("glinfer probe")  # a new context would displace the one on the caller's thread
    try:
        later = worker.call(_later_devices)
        try:
            # With no other GPU, the first stays open: making its context twice is a tenth of a start.
            alone = all(info.kind == "software" for info in later)
            return [_driver_of(0).info if alone else worker.call(lambda: _look_at(0)), *later]
        except Exception as error:
            if not later:
                raise BackendError(f"the backend gl cannot open: {error}. {_CURE}") from error
            return later
    finally:
        worker.stop()


def open_device(options: Mapping[str, Any]) -> Device:
    if options.get("context") is not None:
        return ComputeDevice(borrowed_driver(options["context"]), options)
    index = choose_device(devices(), options.get("device")).index
    return ComputeDevice(_driver_of(index), options)
