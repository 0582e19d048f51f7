"""glinfer's compute backends, `gl`, `wgpu` and `gles`. `Shader` is for plugins that write a kernel by hand."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from glinfer.hooks import hookimpl

if TYPE_CHECKING:
    from glinfer.backend import Backend, Kernel
    from glinfer_wgpu_gl._compile.shader import Launch, Shader

__all__ = ["Launch", "Shader"]


def __getattr__(name: str) -> Any:
    # Nothing heavy is imported with the plugin, since the command line loads every plugin to list its commands.
    if name in __all__:
        return getattr(importlib.import_module("glinfer_wgpu_gl._compile.shader"), name)
    raise AttributeError(f"module 'glinfer_wgpu_gl' has no attribute {name!r}")


@hookimpl
def glinfer_backends() -> list[Backend]:
    from glinfer.backend import Backend
    from glinfer_wgpu_gl._runtime.gl import contexts
    from glinfer_wgpu_gl._runtime.wgpu import adapters

    def opengl(name: str, options: tuple[str, ...], priority: int) -> Backend:
        devices, open_device = functools.partial(contexts.devices, name), functools.partial(contexts.open_device, name)
        return Backend(name, devices, open_device, options, priority)

    return [
        opengl("gl", ("context", "limits"), priority=20),
        Backend("wgpu", adapters.devices, adapters.open_device, ("wgpu_device", "limits"), priority=10),
        opengl("gles", ("limits",), priority=5),
    ]


@hookimpl
def glinfer_kernels() -> list[Kernel]:
    from glinfer_wgpu_gl._compile.kernels.catalogue import KERNELS

    return KERNELS
