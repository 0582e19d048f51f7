"""Finds wgpu's adapters, and opens a device on one."""

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

from glinfer.backend import Device, DeviceInfo, Worker, choose_device
from glinfer.errors import BackendError
from glinfer_opengl import enable_nvidias_cache, shared_device
from glinfer_wgpu_gl._runtime.device import CALLERS_INDEX, ComputeDevice
from glinfer_wgpu_gl._runtime.driver import Driver
from glinfer_wgpu_gl._runtime.wgpu.parsing import parse_briefly

_CURE = (
    "It needs Vulkan, Metal or Direct3D 12: install your GPU's driver, or Mesa "
    "(on Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)"
)
_borrowed: weakref.WeakValueDictionary[int, Driver] = weakref.WeakValueDictionary()


def _enumerate() -> list[Any]:
    enable_nvidias_cache()  # wgpu loads the GL driver too, which reads the setting only once
    if "XDG_RUNTIME_DIR" not in os.environ:
        # Mesa's layer that orders devices by display would look for Wayland, and print errors that are none.
        os.environ.setdefault("NODEVICE_SELECT", "1")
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


def devices() -> list[DeviceInfo]:
    adapters = _adapters()
    from glinfer_wgpu_gl._runtime.wgpu.driver import describe

    return [describe(adapter, index) for index, adapter in enumerate(adapters)]


def open_device(options: Mapping[str, Any]) -> Device:
    own = options.get("wgpu_device")
    driver = _own_driver(options.get("device")) if own is None else _borrowed_driver(own)
    return ComputeDevice(driver, options)


def _own_driver(wanted: int | str | None) -> Driver:
    index = choose_device(devices(), wanted).index
    from glinfer_wgpu_gl._runtime.wgpu.driver import WgpuDriver, request_device

    return shared_device("wgpu", index, lambda n, worker: WgpuDriver(request_device(_adapters()[n]), n, worker))


def _borrowed_driver(device: Any) -> Driver:
    """The driver on a caller's device, which all the sessions there share."""
    from glinfer_wgpu_gl._runtime.wgpu.driver import WgpuDriver

    Worker.refuse_fork()
    driver = _borrowed.get(id(device))
    if driver is None or driver.lost:
        driver = _borrowed[id(device)] = WgpuDriver(device, CALLERS_INDEX, None)
    return driver
