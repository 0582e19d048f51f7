"""The OpenGL layer that glinfer's two GPU plugins share: contexts, GL functions, device threads and kinds of GPU.

It is no plugin, and no API for applications. Importing it loads no driver.
"""

from glinfer_opengl._context import Context, count_devices, open_context
from glinfer_opengl._devices import listed_devices, shared_device
from glinfer_opengl._functions import Functions
from glinfer_opengl._gpus import gpu_kind
from glinfer_opengl._native import Version
from glinfer_opengl._nvidia import enable_nvidias_cache

__all__ = [
    "Context", "Functions", "Version", "count_devices", "enable_nvidias_cache", "gpu_kind", "listed_devices",
    "open_context", "shared_device",
]  # fmt: skip
