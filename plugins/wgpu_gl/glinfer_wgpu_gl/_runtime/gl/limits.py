"""Reads a context's limits. Work is refused only on those that OpenGL's specification makes binding.

OpenGL states no size of memory, so an allocation that does not fit is left to fail. GL_NVX_gpu_memory_info is no
substitute: on an APU it gives only a small carve-out, and llvmpipe leaves its figures uninitialised.
"""

import sys

from glinfer.backend import DeviceInfo
from glinfer_opengl import Context
from glinfer_wgpu_gl._runtime.driver import check_limits
from glinfer_wgpu_gl._runtime.gpus import typical_limits
from glinfer_wgpu_gl._target import Limits

_MAX_INVOCATIONS, _MAX_GROUP_SIZE, _MAX_SHARED_BYTES, _MAX_BLOCK_BYTES = 0x90EB, 0x91BF, 0x8262, 0x90DE
#: The most storage blocks in a compute shader, the most in a program, and the number of binding points.
_MAX_BINDINGS = 0x90DB, 0x90DC, 0x90DD
_SM_COUNT_NV = 0x933B


def limits_of(context: Context, info: DeviceInfo) -> Limits:
    """The limits of a context's device. Raises a BackendError if they are too low for the kernels."""

    def limit(name: int, index: int | None = None) -> int:
        value = context.gl.integer64(name, index)
        # A driver that keeps a limit in 32 signed bits gives 2 GiB or more as a negative number.
        return 2**31 - 1 if value < 0 else min(value, 2**31 - 1)

    typical = typical_limits(context.vendor, info)
    if "GL_NV_shader_thread_group" in context.extensions and (cores := context.gl.integer(_SM_COUNT_NV)) > 0:
        typical["cores"] = cores
    limits = Limits(
        invocations=min(limit(_MAX_INVOCATIONS), limit(_MAX_GROUP_SIZE, 0)),
        shared_bytes=limit(_MAX_SHARED_BYTES),
        bindings=min(*map(limit, _MAX_BINDINGS), 16),
        binding_bytes=limit(_MAX_BLOCK_BYTES),
        # OpenGL has no query for it. These are the most that llvmpipe can bind in a shader, and the largest tensor.
        buffer_bytes=2**31 - 1 if info.kind == "software" else min(2**34, sys.maxsize),
        **typical,
    )
    return check_limits(info.name, limits)
