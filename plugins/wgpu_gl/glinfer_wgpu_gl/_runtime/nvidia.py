"""Turns on the shader cache of NVIDIA's driver."""

import contextlib
import os
import sys

from glinfer.backend import cache_folder


def enable_nvidias_cache() -> None:
    """Call before a driver loads. Even from a program's binary, NVIDIA's compiles anew unless its own cache has it.

    For root, as in most containers, that cache is off until it is given a folder.
    """
    if sys.platform == "linux" and os.geteuid() == 0 and "__GL_SHADER_DISK_CACHE_PATH" not in os.environ:
        with contextlib.suppress(OSError):
            cache_folder("nvidia").mkdir(parents=True, exist_ok=True)
            os.environ["__GL_SHADER_DISK_CACHE_PATH"] = str(cache_folder("nvidia"))
