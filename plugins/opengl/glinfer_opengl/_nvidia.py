"""Turns on the shader cache of NVIDIA's driver."""

import contextlib
import os
import sys

from glinfer.backend import cache_folder


def enable_nvidias_cache() -> None:
    """Give NVIDIA's shader cache a folder if the user is root, as in most containers, since it is otherwise off.

    Without that cache the driver compiles anew even from a program binary. It reads the variable once, as it loads.
    """
    if sys.platform == "linux" and os.geteuid() == 0 and "__GL_SHADER_DISK_CACHE_PATH" not in os.environ:
        with contextlib.suppress(OSError):
            cache_folder("nvidia").mkdir(parents=True, exist_ok=True)
            os.environ["__GL_SHADER_DISK_CACHE_PATH"] = str(cache_folder("nvidia"))
