"""The backends' descriptors. Each is a driver under the same kernel set and the same runtime."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from glinfer.backend import Backend, Device
from glinfer_wgpu_gl._device import ComputeDevice
from glinfer_wgpu_gl._runtime.driver import Driver
from glinfer_wgpu_gl._runtime.gl import contexts
from glinfer_wgpu_gl._runtime.vulkan import adapters as vulkan
from glinfer_wgpu_gl._runtime.wgpu import adapters as wgpu


def _opener(open_driver: Callable[[Mapping[str, Any]], Driver]) -> Callable[[Mapping[str, Any]], Device]:
    return lambda options: ComputeDevice(open_driver(options), options)


def _opengl(name: str, options: tuple[str, ...], priority: int) -> Backend:
    devices, open_driver = functools.partial(contexts.devices, name), functools.partial(contexts.open_driver, name)
    return Backend(name, devices, _opener(open_driver), options, priority)


BACKENDS = [
    Backend("vulkan", vulkan.devices, _opener(vulkan.open_driver), ("limits", "matrix_units"), priority=30),
    _opengl("gl", ("context", "limits"), priority=20),
    Backend("wgpu", wgpu.devices, _opener(wgpu.open_driver), ("wgpu_device", "limits"), priority=10),
    _opengl("gles", ("limits",), priority=5),
]
