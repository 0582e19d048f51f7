"""glinfer's fragment-shader backends: `webgl1`, `webgl2`, `gl33` and `webgl`. This module is the entry point."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from glinfer.hooks import hookimpl
from glinfer_webgl_compat._glsl import Glsl, get_glsl

if TYPE_CHECKING:
    from glinfer.backend import Backend, Kernel
    from glinfer.export import ExportTarget

__all__ = ["Glsl", "get_glsl"]


@hookimpl
def glinfer_backends() -> Iterable[Backend]:
    from glinfer_webgl_compat._backends import BACKENDS

    return BACKENDS


@hookimpl
def glinfer_kernels() -> Iterable[Kernel]:
    from glinfer_webgl_compat._compile.kernels import KERNELS

    return KERNELS


@hookimpl
def glinfer_export_targets() -> Iterable[ExportTarget]:
    from glinfer_webgl_compat._export.targets import TARGETS

    return TARGETS
