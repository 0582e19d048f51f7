"""glinfer's compute backends: `vulkan`, `gl`, `wgpu` and `gles`. `Shader` is for hand-written kernels."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from glinfer.hooks import hookimpl

if TYPE_CHECKING:
    from glinfer.backend import Backend, Kernel
    from glinfer.export import ExportTarget
    from glinfer_wgpu_gl._compile.shader import Launch, Shader

__all__ = ["Launch", "Shader"]


def __getattr__(name: str) -> Any:
    # Nothing heavy is imported with the plugin, since the command line loads every plugin to list its commands.
    if name in __all__:
        return getattr(importlib.import_module("glinfer_wgpu_gl._compile.shader"), name)
    raise AttributeError(f"module 'glinfer_wgpu_gl' has no attribute {name!r}")


@hookimpl
def glinfer_backends() -> list[Backend]:
    from glinfer_wgpu_gl._backends import BACKENDS

    return BACKENDS


@hookimpl
def glinfer_kernels() -> list[Kernel]:
    from glinfer_wgpu_gl._compile.kernels.catalogue import KERNELS

    return KERNELS


@hookimpl
def glinfer_export_targets() -> list[ExportTarget]:
    from glinfer_wgpu_gl._export.target import WebGpu

    return [WebGpu()]
