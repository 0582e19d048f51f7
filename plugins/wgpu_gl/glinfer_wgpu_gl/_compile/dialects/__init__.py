"""Prints a linked module in each shading language."""

import functools
from collections.abc import Callable

from glinfer_wgpu_gl._compile.dialects import glsl, wgsl
from glinfer_wgpu_gl._compile.linking import Module
from glinfer_wgpu_gl._target import Dialect

PRINTERS: dict[Dialect, Callable[[Module], str]] = {
    "glsl": functools.partial(glsl.print_module, version="#version 430"),
    "essl": functools.partial(
        glsl.print_module, version="#version 310 es\nprecision highp float;\nprecision highp int;"
    ),
    "wgsl": wgsl.print_module,
    "vulkan": glsl.print_for_vulkan,
}
