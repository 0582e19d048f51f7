"""Lists and opens the devices of the backends `gl` and `gles`."""

import functools
from collections.abc import Mapping
from typing import Any

from glinfer.backend import DeviceInfo, Worker, choose_device
from glinfer_opengl import Version, count_devices, listed_devices, open_context, shared_device
from glinfer_wgpu_gl._runtime.gl.driver import GlDriver
from glinfer_wgpu_gl._runtime.gl.interop import borrowed_driver

#: The first versions that have compute shaders.
_VERSIONS = {"gl": Version(False, 4, 3), "gles": Version(True, 3, 1)}


def _create(backend: str, index: int, worker: Worker) -> GlDriver:
    context = open_context(_VERSIONS[backend], index, holds_gil=True)
    try:
        return GlDriver(context, index, worker)
    except BaseException:
        context.close()
        raise


def devices(backend: str) -> list[DeviceInfo]:
    return listed_devices(backend, count_devices, functools.partial(_create, backend))


def open_driver(backend: str, options: Mapping[str, Any]) -> GlDriver:
    if options.get("context") is not None:
        return borrowed_driver(options["context"])
    index = choose_device(devices(backend), options.get("device")).index
    return shared_device(backend, index, functools.partial(_create, backend))
