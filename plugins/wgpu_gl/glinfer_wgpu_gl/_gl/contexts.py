"""Finds OpenGL devices, and opens a context on one: headless EGL on Linux, the platform's own elsewhere."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from glinfer.backend import Device, DeviceInfo, Worker, choose_device
from glinfer.errors import BackendError
from glinfer_wgpu_gl._cache import enable_nvidias_cache
from glinfer_wgpu_gl._device import ComputeDevice
from glinfer_wgpu_gl._driver import shared_driver
from glinfer_wgpu_gl._gl.driver import GlDriver, describe
from glinfer_wgpu_gl._gl.sharing import borrowed_driver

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


def _probe() -> list[DeviceInfo]:
    enable_nvidias_cache()
    found, failures = [], []
    for index in range(_MAX_DEVICES if sys.platform == "linux" else 1):
        try:
            context = _create(index)
        except Exception as error:  # glcontext raises nothing narrower
            failures.append(str(error))
            if "device index" in str(error) or "not loaded" in str(error) or isinstance(error, ImportError):
                break
        else:
            found.append(describe(context, index))
            context.release()
    if not found:
        raise BackendError(f"the backend gl cannot open: {failures[0]}. {_CURE}")
    return found


@functools.cache
def devices() -> list[DeviceInfo]:
    worker = Worker("glinfer probe")  # a new context would displace the one on the caller's thread
    try:
        return worker.call(_probe)
    finally:
        worker.stop()


def open_device(options: Mapping[str, Any]) -> Device:
    if options.get("context") is not None:
        return ComputeDevice(borrowed_driver(options["context"]), options)
    index = choose_device(devices(), options.get("device")).index
    return ComputeDevice(shared_driver(("gl", index), lambda worker: GlDriver(_create(index), index, worker)), options)
