"""Finds wgpu's adapters, and opens a device on one."""

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

from glinfer.backend import DeviceInfo, Worker
from glinfer.errors import BackendError
from glinfer_wgpu_gl._runtime.driver import CALLERS_INDEX, Driver
from glinfer_wgpu_gl._runtime.gpus import Candidates, prepare_to_load_drivers
from glinfer_wgpu_gl._runtime.wgpu.parsing import parse_briefly

_CURE = (
    "It needs Vulkan, Metal or Direct3D 12: install your GPU's driver, or Mesa "
    "(on Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)"
)
_borrowed: weakref.WeakValueDictionary[int, Driver] = weakref.WeakValueDictionary()


def _enumerate() -> list[Any]:
    prepare_to_load_drivers()
    try:
        import wgpu
        from wgpu.backends.wgpu_native import ffi

        parse_briefly(ffi)
        adapters = wgpu.gpu.enumerate_adapters_sync()
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"the backend wgpu cannot open: {error}. {_CURE}") from error
    wanted = os.environ.get("WGPU_BACKEND_TYPE", "").strip()
    adapters = [adapter for adapter in adapters if wanted in ("", adapter.info["backend_type"])]
    if not adapters:
        raise BackendError(
            f"the backend wgpu cannot open: it found no {f'{wanted} ' if wanted else ''}adapter. {_CURE}"
        )
    return sorted(adapters, key=lambda adapter: adapter.info["backend_type"] == "OpenGL")


@functools.cache
def _adapters() -> list[Any]:
    worker = Worker("glinfer probe")  # wgpu's OpenGL adapter would displace the context on the caller's thread
    try:
        return worker.call(_enumerate)
    finally:
        worker.stop()


def _capable() -> list[DeviceInfo]:
    """The adapters whose limits suffice. wgpu also lists OpenGL drivers that have no compute shaders."""
    adapters = _adapters()
    from glinfer_wgpu_gl._runtime.wgpu.driver import describe, limits_of

    found, reasons = [], []
    for index, adapter in enumerate(adapters):
        try:
            limits_of(adapter, adapter.limits)
            found.append(describe(adapter, index))
        except BackendError as error:
            reasons.append(str(error))
    if not found:
        raise BackendError(f"the backend wgpu cannot open: {'; '.join(reasons)}. {_CURE}")
    return found


def open_driver(options: Mapping[str, Any]) -> Driver:
    Worker.refuse_fork()
    own = options.get("wgpu_device")
    return _candidates.open(options.get("device")) if own is None else _borrowed_driver(own)


def _create(index: int, worker: Worker) -> Driver:
    from glinfer_wgpu_gl._runtime.wgpu.driver import WgpuDriver, request_device

    return WgpuDriver(request_device(_adapters()[index]), index, worker)


_candidates = Candidates("wgpu", _capable, _create, _CURE)
devices = _candidates.devices


def _borrowed_driver(device: Any) -> Driver:
    """The driver on a caller's device, which all the sessions there share."""
    from glinfer_wgpu_gl._runtime.wgpu.driver import WgpuDriver

    driver = _borrowed.get(id(device))
    if driver is None or driver.lost:
        driver = _borrowed[id(device)] = WgpuDriver(device, CALLERS_INDEX, None)
    return driver
